use bitgrad_autograd::{Error, ErrorKind, Result, Tensor};

use super::rows;

/// Samples that are fetched by index. Only the batches in use are in memory, so the set may be
/// larger than that. Give one to [`Data::new`](super::Data::new).
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_data::*};
/// struct Squares;
///
/// impl Dataset for Squares {
///     fn len(&self) -> usize {
///         1_000_000_000
///     }
///
///     fn sample(&self, index: usize) -> Result<Vec<Tensor>> {
///         let x = index as f32;
///         Ok(vec![Tensor::from([x]), Tensor::from([x * x])])
///     }
/// }
///
/// let batch = Data::new(Squares).batches(2).get(0, 1)?;
/// assert_eq!(batch[1].to_vec::<f32>(), [4.0, 9.0]);
/// # Ok::<(), Error>(())
/// ```
pub trait Dataset: Send + Sync {
    /// The number of samples. It must not change.
    fn len(&self) -> usize;

    /// Whether there are no samples.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The tensors of one sample, without a batch axis: inputs first, then targets.
    fn sample(&self, index: usize) -> Result<Vec<Tensor>>;

    /// These samples, stacked along a new first axis. Override it if there is a faster way.
    fn batch(&self, indices: &[usize]) -> Result<Vec<Tensor>> {
        let samples: Result<Vec<_>> = indices.iter().map(|&index| self.sample(index)).collect();
        rows::stack(&samples?, indices)
    }

    /// The class that each label stands for, if that is known. A `Trainer` refuses to train and
    /// evaluate on sets in which a label stands for different classes.
    fn class_names(&self) -> Option<&[String]> {
        None
    }

    /// The length that a sample has in a batch of its like, if the samples are sequences.
    /// [`Batches::by_length`](super::Batches::by_length) sorts by it.
    fn padded_length(&self, index: usize) -> Option<usize> {
        let _ = index;
        None
    }
}

/// Samples in memory. Unlike the rows of a tensor, they may differ in length: see [`Padded`](super::Padded).
impl<const N: usize> Dataset for Vec<[Tensor; N]> {
    fn len(&self) -> usize {
        self.as_slice().len()
    }

    fn sample(&self, index: usize) -> Result<Vec<Tensor>> {
        rows::check_index(index, self.as_slice().len(), "sample")?;
        Ok(self[index].to_vec())
    }
}

/// Tensors that have the same number of rows.
pub(crate) struct InMemory(Vec<Tensor>);

impl InMemory {
    pub fn new(tensors: Vec<Tensor>) -> Result<Self> {
        let Some(&len) = tensors.first().and_then(|tensor| tensor.shape().first()) else {
            let message = "a dataset needs a tensor whose first axis counts the samples";
            return Err(Error::new(ErrorKind::Shape, message));
        };
        rows::check_len(&tensors, len)?;
        tensors.iter().try_for_each(|tensor| rows::bytes(tensor).map(drop))?;
        Ok(Self(tensors))
    }
}

impl Dataset for InMemory {
    fn len(&self) -> usize {
        self.0[0].shape()[0]
    }

    fn sample(&self, index: usize) -> Result<Vec<Tensor>> {
        rows::sample(&self.0, index)
    }

    fn batch(&self, indices: &[usize]) -> Result<Vec<Tensor>> {
        self.0.iter().map(|tensor| rows::gather(tensor, indices)).collect()
    }
}

/// Two datasets of one length.
pub(crate) struct Zip<A, B>(A, B);

impl<A: Dataset, B: Dataset> Zip<A, B> {
    pub fn new(first: A, second: B) -> Result<Self> {
        if first.len() != second.len() {
            let message = format!("cannot pair {} samples with {}", first.len(), second.len());
            return Err(Error::new(ErrorKind::Shape, message));
        }
        Ok(Self(first, second))
    }
}

impl<A: Dataset, B: Dataset> Dataset for Zip<A, B> {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn sample(&self, index: usize) -> Result<Vec<Tensor>> {
        Ok([self.0.sample(index)?, self.1.sample(index)?].concat())
    }

    fn batch(&self, indices: &[usize]) -> Result<Vec<Tensor>> {
        Ok([self.0.batch(indices)?, self.1.batch(indices)?].concat())
    }

    fn class_names(&self) -> Option<&[String]> {
        self.1.class_names().or(self.0.class_names())
    }

    fn padded_length(&self, index: usize) -> Option<usize> {
        self.0.padded_length(index).max(self.1.padded_length(index))
    }
}
