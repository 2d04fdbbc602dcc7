//! Cuts the caller's batches into the model's own, and keeps an even spread of them.

use bitgrad_autograd::{Error, ErrorKind, Result, Tensor, internal};
use bitgrad_cpu::Buffer;

use super::probe::Source;
use crate::predict::signature;

/// What the kept batches may take, unless [`KEPT`] asks for more.
const KEPT_BYTES: usize = 4 << 20;
/// The fewest and the most batches that there is room for.
const KEPT: (usize, usize) = (8, 256);

/// One of the model's batches.
pub(super) struct Batch {
    pub inputs: Vec<Buffer>,
    /// Those of its own. In the last batch, repeats of them may follow.
    pub samples: usize,
}

pub(super) struct Samples {
    /// Every `stride`th batch so far.
    kept: Vec<Batch>,
    capacity: usize,
    stride: usize,
    /// The batches so far, and their samples.
    batches: usize,
    count: usize,
}

impl Samples {
    pub fn new(source: &Source) -> Self {
        let bytes: usize = lengths(source).sum();
        let capacity = (KEPT_BYTES / bytes.max(1)).clamp(KEPT.0, KEPT.1) / 2 * 2;
        Self { kept: Vec::new(), capacity, stride: 1, batches: 0, count: 0 }
    }

    /// Calls `visit` on each batch of the model's size, with the number of its first sample.
    pub fn read(
        &mut self,
        source: &Source,
        batches: &mut dyn Iterator<Item = Result<Vec<Tensor>>>,
        visit: &mut dyn FnMut(&Batch, usize) -> Result<()>,
    ) -> Result<()> {
        let signature = signature(source.model, None);
        let inputs = lengths(source).map(Buffer::zeroed).collect::<Result<_, _>>()?;
        let mut own = Batch { inputs, samples: 0 };
        for batch in batches {
            let mut batch = batch?;
            // Labels may follow the inputs.
            batch.truncate(signature.len());
            internal::check_inputs(&signature, &batch)?;
            let rows = batch[0].dim(0);
            if let Some(other) = batch.iter().find(|input| input.dim(0) != rows) {
                let message = format!("one input has {rows} rows, and another {}", other.dim(0));
                return Err(Error::new(ErrorKind::Shape, message));
            }
            let batch = batch.iter().map(internal::on_host).collect::<Result<Vec<_>>>()?;
            let inputs: Option<Vec<_>> = batch.iter().map(internal::bytes).collect();
            let inputs = inputs.ok_or_else(|| {
                Error::new(ErrorKind::Usage, "a tensor of a compiled step has no values to run on")
            })?;
            for row in 0..rows {
                for (to, input) in own.inputs.iter_mut().zip(&inputs) {
                    let len = to.len() / source.batch;
                    to[own.samples * len..][..len].copy_from_slice(&input[row * len..][..len]);
                }
                own.samples += 1;
                if own.samples == source.batch {
                    visit(&own, self.count)?;
                    self.offer(&own)?;
                    own.samples = 0;
                }
            }
        }
        if own.samples > 0 {
            // Zeros might give NaN, or skew a model that mixes the samples of its batch.
            for input in &mut own.inputs {
                let len = input.len() / source.batch;
                for row in own.samples..source.batch {
                    input.copy_within(
                        (row - own.samples) * len..(row - own.samples + 1) * len,
                        row * len,
                    );
                }
            }
            visit(&own, self.count)?;
            self.offer(&own)?;
        }
        if self.count == 0 {
            return Err(Error::new(ErrorKind::Usage, "there are no samples to calibrate on"));
        }
        Ok(())
    }

    pub fn kept(&self) -> &[Batch] {
        &self.kept
    }

    /// The samples that were read.
    pub fn count(&self) -> usize {
        self.count
    }

    fn offer(&mut self, batch: &Batch) -> Result<()> {
        if self.batches.is_multiple_of(self.stride) {
            if self.kept.len() == self.capacity {
                self.kept = std::mem::take(&mut self.kept).into_iter().step_by(2).collect();
                self.stride *= 2;
            }
            let copies = batch.inputs.iter().map(|input| Buffer::copy_of(input));
            self.kept.push(Batch { inputs: copies.collect::<Result<_, _>>()?, ..*batch });
        }
        (self.batches, self.count) = (self.batches + 1, self.count + batch.samples);
        Ok(())
    }
}

/// The bytes of each input of a batch.
fn lengths<'a>(source: &'a Source) -> impl Iterator<Item = usize> + 'a {
    let inputs = &source.graph.inputs()[..source.model.inputs().len()];
    inputs.iter().map(|&input| source.graph.type_of(input).bytes())
}
