//! Results worked out by hand, on every instruction set and on the reference itself.

use bitgrad_ir::DType::{self, BF16, Bit, Bool, F16, F32, F64, I32, U8};
use bitgrad_ir::{
    Axis, Binary, Conv, Fill, Instruction, Op, Pooling, Program, Reduction, Shape, Window,
};
use fastrand::Rng;

use crate::support::{Data, Pick, check};

fn data<T: Into<f64> + Copy>(dtype: DType, dims: &[usize], values: &[T]) -> Data {
    Data::new(dtype, dims, &values.iter().map(|&value| value.into()).collect::<Vec<_>>())
}

fn full(dtype: DType, dims: &[usize], value: f64) -> Data {
    Data::from_fn(dtype, dims, || value)
}

fn shape(dims: &[usize]) -> Shape {
    Shape::new(dims).unwrap()
}

#[track_caller]
fn expect<T: Into<f64> + Copy>(op: Op, operands: &[Data], want: &[T]) {
    let want: Vec<f64> = want.iter().map(|&value| value.into()).collect();
    assert_eq!(check(&op, operands, "", 0.0)[0].values(), want, "{op:?}");
}

fn window(axis: Axis, rank: usize) -> Window {
    Window::new(&vec![axis; rank]).unwrap()
}

fn conv(axis: Axis, rank: usize, fill: Fill) -> Conv {
    Conv { window: window(axis, rank), groups: 1, fill }
}

fn forward(conv: Conv) -> Op {
    Op::Conv { conv, epilogue: None }
}

fn single(len: usize, instruction: Instruction) -> Op {
    Op::Map { shape: shape(&[len]), program: Program::single(instruction) }
}

#[test]
fn max_pooling_sends_each_gradient_to_the_first_maximum() {
    let window = window(Axis { size: 2, stride: 2, ..Axis::UNIT }, 2);
    let x = data(F32, &[1, 2, 2, 3], &[1, 8, 7, 4, 5, 7, 2, 6, 7, 3, 7, 7]);
    let mut results = check(&Op::Pool(Pooling::MaxWithTap, window), &[x], "", 0.0);
    assert_eq!(results[0].values(), [4.0, 8.0, 7.0]);
    results[0] = full(F32, &[1, 1, 1, 3], 1.0);
    let op = Op::PoolGrad { window, input: shape(&[1, 2, 2, 3]) };
    expect(op, &results, &[0, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0]);
}

#[test]
fn padding_is_never_pooled() {
    let window = window(Axis { size: 2, after: 1, ..Axis::UNIT }, 1);
    let x = || [data(F32, &[1, 3, 1], &[-2, -4, -8])];
    expect(Op::Pool(Pooling::Max, window), &x(), &[-2, -4, -8]);
    expect(Op::Pool(Pooling::Average, window), &x(), &[-3, -6, -8]);
    expect(Op::PoolGrad { window, input: shape(&[1, 3, 1]) }, &x(), &[-1, -3, -10]);
    expect(Op::Pool(Pooling::Max, window), &[data(Bit, &[1, 3, 1], &[-1, 1, -1])], &[1, 1, -1]);
}

#[test]
fn inputs_that_a_stride_skips_get_no_gradient() {
    let square = conv(Axis { size: 3, stride: 2, ..Axis::UNIT }, 2, Fill::Zero);
    let weights = || full(F32, &[3, 3, 1, 1], 1.0);
    expect(forward(square), &[full(F32, &[1, 4, 4, 1], 1.0), weights()], &[9]);
    expect(
        Op::ConvInputGrad { conv: square, input: shape(&[1, 4, 4, 1]) },
        &[full(F32, &[1; 4], 1.0), weights()],
        &[[1, 1, 1, 0], [1, 1, 1, 0], [1, 1, 1, 0], [0; 4]].concat(),
    );
    let line = conv(Axis { size: 4, stride: 4, ..Axis::UNIT }, 1, Fill::Zero);
    expect(
        Op::ConvInputGrad { conv: line, input: shape(&[1, 7, 1]) },
        &[full(F32, &[1; 3], 1.0), full(F32, &[4, 1, 1], 1.0)],
        &[1, 1, 1, 1, 0, 0, 0],
    );
}

#[test]
fn each_group_has_its_own_weight_gradient() {
    let op = Op::ConvWeightGrad(Conv { groups: 2, ..Conv::DENSE });
    expect(op, &[data(F32, &[2, 2], &[1, 2, 3, 4]), full(F32, &[2, 2], 1.0)], &[4, 6]);
}

#[test]
fn padding_adds_its_fill() {
    let axis = Axis { size: 3, stride: 2, ..Axis::UNIT }.padded_same(4);
    let operands = [full(Bit, &[1, 4, 4, 1], -1.0), full(Bit, &[3, 3, 1, 1], 1.0)];
    expect(forward(conv(axis, 2, Fill::Zero)), &operands, &[-9, -6, -6, -4]);
    expect(forward(conv(axis, 2, Fill::PlusOne)), &operands, &[-9, -3, -3, 1]);
    expect(forward(conv(axis, 2, Fill::MinusOne)), &operands, &[-9; 4]);
    let same = conv(Axis { size: 3, ..Axis::UNIT }.padded_same(3), 2, Fill::Zero);
    for dtype in [Bit, F32, F16, F64] {
        let operands = [full(dtype, &[1, 3, 3, 1], 1.0), full(dtype, &[3, 3, 1, 1], 1.0)];
        expect(forward(same), &operands, &[4, 6, 4, 6, 9, 6, 4, 6, 4]);
    }
}

#[test]
fn matrices_multiply_in_either_layout() {
    let operands = [data(F32, &[2, 2], &[1, 2, 3, 4]), data(F32, &[2, 2], &[5, 6, 7, 8])];
    expect(Op::Matmul { transposed: [false, false] }, &operands, &[19, 22, 43, 50]);
    expect(Op::Matmul { transposed: [true, false] }, &operands, &[26, 30, 38, 44]);
    expect(Op::Matmul { transposed: [false, true] }, &operands, &[17, 23, 39, 53]);
    expect(forward(Conv::DENSE), &operands, &[19, 22, 43, 50]);
}

#[test]
fn both_zeros_have_the_sign_plus_one() {
    let x = data(F32, &[6], &[-0.001, 0.0, -0.0, 0.001, -1e-45, f64::NAN]);
    expect(single(6, Instruction::Cast(Bit, 0)), &[x], &[-1, 1, 1, 1, -1, 1]);
}

#[test]
fn casts_round_once_and_saturate() {
    let cast = |dtype, len| single(len, Instruction::Cast(dtype, 0));
    let x = || [data(F32, &[5], &[-1.9, 2.9, 300.0, 1e10, f64::NAN])];
    expect(cast(I32, 5), &x(), &[-1, 2, 300, i32::MAX, 0]);
    expect(cast(U8, 5), &x(), &[0, 2, 255, 255, 0]);
    expect(cast(Bool, 5), &x(), &[1; 5]);
    expect(
        cast(F16, 3),
        &[data(F64, &[3], &[2049.0, 2049.000000001, 2051.0])],
        &[2048, 2050, 2052],
    );
    expect(
        cast(BF16, 1),
        &[data(I32, &[1], &[(1 << 30) + (1 << 22) + 1])],
        &[(1 << 30) + (1 << 23)],
    );
}

#[test]
fn integers_wrap_and_divide_toward_zero() {
    let operands = [data(I32, &[3], &[-7, i32::MAX, i32::MIN]), data(I32, &[3], &[2, 0, -1])];
    expect(single(3, Instruction::Binary(Binary::Div, 0, 1)), &operands, &[-3, 0, i32::MIN]);
    expect(single(3, Instruction::Binary(Binary::Add, 0, 1)), &operands, &[-5, i32::MAX, i32::MAX]);
}

#[test]
fn reductions_combine_the_axes_named() {
    let x = || [data(F32, &[2, 3], &[1, 5, 5, 4, 2, 6])];
    let reduce = |kind, start, end| Op::Reduce { kind, start, end };
    expect(reduce(Reduction::Sum, 0, 1), &x(), &[5, 7, 11]);
    expect(reduce(Reduction::Max, 0, 2), &x(), &[6]);
    expect(reduce(Reduction::ArgMax, 1, 2), &x(), &[1, 2]);
    expect(reduce(Reduction::ArgMax, 0, 1), &[data(F32, &[3], &[9.0, f64::NAN, f64::NAN])], &[1]);
    expect(reduce(Reduction::Sum, 0, 1), &[full(F32, &[0, 2], 1.0)], &[0, 0]);
    expect(Op::Map { shape: shape(&[2, 3]), program: Program::column_sum() }, &x(), &[5, 7, 11]);
}

#[test]
fn elements_move_where_the_op_says() {
    let x = || data(F32, &[2, 3], &[1, 2, 3, 4, 5, 6]);
    let indices = || data(I32, &[2], &[2, 0]);
    expect(Op::Permute(vec![1, 0]), &[x()], &[1, 4, 2, 5, 3, 6]);
    expect(Op::Slice { axis: 1, start: 0, step: 2, len: 2 }, &[x()], &[1, 3, 4, 6]);
    expect(
        Op::Pad { axis: 1, start: 1, step: 1, size: 4 },
        &[x(), full(F32, &[], 9.0)],
        &[9, 1, 2, 3, 9, 4, 5, 6],
    );
    expect(Op::Concat(1), &[x(), full(F32, &[2, 1], 0.0)], &[1, 2, 3, 0, 4, 5, 6, 0]);
    expect(Op::Gather { axis: 1, batch: 0 }, &[x(), indices()], &[3, 1, 6, 4]);
    expect(Op::Gather { axis: 1, batch: 1 }, &[x(), indices()], &[3, 4]);
    expect(
        Op::ScatterAdd { axis: 1, batch: 0, size: 2 },
        &[x(), data(I32, &[3], &[1, 0, 1])],
        &[2, 4, 5, 10],
    );
}

#[test]
fn reshaping_packed_rows_keeps_the_elements() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..20 {
        let (rows, columns) = (rng.usize(1..=70), rng.pick(&[1, 31, 32, 33, 65]));
        let x = Data::random(&mut rng, Bit, &[rows, columns]);
        let want = x.values();
        expect(Op::Reshape(shape(&[columns, rows])), &[x], &want);
    }
}

#[test]
fn random_numbers_are_the_top_bits_of_philox() {
    let want = [0x6627e8, 0xe169c5, 0xbc57ac].map(|bits| f64::from(bits) / f64::from(1 << 24));
    expect(Op::Random { shape: shape(&[3]), stream: 0 }, &[full(I32, &[4], 0.0)], &want);
}
