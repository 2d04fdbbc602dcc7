//! What a run of `fit` has measured, and how far it has come.

mod csv;
#[cfg(feature = "plot")]
mod plot;

use std::collections::HashSet;

use bitgrad_autograd::internal::{epochs_begun, metric_sums, metrics_from_sums};
use bitgrad_autograd::{Error, ErrorKind, Metrics, Outcome, Result, Vars};
use bitgrad_data::Batches;
use bitgrad_data::internal::outline;

/// The metric that is the share of steps that overflowed.
const SKIPPED: &str = "skipped";
/// What the names of validation metrics start with.
const VALIDATION: &str = "val_";

/// The metrics of each epoch of a [`Trainer`](crate::Trainer)'s run, and the place from which
/// [`resume`](crate::Trainer::resume) goes on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    pub(crate) epochs: Vec<Metrics>,
    pub(crate) unfinished: Option<Unfinished>,
}

/// An epoch that has been begun.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Unfinished {
    /// Which of the data's epochs it is: a later one than its own number after an earlier `fit`.
    pub data_epoch: usize,
    pub batches_done: usize,
    /// With `samples`, what tells that a run is resumed on other batches.
    pub batches: usize,
    pub samples: usize,
    /// A checksum of the batch size and the shuffle.
    pub order: Option<u32>,
    pub metrics: Metrics,
}

impl History {
    /// The metrics of each finished epoch. Those of training are means over the epoch.
    pub fn epochs(&self) -> &[Metrics] {
        &self.epochs
    }

    /// The number of finished epochs.
    pub fn len(&self) -> usize {
        self.epochs.len()
    }

    /// Whether no epoch has finished.
    pub fn is_empty(&self) -> bool {
        self.epochs.is_empty()
    }

    /// The number of batches since the last finished epoch.
    pub fn batches_done(&self) -> usize {
        self.unfinished.as_ref().map_or(0, |epoch| epoch.batches_done)
    }

    /// A metric of the last finished epoch.
    pub fn last(&self, name: &str) -> Option<f32> {
        self.epochs.last()?.get(name)
    }

    /// The name of every metric, in the order in which they first appeared.
    pub fn names(&self) -> Vec<&str> {
        let mut seen = HashSet::new();
        let names = self.epochs.iter().flat_map(Metrics::iter).map(|(name, _)| name);
        names.filter(|&name| seen.insert(name)).collect()
    }

    /// The batches of all epochs, while one is in progress.
    #[cfg(feature = "tensorboard")]
    pub(crate) fn batches_in_all(&self) -> usize {
        let so_far = |epoch: &Unfinished| {
            self.len().saturating_mul(epoch.batches).saturating_add(epoch.batches_done)
        };
        self.unfinished.as_ref().map_or(0, so_far)
    }

    /// The epochs that have taken a step.
    pub(crate) fn epochs_begun(&self) -> usize {
        self.len() + usize::from(self.unfinished.is_some())
    }

    /// Which of the data's epochs the next batch is from.
    pub(crate) fn data_epoch(&self, vars: &Vars) -> usize {
        let new = || epochs_begun(vars).max(self.len());
        self.unfinished.as_ref().map_or_else(new, |epoch| epoch.data_epoch)
    }

    /// Takes in one step, and returns the epoch's metrics so far.
    pub(crate) fn add_batch(
        &mut self,
        outcome: &Outcome,
        batches: &Batches,
        data_epoch: usize,
    ) -> &Metrics {
        let earlier = data_epoch.saturating_sub(self.len());
        let epoch = self.unfinished.get_or_insert_with(|| Unfinished {
            data_epoch,
            batches: batches.len(),
            samples: batches.samples(),
            order: Some(order_of(batches, earlier)),
            ..Unfinished::default()
        });
        epoch.batches_done += 1;
        epoch.metrics.merge(outcome.metrics());
        if outcome.loss_scale().is_some() {
            epoch.metrics.merge(&metrics_from_sums([(SKIPPED, outcome.skipped().into(), 1.0)]));
        }
        &epoch.metrics
    }

    pub(crate) fn has_only_skipped(&self) -> bool {
        self.unfinished.as_ref().is_some_and(|epoch| {
            metric_sums(&epoch.metrics)
                .any(|(name, sum, _)| name == SKIPPED && sum == epoch.batches_done as f64)
        })
    }

    pub(crate) fn has_never_updated(&self) -> bool {
        self.epochs.iter().all(|metrics| metrics.get(SKIPPED) == Some(1.0))
    }

    /// Returns the metrics of the epoch that has ended.
    pub(crate) fn end_epoch(&mut self, validated: &Metrics) -> &Metrics {
        let trained = self.unfinished.take().unwrap_or_default().metrics;
        // Of a confusion matrix only the scores are kept, so that a history stays small.
        let mut metrics = metrics_from_sums(metric_sums(&trained));
        let renamed = |(name, sum, weight)| (format!("{VALIDATION}{name}"), sum, weight);
        metrics.merge(&metrics_from_sums(metric_sums(validated).map(renamed)));
        self.epochs.push(metrics);
        &self.epochs[self.epochs.len() - 1]
    }

    pub(crate) fn check_resumes_on(&self, given: &Batches) -> Result<()> {
        let Some(Unfinished { data_epoch, batches, samples, order, .. }) = self.unfinished else {
            return Ok(());
        };
        if (batches, samples) == (given.len(), given.samples()) {
            let earlier = data_epoch.saturating_sub(self.len());
            if order.is_none_or(|order| order == order_of(given, earlier)) {
                return Ok(());
            }
            let message = "the run stopped inside an epoch, and cannot go on with another batch size or shuffle";
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        let message = format!(
            "the run stopped inside an epoch of {samples} samples in {batches} batches, \
             and cannot go on with {} samples in {}",
            given.samples(),
            given.len()
        );
        Err(Error::new(ErrorKind::Mismatch, message))
    }
}

/// Checkpoints hold this, so it may never change. It covers the epochs of `earlier` runs, so that a
/// reader which does not know of them refuses to resume.
fn order_of(batches: &Batches, earlier: usize) -> u32 {
    let numbers = outline(batches).into_iter().chain((earlier > 0).then_some(earlier));
    crc32fast::hash(&numbers.flat_map(|number| (number as u64).to_le_bytes()).collect::<Vec<_>>())
}
