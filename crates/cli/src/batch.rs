//! How many samples `run` takes at once.

use bitgrad::Result;
use bitgrad::runtime::{Model, Port};
use bitgrad_runtime::internal::bytes_to_run;

/// As in Keras's `predict`, which matters for a model that mixes the samples of a batch.
pub const KERAS_BATCH: usize = 32;

/// A batch takes about this much at most, unless one sample takes more.
const BUDGET_BYTES: u64 = 256 << 20;

/// Reading, converting and writing hold about this many `f32` copies beside the runner's own.
const COPIES: u64 = 3;

/// The most samples that fit the budget, up to Keras's number, or the model's own.
pub fn within_budget(model: &Model) -> Result<usize> {
    if let Some(fixed) = model.fixed_batch_size() {
        return Ok(fixed);
    }
    let values: usize = model.inputs().iter().chain(model.outputs()).map(Port::size).sum();
    let sample = bytes_to_run(model)? + COPIES * size_of::<f32>() as u64 * values as u64;
    Ok(((BUDGET_BYTES / sample.max(1)) as usize).clamp(1, KERAS_BATCH))
}
