//! Cuts the GEMM into tasks, and says whether their rows repay making the tables.

use core::ops::Range;

use bitgrad_ir::WORD_BITS;

use super::{ConvProblem, Indices, NC, Patches, SPAN_BLOCKS, Totals, blocks};
use crate::Cpu;

/// More rows gain little, and their indices and totals leave the second-level cache.
const MAX_ROWS: usize = 1600;
const MAX_TASK_BYTES: usize = 640 << 10;

// Times in cycles, measured on a Zen 5.
/// For one block and NC columns: to make the tables, and for each row to look them up.
const TABULATE: f32 = 650.0;
const COUNT: f32 = 10.5;
/// To gather a block of one patch, and cut it into steps. Either method does that.
const INDEX: f32 = 4.0;
/// What the shuffles take for a word of a patch and 32 columns.
const SHUFFLE_WORD: f32 = 2.9;
/// Less is not worth another thread.
const THREAD: f32 = 12_000.0;

pub(super) struct Tiling {
    /// With no more threads than the work is worth.
    pub cpu: Cpu,
    /// Even, since rows are indexed in pairs. The last task may have fewer.
    pub task_rows: usize,
    /// How many tasks share the columns of the same rows.
    column_blocks: usize,
}

impl Tiling {
    /// The fastest tiling, unless the shuffles are faster still.
    pub fn if_faster(cpu: Cpu, problem: &ConvProblem, patches: &Patches) -> Option<Self> {
        let (rows, blocks) = (problem.rows(), blocks(problem));
        let words = problem.depth().div_ceil(WORD_BITS) * problem.columns.div_ceil(WORD_BITS);
        let shuffles = rows as f32 * (words as f32 * SHUFFLE_WORD + blocks as f32 * INDEX);
        let cpu = cpu.with_threads(cpu.threads().min((shuffles / THREAD) as usize));

        let row_bytes = patches.blocks() * size_of::<Indices>()
            + blocks.div_ceil(SPAN_BLOCKS) * size_of::<Totals>();
        let fewest = rows.div_ceil(MAX_ROWS.min(MAX_TASK_BYTES / row_bytes));
        let (mut best, mut least) = (None, shuffles / cpu.threads() as f32);
        for column_blocks in 1..=cpu.threads().min(problem.columns.div_ceil(NC)) {
            let row_blocks = fewest.next_multiple_of(cpu.threads() / column_blocks);
            let task_rows = rows.div_ceil(row_blocks).next_multiple_of(2);
            let tiling = Self { cpu, task_rows, column_blocks };
            let cycles = tiling.cycles(problem, patches);
            if cycles < least {
                (best, least) = (Some(tiling), cycles);
            }
        }
        best
    }

    /// An estimate, without the epilogue.
    fn cycles(&self, problem: &ConvProblem, patches: &Patches) -> f32 {
        let index = (patches.most(self.task_rows) * patches.blocks()) as f32 * INDEX;
        let blocks = problem.columns.div_ceil(NC).div_ceil(self.column_blocks) * blocks(problem);
        let task = index + blocks as f32 * (TABULATE + self.task_rows as f32 * COUNT);
        task * self.tasks(problem).div_ceil(self.cpu.threads()) as f32
    }

    pub fn tasks(&self, problem: &ConvProblem) -> usize {
        problem.rows().div_ceil(self.task_rows) * self.column_blocks
    }

    /// The rows and the columns of a task.
    pub fn task(&self, problem: &ConvProblem, index: usize) -> (Range<usize>, Range<usize>) {
        let (first, block) =
            (index / self.column_blocks * self.task_rows, index % self.column_blocks);
        let edge = |block: usize| {
            problem.columns.min(block * problem.columns.div_ceil(NC) / self.column_blocks * NC)
        };
        (first..problem.rows().min(first + self.task_rows), edge(block)..edge(block + 1))
    }
}
