//! Cuts the caller's batches into the model's own, and keeps an even spread of them.

use bitgrad_autograd::{Error, ErrorKind, Result, Tensor, internal};
use bitgrad_cpu::Buffer;

use super::probe::Source;
use crate::predict::signature;

/// What the kept batches may take, unless [`KEPT`] asks for more.
const KEPT_BYTES: usize = 4 << 20;
/// The fewest and the most batches that there is room for.
const KEPT: (usize, usize) = (8, 256);

/// One of the model's batches: a buffer for each input.
pub(super) type Batch = Vec<Buffer>;

pub(super) struct Samples {
    /// Every `stride`th batch so far.
    kept: Vec<Batch>,
    capacity: usize,
    stride: usize,
    /// The batches so far.
    count: usize,
}

impl Samples {
    pub fn new(source: &Source) -> Self {
        let bytes: usize = lengths(source).sum();
        let capacity = (KEPT_BYTES / bytes.max(1)).clamp(KEPT.0, KEPT.1) / 2 * 2;
        Self { kept: Vec::new(), capacity, stride: 1, count: 0 }
    }

    /// Calls `visit` on each whole batch of the model's size, with the number of its first sample.
    pub fn read(
        &mut self,
        source: &Source,
        batches: &mut dyn Iterator<Item = Result<Vec<Tensor>>>,
        visit: &mut dyn FnMut(&Batch, usize) -> Result<()>,
    ) -> Result<()> {
        let signature = signature(source.model, None);
        let mut own = lengths(source).map(Buffer::zeroed).collect::<Result<Batch, _>>()?;
        let mut filled = 0;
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
                for (own, input) in own.iter_mut().zip(&inputs) {
                    let len = own.len() / source.batch;
                    own[filled * len..][..len].copy_from_slice(&input[row * len..][..len]);
                }
                filled = (filled + 1) % source.batch;
                if filled == 0 {
                    visit(&own, self.count * source.batch)?;
                    self.offer(&own)?;
                }
            }
        }
        if self.count == 0 {
            let message = match source.batch {
                1 => "there are no samples to calibrate on".into(),
                batch => {
                    format!("calibrating needs a whole batch of {batch} samples, not {filled}")
                }
            };
            return Err(Error::new(ErrorKind::Usage, message));
        }
        Ok(())
    }

    pub fn kept(&self) -> &[Batch] {
        &self.kept
    }

    /// The batches that were read.
    pub fn count(&self) -> usize {
        self.count
    }

    fn offer(&mut self, batch: &Batch) -> Result<()> {
        if self.count.is_multiple_of(self.stride) {
            if self.kept.len() == self.capacity {
                self.kept = std::mem::take(&mut self.kept).into_iter().step_by(2).collect();
                self.stride *= 2;
            }
            let copies = batch.iter().map(|input| Buffer::copy_of(input));
            self.kept.push(copies.collect::<Result<_, _>>()?);
        }
        self.count += 1;
        Ok(())
    }
}

/// The bytes of each input of a batch.
fn lengths<'a>(source: &'a Source) -> impl Iterator<Item = usize> + 'a {
    let inputs = &source.graph.inputs()[..source.model.inputs().len()];
    inputs.iter().map(|&input| source.graph.type_of(input).bytes())
}
