//! What a run of `fit` has measured, and how far it has come.

#[cfg(feature = "plot")]
mod plot;

use std::collections::HashSet;
use std::path::Path;

use bitgrad_autograd::internal::{FileFormat, metric_sums, metrics_from_sums, write_atomically};
use bitgrad_autograd::{Error, ErrorKind, Metrics, Outcome, Result};
use bitgrad_ir::Printable;

use crate::data::Batches;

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

    /// A header, then a row for each epoch, counted from 1. A metric that an epoch lacks is blank.
    pub fn to_csv(&self) -> String {
        let names = self.names();
        let mut text = csv_row("epoch".into(), names.iter().map(|name| quoted(name)));
        for (epoch, metrics) in (1..).zip(&self.epochs) {
            let cell = |name: &&str| metrics.get(name).map_or(String::new(), |x| x.to_string());
            text += &csv_row(epoch.to_string(), names.iter().map(cell));
        }
        text
    }

    /// Writes [`to_csv`](Self::to_csv) to a file, atomically.
    ///
    /// # Errors
    /// If it cannot be written.
    pub fn save_csv(&self, path: impl AsRef<Path>) -> Result<()> {
        write_atomically(path, FileFormat::History, self.to_csv().as_bytes())
    }

    /// Takes in one step, and returns the epoch's metrics so far.
    pub(crate) fn add_batch(&mut self, outcome: &Outcome, batches: &Batches) -> &Metrics {
        let epoch = self.unfinished.get_or_insert_with(|| Unfinished {
            batches: batches.len(),
            samples: batches.samples(),
            order: Some(order_of(batches)),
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
        let mut metrics = self.unfinished.take().unwrap_or_default().metrics;
        let renamed = |(name, sum, weight)| (format!("{VALIDATION}{name}"), sum, weight);
        metrics.merge(&metrics_from_sums(metric_sums(validated).map(renamed)));
        self.epochs.push(metrics);
        &self.epochs[self.epochs.len() - 1]
    }

    pub(crate) fn check_resumes_on(&self, given: &Batches) -> Result<()> {
        let Some(Unfinished { batches, samples, order, .. }) = self.unfinished else {
            return Ok(());
        };
        if (batches, samples) == (given.len(), given.samples()) {
            if order.is_none_or(|order| order == order_of(given)) {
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

/// Checkpoints hold this, so it may never change.
fn order_of(batches: &Batches) -> u32 {
    let bytes: Vec<u8> =
        batches.outline().into_iter().flat_map(|number| (number as u64).to_le_bytes()).collect();
    crc32fast::hash(&bytes)
}

fn csv_row(first: String, cells: impl Iterator<Item = String>) -> String {
    cells.fold(first, |row, cell| row + "," + &cell) + "\n"
}

/// A name may come from a checkpoint. A spreadsheet takes what follows an apostrophe as text.
fn quoted(name: &str) -> String {
    let guard = if name.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    let name = format!("{guard}{}", Printable(name));
    match name.contains([',', ';', '"']) {
        true => format!("\"{}\"", name.replace('"', "\"\"")),
        false => name,
    }
}
