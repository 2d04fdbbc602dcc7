//! The one interface of the runners: tensors in, and tensors out.

use bitgrad_autograd::{Error, ErrorKind, Result, Tensor, TensorSpec, internal};
use bitgrad_cpu::Buffer;
use bitgrad_ir::Type;
use bitgrad_runtime::{Model, Port, Runner, Values};

/// Either runner, for the command and the tests. Hidden, so that the runners' docs do not list it.
#[doc(hidden)]
pub trait Predict {
    /// As [`DeviceRunner::run`](crate::DeviceRunner::run). A [`Runner`] takes only its own sizes.
    ///
    /// # Errors
    /// As that.
    fn predict(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>>;
}

impl Predict for Runner {
    fn predict(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let batch = self.batch_size();
        internal::check_inputs(&signature(self.model(), Some(batch)), inputs)?;
        let on_host = inputs.iter().map(internal::on_host).collect::<Result<Vec<_>>>()?;
        let no_values =
            || Error::new(ErrorKind::Usage, "a tensor of a compiled step has no values to run on");
        let values = |input| {
            Values::from_bytes(Tensor::dtype(input), internal::bytes(input).ok_or_else(no_values)?)
        };
        let inputs = on_host.iter().map(values).collect::<Result<Vec<_>>>()?;
        let tensor = |(port, values): (&Port, Values)| {
            let ty = Type::new(port.dtype(), &[&[batch], port.shape()].concat())?;
            Ok(internal::from_buffer(ty, Buffer::copy_of(values.as_bytes())?))
        };
        self.run_values(&inputs)?.iter().map(tensor).collect()
    }
}

/// The model at the sizes of a batch that fits its [`signature`].
pub(crate) fn sized_for(model: &Model, inputs: &[Tensor]) -> Result<Model> {
    model.with_input_shapes(&inputs.iter().map(|input| &input.shape()[1..]).collect::<Vec<_>>())
}

/// What the model takes, in batches of one size or of any.
pub(crate) fn signature(model: &Model, batch: Option<usize>) -> Vec<TensorSpec> {
    let spec = |port: &Port| {
        let is_open =
            |position| port.axis_name(position).is_some_and(|it| model.axis_size(it).is_none());
        let size = |(position, &size): (usize, &usize)| (!is_open(position)).then_some(size);
        let sizes = [batch].into_iter().chain(port.shape().iter().enumerate().map(size));
        TensorSpec::new(port.dtype(), sizes.collect::<Vec<_>>()).named(port.name())
    };
    model.inputs().iter().map(spec).collect()
}
