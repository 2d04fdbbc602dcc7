//! Sums, maxima and moments, and random numbers.

use bitgrad_cpu::Cpu;
use bitgrad_ir::DType::{F32, F64, I32};
use bitgrad_ir::{Op, Reduction, Shape};
use fastrand::Rng;

use crate::support::{Data, Pick, check, run};

const SHAPES: [[usize; 3]; 12] = [
    [1, 1, 1],
    [5, 1, 7],
    [70, 10, 1],
    [3, 1000, 1],
    [2, 49, 512],
    [4, 33, 3],
    [2, 9, 31],
    [3, 5, 257],
    [1, 140_001, 1],
    [2, 15_000, 5],
    [1, 600, 300],
    [5_000, 4, 2],
];

#[test]
fn sums_match_the_reference() {
    let rng = &mut Rng::with_seed(1);
    let op = Op::Reduce { kind: Reduction::Sum, start: 1, end: 2 };
    for dims in SHAPES {
        check(&op, &[Data::random(rng, F32, &dims)], "reduce", 2e-7);
        check(&op, &[Data::random(rng, F64, &dims)], "reduce", 1e-13);
        check(&op, &[Data::from_fn(I32, &dims, || f64::from(rng.i32(..)))], "reduce", 0.0);
    }
    for (start, end) in [(0, 0), (0, 3), (0, 2), (1, 3), (3, 3)] {
        let op = Op::Reduce { kind: Reduction::Sum, start, end };
        check(&op, &[Data::random(rng, F32, &[6, 7, 8])], "reduce", 2e-7);
    }
}

#[test]
fn a_sum_does_not_depend_on_the_axes_in_front() {
    let rng = &mut Rng::with_seed(2);
    let op = Op::Reduce { kind: Reduction::Sum, start: 1, end: 2 };
    for [_, length, inner] in SHAPES {
        // Huge terms that cancel make the order of additions show.
        let x = Data::from_fn(F32, &[2, length, inner], || rng.pick(&[1e20, -1e20, 1.0]));
        let last = Data::new(F32, &[1, length, inner], &x.values()[length * inner..]);
        let [both, alone] = [x, last].map(|x| run(Cpu::best(), &op, &[x], false).1[0].values());
        assert_eq!(both[inner..], alone);
    }
}

#[test]
fn maxima_are_the_first_among_ties_zeros_and_nans() {
    let rng = &mut Rng::with_seed(3);
    let floats: [&[f64]; 3] = [
        &[-1.0, 0.0, -0.0],
        &[f64::NEG_INFINITY, -3.0, -2.5],
        &[1.0, f64::INFINITY, f64::NAN, -f64::NAN],
    ];
    for dims in SHAPES {
        for kind in [Reduction::Max, Reduction::ArgMax] {
            let (op, values) = (Op::Reduce { kind, start: 1, end: 2 }, rng.pick(&floats));
            for dtype in [F32, F64] {
                check(&op, &[Data::from_fn(dtype, &dims, || rng.pick(values))], "reduce", 0.0);
            }
            check(&op, &[Data::random(rng, F64, &dims)], "reduce", 0.0);
            let dtype = if kind == Reduction::Max { I32 } else { F32 };
            check(&op, &[Data::random(rng, dtype, &dims)], "reduce", 0.0);
        }
    }
    let lowest = Data::new(I32, &[2], &[i32::MIN.into(); 2]);
    check(&Op::Reduce { kind: Reduction::ArgMax, start: 0, end: 1 }, &[lowest], "reduce", 0.0);
}

#[test]
fn moments_match_the_reference() {
    let rng = &mut Rng::with_seed(5);
    for dims in [[1, 1], [70, 10], [9, 32], [3, 1000], [600, 77]] {
        for (dtype, tolerance) in [(F32, 2e-7), (F64, 1e-13)] {
            let operands = [Data::random(rng, dtype, &dims), Data::new(dtype, &[], &[0.5])];
            check(&Op::Moments, &operands, "moments", tolerance);
        }
    }
}

#[test]
fn moments_neither_overflow_nor_cancel() {
    let (huge, offset) = (2f64.powi(126), 2f64.powi(23));
    for (mean, deviation) in [(0.0, huge), (2.0 * huge, huge), (offset, 1.0), (offset, 0.0)] {
        let x = Data::new(F32, &[70], &[mean - deviation, mean + deviation].repeat(35));
        let got = check(&Op::Moments, &[x, Data::new(F32, &[], &[0.0])], "moments", 0.0);
        assert_eq!(got[0].values(), [mean, deviation]);
    }
}

#[test]
fn random_numbers_match_the_reference() {
    let rng = &mut Rng::with_seed(4);
    for len in [1, 3, 4, 33, 257, 40_002] {
        let op = Op::Random { shape: Shape::new(&[len]).unwrap(), stream: rng.u32(..) };
        check(&op, &[Data::from_fn(I32, &[4], || f64::from(rng.i32(..)))], "random", 0.0);
    }
}
