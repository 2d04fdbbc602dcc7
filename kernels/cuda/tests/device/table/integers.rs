//! Products with integer codes. Each pair of types and each way of loading is a kernel of its own,
//! so the cases cover each type on each side, and not every combination.

use bitgrad_ir::DType::{self, BF16, Bit, F16, F32, F64, I2, I4, I8, I32, Ternary, U2, U4, U8};
use bitgrad_ir::{Binary, Conv, Fill, Instruction, Op, Output, Product, Program};

use super::products::square;
use super::shape;
use super::windows::{geometry, product, with_gradients};
use fastrand::Rng;

use crate::support::{Case, Data};

/// Zero, and the lowest and the highest code.
fn fill(dtype: DType, turn: usize) -> Fill {
    let (low, high) = dtype.codes().map_or((0, 0), |codes| codes.into_inner());
    Fill::of([0, low, high][turn % 3] as i16)
}

fn forward(rng: &mut Rng, conv: Conv, input: &[usize], outputs: usize, [x, w]: [DType; 2]) -> Case {
    let weights = conv.weights(input[input.len() - 1], outputs).unwrap();
    product(rng, Op::Conv { conv, epilogue: None }, [(x, input), (w, &weights)])
}

fn transposed(
    rng: &mut Rng,
    conv: Conv,
    input: &[usize],
    outputs: usize,
    dtypes: [DType; 2],
) -> Case {
    let (input, conv) = (shape(input), Conv { fill: Fill::Zero, ..conv });
    let weights = conv.weights(input.columns(), outputs).unwrap();
    let output = conv.output(&input, &weights).unwrap();
    product(rng, Op::ConvInputGrad { conv, input }, [(dtypes[0], &output), (dtypes[1], &weights)])
}

fn matmul(rng: &mut Rng, transposed: [bool; 2], sizes: [usize; 4], dtypes: [DType; 2]) -> Case {
    let [batch, m, k, n] = sizes;
    let a = if transposed[0] { [batch, k, m] } else { [batch, m, k] };
    let b = if transposed[1] { [batch, n, k] } else { [batch, k, n] };
    product(rng, Op::Matmul { transposed }, [(dtypes[0], &a), (dtypes[1], &b)])
}

/// Adds a zero point's term, scales, and stores both that and its code.
fn requantized(rng: &mut Rng, mut case: Case, code: DType) -> Case {
    let Op::Conv { epilogue, .. } = &mut case.op else { unreachable!() };
    let instructions = vec![
        Instruction::Binary(Binary::Add, 0, 1),
        Instruction::Cast(F32, 3),
        Instruction::Binary(Binary::Mul, 4, 2),
        Instruction::Cast(code, 5),
    ];
    let outputs = vec![Output::Store(5), Output::Store(6)];
    *epilogue = Some(Program { inputs: 3, instructions, outputs });
    let columns = [case.operands[1].ty.shape.columns()];
    case.operands.extend([I32, F32].map(|dtype| Data::random(rng, dtype, &columns)));
    case
}

pub fn integer_geometries(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    // Loads of 16 codes, of 4 and of 1. Then depthwise, and groups that only the direct kernel takes.
    let kinds: [(_, &[[usize; 3]]); 12] = [
        ([U8, I8], &[[16, 31, 1], [64, 33, 1], [80, 5, 1]]),
        ([I8, U8], &[[3, 8, 1], [63, 32, 1], [65, 40, 1]]),
        ([U8, U8], &[[24, 16, 2], [68, 8, 1]]),
        ([U2, Bit], &[[48, 16, 1], [64, 80, 2]]),
        ([Ternary, Ternary], &[[15, 1, 1], [17, 33, 1]]),
        ([I4, U2], &[[16, 7, 1], [32, 65, 1]]),
        ([U4, I2], &[[20, 9, 1]]),
        ([Bit, I4], &[[36, 9, 1]]),
        ([Bit, U4], &[[37, 9, 1]]),
        ([I2, I8], &[[12, 9, 1]]),
        ([U8, I4], &[[24, 24, 24]]),
        ([I2, I8], &[[6, 9, 3], [5, 10, 5]]),
    ];
    for (dtypes, channels) in kinds {
        for &[inputs, outputs, groups] in channels {
            for (turn, rank) in [0, 1, 1, 2, 2, 2, 3].into_iter().enumerate() {
                let (window, dims) = geometry(rng, rank, inputs, 2);
                let conv = Conv { window, groups, fill: fill(dtypes[0], turn) };
                cases.push(forward(rng, conv, &dims, outputs, dtypes));
            }
        }
    }
    for (dtypes, [inputs, outputs, groups]) in [
        ([U8, I2], [16, 32, 2]),
        ([I4, I8], [5, 7, 1]),
        ([Bit, Ternary], [24, 24, 24]),
        ([U2, I8], [6, 9, 3]),
    ] {
        for rank in [0, 1, 1, 2, 2, 2, 2, 3] {
            let (window, dims) = geometry(rng, rank, inputs, 2);
            let conv = Conv { window, groups, ..Conv::DENSE };
            cases.push(transposed(rng, conv, &dims, outputs, dtypes));
        }
    }
    cases
}

pub fn integer_matmuls(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    for (dtypes, transposed, depths) in [
        ([Bit, Bit], [false, true], [16, 64, 144]),
        ([Bit, Bit], [true, false], [1, 64, 65]),
        ([I8, I8], [false, true], [4, 60, 68]),
        ([U8, I4], [false, false], [3, 63, 129]),
        ([U2, Ternary], [true, true], [15, 17, 70]),
    ] {
        for ([m, n], k) in [[1, 1], [33, 31], [31, 65]].into_iter().zip(depths) {
            cases.push(matmul(rng, transposed, [3, m, k, n], dtypes));
        }
    }
    cases.push(matmul(rng, [false, true], [2, 3, 0, 2], [I8, I8]));
    cases
}

/// The largest and the smallest sums, as deep as `i32` allows or else past 2^16.
pub fn integer_extremes(_: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    for dtypes @ [x, w] in [[U8, I8], [I8, U8], [U8, U8], [I8, I8], [I4, U2], [U2, Bit]] {
        let depth = Product::max_depth(dtypes).unwrap().min(140_000);
        // Rows of the one and columns of the other hold the lowest code and the highest in turns.
        let factor = |dtype: DType, dims: [usize; 2], period: usize| {
            let (codes, mut index) = (<[i32; 2]>::from(dtype.codes().unwrap().into_inner()), 0..);
            Data::from_fn(dtype, &dims, || codes[index.next().unwrap() / period % 2].into())
        };
        let operands = vec![factor(x, [2, depth], depth), factor(w, [depth, 2], 1)];
        cases.push(Case::exact(Op::Conv { conv: Conv::DENSE, epilogue: None }, operands));
    }
    cases
}

/// Large tiles, kernels compiled for their sizes, and epilogues.
pub fn integer_layers(rng: &mut Rng) -> Vec<Case> {
    let wide = forward(rng, square(2, 1, 33, 1, Fill::of(131)), &[2, 33, 33, 16], 456, [U8, I8]);
    let grouped =
        forward(rng, square(1, 1, 9, 2, Fill::Zero), &[2, 9, 9, 136], 4032, [I4, Ternary]);
    let ragged = forward(rng, square(3, 2, 9, 1, Fill::of(3)), &[1, 9, 9, 16], 37, [U2, Bit]);
    let depthwise =
        forward(rng, square(3, 1, 45, 264, Fill::of(-7)), &[1, 45, 45, 264], 264, [I8; 2]);
    vec![
        requantized(rng, wide, U8),
        grouped,
        requantized(rng, ragged, U2),
        requantized(rng, depthwise, I4),
        transposed(rng, square(3, 2, 65, 1, Fill::Zero), &[4, 65, 65, 40], 16, [I8, I2]),
        matmul(rng, [false, true], [32, 136, 64, 72], [Bit, Bit]),
    ]
}

/// Narrow weights on a float input, and the gradients of an integer product.
pub fn codes_by_floats(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    for ([x, w, dy], [inputs, outputs, groups]) in [
        ([F32, Ternary, F32], [16, 24, 1]),
        ([U8, I8, F16], [3, 5, 1]),
        ([I4, BF16, BF16], [16, 16, 16]),
        ([U2, F64, F64], [6, 9, 3]),
    ] {
        for (turn, rank) in [0, 1, 2, 2, 2, 3].into_iter().enumerate() {
            let (window, dims) = geometry(rng, rank, inputs, 2);
            let conv = Conv { window, groups, fill: fill(x, turn) };
            cases.extend(with_gradients(rng, conv, &dims, outputs, [x, w, dy]));
        }
    }
    let (conv, input) = (square(3, 1, 15, 1, Fill::of(15)), [12, 15, 15, 176]);
    let [_, _, weight_grad] = with_gradients(rng, conv, &input, 72, [U4, Bit, F32]);
    cases.extend([
        weight_grad,
        matmul(rng, [false, true], [32, 136, 72, 136], [F16, I8]),
        matmul(rng, [true, false], [2, 5, 19, 7], [I2, F32]),
        matmul(rng, [true, true], [2, 5, 19, 7], [F64, U4]),
    ]);
    cases
}

#[cfg(feature = "emulator")]
mod emulated {
    use bitgrad_cuda::Gpu;

    use super::*;

    #[test]
    #[ignore = "needs the emulator"]
    fn integer_products_run_on_dp4a() {
        let gpu = Gpu::emulated(75, 1 << 30).unwrap();
        for family in [integer_extremes, integer_matmuls, integer_layers] {
            family(&mut Rng::with_seed(2)).iter().for_each(|case| case.check(gpu));
        }
    }
}
