//! What the network takes.

use bitgrad_autograd::{Error, ErrorKind, Result, Tensor, TensorSpec, internal};
use bitgrad_cpu::Buffer;
use bitgrad_ir::Type;

use crate::graph::Input;
use crate::limits::{Budget, damaged};

/// Stands for a size that the file leaves open, in the trace that finds the ranks.
const OPEN_SIZE: usize = 224;

/// `given` has the shape of one sample for the first inputs.
pub(super) fn specs(inputs: &[Input], given: &[Vec<usize>]) -> Result<Vec<TensorSpec>> {
    let misuse = |message| Error::new(ErrorKind::Usage, message);
    if given.len() > inputs.len() {
        return Err(misuse(format!(
            "{} input shapes were given for {} inputs",
            given.len(),
            inputs.len()
        )));
    }
    let spec = |(at, Input { name, dtype, shape }): (usize, &Input)| {
        let saved = shape.as_ref().and_then(|shape| shape.get(1..));
        let saved = saved.map(|sample| TensorSpec::new(*dtype, [&[None], sample].concat()));
        let spec = match (saved, given.get(at).map(|sample| TensorSpec::batch_of(*dtype, sample))) {
            (None, None) => {
                return Err(misuse(format!(
                    "the file has no shape for the input {name:?}; give it with `input_shape`"
                )));
            }
            (Some(saved), Some(given)) if !fits(saved.shape(), given.shape()) => {
                return Err(Error::new(
                    ErrorKind::Shape,
                    format!("the input {name:?} is {saved}, not {given}"),
                ));
            }
            (_, Some(spec)) | (Some(spec), None) => spec,
        };
        Ok(spec.named(name))
    };
    inputs.iter().enumerate().map(spec).collect()
}

fn fits(saved: &[Option<usize>], given: &[Option<usize>]) -> bool {
    saved.len() == given.len()
        && saved.iter().zip(given).all(|(saved, given)| saved.is_none() || saved == given)
}

/// A batch to trace with. Its pages are never touched.
pub(super) fn probes(
    inputs: &[Input],
    specs: &[TensorSpec],
    max_bytes: u64,
) -> Result<Vec<Tensor>> {
    let batch = inputs.iter().find_map(|input| *input.shape.as_ref()?.first()?).unwrap_or(1);
    let budget = Budget::new(max_bytes);
    let probe = |spec: &TensorSpec| {
        let sample = spec.shape()[1..].iter().map(|size| size.unwrap_or(OPEN_SIZE));
        let ty = Type::new(spec.dtype(), &[batch].into_iter().chain(sample).collect::<Vec<_>>())
            .map_err(damaged)?;
        budget.spend(ty.bytes() as u64, &format!("the input {ty}"))?;
        Ok(internal::from_buffer(ty, Buffer::zeroed(ty.bytes())?))
    };
    specs.iter().map(probe).collect()
}
