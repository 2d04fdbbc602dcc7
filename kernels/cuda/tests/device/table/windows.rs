//! Pools and products, on random geometries.

use bitgrad_ir::DType::{self, BF16, Bit, F16, F32, F64};
use bitgrad_ir::{Axis, Binary, Conv, Fill, Instruction, Op, Output, Pooling, Program, Window};

use super::{SUM_TOLERANCE, shape};
use fastrand::Rng;

use crate::support::{Case, Data, on_reference};

/// A window of this rank, and an input that it fits.
pub fn geometry(
    rng: &mut Rng,
    rank: usize,
    channels: usize,
    most_dilation: usize,
) -> (Window, Vec<usize>) {
    let (mut axes, mut dims) = (Vec::new(), vec![rng.usize(1..=3)]);
    for _ in 0..rank {
        let (size, stride, dilation) =
            (rng.usize(1..=3), rng.usize(1..=2), rng.usize(1..=most_dilation));
        let axis =
            Axis { size, stride, dilation, before: rng.usize(..size), after: rng.usize(..size) };
        dims.push(axis.span() + rng.usize(..12 / (rank * rank) + 1));
        axes.push(axis);
    }
    dims.push(channels);
    (Window::new(&axes).unwrap(), dims)
}

pub fn pools(rng: &mut Rng) -> Vec<Case> {
    let mut geometries = Vec::new();
    for (dtype, channels) in [(F32, 3), (BF16, 16), (F64, 9), (Bit, 37)] {
        for rank in [1, 2, 2, 2, 3] {
            geometries.push((dtype, geometry(rng, rank, channels, 1)));
        }
    }
    // More taps than a byte can count.
    geometries
        .push((F32, (Window::new(&[Axis { size: 300, ..Axis::UNIT }]).unwrap(), vec![1, 303, 3])));

    let mut cases = Vec::new();
    for (dtype, (window, dims)) in geometries {
        let kinds = if dtype == Bit {
            &[Pooling::Max][..]
        } else {
            &[Pooling::MaxWithTap, Pooling::Average]
        };
        for &kind in kinds {
            let cell = || {
                if rng.usize(..50) == 0 { f64::NAN } else { (rng.usize(..9) as f64 - 4.0) / 3.0 }
            };
            let forward =
                Case::exact(Op::Pool(kind, window), vec![Data::from_fn(dtype, &dims, cell)]);
            if dtype != Bit {
                let mut operands = on_reference(&forward.op, &forward.operands).unwrap();
                operands[0] = Data::random(rng, dtype, &operands[0].ty.shape);
                cases.push(Case::exact(Op::PoolGrad { window, input: shape(&dims) }, operands));
            }
            cases.push(forward);
        }
    }
    cases
}

/// Sums of codes are exact.
pub fn product(rng: &mut Rng, op: Op, factors: [(DType, &[usize]); 2]) -> Case {
    let tolerance = match factors.map(|(dtype, _)| dtype) {
        [a, b] if a.is_code() && b.is_code() => 0.0,
        [F64, _] | [_, F64] => 1e-13,
        _ => SUM_TOLERANCE,
    };
    Case {
        op,
        operands: factors.map(|(dtype, dims)| Data::random(rng, dtype, dims)).into(),
        tolerance,
    }
}

pub fn matmuls(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    for dtype in [F32, F16, F64] {
        for (turn, [m, k, n]) in
            [[1, 1, 1], [5, 7, 3], [33, 20, 17], [4, 9, 16], [3, 0, 2]].into_iter().enumerate()
        {
            let transposed = [turn & 1 == 1, turn & 2 == 2];
            let (a, b) = (
                if transposed[0] { [2, k, m] } else { [2, m, k] },
                if transposed[1] { [2, n, k] } else { [2, k, n] },
            );
            cases.push(product(rng, Op::Matmul { transposed }, [(dtype, &a), (dtype, &b)]));
        }
    }
    cases
}

/// A convolution and its two gradients.
pub fn with_gradients(
    rng: &mut Rng,
    conv: Conv,
    input: &[usize],
    outputs: usize,
    [x, w, dy]: [DType; 3],
) -> [Case; 3] {
    let input = shape(input);
    let weights = conv.weights(input.columns(), outputs).unwrap();
    let output = conv.output(&input, &weights).unwrap();
    [
        product(rng, Op::Conv { conv, epilogue: None }, [(x, &input), (w, &weights)]),
        product(rng, Op::ConvInputGrad { conv, input }, [(dy, &output), (w, &weights)]),
        product(rng, Op::ConvWeightGrad(conv), [(x, &input), (dy, &output)]),
    ]
}

pub fn convolutions(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    let kinds = [
        ([F32, F32, F32], [3, 10, 1]),
        ([Bit, Bit, Bit], [37, 5, 1]),
        ([Bit, Bit, F32], [16, 16, 2]),
        ([BF16, BF16, F32], [16, 16, 16]),
        ([F16, Bit, F16], [6, 9, 3]),
        ([F64, F64, F64], [5, 5, 5]),
    ];
    for (dtypes, [inputs, outputs, groups]) in kinds {
        for rank in [0, 1, 2, 2, 2, 3] {
            let (window, dims) = geometry(rng, rank, inputs, 2);
            let fill = [Fill::Zero, Fill::PlusOne, Fill::MinusOne]
                [if dtypes[0] == Bit { rng.usize(..3) } else { 0 }];
            cases.extend(with_gradients(
                rng,
                Conv { window, groups, fill },
                &dims,
                outputs,
                dtypes,
            ));
        }
    }
    for (dims, outputs) in [([300, 3], 10), ([0, 3], 10), ([2, 0], 10), ([2, 3], 0)] {
        cases.extend(with_gradients(rng, Conv::DENSE, &dims, outputs, [F32; 3]));
    }
    cases
}

/// A residual block's: scale, add, store in half precision, and pack.
pub fn epilogues(rng: &mut Rng) -> Vec<Case> {
    let instructions = vec![
        Instruction::Binary(Binary::Mul, 0, 1),
        Instruction::Cast(F16, 3),
        Instruction::Binary(Binary::Add, 4, 2),
        Instruction::Cast(Bit, 5),
    ];
    let program =
        Program { inputs: 3, instructions, outputs: vec![Output::Store(5), Output::Store(6)] };
    let case = |outputs: usize| {
        let (window, dims) = geometry(rng, 2, 32, 1);
        let conv = Conv { window, groups: 1, fill: Fill::Zero };
        let weights = conv.weights(32, outputs).unwrap();
        let output = conv.output(&shape(&dims), &weights).unwrap();
        let operands = [(Bit, &dims[..]), (Bit, &weights), (F32, &[outputs]), (F16, &output)];
        let op = Op::Conv { conv, epilogue: Some(program.clone()) };
        Case::exact(op, operands.map(|(dtype, dims)| Data::random(rng, dtype, dims)).into())
    };
    [13, 40, 64].map(case).into()
}
