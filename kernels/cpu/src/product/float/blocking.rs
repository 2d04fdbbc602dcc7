//! MC, NC and KC: the sizes of blocks, for caches and for threads.

use super::im2col::{Im2col, LeftBlock};
use super::macrokernel::LaneAxis;
use super::problem::GemmProblem;
use super::windows::{Region, Regions, Subconv};
use crate::Cpu;

/// The most terms in a block, unless the taps alone are more. With `NC`, a block of the
/// right factor stays in a second-level cache.
const KC: usize = 384;
const NC: usize = 256;
/// Sums over this many terms of a matrix take them at once, in half the columns, and so are loaded
/// and stored half as often.
const KC_DEEP: usize = 512;
/// The most floats of staged cells.
const MAX_STAGED: usize = 72 << 10;
/// The vector multiply-adds that are worth another thread, and another task on the same thread.
const THREAD_WORK: usize = 16 << 10;
const TASK_WORK: usize = 64 << 10;
/// A depthwise multiply-add loads a vector of its own, and takes as long as this many others.
const DEPTHWISE_COST: usize = 4;
/// Enough tasks for the threads to finish at about the same time.
const TASKS_PER_THREAD: usize = 4;

/// The largest block of a product.
pub(super) struct Blocking {
    pub phase: Subconv,
    pub regions: Regions,
    /// Channels within a group. A block has all taps of these.
    pub channels: usize,
    pub columns: usize,
}

impl Blocking {
    /// What suits the caches, with `positions(columns)` positions at most. The channels and the
    /// columns depend on the weights' shape alone.
    pub fn new(gemm: &GemmProblem, positions: impl FnOnce(usize) -> usize) -> Self {
        let phase = gemm.windows.largest_phase();
        // A step of a dot product takes several terms, so its blocks are deeper and narrower.
        let deeper = if gemm.lanes == LaneAxis::Terms { 4 } else { 1 };
        let fitting = (deeper * KC / phase.tap_count()).max(1);
        let is_deep = gemm.lanes == LaneAxis::Columns
            && !gemm.left_transposed
            && gemm.taps == 1
            && gemm.group_channels >= KC_DEEP;
        let channels = match gemm.group_channels {
            _ if is_deep => KC_DEEP,
            all if all <= fitting => all,
            _ if gemm.lanes == LaneAxis::Terms => (1 << fitting.ilog2()).max(gemm.kernels.lanes()),
            _ => 1 << fitting.ilog2(),
        };
        let narrower = if is_deep { 2 } else { deeper };
        let limit = NC / if gemm.lanes == LaneAxis::Groups { channels } else { narrower };
        let columns = even_columns(gemm, gemm.columns().div_ceil(limit));
        let regions = Regions::new(phase.positions(), positions(columns));
        let mut blocking = Self { phase, regions, channels, columns };
        while Im2col::floats(gemm, &blocking.largest()) > MAX_STAGED && blocking.regions.size() > 1
        {
            blocking.shrink_regions();
        }
        blocking
    }

    pub fn largest(&self) -> LeftBlock<'_> {
        let region = Region { start: [0; _], counts: self.regions.shape };
        LeftBlock {
            maps: &self.phase.maps,
            region,
            channels: 0..self.channels,
            columns: 0..self.columns,
        }
    }

    pub fn terms(&self) -> usize {
        self.phase.tap_count() * self.channels
    }

    pub fn column_blocks(&self, gemm: &GemmProblem) -> usize {
        gemm.columns().div_ceil(self.columns)
    }

    pub fn channel_blocks(&self, gemm: &GemmProblem) -> usize {
        gemm.group_channels.div_ceil(self.channels)
    }

    pub fn shrink_regions(&mut self) {
        self.regions = Regions::new(self.phase.positions(), self.regions.size().div_ceil(2));
    }

    /// Returns whether it could.
    pub fn shrink_columns(&mut self, gemm: &GemmProblem) -> bool {
        let narrower = even_columns(gemm, 2 * self.column_blocks(gemm));
        narrower < core::mem::replace(&mut self.columns, narrower)
    }
}

/// The width that cuts the columns into about this many blocks of whole panels and whole words.
fn even_columns(gemm: &GemmProblem, blocks: usize) -> usize {
    let unit = gemm.kernels.nr().max(bitgrad_ir::WORD_BITS);
    gemm.columns().div_ceil(blocks).next_multiple_of(unit).min(gemm.columns())
}

/// The threads that a product can keep busy.
pub(super) struct Threads {
    cpu: Cpu,
    /// In vector multiply-adds.
    work: usize,
}

impl Threads {
    pub fn new(gemm: &GemmProblem, cpu: Cpu) -> Self {
        // Fewer rows take about as long as these: the time goes into reading the right factor.
        let rows = (gemm.matrices * gemm.windows.result_rows()).max(8);
        let vectors = gemm.columns().div_ceil(gemm.kernels.lanes());
        let cost = if gemm.lanes == LaneAxis::Groups { DEPTHWISE_COST } else { 1 };
        let sizes = [gemm.taps, gemm.group_channels, vectors, cost];
        let work = sizes.into_iter().fold(rows, usize::saturating_mul);
        Self { cpu: cpu.for_tasks(work / THREAD_WORK), work }
    }

    /// The tasks to aim for.
    pub fn tasks(&self) -> usize {
        match self.cpu.threads() {
            1 => 1,
            threads => threads * (self.work / threads / TASK_WORK).clamp(1, TASKS_PER_THREAD),
        }
    }

    pub fn scratch(&self, bytes_each: usize) -> usize {
        self.cpu.scratch_for_threads(bytes_each)
    }

    /// Those to use in this run: a small product does not wake a pool.
    pub fn at_hand(&self) -> Cpu {
        self.cpu.for_elements(self.work)
    }
}
