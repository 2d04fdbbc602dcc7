//! Whatever order the importer keeps the axes in, a chain of ops gives what tensors give for it.

use bitgrad::prelude::*;
use fastrand::Rng;

use crate::made::{Made, int, ints};

type Function = Box<dyn Fn(&Tensor) -> Tensor>;

/// Adds a random node behind `name`, whose value has this shape, and gives what it computes.
fn add_node(made: &mut Made, name: &mut String, shape: &[usize], rng: &mut Rng) -> Function {
    let (x, rank) = (name.clone(), shape.len());
    let (axis, seed) = (rng.usize(..rank), rng.u64(..));
    let (len, along) = (shape[axis], [int("axis", axis as i64 - rank as i64)]);
    let signed = |sizes: &[usize]| sizes.iter().map(|&size| size as i64).collect::<Vec<_>>();
    let mut node = |op: &str, further: &dyn Fn(&mut Made) -> Vec<String>, attributes: &[_]| {
        let inputs = [vec![x.clone()], further(made)].concat();
        *name = made.node(op, &inputs.iter().map(|name| &**name).collect::<Vec<_>>(), attributes);
    };
    match rng.usize(..14) {
        0..3 => {
            let mut order: Vec<_> = (0..rank).collect();
            rng.shuffle(&mut order);
            node("Transpose", &|_| vec![], &[ints("perm", &signed(&order))]);
            Box::new(move |x| x.permute(&order[..]))
        }
        3 | 4 => {
            let (mut left, mut sizes): (usize, _) = (shape.iter().product(), Vec::new());
            for _ in 0..rng.usize(..4) {
                let divisors: Vec<_> = (1..=left.min(6)).filter(|by| left % by == 0).collect();
                sizes.push(rng.choice(divisors).unwrap());
                left /= sizes.last().unwrap();
            }
            node("Reshape", &|made| vec![made.integers(&[signed(&sizes), vec![-1]].concat())], &[]);
            Box::new(move |x| x.reshape([&sizes[..], &[left]].concat()))
        }
        5 => {
            node("Flatten", &|_| vec![], &[int("axis", 1)]);
            Box::new(|x| x.reshape([x.dim(0), x.size() / x.dim(0)]))
        }
        6 => {
            let sizes: Vec<_> =
                shape[axis..].iter().map(|&size| if rng.bool() { size } else { 1 }).collect();
            let term = Tensor::random_normal(sizes, seed);
            node("Add", &|made| vec![made.floats(&term)], &[]);
            Box::new(move |x| x + &term)
        }
        7 => {
            let keeps = rank == 1 || rng.bool();
            node(
                "ReduceMean",
                &|made| vec![made.integers(&[axis as i64])],
                &[int("keepdims", keeps.into())],
            );
            Box::new(move |x| if keeps { x.mean(Keep(axis)) } else { x.mean(axis) })
        }
        8 => {
            let positions: Vec<_> =
                (0..rng.usize(1..4)).map(|_| rng.i64(-(len as i64)..len as i64)).collect();
            node("Gather", &|made| vec![made.integers(&positions)], &along);
            let positions: Vec<_> =
                positions.iter().map(|at| at.rem_euclid(len as i64) as i32).collect();
            Box::new(move |x| x.gather(axis, &Tensor::new(&positions, [positions.len()]).unwrap()))
        }
        9 => {
            let part = Tensor::random_normal(shape, seed).slice(axis, ..1);
            node("Concat", &|made| vec![made.floats(&part), x.clone()], &along);
            Box::new(move |x| Tensor::concat(&[x, &part, x], axis))
        }
        10 => {
            let kernel = Tensor::random_normal([shape[rank - 1], rng.usize(1..4)], seed) * 0.3;
            node("MatMul", &|made| vec![made.floats(&kernel)], &[]);
            Box::new(move |x| x.matmul(&kernel))
        }
        11 if (3..6).contains(&rank) => {
            let kernel = Tensor::random_normal([3, shape[1]], seed) * 0.3;
            let stored = kernel.reshape([&[3, shape[1]], &vec![1; rank - 2][..]].concat());
            node("Conv", &|made| vec![made.floats(&stored)], &[]);
            Box::new(move |x| x.transpose(1, -1).matmul(&kernel.transpose(0, 1)).transpose(1, -1))
        }
        12 => {
            // An operand whose layout is the file's meets one that may have any other.
            let stored = |made: &mut Made| {
                let [row, sizes] = [vec![-1], signed(shape)].map(|sizes| made.integers(&sizes));
                let flat = made.node("Reshape", &[&x, &row], &[]);
                let squashed = made.node("Tanh", &[&flat], &[]);
                vec![made.node("Reshape", &[&squashed, &sizes], &[])]
            };
            node("Mul", &stored, &[]);
            Box::new(|x| x * x.tanh())
        }
        _ => {
            node("Softmax", &|_| vec![], &along);
            Box::new(move |x| x.softmax(axis))
        }
    }
}

#[test]
fn random_chains_agree_with_tensors() {
    for seed in 0..400 {
        let rng = &mut Rng::with_seed(seed);
        let rows = [1, 1, 2][rng.usize(..3)];
        let shape = [vec![rows], (0..rng.usize(1..4)).map(|_| rng.usize(1..5)).collect()].concat();
        // A file for one sample must take any number of them, and an open axis any size.
        let batch = if rows == 1 { 3 } else { 1 };
        let is_open = seed % 3 == 0 && shape[1] > 1;
        let declared = shape.iter().map(|&size| if size > 1 && is_open { 0 } else { size });
        let (mut made, mut name) = (Made::taking(&declared.collect::<Vec<_>>()), "x".to_owned());
        let inputs: Vec<_> =
            (0..batch).map(|at| Tensor::random_normal(&shape, seed + at)).collect();
        let mut expected = inputs.clone();
        for _ in 0..6 {
            let function = add_node(&mut made, &mut name, expected[0].shape(), rng);
            expected = expected.iter().map(function).collect();
        }
        let axes = made.integers(&[0]);
        made.node("Unsqueeze", &[&name, &axes], &[]);
        let (x, expected) = (Tensor::concat(&inputs, 0), Tensor::stack(&expected, 0));
        let actual = made.predict(&x).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert_eq!(actual.shape(), expected.shape(), "seed {seed}");
        assert!((actual - expected).abs().max(..).item::<f32>() < 1e-4, "seed {seed}");
    }
}
