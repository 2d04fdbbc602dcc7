//! An epoch's order in which each batch has samples of like length. Checkpoints resume by recomputing
//! it, so it must never change.

use std::sync::{Arc, Mutex, PoisonError};

use super::Data;
use super::random::{Purpose, Stream};

/// The order of the epoch that was last asked for. Clones share it.
#[derive(Clone, Debug, Default)]
pub(crate) struct ByLength(Arc<Mutex<Option<(usize, Order)>>>);

/// The dataset's index for each position.
type Order = Arc<[usize]>;

impl ByLength {
    pub fn order(&self, data: &Data, size: usize, epoch: usize) -> Order {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        last.take_if(|(known, _)| *known != epoch);
        last.get_or_insert_with(|| (epoch, order(data, size, epoch))).1.clone()
    }
}

fn order(data: &Data, size: usize, epoch: usize) -> Order {
    let mut indices: Vec<usize> = (0..data.len()).map(|at| data.index(epoch, at)).collect();
    // The short batch is left as it was drawn, or `drop_last` would always drop the longest samples.
    let count = indices.len() / size;
    let (full, rest) = indices.split_at_mut(count * size);
    // The sort is stable, so the samples of one padded length stay shuffled.
    full.sort_by_cached_key(|&index| data.padded_length(index));
    let key = data
        .shuffle_seed()
        .map(|seed| Stream { purpose: Purpose::Buckets, seed, repeat: 0 }.key(epoch));
    let batch = |at: usize| &full[size * key.map_or(at, |key| key.permute(at, count))..][..size];
    (0..count).flat_map(batch).chain(&*rest).copied().collect()
}
