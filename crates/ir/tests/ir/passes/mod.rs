//! Which nodes the passes join or remove, and which they leave alone.

#[cfg(feature = "std")]
mod training;

use bitgrad_ir::DType::{Bit, F32, F64, I32};
use bitgrad_ir::passes::optimize;
use bitgrad_ir::{
    Axis, Binary, Conv, Graph, Instruction, MAX_REGISTERS, Op, Pooling, Program, Unary, Value,
    Window,
};

use crate::ty;

const ADD: Instruction = Instruction::Binary(Binary::Add, 0, 1);
const EXP: Instruction = Instruction::Unary(Unary::Exp, 0);
const DENSE: Op = Op::Conv { conv: Conv::DENSE, epilogue: None };

fn push(graph: &mut Graph, op: Op, operands: &[Value]) -> Value {
    graph.push(op, operands, 0).unwrap()[0]
}

/// In the first operand's shape.
fn apply(graph: &mut Graph, program: Program, operands: &[Value]) -> Value {
    push(graph, Op::Map { shape: graph.type_of(operands[0]).shape, program }, operands)
}

fn map(graph: &mut Graph, instruction: Instruction, operands: &[Value]) -> Value {
    apply(graph, Program::single(instruction), operands)
}

/// The name of each node that is left, and its number of results.
fn optimized(mut graph: Graph, outputs: &[Value]) -> Vec<(&'static str, usize)> {
    outputs.iter().for_each(|&output| graph.output(output));
    optimize(&mut graph);
    graph.nodes().iter().map(|node| (node.op.name(), node.results.len())).collect()
}

fn with_input(dims: &[usize]) -> (Graph, Value) {
    let mut graph = Graph::default();
    let x = graph.input(ty(F32, dims));
    (graph, x)
}

#[test]
fn maps_of_one_shape_become_one_pass_that_stores_only_what_is_used() {
    let (mut graph, x) = with_input(&[4, 8]);
    let y = map(&mut graph, EXP, &[x]);
    let sums = apply(&mut graph, Program::column_sum(), &[x]);
    let z = map(&mut graph, ADD, &[y, x]);
    assert_eq!(optimized(graph, &[z, sums]), [("add", 2)]);
}

#[test]
fn a_sum_is_finished_before_it_is_read() {
    let (mut graph, x) = with_input(&[8]);
    let sums = apply(&mut graph, Program::column_sum(), &[x]);
    let y = map(&mut graph, ADD, &[x, sums]);
    assert_eq!(optimized(graph, &[y]), [("sum", 1), ("add", 1)]);
}

#[test]
fn a_chain_too_long_for_one_program_is_split() {
    let (mut graph, x) = with_input(&[8]);
    let y = (0..MAX_REGISTERS + 9).fold(x, |y, _| map(&mut graph, EXP, &[y]));
    assert_eq!(optimized(graph, &[y]), [("exp", 1); 2]);
}

#[test]
fn a_product_takes_an_epilogue_only_if_nothing_else_needs_its_sums() {
    let (mut graph, x) = with_input(&[8, 8]);
    let sums = push(&mut graph, DENSE, &[x, x]);
    let y = map(&mut graph, ADD, &[x, sums]);
    let signs = map(&mut graph, Instruction::Cast(Bit, 0), &[y]);
    assert_eq!(optimized(graph.clone(), &[y, signs]), [("dense", 2)]);
    assert_eq!(optimized(graph, &[y, sums]), [("dense", 1), ("add", 1)]);
}

#[test]
fn a_map_that_uses_f64_joins_nothing() {
    let (mut graph, x) = with_input(&[8, 8]);
    let sums = push(&mut graph, DENSE, &[x, x]);
    let wide = map(&mut graph, Instruction::Cast(F64, 0), &[sums]);
    let y = map(&mut graph, EXP, &[wide]);
    assert_eq!(optimized(graph, &[y]), [("dense", 1), ("cast", 1), ("exp", 1)]);
}

#[test]
fn unused_work_goes_unless_it_can_fault() {
    let (mut graph, x) = with_input(&[1, 4, 2]);
    let indices = graph.input(ty(I32, &[3]));
    map(&mut graph, EXP, &[x]);
    push(&mut graph, Op::Gather { axis: 0, batch: 0 }, &[x, indices]);
    let window = Window::new(&[Axis { size: 2, ..Axis::UNIT }]).unwrap();
    let pooled = push(&mut graph, Op::Pool(Pooling::MaxWithTap, window), &[x]);
    assert_eq!(optimized(graph, &[pooled]), [("gather", 1), ("max_pool", 1)]);
}
