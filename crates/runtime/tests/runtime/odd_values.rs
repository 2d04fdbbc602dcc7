//! NaN, infinities, empty batches and sizes of 1 do what docs/deployment.md says, on every
//! instruction set.

use bitgrad_ir::DType;
use bitgrad_runtime::internal::runner_on;
use bitgrad_runtime::{ErrorKind, Model};

use crate::support::tag::*;
use crate::support::{Draft, cpus};

const NAN: f32 = f32::NAN;
const INF: f32 = f32::INFINITY;
const BIT: usize = 7;

#[track_caller]
fn assert_gives(
    sample: &[usize],
    build: impl FnOnce(&mut Draft) -> usize,
    input: &[f32],
    wanted: &[f32],
) {
    let mut draft = Draft::new(sample);
    build(&mut draft);
    let model = Model::from_bytes(&draft.file()).unwrap();
    for cpu in cpus() {
        let mut runner = runner_on(&model, input.len() / model.inputs()[0].size(), cpu).unwrap();
        assert_eq!(format!("{:?}", runner.run(input).unwrap()), format!("{wanted:?}"), "{cpu:?}");
    }
}

fn through(model: &mut Draft, dtype: usize, x: usize) -> usize {
    let cast = model.op(CAST, &[dtype], &[x]);
    model.op(CAST, &[0], &[cast])
}

#[test]
fn a_sign_refuses_an_inputs_nan() {
    assert_gives(&[3], |m| through(m, BIT, 0), &[INF, -INF, -0.0], &[1.0, -1.0, 1.0]);
    let mut draft = Draft::new(&[1]);
    through(&mut draft, BIT, 0);
    let mut runner = Model::from_bytes(&draft.file()).unwrap().runner(3).unwrap();
    for nan in [NAN, -NAN] {
        let error = runner.run(&[INF, nan, 1.0]).unwrap_err();
        assert_eq!((error.kind(), error.sample()), (ErrorKind::NonFinite, Some(1)));
    }
}

#[test]
fn an_integer_saturates_an_infinity_and_refuses_nan() {
    assert_gives(&[3], |m| through(m, 5, 0), &[INF, -INF, -0.0], &[255.0, 0.0, 0.0]);
    let mut draft = Draft::new(&[1]);
    through(&mut draft, 5, 0);
    let mut runner = Model::from_bytes(&draft.file()).unwrap().runner(2).unwrap();
    assert_eq!(runner.run(&[INF, NAN]).unwrap_err().sample(), Some(1));
}

#[test]
fn a_sign_refuses_a_constants_nan() {
    let mut draft = Draft::new(&[2]);
    let shift = draft.floats(&[2], &[1.0, NAN]);
    let shifted = draft.op(BINARY, &[0], &[0, shift]);
    through(&mut draft, BIT, shifted);
    let mut runner = Model::from_bytes(&draft.file()).unwrap().runner(1).unwrap();
    let error = runner.run(&[0f32; 2]).unwrap_err();
    assert!(error.to_string().contains("a constant of the model holds"), "{error}");
}

#[test]
fn a_product_spreads_nan_within_its_sample_alone() {
    let dense = |m: &mut Draft| {
        let weights = m.floats(&[2, 2], &[1.0, 0.0, 2.0, 3.0]);
        m.op(CONV, &[1, 0, 0], &[0, weights])
    };
    assert_gives(&[2], dense, &[NAN, 1.0, INF, 1.0, 1.0, 1.0], &[NAN, NAN, INF, NAN, 3.0, 3.0]);
}

#[test]
fn nan_wins_a_maximum() {
    let input = [1.0, NAN, INF, -INF, -INF, -INF];
    assert_gives(&[3], |m| m.op(REDUCE, &[1, 1, 2], &[0]), &input, &[NAN, -INF]);
    assert_gives(&[3, 1], |m| m.op(POOL, &[0, 1, 3, 1, 1, 0, 0], &[0]), &input, &[NAN, -INF]);
    let argmax = |m: &mut Draft| {
        let position = m.op(REDUCE, &[2, 1, 2], &[0]);
        m.op(CAST, &[0], &[position])
    };
    assert_gives(&[3], argmax, &input, &[1.0, 0.0]);
}

/// A compact runner moves the pool behind the sign where that changes nothing.
#[test]
fn the_sign_of_a_scaled_maximum_is_the_same_in_a_compact_runner() {
    let pairs = [[-1.0, 3.0], [-3.0, 0.25], [-INF, -1.0], [f32::MAX, -INF]];
    let values: Vec<f32> = pairs.as_flattened().iter().flat_map(|&x| [x; 8]).collect();
    let signs = [(2.0, [1.0, -1.0, -1.0, 1.0]), (-2.0, [-1.0, -1.0, 1.0, -1.0]), (0.0, [-1.0; 4])];
    for (scale, signs) in signs {
        let build = |m: &mut Draft| {
            let (scale, shift) = (m.floats(&[8], &[scale; 8]), m.floats(&[], &[-1.0]));
            let pooled = m.op(POOL, &[0, 1, 2, 2, 1, 0, 0], &[0]);
            let scaled = m.op(BINARY, &[2], &[pooled, scale]);
            let shifted = m.op(BINARY, &[0], &[scaled, shift]);
            through(m, BIT, shifted)
        };
        assert_gives(&[8, 8], build, &values, signs.map(|sign| [sign; 8]).as_flattened());
    }
}

#[test]
fn sizes_of_one_are_kept() {
    let binary_conv = |m: &mut Draft| {
        let minus_one = m.constant(DType::Bit, &[1, 1, 1, 1], &[1]);
        let signs = m.op(CAST, &[BIT], &[0]);
        let sums = m.op(CONV, &[1, 0, 2, 1, 1, 1, 0, 0, 1, 1, 1, 0, 0], &[signs, minus_one]);
        m.op(POOL, &[2, 2, 1, 1, 1, 0, 0, 1, 1, 1, 0, 0], &[sums])
    };
    assert_gives(&[1, 1, 1], binary_conv, &[-0.5], &[1.0]);
    let model = Model::from_bytes(&Draft::new(&[1, 1]).file()).unwrap();
    assert_eq!(model.outputs()[0].shape(), [1, 1]);
}

#[test]
fn an_empty_or_endless_batch_is_an_error() {
    let model = Model::from_bytes(&Draft::new(&[3]).file()).unwrap();
    assert_eq!(model.runner(0).unwrap_err().kind(), ErrorKind::Shape);
    assert_eq!(model.runner(1).unwrap().run::<f32>(&[]).unwrap_err().kind(), ErrorKind::Shape);
    assert_eq!(model.runner(usize::MAX).unwrap_err().kind(), ErrorKind::OutOfMemory);
}
