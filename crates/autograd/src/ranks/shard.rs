//! One rank's part in one step, and the sums that join the parts.

use std::ops::Range;
use std::sync::Arc;

use bitgrad_ir::{Op, Peers};

use crate::apply::apply;
use crate::session::Session;
use crate::{DType, Tensor};

/// Tensors travel together up to this many values: 16 MiB, beside which latency is small.
const BUCKET_VALUES: usize = 4 << 20;

/// The first parameters are the last to get their gradients, and nothing is left to run beside their
/// sum. So their bucket is small, and each of the next is four times as large.
const FIRST_BUCKET_VALUES: usize = 16 << 10;

/// All that a trace takes from the job.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Shard {
    pub peers: Peers,
    pub rank: usize,
    /// The rows of this rank's batch, and those of all ranks.
    pub rows: usize,
    pub total_rows: usize,
    pub shares_statistics: bool,
}

impl Shard {
    /// The weight of this rank's means.
    pub fn share(&self) -> f64 {
        self.rows as f64 / self.total_rows.max(1) as f64
    }

    /// Each tensor's sum over the ranks. A rank without rows adds zeros, since its means are NaN.
    #[track_caller]
    pub fn sum(&self, session: &Arc<Session>, parts: &[Tensor]) -> Vec<Tensor> {
        self.sum_in_buckets(session, parts, BUCKET_VALUES)
    }

    /// [`Shard::sum`], in buckets that a compiled step can start while its backward pass goes on.
    #[track_caller]
    pub fn sum_gradients(&self, session: &Arc<Session>, gradients: &[Tensor]) -> Vec<Tensor> {
        self.sum_in_buckets(session, gradients, FIRST_BUCKET_VALUES)
    }

    /// The last bucket goes first. The order follows from the sizes alone, so all ranks have the same.
    #[track_caller]
    fn sum_in_buckets(
        &self,
        session: &Arc<Session>,
        parts: &[Tensor],
        first_bucket: usize,
    ) -> Vec<Tensor> {
        let mut sums = parts.to_vec();
        for bucket in buckets(parts.iter().map(Tensor::elements), first_bucket).into_iter().rev() {
            let mut flat = Vec::new();
            for part in &parts[bucket.clone()] {
                let part = part.clone().in_session(Some(session.clone()));
                flat.push(part.cast(DType::F32).reshape([part.elements()]));
            }
            let own = Tensor::concat(&flat, 0);
            let own = if self.rows == 0 { own.full_like(0.0) } else { own };
            let (total, mut start) = (apply(Op::AllReduce(self.peers.clone()), &[&own]), 0);
            for sum in &mut sums[bucket] {
                *sum = total.slice(0, start..start + sum.elements()).reshape(sum.dims());
                start += sum.elements();
            }
        }
        sums
    }
}

/// Runs of consecutive sizes, the first with this much room. One that is larger than a bucket has its own.
fn buckets(sizes: impl Iterator<Item = usize>, mut room: usize) -> Vec<Range<usize>> {
    let (mut buckets, mut held) = (Vec::<Range<usize>>::new(), 0);
    for (position, size) in sizes.enumerate() {
        held += size;
        match buckets.last_mut() {
            Some(last) if held <= room => last.end += 1,
            last => {
                room = if last.is_some() { BUCKET_VALUES.min(4 * room) } else { room };
                buckets.push(position..position + 1);
                held = size;
            }
        }
    }
    buckets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_full_and_in_order() {
        let half = BUCKET_VALUES / 2;
        let sizes = [half, half, 1, 3 * half, 1, 1].into_iter();
        assert_eq!(buckets(sizes, BUCKET_VALUES), [0..2, 2..3, 3..4, 4..6]);
    }

    #[test]
    fn buckets_grow_from_the_first_to_the_full_size() {
        let sizes = std::iter::repeat_n(BUCKET_VALUES / 16, 40);
        assert_eq!(buckets(sizes, BUCKET_VALUES / 16), [0..1, 1..5, 5..21, 21..37, 37..40]);
    }
}
