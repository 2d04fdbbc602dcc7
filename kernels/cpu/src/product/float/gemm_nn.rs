//! GEMM NN and NT, where K runs over taps and channels: convolution, its input gradient, and
//! `Matmul`.
//!
//! A task owns a region and a block of columns, and adds up one block of channels after another.

use alloc::vec::Vec;
use core::array::from_fn;
use core::ops::Range;

use bitgrad_ir::DType;

use super::blocking::{Blocking, Threads};
use super::few_rows::{self, FewRows};
use super::im2col::{Im2col, LeftBlock};
use super::macrokernel::{LaneAxis, Left, MR, Macrokernel, Right, SharedSums};
use super::matrix::Matrix;
use super::packing::{self, Packer, RightBlock};
use super::problem::GemmProblem;
use super::windows::{Grid, Region, Subconv};
use crate::map::Epilogue;
use crate::product::Sums;
use crate::product::tasks::{block, unravel};
use crate::routine::Routine;
use crate::scratch::Carver;
use crate::{Buffer, Cpu, Fault, SharedBuffer};

/// A task's sums stay in the caches while the blocks of channels pass. Those that wait for an
/// epilogue come on top of the result, so they get less memory.
const MAX_SUMS: usize = 256 << 10;
const MAX_EPILOGUE_SUMS: usize = 32 << 10;
/// MC, the limit on a region, lies between these. It takes the first to repay packing the weights.
const MC_LIMITS: (usize, usize) = (256, 1024);
/// Threads are not given regions smaller than this.
const MIN_MC: usize = 4 * MR;

pub(super) struct GemmNn {
    gemm: GemmProblem,
    threads: Threads,
    blocking: Blocking,
    epilogue: Option<Epilogue>,
    /// Constant weights: for each block of channels, the panels of all columns.
    packed: Option<SharedBuffer>,
    thread_scratch: usize,
}

/// One thread's scratch.
struct NnScratch<'a> {
    im2col: Im2col<'a>,
    packer: Packer<'a>,
    taps: &'a mut [usize],
    sum_rows: &'a mut [usize],
}

impl GemmNn {
    pub fn new(
        gemm: GemmProblem,
        cpu: Cpu,
        weights: Option<&[u8]>,
        epilogue: Option<Epilogue>,
    ) -> Result<Self, Fault> {
        let threads = Threads::new(&gemm, cpu);
        let sums = if epilogue.is_some() { MAX_EPILOGUE_SUMS } else { MAX_SUMS };
        let mut blocking =
            Blocking::new(&gemm, |columns| (sums / columns).clamp(MC_LIMITS.0, MC_LIMITS.1));
        while gemm.matrices * blocking.regions.count() * blocking.column_blocks(&gemm)
            < threads.tasks()
        {
            // Each region packs its weights again, which costs more than staging again, unless the
            // groups are narrow and the weights few.
            let positions = blocking.regions.size();
            let costly_columns = if gemm.lanes == LaneAxis::Groups { 0 } else { blocking.columns };
            let by_columns = positions < 2 * costly_columns.max(MIN_MC);
            if !(by_columns && blocking.shrink_columns(&gemm)) {
                if positions < 2 * MIN_MC {
                    break;
                }
                blocking.shrink_regions();
            }
        }

        let mut routine =
            Self { gemm, threads, blocking, epilogue, packed: None, thread_scratch: 0 };
        routine.packed = routine.pack_constant(weights)?.map(Buffer::shared);
        routine.thread_scratch = Carver::measure(|carver| routine.carve(carver));
        Ok(routine)
    }

    /// Narrower types are left as they are: they were chosen to take less memory.
    fn pack_constant(&self, weights: Option<&[u8]>) -> Result<Option<Buffer>, Fault> {
        let Self { gemm, blocking, .. } = self;
        let is_plain = gemm.groups == 1
            && gemm.matrices == 1
            && !gemm.right_transposed
            && gemm.lanes == LaneAxis::Columns;
        let Some(weights) = weights.filter(|_| is_plain && gemm.operands[1].dtype == DType::F32)
        else {
            return Ok(None);
        };
        let (weights, depth) = (Matrix::new(&gemm.operands[1], weights), gemm.group_channels);
        let mut packed = Buffer::zeroed(self.packed_start(depth) * size_of::<f32>())?;
        let taps: Vec<usize> = (0..gemm.taps).map(|tap| tap * depth).collect();
        for index in 0..blocking.channel_blocks(gemm) {
            let depth = block(index, blocking.channels, depth);
            let to = &mut bytemuck::cast_slice_mut(&mut packed)[self.packed_start(depth.start)..];
            packing::pack(
                gemm,
                weights,
                &RightBlock { taps: &taps, depth, columns: 0..gemm.columns() },
                to,
            );
        }
        Ok(Some(packed))
    }

    /// Where the packed weights of the block that starts at this channel lie.
    fn packed_start(&self, channel: usize) -> usize {
        let gemm = &self.gemm;
        channel * gemm.taps * gemm.columns().next_multiple_of(gemm.kernels.nr())
    }

    fn constant_panels(&self, right_block: &RightBlock) -> Option<Right<'_>> {
        let (packed, rows) = (self.packed.as_ref()?, self.gemm.taps * right_block.depth.len());
        let start = self.packed_start(right_block.depth.start) + right_block.columns.start * rows;
        Some(packing::packed(&self.gemm, &bytemuck::cast_slice(packed)[start..], rows))
    }

    /// The GEMM's own scratch, and the sums and scratch of the epilogue.
    fn carve<'a>(&self, carver: &mut Carver<'a>) -> (NnScratch<'a>, &'a mut [f32], &'a mut [u8]) {
        let Self { gemm, blocking, epilogue, .. } = self;
        let taps = if self.packed.is_some() { 0 } else { blocking.phase.tap_count() };
        let own = NnScratch {
            im2col: Im2col::new(gemm, &blocking.largest(), carver),
            packer: Packer::new(gemm, [taps, blocking.channels, blocking.columns], carver),
            taps: carver.take(blocking.phase.tap_count()),
            sum_rows: carver.take(blocking.regions.size()),
        };
        let sums = epilogue.as_ref().map_or(0, |_| blocking.regions.size() * blocking.columns);
        (own, carver.take(sums), carver.take(epilogue.as_ref().map_or(0, Epilogue::scratch_bytes)))
    }

    /// Writes a region's sums for these columns. `rows` says where each position's first one goes.
    ///
    /// # Safety
    /// No other thread uses these sums.
    unsafe fn multiply(&self, task: &NnTask, own: &mut NnScratch, sums: SharedSums, rows: Grid) {
        let (Self { gemm, blocking, .. }, &NnTask { x, weights, phase, region, .. }) = (self, task);
        let rows_per_tap =
            if gemm.right_transposed { gemm.group_columns } else { gemm.group_channels };
        let taps = phase.taps.scaled(rows_per_tap).list(phase.maps.map(|map| map.taps), own.taps);
        if gemm.windows.backward {
            taps.reverse();
        }
        if taps.is_empty() {
            for &row in &*rows.list(region.counts, own.sum_rows) {
                // SAFETY: the caller owns the sums.
                unsafe { sums.part(row..row + task.columns.len()) }.fill(0.0);
            }
            return;
        }
        for columns in gemm.runs(task.columns.clone()) {
            for index in 0..blocking.channel_blocks(gemm) {
                let depth = block(index, blocking.channels, gemm.group_channels);
                let right_block = RightBlock { taps, depth, columns: columns.clone() };
                let right = (!few_rows::applies(gemm, region.len())).then(|| {
                    self.constant_panels(&right_block).unwrap_or_else(|| {
                        own.packer.get(gemm, weights, &right_block, region.len())
                    })
                });
                let part = LeftBlock {
                    maps: &phase.maps,
                    region,
                    channels: right_block.depth.clone(),
                    columns: columns.clone(),
                };
                for piece in part.pieces(gemm) {
                    let left =
                        own.im2col.gather(gemm, x, &LeftBlock { region: piece, ..part.clone() });
                    let left =
                        Left { values: left.values, rows: left.positions, steps: left.terms };
                    let corner = from_fn(|a| piece.start[a] - region.start[a]);
                    let sum_rows = &*rows.at(corner).list(piece.counts, own.sum_rows);
                    let (sums, accumulate) =
                        (sums.skip(columns.start - task.columns.start), index > 0);
                    let Some(right) = right else {
                        let block = &right_block;
                        let job = FewRows { left, weights, block, sums, sum_rows, accumulate };
                        // SAFETY: it applies, and the caller owns the sums.
                        unsafe { gemm.kernels.few_rows(&job) };
                        continue;
                    };
                    let (lanes, columns) = (gemm.lanes, columns.len());
                    let call =
                        Macrokernel { lanes, left, right, sums, sum_rows, columns, accumulate };
                    // SAFETY: the tables come from grids, and the caller owns the sums.
                    unsafe { call.run(gemm.kernels) };
                }
            }
        }
    }

    /// Calls `finish` for each phase of each task.
    fn for_each_task(
        &self,
        operands: &[&[u8]],
        scratch: &mut [u8],
        finish: &(dyn Fn(&NnTask, &mut [u8]) + Sync),
    ) {
        let Self { gemm, blocking, .. } = self;
        let counts = [gemm.matrices, blocking.regions.count(), blocking.column_blocks(gemm)];
        self.threads.at_hand().for_each(counts.iter().product(), scratch, &|index, scratch| {
            let [matrix, region, columns] = unravel(index, counts);
            let [x, weights] = gemm.factors(operands, matrix);
            for phase in gemm.windows.phases() {
                let region = blocking.regions.get(region, phase.positions());
                let columns = block(columns, blocking.columns, gemm.columns());
                let first_row = matrix * gemm.windows.result_rows();
                if region.len() > 0 {
                    finish(
                        &NnTask { x, weights, phase: &phase, region, columns, first_row },
                        scratch,
                    );
                }
            }
        });
    }
}

/// One phase of one task.
struct NnTask<'a> {
    x: Matrix<'a>,
    weights: Matrix<'a>,
    phase: &'a Subconv,
    region: Region,
    columns: Range<usize>,
    /// The result's row at which this matrix starts.
    first_row: usize,
}

impl Routine for GemmNn {
    fn name(&self) -> &'static str {
        self.gemm.name()
    }

    fn scratch_bytes(&self) -> usize {
        self.threads.scratch(self.thread_scratch)
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        if let Some(epilogue) = &self.epilogue {
            let epilogue = epilogue.bind(operands, results);
            self.for_each_task(operands, scratch, &|task, scratch| {
                let (mut own, sums, spare) = self.carve(&mut Carver::new(scratch));
                let NnTask { phase, region, ref columns, .. } = *task;
                let first = phase.rows.at(region.start).first;
                let rows = Grid::row_major(region.counts).scaled(columns.len());
                // SAFETY: the sums are this thread's own, and tasks cover disjoint tiles.
                unsafe {
                    self.multiply(task, &mut own, SharedSums::new(sums), rows);
                    epilogue.tile(
                        first..first + region.len(),
                        columns.clone(),
                        Sums::F32(sums),
                        columns.len(),
                        spare,
                    );
                }
            });
        } else {
            let (sums, width) =
                (SharedSums::new(bytemuck::cast_slice_mut(results[0])), self.gemm.columns());
            self.for_each_task(operands, scratch, &|task, scratch| {
                let (mut own, ..) = self.carve(&mut Carver::new(scratch));
                let sums = sums.skip(task.first_row * width + task.columns.start);
                let rows = task.phase.rows.at(task.region.start).scaled(width);
                // SAFETY: tasks and phases cover disjoint parts of the result.
                unsafe { self.multiply(task, &mut own, sums, rows) };
            });
        }
        Ok(())
    }
}
