//! What `fit` and `evaluate` do on several ranks. For a process that is alone, that is nothing.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use bitgrad_autograd::internal::{self, Group};
use bitgrad_autograd::{Error, ErrorKind, Metrics, Result, Vars};
use bitgrad_data::Batches;
use bitgrad_data::internal::{outline, sent_to, shard};

use crate::checkpoint::{SavedCounts, SavedMetrics};

/// Whether this is the rank that prints and saves.
pub fn is_first_rank(vars: &Vars) -> bool {
    internal::group(vars).is_none_or(|group| group.rank() == 0)
}

pub struct Job(Option<Arc<Group>>);

impl Job {
    /// Waits for all ranks, which must have the same data, and be at the same `position` in it.
    pub fn begin(
        doing: &'static str,
        vars: &Vars,
        batches: &Batches,
        position: &[usize],
    ) -> Result<Self> {
        let Some(group) = internal::group(vars) else { return Ok(Self(None)) };
        let all = group.meet(doing, [hash(outline(batches)), hash(position)])?;
        let faults = [
            "has other batches than rank 0; give every rank the whole dataset, with the same seed and batch size",
            "has another history or number of epochs than rank 0; load the same checkpoint on every rank",
        ];
        for (which, fault) in faults.into_iter().enumerate() {
            if let Some(rank) = all.iter().position(|own| own[which] != all[0][which]) {
                return Err(Error::new(ErrorKind::Mismatch, format!("rank {rank} {fault}")));
            }
        }
        Ok(Self(Some(group.clone())))
    }

    /// An error on any rank is an error on all.
    pub fn conclude<T>(&self, result: Result<T>) -> Result<T> {
        match &self.0 {
            Some(group) => group.conclude(result),
            None => result,
        }
    }

    /// This rank's part of each batch, on its device.
    pub fn own(&self, batches: &Batches, vars: &Vars) -> Batches {
        let batches = sent_to(batches, vars.device());
        self.0.iter().fold(batches, |batches, group| shard(batches, group.rank(), group.count()))
    }

    /// Rank 0's number, as every rank takes its variables.
    pub fn of_first_rank(&self, doing: &'static str, own: usize) -> Result<usize> {
        let Some(group) = &self.0 else { return Ok(own) };
        Ok(group.meet(doing, [own as u64, 0])?[0][0] as usize)
    }

    /// Whether a callback on any rank has stopped the run.
    pub fn is_stopped(&self, here: bool) -> Result<bool> {
        let Some(group) = &self.0 else { return Ok(here) };
        Ok(group.meet("ending its callbacks", [here.into(), 0])?.iter().any(|own| own[0] != 0))
    }

    /// The metrics of all ranks together.
    pub fn merged(&self, own: Metrics) -> Result<Metrics> {
        let Some(group) = &self.0 else { return Ok(own) };
        let mut merged = Metrics::default();
        let own = serde_json::to_vec(&(SavedCounts::of(&own), SavedMetrics(own)))
            .expect("metrics are lists of strings and numbers");
        for text in group.gather("merging metrics", &own)? {
            let (counts, SavedMetrics(means)): (SavedCounts, _) =
                serde_json::from_slice(&text).expect("every rank writes them so");
            merged.merge(&counts.added_to(means)?);
        }
        Ok(merged)
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
