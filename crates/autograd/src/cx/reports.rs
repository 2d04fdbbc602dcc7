//! What a step measures.

use std::num::NonZeroU32;
use std::sync::Arc;

use super::Use;
use crate::mask::check_mask_is_applied;
use crate::{Cx, DType, Tensor, Var};

/// Is shown a BatchNorm's moving mean and variance, the same of its input, and that input's rows.
pub type StatisticsObserver = Arc<dyn Fn(&Cx, [&Var; 2], [&Tensor; 2], usize) + Send + Sync>;

impl Cx {
    /// Reports the mean of `value`. Over several steps, means are weighted by batch size, except
    /// that a loss with weights or an ignored label counts by the sum of its weights. It still does
    /// when scaled, but not when added to another loss.
    #[track_caller]
    pub fn metric(&self, name: &str, value: &Tensor) {
        let value = self.constant(value);
        if let Err(error) = check_mask_is_applied(&value) {
            return drop(self.fail(error.context(format_args!("the metric `{name}`"))));
        }
        let mean = value.detach().fractional().mean(..).cast(DType::F32);
        let Some(weight) = value.mean_weight else {
            let weight = self.pass.rows;
            return self.report(Use::Metric { name: name.into(), weight, of_update: false }, mean);
        };
        let weight = self.session().state().mean_weights[weight.get() as usize - 1].clone();
        let weight = weight.cast(DType::F32);
        self.report(Use::Ratio(name.into()), Tensor::stack(&[mean * &weight, weight], 0));
    }

    /// Reports the `i32` counts of a square matrix.
    #[track_caller]
    pub(crate) fn confusion_matrix(&self, name: &str, counts: &Tensor, is_binary: bool) {
        if let Err(error) = check_mask_is_applied(counts) {
            return drop(self.fail(error));
        }
        self.report(Use::Confusion { name: name.into(), is_binary }, self.constant(counts));
    }

    /// Runs `part`, whose BatchNorms normalize by the batch and show `observer` what they find.
    pub(crate) fn observing_statistics<T>(
        &self,
        observer: StatisticsObserver,
        part: impl FnOnce(&Self) -> T,
    ) -> T {
        part(&Self { statistics_observer: Some(observer), ..self.alike() })
    }
}

impl Tensor {
    /// The sum of these terms over the sum of their weights, or 0 if that is 0.
    ///
    /// Ranks are averaged by their rows, so each divides by its rows' share of all ranks' weights.
    /// Any sum of such losses then has the whole batch's gradient.
    #[track_caller]
    pub(crate) fn sum_over_weights(&self, weights: &Self) -> Self {
        let mut total = weights.detach().fractional().sum(..);
        if let Some(session) = self.live_session() {
            let shard = session.state().shard.clone();
            if let Some(shard) = shard {
                total = &shard.sum(session, &[total])[0] * shard.share();
            }
        }
        let mut mean = self.sum(..) / total.equal(0.0).select(1.0, &total);
        if let Some(session) = self.live_session() {
            let all = &mut session.state().mean_weights;
            all.push(total);
            mean.mean_weight = all.len().try_into().ok().and_then(NonZeroU32::new);
        }
        mean
    }

    /// Lets a weighted mean keep its weight through arithmetic with what does not follow from the batch.
    pub(crate) fn inherit_mean_weight(&mut self, operands: &[&Self]) {
        let own = |operand: &Self| operand.mean_weight.filter(|_| operand.live_session().is_some());
        let Some(weight) = operands.iter().find_map(|operand| own(operand)) else { return };
        let agrees = |operand: &&Self| own(operand).map_or(!operand.per_rank, |own| own == weight);
        if self.elements() == 1 && operands.iter().all(agrees) {
            self.mean_weight = Some(weight);
        }
    }
}
