//! The gradient of a scan is a scan in the other direction.
//!
//! Its body is the forward one, extended by a walk back along the tape. So it computes each step again
//! from the saved states, and can itself be differentiated.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bitgrad_ir::{Binary, Instruction, Op, Value};

use super::body::{self, Body, Loop, Port};
use crate::apply::apply;
use crate::session::Session;
use crate::tape::{Joint, JointRequest, Slot};
use crate::tensor::Content;
use crate::{DType, Result, Tensor};

/// Sums that share their terms could otherwise be taken apart into exponentially many.
const MOST_TERMS: usize = 16;

/// The tensors around a scan that its results have a gradient for.
pub(super) fn targets(session: &Session, parts: &Loop) -> Vec<Slot> {
    let outputs: Vec<Slot> = parts.results().filter_map(Tensor::live_slot).collect();
    let (inside, mut outside) = session.state().tape.reached_in_body(outputs);
    for port in parts.carried.iter().chain(&parts.sliced) {
        if port.inside.slot.is_some_and(|slot| inside.contains(&slot)) {
            outside.extend(port.outside.live_slot());
        }
    }
    outside.into_iter().collect()
}

/// Puts a scan's results on the tape. The last of them are the stacks of its states.
#[track_caller]
pub(super) fn record(
    session: &Arc<Session>,
    body: Body,
    mut parts: Loop,
    targets: Vec<Slot>,
    results: &mut [Tensor],
) {
    let head = session.begin_joint();
    for (part, (result, inside)) in results.iter_mut().zip(parts.results()).enumerate() {
        if inside.live_slot().is_some() {
            *result = session.watch_part(result, head, part);
        }
    }
    let states = &results[results.len() - parts.carried.len()..];
    let saved =
        states.iter().chain(parts.sliced.iter().map(|port| &port.outside)).cloned().collect();
    // The tape decides which values stay.
    for port in parts.carried.iter_mut().chain(&mut parts.sliced) {
        port.outside.content = Content::Discarded;
    }
    let backward = move |request: &JointRequest| differentiate(body.clone(), &parts, request);
    session.finish_joint(head, Joint { targets, saved, backward: Box::new(backward) });
}

/// Where one result of the backward scan goes.
#[allow(clippy::large_enum_variant, reason = "a scan has only a few")]
enum Destination {
    /// It is the gradient at a slot, if there is one.
    Slot(Option<Slot>),
    /// With the next stack, it gives that of the weights at a slot.
    Factors(Slot, Op),
}

fn differentiate(
    body: Body,
    forward: &Loop,
    request: &JointRequest,
) -> Result<Vec<(Slot, Tensor)>> {
    let &JointRequest { session, gradients, saved, is_needed, taped } = request;
    let open = body::open(session, body);
    let is_wide = gradients.values().any(|gradient| gradient.dtype() == DType::F64);
    let float = |tensor: &Tensor| match tensor.dtype() {
        dtype if dtype.is_float() => dtype,
        _ if is_wide => DType::F64,
        _ => DType::F32,
    };
    let zeros = |like: &Tensor, dtype: DType| {
        Tensor::scalar(0.0, dtype).in_session(Some(session.clone())).broadcast_to(like.dims())
    };
    let target = |port: &Port| port.outside.live_slot().filter(|&slot| is_needed(slot));

    let (states, sequences) = saved.split_at(forward.carried.len());
    let again = |(port, saved): (&Port, &Tensor)| Port { outside: saved.clone(), ..port.clone() };
    let mut sliced: Vec<Port> = forward.carried.iter().zip(states).map(again).collect();
    sliced.extend(forward.sliced.iter().zip(sequences).map(again));
    let (mut carried, mut seeds) = (Vec::new(), Vec::new());
    let watched = || forward.carried.iter().enumerate().filter(|(_, it)| it.inside.slot.is_some());
    for (part, Port { inside, .. }) in watched() {
        let last = gradients.get(&part).map(|last| last.cast(float(inside)));
        let port =
            Port::carried(session, &last.unwrap_or_else(|| zeros(inside, float(inside))), taped);
        seeds.extend(forward.next[part].live_slot().zip(Some(port.inside.clone())));
        carried.push(port);
    }
    for (part, gradient) in gradients.range(forward.carried.len()..) {
        let &(ref output, axis) = &forward.outputs[part - forward.carried.len()];
        let port = Port::sliced(session, gradient, axis);
        seeds.extend(output.live_slot().zip(Some(port.inside.clone())));
        sliced.push(port);
    }

    let inputs = forward.carried.iter().chain(&forward.sliced).filter_map(|port| port.inside.slot);
    let inputs: BTreeSet<Slot> = inputs.collect();
    let mut found: BTreeMap<Slot, Tensor> =
        session.backward_in_body(seeds, &inputs, is_needed, taped);
    let mut of_input = |port: &Port| found.remove(&port.inside.slot?);
    let (mut next, mut of_states) = (Vec::new(), Vec::new());
    for (_, port) in watched() {
        let dtype = float(&port.inside);
        next.push(of_input(port).map_or_else(|| zeros(&port.inside, dtype), |it| it.cast(dtype)));
        of_states.push(Destination::Slot(target(port)));
    }
    let (mut outputs, mut of_stacks) = (Vec::new(), Vec::new());
    for port in &forward.sliced {
        if let Some((gradient, slot)) = of_input(port).zip(target(port)) {
            outputs.push((gradient, port.axis));
            of_stacks.push(Destination::Slot(Some(slot)));
        }
    }
    for (slot, gradient) in found {
        let terms = match taped {
            // Values taken from the graph have no place on the tape.
            true => vec![Term::Other(gradient)],
            false => terms(session, &gradient, &mut { MOST_TERMS }),
        };
        for term in terms {
            match term {
                Term::OfWeights(op, factors) => {
                    outputs.extend(factors.map(|factor| (factor, 0)));
                    of_stacks.push(Destination::Factors(slot, op));
                }
                Term::Other(term) => {
                    let term = term.widened();
                    let total = Port::carried(session, &zeros(&term, term.dtype()), taped);
                    next.push(&total.inside + term);
                    carried.push(total);
                    of_states.push(Destination::Slot(Some(slot)));
                }
            }
        }
    }
    if next.is_empty() && outputs.is_empty() {
        return Ok(Vec::new());
    }

    let (last, stacks) =
        open.close(Loop { carried, sliced, next, outputs, reverse: !forward.reverse })?;
    let (mut results, mut shares) = (last.into_iter().chain(stacks), Vec::new());
    let mut result = || results.next().expect("each destination has its results");
    for destination in of_states.into_iter().chain(of_stacks) {
        match destination {
            Destination::Slot(slot) => shares.extend(slot.zip(Some(result()))),
            Destination::Factors(slot, op) => {
                let [x, dy] = [result(), result()].map(|stack| {
                    stack.reshape(
                        [&[stack.extent(0) * stack.extent(1)], &stack.dims()[2..]].concat(),
                    )
                });
                shares.push((slot, apply(op, &[&x, &dy])));
            }
        }
    }
    Ok(shares)
}

/// A part of one step's gradient of a shared tensor.
#[allow(clippy::large_enum_variant, reason = "a scan has only a few")]
enum Term {
    /// The gradient of a product's weights. One large product over all steps is far cheaper than a
    /// small one in each.
    OfWeights(Op, [Tensor; 2]),
    Other(Tensor),
}

/// `budget` counts the sums that may still be taken apart.
fn terms(session: &Arc<Session>, gradient: &Tensor, budget: &mut usize) -> Vec<Term> {
    let other = || vec![Term::Other(gradient.clone())];
    let Content::PerStep(id, value) = gradient.content else { return other() };
    let (op, operands) = {
        let state = session.state();
        let graph = &state.body.as_ref().expect("a body is open").graph;
        let Some(node) = graph.nodes().iter().rfind(|node| node.results[0] == value) else {
            return other();
        };
        let tensor = |&value: &Value| {
            let tensor = Tensor::from_parts(
                graph.type_of(value),
                Content::PerStep(id, value),
                session.device,
            );
            tensor.in_session(Some(session.clone()))
        };
        (node.op.clone(), node.operands.iter().map(tensor).collect::<Vec<_>>())
    };
    let is_alike = |it: &Tensor| it.dims() == gradient.dims() && it.dtype().is_float();
    match (&op, &operands[..]) {
        (Op::ConvWeightGrad(_), [x, dy]) => vec![Term::OfWeights(op, [x.clone(), dy.clone()])],
        // The sums and casts by which the tape gathers the uses of one tensor.
        (Op::Map { program, .. }, _)
            if matches!(
                program.instructions[..],
                [Instruction::Binary(Binary::Add, ..) | Instruction::Cast(..)]
            ) && operands.iter().all(is_alike)
                && *budget > 0 =>
        {
            *budget -= 1;
            let parts: Vec<Term> =
                operands.iter().flat_map(|it| terms(session, it, budget)).collect();
            if parts.iter().any(|it| matches!(it, Term::OfWeights(..))) { parts } else { other() }
        }
        _ => other(),
    }
}
