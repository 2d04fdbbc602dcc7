use bitgrad_autograd::internal::{Gradient, Norm, each_gradient, gradients_of};
use bitgrad_autograd::{Cx, Gradients, Tensor, Var};

use super::hyperparameter::{Hyperparameter, POSITIVE};
use super::{Matched, Optimizer, OptimizerState};
use crate::schedules::Schedule;

#[derive(Clone, Copy, Debug)]
pub enum Clip {
    GlobalNorm,
    Norm,
    Value,
}

/// An optimizer whose gradients are clipped: see [`Optimizer::clip_global_norm`].
#[derive(Clone, Debug)]
pub struct Clipped<O> {
    inner: O,
    clip: Clip,
    limit: Hyperparameter,
}

impl<O> Clipped<O> {
    pub(super) fn new(inner: O, clip: Clip, limit: impl Schedule) -> Self {
        Self { inner, clip, limit: Hyperparameter::new(limit) }
    }
}

impl<O: Optimizer> Clipped<O> {
    fn clipped(&self, cx: &Cx, gradients: &Gradients) -> Gradients {
        cx.named(self.state().path(), || {
            let limit =
                &self.limit.checked(cx, "the clipping limit", POSITIVE).now(cx, self.state());
            let each = each_gradient(gradients);
            let map = |clip: &dyn Fn(&Tensor) -> Tensor| {
                gradients_of(each.iter().map(|g| g.with_values(clip(g.values()))))
            };
            match self.clip {
                Clip::GlobalNorm => {
                    map(&Norm::of_all(each.iter().map(Gradient::values)).clip_to(limit))
                }
                Clip::Norm => map(&|g| Norm::of_all([g]).clip_to(limit)(g)),
                Clip::Value => map(&|g| g.clamp(-limit, limit)),
            }
        })
    }
}

impl<O: Optimizer> Optimizer for Clipped<O> {
    fn state(&self) -> &OptimizerState {
        self.inner.state()
    }

    fn apply(&self, cx: &Cx, gradients: &Matched) {
        self.inner.apply(cx, &Matched(self.clipped(cx, &gradients.0)));
    }

    fn params(&self) -> &[Var] {
        self.inner.params()
    }

    fn update(&self, cx: &Cx, gradients: &Gradients) {
        self.inner.update(cx, &self.clipped(cx, gradients));
    }
}
