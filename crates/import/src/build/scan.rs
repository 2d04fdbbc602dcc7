//! Makes a loop's step a program of its own.

use std::collections::HashMap;
use std::sync::Arc;

use bitgrad_autograd::{Cx, Tensor, internal};

use super::program::{self, Function, Instruction};
use crate::graph::{Scan, Value};

/// Outside its loop, where only their sizes are asked for, the stand-ins are those of a first step.
pub(super) fn function(op: Scan) -> Function {
    Arc::new(move |_, operands| match op {
        Scan::State | Scan::Loop { .. } => operands[0].clone(),
        Scan::Position(axis) => operands[0].at(axis, 0),
        Scan::Result(at) => operands[at].clone(),
    })
}

/// The instruction that runs a loop, given `own`, which has the operands of its node. `earlier` has
/// those of all nodes before it, which stand behind so many `inputs`.
pub(super) fn closed(
    op: Scan,
    own: Instruction,
    earlier: &[Instruction],
    inputs: usize,
) -> Instruction {
    let Scan::Loop { states, sequences, axis, reverse } = op else { return own };
    let (stand_ins, results) = own.operands.split_at(states + sequences);
    let Step { program, captured, results } = Step::new(stand_ins, results, earlier, inputs);
    let firsts = stand_ins.iter().map(|&value| earlier[value - inputs].operands[0]);
    let operands = firsts.chain(captured).collect();
    let function = move |cx: &Cx, operands: &[Tensor]| {
        let (ports, captured) = operands.split_at(states + sequences);
        let ports: Vec<_> = ports.iter().map(|port| internal::constant(cx, port)).collect();
        let step = &mut |now: &[Tensor], positions: &[Tensor]| {
            let all = program::run(cx, &program, &[now, positions, captured].concat(), &results);
            let mut next: Vec<_> = all.iter().map(|x| internal::constant(cx, x)).collect();
            let outputs = next.split_off(states);
            (next, outputs)
        };
        match internal::scan_many(axis, reverse, &ports[..states], &ports[states..], step) {
            Ok((last, stacks)) => [last, stacks].concat(),
            Err(error) => vec![cx.fail(error); results.len()],
        }
    };
    Instruction { function: Arc::new(function), operands, ..own }
}

/// Its inputs are the stand-ins, and then the values that it has captured from around it.
struct Step {
    program: Vec<Instruction>,
    captured: Vec<Value>,
    results: Vec<Value>,
}

impl Step {
    fn new(stand_ins: &[Value], results: &[Value], earlier: &[Instruction], inputs: usize) -> Self {
        let mut numbers: HashMap<Value, Value> = stand_ins.iter().copied().zip(0..).collect();
        let mut inside = Vec::new();
        for (value, instruction) in (inputs..).zip(earlier).skip(stand_ins[0] - inputs) {
            if instruction.operands.iter().any(|operand| numbers.contains_key(operand)) {
                numbers.insert(value, Value::MAX);
                inside.push((value, instruction));
            }
        }
        let mut captured = Vec::new();
        let read = inside.iter().flat_map(|(_, instruction)| &instruction.operands);
        for &value in read.chain(results) {
            numbers.entry(value).or_insert_with(|| {
                captured.push(value);
                stand_ins.len() + captured.len() - 1
            });
        }
        numbers
            .extend(inside.iter().map(|&(value, _)| value).zip(stand_ins.len() + captured.len()..));
        let renumbered = |values: &[Value]| values.iter().map(|value| numbers[value]).collect();
        let instruction = |&(_, own): &(Value, &Instruction)| Instruction {
            operands: renumbered(&own.operands),
            ..own.clone()
        };
        Self {
            program: inside.iter().map(instruction).collect(),
            captured,
            results: renumbered(results),
        }
    }
}
