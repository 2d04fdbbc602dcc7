//! GEMM TN, where K runs over positions: the weight gradient, and `Matmul` of a transposed left
//! operand.
//!
//! A task owns a block of channels and a block of columns, and adds up one region after another. A
//! small result has too few such blocks, so it splits K: runs of regions make partial results,
//! which are then added in order. Regions and splits depend on the shapes alone.

use super::blocking::{Blocking, Threads};
use super::im2col::{Im2col, LeftBlock};
use super::macrokernel::{Left, MR, Macrokernel, SharedSums};
use super::packing::{Packer, RightBlock};
use super::problem::GemmProblem;
use crate::product::sums::reduce_splits;
use crate::product::tasks::{block, unravel};
use crate::routine::Routine;
use crate::scratch::Carver;
use crate::{Cpu, Fault};

/// KC: the most positions in a region.
const KC_POSITIONS: usize = 192;
/// Splits are added until there are this many tasks, or until their sums take this many floats.
const MAX_SPLITS: usize = 64;
const MAX_SPLIT_SUMS: usize = 512 << 10;
/// Threads are not given fewer terms than this.
const MIN_MC: usize = 8 * MR;
/// The sums that one task adds up across the splits.
const REDUCED_SUMS: usize = 2048;

pub(super) struct GemmTn {
    gemm: GemmProblem,
    threads: Threads,
    blocking: Blocking,
    splits: usize,
    split_regions: usize,
    thread_scratch: usize,
}

impl GemmTn {
    pub fn new(gemm: GemmProblem, cpu: Cpu) -> Self {
        let threads = Threads::new(&gemm, cpu);
        let mut blocking = Blocking::new(&gemm, |_| KC_POSITIONS);
        let blocks = |blocking: &Blocking| {
            gemm.matrices * blocking.channel_blocks(&gemm) * blocking.column_blocks(&gemm)
        };
        let splits = (MAX_SPLITS / blocks(&blocking)).min(MAX_SPLIT_SUMS / result_len(&gemm));
        let split_regions = blocking.regions.count().div_ceil(splits.max(1)).max(2);
        let splits = blocking.regions.count().div_ceil(split_regions);
        while splits * blocks(&blocking) < threads.tasks() {
            let can_halve = blocking.channels > 1 && blocking.terms() >= 2 * MIN_MC;
            let by_columns = !can_halve || blocking.terms() < blocking.columns;
            if !(by_columns && blocking.shrink_columns(&gemm)) {
                if !can_halve {
                    break;
                }
                blocking.channels = blocking.channels.div_ceil(2);
            }
        }
        let mut routine =
            Self { gemm, threads, blocking, splits, split_regions, thread_scratch: 0 };
        routine.thread_scratch = Carver::measure(|carver| routine.carve(carver));
        routine
    }

    fn carve<'a>(&self, carver: &mut Carver<'a>) -> (Im2col<'a>, Packer<'a>, &'a mut [usize]) {
        let Self { gemm, blocking, .. } = self;
        (
            Im2col::new(gemm, &blocking.largest(), carver),
            Packer::new(gemm, [1, blocking.regions.size(), blocking.columns], carver),
            carver.take(blocking.terms()),
        )
    }

    /// The sums of all splits but the first, which goes straight to the result.
    fn carve_splits<'a>(&self, carver: &mut Carver<'a>) -> &'a mut [f32] {
        carver.take((self.splits - 1) * result_len(&self.gemm))
    }

    fn multiply(
        &self,
        operands: &[&[u8]],
        result: &mut [f32],
        later_splits: &mut [f32],
        scratch: &mut [u8],
    ) {
        let Self { gemm, blocking, .. } = self;
        let (len, width, phase) = (result.len(), gemm.columns(), &blocking.phase);
        let (result, later_splits) = (SharedSums::new(result), SharedSums::new(later_splits));
        let counts = [
            gemm.matrices,
            self.splits,
            blocking.column_blocks(gemm),
            blocking.channel_blocks(gemm),
        ];
        self.threads.at_hand().for_each(counts.iter().product(), scratch, &|index, scratch| {
            let (mut im2col, mut packer, sum_rows) = self.carve(&mut Carver::new(scratch));
            let [matrix, split, columns, channels] = unravel(index, counts);
            let [x, dy] = gemm.factors(operands, matrix);
            let channels = block(channels, blocking.channels, gemm.group_channels);
            let regions = block(split, self.split_regions, blocking.regions.count());
            let sums = if split == 0 { result } else { later_splits.skip((split - 1) * len) };
            let sums = sums.skip(matrix * (len / gemm.matrices) + channels.start * width);
            let rows = phase.taps.scaled(gemm.group_channels * width).with_channels(width);
            for columns in gemm.runs(block(columns, blocking.columns, width)) {
                for index in regions.clone() {
                    let region = blocking.regions.get(index, phase.positions());
                    let first = phase.rows.at(region.start).first;
                    let right_block = RightBlock {
                        taps: &[0],
                        depth: first..first + region.len(),
                        columns: columns.clone(),
                    };
                    let part = LeftBlock {
                        maps: &phase.maps,
                        region,
                        channels: channels.clone(),
                        columns: columns.clone(),
                    };
                    let sum_rows = &*rows.list(part.term_counts(gemm), sum_rows);
                    let left = im2col.gather(gemm, x, &part);
                    let call = Macrokernel {
                        lanes: gemm.lanes,
                        left: Left { values: left.values, rows: left.terms, steps: left.positions },
                        right: packer.get(gemm, dy, &right_block, sum_rows.len()),
                        sums: sums.skip(columns.start),
                        sum_rows,
                        columns: columns.len(),
                        accumulate: index > regions.start,
                    };
                    // SAFETY: the tables come from grids, and tasks own disjoint sums.
                    unsafe { call.run(gemm.kernels) };
                }
            }
        });
    }
}

fn result_len(gemm: &GemmProblem) -> usize {
    gemm.matrices * gemm.taps * gemm.group_channels * gemm.columns()
}

impl Routine for GemmTn {
    fn name(&self) -> &'static str {
        self.gemm.name()
    }

    fn scratch_bytes(&self) -> usize {
        Carver::measure(|carver| self.carve_splits(carver))
            + self.threads.scratch(self.thread_scratch)
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let (mut carver, result) = (Carver::new(scratch), bytemuck::cast_slice_mut(results[0]));
        let later_splits = self.carve_splits(&mut carver);
        let scratch = carver.take(self.threads.scratch(self.thread_scratch));
        self.multiply(operands, result, later_splits, scratch);
        reduce_splits(self.threads.at_hand(), REDUCED_SUMS, result, later_splits);
        Ok(())
    }
}
