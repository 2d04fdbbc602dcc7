//! Ops that move elements, for elements of every width.

use bitgrad_cpu::{Cpu, Fault, Kernel};
use bitgrad_ir::DType::{self, Bit, Bool, F16, F32, F64, I2, I32, U4, U8};
use bitgrad_ir::{Op, Shape};
use fastrand::Rng;

use crate::support::{Data, Pick, check};

const DTYPES: [DType; 9] = [F32, F16, F64, U8, Bool, Bit, Bit, I2, U4];

/// Small shapes with any axis near a word's length, and a few of many tasks.
fn shapes(rng: &mut Rng) -> Vec<Vec<usize>> {
    let mut small = || {
        let mut dims: Vec<_> = (0..rng.usize(1..=4)).map(|_| rng.usize(1..=3)).collect();
        for axis in [rng.usize(0..dims.len()), dims.len() - 1] {
            dims[axis] = rng.pick(&[1, 5, 31, 32, 33, 64, 65]);
        }
        dims
    };
    (0..150).map(|_| small()).chain([vec![40_000], vec![300, 130], vec![2, 3, 17_000]]).collect()
}

#[test]
fn permutes_and_reshapes_match_the_reference() {
    let rng = &mut Rng::with_seed(1);
    for dims in shapes(rng).into_iter().chain([vec![]]) {
        let dtype = rng.pick(&DTYPES);
        let x = [Data::random(rng, dtype, &dims)];
        let mut order: Vec<_> = (0..dims.len()).collect();
        (1..dims.len()).for_each(|axis| order.swap(axis, rng.usize(0..=axis)));
        let permuted = check(&Op::Permute(order), &x, "copy", 0.0)[0].ty.shape;
        for shape in [permuted, Shape::new(&[permuted.elements()]).unwrap()] {
            check(&Op::Reshape(shape), &x, "copy", 0.0);
        }
    }
}

#[test]
fn slices_pads_and_joins_match_the_reference() {
    let rng = &mut Rng::with_seed(2);
    for mut dims in shapes(rng) {
        let (dtype, axis) = (rng.pick(&DTYPES), rng.usize(0..dims.len()));
        let (x, size) = ([Data::random(rng, dtype, &dims)], dims[axis]);
        let (start, step) = (rng.usize(0..size), rng.pick(&[1, 1, 2, 3]).min(size));
        let len = rng.usize(1..=(size - start).div_ceil(step));
        let mut operands = check(&Op::Slice { axis, start, step, len }, &x, "copy", 0.0);
        operands.push(Data::random(rng, dtype, &[]));
        check(&Op::Pad { axis, start, step, size }, &operands, "copy", 0.0);

        dims[axis] = rng.usize(1..=3);
        operands[1] = Data::random(rng, dtype, &dims);
        operands.extend(x);
        check(&Op::Concat(axis), &operands, "copy", 0.0);
    }
}

#[test]
fn whole_tiles_of_every_width_are_transposed() {
    let rng = &mut Rng::with_seed(5);
    for dtype in DTYPES {
        let x = [Data::random(rng, dtype, &[70, 2, 97])];
        check(&Op::Permute(vec![2, 1, 0]), &x, "copy", 0.0);
    }
}

#[test]
fn gathers_and_scatters_match_the_reference() {
    let rng = &mut Rng::with_seed(3);
    for dims in shapes(rng) {
        let axis = rng.usize(0..dims.len());
        let (batch, size) = (rng.usize(0..=axis), dims[axis]);
        let picks = rng.pick::<&[usize]>(&[&[], &[1], &[33], &[2, 3]]);
        let picks = [&dims[..batch], picks].concat();
        let dtype = if rng.bool() { rng.pick(&DTYPES) } else { rng.pick(&[F32, I32]) };
        let indices = Data::from_fn(I32, &picks, || rng.usize(0..size) as f64);
        let mut operands = [Data::random(rng, dtype, &dims), indices];
        let gathered = check(&Op::Gather { axis, batch }, &operands, "indexed", 0.0);
        if matches!(dtype, F32 | F64 | I32) {
            operands[0] = Data::random(rng, dtype, &gathered[0].ty.shape);
            check(&Op::ScatterAdd { axis, batch, size }, &operands, "indexed", 0.0);
        }
    }
}

#[test]
fn the_first_index_out_of_range_is_named() {
    let x = Data::new(F32, &[3], &[1.0, 2.0, 3.0]);
    for (indices, index) in [([0.0, 3.0, -1.0], 3), ([2.0, -1.0, 7.0], -1)] {
        let indices = Data::new(I32, &[3], &indices);
        for op in [Op::Gather { axis: 0, batch: 0 }, Op::ScatterAdd { axis: 0, batch: 0, size: 3 }]
        {
            for cpu in Cpu::all() {
                let kernel = Kernel::new(cpu, &op, &[x.ty, indices.ty], &[]).unwrap();
                let fault = kernel.evaluate(&[&x.bytes, &indices.bytes]).unwrap_err();
                assert_eq!(fault, Fault::IndexOutOfRange { index, size: 3 });
            }
        }
    }
}

#[test]
fn long_scatters_match_the_reference() {
    let rng = &mut Rng::with_seed(4);
    for (batch, size, inner) in [(0, 2, 5), (1, 3, 1), (1, 1000, 3)] {
        let indices = Data::from_fn(I32, &[2, 300][1 - batch..], || rng.usize(0..size) as f64);
        let operands = [Data::random(rng, F32, &[2, 2, 300, inner]), indices];
        check(&Op::ScatterAdd { axis: 2, batch, size }, &operands, "indexed", 0.0);
    }
}
