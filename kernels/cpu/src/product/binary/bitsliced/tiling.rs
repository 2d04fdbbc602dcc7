//! Cuts the output into tiles, four to a task, and says whether that beats a GEMM.
//!
//! Each image is cut into *regions*, and each region into 1, 2 or 4 tiles side by side. The four
//! tiles of a task are walked in step, one in each field, so a table serves every tap.
//!
//! ```text
//! +-----------+    +-----+-----+    +--+--+--+--+
//! |     0     |    |  0  |  1  |    |  |  |  |  |
//! +-----------+    +-----+-----+    |0 |1 |2 |3 |
//! |    ...    |    |  2  |  3  |    |  |  |  |  |
//! +-----------+    +-----+-----+    +--+--+--+--+
//! ```

use alloc::vec::Vec;
use core::array::from_fn;
use core::ops::Range;

use bitgrad_ir::WORD_BITS;

use super::lookup::Lookup;
use super::microkernel::{MR, Position};
use super::schedule::Stretches;
use super::{ConvProblem, FIELDS, NC};
use crate::{Cpu, Extension};

/// Sums are kept in 16 bits, and so are the parities of a pixel, with six bits to spare.
const MAX_CHANNELS: usize = 8192;
const MAX_DEPTH: usize = i16::MAX as usize;

/// Bounds the column terms, of which each border has its own.
const MAX_AXIS_TAPS: usize = 16;

/// A task's tables stay in the second-level cache.
const TABLE_BYTES: usize = 384 << 10;

/// The positions whose sums go to the epilogue together.
const BLOCK_POSITIONS: usize = 56;

// Times in cycles, fitted to thirty shapes on a Zen 5.
/// For one position and one panel.
const LOOKUP: f32 = 1.1;
const SINGLE_LOOKUP: f32 = 0.4;
const PASS: f32 = 30.0;
const POSITION: f32 = 20.0;
/// To fetch a byte of the tables from the second-level cache, which each panel does.
const TABLE_FETCH: f32 = 0.9 / 64.0;
/// To build a byte of the tables, and for each input position besides.
const TABLE_BUILD: f32 = 3.0 / 64.0;
const INPUT: f32 = 20.0;
const SINK_CALL: f32 = 100.0;
/// A GEMM's time for a word of a patch and 32 columns, with `vpopcntd` and on AVX2's tables.
const GEMM_WORD: [f32; 2] = [1.8, 4.2];
/// To gather a patch, and each of its words besides if pixels do not end on words.
const GEMM_PATCH: f32 = 20.0;
const GEMM_UNALIGNED_WORD: f32 = 14.0;
/// Less is not worth another thread.
const THREAD: f32 = 6000.0;

#[derive(Clone, Copy)]
pub(super) struct Tiling {
    /// With no more threads than the work is worth.
    pub cpu: Cpu,
    /// Of a tile.
    pub height: usize,
    pub width: usize,
    /// The lines of a tile that are multiplied by one panel before the next.
    pub block_lines: usize,
    /// The tiles of a region.
    across: usize,
    /// How many tasks share the panels of the same tiles.
    column_blocks: usize,
}

/// A tile's first output. The image is past the batch where a task has no tile left.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub image: usize,
    pub y: usize,
    pub x: usize,
}

impl Tile {
    /// The output row at which one of its lines starts.
    pub fn row(&self, problem: &ConvProblem, line: usize) -> usize {
        (self.image * problem.axes[1].output + self.y + line) * problem.axes[2].output + self.x
    }
}

pub(super) struct Task {
    pub tiles: [Tile; FIELDS],
    pub panels: Range<usize>,
}

impl Tiling {
    /// The fastest tiling, unless a GEMM is faster still.
    pub fn if_faster<L: Lookup>(cpu: Cpu, problem: &ConvProblem) -> Option<Self> {
        let [outer, vertical, horizontal] = &problem.axes;
        let is_flat = (outer.input, outer.output, outer.taps) == (1, 1, 1) && !outer.has_padding();
        let fits = problem.group_inputs <= MAX_CHANNELS
            && problem.depth() <= MAX_DEPTH
            && vertical.taps.max(horizontal.taps) <= MAX_AXIS_TAPS;
        if problem.groups > 1 || !is_flat || !fits {
            return None;
        }
        let gemm = gemm_cycles(cpu, problem);
        let cpu = cpu.with_threads(cpu.threads().min((gemm / 2.0 / THREAD) as usize));

        let (mut best, mut least) = (None, gemm / cpu.threads() as f32);
        let column_blocks =
            (0..=cpu.threads().min(problem.columns.div_ceil(NC)).ilog2()).map(|n| 1 << n);
        for (across, column_blocks) in column_blocks.flat_map(|n| [(1, n), (2, n), (4, n)]) {
            for width in even_parts(horizontal.output.div_ceil(across), BLOCK_POSITIONS) {
                for height in even_parts(vertical.output, 64) {
                    let blocks = height.div_ceil((BLOCK_POSITIONS / width).max(1));
                    let block_lines = height.div_ceil(blocks);
                    let tiling = Self { cpu, height, width, block_lines, across, column_blocks };
                    if let Some(cycles) = tiling.cycles::<L>(problem).filter(|&own| own < least) {
                        (best, least) = (Some(tiling), cycles);
                    }
                }
            }
        }
        best
    }

    /// An estimate, without the epilogue. `None` if the tables are too large.
    fn cycles<L: Lookup>(&self, problem: &ConvProblem) -> Option<f32> {
        let inputs = self.input_width(problem).checked_mul(problem.axes[1].span(self.height))?;
        let groups = L::groups(problem);
        if inputs > TABLE_BYTES / (groups * size_of::<L::Table>()) {
            return None;
        }
        let stretches = Stretches::of::<L>(problem);
        let position = (problem.taps() * groups) as f32 * LOOKUP
            + stretches.singles() as f32 * SINGLE_LOOKUP
            + stretches.passes() as f32 * PASS
            + POSITION;
        let (whole, rest) = (self.height / self.block_lines, self.height % self.block_lines);
        let rounded = |lines: usize| (lines * self.width).next_multiple_of(MR);
        let positions = whole * rounded(self.block_lines) + rounded(rest);
        let is_whole = self.region_width() == problem.axes[2].output;
        let runs = if is_whole { self.height.div_ceil(self.block_lines) } else { self.height };
        let table_bytes = (inputs * groups * size_of::<L::Table>()) as f32;
        let panel = positions as f32 * position
            + table_bytes * TABLE_FETCH
            + (runs * FIELDS / self.across) as f32 * SINK_CALL;
        let panels = problem.columns.div_ceil(NC).div_ceil(self.column_blocks);
        let task = table_bytes * TABLE_BUILD + inputs as f32 * INPUT + panels as f32 * panel;
        Some(task * self.tasks(problem).div_ceil(self.cpu.threads()) as f32)
    }

    /// The positions in a line of the input under a tile.
    pub fn input_width(&self, problem: &ConvProblem) -> usize {
        problem.axes[2].span(self.width)
    }

    pub fn region_width(&self) -> usize {
        self.across * self.width
    }

    /// The regions down and across an image.
    fn regions(&self, problem: &ConvProblem) -> [usize; 2] {
        let [_, vertical, horizontal] = &problem.axes;
        [vertical.output.div_ceil(self.height), horizontal.output.div_ceil(self.region_width())]
    }

    pub fn tasks(&self, problem: &ConvProblem) -> usize {
        let [down, along] = self.regions(problem);
        (problem.batch * down * along).div_ceil(FIELDS / self.across) * self.column_blocks
    }

    pub fn task(&self, problem: &ConvProblem, index: usize) -> Task {
        let ([down, along], blocks) = (self.regions(problem), self.column_blocks);
        let tiles: [Tile; FIELDS] = from_fn(|field| {
            let tile = index / blocks * FIELDS + field;
            let (region, place) = (tile / self.across, tile % self.across);
            let x = region % along * self.region_width() + place * self.width;
            Tile { image: region / along / down, y: region / along % down * self.height, x }
        });
        let (panels, block) = (problem.columns.div_ceil(NC), index % blocks);
        let panels = block * panels / blocks..(block + 1) * panels / blocks;
        Task { tiles, panels }
    }

    /// Those of a block of this many lines. They go along bands of `MR` lines, so that most of
    /// a window's tables are still in the first-level cache.
    pub fn positions(&self, problem: &ConvProblem, lines: usize) -> Vec<Position> {
        let [_, vertical, horizontal] = &problem.axes;
        let position = |y: usize, x: usize| Position {
            input: (y * vertical.stride * self.input_width(problem) + x * horizontal.stride) as u32,
            output: (y * horizontal.output + x) as u32,
            row: (y * self.region_width() + x) as u32,
        };
        let band = |first: usize| {
            (0..self.width)
                .flat_map(move |x| (first..lines.min(first + MR)).map(move |y| position(y, x)))
        };
        (0..lines).step_by(MR).flat_map(band).collect()
    }

    /// Where each field's rows start among a block's sums, which lie region by region.
    pub fn field_rows(&self) -> [usize; FIELDS] {
        let region_rows = self.block_lines * self.region_width();
        from_fn(|field| field / self.across * region_rows + field % self.across * self.width)
    }

    /// Visits each run of a block's outputs that are neighbours, with its place among the sums.
    pub fn for_each_run(
        &self,
        problem: &ConvProblem,
        task: &Task,
        lines: Range<usize>,
        mut visit: impl FnMut(Range<usize>, usize),
    ) {
        let [_, height, width] = problem.axes.map(|axis| axis.output);
        let regions = task.tiles.iter().zip(self.field_rows()).step_by(self.across);
        for (tile, first) in regions.filter(|(tile, _)| tile.image < problem.batch) {
            let count = lines.len().min((height - tile.y).saturating_sub(lines.start));
            let start = tile.row(problem, lines.start);
            let (runs, len) = match self.region_width() == width {
                true => (count.min(1), count * width),
                false => (count, self.region_width().min(width - tile.x)),
            };
            for run in 0..runs {
                let start = start + run * width;
                visit(start..start + len, first + run * self.region_width());
            }
        }
    }
}

/// An estimate for one thread, without the epilogue.
fn gemm_cycles(cpu: Cpu, problem: &ConvProblem) -> f32 {
    let panel = GEMM_WORD[usize::from(!cpu.has(Extension::Vpopcntdq))];
    let is_aligned = problem.group_inputs.is_multiple_of(WORD_BITS) || problem.taps() == 1;
    let word = problem.columns.div_ceil(WORD_BITS) as f32 * panel
        + if is_aligned { 0.0 } else { GEMM_UNALIGNED_WORD };
    problem.rows() as f32 * (problem.depth().div_ceil(WORD_BITS) as f32 * word + GEMM_PATCH)
}

/// Sizes that cut `len` into nearly equal parts, from `most` or less down to 1.
fn even_parts(len: usize, most: usize) -> impl Iterator<Item = usize> {
    let even = move |limit: usize| len.div_ceil(len.div_ceil(limit));
    // Each is at least an eighth smaller than the last, so that few are tried.
    core::iter::successors(Some(even(most)), move |&last| (last > 1).then(|| even(last * 7 / 8)))
}
