//! Sequences of many lengths, in batches of few shapes.

use std::fmt;
use std::sync::Arc;

use bitgrad_autograd::{DType, Error, ErrorKind, Result, Tensor, internal};

use super::{Dataset, rows};

/// With the short last batch, that leaves a step room to keep every trace.
const DEFAULT_BUCKETS: usize = 12;

/// A dataset whose samples start with a sequence of any length.
///
/// A batch has the sequences, padded behind to one length; then their `u8` mask of `[batch, length]`,
/// which is 1 for each real step; and then the samples' other tensors. Batches have at most 12
/// different lengths, so a step is compiled only so often. [`Batches::by_length`](super::Batches::by_length)
/// keeps the padding short.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_data::*};
/// let words = vec![
///     [Tensor::from([7, 8, 9]), Tensor::from(0)],
///     [Tensor::from([5]), Tensor::from(1)],
/// ];
/// let batch = Data::new(Padded::new(words)?).batches(2).get(0, 0)?;
/// assert_eq!(batch[0].to_vec::<i32>(), [7, 8, 9, 5, 0, 0]);
/// assert_eq!(batch[1].to_vec::<u8>(), [1, 1, 1, 1, 0, 0]);
/// assert_eq!(batch[2].to_vec::<i32>(), [0, 1]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Padded {
    dataset: Arc<dyn Dataset>,
    lengths: Arc<[usize]>,
    /// What batches are padded to, rising to the longest sample's length.
    padded_lengths: Vec<usize>,
    /// The position of each sequence among a sample's tensors, and what it is padded with.
    sequences: Vec<(usize, f64)>,
    has_mask: bool,
}

impl Padded {
    /// It reads each sample once, for its length.
    ///
    /// # Errors
    /// If a sample cannot be fetched, or does not start with a tensor that has an axis.
    pub fn new(dataset: impl Dataset + 'static) -> Result<Self> {
        let length = |index| length_of(&dataset.sample(index)?, 0, index);
        let lengths = (0..dataset.len()).map(length).collect::<Result<Vec<_>>>()?;
        Self::with_lengths(dataset, lengths)
    }

    /// [`Padded::new`], for samples whose lengths are known, so that none is read before its batch.
    ///
    /// # Errors
    /// If there is not one length for each sample.
    pub fn with_lengths(dataset: impl Dataset + 'static, lengths: Vec<usize>) -> Result<Self> {
        if lengths.len() != dataset.len() {
            let message =
                format!("there are {} lengths for {} samples", lengths.len(), dataset.len());
            return Err(Error::new(ErrorKind::Shape, message));
        }
        Ok(Self {
            dataset: Arc::new(dataset),
            padded_lengths: padded_lengths(&lengths, DEFAULT_BUCKETS),
            lengths: lengths.into(),
            sequences: vec![(0, 0.0)],
            has_mask: true,
        })
    }

    /// Pads the tensor at this position of each sample with `value`. Targets for each step need this.
    /// By default only the first is padded, with 0.
    #[must_use]
    pub fn pad(mut self, position: usize, value: f64) -> Self {
        self.sequences.retain(|&(other, _)| other != position);
        self.sequences.push((position, value));
        self
    }

    /// With false, batches have no mask: for a model that tells padding by its value.
    #[must_use]
    pub fn mask(self, has_mask: bool) -> Self {
        Self { has_mask, ..self }
    }

    /// How many different lengths batches may have. More save padding, but a step keeps only 16 traces.
    /// With 1, every batch has the length of the longest sample.
    #[must_use]
    pub fn buckets(self, count: usize) -> Self {
        Self { padded_lengths: padded_lengths(&self.lengths, count.max(1)), ..self }
    }

    fn rounded_up(&self, length: usize) -> usize {
        let at = self.padded_lengths.partition_point(|&padded| padded < length);
        self.padded_lengths.get(at).copied().unwrap_or(length)
    }

    /// A sample with its mask, at a length that is no less than its own.
    fn padded(&self, index: usize, length: usize) -> Result<Vec<Tensor>> {
        let (mut sample, own) = (self.dataset.sample(index)?, self.lengths[index]);
        for &(position, value) in &self.sequences {
            let found = length_of(&sample, position, index)?;
            if found != own {
                let message =
                    format!("tensor {position} of sample {index} has {found} steps, not {own}");
                return Err(Error::new(ErrorKind::Shape, message));
            }
            sample[position] = padded(&sample[position], length, value)?;
        }
        if self.has_mask {
            let mask = rows::build(DType::U8, &[length], |steps| {
                steps[..own].fill(1);
                Ok(())
            });
            sample.insert(1, mask?);
        }
        Ok(sample)
    }
}

fn length_of(sample: &[Tensor], position: usize, index: usize) -> Result<usize> {
    sample.get(position).and_then(|sequence| sequence.shape().first().copied()).ok_or_else(|| {
        let types = rows::types(sample);
        let message = format!(
            "tensor {position} of sample {index} must be a sequence, but the sample is {types:?}"
        );
        Error::new(ErrorKind::Shape, message)
    })
}

fn padded(sequence: &Tensor, length: usize, value: f64) -> Result<Tensor> {
    let (own, dtype) = (rows::bytes(sequence)?, sequence.dtype());
    let fill = Tensor::new(&[value], [1])?.cast(dtype);
    if !dtype.is_float() && fill.item::<f64>() != value {
        return Err(Error::new(ErrorKind::DType, format!("cannot pad {dtype} with {value}")));
    }
    let fill = internal::bytes(&fill).unwrap_or(&[0]);
    rows::build(dtype, &[&[length], &sequence.shape()[1..]].concat(), |bytes| {
        let (front, back) = bytes.split_at_mut(own.len());
        front.copy_from_slice(own);
        if fill.iter().any(|&byte| byte != 0) {
            back.chunks_exact_mut(fill.len()).for_each(|element| element.copy_from_slice(fill));
        }
        Ok(())
    })
}

/// At most `count` of the lengths, with the least ratio by which any sample is then padded.
fn padded_lengths(lengths: &[usize], count: usize) -> Vec<usize> {
    // No layer takes a sequence without steps.
    let mut distinct: Vec<usize> = lengths.iter().map(|&length| length.max(1)).collect();
    distinct.sort_unstable();
    distinct.dedup();
    // From the longest down, each serves all that it exceeds by no more than the ratio.
    let serving = |ratio: f64| {
        let (mut chosen, mut rest) = (Vec::new(), &distinct[..]);
        while let Some(&longest) = rest.last() {
            chosen.push(longest);
            rest = &rest[..rest.partition_point(|&length| length as f64 * ratio < longest as f64)];
        }
        chosen.reverse();
        chosen
    };
    let (mut low, mut high) = (1.0, distinct.last().map_or(1.0, |&longest| longest as f64));
    for _ in 0..60 {
        let middle = (low * high).sqrt();
        if serving(middle).len() > count { low = middle } else { high = middle }
    }
    serving(high)
}

impl Dataset for Padded {
    fn len(&self) -> usize {
        self.lengths.len()
    }

    fn sample(&self, index: usize) -> Result<Vec<Tensor>> {
        rows::check_index(index, self.len(), "sample")?;
        self.padded(index, self.rounded_up(self.lengths[index]))
    }

    fn batch(&self, indices: &[usize]) -> Result<Vec<Tensor>> {
        indices.iter().try_for_each(|&index| rows::check_index(index, self.len(), "sample"))?;
        let longest = indices.iter().map(|&index| self.lengths[index]).max();
        let length = self.rounded_up(longest.unwrap_or(0));
        let samples: Result<Vec<_>> =
            indices.iter().map(|&index| self.padded(index, length)).collect();
        rows::stack(&samples?, indices)
    }

    fn class_names(&self) -> Option<&[String]> {
        self.dataset.class_names()
    }

    fn padded_length(&self, index: usize) -> Option<usize> {
        self.lengths.get(index).map(|&length| self.rounded_up(length))
    }
}

impl fmt::Debug for Padded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Padded")
            .field("len", &self.len())
            .field("lengths", &self.padded_lengths)
            .finish_non_exhaustive()
    }
}
