//! Lookup-table GEMM: floats times ±1, without multiplying. Tabulate every signed sum of six floats
//! once, then add one entry for each six signs. `docs/kernels/float_binary.md` describes the
//! method.

mod conv;
mod floats;
mod microkernel;
mod weight_grad;

use alloc::boxed::Box;

use bitgrad_ir::{Product, ProductKind, WORD_BITS};

use crate::routine::{Request, Routine};
use crate::{Fault, TRAINS};
use conv::LutConv;
use weight_grad::LutWeightGrad;

/// The fewest channels in a group, on the side of the floats and of the signs, that pay.
const MIN_CHANNELS: usize = 16;

/// The fewest lines of sums, counted through all taps, that pay for building their tables.
const MIN_LINES: usize = 48;

/// The fewest multiply-accumulates that are worth another thread.
const MACS_PER_THREAD: u64 = 1 << 19;

/// The most lines of sums that a task keeps: they stay in the second-level cache.
const MAX_LINES: usize = 5376;

/// Whether the tables repay their building. If not, widening the bits to floats is quicker.
pub(super) fn pays(Product { kind, dims, .. }: &Product) -> bool {
    let is_wide = |channels: usize| match dims.groups {
        1 => channels >= MIN_CHANNELS,
        _ => channels.is_multiple_of(WORD_BITS),
    };
    let [inputs, outputs] = dims.group_channels();
    let sharing = if *kind == ProductKind::Forward { outputs } else { inputs };
    let is_linked = TRAINS || *kind != ProductKind::WeightGrad;
    is_linked && is_wide(inputs) && is_wide(outputs) && dims.taps() * sharing >= MIN_LINES
}

pub(super) fn prepare(product: &Product, request: &Request) -> Result<Box<dyn Routine>, Fault> {
    let useful = usize::try_from(product.macs() / MACS_PER_THREAD).unwrap_or(usize::MAX);
    let cpu = request.cpu.for_tasks(useful);
    Ok(match product.kind {
        ProductKind::WeightGrad if TRAINS => Box::new(LutWeightGrad::new(cpu, product)),
        _ => Box::new(LutConv::new(cpu, product, request)?),
    })
}

/// An estimate for equal tasks, in quarters of their unit. Threads never finish quite together.
fn finishing_time(tasks: usize, cost: u64, threads: usize) -> u64 {
    cost.saturating_mul(4 * tasks.div_ceil(threads) as u64 + u64::from(threads > 1))
}
