//! What ops accept, what they give, and how they refuse the rest.

use bitgrad_ir::DType::{BF16, Bit, Bool, F16, F32, F64, I32, U8};
use bitgrad_ir::{
    Axis, Binary, Conv, Fill, Instruction, MAX_OPERANDS, Op, Output, Pooling, Program, Reduction,
    Shape, Type, TypeError, Unary, Window,
};
use fastrand::Rng;

use crate::{pick, ty};

fn shape(dims: &[usize]) -> Shape {
    Shape::new(dims).unwrap()
}

fn floats(dims: &[usize]) -> Type {
    ty(F32, dims)
}

fn map(dims: &[usize], instruction: Instruction) -> Op {
    Op::Map { shape: shape(dims), program: Program::single(instruction) }
}

fn square(axis: Axis) -> Window {
    Window::new(&[axis; 2]).unwrap()
}

fn conv(axis: Axis, groups: usize, fill: Fill) -> Op {
    Op::Conv { conv: Conv { window: square(axis), groups, fill }, epilogue: None }
}

const ADD: Instruction = Instruction::Binary(Binary::Add, 0, 1);
const THREE: Axis = Axis { size: 3, ..Axis::UNIT };

#[test]
fn results_have_the_types_that_arithmetic_gives() {
    let strided = Axis { stride: 2, ..THREE }.padded_same(8);
    assert_eq!((strided.before, strided.after), (0, 1));
    let dilated = Axis { dilation: 2, ..THREE };
    let image = floats(&[2, 8, 8, 4]);
    #[rustfmt::skip]
    let cases = [
        (map(&[2, 3], ADD), vec![floats(&[2, 1]), floats(&[3])], vec![floats(&[2, 3])]),
        (map(&[3], Instruction::Binary(Binary::Lt, 0, 1)), vec![ty(U8, &[3]), ty(U8, &[])], vec![ty(Bool, &[3])]),
        (Op::Map { shape: image.shape, program: Program::column_sum() }, vec![image], vec![floats(&[4])]),
        (Op::Reduce { kind: Reduction::ArgMax, start: 1, end: 3 }, vec![image], vec![ty(I32, &[2, 1, 1, 4])]),
        (Op::Gather { axis: 2, batch: 1 }, vec![image, ty(I32, &[2, 5])], vec![floats(&[2, 8, 5, 4])]),
        (Op::Permute(vec![3, 0, 1, 2]), vec![image], vec![floats(&[4, 2, 8, 8])]),
        (Op::Slice { axis: 1, start: 1, step: 3, len: 3 }, vec![image], vec![floats(&[2, 3, 8, 4])]),
        (Op::Concat(0), vec![floats(&[2, 3]), floats(&[0, 3]), floats(&[1, 3])], vec![floats(&[3, 3])]),
        (Op::Matmul { transposed: [true, false] }, vec![ty(F16, &[7, 3, 2]), ty(F16, &[7, 3, 5])], vec![floats(&[7, 2, 5])]),
        (conv(strided, 2, Fill::Zero), vec![image, ty(Bit, &[3, 3, 2, 6])], vec![floats(&[2, 4, 4, 6])]),
        (conv(dilated, 1, Fill::Zero), vec![image, floats(&[3, 3, 4, 1])], vec![floats(&[2, 4, 4, 1])]),
        (Op::Pool(Pooling::MaxWithTap, square(THREE)), vec![image], vec![floats(&[2, 6, 6, 4]), ty(U8, &[2, 6, 6, 4])]),
    ];
    for (op, operands, results) in cases {
        assert_eq!(op.infer(&operands), Ok(results), "{op:?}");
    }
    assert_eq!([31, 32, 33].map(|columns| ty(Bit, &[5, columns]).bytes()), [20, 20, 40]);
}

#[test]
fn shapes_that_do_not_fit_are_refused_by_name() {
    let (image, matrix) = (floats(&[1, 4, 4, 2]), floats(&[2, 3]));
    let forward = Program { inputs: 1, instructions: vec![ADD], outputs: vec![Output::Store(1)] };
    let summing = Op::Conv { conv: Conv::DENSE, epilogue: Some(Program::column_sum()) };
    #[rustfmt::skip]
    let cases = [
        (map(&[2, 3], ADD), vec![matrix, floats(&[2])], "cannot broadcast [2] to [2, 3]"),
        (map(&[2, 3], ADD), vec![matrix], "takes 2 operands, not 1"),
        (Op::Map { shape: matrix.shape, program: forward }, vec![matrix], "undefined"),
        (Op::Reduce { kind: Reduction::Sum, start: 1, end: 3 }, vec![matrix], "no axes 1..3"),
        (Op::Reduce { kind: Reduction::Max, start: 0, end: 1 }, vec![floats(&[0])], "no maximum"),
        (Op::Gather { axis: 1, batch: 1 }, vec![matrix, ty(I32, &[3])], "do not share"),
        (Op::ScatterAdd { axis: 0, batch: 0, size: 9 }, vec![matrix, ty(I32, &[3])], "do not fit"),
        (Op::Reshape(shape(&[5])), vec![matrix], "cannot reshape [2, 3] to [5]"),
        (Op::Permute(vec![0, 0]), vec![matrix], "not an order"),
        (Op::Slice { axis: 1, start: 1, step: 2, len: 2 }, vec![matrix], "1..4 does not fit"),
        (Op::Slice { axis: 1, start: 0, step: 0, len: 2 }, vec![matrix], "at least 1"),
        (Op::Pad { axis: 1, start: 1, step: 1, size: 3 }, vec![matrix, floats(&[])], "does not fit"),
        (Op::Concat(0), vec![matrix, floats(&[2, 4])], "cannot join"),
        (Op::Concat(0), vec![], "nothing to join"),
        (Op::Concat(0), vec![matrix; MAX_OPERANDS + 1], "more than 32"),
        (Op::Matmul { transposed: [false; 2] }, vec![matrix, matrix], "cannot multiply"),
        (conv(THREE, 1, Fill::Zero), vec![image, floats(&[3, 3, 5, 1])], "does not fit the weights"),
        (conv(THREE, 2, Fill::Zero), vec![image, floats(&[3, 3, 1, 3])], "2 groups"),
        (conv(Axis { dilation: 2, ..THREE }, 1, Fill::Zero), vec![image, floats(&[3, 3, 2, 1])], "spans 5"),
        (summing, vec![matrix, floats(&[3, 1])], "cannot sum"),
        (Op::Conv { conv: Conv::DENSE, epilogue: None }, vec![ty(Bit, &[1, 1 << 25]), ty(Bit, &[1 << 25, 1])], "exact"),
        (Op::Pool(Pooling::Max, square(Axis { before: 3, ..THREE })), vec![image], "nothing but padding"),
        (Op::PoolGrad { window: square(THREE), input: image.shape }, vec![image], "expected"),
    ];
    for (op, operands, cause) in cases {
        let outcome = op.infer(&operands);
        let is_named =
            matches!(&outcome, Err(TypeError::Shape(message)) if message.contains(cause));
        assert!(is_named, "{op:?} gave {outcome:?}");
    }
    assert!(Shape::new(&[1; 9]).is_err() && Shape::new(&[0, usize::MAX, 2]).is_err());
}

#[test]
fn element_types_that_do_not_fit_are_refused() {
    let pair = |a, b| vec![ty(a, &[2, 2]), ty(b, &[2, 2])];
    let padded = Op::Conv { conv: Conv { fill: Fill::PlusOne, ..Conv::DENSE }, epilogue: None };
    let cases = [
        (map(&[2, 2], ADD), pair(F32, F16)),
        (map(&[2, 2], ADD), pair(Bit, Bit)),
        (map(&[2, 2], ADD), pair(U8, U8)),
        (map(&[2, 2], Instruction::Select(0, 1, 1)), pair(F32, F32)),
        (map(&[], Instruction::Unary(Unary::Exp, 0)), vec![ty(I32, &[])]),
        (Op::Map { shape: shape(&[2]), program: Program::column_sum() }, vec![ty(BF16, &[2])]),
        (Op::Reduce { kind: Reduction::Sum, start: 0, end: 1 }, vec![ty(F16, &[2])]),
        (Op::Gather { axis: 0, batch: 0 }, pair(F32, F32)),
        (Op::Concat(0), pair(F32, I32)),
        (Op::Matmul { transposed: [false; 2] }, pair(F32, I32)),
        (Op::ConvWeightGrad(Conv::DENSE), pair(U8, U8)),
        (Op::Conv { conv: Conv::DENSE, epilogue: None }, pair(F16, BF16)),
        (padded, pair(F32, Bit)),
        (Op::Pool(Pooling::Average, Window::DENSE), vec![ty(Bit, &[2, 2])]),
        (Op::Random { shape: shape(&[2]), stream: 0 }, vec![ty(I32, &[2])]),
    ];
    for (op, operands) in cases {
        let outcome = op.infer(&operands);
        assert!(
            matches!(outcome, Err(TypeError::DType(_))),
            "{op:?} {operands:?} gave {outcome:?}"
        );
    }
}

/// Mostly tiny, so that ops are often accepted, and sometimes enormous.
fn number(rng: &mut Rng) -> usize {
    let huge = [1 << 15, 1 << 30, usize::MAX >> 21, usize::MAX / 2, usize::MAX];
    if rng.usize(..12) == 0 { pick(rng, &huge) } else { pick(rng, &[0, 1, 1, 1, 1, 2]) }
}

fn any_shape(rng: &mut Rng, rank: usize) -> Shape {
    Shape::new(&(0..rank).map(|_| number(rng)).collect::<Vec<_>>()).unwrap_or(Shape::SCALAR)
}

#[test]
fn no_op_makes_a_shape_rule_panic() {
    let (rng, mut accepted) = (&mut Rng::with_seed(1), [0; 14]);
    for _ in 0..60_000 {
        let (rank, [a, b, c, d, e]) = (rng.usize(..5), [(); 5].map(|()| number(rng)));
        let axis = Axis { size: a, stride: b, dilation: c, before: d, after: e };
        let window = Window::new(&vec![axis; rank.saturating_sub(2)]).unwrap();
        let conv = Conv { window, groups: number(rng), fill: Fill::Zero };
        let shape = any_shape(rng, rank);
        let instructions = vec![Instruction::Binary(Binary::Max, a, b)];
        let program = Program { inputs: c, instructions, outputs: vec![Output::Store(d)] };
        let ops = [
            Op::Map { shape, program },
            Op::Reduce { kind: Reduction::ArgMax, start: a, end: b },
            Op::Gather { axis: a, batch: b },
            Op::ScatterAdd { axis: a, batch: b, size: c },
            Op::Reshape(shape),
            Op::Permute([a, b, c, d][..rank].to_vec()),
            Op::Slice { axis: a, start: b, step: c, len: d },
            Op::Pad { axis: a, start: b, step: c, size: d },
            Op::Concat(a),
            Op::Conv { conv, epilogue: None },
            Op::ConvInputGrad { conv, input: shape },
            Op::ConvWeightGrad(conv),
            Op::Pool(Pooling::MaxWithTap, window),
            Op::PoolGrad { window, input: shape },
        ];
        let operand = |rng: &mut Rng| {
            let rank = pick(rng, &[rank, rank, rank, 0, 1]);
            Type { dtype: pick(rng, &[F32, F32, F32, I32, F64, Bit]), shape: any_shape(rng, rank) }
        };
        let operands: Vec<_> =
            (0..pick(rng, &[0, 1, 1, 2, 2, 2, 3])).map(|_| operand(rng)).collect();
        for (op, accepted) in ops.iter().zip(&mut accepted) {
            if let Ok(results) = op.infer(&operands) {
                assert!(results.iter().all(|result| result.bytes() <= isize::MAX as usize));
                *accepted += 1;
            }
        }
    }
    assert!(!accepted.contains(&0), "some rule was never run to its end: {accepted:?}");
}

#[test]
fn a_product_of_codes_is_refused_if_its_sums_could_wrap() {
    use bitgrad_ir::DType::{I8, Ternary, U4};
    // 2^31 - 1 over the product of the largest magnitudes.
    for (a, b, most) in
        [(U8, I8, 65_793), (I8, I8, 131_071), (U8, U8, 33_025), (U4, Ternary, 143_165_576)]
    {
        let input = Shape::new(&[1, 1]).unwrap();
        let products = |depth: usize| {
            let (row, column) = (ty(a, &[1, depth]), ty(b, &[depth, 1]));
            [
                Op::Conv { conv: Conv::DENSE, epilogue: None }.infer(&[row, column]),
                Op::Matmul { transposed: [false; 2] }.infer(&[row, column]),
                Op::ConvInputGrad { conv: Conv::DENSE, input }.infer(&[row, ty(b, &[1, depth])]),
            ]
        };
        assert!(products(most).into_iter().all(|sums| sums.unwrap() == [ty(I32, &[1, 1])]));
        assert!(products(most + 1).iter().all(Result::is_err));
    }
}

#[test]
fn padding_is_zero_or_one_of_the_inputs_codes() {
    use bitgrad_ir::DType::{I4, U2};
    let takes = |dtype, value| {
        let conv = Conv { fill: Fill::of(value), ..Conv::DENSE };
        Op::Conv { conv, epilogue: None }.infer(&[ty(dtype, &[1, 1]), ty(Bit, &[1, 1])]).is_ok()
    };
    for (dtype, low, high) in [(U8, 0, 255), (I4, -8, 7), (U2, 0, 3), (Bit, -1, 1), (F32, 0, 0)] {
        let taken = [low - 1, low, high, high + 1].map(|value| takes(dtype, value));
        assert_eq!(taken, [false, true, true, false], "{dtype}");
    }
}
