//! Cuts a GEMM into tasks.

use core::ops::Range;

use bitgrad_ir::WORD_BITS;

use super::im2col::MC;
use super::method::NC;
use super::problem::ConvProblem;
use crate::Cpu;

/// Every microkernel's MR divides this.
const MR_UNIT: usize = 8;

/// Very deep patches come in fewer rows, so that a block stays near this size.
const BLOCK_BYTES: usize = 64 << 10;

/// What it costs to finish one sum, in MACs.
const SUM_COST: u64 = 256;

/// A few microseconds, in MACs: less is not worth another thread.
const THREAD_COST: u64 = 4 << 20;

/// Spare tasks even out threads that start late.
const TASKS_PER_THREAD: usize = 4;

/// A grid of blocks, one task each.
pub(super) struct Partition {
    /// With no more threads than the work is worth.
    pub cpu: Cpu,
    rows: usize,
    columns: usize,
    row_blocks: usize,
    column_blocks: usize,
}

impl Partition {
    /// `depth_cost` is the time that one sum takes, in MACs of the fastest method.
    pub(super) fn new(
        cpu: Cpu,
        problem: &ConvProblem,
        patch_words: usize,
        depth_cost: u64,
    ) -> Self {
        let (rows, columns) = (problem.rows(), problem.columns);
        // Fewer rows than a tile wait for memory instead.
        let sums = rows.max(MR_UNIT) as u64 * columns.next_multiple_of(WORD_BITS) as u64;
        let worth = sums.saturating_mul(depth_cost + SUM_COST) / THREAD_COST;
        let cpu = cpu.with_threads(worth.min(cpu.threads() as u64) as usize);
        let wanted = if cpu.threads() > 1 { cpu.threads() * TASKS_PER_THREAD } else { 1 };

        let fitting = (BLOCK_BYTES / size_of::<u32>() / patch_words).clamp(MR_UNIT, MC);
        let row_blocks = rows.div_ceil(fitting / MR_UNIT * MR_UNIT);
        let (row_tiles, column_units) = (rows.div_ceil(MR_UNIT), columns.div_ceil(NC));
        // Each block of columns gathers the patches again, and each block of rows reads the weights
        // again. So columns are split until every thread has a block, and rows for spare tasks.
        let column_blocks =
            cpu.threads().div_ceil(row_blocks).max(wanted.div_ceil(row_tiles)).min(column_units);
        let row_blocks = row_blocks.max(wanted.div_ceil(column_blocks)).min(row_tiles);
        Self { cpu, rows, columns, row_blocks, column_blocks }
    }

    pub(super) fn tasks(&self) -> usize {
        self.row_blocks * self.column_blocks
    }

    /// No block has more.
    pub(super) fn block_rows(&self) -> usize {
        self.rows.div_ceil(MR_UNIT).div_ceil(self.row_blocks) * MR_UNIT
    }

    /// The rows and the columns of a task. Neighbouring tasks share their weights.
    pub(super) fn block(&self, task: usize) -> (Range<usize>, Range<usize>) {
        (
            part(self.rows, MR_UNIT, task % self.row_blocks, self.row_blocks),
            part(self.columns, NC, task / self.row_blocks, self.column_blocks),
        )
    }
}

/// One of `parts` nearly equal parts of `0..len`, which start on multiples of `unit`.
fn part(len: usize, unit: usize, index: usize, parts: usize) -> Range<usize> {
    let units = len.div_ceil(unit);
    // The longer parts come last, where the last unit may be short.
    let (least, shorter) = (units / parts, parts - units % parts);
    let start = |index: usize| (index * least + index.saturating_sub(shorter)) * unit;
    start(index)..start(index + 1).min(len)
}
