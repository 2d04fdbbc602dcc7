//! Mixed-precision inference: half-precision factors and residual sums, and `F32` for all else.

use alloc::vec;
use alloc::vec::Vec;

use crate::{
    Binary, DType, Graph, HAS_SCANS, Instruction, Node, Op, Pooling, Program, Scan, Type,
    TypeError, Value,
};

/// Rounds to `half` the `F32` factors of products, and the sums of residual connections. The first
/// `activations` of the graph's inputs vary from run to run, and ops on the others alone stay exact.
///
/// A rounded value stays narrow through ops that only move it, and the outputs keep their types.
pub fn lower_precision(old: &Graph, half: DType, activations: usize) -> Result<Graph, TypeError> {
    let mut varies = vec![false; old.value_count()];
    old.inputs[..activations].iter().for_each(|input| varies[input.index()] = true);
    // Sums of wide codes before they are scaled. A correction for a zero point looks like a residual
    // sum, but may pass the range of `half`.
    let mut is_unscaled = vec![false; old.value_count()];
    // So that the weights of a layer that is called many times are rounded once.
    let mut rounded_weights = vec![None; old.value_count()];
    let round = |graph: &mut Graph, value: Value, tag: u32| rounded(graph, value, half, tag);
    let mut graph = old.rewritten(&mut |graph, node, mut operands| {
        let Node { op, results, tag, .. } = node;
        if !node.operands.iter().any(|operand| varies[operand.index()]) {
            return graph.push(op.clone(), &operands, *tag);
        }
        results.iter().for_each(|result| varies[result.index()] = true);
        if HAS_SCANS && let Op::Scan(scan) = op {
            let scan = lower_scan(scan, half)?;
            for (operand, &input) in operands.iter_mut().zip(&scan.body.inputs) {
                *operand = cast(graph, *operand, scan.body.type_of(input).dtype, *tag)?;
            }
            return graph.push(Op::Scan(scan.into()), &operands, *tag);
        }
        for (operand, &was) in operands.iter_mut().zip(&node.operands) {
            *operand = match (op, &mut rounded_weights[was.index()]) {
                (_, Some(weights)) if op.is_product() => *weights,
                (_, weights) if op.is_product() && !varies[was.index()] => {
                    *weights.insert(round(graph, *operand, *tag)?)
                }
                _ if op.is_product() => round(graph, *operand, *tag)?,
                (Op::Reshape(_) | Op::Permute(_) | Op::Slice { .. }, _) => *operand,
                (Op::Pool(Pooling::Max, _), _) => *operand,
                // Each reader widens anew, so that the cast fuses with it and not with the writer.
                _ => cast(graph, *operand, old.type_of(was).dtype, *tag)?,
            };
        }
        let results = graph.push(op.clone(), &operands, *tag)?;
        let any = |test: &dyn Fn(Value) -> bool| node.operands.iter().any(|&operand| test(operand));
        let unscaled = match op {
            Op::Map { program, .. } if keeps_scale(program) => any(&|it| is_unscaled[it.index()]),
            _ => op.is_product() && any(&|it| old.type_of(it).dtype.is_narrow_integer()),
        };
        is_unscaled[node.results[0].index()] = unscaled;
        if !unscaled && is_residual_sum(old, node, &varies) {
            return results.into_iter().map(|sum| round(graph, sum, *tag)).collect();
        }
        Ok(results)
    })?;
    let producers = graph.producers();
    let outputs = core::mem::take(&mut graph.outputs).into_iter().zip(&old.outputs);
    let widened = outputs.map(|(output, &was)| {
        let tag = producers[output.index()].map_or(0, |position| graph.nodes[position].tag);
        cast(&mut graph, output, old.type_of(was).dtype, tag)
    });
    graph.outputs = widened.collect::<Result<Vec<_>, _>>()?;
    Ok(graph)
}

/// Rounds the factors of a step's products, and nothing else, so states stay exact. Weights arrive
/// rounded, which is then done once for all steps.
fn lower_scan(scan: &Scan, half: DType) -> Result<Scan, TypeError> {
    let (mut lowered, mut other_uses) = (scan.clone(), scan.body.use_counts());
    let products = scan.body.nodes.iter().filter(|node| node.op.is_product());
    products.flat_map(|node| &node.operands).for_each(|factor| other_uses[factor.index()] -= 1);
    for input in &scan.body.inputs[scan.first_shared()..] {
        let ty = &mut lowered.body.types[input.index()];
        if ty.dtype == DType::F32 && other_uses[input.index()] == 0 {
            *ty = Type { dtype: half, ..*ty };
        }
    }
    // So that the gates of a cell share their rounded state.
    let mut factors = vec![None; scan.body.value_count()];
    lowered.body = lowered.body.rewritten(&mut |graph, node, mut operands| {
        for (operand, was) in operands.iter_mut().zip(&node.operands) {
            *operand = match &mut factors[was.index()] {
                _ if !node.op.is_product() => *operand,
                Some(known) => *known,
                unknown => *unknown.insert(rounded(graph, *operand, half, node.tag)?),
            };
        }
        graph.push(node.op.clone(), &operands, node.tag)
    })?;
    Ok(lowered)
}

fn rounded(graph: &mut Graph, value: Value, half: DType, tag: u32) -> Result<Value, TypeError> {
    match graph.type_of(value).dtype {
        DType::F32 => cast(graph, value, half, tag),
        _ => Ok(value),
    }
}

fn keeps_scale(program: &Program) -> bool {
    matches!(
        program.instructions[..],
        [Instruction::Cast(..) | Instruction::Binary(Binary::Add, ..)]
    )
}

/// Whether it adds two activations of one shape.
fn is_residual_sum(graph: &Graph, node: &Node, varies: &[bool]) -> bool {
    let Op::Map { shape, program } = &node.op else { return false };
    matches!(program.instructions[..], [Instruction::Binary(Binary::Add, ..)])
        && node.operands.iter().all(|&it| varies[it.index()] && graph.type_of(it).shape == *shape)
}

fn cast(graph: &mut Graph, value: Value, dtype: DType, tag: u32) -> Result<Value, TypeError> {
    let (ty, program) = (graph.type_of(value), Program::single(Instruction::Cast(dtype, 0)));
    if ty.dtype == dtype {
        return Ok(value);
    }
    Ok(graph.push(Op::Map { shape: ty.shape, program }, &[value], tag)?[0])
}
