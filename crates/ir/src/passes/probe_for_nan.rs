//! Finds what could put a NaN into a sign or an integer, neither of which can hold one.

use alloc::vec;
use alloc::vec::Vec;

use crate::{Binary, DType, Graph, Instruction, Node, Op, Output, Program, Type, Unary, Value};

/// The dtype to which an op casts floats, if that has numbers but no NaN.
pub fn cast_without_nan(op: &Op, operand: DType) -> Option<DType> {
    match instruction_of(op)? {
        Instruction::Cast(to, _) if operand.is_float() && !to.is_float() && to != DType::Bool => {
            Some(to)
        }
        _ => None,
    }
}

/// For each value of an unfused graph, whether a [`cast_without_nan`] depends on it.
pub fn reaches_cast_without_nan(graph: &Graph) -> Vec<bool> {
    let mut reaches = vec![false; graph.value_count()];
    for node in graph.nodes.iter().rev() {
        if cast_without_nan(&node.op, graph.type_of(node.operands[0]).dtype).is_some()
            || node.results.iter().any(|result| reaches[result.index()])
        {
            node.operands.iter().for_each(|operand| reaches[operand.index()] = true);
        }
    }
    reaches
}

/// Appends a small output for each division, root, logarithm and exponential on which a
/// [`cast_without_nan`] depends. It is finite unless that op has left its domain, which is the
/// only way from moderate numbers to NaN. `known` has the bytes of the inputs that are constants.
pub fn probe_for_nan(graph: &mut Graph, known: &[Option<&[u8]>]) {
    let reaches = reaches_cast_without_nan(graph);
    let mut is_safe_divisor = vec![false; graph.value_count()];
    for (&input, bytes) in graph.inputs.iter().zip(known) {
        if let (Some(bytes), DType::F32) = (bytes, graph.type_of(input).dtype) {
            let is_nonzero = || bytes.as_chunks().0.iter().all(|&x| f32::from_le_bytes(x) != 0.0);
            is_safe_divisor[input.index()] = reaches[input.index()] && is_nonzero();
        }
    }
    for node in core::mem::take(&mut graph.nodes) {
        let (result, tag) = (node.results[0], node.tag);
        let matters = reaches[result.index()] && graph.type_of(result).dtype.is_float();
        let probe = match instruction_of(&node.op).filter(|_| matters) {
            // A divisor is often far smaller than the quotient.
            Some(Instruction::Binary(Binary::Div | Binary::Rem, _, divisor)) => {
                let divisor = node.operands[divisor];
                let is_new = !core::mem::replace(&mut is_safe_divisor[divisor.index()], true);
                is_new.then_some((Binary::Div, divisor))
            }
            Some(Instruction::Unary(function, _)) if is_partial(function) => {
                Some((Binary::Sub, result))
            }
            _ => None,
        };
        graph.nodes.push(node);
        if let Some((function, value)) = probe {
            add_probe(graph, function, value, tag);
        }
    }
}

/// Outputs the column sums of `function(value, value)`.
fn add_probe(graph: &mut Graph, function: Binary, value: Value, tag: u32) {
    let shape = graph.type_of(value).shape;
    let instructions = vec![Instruction::Binary(function, 0, 0), Instruction::Cast(DType::F32, 1)];
    // A single row needs no sum, which is a second launch on a GPU.
    let output = if shape.rank() > 1 { Output::ColumnSum(2) } else { Output::Store(2) };
    let op = Op::Map { shape, program: Program { inputs: 1, instructions, outputs: vec![output] } };
    let shape = if shape.rank() > 1 { crate::Shape::new(&[shape.columns()]) } else { Ok(shape) };
    let result = graph.define(Type { dtype: DType::F32, shape: shape.expect("it is no larger") });
    graph.nodes.push(Node { op, operands: vec![value], results: vec![result], tag });
    graph.outputs.push(result);
}

/// Whether some moderate number gives an infinity or NaN.
fn is_partial(function: Unary) -> bool {
    use Unary::*;
    match function {
        Sqrt | Exp | Log => true,
        Neg | Abs | Tanh | Sigmoid | Floor | Round | Sin | Cos => false,
    }
}

fn instruction_of(op: &Op) -> Option<Instruction> {
    match op {
        Op::Map { program, .. } if program.instructions.len() == 1 => Some(program.instructions[0]),
        _ => None,
    }
}
