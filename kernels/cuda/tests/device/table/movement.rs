//! Ops that move elements about, on random shapes.

use bitgrad_ir::DType::{self, Bit, Bool, F16, F32, F64, I32, U8};
use bitgrad_ir::{Op, Requirement};

use super::shape;
use fastrand::Rng;

use crate::support::{Case, Data};

/// One type of each width, on shapes whose rows suit each unit, and some that are empty.
fn each(
    rng: &mut Rng,
    mut case: impl FnMut(&mut Rng, DType, Vec<usize>, usize) -> Vec<Case>,
) -> Vec<Case> {
    let mut cases = Vec::new();
    for round in 0..150 {
        let mut dims: Vec<usize> =
            (0..rng.usize(..4)).map(|_| rng.usize(..4) + usize::from(round % 16 > 0)).collect();
        dims.push([1, 2, 3, 4, 16, 32, 37, 64, 128][rng.usize(..9)]);
        let axis = rng.usize(..dims.len());
        cases.extend(case(
            rng,
            [Bit, U8, F16, F32, F64, DType::I2, DType::U4][round % 7],
            dims,
            axis,
        ));
    }
    cases
}

/// A start, a step and a length that fit an axis.
fn range(rng: &mut Rng, size: usize) -> (usize, usize, usize) {
    let (start, step) = (
        rng.usize(..2) * rng.usize(..size + 1),
        1 + rng.usize(..2) * rng.usize(..size.clamp(1, 3)),
    );
    let most = (size - start).div_ceil(step);
    (start, step, most - rng.usize(..2) * rng.usize(..most + 1))
}

fn with(dims: &[usize], axis: usize, size: usize) -> Vec<usize> {
    shape(dims).with(axis, size).unwrap().to_vec()
}

pub fn strided_copies(rng: &mut Rng) -> Vec<Case> {
    each(rng, |rng, dtype, dims, axis| {
        let (start, step, len) = range(rng, dims[axis]);
        let mut order: Vec<usize> = (0..dims.len()).collect();
        order.swap(axis, rng.usize(..dims.len()));
        let reversed: Vec<usize> = dims.iter().rev().copied().collect();
        [Op::Slice { axis, start, step, len }, Op::Permute(order), Op::Reshape(shape(&reversed))]
            .map(|op| Case::exact(op, vec![Data::random(rng, dtype, &dims)]))
            .into()
    })
}

pub fn pads_and_joins(rng: &mut Rng) -> Vec<Case> {
    each(rng, |rng, dtype, dims, axis| {
        let (start, step, len) = range(rng, dims[axis]);
        let operands =
            vec![Data::random(rng, dtype, &with(&dims, axis, len)), Data::random(rng, dtype, &[])];
        let pad = Case::exact(Op::Pad { axis, start, step, size: dims[axis] }, operands);
        let count = [1, 2, 3, 32][rng.usize(..4)];
        let part = |_| {
            let size = [0, 1, dims[axis], dims[axis]][rng.usize(..4)];
            Data::random(rng, dtype, &with(&dims, axis, size))
        };
        vec![pad, Case::exact(Op::Concat(axis), (0..count).map(part).collect())]
    })
}

pub fn indexed(rng: &mut Rng) -> Vec<Case> {
    each(rng, |rng, dtype, dims, axis| {
        let (batch, size) = (rng.usize(..axis + 1), dims[axis]);
        let count =
            if size == 0 { 0 } else { rng.usize(..7) + rng.usize(..4) / 3 * rng.usize(..70) };
        let indices = |rng: &mut Rng| {
            Data::from_fn(I32, &[&dims[..batch], &[count]].concat(), || rng.usize(..size) as f64)
        };
        let gather = vec![Data::random(rng, dtype, &dims), indices(rng)];
        let summed = [F32, F64, I32][rng.usize(..3)];
        let scatter = vec![Data::random(rng, summed, &with(&dims, axis, count)), indices(rng)];
        vec![
            Case::exact(Op::Gather { axis, batch }, gather),
            Case::exact(Op::ScatterAdd { axis, batch, size }, scatter),
        ]
    })
}

pub fn long_scatters(rng: &mut Rng) -> Vec<Case> {
    let indices = Data::from_fn(I32, &[300], || rng.usize(..2) as f64);
    let operands = vec![Data::random(rng, F32, &[2, 300, 3]), indices];
    vec![Case::exact(Op::ScatterAdd { axis: 1, batch: 0, size: 3 }, operands)]
}

pub fn assertions(_: &mut Rng) -> Vec<Case> {
    let met = |dims: &[usize]| {
        let violations = Data::from_fn(Bool, dims, || 0.0);
        Case::exact(Op::Assert(Requirement::NoOverflow), vec![violations])
    };
    vec![met(&[]), met(&[0]), met(&[3, 37]), met(&[300, 64])]
}
