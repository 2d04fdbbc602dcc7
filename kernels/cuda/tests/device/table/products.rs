//! The fast products. Small ones share kernels, so they try many geometries. Layers are large
//! enough for the large tiles, and for kernels compiled for their sizes.

use bitgrad_cuda::plan;
use bitgrad_ir::DType::{self, BF16, Bit, F16, F32};
use bitgrad_ir::{Axis, Binary, Conv, Fill, Instruction, Op, Output, Program, Window};

use super::shape;
use super::windows::{geometry, product, with_gradients};
use fastrand::Rng;

use crate::support::{Case, Data, gpu, run};

const FILLS: [Fill; 3] = [Fill::Zero, Fill::PlusOne, Fill::MinusOne];

/// A square window with `same` padding, over an image of this side.
pub fn square(size: usize, stride: usize, side: usize, groups: usize, fill: Fill) -> Conv {
    let axis = Axis { size, stride, ..Axis::UNIT }.padded_same(side);
    Conv { window: Window::new(&[axis, axis]).unwrap(), groups, fill }
}

fn forward(rng: &mut Rng, conv: Conv, input: &[usize], outputs: usize, dtype: DType) -> Case {
    let weights = conv.weights(input[input.len() - 1], outputs).unwrap();
    product(rng, Op::Conv { conv, epilogue: None }, [(dtype, input), (dtype, &weights)])
}

/// Adds a residual block's epilogue: scale, shift, add a half, and store both that and its sign.
fn with_residual(rng: &mut Rng, mut case: Case) -> Case {
    let Op::Conv { conv, epilogue } = &mut case.op else { unreachable!() };
    let output = conv.output(&case.operands[0].ty.shape, &case.operands[1].ty.shape).unwrap();
    let instructions = vec![
        Instruction::Binary(Binary::Mul, 0, 1),
        Instruction::Binary(Binary::Add, 4, 2),
        Instruction::Cast(F16, 5),
        Instruction::Binary(Binary::Add, 6, 3),
        Instruction::Cast(Bit, 7),
    ];
    let outputs = vec![Output::Store(7), Output::Store(8)];
    *epilogue = Some(Program { inputs: 4, instructions, outputs });
    let columns = [output.columns()];
    let others = [(F32, &columns[..]), (F32, &columns), (F16, &output)];
    case.operands.extend(others.map(|(dtype, dims)| Data::random(rng, dtype, dims)));
    case
}

pub fn packed_geometries(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    // Copies of one, two and four words, and more stages than are in flight.
    for [inputs, outputs, groups] in [[3, 5, 1], [70, 33, 1], [128, 64, 2], [500, 7, 1]] {
        for (turn, rank) in [0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3].into_iter().enumerate() {
            let (window, dims) = geometry(rng, rank, inputs, 2);
            let conv = Conv { window, groups, fill: FILLS[turn % 3] };
            cases.push(forward(rng, conv, &dims, outputs, Bit));
        }
    }
    // Windows that hold only padding, and windows with padding at both ends.
    for (axis, length) in [((2, 3, 7, 8), 11), ((7, 1, 5, 5), 2), ((3, 2, 0, 3), 8)] {
        let (size, stride, before, after) = axis;
        let window = Window::new(&[Axis { size, stride, dilation: 1, before, after }]).unwrap();
        let conv = |fill| Conv { window, groups: 1, fill };
        cases.extend(FILLS.map(|fill| forward(rng, conv(fill), &[2, length, 3], 5, Bit)));
    }
    // The largest and the smallest sums.
    for sign in [1.0, -1.0] {
        let factor = |dims: &[usize], value| Data::from_fn(Bit, dims, || value);
        let op = Op::Conv { conv: Conv::DENSE, epilogue: None };
        cases.push(Case::exact(op, vec![factor(&[2, 65_600], -1.0), factor(&[65_600, 3], sign)]));
    }
    cases
}

pub fn packed_layers(rng: &mut Rng) -> Vec<Case> {
    let wide = forward(rng, square(3, 1, 45, 1, Fill::PlusOne), &[1, 45, 45, 64], 456, Bit);
    vec![
        with_residual(rng, wide),
        forward(rng, square(2, 2, 11, 2, Fill::Zero), &[4, 11, 11, 768], 4032, Bit),
        forward(rng, square(3, 1, 7, 1, Fill::MinusOne), &[1, 7, 7, 512], 64, Bit),
    ]
}

pub fn tiled_geometries(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    let kinds = [
        ([BF16, BF16, BF16], [16, 80, 2]),
        ([F16, F16, F32], [3, 16, 1]),
        ([Bit, Bit, F16], [32, 8, 1]),
        ([Bit, Bit, F32], [37, 5, 1]),
    ];
    for (dtypes, [inputs, outputs, groups]) in kinds {
        for (turn, rank) in [0, 1, 2, 2, 2, 3].into_iter().enumerate() {
            let (window, dims) = geometry(rng, rank, inputs, 2);
            let fill = FILLS[if dtypes[0] == Bit { turn % 3 } else { 0 }];
            cases.extend(with_gradients(
                rng,
                Conv { window, groups, fill },
                &dims,
                outputs,
                dtypes,
            ));
        }
    }
    cases
}

/// For each tile and core: every way in which a factor can lie in memory.
pub fn tiled_layers(rng: &mut Rng) -> Vec<Case> {
    let matmul = |rng: &mut Rng, dtype, transposed, a: &[usize], b: &[usize]| {
        product(rng, Op::Matmul { transposed }, [(dtype, a), (dtype, b)])
    };
    let wide = square(3, 1, 15, 1, Fill::PlusOne);
    let [_, _, weight_grad] = with_gradients(rng, wide, &[12, 15, 15, 176], 72, [Bit, Bit, F32]);
    let narrow = square(2, 2, 65, 1, Fill::Zero);
    let [_, input_grad, _] = with_gradients(rng, narrow, &[4, 65, 65, 40], 16, [Bit, Bit, F32]);
    let broad = square(2, 1, 23, 1, Fill::Zero);
    let [_, broad, _] = with_gradients(rng, broad, &[4, 23, 23, 392], 16, [F16, F16, F32]);
    vec![
        weight_grad,
        input_grad,
        broad,
        forward(rng, square(3, 1, 23, 1, Fill::Zero), &[4, 23, 23, 8], 488, F32),
        matmul(rng, F32, [true, true], &[32, 40, 136], &[32, 72, 40]),
        matmul(rng, F16, [false, true], &[32, 136, 72], &[32, 136, 72]),
    ]
}

/// Expanded weights, and phases of one to four stages.
fn pipelined_input_grad(rng: &mut Rng) -> Case {
    let conv = square(3, 2, 65, 1, Fill::Zero);
    let [_, input_grad, _] = with_gradients(rng, conv, &[4, 65, 65, 40], 64, [Bit, Bit, BF16]);
    input_grad
}

/// Stages of two steps, and the backward products of a binary layer in the large tiles.
/// `tiled_geometries` has stages of one step, and signs with each fill.
pub fn pipelines(rng: &mut Rng) -> Vec<Case> {
    let conv = square(3, 1, 15, 1, Fill::Zero);
    let [_, _, weight_grad] = with_gradients(rng, conv, &[12, 15, 15, 160], 72, [Bit, Bit, BF16]);
    let mut cases = vec![weight_grad, pipelined_input_grad(rng)];
    for rank in [0, 1, 2, 2, 3] {
        let (window, dims) = geometry(rng, rank, 8, 2);
        let conv = Conv { window, ..Conv::DENSE };
        let [_, input_grad, _] = with_gradients(rng, conv, &dims, 128, [F16; 3]);
        cases.push(input_grad);
    }
    cases
}

/// Tiles of each width on each core. `tiled_geometries` and `convolutions` have some more.
pub fn stems(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    for (dtypes, inputs, outputs) in [([F16, Bit, F16], 7, 72), ([F32; 3], 1, 24)] {
        let mut geometries = [0, 1, 2, 2, 2, 3].map(|rank| geometry(rng, rank, inputs, 2)).to_vec();
        // Windows that hold only padding, and the most taps.
        for (size, stride, before, after) in [(2, 3, 7, 8), (29, 1, 20, 20)] {
            let axis = Axis { size, stride, dilation: 1, before, after };
            geometries.push((Window::new(&[axis]).unwrap(), vec![2, 11, inputs]));
        }
        for (window, dims) in geometries {
            let conv = Conv { window, ..Conv::DENSE };
            let [forward, _, weight_grad] = with_gradients(rng, conv, &dims, outputs, dtypes);
            cases.extend([forward, weight_grad]);
        }
    }
    // Compiled for its sizes. An infinity must reach only the windows that hold it.
    let conv = square(3, 2, 64, 1, Fill::Zero);
    let [mut forward, _, weight_grad] = with_gradients(rng, conv, &[10, 64, 64, 3], 16, [BF16; 3]);
    let pixel = || if rng.usize(..500) == 0 { f64::INFINITY } else { rng.usize(..9) as f64 };
    forward.operands[0] = Data::from_fn(BF16, &[10, 64, 64, 3], pixel);
    cases.extend([forward, weight_grad]);
    cases
}

/// An `F32` factor on tensor cores is still `f32`.
pub fn split_floats(rng: &mut Rng) -> Vec<Case> {
    let input_grad =
        |rows: usize| Op::ConvInputGrad { conv: Conv::DENSE, input: shape(&[rows, 3]) };
    // One term to a sum shows whether all 24 bits arrive, from 2^-100 up.
    let mut specials = [f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX].into_iter();
    let mut any = || {
        let (sign, exponent) = (rng.usize(..2), 27 + rng.usize(..228));
        f32::from_bits((sign << 31 | exponent << 23 | rng.usize(..1 << 23)) as u32)
    };
    let dy = Data::from_fn(F32, &[200, 1], || specials.next().unwrap_or_else(&mut any).into());
    let single = Case::exact(input_grad(200), vec![dy, Data::random(rng, Bit, &[3, 1])]);

    // Terms of one sign show whether additions round to nearest. Truncation would be off by 1e-5.
    let dy =
        Data::from_fn(F32, &[4, 4001], || 1.0 + rng.usize(..1 << 23) as f64 / f64::from(1 << 23));
    let operands = vec![dy, Data::from_fn(Bit, &[3, 4001], || 1.0)];
    vec![single, Case { op: input_grad(4), operands, tolerance: 1e-6 }]
}

pub fn depthwise(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    for (turn, rank) in [0, 1, 2, 2, 2, 3, 3, 3, 3].into_iter().enumerate() {
        let (window, dims) = geometry(rng, rank, 24, 2);
        let conv = Conv { window, groups: 24, fill: FILLS[turn % 3] };
        cases.extend(with_gradients(rng, conv, &dims, 24, [Bit, Bit, F32]));
    }
    let conv = square(3, 1, 45, 264, Fill::Zero);
    let [forward, _, weight_grad] =
        with_gradients(rng, conv, &[1, 45, 45, 264], 264, [BF16, BF16, F32]);
    cases.extend([forward, weight_grad]);
    cases
}

/// Strided input gradients, with phases that have no tap, all taps, or no last position.
pub fn phases(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    for (dtypes, [inputs, outputs, groups]) in
        [([BF16; 3], [16, 80, 2]), ([Bit, Bit, F32], [24; 3])]
    {
        for stride in [2, 3, 5, 41] {
            for size in [1, 2, 3, 5, 7] {
                let mut axis = |size, stride| Axis {
                    size,
                    stride,
                    dilation: 1,
                    before: rng.usize(..8),
                    after: size,
                };
                let window = Window::new(&[axis(3, 2), axis(size, stride)]).unwrap();
                let dims = [2, rng.usize(1..=4), 1 + rng.usize(..2 * stride + 2), inputs];
                let conv = Conv { window, groups, fill: Fill::Zero };
                let [_, input_grad, _] = with_gradients(rng, conv, &dims, outputs, dtypes);
                cases.push(input_grad);
            }
        }
    }
    // Compiled for its sizes, with four rows to a thread.
    let conv = square(3, 2, 45, 264, Fill::Zero);
    let [_, depthwise, _] = with_gradients(rng, conv, &[4, 45, 45, 264], 264, [BF16; 3]);
    cases.push(depthwise);
    cases
}

/// The smaller batch keeps its weights packed, and takes them through registers.
#[test]
#[ignore = "needs a GPU or the emulator"]
fn a_row_has_the_same_bits_in_either_main_loop() {
    let input_grad = |rows: usize| {
        let rng = &mut Rng::with_seed(3);
        let (weights, dy) =
            (Data::random(rng, Bit, &[24, 128]), Data::random(rng, F16, &[rows, 128]));
        let op = Op::ConvInputGrad { conv: Conv::DENSE, input: shape(&[rows, 24]) };
        let routine = plan(gpu().architecture(), &op, &[dy.ty, weights.ty]).unwrap();
        let sums = run(gpu(), &routine, &op, &[dy, weights]).unwrap().remove(0);
        (routine.launches.last().unwrap().source.name, sums.bytes)
    };
    let [(few_kernel, few), (many_kernel, many)] = [100, 1024].map(input_grad);
    assert_eq!(few_kernel != many_kernel, gpu().architecture() >= 80);
    assert_eq!(*few, many[..few.len()]);
}

#[cfg(feature = "emulator")]
mod emulated {
    use bitgrad_cuda::Gpu;
    use fastrand::Rng;

    #[test]
    #[ignore = "needs the emulator"]
    fn products_run_without_tensor_cores() {
        let gpu = Gpu::emulated(75, 1 << 30).unwrap();
        for family in [super::packed_geometries, super::packed_layers, super::tiled_geometries] {
            family(&mut Rng::with_seed(2)).iter().for_each(|case| case.check(gpu));
        }
    }

    /// It also has less than half the shared memory of sm_90.
    #[test]
    #[ignore = "needs the emulator"]
    fn products_run_on_a_card_without_one_bit_tensor_cores() {
        let (gpu, rng) = (Gpu::emulated(120, 1 << 30).unwrap(), &mut Rng::with_seed(2));
        let large = [super::packed_layers(rng).remove(0), super::pipelined_input_grad(rng)];
        super::packed_geometries(rng).iter().chain(&large).for_each(|case| case.check(gpu));
    }
}
