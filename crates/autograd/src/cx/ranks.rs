//! The end of a pass on several ranks, after which they all commit and report the same.

use super::Use;
use crate::ranks::Shard;
use crate::{Cx, DType, Error, ErrorKind, Tensor};

/// Ranks add in `f32`, so counts cross as two digits of this base, whose sums are exact.
const BASE: i32 = 1 << 12;

impl Cx {
    /// This rank's part in the step, if there are several.
    pub(crate) fn shard(&self) -> Option<&Shard> {
        self.pass.settings.shard.as_ref()
    }

    /// Replaces each result that would differ between ranks by its mean over them, weighted by
    /// their rows: metrics, the status, and writes such as BatchNorm's moving statistics. Sums and
    /// counts are added up.
    pub(super) fn average_over_ranks(&self, shard: &Shard, results: &mut [(Use, Tensor)]) {
        let differs = |(purpose, value): &&mut (Use, Tensor)| match purpose {
            Use::Write(var) if value.per_rank && !value.dtype().is_float() => {
                let message = format!(
                    "the new value of `{}` differs between ranks, and only floats can be averaged",
                    var.path()
                );
                self.fail(Error::new(ErrorKind::Usage, message));
                false
            }
            Use::Write(_) | Use::Metric { of_update: true, .. } => value.per_rank,
            Use::Metric { .. } | Use::Ratio(_) | Use::Confusion { .. } | Use::Status => true,
            Use::Output | Use::Inspect(_) | Use::Drew | Use::Scaled => false,
            Use::Positions | Use::WriteRows(_) => unreachable!("ranks have whole gradients"),
        };
        let own: Vec<_> = results.iter_mut().filter(differs).collect();
        let part = |(purpose, value): &(Use, Tensor)| match purpose {
            Use::Ratio(_) => value.clone(),
            Use::Confusion { .. } => {
                let high = value.floor_divide(BASE);
                Tensor::stack(&[value - &high * BASE, high], 0)
            }
            _ => value * shard.share(),
        };
        let parts: Vec<_> = own.iter().map(|result| part(result)).collect();
        for ((purpose, value), sum) in own.into_iter().zip(shard.sum(self.session(), &parts)) {
            *value = match purpose {
                Use::Confusion { .. } => {
                    let digits = sum.cast(DType::I32);
                    digits.at(0, 0) + digits.at(0, 1) * BASE
                }
                _ => sum,
            };
        }
    }
}
