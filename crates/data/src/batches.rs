//! Cutting an epoch into batches, and fetching them ahead of their use.

use std::ops::Range;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::JoinHandle;
use std::{panic, thread};

use bitgrad_autograd::{Device, Error, ErrorKind, Ranks, Result, Tensor};

use super::by_length::ByLength;
use super::pipeline::Shard;
use super::{Data, rows};

/// [`Data`] in batches. [`epoch`](Self::epoch) gives any epoch, the same each time.
///
/// Each loop over the batches themselves gives the next epoch, from 0 on. Clones, and other batches
/// of the same `Data`, share that count.
#[derive(Clone, Debug)]
pub struct Batches {
    pub(crate) data: Data,
    size: usize,
    drop_last: bool,
    prefetch: usize,
    /// What is fetched of each batch.
    part: Shard,
    pub(crate) by_length: Option<ByLength>,
    /// The first device that each batch is sent to.
    destination: Option<Device>,
}

impl Batches {
    #[track_caller]
    pub(crate) fn new(data: Data, size: usize) -> Self {
        assert!(size > 0, "the batch size must be at least 1");
        Self {
            data,
            size,
            drop_last: false,
            prefetch: 0,
            part: (0, 1),
            by_length: None,
            destination: None,
        }
    }

    /// Leaves out the last batch of each epoch if it is smaller than the others.
    #[must_use]
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// Puts [`Padded`](super::Padded) sequences of like length in one batch, so that little time goes
    /// to padding. Shuffled data gives other batches in each epoch, in a random order.
    ///
    /// # Errors
    /// If the dataset does not know its samples' lengths.
    pub fn by_length(self) -> Result<Self> {
        if !self.data.is_empty() && self.data.padded_length(self.data.index(0, 0)).is_none() {
            let message = "the dataset does not know its samples' lengths; wrap it in `Padded`";
            return Err(Error::new(ErrorKind::Usage, message));
        }
        Ok(Self { by_length: Some(ByLength::default()), ..self })
    }

    /// Prepares up to `depth` batches ahead on another thread. The batches are the same.
    #[must_use]
    pub fn prefetch(self, depth: usize) -> Self {
        Self { prefetch: depth, ..self }
    }

    /// Only this rank's rows of each batch, for a loop of your own: `fit` and `evaluate` do it
    /// themselves. Shards differ by at most one row, and that of a small batch may have none.
    #[must_use]
    pub fn shard(self, ranks: &Ranks) -> Self {
        self.part(ranks.rank(), ranks.count())
    }

    pub(crate) fn part(self, rank: usize, ranks: usize) -> Self {
        Self { part: (rank, ranks), ..self }
    }

    pub(crate) fn outline(&self) -> Vec<usize> {
        let first = self.indices(0, 0..self.data.len().min(64));
        [self.data.len(), self.samples(), self.size].into_iter().chain(first).collect()
    }

    /// With a function applied to each batch.
    ///
    /// ```
    /// # use {bitgrad_autograd::*, bitgrad_data::*};
    /// let pixels = Tensor::new(&[0u8, 255], [2, 1])?;
    /// let data = Data::from_tensors([pixels, Tensor::from([7, 3])])?;
    /// let batches = data.batches(2).map(|[x, y]| [x.cast(DType::F32) / 127.5 - 1.0, y.clone()]);
    /// assert_eq!(batches.get(0, 0)?[0].to_vec::<f32>(), [-1.0, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    pub fn map<const I: usize, const O: usize>(
        self,
        function: impl Fn(&[Tensor; I]) -> [Tensor; O] + Send + Sync + 'static,
    ) -> Self {
        let data =
            self.data.transformed(move |batch, _| Ok(function(rows::as_array(&batch)?).into()));
        Self { data, ..self }
    }

    /// On a device, for a loop of your own: `fit`, `evaluate` and `predict` do it themselves. For a GPU,
    /// another thread makes each batch in pinned memory, and uploads it while the step before runs.
    /// A later [`map`](Self::map) runs on the device, so that bytes can travel in place of floats.
    #[must_use]
    pub fn to_device(self, device: Device) -> Self {
        let send =
            move |batch: Vec<Tensor>| batch.iter().map(|part| part.to_device(device)).collect();
        let data = self.data.transformed(move |batch, _| Ok(send(batch)));
        let prefetch = self.prefetch.max(device.is_gpu().into());
        Self { data, prefetch, destination: self.destination.or(Some(device)), ..self }
    }

    /// The number of batches in an epoch.
    pub fn len(&self) -> usize {
        self.samples().div_ceil(self.size)
    }

    /// Whether an epoch has no batch.
    pub fn is_empty(&self) -> bool {
        self.samples() == 0
    }

    /// The number of samples in an epoch, on all ranks together.
    pub fn samples(&self) -> usize {
        self.data.len() - if self.drop_last { self.data.len() % self.size } else { 0 }
    }

    /// One batch of one epoch, both counted from 0.
    ///
    /// # Errors
    /// If the epoch has no such batch, or a sample cannot be fetched.
    pub fn get(&self, epoch: usize, batch: usize) -> Result<Vec<Tensor>> {
        rows::check_index(batch, self.len(), "batch")?;
        let (start, own) = (batch * self.size, self.positions(batch));
        if !own.is_empty() {
            let indices = self.indices(epoch, own);
            return rows::bound_for(self.destination, || self.data.fetch(epoch, &indices));
        }
        // An empty shard takes its types from a sample.
        let emptied = |part: Tensor| match part.shape() {
            [1, ..] => part.slice(0, ..0),
            _ => part,
        };
        let sample = self.data.fetch(epoch, &self.indices(epoch, start..start + 1))?;
        Ok(sample.into_iter().map(emptied).collect())
    }

    /// The dataset's index for each of these positions of an epoch.
    fn indices(&self, epoch: usize, positions: Range<usize>) -> Vec<usize> {
        match &self.by_length {
            Some(sorted) => sorted.order(&self.data, self.size, epoch)[positions].to_vec(),
            None => positions.map(|position| self.data.index(epoch, position)).collect(),
        }
    }

    /// Where this rank's rows of a batch lie in the epoch.
    fn positions(&self, batch: usize) -> Range<usize> {
        let start = batch * self.size;
        let (rows, (rank, ranks)) = (self.size.min(self.data.len() - start), self.part);
        let edge = |rank: usize| start + rank * (rows / ranks) + rank.min(rows % ranks);
        edge(rank)..edge(rank + 1)
    }

    /// The dataset's index of a row of a batch, unless a `map` has added that row.
    pub(crate) fn index(&self, epoch: usize, batch: usize, row: usize) -> Option<usize> {
        self.indices(epoch, self.positions(batch)).get(row).copied()
    }

    /// The batches of one epoch, counted from 0. Those that are [skipped](Iterator::skip) are not
    /// fetched.
    pub fn epoch(&self, epoch: usize) -> Epoch {
        Epoch { batches: self.clone(), epoch, remaining: 0..self.len(), worker: None }
    }
}

impl IntoIterator for &Batches {
    type Item = Result<Vec<Tensor>>;
    type IntoIter = Epoch;

    fn into_iter(self) -> Epoch {
        self.epoch(self.data.begin_pass(self.part))
    }
}

impl IntoIterator for Batches {
    type Item = Result<Vec<Tensor>>;
    type IntoIter = Epoch;

    fn into_iter(self) -> Epoch {
        (&self).into_iter()
    }
}

/// The batches of one epoch, in order.
#[derive(Debug)]
pub struct Epoch {
    batches: Batches,
    epoch: usize,
    remaining: Range<usize>,
    worker: Option<Worker>,
}

impl Iterator for Epoch {
    type Item = Result<Vec<Tensor>>;

    fn next(&mut self) -> Option<Self::Item> {
        let batch = self.remaining.next()?;
        if self.worker.is_none() && self.batches.prefetch > 0 {
            self.worker =
                Worker::start(self.batches.clone(), self.epoch, batch..self.remaining.end);
        }
        let prefetched = self.worker.as_mut().and_then(Worker::receive);
        prefetched.or_else(|| Some(self.batches.get(self.epoch, batch)))
    }

    fn nth(&mut self, skipped: usize) -> Option<Self::Item> {
        if skipped > 0 {
            self.worker = None;
            self.remaining.nth(skipped - 1);
        }
        self.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.remaining.size_hint()
    }
}

impl ExactSizeIterator for Epoch {}

/// A thread that fetches batches until there are no more, or until it is dropped.
#[derive(Debug)]
struct Worker(Option<(Fetched, JoinHandle<()>)>);

type Fetched = Receiver<Result<Vec<Tensor>>>;

impl Worker {
    /// `None` if the system has no thread to give.
    fn start(batches: Batches, epoch: usize, range: Range<usize>) -> Option<Self> {
        // One more waits in the hands of the sender.
        let (sender, receiver) = sync_channel(batches.prefetch.min(range.len()) - 1);
        let fetch = move || {
            for batch in range {
                if sender.send(batches.get(epoch, batch)).is_err() {
                    break;
                }
            }
        };
        let thread = thread::Builder::new().name("bitgrad-prefetch".into()).spawn(fetch).ok()?;
        Some(Self(Some((receiver, thread))))
    }

    /// The next batch. A panic in the user's code is passed on, so that no epoch ends early.
    fn receive(&mut self) -> Option<Result<Vec<Tensor>>> {
        let received = self.0.as_ref()?.0.recv().ok();
        if received.is_none() {
            self.stop().unwrap_or_else(|payload| panic::resume_unwind(payload));
        }
        received
    }

    fn stop(&mut self) -> thread::Result<()> {
        let Some((receiver, thread)) = self.0.take() else { return Ok(()) };
        drop(receiver);
        thread.join()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // A panic over a batch that nobody asked for is of no consequence.
        let _ = self.stop();
    }
}
