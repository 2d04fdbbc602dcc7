use std::sync::Arc;

use bitgrad_autograd::internal::{each_gradient, subtract};
use bitgrad_autograd::{Cx, Var, Vars};

use super::hyperparameter::{BELOW_ONE, Hyperparameter, NON_NEGATIVE};
use super::state::descend;
use super::{Matched, Optimizer, OptimizerState};
use crate::schedules::Schedule;

/// Gradient descent: `w -= rate g`.
///
/// With momentum, `v = momentum v + rate g` and `w -= v`: the rate is inside the velocity, as in
/// Keras.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_train::optimizers::*};
/// # let mut vars = Vars::new(Device::best(), 0);
/// # let params = [vars.scope("net").var("w", [3]).param()];
/// let sgd = Sgd::new(&mut vars, &params, 0.1).momentum(&mut vars, 0.9);
/// ```
#[derive(Clone, Debug)]
pub struct Sgd {
    state: OptimizerState,
    rate: Hyperparameter,
    momentum: Option<(Hyperparameter, Arc<[Var]>)>,
    nesterov: bool,
}

impl Sgd {
    /// Without momentum.
    #[track_caller]
    pub fn new(vars: &mut Vars, params: &[Var], learning_rate: impl Schedule) -> Self {
        let state = OptimizerState::new(vars, "sgd", params);
        Self { state, rate: Hyperparameter::new(learning_rate), momentum: None, nesterov: false }
    }

    /// Keeps this share of the velocity at each update.
    #[must_use]
    #[track_caller]
    pub fn momentum(self, vars: &mut Vars, momentum: impl Schedule) -> Self {
        let velocities = self.state.slots(vars, "velocity").into();
        Self { momentum: Some((Hyperparameter::new(momentum), velocities)), ..self }
    }

    /// In place of [`momentum`](Self::momentum): `w -= momentum v + rate g`, with the new `v`.
    #[must_use]
    #[track_caller]
    pub fn nesterov(self, vars: &mut Vars, momentum: impl Schedule) -> Self {
        Self { nesterov: true, ..self.momentum(vars, momentum) }
    }
}

impl Optimizer for Sgd {
    fn state(&self) -> &OptimizerState {
        &self.state
    }

    fn apply(&self, cx: &Cx, gradients: &Matched) {
        let rate = self.rate.checked(cx, "the learning rate", NON_NEGATIVE).now(cx, &self.state);
        let Some((momentum, velocities)) = &self.momentum else {
            let each = each_gradient(gradients.as_gradients()).iter();
            return each.for_each(|g| subtract(cx, &g.with_values(g.values() * &rate)));
        };
        let momentum = momentum.checked(cx, "momentum", BELOW_ONE).now(cx, &self.state);
        for ((param, gradient), slot) in gradients.iter().zip(velocities.iter()) {
            let push = gradient * &rate;
            let velocity = cx.read(slot) * &momentum + &push;
            cx.write(slot, &velocity);
            descend(cx, param, &if self.nesterov { velocity * &momentum + push } else { velocity });
        }
    }
}
