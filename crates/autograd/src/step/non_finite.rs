//! Finds where an infinity or NaN came from, by running the failed step again, op by op.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use bitgrad_cpu::nan;
use bitgrad_ir::{Op, Origin};

use crate::scan::run_step_by_step;
use crate::session::Execution;
use crate::storage::Bytes;
use crate::{Error, ErrorKind, Step, Tensor, Vars};

#[derive(Clone)]
struct Culprit {
    what: String,
    origin: Option<Origin>,
    sample: Option<usize>,
}

/// The culprit behind each tensor that is not finite, by the address of its bytes. The weak
/// reference keeps the address from being used again.
#[derive(Default)]
struct Blame(HashMap<usize, (Weak<Bytes>, Culprit)>);

impl Blame {
    fn of(&self, tensor: &Tensor) -> Option<Culprit> {
        self.0.get(&Arc::as_ptr(tensor.storage()?).addr()).map(|(_, culprit)| culprit.clone())
    }

    fn note(&mut self, tensor: &Tensor, culprit: impl FnOnce(&Self) -> Culprit) {
        if let Some(storage) = tensor.storage().filter(|_| !is_finite(tensor)) {
            self.0.insert(Arc::as_ptr(storage).addr(), (Arc::downgrade(storage), culprit(self)));
        }
    }

    /// Passes the blame on to an op's results. `position` is that of a scan's step.
    fn follow(
        &mut self,
        origin: &Origin,
        position: Option<usize>,
        op: &Op,
        operands: &[Tensor],
        results: &[Tensor],
    ) {
        let mut by_steps = Vec::new();
        if matches!(op, Op::Scan(_)) && !results.iter().all(is_finite) {
            let look = &mut |own: Option<&Origin>, position, op: &Op, from: &[_], to: &[_]| {
                self.follow(own.unwrap_or(origin), position, op, from, to);
            };
            by_steps =
                run_step_by_step(results[0].device(), op, operands, look).unwrap_or_default();
        }
        let own = || {
            let when = position.map(|position| format!(", at position {position} of a scan"));
            let (name, when) = (op.name(), when.unwrap_or_default());
            let what = match op {
                Op::AllReduce(_) => "an infinity or NaN came from another rank".into(),
                _ => format!("the first op to give an infinity or NaN was `{name}`{when}"),
            };
            Culprit { what, origin: Some(origin.clone()), sample: None }
        };
        for (index, result) in results.iter().enumerate() {
            let mut sources = by_steps.get(index).into_iter().chain(operands);
            self.note(result, |blame| sources.find_map(|it| blame.of(it)).unwrap_or_else(own));
        }
    }
}

/// On the host, since ops outside a step would panic on a full GPU.
fn is_finite(tensor: &Tensor) -> bool {
    tensor.host_bytes().ok().is_none_or(|bytes| nan::is_finite(tensor.dtype(), bytes))
}

/// Infinities that are masked out do no harm, so the blame follows the values that reach a check.
pub(super) fn explain<Mode>(step: &Step<'_, Mode>, vars: &Vars, batch: &[Tensor]) -> Error {
    let mut blame = Blame::default();
    for (position, input) in batch.iter().enumerate() {
        blame.note(input, |_| Culprit {
            what: format!("{} holds an infinity or NaN", step.input_name(position)),
            origin: None,
            sample: input
                .host_bytes()
                .ok()
                .and_then(|bytes| nan::first_non_finite_sample(input.ty, bytes)),
        });
    }
    for (var, value) in vars.iter() {
        blame.note(value, |_| Culprit {
            what: format!("`{}` holds an infinity or NaN", var.path()),
            origin: None,
            sample: None,
        });
    }
    let blame = Arc::new(Mutex::new(blame));
    let shared = blame.clone();
    let observer =
        Arc::new(move |origin: &Origin, op: &Op, operands: &[Tensor], results: &[Tensor]| {
            let mut blame = shared.lock().unwrap_or_else(PoisonError::into_inner);
            blame.follow(origin, None, op, operands, results);
        });
    let checks = step
        .pass(vars, batch, Execution::Observed(observer))
        .map(|finished| finished.checks)
        .unwrap_or_default();
    let Some((name, tensor)) = checks.iter().find(|(_, tensor)| !is_finite(tensor)) else {
        return Error::new(ErrorKind::NonFinite, "a loss, gradient or new value is not finite");
    };
    match blame.lock().unwrap_or_else(PoisonError::into_inner).of(tensor) {
        None => Error::new(ErrorKind::NonFinite, format!("{name} is not finite")),
        Some(Culprit { what, origin, sample }) => {
            let error = Error::new(ErrorKind::NonFinite, format!("{name} is not finite: {what}"));
            let error = sample.into_iter().fold(error, Error::in_sample);
            origin.iter().fold(error, |error, origin| origin.blame(error))
        }
    }
}
