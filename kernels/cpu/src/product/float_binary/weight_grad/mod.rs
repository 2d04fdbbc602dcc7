//! Binary inputs times float gradients: the gradient of a convolution's weights.
//!
//! Output channels lie in the lanes. Each K block tabulates the gradients of 64 output positions,
//! and adds them to the row of every tap and input channel.

mod packing;

use core::array::from_fn;
use core::ops::Range;

use bitgrad_ir::{ConvDims, DType, Fill, Product};
use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::floats::Floats;
use super::microkernel::{KC, LANES, Line, LutKernels, Tables};
use super::{MAX_LINES, finishing_time};
use crate::parallel::Disjoint;
use crate::prefetch::prefetch;
use crate::product::sums::reduce_splits;
use crate::product::tasks::{block, unravel};
use crate::routine::Routine;
use crate::scratch::Carver;
use crate::{Cpu, Fault};
use packing::{BlockWindows, PackedInput};

/// A result with fewer elements than this cannot keep many cores busy, so it splits K, and adds
/// the partial results up last.
const WIDE_RESULT: usize = 300_000;

/// The fewest K blocks of a split.
const MIN_SPLIT: usize = 16;

/// The rows that are added to between two prefetches.
const RUN: usize = 64;

/// The elements that one task adds the splits of.
const REDUCED_SUMS: usize = 1 << 13;

/// Costs, in units of adding one K block to one line: staging and tabulating a K block; placing its
/// windows. Reading a run of signs costs one for so many rows.
const TABULATE_COST: usize = 90;
const WINDOWS_COST: usize = 40;
const ROWS_PER_COST: usize = 8;

pub(super) struct LutWeightGrad {
    cpu: Cpu,
    kernels: LutKernels,
    dtype: DType,
    dims: ConvDims,
    packed: PackedInput,
    /// The channels of one group.
    inputs: usize,
    outputs: usize,
    /// The K blocks of one split. Unlike the blocks, it shapes the result, so threads play no part.
    split: usize,
    /// A task's rows, and its columns in strips of one line.
    block: [usize; 2],
}

/// One block of one split's result.
struct GradTask {
    split: usize,
    group: usize,
    rows: Range<usize>,
    taps: Range<usize>,
    /// Among all output channels.
    columns: Range<usize>,
}

/// One thread's scratch.
struct GradScratch<'a> {
    tables: &'a mut [Tables],
    terms: &'a mut [[Line; KC]],
    signs: &'a mut [u64],
    padding: &'a mut [u64],
    windows: BlockWindows<'a>,
    sums: Accumulators<'a>,
}

/// What a task adds up.
struct Accumulators<'a> {
    /// `[strip, row]`.
    lines: &'a mut [Line],
    /// `[strip, tap]`: zeros in the padding count as +1 at first, which adds this much.
    excess: &'a mut [Line],
    /// For each tap: not zero once it has been inside the input.
    inside: &'a mut [u64],
}

impl LutWeightGrad {
    pub fn new(cpu: Cpu, product: &Product) -> Self {
        let (dims, [_, dtype]) = (product.dims, product.dtypes());
        let [inputs, outputs] = dims.group_channels();
        let k_blocks = dims.output_rows().div_ceil(KC);
        let splits = (WIDE_RESULT / (dims.depth() * dims.out_channels)).min(k_blocks / MIN_SPLIT);
        let mut this = Self {
            cpu,
            kernels: LutKernels::new(cpu),
            dtype,
            dims,
            packed: PackedInput::new(dims),
            inputs,
            outputs,
            split: k_blocks.div_ceil(1 << splits.max(1).ilog2()),
            block: [1, 1],
        };
        this.block = this.best_block();
        this
    }

    /// The block that is estimated to finish first.
    fn best_block(&self) -> [usize; 2] {
        let (rows, strips) = (self.dims.depth(), self.outputs.div_ceil(LANES));
        let candidates = [16, 8, 4, 2, 1].into_iter().flat_map(|most| {
            let block_strips = strips.div_ceil(strips.div_ceil(most));
            let fewest = rows.div_ceil(MAX_LINES / block_strips);
            [1, 2, 3, 4, 8]
                .map(|factor| [rows.div_ceil(fewest * factor).next_multiple_of(8), block_strips])
        });
        let cost = |&[block_rows, block_strips]: &[usize; 2]| {
            let blocks = rows.div_ceil(block_rows) * strips.div_ceil(block_strips);
            let k_block = WINDOWS_COST
                + self.packed.runs() * block_rows / ROWS_PER_COST
                + block_strips * (TABULATE_COST + block_rows);
            finishing_time(
                self.splits() * self.dims.groups * blocks,
                k_block as u64,
                self.cpu.threads(),
            )
        };
        candidates.min_by_key(cost).unwrap_or(self.block)
    }

    fn k_blocks(&self) -> usize {
        self.dims.output_rows().div_ceil(KC)
    }

    fn splits(&self) -> usize {
        self.k_blocks().div_ceil(self.split)
    }

    fn result_len(&self) -> usize {
        self.dims.depth() * self.dims.out_channels
    }

    fn task_counts(&self) -> [usize; 4] {
        let [rows, strips] = self.block;
        [
            self.splits(),
            self.dims.groups,
            self.dims.depth().div_ceil(rows),
            self.outputs.div_ceil(strips * LANES),
        ]
    }

    fn task(&self, index: usize) -> GradTask {
        let [split, group, rows, columns] = unravel(index, self.task_counts());
        let rows = block(rows, self.block[0], self.dims.depth());
        let taps = rows.start / self.inputs..rows.end.div_ceil(self.inputs);
        let columns = block(columns, self.block[1] * LANES, self.outputs);
        let columns = group * self.outputs + columns.start..group * self.outputs + columns.end;
        GradTask { split, group, rows, taps, columns }
    }

    /// For each of a task's taps: its first input channel there, and its rows within the task.
    fn tap_rows(&self, task: &GradTask) -> impl Iterator<Item = (usize, usize, Range<usize>)> {
        task.taps.clone().map(|tap| {
            let rows = block(tap, self.inputs, task.rows.end);
            let start = rows.start.max(task.rows.start);
            let channel = task.group * self.inputs + start - rows.start;
            (tap, channel, start - task.rows.start..rows.end - task.rows.start)
        })
    }

    /// Where a task's columns start in a row of the result, or of the gradients.
    fn start(&self, task: &GradTask, row: usize) -> usize {
        row * self.dims.out_channels + task.columns.start
    }

    /// The packed input, and the results of the splits after the first.
    fn shared<'a>(&self, carver: &mut Carver<'a>) -> (&'a mut [u64], &'a mut [f32]) {
        (carver.take(self.packed.len()), carver.take((self.splits() - 1) * self.result_len()))
    }

    fn thread_scratch<'a>(
        &'a self,
        [rows, taps, strips]: [usize; 3],
        carver: &mut Carver<'a>,
    ) -> GradScratch<'a> {
        GradScratch {
            tables: carver.take(1),
            terms: carver.take(1),
            signs: carver.take(rows),
            padding: carver.take(taps),
            windows: BlockWindows::new(&self.packed, carver),
            sums: Accumulators {
                lines: carver.take_zeros(strips * rows),
                excess: carver.take_zeros(strips * taps),
                inside: carver.take_zeros(taps),
            },
        }
    }

    /// Adds up a task's K blocks. `result` is where the sums will go, and is only prefetched.
    fn sum<'a>(
        &'a self,
        task: &GradTask,
        x: &[u64],
        dy: Floats,
        result: *const f32,
        scratch: &'a mut [u8],
    ) -> Accumulators<'a> {
        let (rows, taps, width) = (task.rows.len(), task.taps.len(), task.columns.len());
        let strips = width.div_ceil(LANES);
        let GradScratch { tables, terms, signs, padding, mut windows, sums } =
            self.thread_scratch([rows, taps, strips], &mut Carver::new(scratch));
        let (tables, terms) = (&mut tables[0], &mut terms[0]);

        let k_blocks = block(task.split, self.split, self.k_blocks());
        for k_block in k_blocks.clone() {
            let positions = block(k_block, KC, self.dims.output_rows());
            let depth = positions.len();
            windows.place(positions.clone());
            for (index, (tap, channel, rows)) in self.tap_rows(task).enumerate() {
                padding[index] = windows.read(self.kernels, x, tap, channel, &mut signs[rows]);
                sums.inside[index] |= !padding[index] << (KC - depth);
            }

            // Between runs of additions, ask for what follows this K block, a little at a time.
            let is_last = k_block + 1 == k_blocks.end;
            let mut ahead =
                if is_last { task.rows.clone() } else { positions.end..positions.end + KC };
            let portion = ahead.len().div_ceil(strips * rows.div_ceil(RUN));
            let mut look_ahead = || {
                for start in ahead.by_ref().take(portion).map(|row| self.start(task, row)) {
                    if is_last {
                        prefetch(result.wrapping_add(start), width)
                    } else {
                        dy.prefetch(start, width)
                    }
                }
            };

            terms[depth..].fill([0.0; LANES]);
            for (strip, lines) in sums.lines.chunks_exact_mut(rows).enumerate() {
                let columns = block(strip, LANES, width);
                let (start, step) =
                    (self.start(task, positions.start) + columns.start, self.dims.out_channels);
                dy.read_lines(self.kernels, start, step, columns.len(), &mut terms[..depth]);
                for sweep in self.kernels.sweeps(depth) {
                    self.kernels.tabulate(terms, sweep, tables);
                    for (signs, lines) in signs.chunks(RUN).zip(lines.chunks_mut(RUN)) {
                        look_ahead();
                        self.kernels.accumulate(tables, sweep, signs, lines);
                    }
                }
                if self.dims.fill == Fill::Zero {
                    for (&padding, excess) in padding.iter().zip(&mut sums.excess[strip * taps..]) {
                        add_chosen(terms, padding, excess);
                    }
                }
            }
        }
        sums
    }

    fn remove_excess(&self, task: &GradTask, sums: &mut Accumulators) {
        let strips = sums.lines.chunks_exact_mut(task.rows.len());
        for (lines, excess) in strips.zip(sums.excess.chunks_exact(task.taps.len())) {
            for (index, (_, _, rows)) in self.tap_rows(task).enumerate() {
                // A tap that saw only zeros gives exactly zero, or NaN after an overflow.
                let excess =
                    if sums.inside[index] == 0 { lines[rows.start] } else { excess[index] };
                if excess != [0.0; LANES] {
                    for line in &mut lines[rows] {
                        *line = from_fn(|lane| line[lane] - excess[lane]);
                    }
                }
            }
        }
    }
}

/// Adds the terms whose bit is set.
fn add_chosen(terms: &[Line; KC], mut chosen: u64, sum: &mut Line) {
    let mut total = Line::zeroed();
    while chosen != 0 {
        let term = &terms[chosen.trailing_zeros() as usize];
        total = from_fn(|lane| total[lane] + term[lane]);
        chosen &= chosen - 1;
    }
    *sum = from_fn(|lane| sum[lane] + total[lane]);
}

impl Routine for LutWeightGrad {
    fn name(&self) -> &'static str {
        self.kernels.name()
    }

    fn scratch_bytes(&self) -> usize {
        let [rows, strips] = self.block;
        let taps = rows.div_ceil(self.inputs) + 1;
        let own = Carver::measure(|carver| self.thread_scratch([rows, taps, strips], carver));
        Carver::measure(|carver| self.shared(carver))
            .saturating_add(self.cpu.scratch_for_threads(own))
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let (dy, len) = (Floats::new(self.cpu, self.dtype, operands[1]), self.result_len());
        let (first, mut carver) = (cast_slice_mut::<u8, f32>(results[0]), Carver::new(scratch));
        let ((x, later), scratch) = (self.shared(&mut carver), carver.rest());
        self.cpu.in_pool(|| {
            self.packed.pack(self.cpu, cast_slice(operands[0]), x);
            let splits = [Disjoint::new(first), Disjoint::new(later)];
            self.cpu.for_each(self.task_counts().iter().product(), scratch, &|index, scratch| {
                let task = self.task(index);
                let (result, origin) =
                    (&splits[task.split.min(1)], task.split.saturating_sub(1) * len);
                let mut sums = self.sum(&task, x, dy, result.start().wrapping_add(origin), scratch);
                if self.dims.fill == Fill::Zero {
                    self.remove_excess(&task, &mut sums);
                }
                for (index, row) in task.rows.clone().enumerate() {
                    let start = origin + self.start(&task, row);
                    // SAFETY: the tasks of one split have their own rows, or their own columns.
                    let target = unsafe { result.part(start..start + task.columns.len()) };
                    self.kernels.copy_row(
                        sums.lines[index..].as_flattened(),
                        task.rows.len() * LANES,
                        target,
                    );
                }
            });
            reduce_splits(self.cpu, REDUCED_SUMS, first, later);
        });
        Ok(())
    }
}
