//! Each op as a tag and a list of numbers. Tags and codes are never changed or used again.

use alloc::vec;
use alloc::vec::Vec;

use bitgrad_ir::{
    Axis, Binary, Conv, Fill, Instruction, Op, Pooling, Program, Reduction, Requirement, Shape,
    Type, Unary, Window,
};

use super::wire::{DTYPES, code_of, from_code, unknown};
use crate::Error;
use crate::error::damaged;

const BROADCAST: usize = 0;
const COLUMN_SUM: usize = 1;
const CAST: usize = 2;
const SELECT: usize = 3;
const UNARY: usize = 4;
const BINARY: usize = 5;
const REDUCE: usize = 6;
const GATHER: usize = 7;
const SCATTER_ADD: usize = 8;
const RESHAPE: usize = 9;
const PERMUTE: usize = 10;
const SLICE: usize = 11;
const PAD: usize = 12;
const CONCAT: usize = 13;
const MATMUL: usize = 14;
const CONV: usize = 15;
const CONV_TRANSPOSE: usize = 16;
const POOL: usize = 17;
const POOL_GRAD: usize = 18;
const ASSERT: usize = 19;

const UNARIES: [Unary; 8] = {
    use Unary::*;
    [Neg, Abs, Sqrt, Exp, Log, Tanh, Floor, Round]
};
const BINARIES: [Binary; 10] = {
    use Binary::*;
    [Add, Sub, Mul, Div, Max, Min, Eq, Ne, Lt, Le]
};
const REDUCTIONS: [Reduction; 3] = [Reduction::Sum, Reduction::Max, Reduction::ArgMax];
const POOLINGS: [Pooling; 3] = [Pooling::Max, Pooling::MaxWithTap, Pooling::Average];
const FILLS: [Fill; 3] = [Fill::Zero, Fill::PlusOne, Fill::MinusOne];

/// An op's tag and attributes, or `None` for one that has no place in a model.
pub fn encode(op: &Op) -> Option<(usize, Vec<usize>)> {
    Some(match *op {
        Op::Map { shape, ref program } => match program.instructions[..] {
            [] if *program == Program::copy() => (BROADCAST, shape.to_vec()),
            [] if *program == Program::column_sum() => (COLUMN_SUM, vec![]),
            [Instruction::Cast(dtype, 0)] => (CAST, vec![code_of(&DTYPES, dtype)]),
            [Instruction::Select(0, 1, 2)] => (SELECT, vec![]),
            [Instruction::Unary(function, 0)] => (UNARY, vec![code_of(&UNARIES, function)]),
            [Instruction::Binary(function, 0, 1)] => (BINARY, vec![code_of(&BINARIES, function)]),
            _ => return None,
        },
        Op::Reduce { kind, start, end } => (REDUCE, vec![code_of(&REDUCTIONS, kind), start, end]),
        Op::Gather { axis, batch } => (GATHER, vec![axis, batch]),
        Op::ScatterAdd { axis, batch, size } => (SCATTER_ADD, vec![axis, batch, size]),
        Op::Reshape(shape) => (RESHAPE, shape.to_vec()),
        Op::Permute(ref order) => (PERMUTE, order.clone()),
        Op::Slice { axis, start, step, len } => (SLICE, vec![axis, start, step, len]),
        Op::Pad { axis, start, step, size } => (PAD, vec![axis, start, step, size]),
        Op::Concat(axis) => (CONCAT, vec![axis]),
        Op::Matmul { transposed } => (MATMUL, transposed.map(usize::from).into()),
        Op::Conv { conv, epilogue: None } => (CONV, conv_attributes(&conv)),
        Op::ConvInputGrad { conv, input } => {
            (CONV_TRANSPOSE, [conv_attributes(&conv), input.to_vec()].concat())
        }
        Op::Pool(kind, window) => {
            (POOL, [vec![code_of(&POOLINGS, kind)], window_attributes(&window)].concat())
        }
        Op::PoolGrad { window, input } => {
            (POOL_GRAD, [window_attributes(&window), input.to_vec()].concat())
        }
        Op::Assert(requirement) => (ASSERT, vec![code_of(&Requirement::ALL, requirement)]),
        Op::Conv { epilogue: Some(_), .. }
        | Op::ConvWeightGrad(_)
        | Op::Random { .. }
        | Op::AllReduce(_) => {
            return None;
        }
    })
}

/// The inverse of [`encode`]. The op has yet to pass its shape rule.
pub(crate) fn decode(tag: usize, attributes: &[usize], operands: &[Type]) -> Result<Op, Error> {
    let map = |program: Program| {
        Shape::common(operands.iter().map(|operand| operand.shape))
            .map(|shape| Op::Map { shape, program })
            .ok_or_else(|| damaged("shapes do not broadcast"))
    };
    let single = |instruction| map(Program::single(instruction));
    Ok(match (tag, attributes) {
        (BROADCAST, shape) => Op::Map { shape: Shape::new(shape)?, program: Program::copy() },
        (COLUMN_SUM, []) => map(Program::column_sum())?,
        (CAST, &[dtype]) => single(Instruction::Cast(from_code(&DTYPES, dtype, "dtype")?, 0))?,
        (SELECT, []) => single(Instruction::Select(0, 1, 2))?,
        (UNARY, &[code]) => single(Instruction::Unary(from_code(&UNARIES, code, "function")?, 0))?,
        (BINARY, &[code]) => {
            single(Instruction::Binary(from_code(&BINARIES, code, "operator")?, 0, 1))?
        }
        (REDUCE, &[kind, start, end]) => {
            Op::Reduce { kind: from_code(&REDUCTIONS, kind, "reduction")?, start, end }
        }
        (GATHER, &[axis, batch]) => Op::Gather { axis, batch },
        (SCATTER_ADD, &[axis, batch, size]) => Op::ScatterAdd { axis, batch, size },
        (RESHAPE, shape) => Op::Reshape(Shape::new(shape)?),
        (PERMUTE, order) => Op::Permute(order.to_vec()),
        (SLICE, &[axis, start, step, len]) => Op::Slice { axis, start, step, len },
        (PAD, &[axis, start, step, size]) => Op::Pad { axis, start, step, size },
        (CONCAT, &[axis]) => Op::Concat(axis),
        (MATMUL, &[left @ (0 | 1), right @ (0 | 1)]) => {
            Op::Matmul { transposed: [left == 1, right == 1] }
        }
        (CONV, _) => match read_conv(attributes)? {
            (conv, []) => Op::Conv { conv, epilogue: None },
            _ => return Err(misfit()),
        },
        (CONV_TRANSPOSE, _) => {
            let (conv, input) = read_conv(attributes)?;
            Op::ConvInputGrad { conv, input: Shape::new(input)? }
        }
        (POOL, [kind, rest @ ..]) => match read_window(rest)? {
            (window, []) => Op::Pool(from_code(&POOLINGS, *kind, "pooling")?, window),
            _ => return Err(misfit()),
        },
        (POOL_GRAD, _) => {
            let (window, input) = read_window(attributes)?;
            Op::PoolGrad { window, input: Shape::new(input)? }
        }
        (ASSERT, &[code]) => Op::Assert(from_code(&Requirement::ALL, code, "requirement")?),
        (..=ASSERT, _) => return Err(misfit()),
        _ => return Err(unknown("op", tag)),
    })
}

fn window_attributes(window: &Window) -> Vec<usize> {
    let axes = window
        .axes()
        .iter()
        .flat_map(|axis| [axis.size, axis.stride, axis.dilation, axis.before, axis.after]);
    [window.axes().len()].into_iter().chain(axes).collect()
}

fn read_window(attributes: &[usize]) -> Result<(Window, &[usize]), Error> {
    let (rank, rest) = attributes.split_first().ok_or_else(misfit)?;
    let (axes, rest) = rest.split_at_checked(rank.saturating_mul(5)).ok_or_else(misfit)?;
    let axis = |&[size, stride, dilation, before, after]: &[usize; 5]| Axis {
        size,
        stride,
        dilation,
        before,
        after,
    };
    Ok((Window::new(&axes.as_chunks().0.iter().map(axis).collect::<Vec<_>>())?, rest))
}

fn conv_attributes(conv: &Conv) -> Vec<usize> {
    [vec![conv.groups, code_of(&FILLS, conv.fill)], window_attributes(&conv.window)].concat()
}

fn read_conv(attributes: &[usize]) -> Result<(Conv, &[usize]), Error> {
    let (&[groups, fill], rest) = attributes.split_first_chunk().ok_or_else(misfit)?;
    let (window, rest) = read_window(rest)?;
    Ok((Conv { window, groups, fill: from_code(&FILLS, fill, "fill")? }, rest))
}

fn misfit() -> Error {
    damaged("an op's attributes do not fit it")
}
