//! Plans give live values room of their own, and reuse the rest.

use std::collections::HashMap;

use bitgrad_ir::DType::F32;
use bitgrad_ir::{
    ALIGNMENT, Binary, Graph, Instruction, Op, Output, Place, Plan, Program, Shape, Unary, Value,
};
use fastrand::Rng;

use crate::{pick, ty};

/// Stores `-a`, and then `-a + b`.
fn negate_and_add(shape: Shape) -> Op {
    let instructions =
        vec![Instruction::Unary(Unary::Neg, 0), Instruction::Binary(Binary::Add, 2, 1)];
    let outputs = vec![Output::Store(2), Output::Store(3)];
    Op::Map { shape, program: Program { inputs: 2, instructions, outputs } }
}

fn random_graph(rng: &mut Rng) -> Graph {
    let mut graph = Graph::default();
    let mut values: Vec<_> = (0..3).map(|_| graph.input(ty(F32, &[rng.usize(1..=40)]))).collect();
    for _ in 0..rng.usize(..30) {
        let [a, b] = [(); 2].map(|()| pick(rng, &values));
        let shape = graph.type_of(a).shape;
        let twice = Program { outputs: vec![Output::Store(0); 2], ..Program::copy() };
        let (op, operands) = match rng.usize(..7) {
            0 => (Op::Reshape(shape), vec![a]),
            1 => (Op::Map { shape, program: twice }, vec![a]),
            2 => (Op::Slice { axis: 0, start: 0, step: 1, len: rng.usize(..=shape[0]) }, vec![a]),
            3 => (Op::Concat(0), vec![a, b]),
            _ => {
                let alike = values.iter().filter(|&&value| graph.type_of(value).shape == shape);
                (negate_and_add(shape), vec![a, pick(rng, &alike.copied().collect::<Vec<_>>())])
            }
        };
        values.extend(graph.push(op, &operands, 0).unwrap());
    }
    (0..rng.usize(1..=4)).for_each(|_| graph.output(pick(rng, &values)));
    graph
}

/// Every word of memory that a value has, as its buffer and its offset in it.
fn words(plan: &Plan, value: Value) -> impl Iterator<Item = ((u8, usize), usize)> {
    let bytes = plan.graph().type_of(value).bytes();
    let (buffer, start) = match plan.place(value) {
        Place::Input(position) => ((0, position), 0),
        Place::Output(position) => ((1, position), 0),
        Place::Arena(offset) => {
            assert!(offset.is_multiple_of(ALIGNMENT) && offset + bytes <= plan.arena_bytes());
            ((2, 0), offset)
        }
    };
    (start..start + bytes).step_by(4).map(move |offset| (buffer, offset))
}

/// Plays each plan through, with every word marked by the value that last wrote it.
#[test]
fn no_value_is_overwritten_before_its_last_use() {
    let (rng, mut overwritten) = (&mut Rng::with_seed(1), 0);
    for allowance in [0, 1 << 10, 1 << 20].repeat(100) {
        let plan = &Plan::for_caches(random_graph(rng), allowance, &[]).unwrap();
        let graph = plan.graph();
        let (mut memory, mut marks) = (HashMap::new(), HashMap::new());
        let write = |memory: &mut HashMap<_, _>, marks: &mut HashMap<_, _>, value: Value| {
            marks.insert(value, value);
            memory.extend(words(plan, value).map(|word| (word, value)));
        };
        let check = |memory: &HashMap<_, Value>, marks: &HashMap<_, _>, value: &Value| {
            let is_intact = words(plan, *value).all(|word| memory.get(&word) == marks.get(value));
            assert!(is_intact, "{value:?} was overwritten in\n{graph}");
        };
        graph.inputs().iter().for_each(|&input| write(&mut memory, &mut marks, input));
        for node in graph.nodes() {
            if graph.is_view(node) {
                marks.insert(node.results[0], marks[&node.operands[0]]);
                continue;
            }
            node.operands.iter().for_each(|value| check(&memory, &marks, value));
            node.results.iter().for_each(|&result| write(&mut memory, &mut marks, result));
            let in_place = plan.in_place_results(node);
            overwritten += in_place.iter().flatten().count();
            let kept = node.operands.iter().zip(in_place).filter(|(_, result)| result.is_none());
            kept.map(|(value, _)| value)
                .chain(&node.results)
                .for_each(|value| check(&memory, &marks, value));
        }
        graph
            .inputs()
            .iter()
            .chain(graph.outputs())
            .for_each(|value| check(&memory, &marks, value));
        for (position, &output) in graph.outputs().iter().enumerate() {
            assert_eq!(plan.place(output), Place::Output(position));
        }
    }
    assert!(overwritten > 100, "only {overwritten} operands were overwritten in place");
}

#[test]
fn a_result_overwrites_only_an_operand_that_its_program_is_done_with() {
    let in_place = |operands: [usize; 2], is_read_again: [bool; 2]| {
        let mut graph = Graph::default();
        let (x, shape) = (graph.input(ty(F32, &[256])), Shape::new(&[256]).unwrap());
        let pair = graph.push(negate_and_add(shape), &[x, x], 0).unwrap();
        graph.push(negate_and_add(shape), &operands.map(|at| pair[at]), 0).unwrap();
        for (&value, _) in pair.iter().zip(is_read_again).filter(|&(_, is_read)| is_read) {
            graph.push(Op::Concat(0), &[value, value], 0).unwrap();
        }
        let plain = Plan::new(graph.clone()).unwrap();
        assert_eq!(plain.in_place_results(&plain.graph().nodes()[1]), [None, None]);
        let plan = Plan::for_caches(graph, 0, &[]).unwrap();
        plan.in_place_results(&plan.graph().nodes()[1])
    };
    assert_eq!(in_place([0, 1], [false, false]), [Some(0), Some(1)]);
    assert_eq!(in_place([0, 1], [true, false]), [None, Some(1)]);
    assert_eq!(in_place([0, 1], [false, true]), [Some(0), None]);
    assert_eq!(in_place([0, 0], [false, false]), [None, None]);
}

#[test]
fn a_chain_of_any_length_needs_room_for_two_values() {
    let mut graph = Graph::default();
    let (x, shape) = (graph.input(ty(F32, &[256])), Shape::new(&[256]).unwrap());
    let copy = Op::Map { shape, program: Program::copy() };
    let y = (0..50).fold(x, |y, _| graph.push(copy.clone(), &[y], 0).unwrap()[0]);
    graph.output(y);
    assert_eq!(Plan::new(graph).unwrap().arena_bytes(), 2 * 1024);
}

#[test]
fn sizes_are_kept_apart_only_within_the_allowance() {
    let arena_bytes = |allowance| {
        let mut graph = Graph::default();
        let x = graph.input(ty(F32, &[1]));
        for len in [256, 256, 128, 128, 64] {
            let copy = Op::Map { shape: Shape::new(&[len]).unwrap(), program: Program::copy() };
            graph.push(copy, &[x], 0).unwrap();
        }
        Plan::for_caches(graph, allowance, &[]).unwrap().arena_bytes()
    };
    assert_eq!(arena_bytes(1024 + 512 + 256), 1024 + 512 + 256);
    assert_eq!(arena_bytes(1024 + 512 + 255), 1024);
}
