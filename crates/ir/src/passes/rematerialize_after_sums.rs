//! Lets the pass after a column sum compute again what the pass before it would only store for it.
//!
//! BatchNorm's backward reads its operands twice, once for its sums. A ReLU or a mask in front of
//! it then runs in both passes, and is written in neither.

use alloc::vec;
use alloc::vec::Vec;

use crate::{Graph, Node, Op, Output, Program, Value};

/// More instructions than this cost more than a store.
const MAX_INSTRUCTIONS: usize = 3;

/// Leaves a small map in front of the reader, for `fuse_maps` to join.
pub(super) fn rematerialize_after_sums(graph: &mut Graph) {
    let (uses, producers) = (graph.use_counts(), graph.producers());
    let mut nodes: Vec<Node> = Vec::new();
    // Where each node has gone, and the position of the last product.
    let (mut positions, mut product) = (Vec::new(), None);
    for reader in core::mem::take(&mut graph.nodes) {
        if reader.op.is_product() {
            product = Some(positions.len());
        }
        for &value in &reader.operands {
            let reads = reader.operands.iter().filter(|&&operand| operand == value).count();
            let source = producers[value.index()].filter(|&source| Some(source) > product);
            let Some(source) = source.filter(|_| uses[value.index()] == reads) else { continue };
            let writer: &mut Node = &mut nodes[positions[source]];
            if let Some([rest, moved]) = split(graph, writer, &reader, value) {
                *writer = rest;
                nodes.push(moved);
            }
        }
        positions.push(nodes.len());
        nodes.push(reader);
    }
    graph.nodes = nodes;
}

/// The writer without `value`, and the map that computes it alone.
fn split(graph: &Graph, writer: &Node, reader: &Node, value: Value) -> Option<[Node; 2]> {
    let (Op::Map { shape, program }, Op::Map { shape: read, .. }) = (&writer.op, &reader.op) else {
        return None;
    };
    let is_ours = program.has_sums() && !program.uses_f64(&graph.types_of(&writer.operands));
    if shape != read || !is_ours || !writer.results.contains(&value) {
        return None;
    }
    let [(_, rest), (program, moved)] = [false, true].map(|alone| {
        let (program, operands, results) = part(program, writer, |it| (it == value) == alone);
        let op = Op::Map { shape: *shape, program: program.clone() };
        (program, Node { op, operands, results, tag: writer.tag })
    });
    let is_wide = |&&operand: &&Value| {
        let ty = graph.type_of(operand);
        ty.shape == *shape && !ty.is_packed()
    };
    let read: usize =
        moved.operands.iter().filter(is_wide).map(|&it| graph.type_of(it).bytes()).sum();
    let is_cheap = program.instructions.len() <= MAX_INSTRUCTIONS && !program.has_sums();
    (is_cheap && read <= graph.type_of(value).bytes()).then_some([rest, moved])
}

/// The program, operands and results of a map that gives only some of the node's results.
fn part(
    program: &Program,
    node: &Node,
    keep: impl Fn(Value) -> bool,
) -> (Program, Vec<Value>, Vec<Value>) {
    let kept = program.outputs.iter().zip(&node.results).filter(|(_, result)| keep(**result));
    let (outputs, results): (Vec<Output>, Vec<Value>) = kept.unzip();
    let mut needed = vec![false; program.inputs + program.instructions.len()];
    outputs.iter().for_each(|output| needed[output.register()] = true);
    for (index, instruction) in program.instructions.iter().enumerate().rev() {
        if needed[program.inputs + index] {
            instruction.operands().for_each(|register| needed[register] = true);
        }
    }
    let name = |register: usize| needed[..register].iter().filter(|&&needed| needed).count();
    let operands = node.operands.iter().zip(&needed).filter(|(_, needed)| **needed);
    let instructions = program.instructions.iter().zip(&needed[program.inputs..]);
    let program = Program {
        inputs: name(program.inputs),
        instructions: instructions.filter(|it| *it.1).map(|it| it.0.renamed(name)).collect(),
        outputs: outputs.iter().map(|output| output.of(name(output.register()))).collect(),
    };
    (program, operands.map(|(&operand, _)| operand).collect(), results)
}
