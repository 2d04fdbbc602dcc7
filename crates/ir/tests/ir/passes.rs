//! Which nodes the passes join or remove, and which they leave alone.

use bitgrad_ir::DType::{Bit, F32, F64, I32};
use bitgrad_ir::passes::optimize;
use bitgrad_ir::{
    Axis, Binary, Conv, Graph, Instruction, MAX_REGISTERS, Op, Output, Pooling, Program, Unary,
    Value, Window,
};

use crate::ty;

const ADD: Instruction = Instruction::Binary(Binary::Add, 0, 1);
const EXP: Instruction = Instruction::Unary(Unary::Exp, 0);
const DENSE: Op = Op::Conv { conv: Conv::DENSE, epilogue: None };
const MATMUL: Op = Op::Matmul { transposed: [false; 2] };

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

#[test]
#[cfg_attr(not(feature = "std"), ignore = "a pass for training")]
fn a_weight_is_updated_as_soon_as_its_gradient_exists() {
    let (mut graph, x) = with_input(&[8, 8]);
    let first = push(&mut graph, MATMUL, &[x, x]);
    let second = push(&mut graph, MATMUL, &[first, x]);
    let decayed = apply(&mut graph, Program::column_sum(), &[x]);
    let updated = map(&mut graph, ADD, &[first, decayed]);
    assert_eq!(
        optimized(graph, &[second, updated]),
        [("matmul", 1), ("sum", 1), ("add", 1), ("matmul", 1)]
    );
}

#[test]
#[cfg_attr(not(feature = "std"), ignore = "a pass for training")]
fn the_pass_after_a_sum_computes_again_what_would_take_as_many_bytes_to_read() {
    let (mut graph, x) = with_input(&[4, 8]);
    let other = graph.input(ty(F32, &[4, 8]));
    for (instruction, operands, stored) in [(EXP, &[x][..], 0), (ADD, &[x, other], 1)] {
        let mut graph = graph.clone();
        let y = map(&mut graph, instruction, operands);
        let sums = apply(&mut graph, Program::column_sum(), &[y]);
        let statistic = map(&mut graph, EXP, &[sums]);
        let z = map(&mut graph, ADD, &[y, statistic]);
        let results: Vec<usize> = optimized(graph, &[z]).iter().map(|node| node.1).collect();
        assert_eq!(results, [1 + stored, 1, 1]);
    }
}

#[test]
#[cfg_attr(not(feature = "std"), ignore = "a pass for training")]
fn only_a_large_cheap_value_that_waits_for_long_is_computed_again() {
    let runs = |rows: usize, depth: usize, wait: usize| {
        let (mut graph, x) = with_input(&[rows, depth]);
        let [weights, square] = [depth, 64].map(|depth| graph.input(ty(F32, &[depth, 64])));
        let sums = push(&mut graph, DENSE, &[x, weights]);
        let stem = map(&mut graph, EXP, &[sums]);
        let top = (0..wait).fold(stem, |y, _| push(&mut graph, MATMUL, &[y, square]));
        let late = push(&mut graph, Op::Matmul { transposed: [true, false] }, &[top, stem]);
        optimized(graph, &[late]).iter().filter(|node| node.0 == "dense").count()
    };
    assert_eq!(runs(1 << 16, 27, 8), 2);
    assert_eq!([runs(1 << 15, 27, 8), runs(1 << 16, 33, 8), runs(1 << 16, 27, 3)], [1; 3]);
}

#[test]
fn splitting_a_map_drops_the_work_that_it_never_needed() {
    let (mut graph, x) = with_input(&[4, 8]);
    let row = graph.input(ty(F32, &[8]));
    let unused = map(&mut graph, EXP, &[row]);
    let program = Program { inputs: 2, instructions: vec![EXP], outputs: vec![Output::Store(2)] };
    let y = apply(&mut graph, program, &[x, unused]);
    let sums = apply(&mut graph, Program::column_sum(), &[y]);
    let statistic = map(&mut graph, EXP, &[sums]);
    let z = map(&mut graph, ADD, &[y, statistic]);
    assert_eq!(optimized(graph, &[z]), [("exp", 1), ("exp", 1), ("add", 1)]);
}

#[test]
fn repeated_binary_products_give_way_to_their_originals_up_to_16_mib() {
    // Each product has 10 MiB of sums, and the deeper one costs more to repeat.
    let products = |rows: usize| {
        let mut graph = Graph::default();
        let factors = [32, 64]
            .map(|depth| [[rows, depth], [depth, 256]].map(|dims| graph.input(ty(Bit, &dims))));
        let mut outputs = Vec::new();
        for function in [Unary::Exp, Unary::Log] {
            for factors in &factors {
                let sums = push(&mut graph, DENSE, factors);
                let shared = map(&mut graph, Instruction::Unary(Unary::Abs, 0), &[sums]);
                outputs.push(map(&mut graph, Instruction::Unary(function, 0), &[shared]));
            }
        }
        outputs.iter().for_each(|&output| graph.output(output));
        optimize(&mut graph);
        let products = graph.nodes().iter().filter(|node| node.op.is_product());
        products.map(|node| graph.type_of(node.operands[0]).shape.columns()).collect::<Vec<_>>()
    };
    assert_eq!(products(1 << 10), [32, 64]);
    assert_eq!(products(10 << 10), [32, 64, 32]);
    assert_eq!(products(20 << 10), [32, 64, 32, 64]);
}
