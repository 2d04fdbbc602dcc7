//! Which samples of a dataset are used, in which order, and what is done to each.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use bitgrad_autograd::{Result, Tensor};

use super::dataset::{InMemory, Zip};
use super::random::{Key, Purpose, Stream};
use super::{Batches, Dataset, rows};

type Transform = dyn Fn(Vec<Tensor>, &Place<'_>) -> Result<Vec<Tensor>> + Send + Sync;

/// Where a batch comes from, and how far through the transforms it is.
pub(crate) struct Place<'a> {
    /// Those of its samples in the dataset.
    pub indices: &'a [usize],
    epoch: usize,
    data: &'a Data,
    stage: usize,
}

impl Place<'_> {
    /// A random sample for each key, after the same transforms. They are drawn from the part that is
    /// being fetched, so none crosses a split.
    pub fn partners(&self, keys: &[Key]) -> Result<Vec<Tensor>> {
        let partner = |key: &Key| self.data.unshuffled_index(key.derive(0).below(self.data.len));
        self.data.fetch_through(self.stage, self.epoch, &Vec::from_iter(keys.iter().map(partner)))
    }
}

/// A dataset with its order and augmentation. Each method returns a new handle on the same samples.
#[derive(Clone)]
pub struct Data {
    dataset: Arc<dyn Dataset>,
    /// Each is a part of the one before it.
    parts: Vec<Part>,
    len: usize,
    shuffle: Option<u64>,
    transforms: Vec<Arc<Transform>>,
    /// Of the transforms that are random.
    streams: Vec<Stream>,
    /// Whether it is a part of a split that came after such a transform.
    split_after_augmenting: bool,
    /// The loops that have begun. Handles share it until one is given a seed, so that parts and
    /// batches which are made anew for each loop go on too.
    passes: Arc<Mutex<HashMap<Looped, usize>>>,
}

/// What a loop goes over: the nested parts, the length of the last, and the shard.
type Looped = (Vec<Part>, usize, Shard);

/// Which of how many parts of each batch.
pub(crate) type Shard = (usize, usize);

/// A run of positions in a larger set, as that is ordered in epoch 0.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Part {
    start: usize,
    whole_len: usize,
    whole_shuffle: Option<u64>,
}

impl Data {
    /// From a dataset of your own.
    pub fn new(dataset: impl Dataset + 'static) -> Self {
        Self {
            len: dataset.len(),
            dataset: Arc::new(dataset),
            parts: Vec::new(),
            shuffle: None,
            transforms: Vec::new(),
            streams: Vec::new(),
            split_after_augmenting: false,
            passes: Arc::default(),
        }
    }

    /// From tensors whose first axis counts the samples: inputs first, then targets.
    ///
    /// # Errors
    /// If their first axes differ.
    pub fn from_tensors(tensors: impl IntoIterator<Item = Tensor>) -> Result<Self> {
        InMemory::new(tensors.into_iter().collect()).map(Self::new)
    }

    /// From two datasets side by side, such as a file of inputs and a file of labels.
    ///
    /// # Errors
    /// If their lengths differ.
    pub fn zip(first: impl Dataset + 'static, second: impl Dataset + 'static) -> Result<Self> {
        Zip::new(first, second).map(Self::new)
    }

    /// The number of samples.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no samples.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// In a random order that is new in each [epoch](Batches::epoch). A seed gives the same orders
    /// each time that it is given, so call this once, in front of the loop over epochs.
    #[must_use]
    pub fn shuffled(&self, seed: u64) -> Self {
        Self { shuffle: Some(seed), passes: Arc::default(), ..self.clone() }
    }

    /// In one order in every epoch: the dataset's, or that in which a [`split`](Self::split) cut it.
    #[must_use]
    pub fn unshuffled(&self) -> Self {
        Self { shuffle: None, passes: Arc::default(), ..self.clone() }
    }

    /// The first `count` samples, or all if there are fewer. See [`split`](Self::split).
    #[must_use]
    pub fn take(&self, count: usize) -> Self {
        self.part(0..count.min(self.len))
    }

    /// The first `count` samples, and the rest.
    ///
    /// Shuffled data is cut at random, but once: each part is reshuffled in every epoch, and no
    /// sample ever moves from one to the other.
    ///
    /// Split before augmenting: a `Trainer` refuses to validate on a part of augmented data.
    #[must_use]
    pub fn split(&self, count: usize) -> (Self, Self) {
        let (count, split_after_augmenting) = (count.min(self.len), !self.streams.is_empty());
        let part = |positions| Self { split_after_augmenting, ..self.part(positions) };
        (part(0..count), part(count..self.len))
    }

    fn part(&self, positions: Range<usize>) -> Self {
        let mut data = Self { len: positions.len(), ..self.clone() };
        let start = positions.start;
        data.parts.push(Part { start, whole_len: self.len, whole_shuffle: self.shuffle });
        data
    }

    /// With a function applied to each sample. [`Batches::map`] is faster where it will do.
    #[must_use]
    pub fn map<const I: usize, const O: usize>(
        &self,
        function: impl Fn(&[Tensor; I]) -> [Tensor; O] + Send + Sync + 'static,
    ) -> Self {
        self.transformed(move |batch, place| {
            map_samples(&batch, place.indices, |_, sample| function(sample))
        })
    }

    /// [`map`](Self::map) for random augmentation of your own. The function also gets 64 random
    /// bits, new for each sample, epoch and stage, even of stages with one seed.
    #[must_use]
    pub fn augment<const I: usize, const O: usize>(
        &self,
        seed: u64,
        function: impl Fn(u64, &[Tensor; I]) -> [Tensor; O] + Send + Sync + 'static,
    ) -> Self {
        self.augmented(Purpose::Custom, seed, move |batch, place, keys| {
            map_samples(&batch, place.indices, |row, sample| function(keys[row].0, sample))
        })
    }

    /// In batches of `size`; the last may be smaller.
    ///
    /// # Panics
    /// If `size` is 0.
    #[track_caller]
    pub fn batches(&self, size: usize) -> Batches {
        Batches::new(self.clone(), size)
    }

    /// All samples as one batch, as in epoch 0.
    ///
    /// # Errors
    /// If a sample cannot be fetched, or they differ in shape.
    pub fn tensors(&self) -> Result<Vec<Tensor>> {
        self.fetch(0, &Vec::from_iter((0..self.len).map(|position| self.index(0, position))))
    }

    pub(crate) fn transformed(
        &self,
        transform: impl Fn(Vec<Tensor>, &Place<'_>) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Self {
        let mut data = self.clone();
        data.transforms.push(Arc::new(transform));
        data
    }

    /// With a transform that gets a key for each sample.
    pub(crate) fn augmented(
        &self,
        purpose: Purpose,
        seed: u64,
        transform: impl Fn(Vec<Tensor>, &Place<'_>, &[Key]) -> Result<Vec<Tensor>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        let is_alike = |earlier: &&Stream| (earlier.purpose, earlier.seed) == (purpose, seed);
        let stream = Stream { purpose, seed, repeat: self.streams.iter().filter(is_alike).count() };
        let mut data = self.transformed(move |batch, place| {
            let key = stream.key(place.epoch);
            let keys: Vec<_> =
                place.indices.iter().map(|&index| key.derive(index as u64)).collect();
            transform(batch, place, &keys)
        });
        data.streams.push(stream);
        Self { passes: Arc::default(), ..data }
    }

    /// The epoch for a loop that begins now. Each part and shard counts its own, so ranks stay in
    /// step even if one of them also looks at the whole batches.
    pub(crate) fn begin_pass(&self, shard: Shard) -> usize {
        let mut passes = self.passes.lock().unwrap_or_else(PoisonError::into_inner);
        let begun = passes.entry((self.parts.clone(), self.len, shard)).or_default();
        std::mem::replace(begun, *begun + 1)
    }

    pub(crate) fn class_names(&self) -> Option<&[String]> {
        self.dataset.class_names()
    }

    pub(crate) fn padded_length(&self, index: usize) -> Option<usize> {
        self.dataset.padded_length(index)
    }

    pub(crate) fn shuffle_seed(&self) -> Option<u64> {
        self.shuffle
    }

    pub(crate) fn is_split_after_augmenting(&self) -> bool {
        self.split_after_augmenting
    }

    /// These samples of the dataset, as an epoch transforms them.
    pub(crate) fn fetch(&self, epoch: usize, indices: &[usize]) -> Result<Vec<Tensor>> {
        self.fetch_through(self.transforms.len(), epoch, indices)
    }

    /// These samples of the dataset, after the first `stages` transforms.
    fn fetch_through(&self, stages: usize, epoch: usize, indices: &[usize]) -> Result<Vec<Tensor>> {
        let batch = self.dataset.batch(indices)?;
        rows::check_len(&batch, indices.len())?;
        self.transforms[..stages].iter().enumerate().try_fold(batch, |batch, (stage, transform)| {
            transform(batch, &Place { indices, epoch, data: self, stage })
        })
    }

    pub(crate) fn index(&self, epoch: usize, position: usize) -> usize {
        self.unshuffled_index(ordered(self.shuffle, epoch, position, self.len))
    }

    fn unshuffled_index(&self, position: usize) -> usize {
        self.parts.iter().rfold(position, |position, part| {
            ordered(part.whole_shuffle, 0, part.start + position, part.whole_len)
        })
    }
}

fn ordered(shuffle: Option<u64>, epoch: usize, position: usize, len: usize) -> usize {
    match shuffle {
        Some(seed) => {
            Stream { purpose: Purpose::Shuffle, seed, repeat: 0 }.key(epoch).permute(position, len)
        }
        None => position,
    }
}

/// `function` takes a sample's row in the batch, and the sample.
fn map_samples<const I: usize, const O: usize>(
    batch: &[Tensor],
    indices: &[usize],
    function: impl Fn(usize, &[Tensor; I]) -> [Tensor; O],
) -> Result<Vec<Tensor>> {
    let apply = |row| Ok(function(row, rows::as_array(&rows::sample(batch, row)?)?).into());
    rows::stack(&(0..indices.len()).map(apply).collect::<Result<Vec<_>>>()?, indices)
}

impl fmt::Debug for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Data")
            .field("len", &self.len)
            .field("shuffle", &self.shuffle)
            .finish_non_exhaustive()
    }
}
