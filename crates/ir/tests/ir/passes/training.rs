//! The passes that serve a backward pass, which a build without `std` leaves out.

use bitgrad_ir::Output;

use super::*;

const MATMUL: Op = Op::Matmul { transposed: [false; 2] };

#[test]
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
