//! A loop over time as one op, with its gradient.
//!
//! The step runs once, on stand-ins. Ops that depend on them build a body graph, and all others run
//! as usual, so what is the same at every step is computed once. Both kinds go on the one tape.

mod backward;
mod body;
mod inside;

use std::sync::Arc;

pub(crate) use body::{Body, BodyId, escaped};
use body::{Loop, Port};
pub use inside::run_step_by_step;
pub(crate) use inside::run_watching_for_nan;

use crate::ambient;
use crate::apply::fail;
use crate::session::{Execution, Session};
use crate::{Device, Error, ErrorKind, Result, Tensor};

/// The states after a step or a scan, and its outputs.
pub type Scanned = (Vec<Tensor>, Vec<Tensor>);

type StepFunction<'a> = &'a mut dyn FnMut(&[Tensor], &[Tensor]) -> Scanned;

/// Runs `step` for each position along `axis` of the sequences, and carries states from one to the next.
///
/// `step` takes the states and one position of each sequence, without that axis. It returns the next
/// states, which keep their shapes and dtypes, and its outputs. The results are the last states, and the
/// outputs stacked along `axis`.
///
/// ```
/// # use bitgrad_autograd::*;
/// let x = Tensor::from([[4.0, 0.0, 2.0]]);
/// let ([last], [averages]) = scan(1, [&Tensor::zeros([1])], [&x], |[average], [x]| {
///     let average = (average + x) / 2.0;
///     ([average.clone()], [average])
/// });
/// assert_eq!(averages.to_vec::<f32>(), [2.0, 1.0, 1.5]);
/// assert_eq!(last.item::<f32>(), 1.5);
/// ```
///
/// It is one op, however long the sequences are, and has derivatives of any order. `step` is traced
/// once, in eager mode too. It may call layers and use tensors from around it, but it cannot read its
/// own values, draw random numbers, or hand them to anything but its results, as BatchNorm does in
/// training. A scan within another's step is written out step by step.
///
/// # Panics
/// Outside a step, if the sequences are empty or differ in length, a state changes its type, or an op is
/// misused. Inside a step these fail the step.
#[track_caller]
pub fn scan<const S: usize, const X: usize, const Y: usize>(
    axis: usize,
    states: [&Tensor; S],
    sequences: [&Tensor; X],
    step: impl FnMut(&[Tensor; S], &[Tensor; X]) -> ([Tensor; S], [Tensor; Y]),
) -> ([Tensor; S], [Tensor; Y]) {
    scan_arrays(axis, false, states, sequences, step)
}

/// [`scan`], from the last position to the first. Each output stands at the position that its step took.
///
/// # Panics
/// As [`scan`].
#[track_caller]
pub fn scan_reversed<const S: usize, const X: usize, const Y: usize>(
    axis: usize,
    states: [&Tensor; S],
    sequences: [&Tensor; X],
    step: impl FnMut(&[Tensor; S], &[Tensor; X]) -> ([Tensor; S], [Tensor; Y]),
) -> ([Tensor; S], [Tensor; Y]) {
    scan_arrays(axis, true, states, sequences, step)
}

#[track_caller]
fn scan_arrays<const S: usize, const X: usize, const Y: usize>(
    axis: usize,
    reverse: bool,
    states: [&Tensor; S],
    sequences: [&Tensor; X],
    mut step: impl FnMut(&[Tensor; S], &[Tensor; X]) -> ([Tensor; S], [Tensor; Y]),
) -> ([Tensor; S], [Tensor; Y]) {
    const KEPT: &str = "a scan keeps the number of its tensors";
    let step = &mut |states: &[Tensor], inputs: &[Tensor]| {
        let (next, outputs) = step(states.try_into().expect(KEPT), inputs.try_into().expect(KEPT));
        (next.into(), outputs.into())
    };
    match scan_many(axis, reverse, &states.map(Tensor::clone), &sequences.map(Tensor::clone), step)
    {
        Ok((last, stacks)) => (last.try_into().expect(KEPT), stacks.try_into().expect(KEPT)),
        Err(error) => {
            let failed = fail(&[&sequences[..], &states[..]].concat(), error.context("scan"));
            (std::array::from_fn(|_| failed.clone()), std::array::from_fn(|_| failed.clone()))
        }
    }
}

/// [`scan`], for numbers of tensors that are known only at run time. The caller reports its error.
#[track_caller]
pub fn scan_many(
    axis: usize,
    reverse: bool,
    states: &[Tensor],
    sequences: &[Tensor],
    step: StepFunction,
) -> Result<Scanned> {
    let length = common_length(axis, sequences)?;
    let operands = || states.iter().chain(sequences);
    let (session, own) = match Session::of(operands())?.or_else(ambient::with_tape) {
        Some(outer) => (outer, None),
        None => {
            let device = Device::among(operands().map(|operand| operand.device));
            let own = Session::open(device, Execution::Eager, false);
            (own.0.clone(), Some(own))
        }
    };
    let _scope = own.is_some().then(|| ambient::enter(&session));
    // A gradient check follows one value at a time, and a body holds no scan.
    if session.audited || session.state().body.is_some() {
        let positions = (0..length).map(|step| if reverse { length - 1 - step } else { step });
        return unrolled(&session, axis, positions.collect(), states, sequences, step);
    }

    let open = body::open(&session, Body::default());
    let is_taped = session.state().tape.depth > 0;
    let (mut carried, mut sliced) = (Vec::new(), Vec::new());
    for state in states {
        carried.push(Port::carried(&session, state, is_taped));
    }
    for sequence in sequences {
        sliced.push(Port::sliced(&session, sequence, axis));
    }
    let inside = |ports: &[Port]| ports.iter().map(|port| port.inside.clone()).collect::<Vec<_>>();
    let (next, outputs) = step(&inside(&carried), &inside(&sliced));
    let next = widened(next, states);
    let outputs = outputs.into_iter().map(|output| (output, axis)).collect();
    let (last, stacks) = open.close(Loop { carried, sliced, next, outputs, reverse })?;
    let free = |results: Vec<Tensor>| results.iter().map(Tensor::bare).collect();
    Ok(if own.is_some() { (free(last), free(stacks)) } else { (last, stacks) })
}

fn common_length(axis: usize, sequences: &[Tensor]) -> Result<usize> {
    let mut lengths = sequences.iter().map(|sequence| sequence.dims().get(axis).copied());
    match lengths.next().flatten() {
        Some(length) if length > 0 && lengths.all(|other| other == Some(length)) => Ok(length),
        _ => {
            let shapes: Vec<_> = sequences.iter().map(Tensor::dims).collect();
            let message = format!(
                "needs sequences with one length of at least 1 along axis {axis}, but got {shapes:?}"
            );
            Err(Error::new(ErrorKind::Shape, message))
        }
    }
}

/// A state of `f32` stays one when layers in half precision compute it.
#[track_caller]
fn widened(mut next: Vec<Tensor>, states: &[Tensor]) -> Vec<Tensor> {
    for (next, state) in next.iter_mut().zip(states) {
        let (from, to) = (next.dtype(), state.dtype());
        if from.is_float() && to.is_float() && from.bits() < to.bits() {
            *next = next.cast(to);
        }
    }
    next
}

#[track_caller]
fn unrolled(
    session: &Arc<Session>,
    axis: usize,
    positions: Vec<usize>,
    states: &[Tensor],
    sequences: &[Tensor],
    step: StepFunction,
) -> Result<Scanned> {
    let (mut states, mut stacks) = (states.to_vec(), Vec::<Vec<Tensor>>::new());
    for &position in &positions {
        let at =
            |whole: &Tensor| whole.clone().in_session(Some(session.clone())).at(axis, position);
        let (next, outputs) = step(&states, &sequences.iter().map(at).collect::<Vec<_>>());
        if let Some((state, next)) = states.iter().zip(&next).find(|(a, b)| a.dims() != b.dims()) {
            let message = format!("a state is {}, but a step makes it {}", state.ty, next.ty);
            return Err(Error::new(ErrorKind::Shape, message));
        }
        states = widened(next, &states);
        stacks.resize(outputs.len(), Vec::new());
        stacks.iter_mut().zip(outputs).for_each(|(stack, output)| stack.push(output));
    }
    if positions[0] > 0 {
        stacks.iter_mut().for_each(|stack| stack.reverse());
    }
    Ok((states, stacks.iter().map(|stack| Tensor::stack(stack, axis)).collect()))
}
