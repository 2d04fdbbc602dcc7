//! Runs a packed model on any device, by replaying the runtime's folded graph in an eval step.

use std::fmt;

use bitgrad_autograd::{
    Cx, Device, Error, ErrorKind, Eval, Precision, Result, Step, Tensor, Vars, internal,
};
use bitgrad_cpu::Buffer;
use bitgrad_ir::Value;
use bitgrad_runtime::Model;
use bitgrad_runtime::internal::{description, folded_graph};

use crate::predict::{Predict, signature};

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
        let signature = signature(model, None);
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

    /// [`Predict::predict`], without the trait in scope.
    ///
    /// # Errors
    /// As that.
    #[track_caller]
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(self.step.run(&self.vars, inputs)?.into_outputs())
    }
}

impl Predict for DeviceRunner {
    #[track_caller]
    fn predict(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.run(inputs)
    }
}

impl fmt::Debug for DeviceRunner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceRunner({})", self.vars.device())
    }
}

fn forward(model: &Model, cx: &Cx, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let batch = inputs.first().map_or(0, |first| first.dim(0));
    if let Some(other) = inputs.iter().find(|input| input.dim(0) != batch) {
        let message = format!("one input has {batch} rows, and another {}", other.dim(0));
        return Err(Error::new(ErrorKind::Shape, message));
    }
    let (graph, constants) = folded_graph(model, batch, cx.dtype())?;
    let (mut tensors, uses) = (vec![None; graph.value_count()], graph.use_counts());
    for (position, &value) in graph.inputs().iter().enumerate() {
        tensors[value.index()] = match constants.get(model, position) {
            None => Some(inputs[position].clone()),
            Some(_) if uses[value.index()] == 0 => None,
            Some(bytes) => {
                Some(internal::from_buffer(graph.type_of(value), Buffer::copy_of(bytes)?))
            }
        };
    }
    let read = |tensors: &[Option<Tensor>], values: &[Value]| -> Vec<Tensor> {
        values.iter().filter_map(|value| tensors[value.index()].clone()).collect()
    };
    for node in graph.nodes() {
        let operands = read(&tensors, &node.operands);
        let layer = &description(model).layers[node.tag as usize].name;
        let results = cx
            .named(layer, || internal::apply_all(&node.op, &operands.iter().collect::<Vec<_>>()))
            .map_err(|error| error.context(format_args!("in {layer:?}")))?;
        node.results.iter().zip(results).for_each(|(value, it)| tensors[value.index()] = Some(it));
    }
    Ok(read(&tensors, graph.outputs()))
}
