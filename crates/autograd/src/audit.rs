//! What a capture records for gradient checks. Outside such a capture, all of this does nothing.

use bitgrad_ir::{Op, Origin};

use crate::Tensor;
use crate::session::Session;
use crate::tensor::Content;

/// A fact about gradients that the graph alone does not show. Each place on the tape is a value of
/// its own, a reshape that changes nothing, so that a check can move it alone.
#[derive(Clone)]
pub enum Mark {
    /// For gradients, `value` moves as `surrogate` does, or not at all if there is none.
    StandIn {
        /// What the step computes with.
        value: Tensor,
        /// What it is differentiated as.
        surrogate: Option<Tensor>,
    },
    /// One use of a backward rule.
    Rule {
        /// The forward op's.
        origin: Origin,
        /// Whether it is a `custom_vjp`.
        custom: bool,
        /// What it did.
        flow: Flow,
    },
    /// One whole walk back along the tape.
    Gradients(Flow),
}

/// A gradient that was carried from an output back to inputs.
#[derive(Clone)]
pub struct Flow {
    /// Where it started.
    pub output: Tensor,
    /// The gradient there.
    pub seed: Tensor,
    /// Each input, and what reached it. An input may be listed once for each use.
    pub inputs: Vec<(Tensor, Option<Tensor>)>,
}

impl Session {
    pub(crate) fn mark(&self, mark: impl FnOnce() -> Mark) {
        if self.audited {
            let mark = mark();
            self.state().trace.iter_mut().for_each(|trace| trace.marks.push(mark.clone()));
        }
    }

    /// In an audit, the same tensor as a new value of the graph.
    #[track_caller]
    pub(crate) fn alias(&self, tensor: &Tensor) -> Option<Tensor> {
        if !self.audited {
            return None;
        }
        let origin = self.origin();
        let mut state = self.state();
        let trace = state.trace.as_mut()?;
        let (value, tag) = (trace.value(tensor).ok()?, trace.origins.len() as u32);
        let results = trace.graph.push(Op::Reshape(tensor.ty.shape), &[value], tag).ok()?;
        trace.origins.push(origin);
        let mut alias = tensor.clone();
        alias.content = Content::Symbol(results[0]);
        Some(alias)
    }
}

impl Tensor {
    /// Declares which function this tensor's gradient is meant to be that of, where that is not
    /// the function that made it: the result of a [`custom_vjp`](crate::custom_vjp) that is a
    /// straight-through estimator. Only gradient checks call `surrogate`, and no result changes.
    ///
    /// ```
    /// # use bitgrad_autograd::*;
    /// fn round_through(x: &Tensor) -> Tensor {
    ///     custom_vjp([x], |[x]| (x.round(), []), |dy, []| [dy.clone()]).with_surrogate(|| x.clone())
    /// }
    /// ```
    #[must_use]
    #[track_caller]
    pub fn with_surrogate(&self, surrogate: impl FnOnce() -> Self) -> Self {
        let Some(session) = self.live_session().filter(|session| session.audited) else {
            return self.clone();
        };
        let surrogate = surrogate().broadcast_to(self.dims());
        let value = self.standing_in(Some(&surrogate));
        if let Some(slot) = value.slot {
            session.state().tape.audit(slot, &value);
        }
        value
    }

    #[track_caller]
    pub(crate) fn standing_in(&self, surrogate: Option<&Self>) -> Self {
        let session = self.live_session();
        let Some((session, value)) = session.zip(session.and_then(|session| session.alias(self)))
        else {
            return self.clone();
        };
        session
            .mark(|| Mark::StandIn { value: value.bare(), surrogate: surrogate.map(Self::bare) });
        value
    }
}
