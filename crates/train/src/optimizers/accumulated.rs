use std::sync::Arc;

use bitgrad_autograd::{Cx, Error, ErrorKind, Var, Vars};

use super::{Matched, Optimizer, OptimizerState};

/// An optimizer that updates once in several steps: see [`Optimizer::accumulate`].
#[derive(Clone, Debug)]
pub struct Accumulated<O> {
    inner: O,
    state: OptimizerState,
    steps: i32,
    sums: Arc<[Var]>,
    /// How many gradients the sums hold.
    held: Var,
}

impl<O: Optimizer> Accumulated<O> {
    #[track_caller]
    pub(super) fn new(inner: O, vars: &mut Vars, steps: u32) -> Self {
        let state = OptimizerState::new(vars, "accumulated", inner.params());
        if steps == 0 {
            let message = "gradients must be accumulated over at least 1 step";
            vars.scope(state.path()).fail(Error::new(ErrorKind::Usage, message));
        }
        let (sums, held) = (state.slots(vars, "sum").into(), state.single(vars, "held", 0));
        Self { inner, state, steps: steps.try_into().unwrap_or(i32::MAX), sums, held }
    }
}

impl<O: Optimizer> Optimizer for Accumulated<O> {
    fn state(&self) -> &OptimizerState {
        &self.state
    }

    fn apply(&self, cx: &Cx, gradients: &Matched) {
        // The limit proves that the count cannot overflow, which saves each step a check.
        let held = cx.read(&self.held).minimum(self.steps - 1) + 1;
        let due = held.greater_equal(self.steps);
        cx.write(&self.held, &due.select(0, &held));
        let means = gradients.iter().zip(self.sums.iter()).map(|((param, gradient), slot)| {
            let sum = cx.read(slot) + gradient;
            cx.write(slot, &due.select(0.0, &sum));
            (param.clone(), sum / self.steps as f32)
        });
        let means = means.collect();
        cx.when(&due, |cx| self.inner.update(cx, &means));
    }
}
