//! A direct convolution on AVX-512, by lookup tables and bit-sliced adders. It needs no im2col.
//!
//! A few channels of four pixels make one table, which serves every tap and every column. The
//! weights index it, and carry-save adders sum the answers. `docs/kernels/binary.md` has the method.

mod lookup;
mod microkernel;
mod packing;
mod schedule;
mod tables;
mod tiling;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::marker::PhantomData;

use self::lookup::{Lookup, Vpermb, Vpshufb};
use self::microkernel::{Block, Counts, Position};
use self::packing::Packing;
use self::schedule::Schedule;
use self::tables::{Lines, Tables};
use self::tiling::{Task, Tiling};
use super::method::NC;
use super::problem::ConvProblem;
use super::weights::PackedWeights;
use super::{ConvKernel, TileSink};
use crate::prefetch::RowsAhead;
use crate::product::Sums;
use crate::scratch::Carver;
use crate::{Cpu, Extension, Fault, Isa};

/// The pixels that share a table. Each has two bits of every entry, its *field*.
const FIELDS: usize = 4;

/// A number for each field, twice: in both halves, so that a plain broadcast fills 16-bit lanes.
type PerField = [u32; FIELDS];

/// One row of finished sums.
type SumRow = [f32; NC];

/// `None` if the processor cannot run it, or the problem is faster as a GEMM.
pub(super) fn prepare(
    cpu: Cpu,
    problem: &ConvProblem,
    constant: Option<&[u32]>,
    sink_bytes: usize,
) -> Result<Option<Box<dyn ConvKernel>>, Fault> {
    if cpu.isa() != Isa::Avx512 {
        Ok(None)
    } else if cpu.has(Extension::Vbmi) {
        BitSliced::<Vpermb>::prepare(cpu, problem, constant, sink_bytes)
    } else {
        BitSliced::<Vpshufb>::prepare(cpu, problem, constant, sink_bytes)
    }
}

/// Only a `Cpu` that has `L`'s instructions makes one.
struct BitSliced<L> {
    problem: ConvProblem,
    tiling: Tiling,
    schedule: Schedule,
    packing: Packing,
    /// Those of a whole block, and of the shorter one that may end a tile.
    positions: [Vec<Position>; 2],
    packed: PackedWeights,
    sink_bytes: usize,
    lookup: PhantomData<L>,
}

/// One thread's scratch.
struct ThreadScratch<'a, Table> {
    tables: Tables<'a, Table>,
    row_terms: &'a mut [[PerField; 4]],
    borders: &'a mut [[u16; FIELDS]],
    partial: &'a mut [[Counts; FIELDS]],
    sums: &'a mut [SumRow],
    sink: &'a mut [u8],
}

impl<L: Lookup> BitSliced<L> {
    fn prepare(
        cpu: Cpu,
        problem: &ConvProblem,
        constant: Option<&[u32]>,
        sink_bytes: usize,
    ) -> Result<Option<Box<dyn ConvKernel>>, Fault> {
        let Some(tiling) = Tiling::if_faster::<L>(cpu, problem) else { return Ok(None) };
        let schedule = Schedule::new::<L>(problem, tiling.input_width(problem));
        let packing = Packing::new(problem, &schedule);
        let blocks = [tiling.block_lines, tiling.height % tiling.block_lines];
        let positions = blocks.map(|lines| tiling.positions(problem, lines));
        let sizes = [packing.bytes(), 0];
        let packed =
            PackedWeights::new(cpu, sizes, constant, &Self::packer(problem, &schedule, &packing))?;
        let (problem, lookup) = (*problem, PhantomData);
        Ok(Some(Box::new(Self {
            problem,
            tiling,
            schedule,
            packing,
            positions,
            packed,
            sink_bytes,
            lookup,
        })))
    }

    fn packer(
        problem: &ConvProblem,
        schedule: &Schedule,
        packing: &Packing,
    ) -> impl Fn(Cpu, &[u32], &mut [u8], &mut [u8]) {
        move |cpu, weights, packed, _| {
            let bytes = packing.panel_bytes();
            cpu.for_chunks(packed, bytes, &|start, panel| {
                // SAFETY: the processor has AVX-512.
                unsafe { packing.pack::<L>(problem, schedule, weights, start / bytes, panel) }
            });
        }
    }

    fn thread_scratch<'a>(&'a self, carver: &mut Carver<'a>) -> ThreadScratch<'a, L::Table> {
        let Self { problem, tiling, schedule, .. } = self;
        let inputs = [problem.axes[1].span(tiling.height), tiling.input_width(problem)];
        let positions = self.positions[0].len();
        ThreadScratch {
            tables: Tables::carve::<L>(carver, problem, inputs),
            row_terms: carver.take(self.positions[0][positions - 1].input as usize / 4 + 1),
            borders: carver.take(if self.packing.has_borders() {
                tiling.block_lines * tiling.region_width()
            } else {
                0
            }),
            partial: carver.take(if schedule.passes.len() > 1 { positions } else { 0 }),
            sums: carver.take(FIELDS * positions),
            sink: carver.take(self.sink_bytes),
        }
    }

    /// The loops around the microkernel: blocks of lines, then panels, then passes over the depth.
    fn run_task(
        &self,
        x: &[u32],
        packed: &[u8],
        task: Task,
        scratch: &mut [u8],
        (sink, ahead): (&TileSink, Option<RowsAhead>),
    ) {
        let Self { problem, tiling, schedule, packing, .. } = self;
        let mut own = self.thread_scratch(&mut Carver::new(scratch));
        let (vertical, position_bytes) =
            (&problem.axes[1], L::groups(problem) * size_of::<L::Table>());
        let mut built = 0;
        for first in (0..tiling.height).step_by(tiling.block_lines) {
            let lines = first..tiling.height.min(first + tiling.block_lines);
            let positions = &self.positions[usize::from(lines.len() < tiling.block_lines)];
            let fresh = built.max(first * vertical.stride)..vertical.span(lines.end);
            built = fresh.end;
            let first_input = first * vertical.stride * tiling.input_width(problem);
            let row_terms =
                &mut own.row_terms[..=positions[positions.len() - 1].input as usize / 4];
            // SAFETY: the processor has `L`'s instructions, and the tables were carved for it.
            unsafe {
                L::build(&mut own.tables, &Lines { x, tiles: &task.tiles, lines: fresh });
                own.tables.sum_windows(first_input, &schedule.taps, row_terms);
            }
            for (y, borders) in
                lines.clone().zip(own.borders.chunks_exact_mut(tiling.region_width()))
            {
                packing.find_borders(&task.tiles, y, &mut borders[..tiling.width]);
            }

            for panel in task.panels.clone() {
                let (indices, column_terms) = packing.panel(packed, panel);
                let block = Block {
                    tables: &own.tables.bytes()[first_input * position_bytes..],
                    position_bytes,
                    positions,
                    row_terms: row_terms.as_flattened(),
                    column_terms,
                    borders: own.borders,
                    field_rows: tiling.field_rows(),
                    ahead: ahead.map(|ahead| {
                        task.tiles.map(|tile| ahead.at(tile.row(problem, first), panel * NC))
                    }),
                    partial: own.partial,
                    sums: own.sums,
                };
                // SAFETY: the processor has `L`'s instructions. The schedule, the positions and the
                // scratch were all made for this tiling, and the borders for this packing.
                unsafe { L::multiply(block, schedule, indices) };
                let columns = panel * NC..problem.columns.min((panel + 1) * NC);
                tiling.for_each_run(problem, &task, lines.clone(), |rows, first| {
                    let sums = own.sums[first..][..rows.len()].as_flattened();
                    sink(rows, columns.clone(), Sums::F32(sums), own.sink);
                });
            }
        }
    }
}

impl<L: Lookup> ConvKernel for BitSliced<L> {
    fn name(&self) -> &'static str {
        L::NAME
    }

    fn scratch_bytes(&self) -> usize {
        let own = Carver::measure(|carver| self.thread_scratch(carver));
        self.packed.scratch_bytes(self.tiling.cpu, own)
    }

    fn run(
        &self,
        x: &[u32],
        weights: &[u32],
        scratch: &mut [u8],
        sink: &TileSink,
        ahead: Option<RowsAhead>,
    ) {
        let (cpu, pack) =
            (self.tiling.cpu, Self::packer(&self.problem, &self.schedule, &self.packing));
        let (packed, scratch) = self.packed.get(cpu, weights, scratch, &pack);
        cpu.for_each(self.tiling.tasks(&self.problem), scratch, &|task, scratch| {
            self.run_task(x, packed, self.tiling.task(&self.problem, task), scratch, (sink, ahead));
        });
    }
}
