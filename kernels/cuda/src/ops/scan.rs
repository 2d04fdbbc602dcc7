//! A scan: its body's launches, which repeat, between those that copy each step's values.

use bitgrad_ir::{Result, Scan, Type, Value, passes};

use super::{Request, plan};
use crate::launch::{Repeat, split_preparation};
use crate::schedule::FAULT_BYTES;
use crate::{Launch, Routine, Slot, Source};

const SCAN: &str = include_str!("../../cu/scan.cu");

pub(super) fn scan(scan: &Scan, request: &Request) -> Result<Routine> {
    let (mut body, layout) = (scan.body().clone(), scan.layout());
    passes::optimize(&mut body);
    let (carried, length) = (layout.carried, scan.length(request.operands));
    let mut step = Routine::default();
    let position = step.temporary(size_of::<u32>());
    let along = |axis| Some(Along { axis, length, position });

    let mut slots = vec![position; body.value_count()];
    for (index, &input) in body.inputs().iter().enumerate() {
        let (ty, operand) = (body.type_of(input), Slot::Operand(index));
        let own = if index < scan.first_shared() { step.temporary(ty.bytes()) } else { operand };
        if let Some(&axis) = index.checked_sub(carried).and_then(|it| layout.sequences.get(it)) {
            step.push(copy(ty, operand, own, along(axis), false));
        }
        slots[input.index()] = own;
    }
    for node in body.nodes() {
        if body.is_view(node) {
            slots[node.results[0].index()] = slots[node.operands[0].index()];
            continue;
        }
        for &result in &node.results {
            slots[result.index()] = step.temporary(body.type_of(result).bytes());
        }
        let own = plan(request.architecture, &node.op, &body.types_of(&node.operands))?;
        let of = |values: &[Value]| values.iter().map(|it| slots[it.index()]).collect::<Vec<_>>();
        append(&mut step, own, &of(&node.operands), &of(&node.results));
    }
    let of = |value: Value| (body.type_of(value), slots[value.index()]);
    for (index, &output) in body.outputs().iter().enumerate() {
        let ((ty, slot), axis) = (of(output), index.checked_sub(carried));
        let along = axis.and_then(|stack| along(layout.stacked[stack]));
        step.push(copy(ty, slot, Slot::Result(index), along, true));
    }
    // One state may become another, so all pass through the results.
    let states = || body.inputs()[..carried].iter().map(|&input| of(input)).enumerate();
    for (index, (ty, state)) in states() {
        step.push(copy(ty, Slot::Result(index), state, None, false));
    }
    let stride = if layout.reverse { -1 } else { 1 };
    step.push(single("advance_scan", "AdvanceScan").writes(position).signed(stride));

    let begin = single("begin_scan", "BeginScan").writes(position);
    let begin = if step.can_fault() { begin.writes(Slot::Fault) } else { begin.null() };
    let mut routine = Routine::from(begin.numbers(scan.positions(length).next()));
    for (index, (ty, state)) in states() {
        routine.push(copy(ty, Slot::Operand(index), state, None, false));
    }
    // What follows from the shared operands alone, such as packed weights, is made once.
    let before = routine.launches.len();
    routine.launches.append(&mut step.launches);
    routine.temporaries = step.temporaries;
    let (is_once, _) = split_preparation(&routine, |operand| operand >= scan.first_shared());
    let steps = routine.launches.split_off(before).into_iter().zip(&is_once[before..]);
    let (once, repeated): (Vec<_>, Vec<_>) = steps.partition(|(_, is_once)| **is_once);
    routine.repeat = Some(Repeat { from: before + once.len(), times: length });
    routine.launches.extend(once.into_iter().chain(repeated).map(|(launch, _)| launch));
    Ok(routine)
}

/// Adds one op's launches to a step's.
fn append(step: &mut Routine, own: Routine, operands: &[Slot], results: &[Slot]) {
    let temporaries: Vec<_> = own.temporaries.iter().map(|&bytes| step.temporary(bytes)).collect();
    let fault = own.can_fault().then(|| step.temporary(FAULT_BYTES));
    for launch in own.launches {
        step.push(launch.renamed(|slot| match slot {
            Slot::Operand(index) => operands[index],
            Slot::Result(index) => results[index],
            Slot::Temporary(index) => temporaries[index],
            Slot::Fault => fault.expect("it can fault"),
        }));
    }
    if let Some(fault) = fault {
        step.push(single("keep_fault", "KeepFault").reads(fault).writes(Slot::Fault));
    }
}

/// Where a step's value lies in a sequence.
#[derive(Clone, Copy)]
struct Along {
    axis: usize,
    length: usize,
    position: Slot,
}

/// Copies a value of this type, out of a sequence or, if it `stacks`, into one.
fn copy(ty: Type, from: Slot, to: Slot, along: Option<Along>, stacks: bool) -> Launch {
    let (_, bytes) = ty.runs_in_stack(along.map_or(0, |along| along.axis));
    let (unit, size) = if bytes.is_multiple_of(4) { ("u32", 4) } else { ("u8", 1) };
    let (units, stacks) = (ty.bytes() / size, stacks && along.is_some());
    let source = Source::new("copy_step", &[SCAN], &format!("CopyStep<{unit}, {stacks}>"));
    let launch = Launch::for_threads(source, units).reads(from).writes(to);
    let launch = launch.touches(from, ty.bytes()).touches(to, ty.bytes());
    match along {
        Some(Along { length, position, .. }) => launch.reads(position).numbers([units, length]),
        None => launch.null().numbers([units, 1]),
    }
    .divisors([bytes / size])
}

fn single(name: &'static str, kernel: &str) -> Launch {
    Launch::for_threads(Source::new(name, &[SCAN], kernel), 1)
}
