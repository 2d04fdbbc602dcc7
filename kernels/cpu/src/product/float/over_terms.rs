//! Products whose sums run over terms: convolution, its input gradient, and `Matmul`.
//!
//! A task owns a region and a block of columns, and adds up one block of channels after another.

use alloc::vec::Vec;
use core::array::from_fn;
use core::ops::Range;

use bitgrad_ir::DType;

use super::blocking::{Blocking, Threads};
use super::geometry::{Grid, Region, Subconv};
use super::matrix::Matrix;
use super::panels::{self, Cut, Panels};
use super::patches::{Part, Stage};
use super::product::Gemm;
use super::tile::{Block, Lanes, Left, Right, Sums, TALL};
use crate::map::Epilogue;
use crate::product::tasks::{block as block_of, unravel};
use crate::routine::Routine;
use crate::scratch::Carver;
use crate::{Buffer, Cpu, Fault};

/// A task's sums stay in the caches while the blocks of channels pass. Those that wait for an
/// epilogue come on top of the result, so they get less room.
const MAX_SUMS: usize = 256 << 10;
const MAX_EPILOGUE_SUMS: usize = 16 << 10;
/// The limit on a region lies between these. It takes the first to repay packing the weights.
const POSITIONS: (usize, usize) = (256, 1024);
/// Threads are not given regions smaller than this.
const MIN_POSITIONS: usize = 4 * TALL;
/// What a compact task aims for, in sums and in staged patches.
const COMPACT_FLOATS: usize = 1 << 10;

pub(super) struct OverTerms {
    product: Gemm,
    threads: Threads,
    blocking: Blocking,
    epilogue: Option<Epilogue>,
    /// Constant weights: for each block of channels, the panels of all columns.
    packed: Option<Buffer>,
    thread_scratch: usize,
}

/// One thread's scratch.
struct Room<'a> {
    stage: Stage<'a>,
    panels: Panels<'a>,
    taps: &'a mut [usize],
    sum_rows: &'a mut [usize],
}

impl OverTerms {
    pub fn new(
        product: Gemm,
        cpu: Cpu,
        weights: Option<&[u8]>,
        epilogue: Option<Epilogue>,
    ) -> Result<Self, Fault> {
        let threads = Threads::new(&product, cpu);
        let sums = if epilogue.is_some() { MAX_EPILOGUE_SUMS } else { MAX_SUMS };
        let mut blocking =
            Blocking::new(&product, |columns| (sums / columns).clamp(POSITIONS.0, POSITIONS.1));
        if cpu.is_compact() {
            blocking.shrink_to_fit(&product, COMPACT_FLOATS);
        }
        while product.matrices * blocking.regions.count() * blocking.column_blocks(&product)
            < threads.tasks()
        {
            // Each region packs its weights again, which costs more than staging again, unless the
            // groups are narrow and the weights few.
            let positions = blocking.regions.size();
            let costly_columns = if product.lanes == Lanes::Groups { 0 } else { blocking.columns };
            let by_columns = positions < 2 * costly_columns.max(MIN_POSITIONS);
            if !(by_columns && blocking.shrink_columns(&product)) {
                if positions < 2 * MIN_POSITIONS {
                    break;
                }
                blocking.shrink_regions();
            }
        }

        let mut routine =
            Self { product, threads, blocking, epilogue, packed: None, thread_scratch: 0 };
        routine.packed = routine.pack_constant(weights)?;
        routine.thread_scratch = Carver::measure(|carver| routine.carve(carver));
        Ok(routine)
    }

    /// Narrower types are left as they are: they were chosen to take less memory.
    fn pack_constant(&self, weights: Option<&[u8]>) -> Result<Option<Buffer>, Fault> {
        let Self { product, blocking, .. } = self;
        let is_plain = product.groups == 1
            && product.matrices == 1
            && !product.right_transposed
            && product.lanes == Lanes::Columns;
        let Some(weights) = weights.filter(|_| is_plain && product.operands[1].dtype == DType::F32)
        else {
            return Ok(None);
        };
        let (weights, depth) = (Matrix::new(&product.operands[1], weights), product.group_channels);
        let mut packed = Buffer::zeroed(self.packed_start(depth) * size_of::<f32>())?;
        let taps: Vec<usize> = (0..product.taps).map(|tap| tap * depth).collect();
        for index in 0..blocking.channel_blocks(product) {
            let depth = block_of(index, blocking.channels, depth);
            let to = &mut bytemuck::cast_slice_mut(&mut packed)[self.packed_start(depth.start)..];
            panels::pack(
                product,
                weights,
                &Cut { taps: &taps, depth, columns: 0..product.columns() },
                to,
            );
        }
        Ok(Some(packed))
    }

    /// Where the packed weights of the block that starts at this channel lie.
    fn packed_start(&self, channel: usize) -> usize {
        let product = &self.product;
        channel * product.taps * product.columns().next_multiple_of(product.machine.panel())
    }

    fn constant_panels(&self, cut: &Cut) -> Option<Right<'_>> {
        let (packed, rows) = (self.packed.as_ref()?, self.product.taps * cut.depth.len());
        let start = self.packed_start(cut.depth.start) + cut.columns.start * rows;
        Some(panels::packed(&self.product, &bytemuck::cast_slice(packed)[start..], rows))
    }

    /// The room, and the sums and scratch of the epilogue.
    fn carve<'a>(&self, carver: &mut Carver<'a>) -> (Room<'a>, &'a mut [f32], &'a mut [u8]) {
        let Self { product, blocking, epilogue, .. } = self;
        let taps = if self.packed.is_some() { 0 } else { blocking.phase.tap_count() };
        let room = Room {
            stage: Stage::new(product, &blocking.largest(), carver),
            panels: Panels::new(product, [taps, blocking.channels, blocking.columns], carver),
            taps: carver.take(blocking.phase.tap_count()),
            sum_rows: carver.take(blocking.regions.size()),
        };
        let sums = epilogue.as_ref().map_or(0, |_| blocking.regions.size() * blocking.columns);
        (room, carver.take(sums), carver.take(epilogue.as_ref().map_or(0, Epilogue::scratch_bytes)))
    }

    /// Writes a region's sums for these columns. `rows` says where each position's first one goes.
    ///
    /// # Safety
    /// No other thread uses these sums.
    unsafe fn multiply(&self, task: &Task, room: &mut Room, sums: Sums, rows: Grid) {
        let (Self { product, blocking, .. }, &Task { x, weights, phase, region, .. }) =
            (self, task);
        let rows_per_tap =
            if product.right_transposed { product.group_columns } else { product.group_channels };
        let taps = phase.taps.scaled(rows_per_tap).list(phase.maps.map(|map| map.taps), room.taps);
        if product.geometry.backward {
            taps.reverse();
        }
        if taps.is_empty() {
            for &row in &*rows.list(region.counts, room.sum_rows) {
                // SAFETY: the caller owns the sums.
                unsafe { sums.part(row..row + task.columns.len()) }.fill(0.0);
            }
            return;
        }
        for columns in product.runs(task.columns.clone()) {
            for index in 0..blocking.channel_blocks(product) {
                let depth = block_of(index, blocking.channels, product.group_channels);
                let cut = Cut { taps, depth, columns: columns.clone() };
                let right = self
                    .constant_panels(&cut)
                    .unwrap_or_else(|| room.panels.get(product, weights, &cut, region.len()));
                let part =
                    Part { maps: &phase.maps, region, channels: cut.depth, columns: cut.columns };
                for piece in part.pieces(product) {
                    let patches =
                        room.stage.gather(product, x, &Part { region: piece, ..part.clone() });
                    let corner = from_fn(|a| piece.start[a] - region.start[a]);
                    let block = Block {
                        lanes: product.lanes,
                        left: Left {
                            values: patches.values,
                            rows: patches.positions,
                            steps: patches.terms,
                        },
                        right,
                        sums: sums.skip(columns.start - task.columns.start),
                        sum_rows: rows.at(corner).list(piece.counts, room.sum_rows),
                        columns: columns.len(),
                        accumulate: index > 0,
                    };
                    // SAFETY: the tables come from grids, and the caller owns the sums.
                    unsafe { block.run(product.machine) };
                }
            }
        }
    }

    /// Calls `finish` for each phase of each task.
    fn for_each_task(
        &self,
        operands: &[&[u8]],
        scratch: &mut [u8],
        finish: &(dyn Fn(&Task, &mut [u8]) + Sync),
    ) {
        let Self { product, blocking, .. } = self;
        let counts = [product.matrices, blocking.regions.count(), blocking.column_blocks(product)];
        self.threads.at_hand().for_each(counts.iter().product(), scratch, &|index, scratch| {
            let [matrix, region, columns] = unravel(index, counts);
            let [x, weights] = product.factors(operands, matrix);
            for phase in product.geometry.phases() {
                let region = blocking.regions.get(region, phase.positions());
                let columns = block_of(columns, blocking.columns, product.columns());
                let first_row = matrix * product.geometry.result_rows();
                if region.len() > 0 {
                    finish(
                        &Task { x, weights, phase: &phase, region, columns, first_row },
                        scratch,
                    );
                }
            }
        });
    }
}

/// One phase of one task.
struct Task<'a> {
    x: Matrix<'a>,
    weights: Matrix<'a>,
    phase: &'a Subconv,
    region: Region,
    columns: Range<usize>,
    /// The result's row at which this matrix starts.
    first_row: usize,
}

impl Routine for OverTerms {
    fn name(&self) -> &'static str {
        self.product.name()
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
                let (mut room, sums, spare) = self.carve(&mut Carver::new(scratch));
                let Task { phase, region, ref columns, .. } = *task;
                let first = phase.rows.at(region.start).first;
                let rows = Grid::row_major(region.counts).scaled(columns.len());
                // SAFETY: the sums are this thread's own, and tasks cover disjoint tiles.
                unsafe {
                    self.multiply(task, &mut room, Sums::new(sums), rows);
                    epilogue.tile(
                        first..first + region.len(),
                        columns.clone(),
                        crate::product::Sums::F32(sums),
                        columns.len(),
                        spare,
                    );
                }
            });
        } else {
            let (sums, width) =
                (Sums::new(bytemuck::cast_slice_mut(results[0])), self.product.columns());
            self.for_each_task(operands, scratch, &|task, scratch| {
                let (mut room, ..) = self.carve(&mut Carver::new(scratch));
                let sums = sums.skip(task.first_row * width + task.columns.start);
                let rows = task.phase.rows.at(task.region.start).scaled(width);
                // SAFETY: tasks and phases cover disjoint parts of the result.
                unsafe { self.multiply(task, &mut room, sums, rows) };
            });
        }
        Ok(())
    }
}
