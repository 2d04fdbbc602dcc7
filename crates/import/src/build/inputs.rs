//! What the network takes.

use bitgrad_autograd::{DType, Error, ErrorKind, Result, Tensor, TensorSpec, internal};
use bitgrad_cpu::Buffer;
use bitgrad_ir::Type;

use crate::graph::{Graph, Input};
use crate::limits::{Budget, damaged};

/// Stands for a size that the file leaves open, in the trace that finds the ranks.
const OPEN_SIZE: usize = 224;

/// `given` has the shape of one sample for the first inputs.
pub(super) fn specs(graph: &Graph, given: &[Vec<usize>]) -> Result<Vec<TensorSpec>> {
    let inputs = &graph.inputs;
    let misuse = |message| Error::new(ErrorKind::Usage, message);
    if given.len() > inputs.len() {
        return Err(misuse(format!(
            "{} input shapes were given for {} inputs",
            given.len(),
            inputs.len()
        )));
    }
    let spec = |(at, Input { name, dtype, shape }): (usize, &Input)| {
        // The reader that fixes the batch has put the given sizes in.
        if let Some(shape) = shape.as_ref().filter(|_| graph.has_fixed_batch) {
            return Ok(TensorSpec::new(*dtype, shape.clone()).named(name));
        }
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

/// The inputs as the graph's nodes take them.
pub(super) fn as_taken(inputs: &[Tensor], keeps_dtypes: bool) -> Vec<Tensor> {
    inputs.iter().map(|input| input.cast(taken_as(input.dtype(), keeps_dtypes))).collect()
}

fn taken_as(dtype: DType, keeps_dtypes: bool) -> DType {
    if keeps_dtypes || dtype.is_float() { dtype } else { DType::F32 }
}

/// A batch to trace with, [as it is taken](as_taken). Its pages are never touched.
pub(super) fn probes(graph: &Graph, specs: &[TensorSpec], max_bytes: u64) -> Result<Vec<Tensor>> {
    let batch = graph.inputs.iter().find_map(|input| *input.shape.as_ref()?.first()?).unwrap_or(1);
    let budget = Budget::new(max_bytes);
    let probe = |spec: &TensorSpec| {
        let size = |(axis, size): (usize, &Option<usize>)| {
            size.unwrap_or(if axis == 0 { batch } else { OPEN_SIZE })
        };
        let shape: Vec<_> = spec.shape().iter().enumerate().map(size).collect();
        let ty = Type::new(taken_as(spec.dtype(), graph.keeps_dtypes), &shape).map_err(damaged)?;
        budget.spend(ty.bytes() as u64, &format!("the input {ty}"))?;
        Ok(internal::from_buffer(ty, Buffer::zeroed(ty.bytes())?))
    };
    specs.iter().map(probe).collect()
}
