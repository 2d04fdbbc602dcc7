use std::sync::Arc;

use bitgrad_autograd::{Cx, Result, Var, Vars};

use super::hyperparameter::{BELOW_ONE, Hyperparameter};
use super::state::update_average;
use super::{Matched, Optimizer, OptimizerState};
use crate::schedules::Schedule;

/// An optimizer that keeps a moving average of its parameters: see [`Optimizer::averaged`].
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_train::optimizers::*};
/// let mut vars = Vars::new(Device::best(), 0);
/// let w = vars.scope("net").var("w", []).param();
/// let sgd = Sgd::new(&mut vars, &[w.clone()], 3.0).averaged(&mut vars, 0.5);
/// let mut step = Step::new(|cx, []| {
///     sgd.update(cx, &cx.gradients(&-cx.read(&w), sgd.params()));
///     []
/// });
/// step.run(&mut vars, &[])?;
/// step.run(&mut vars, &[])?;
/// assert_eq!(vars.get(&w)?.item::<f32>(), 6.0);
/// assert_eq!(sgd.averages(&vars)?.get(&w)?.item::<f32>(), (0.5 * 3.0 + 6.0) / 1.5);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Averaged<O> {
    inner: O,
    state: OptimizerState,
    decay: Hyperparameter,
    averages: Arc<[Var]>,
    /// What the weights of all updates so far add up to. It tends to 1.
    mass: Var,
}

impl<O: Optimizer> Averaged<O> {
    #[track_caller]
    pub(super) fn new(inner: O, vars: &mut Vars, decay: impl Schedule) -> Self {
        let state = OptimizerState::new(vars, "averaged", inner.params());
        let (averages, mass) =
            (state.slots(vars, "average").into(), state.single(vars, "mass", 0.0));
        Self { inner, state, decay: Hyperparameter::new(decay), averages, mass }
    }

    /// A snapshot of `vars` with the averages in the parameters' places, to evaluate or export.
    /// Before the first update, the parameters are their own averages.
    ///
    /// BatchNorm's statistics are still those of the last weights:
    /// [recompute them](crate::recompute_batch_norm).
    ///
    /// # Errors
    /// If `vars` is another store than the optimizer's.
    pub fn averages(&self, vars: &Vars) -> Result<Vars> {
        let mut averaged = vars.clone();
        if vars.get(&self.mass)?.item::<f32>() > 0.0 {
            for (param, average) in self.params().iter().zip(self.averages.iter()) {
                averaged.set(param, vars.get(average)?)?;
            }
        }
        Ok(averaged)
    }
}

impl<O: Optimizer> Optimizer for Averaged<O> {
    fn state(&self) -> &OptimizerState {
        &self.state
    }

    fn apply(&self, cx: &Cx, gradients: &Matched) {
        self.inner.update(cx, gradients.as_gradients());
        let newest =
            self.decay.checked(cx, "the decay", BELOW_ONE).complement().now(cx, &self.state);
        let share = &newest / update_average(cx, &self.mass, &1.0.into(), &newest);
        for (param, average) in self.params().iter().zip(self.averages.iter()) {
            update_average(cx, average, &cx.read(param).detach(), &share);
        }
    }
}
