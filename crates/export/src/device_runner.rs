//! Runs a packed model on any device, by applying its ops in an eval step.

use std::fmt;

use bitgrad_autograd::{
    Cx, DType, Device, Error, ErrorKind, Eval, Precision, Result, Step, Tensor, TensorSpec, Vars,
    internal,
};
use bitgrad_cpu::Buffer;
use bitgrad_ir::{Binary, Instruction, Op, Pooling};
use bitgrad_runtime::Model;
use bitgrad_runtime::internal::{constant, description, graph};

/// A packed [`Model`] on a [`Device`], above all a GPU. It takes batches of any size.
///
/// ```no_run
/// # use {bitgrad_autograd::*, bitgrad_export::DeviceRunner, bitgrad_runtime::Model};
/// let model = Model::load("fashion.bnn")?;
/// let mut runner = DeviceRunner::new(&model, Device::cuda(0)?).precision(Precision::F16);
/// let logits = runner.run(&[Tensor::zeros([256, 28, 28, 1])])?[0].to_vec::<f32>();
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct DeviceRunner {
    step: Step<'static, Eval>,
    vars: Vars,
}

impl DeviceRunner {
    /// Kernels are chosen, and weights sent to the device, at the first batch of each size.
    pub fn new(model: &Model, device: Device) -> Self {
        let inputs = model.inputs().iter();
        let signature: Vec<_> = inputs
            .map(|input| TensorSpec::batch_of(input.dtype(), input.shape()).named(input.name()))
            .collect();
        let model = model.clone();
        let step = Step::eval_variadic(move |cx, inputs| {
            forward(&model, cx, inputs).unwrap_or_else(|error| vec![cx.fail(error)])
        });
        Self { step: step.signature(signature), vars: Vars::new(device, 0) }
    }

    /// The type of the float layers' operands, and of the sums of residual connections. Binary sums
    /// stay exact, and all other arithmetic stays `f32`. Rounding can flip a sign, so check the
    /// model's accuracy.
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { step: self.step.precision(precision), ..self }
    }

    /// The model's outputs, on the device, for one tensor per input, on any device. Both are in
    /// the order of the model's ports, and have a batch axis.
    ///
    /// # Errors
    /// If the inputs do not fit the model, or the device fails or has too little memory.
    #[track_caller]
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(self.step.run(&self.vars, inputs)?.into_outputs())
    }
}

impl fmt::Debug for DeviceRunner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceRunner({})", self.vars.device())
    }
}

/// A value of the model, which may be held in a narrower type than the file gives it.
#[derive(Clone)]
struct Held {
    tensor: Tensor,
    dtype: DType,
    depends_on_input: bool,
}

impl Held {
    /// Each reader widens it anew, so that the cast fuses with the reader and not with the writer.
    fn widened(&self) -> Tensor {
        self.tensor.cast(self.dtype)
    }
}

/// Constants belong to no step, so ops on them alone run at once.
fn forward(model: &Model, cx: &Cx, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let batch = inputs.first().map_or(0, |first| first.dim(0));
    if let Some(other) = inputs.iter().find(|input| input.dim(0) != batch) {
        let message = format!("one input has {batch} rows, and another {}", other.dim(0));
        return Err(Error::new(ErrorKind::Shape, message));
    }
    let graph = graph(model, batch)?;
    let mut values: Vec<Option<Held>> = vec![None; graph.value_count()];
    for (position, &value) in graph.inputs().iter().enumerate() {
        let ty = graph.type_of(value);
        let tensor = match position.checked_sub(inputs.len()) {
            None => inputs[position].clone(),
            Some(position) => {
                internal::from_buffer(ty, Buffer::copy_of(constant(model, position))?)
            }
        };
        values[value.index()] =
            Some(Held { tensor, dtype: ty.dtype, depends_on_input: position < inputs.len() });
    }
    for node in graph.nodes() {
        let operands: Vec<_> =
            node.operands.iter().filter_map(|value| values[value.index()].as_ref()).collect();
        let depends_on_input = operands.iter().any(|operand| operand.depends_on_input);
        let narrow = if depends_on_input { cx.dtype() } else { DType::F32 };
        let layer = &description(model).layers[node.tag as usize].name;
        let results = cx.named(layer, || apply(&node.op, &operands, narrow));
        for (&value, tensor) in node
            .results
            .iter()
            .zip(results.map_err(|error| error.context(format_args!("in {layer:?}")))?)
        {
            values[value.index()] =
                Some(Held { tensor, dtype: graph.type_of(value).dtype, depends_on_input });
        }
    }
    Ok(graph
        .outputs()
        .iter()
        .filter_map(|value| values[value.index()].as_ref())
        .map(Held::widened)
        .collect())
}

fn apply(op: &Op, operands: &[&Held], narrow: DType) -> Result<Vec<Tensor>> {
    let narrowed = |tensor: &Tensor| {
        tensor.cast(if tensor.dtype() == DType::F32 { narrow } else { tensor.dtype() })
    };
    let operand = |held: &&Held| match op {
        _ if op.is_product() => narrowed(&held.tensor),
        Op::Reshape(_) | Op::Permute(_) | Op::Slice { .. } | Op::Pool(Pooling::Max, _) => {
            held.tensor.clone()
        }
        _ => held.widened(),
    };
    let tensors: Vec<_> = operands.iter().map(operand).collect();
    let results = internal::apply_all(op, &tensors.iter().collect::<Vec<_>>())?;
    let is_residual = matches!(op, Op::Map { shape, program }
        if matches!(program.instructions[..], [Instruction::Binary(Binary::Add, ..)])
            && operands.iter().all(|held| held.depends_on_input && held.tensor.shape() == &shape[..]));
    Ok(if is_residual { results.iter().map(narrowed).collect() } else { results })
}
