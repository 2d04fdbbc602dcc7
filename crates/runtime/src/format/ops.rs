//! Each op as a tag and a list of numbers. Tags and codes are never changed or used again.

use alloc::vec;
use alloc::vec::Vec;

use bitgrad_cpu::Fault;
use bitgrad_ir::{
    Axis, Conv, Enumeration, Fill, HAS_ATTENTION, Instruction, Op, Program, Repr, Shape, Type,
    Window, enumeration,
};

use super::wire::from_code;
use crate::error::damaged;
use crate::{Error, ErrorKind};

enumeration! {
    /// What a node of a file does. `docs/formats.md` has a row for each.
    #[expect(missing_docs, reason = "the names say it all")]
    pub enum Tag {
        Broadcast = 0, "broadcast";
        ColumnSum = 1, "column sum";
        Cast = 2, "cast";
        Select = 3, "select";
        Unary = 4, "unary";
        Binary = 5, "binary";
        Reduce = 6, "reduce";
        Gather = 7, "gather";
        ScatterAdd = 8, "scatter-add";
        Reshape = 9, "reshape";
        Permute = 10, "permute";
        Slice = 11, "slice";
        Pad = 12, "pad";
        Concat = 13, "concat";
        Matmul = 14, "matmul";
        Conv = 15, "conv";
        ConvTranspose = 16, "transposed conv";
        Pool = 17, "pool";
        PoolGrad = 18, "pool gradient";
        Assert = 19, "assert";
        ArgSort = 20, "argsort";
        Moments = 21, "moments";
        Scan = 22, "scan";
        Attention = 23, "attention";
    }
}

/// An op's tag and attributes, or `None` for one that has no place in a model.
pub fn encode(op: &Op) -> Option<(usize, Vec<usize>)> {
    let (tag, attributes) = match *op {
        Op::Map { shape, ref program } => match program.instructions[..] {
            [] if *program == Program::copy() => (Tag::Broadcast, shape.to_vec()),
            [] if *program == Program::column_sum() => (Tag::ColumnSum, vec![]),
            [instruction] if *program == Program::single(instruction) => match instruction {
                Instruction::Cast(dtype, 0) => (Tag::Cast, vec![Repr::of(dtype).code()]),
                Instruction::Select(0, 1, 2) => (Tag::Select, vec![]),
                Instruction::Unary(function, 0) => (Tag::Unary, vec![function.code()]),
                Instruction::Binary(function, 0, 1) => (Tag::Binary, vec![function.code()]),
                // A file has no place for registers.
                Instruction::Cast(..)
                | Instruction::Select(..)
                | Instruction::Unary(..)
                | Instruction::Binary(..) => return None,
            },
            _ => return None,
        },
        Op::Reduce { kind, start, end } => (Tag::Reduce, vec![kind.code(), start, end]),
        Op::ArgSort { descending, count } => (Tag::ArgSort, vec![descending.into(), count]),
        Op::Moments => (Tag::Moments, vec![]),
        Op::Attention { causal } => (Tag::Attention, vec![causal.into()]),
        Op::Gather { axis, batch } => (Tag::Gather, vec![axis, batch]),
        Op::ScatterAdd { axis, batch, size } => (Tag::ScatterAdd, vec![axis, batch, size]),
        Op::Reshape(shape) => (Tag::Reshape, shape.to_vec()),
        Op::Permute(ref order) => (Tag::Permute, order.clone()),
        Op::Slice { axis, start, step, len } => (Tag::Slice, vec![axis, start, step, len]),
        Op::Pad { axis, start, step, size } => (Tag::Pad, vec![axis, start, step, size]),
        Op::Concat(axis) => (Tag::Concat, vec![axis]),
        Op::Matmul { transposed } => (Tag::Matmul, transposed.map(usize::from).into()),
        Op::Conv { conv, epilogue: None } => (Tag::Conv, conv_attributes(&conv)),
        Op::ConvInputGrad { conv, input } => {
            (Tag::ConvTranspose, [conv_attributes(&conv), input.to_vec()].concat())
        }
        Op::Pool(kind, window) => {
            (Tag::Pool, [vec![kind.code()], window_attributes(&window)].concat())
        }
        Op::PoolGrad { window, input } => {
            (Tag::PoolGrad, [window_attributes(&window), input.to_vec()].concat())
        }
        Op::Assert(requirement) => (Tag::Assert, vec![requirement.code()]),
        Op::Scan(ref scan) => (Tag::Scan, super::scan::encode(scan)?),
        Op::Conv { epilogue: Some(_), .. }
        | Op::ConvWeightGrad(_)
        | Op::AttentionGrad { .. }
        | Op::Random { .. }
        | Op::AllReduce(_) => {
            return None;
        }
    };
    Some((tag.code(), attributes))
}

/// The inverse of [`encode`]. The op has yet to pass its shape rule.
pub fn decode(tag: usize, attributes: &[usize], operands: &[Type]) -> Result<Op, Error> {
    let map = |program: Program| {
        Shape::common(operands.iter().map(|operand| operand.shape))
            .map(|shape| Op::Map { shape, program })
            .ok_or_else(|| {
                Error::new(
                    ErrorKind::Shape,
                    format_args!("the shapes do not broadcast: {operands:?}"),
                )
            })
    };
    let single = |instruction| map(Program::single(instruction));
    Ok(match from_code(tag, "op")? {
        Tag::Broadcast => Op::Map { shape: Shape::new(attributes)?, program: Program::copy() },
        Tag::ColumnSum => {
            let [] = exactly(attributes)?;
            map(Program::column_sum())?
        }
        Tag::Cast => {
            let [code] = exactly(attributes)?;
            single(Instruction::Cast(from_code::<Repr>(code, "dtype")?.dtype(), 0))?
        }
        Tag::Select => {
            let [] = exactly(attributes)?;
            single(Instruction::Select(0, 1, 2))?
        }
        Tag::Unary => {
            let [code] = exactly(attributes)?;
            single(Instruction::Unary(from_code(code, "function")?, 0))?
        }
        Tag::Binary => {
            let [code] = exactly(attributes)?;
            single(Instruction::Binary(from_code(code, "operator")?, 0, 1))?
        }
        Tag::Reduce => {
            let [kind, start, end] = exactly(attributes)?;
            Op::Reduce { kind: from_code(kind, "reduction")?, start, end }
        }
        Tag::ArgSort => {
            let &[descending @ (0 | 1), count] = attributes else { return Err(misfit()) };
            Op::ArgSort { descending: descending == 1, count }
        }
        Tag::Moments => {
            let [] = exactly(attributes)?;
            Op::Moments
        }
        Tag::Attention if !HAS_ATTENTION => return Err(Fault::MissingFeature("attention").into()),
        Tag::Attention => {
            let &[causal @ (0 | 1)] = attributes else { return Err(misfit()) };
            Op::Attention { causal: causal == 1 }
        }
        Tag::Gather => {
            let [axis, batch] = exactly(attributes)?;
            Op::Gather { axis, batch }
        }
        Tag::ScatterAdd => {
            let [axis, batch, size] = exactly(attributes)?;
            Op::ScatterAdd { axis, batch, size }
        }
        Tag::Reshape => Op::Reshape(Shape::new(attributes)?),
        Tag::Permute => Op::Permute(attributes.to_vec()),
        Tag::Slice => {
            let [axis, start, step, len] = exactly(attributes)?;
            Op::Slice { axis, start, step, len }
        }
        Tag::Pad => {
            let [axis, start, step, size] = exactly(attributes)?;
            Op::Pad { axis, start, step, size }
        }
        Tag::Concat => {
            let [axis] = exactly(attributes)?;
            Op::Concat(axis)
        }
        Tag::Matmul => {
            let &[left @ (0 | 1), right @ (0 | 1)] = attributes else { return Err(misfit()) };
            Op::Matmul { transposed: [left == 1, right == 1] }
        }
        Tag::Conv => {
            let (conv, []) = read_conv(attributes)? else { return Err(misfit()) };
            Op::Conv { conv, epilogue: None }
        }
        Tag::ConvTranspose => {
            let (conv, input) = read_conv(attributes)?;
            Op::ConvInputGrad { conv, input: Shape::new(input)? }
        }
        Tag::Pool => {
            let (&kind, rest) = attributes.split_first().ok_or_else(misfit)?;
            let (window, []) = read_window(rest)? else { return Err(misfit()) };
            Op::Pool(from_code(kind, "pooling")?, window)
        }
        Tag::PoolGrad => {
            let (window, input) = read_window(attributes)?;
            Op::PoolGrad { window, input: Shape::new(input)? }
        }
        Tag::Scan => super::scan::decode(attributes, operands)?,
        Tag::Assert => {
            let [code] = exactly(attributes)?;
            Op::Assert(from_code(code, "requirement")?)
        }
    })
}

fn exactly<const N: usize>(attributes: &[usize]) -> Result<[usize; N], Error> {
    attributes.try_into().map_err(|_| misfit())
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
    // 0, 1, -1, 2, -2 and so on count up from 0.
    let value = conv.fill.value();
    let fill = 2 * usize::from(value.unsigned_abs()) - usize::from(value > 0);
    [vec![conv.groups, fill], window_attributes(&conv.window)].concat()
}

fn read_conv(attributes: &[usize]) -> Result<(Conv, &[usize]), Error> {
    let (&[groups, fill], rest) = attributes.split_first_chunk().ok_or_else(misfit)?;
    let (window, rest) = read_window(rest)?;
    let magnitude = i16::try_from(fill.div_ceil(2)).map_err(|_| misfit())?;
    let fill = Fill::of(if fill % 2 == 1 { magnitude } else { -magnitude });
    Ok((Conv { window, groups, fill }, rest))
}

pub(super) fn misfit() -> Error {
    damaged("an op's attributes do not fit it")
}
