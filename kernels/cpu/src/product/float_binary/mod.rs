//! Floats times ±1, without multiplying: tabulate every signed sum of six floats once, then add
//! one entry for each six signs. `docs/kernels/float_binary.md` describes the method.

mod conv;
mod floats;
mod tile;
mod weight_grad;

use alloc::boxed::Box;
use core::ops::Range;

use bitgrad_ir::{DType, Op, WORD_BITS};

use crate::routine::{Choice, Request};
use conv::{Convolution, Direction};
use weight_grad::WeightGrad;

/// The fewest channels in a group, on the side of the floats and of the signs, that pay.
const MIN_CHANNELS: usize = 16;

/// The fewest lines of sums, counted through all taps, that pay for building their tables.
const MIN_LINES: usize = 48;

/// The fewest multiply-accumulates that are worth another thread.
const MACS_PER_THREAD: u64 = 1 << 19;

/// The most lines of sums that a task keeps: they stay in the second-level cache.
const MAX_LINES: usize = 5376;

pub(crate) fn choose(request: &Request) -> Choice {
    let ([first, second, ..], [result, ..]) = (request.operands, request.results) else {
        return Ok(None);
    };
    let (dims, direction) = match request.op {
        Op::Conv { conv, .. } => (conv.dims(&first.shape, &result.shape), Some(Direction::Forward)),
        Op::ConvInputGrad { conv, input } => {
            (conv.dims(input, &first.shape), Some(Direction::Backward))
        }
        Op::ConvWeightGrad(conv) => (conv.dims(&first.shape, &second.shape), None),
        _ => return Ok(None),
    };
    let (floats, signs) = if direction.is_some() { (first, second) } else { (second, first) };
    let pays = |channels: usize| match dims.groups {
        1 => channels >= MIN_CHANNELS,
        groups => (channels / groups).is_multiple_of(WORD_BITS),
    };
    let [_, summed] =
        direction.unwrap_or(Direction::Backward).order(dims.in_channels, dims.out_channels);
    let is_ours = matches!(floats.dtype, DType::F32 | DType::F16 | DType::BF16)
        && signs.dtype == DType::Bit
        && !request.cpu.is_compact()
        && pays(dims.in_channels)
        && pays(dims.out_channels)
        && dims.taps() * (summed / dims.groups) >= MIN_LINES;
    if !is_ours {
        return Ok(None);
    }
    let useful = usize::try_from(dims.macs() / MACS_PER_THREAD).unwrap_or(usize::MAX);
    let cpu = request.cpu.for_tasks(useful);
    Ok(Some(match direction {
        Some(direction) => Box::new(Convolution::new(request, cpu, &dims, direction)?),
        None => Box::new(WeightGrad::new(cpu, dims, floats.dtype)),
    }))
}

/// An estimate for equal tasks, in quarters of their unit. Threads never finish quite together.
fn finishing_time(tasks: usize, cost: u64, threads: usize) -> u64 {
    cost.saturating_mul(4 * tasks.div_ceil(threads) as u64 + u64::from(threads > 1))
}

/// Part `index` of `0..len`, which is cut every `size`.
fn block(index: usize, size: usize, len: usize) -> Range<usize> {
    index * size..len.min((index + 1) * size)
}

/// Splits a row-major index into its coordinates.
#[inline]
fn coordinates<const N: usize>(mut index: usize, sizes: [usize; N]) -> [usize; N] {
    let mut coordinates = [0; N];
    for (coordinate, size) in coordinates.iter_mut().zip(sizes).rev() {
        (*coordinate, index) = (index % size, index / size);
    }
    coordinates
}
