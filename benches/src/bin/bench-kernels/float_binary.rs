//! Rows for the products of floats with bits.

use bitgrad_ir::{Axis, Conv, DType, Fill, Op, Window};

use crate::Result;
use crate::case::{Case, FOUR_SHAPES, Operand, same_conv};

#[derive(Clone, Copy)]
enum Pass {
    Forward,
    InputGrad,
    WeightGrad,
}

pub fn cases() -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for (group, pass, batch) in [
        ("float-binary input gradient", Pass::InputGrad, 16),
        ("float-binary weight gradient", Pass::WeightGrad, 16),
        ("float-binary forward", Pass::Forward, 1),
    ] {
        for (side, channels) in FOUR_SHAPES {
            let input = [batch, side, side, channels];
            cases.push(case(group, pass, same_conv(3, Fill::PlusOne)?, &input, channels)?);
        }
    }

    for (group, pass) in [
        ("float-binary f16 input gradient", Pass::InputGrad),
        ("float-binary f16 weight gradient", Pass::WeightGrad),
    ] {
        let mut half = case(group, pass, same_conv(3, Fill::PlusOne)?, &[16, 56, 56, 64], 64)?;
        for operand in half.operands.iter_mut().filter(|operand| operand.ty.dtype.is_float()) {
            operand.ty.dtype = DType::F16;
        }
        cases.push(half);
    }

    // Layers of BinaryNet, of Larq's MNIST tutorial and of a Fashion-MNIST network.
    let same = same_conv(3, Fill::Zero)?;
    let valid = Conv { window: Window::new(&[Axis { size: 3, ..Axis::UNIT }; 2])?, ..same };
    let layers: [(Conv, &[usize], usize); 7] = [
        (same, &[64, 7, 7, 256], 512),
        (Conv::DENSE, &[64, 4608], 1024),
        (valid, &[64, 13, 13, 32], 64),
        (valid, &[64, 5, 5, 64], 64),
        (Conv::DENSE, &[64, 576], 64),
        (same, &[128, 14, 14, 64], 64),
        (same, &[128, 7, 7, 128], 128),
    ];
    for (group, pass) in [
        ("float-binary layers, input gradient", Pass::InputGrad),
        ("float-binary layers, weight gradient", Pass::WeightGrad),
    ] {
        for (conv, input, outputs) in layers {
            cases.push(case(group, pass, conv, input, outputs)?);
        }
    }
    Ok(cases)
}

fn case(
    group: &'static str,
    pass: Pass,
    conv: Conv,
    input: &[usize],
    outputs: usize,
) -> Result<Case> {
    let x = Operand::variable(DType::Bit, input)?;
    let input = x.ty.shape;
    let weights = Operand::variable(DType::Bit, &conv.weights(input.columns(), outputs)?)?;
    let output = conv.output(&input, &weights.ty.shape)?;
    let dy = Operand::variable(DType::F32, &output)?;
    let (op, operands) = match pass {
        Pass::Forward => (
            Op::Conv { conv: Conv { fill: Fill::Zero, ..conv }, epilogue: None },
            vec![Operand::variable(DType::F32, &input)?, Operand { constant: true, ..weights }],
        ),
        Pass::InputGrad => (Op::ConvInputGrad { conv, input }, vec![dy, weights]),
        Pass::WeightGrad => (Op::ConvWeightGrad(conv), vec![x, dy]),
    };
    let sizes: Vec<String> = input.iter().map(usize::to_string).collect();
    let (shape, macs) =
        (format!("{} to {outputs}", sizes.join("x")), conv.dims(&input, &output).macs());
    Ok(Case { group, shape, op, operands, macs, tolerance: 1e-5 })
}
