//! Finds what could put a NaN into a sign or an integer, neither of which can hold one.

use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;

use super::unroll_scans::{concat, reshape};
use crate::{
    Binary, DType, Graph, HAS_SCANS, Instruction, Node, Op, Output, Program, Reduction, Scan,
    Shape, Type, Unary, Value,
};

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
    mark_reaching(graph, &mut reaches);
    reaches
}

/// Marks the values on which a cast depends, or a value that is marked already.
fn mark_reaching(graph: &Graph, reaches: &mut [bool]) {
    for node in graph.nodes.iter().rev() {
        if HAS_SCANS && let Op::Scan(scan) = &node.op {
            let inside = reaching_in_body(scan, &node.results, reaches);
            for (operand, input) in node.operands.iter().zip(&scan.body.inputs) {
                reaches[operand.index()] |= inside[input.index()];
            }
        } else if cast_without_nan(&node.op, graph.type_of(node.operands[0]).dtype).is_some()
            || node.results.iter().any(|result| reaches[result.index()])
        {
            node.operands.iter().for_each(|operand| reaches[operand.index()] = true);
        }
    }
}

/// The same for a scan's body, whose casts also depend on the states that earlier steps made.
fn reaching_in_body(scan: &Scan, results: &[Value], reaches: &[bool]) -> Vec<bool> {
    let (body, mut inside) = (&scan.body, vec![false; scan.body.value_count()]);
    for (output, result) in body.outputs.iter().zip(results) {
        inside[output.index()] |= reaches[result.index()];
    }
    loop {
        mark_reaching(body, &mut inside);
        let mut is_settled = true;
        for (state, next) in body.inputs.iter().zip(&body.outputs).take(scan.layout.carried) {
            if inside[state.index()] {
                is_settled &= core::mem::replace(&mut inside[next.index()], true);
            }
        }
        if is_settled {
            return inside;
        }
    }
}

/// Why a value may be infinite although the inputs are moderate, and every probe before it finite.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Risk {
    None,
    /// It follows from `f16`. Such an infinity keeps its sign until a layer sums it, so the casts,
    /// which run in epilogues, need no probe.
    Overflow,
    /// It follows from a product or quotient of two activations, or from a constant that holds an
    /// infinity, as a mask does, or from a scan's state, which may grow at each step.
    Infinity,
}

/// Appends a small output for each way from moderate numbers to a NaN on which a
/// [`cast_without_nan`] depends: a division, root, logarithm or exponential that leaves its domain,
/// and an infinity that enters a product or the cast itself. The output is finite unless that
/// happens. `known` has the bytes of the inputs that are constants.
pub fn probe_for_nan(graph: &mut Graph, known: &[Option<&[u8]>]) {
    let reaches = reaches_cast_without_nan(graph);
    let mut is_safe_divisor = vec![false; graph.value_count()];
    let mut risks = vec![Risk::None; graph.value_count()];
    for (&input, bytes) in graph.inputs.iter().zip(known) {
        if let (Some(bytes), true) = (bytes, reaches[input.index()]) {
            let (has_zero, has_infinity) = zero_and_infinity(graph.type_of(input).dtype, bytes);
            is_safe_divisor[input.index()] = !has_zero;
            risks[input.index()] = if has_infinity { Risk::Infinity } else { Risk::None };
        }
    }
    add_probes(graph, &reaches, &mut is_safe_divisor, &mut risks);
}

/// The tables have an entry for each value, and those of the inputs are filled in.
fn add_probes(
    graph: &mut Graph,
    reaches: &[bool],
    is_safe_divisor: &mut [bool],
    risks: &mut [Risk],
) {
    // A divisor's probe finds all that one of the op before it would.
    let mut is_divisor = vec![false; graph.value_count()];
    for node in graph.nodes.iter().filter(|node| reaches[node.results[0].index()]) {
        if let Some(Instruction::Binary(Binary::Div, _, divisor)) = instruction_of(&node.op) {
            is_divisor[node.operands[divisor].index()] = true;
        }
    }
    for node in core::mem::take(&mut graph.nodes) {
        if HAS_SCANS && let Op::Scan(_) = node.op {
            add_scan(graph, node, reaches, is_safe_divisor, risks);
            continue;
        }
        let (result, tag) = (node.results[0], node.tag);
        let matters = reaches[result.index()] && graph.type_of(result).dtype.is_float();
        let is_cast = cast_without_nan(&node.op, graph.type_of(node.operands[0]).dtype).is_some();
        let mut risk = Risk::None;
        for &operand in &node.operands {
            let own = &mut risks[operand.index()];
            let is_summed = matters && node.op.is_product();
            if (is_summed && *own != Risk::None) || (is_cast && *own == Risk::Infinity) {
                add_probe(graph, Binary::Sub, operand, tag);
                *own = Risk::None;
            }
            risk = risk.max(*own);
        }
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
        if matters && probe != Some((Binary::Sub, result)) {
            risks[result.index()] = risk.max(own_risk(graph, &node));
        }
        graph.nodes.push(node);
        if let Some((function, value)) = probe
            && (function == Binary::Div || !is_divisor[value.index()])
        {
            add_probe(graph, function, value, tag);
        }
    }
}

/// Adds a scan to the graph, with the probes of its body joined and stacked as one more result.
fn add_scan(
    graph: &mut Graph,
    mut node: Node,
    reaches: &[bool],
    is_safe_divisor: &[bool],
    risks: &mut [Risk],
) {
    const FITS: &str = "probes are no larger than what they follow from";
    let Op::Scan(scan) = &mut node.op else { unreachable!("the caller has looked") };
    let inside = reaching_in_body(scan, &node.results, reaches);
    let length = scan.length(&graph.types_of(&node.operands));
    let Scan { body, layout, .. } = Arc::make_mut(scan);
    let (mut is_safe, mut own_risks) = (vec![false; inside.len()], vec![Risk::None; inside.len()]);
    for (position, (&input, operand)) in body.inputs.iter().zip(&node.operands).enumerate() {
        (is_safe[input.index()], own_risks[input.index()]) = match position < layout.carried {
            true if body.type_of(input).dtype.is_float() => (false, Risk::Infinity),
            true => (false, Risk::None),
            false => (is_safe_divisor[operand.index()], risks[operand.index()]),
        };
    }
    add_probes(body, &inside, &mut is_safe, &mut own_risks);
    let mut probes = body.outputs.split_off(node.results.len());
    for (result, &output) in node.results.iter().zip(&body.outputs) {
        // A probe in the body has cleared the risk of its input, but not that of the last step's result.
        let is_float = body.type_of(output).dtype.is_float();
        risks[result.index()] = if is_float { Risk::Infinity } else { Risk::None };
    }
    if !probes.is_empty() {
        // One number for each step, so that the stack is no larger than a sequence.
        let total = |body: &mut Graph, probe: Value| {
            let shape = Shape::new(&[body.type_of(probe).shape.elements()]).expect(FITS);
            let flat = reshape(body, probe, shape, 0).expect(FITS);
            let sum = Op::Reduce { kind: Reduction::Sum, start: 0, end: 1 };
            if shape[0] == 1 { flat } else { body.push(sum, &[flat], 0).expect(FITS)[0] }
        };
        probes.iter_mut().for_each(|probe| *probe = total(body, *probe));
        let joined = concat(body, probes, 0, 0).expect(FITS);
        let joined = total(body, joined);
        let stack = graph.define(body.type_of(joined).stacked(0, length).expect(FITS));
        body.outputs.push(joined);
        layout.stacked.push(0);
        node.results.push(stack);
        graph.outputs.push(stack);
    }
    graph.nodes.push(node);
}

/// Whether a constant may hold either.
fn zero_and_infinity(dtype: DType, bytes: &[u8]) -> (bool, bool) {
    let (size, infinity) = match dtype {
        DType::F16 => (2, 0x7c00),
        DType::BF16 => (2, 0x7f80),
        DType::F32 => {
            let magnitudes = bytes.as_chunks().0.iter().map(|&x| f32::from_le_bytes(x).abs());
            let note = |(zero, infinite), x| (zero | (x == 0.0), infinite | (x == f32::INFINITY));
            return magnitudes.fold((false, false), note);
        }
        DType::F64 => (8, f64::INFINITY.to_bits()),
        _ => return (true, false),
    };
    let bits = |x: &[u8]| x.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    (true, bytes.chunks(size).any(|x| bits(x) & !(1 << (8 * size - 1)) == infinity))
}

fn own_risk(graph: &Graph, node: &Node) -> Risk {
    let result = graph.type_of(node.results[0]);
    // A scale is smaller than what it scales.
    let is_whole = |at: usize| {
        result.shape.rank() > 1 && graph.type_of(node.operands[at]).shape == result.shape
    };
    let grows = match instruction_of(&node.op) {
        Some(Instruction::Binary(Binary::Mul, a, b)) => is_whole(a) && is_whole(b),
        Some(Instruction::Binary(Binary::Div, _, divisor)) => is_whole(divisor),
        // Its scores are products of two activations.
        _ => matches!(node.op, Op::Attention { .. }),
    };
    match result.dtype {
        _ if grows => Risk::Infinity,
        DType::F16 => Risk::Overflow,
        _ => Risk::None,
    }
}

/// Outputs the column sums of `function(value, value)`.
fn add_probe(graph: &mut Graph, function: Binary, value: Value, tag: u32) {
    let shape = graph.type_of(value).shape;
    let instructions = vec![Instruction::Binary(function, 0, 0), Instruction::Cast(DType::F32, 1)];
    // A single row needs no sum, which is a second launch on a GPU.
    let output = if shape.rank() > 1 { Output::ColumnSum(2) } else { Output::Store(2) };
    let op = Op::Map { shape, program: Program { inputs: 1, instructions, outputs: vec![output] } };
    let shape = if shape.rank() > 1 { Shape::new(&[shape.columns()]) } else { Ok(shape) };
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
