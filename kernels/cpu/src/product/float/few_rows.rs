//! One or two rows times integer codes, which are widened in registers and never stored.
//!
//! It adds the same terms in the same order as the macrokernel, so it gives the same bits.

use core::ops::Range;

use bitgrad_ir::DType;

use super::macrokernel::{LaneAxis, Left, SharedSums};
use super::matrix::{Matrix, Rows};
use super::microkernel::Vector;
use super::packing::RightBlock;
use super::problem::GemmProblem;

/// More rows repay widening a block into panels.
const MOST_ROWS: usize = 2;

/// Whether it takes a product of this many rows. A program without the `integer` family is spared
/// its code.
pub(super) fn applies(gemm: &GemmProblem, rows: usize) -> bool {
    cfg!(feature = "integer")
        && rows <= MOST_ROWS
        && gemm.operands[1].dtype.is_narrow_integer()
        && gemm.lanes == LaneAxis::Columns
        && !gemm.right_transposed
}

/// The fields mean what those of a [`Macrokernel`](super::macrokernel::Macrokernel) do.
pub(super) struct FewRows<'a> {
    pub left: Left<'a>,
    pub weights: Matrix<'a>,
    pub block: &'a RightBlock<'a>,
    pub sums: SharedSums<'a>,
    pub sum_rows: &'a [usize],
    pub accumulate: bool,
}

/// In tiles of `VECTORS` vectors, and then of one.
///
/// # Safety
/// The processor has `V`. No other thread uses the same sums.
#[inline(always)]
pub(super) unsafe fn multiply<V: Vector, const VECTORS: usize>(job: &FewRows) {
    let columns = job.block.columns.len();
    let bits = job.weights.dtype().bits();
    // A wide tile reads whole bytes.
    let is_aligned = (job.block.columns.start * bits).is_multiple_of(8);
    let wide = if is_aligned { columns - columns % (VECTORS * V::LANES) } else { 0 };
    macro_rules! with {
        ($dtype:expr) => {{
            tiles::<V, VECTORS>(job, $dtype, 0..wide);
            tiles::<V, 1>(job, $dtype, wide..columns);
        }};
    }
    // SAFETY: the caller's promise. Each arm is compiled for its own type.
    unsafe {
        match job.weights.dtype() {
            DType::I4 => with!(DType::I4),
            DType::U4 => with!(DType::U4),
            _ if bits == 2 => with!(DType::U2),
            _ => with!(DType::U8),
        }
    }
}

/// `dtype` is as [`Rows`] wants it.
///
/// # Safety
/// As for [`multiply`]. Tiles of several vectors are whole, and start on bytes.
#[inline(always)]
unsafe fn tiles<V: Vector, const VECTORS: usize>(job: &FewRows, dtype: DType, all: Range<usize>) {
    let FewRows { left: Left { values, rows, steps }, block, .. } = *job;
    for (&row, &sum_row) in rows.iter().zip(job.sum_rows) {
        for column in all.clone().step_by(VECTORS * V::LANES) {
            let count = (all.end - column).min(VECTORS * V::LANES);
            let first = block.columns.start + column;
            // SAFETY: the caller's promise. Each tap has a step for each of its rows.
            unsafe {
                let mut sums = [V::splat(0.0); VECTORS];
                for (&tap, steps) in block.taps.iter().zip(steps.chunks(block.depth.len())) {
                    let part = job.weights.skip_rows(tap).rows(block.depth.clone());
                    let mut rows = Rows::new(part.columns(first..first + count), dtype);
                    for &step in steps {
                        let x = V::splat(values[row + step]);
                        for (sum, weights) in sums.iter_mut().zip(rows.next::<V, VECTORS>()) {
                            *sum = x.mul_add(weights, *sum);
                        }
                    }
                }
                let to = job.sums.part(sum_row + column..sum_row + column + count).as_mut_ptr();
                for (vector, sum) in sums.into_iter().enumerate() {
                    let to = to.add(vector * V::LANES);
                    if VECTORS > 1 || count == V::LANES {
                        if job.accumulate { V::load(to).add(sum) } else { sum }.store(to);
                    } else {
                        if job.accumulate { V::load_first(to, count).add(sum) } else { sum }
                            .store_first(to, count);
                    }
                }
            }
        }
    }
}
