//! Pooling and its gradient, over any window.

use bitgrad_ir::DType::{self, BF16, Bit, F16, F32};
use bitgrad_ir::{Axis, Op, Pooling, Window};
use fastrand::Rng;

use crate::support::{Data, Pick, check};

fn check_all_kinds(rng: &mut Rng, axes: &[Axis], dims: &[usize], dtype: DType) {
    let window = Window::new(axes).unwrap();
    let ties: &[f64] = &[f64::NEG_INFINITY, -1.0, -0.0, 0.0, 0.0, -1.0, f64::NAN];
    let x = [match rng.usize(0..=3) {
        0 => Data::from_fn(dtype, dims, || rng.pick(ties)),
        _ => Data::random(rng, dtype, dims),
    }];
    let pool = |kind, x: &[Data]| check(&Op::Pool(kind, window), x, "pool", 0.0);
    pool(Pooling::Max, &[Data::from_fn(Bit, dims, || rng.pick(&[-1.0, -1.0, -1.0, 1.0]))]);
    pool(Pooling::Max, &x);
    pool(Pooling::Average, &x);
    let mut operands = pool(Pooling::MaxWithTap, &x);
    operands[0] = Data::random(rng, dtype, &operands[0].ty.shape);
    let gradient = Op::PoolGrad { window, input: x[0].ty.shape };
    check(&gradient, &operands, "pool", 0.0);
    check(&gradient, &operands[..1], "pool", 0.0);
}

#[test]
fn any_geometry_matches_the_reference() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..100 {
        let (mut axes, mut dims) = (vec![], vec![rng.usize(1..=2)]);
        for _ in 0..rng.usize(0..=3) {
            let (size, stride) = (rng.usize(1..=3), rng.usize(1..=4));
            let (before, after) = (rng.usize(0..size), rng.usize(0..size));
            axes.push(Axis { size, stride, dilation: 1, before, after });
            dims.push(rng.usize(size.saturating_sub(before + after).max(1)..=5));
        }
        dims.push(rng.pick(&[1, 3, 16, 31, 32, 33, 64, 65, 128]));
        let dtype = rng.pick(&[F32, F32, F16, BF16]);
        check_all_kinds(rng, &axes, &dims, dtype);
    }
}

#[test]
fn images_of_many_tasks_and_windows_of_many_taps_match_the_reference() {
    let rng = &mut Rng::with_seed(2);
    let overlapping = Axis { size: 3, stride: 2, ..Axis::UNIT }.padded_same(23);
    check_all_kinds(rng, &[overlapping; 2], &[3, 23, 23, 9], F32);
    for size in [16, 17] {
        check_all_kinds(rng, &[Axis { size, ..Axis::UNIT }; 2], &[1, 18, 17, 33], F32);
    }
    check_all_kinds(rng, &[Axis { size: 257, ..Axis::UNIT }], &[1, 270, 3], F16);
}
