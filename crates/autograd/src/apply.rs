//! The one way in: every op, forward or backward, eager or captured, goes through [`apply`].

use std::sync::Arc;

use bitgrad_cpu::nan;
use bitgrad_ir::passes::cast_without_nan;
use bitgrad_ir::{Effect, Op, Pooling, Shape, Type};

use crate::mask::Mask;
use crate::quantization::Quantization;
use crate::rematerialize::Rematerialization;
use crate::session::Session;
use crate::step::is_within;
use crate::tensor::{Bounds, Content};
use crate::{DType, Device, Error, ErrorKind, Result, Tensor, ambient, rules, scan};

/// Checks, then runs or captures, then tapes one op. Returns its first result.
#[track_caller]
pub fn apply(op: Op, operands: &[&Tensor]) -> Tensor {
    match apply_all(&op, operands) {
        Ok(mut results) => results.swap_remove(0),
        Err(error) => fail(operands, error.context(op.name())),
    }
}

/// [`apply`], for all of the results, or the error.
#[track_caller]
pub fn apply_all(op: &Op, operands: &[&Tensor]) -> Result<Vec<Tensor>> {
    let session = Session::of(operands.iter().copied())?;
    let operand_types: Vec<Type> = operands.iter().map(|operand| operand.ty).collect();
    let types = op.infer(&operand_types)?;
    let device = match &session {
        Some(session) => session.device,
        None => Device::among(operands.iter().map(|operand| operand.device)),
    };

    let deferred = match &session {
        Some(session) => capture(session, op, operands, types.len())?,
        None => None,
    };
    let contents = match deferred {
        Some(contents) => contents,
        None => {
            let stored: Vec<_> = operands.iter().filter_map(|operand| operand.storage()).collect();
            let results = match (op, &session) {
                (Op::Scan(_), Some(session)) => scan::run_watching_for_nan(session, op, operands),
                _ => device.run(op, &operand_types, &stored),
            };
            results?.into_iter().map(Content::Stored).collect()
        }
    };
    let mut results: Vec<Tensor> = std::iter::zip(types, contents)
        .map(|(ty, content)| Tensor::from_parts(ty, content, device).in_session(session.clone()))
        .collect();
    let per_rank = match op.effect() {
        Effect::Collective => false,
        Effect::Random => true,
        Effect::Pure | Effect::MayFail => operands.iter().any(|operand| operand.per_rank),
    };
    let mask = operands.iter().any(|operand| operand.mask.is_some()).then_some(Mask::DROPPED);
    for result in &mut results {
        (result.per_rank, result.mask) = (per_rank, mask);
    }
    results[0].lacks_history = operands.iter().any(|operand| operand.lacks_history)
        && rules::passes_gradient(op, operands[0].dtype(), results[0].dtype());
    results[0].bounds = Bounds::of_result(op, operands, &results[0]).into();
    results[0].inherit_mean_weight(operands);
    if only_selects(op) {
        let of_operands = operands.iter().map(|operand| Quantization::of(operand));
        results[0].quantization = Quantization::common(of_operands).map(Arc::new);
    }

    if let Some(session) = &session {
        if session.in_step
            && cast_without_nan(op, operands[0].dtype()).is_some()
            && !is_within(nan::MODERATE, operands[0], device)?
        {
            session.state().may_hide_nan = true;
        }
        if let Some(observer) = session.observer.as_ref().filter(|_| results[0].storage().is_some())
        {
            let operands: Vec<Tensor> = operands.iter().map(|operand| operand.bare()).collect();
            observer(
                &session.origin(),
                op,
                &operands,
                &results.iter().map(Tensor::bare).collect::<Vec<_>>(),
            );
        }
        if session.state().tape.depth > 0 && !session.audited && !results[0].is_per_step() {
            Rematerialization::extend(op, operands, &mut results);
        }
        rules::record(session, op, operands, &mut results);
    }
    Ok(results)
}

/// Whether each element of the result is one of the operands'.
fn only_selects(op: &Op) -> bool {
    let moves = matches!(op, Op::Reshape(_) | Op::Permute(_) | Op::Slice { .. } | Op::Concat(_));
    moves || matches!(op, Op::Pool(Pooling::Max | Pooling::MaxWithTap, _))
}

/// The results of an op that is not to run now: its session has failed, or is capturing, or the op is
/// part of a scan's step.
#[track_caller]
fn capture(
    session: &Session,
    op: &Op,
    operands: &[&Tensor],
    results: usize,
) -> Result<Option<Vec<Content>>> {
    let origin = session.origin();
    let mut state = session.state();
    if state.error.is_some() || operands.iter().any(|it| matches!(it.content, Content::Poisoned)) {
        return Ok(Some(vec![Content::Poisoned; results]));
    }
    if operands.iter().any(|operand| operand.is_per_step()) {
        return state.body.as_mut().ok_or_else(scan::escaped)?.push(op, operands, origin).map(Some);
    }
    if state.body.is_some() && op.effect() == Effect::Random {
        let message = "a scan's step cannot draw random numbers; draw them before it, as a sequence \
                       or as one tensor for all steps";
        return Err(Error::new(ErrorKind::Usage, message));
    }
    let Some(trace) = &mut state.trace else { return Ok(None) };
    let values = operands.iter().map(|operand| trace.value(operand)).collect::<Result<Vec<_>>>()?;
    let results = trace.graph.push(op.clone(), &values, trace.origins.len() as u32)?;
    if let Some(factors) = Quantization::of_factors(op, operands) {
        trace.factors.insert(trace.origins.len(), factors);
    }
    trace.origins.push(origin);
    Ok(Some(results.into_iter().map(Content::Symbol).collect()))
}

/// Fails the step that these tensors belong to, or else the step or `try_ops` that is running, and
/// returns a poisoned stand-in for the first. Outside both it panics.
#[track_caller]
pub fn fail(tensors: &[&Tensor], error: Error) -> Tensor {
    let sessions = || tensors.iter().filter_map(|tensor| tensor.live_session());
    let own = sessions().find(|session| session.in_step).or_else(|| sessions().next());
    let Some(session) = own.cloned().or_else(ambient::innermost) else { panic!("{error}") };
    session.fail(error);
    let ty = tensors.first().map_or(Type { dtype: DType::F32, shape: Shape::SCALAR }, |it| it.ty);
    Tensor::from_parts(ty, Content::Poisoned, session.device).in_session(Some(session))
}
