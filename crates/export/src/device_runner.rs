//! Runs a packed model on any device, by replaying the runtime's folded graph in an eval step.

use std::fmt;

use bitgrad_autograd::{
    Cx, DType, Device, Error, ErrorKind, Eval, Precision, Result, Step, Tensor, Vars, internal,
};
use bitgrad_cpu::Buffer;
use bitgrad_ir::Value;
use bitgrad_runtime::Model;
use bitgrad_runtime::internal::{Plain, description, folded_graph};

use crate::device_state::DeviceState;
use crate::predict::{Predict, signature, sized_for};

/// A packed [`Model`] on a [`Device`], above all a GPU. It takes batches of any size, and any sizes
/// of the axes that the model leaves open.
///
/// If the model [has state](Model::has_state), each run goes on where the last one ended, and a run
/// that fails leaves the state as it was.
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
    model: Model,
    step: Step<'static, Eval>,
    vars: Vars,
    state: DeviceState,
}

impl DeviceRunner {
    /// Kernels are chosen, and weights sent to the device, at the first batch of each size.
    pub fn new(model: &Model, device: Device) -> Self {
        let step = step_of(model);
        Self { model: model.clone(), step, vars: Vars::new(device, 0), state: DeviceState::Initial }
    }

    /// The type of the float layers' operands, and of the sums of residual connections. Binary sums
    /// stay exact, and all other arithmetic stays `f32`. Rounding can flip a sign, so check the
    /// model's accuracy.
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { step: self.step.precision(precision), ..self }
    }

    /// The model's outputs, on the runner's device, for one tensor per input, on any device. Both
    /// are in the order of the model's ports, and have a batch axis.
    ///
    /// # Errors
    /// If the inputs do not fit the model, or have a NaN that a binary layer would hide, or the
    /// device fails or has too little memory.
    #[track_caller]
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let Self { model, step, vars, state } = self;
        if !model.has_state() {
            return Ok(step.run(vars, inputs)?.into_outputs());
        }
        internal::check_inputs(&signature(model, None), inputs)?;
        let mut stream = state.stream_for(model, inputs, vars.device())?;
        let ran = step.run(vars, &[inputs, stream.tensors()].concat());
        let mut outputs = ran?.into_outputs();
        let next = outputs.split_off(model.outputs().len());
        // A cache is written in place only if nothing else holds it.
        *state = DeviceState::Initial;
        let advanced = stream.advance(next);
        *state = DeviceState::Running(stream);
        advanced.map(|()| outputs)
    }

    /// Begins a new stream, which may have another batch size.
    pub fn reset(&mut self) {
        self.state = DeviceState::Initial;
    }

    /// A copy of the state, in the form of [`Runner::save_state`](bitgrad_runtime::Runner::save_state).
    ///
    /// # Errors
    /// If the device fails, or no run has yet given the state a batch size.
    pub fn save_state(&self) -> Result<Vec<u8>> {
        self.state.save(&self.model)
    }

    /// Goes on from a state that any runner of this model has saved. The next run must have the batch
    /// size that it was saved for.
    ///
    /// # Errors
    /// If the bytes are damaged, or of another model. The state is then as it was.
    pub fn restore_state(&mut self, saved: &[u8]) -> Result<()> {
        self.state = DeviceState::restored(&self.model, saved)?;
        Ok(())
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

/// The step that a [`DeviceRunner`] replays.
pub fn step_of(model: &Model) -> Step<'static, Eval> {
    let own = model.clone();
    let step = Step::eval_variadic(move |cx, inputs| {
        forward(&own, cx, inputs).unwrap_or_else(|error| vec![cx.fail(error)])
    });
    // The state comes behind the inputs, and its sizes are not known yet.
    if model.has_state() { step } else { step.signature(signature(model, None)) }
}

/// The folded graph for these inputs of the model.
pub(crate) fn graph_for(model: &Model, inputs: &[Tensor], precision: DType) -> Result<Plain> {
    let batch = inputs.first().map_or(0, |first| first.dim(0));
    if let Some(other) = inputs.iter().find(|input| input.dim(0) != batch) {
        let message = format!("one input has {batch} rows, and another {}", other.dim(0));
        return Err(Error::new(ErrorKind::Shape, message));
    }
    Ok(folded_graph(&sized_for(model, inputs)?, batch, precision)?.0)
}

/// `inputs` are the model's, and then its state's.
fn forward(model: &Model, cx: &Cx, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let Plain { graph, constants, .. } =
        graph_for(model, &inputs[..model.inputs().len()], cx.dtype())?;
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
