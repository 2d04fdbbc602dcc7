//! A direct convolution for sums of few terms: stems, depthwise layers and narrow pointwise ones.
//!
//! In those, a GEMM spends as long on its tables, its borders and its trip through the second-level
//! cache as on the product. Here a term in the padding points at a line of the fill, nothing is packed
//! or staged, and the epilogue takes a few lines at a time. The bits are the GEMM's.

mod microkernel;

use alloc::vec::Vec;
use core::ops::Range;

use bitgrad_ir::{AxisMap, DType, Product, ProductKind};
use bytemuck::{cast_slice, cast_slice_mut};

use self::microkernel::{Microkernel, Run};
use super::blocking::Threads;
use super::macrokernel::{LaneAxis, SharedSums};
use super::problem::GemmProblem;
use crate::map::Epilogue;
use crate::product::Sums;
use crate::product::tasks::block;
use crate::routine::Routine;
use crate::scratch::Carver;
use crate::{Cpu, Fault, Isa};

/// Deeper sums repay a GEMM's packing, and more weights leave the first-level cache.
const MAX_TERMS: usize = 64;
const MAX_WEIGHTS: usize = 8 << 10;

/// The sums that go to the epilogue together.
const TILE_SUMS: usize = 6 << 10;

/// Every microkernel's pixels divide this.
const PIXEL_UNIT: usize = 24;

pub(super) struct Direct {
    threads: Threads,
    name: &'static str,
    microkernel: Microkernel,
    axes: [AxisMap; 2],
    channels: usize,
    columns: usize,
    rows: usize,
    terms: Vec<Term>,
    fill: f32,
    tile_rows: usize,
    task_rows: usize,
    epilogue: Option<Epilogue>,
}

/// A tap and a channel.
struct Term {
    taps: [usize; 2],
    /// From the first channel under the window's corner. It may wrap where it is padding.
    offset: usize,
}

/// One thread's scratch.
struct ThreadScratch<'a> {
    /// As long as a line of the input if whole lines are padding, and otherwise as one pixel.
    fill: &'a mut [f32],
    sums: &'a mut [f32],
    epilogue: &'a mut [u8],
}

impl Direct {
    pub fn suits(cpu: Cpu, gemm: &GemmProblem, product: &Product) -> bool {
        let [outer, _, horizontal] = product.flattened().dims.maps();
        let (terms, inside) =
            (gemm.taps * gemm.group_channels, horizontal.interior(0..horizontal.output).len());
        matches!(cpu.isa(), Isa::Avx2 | Isa::Avx512)
            && product.kind == ProductKind::Forward
            && product.dtypes() == [DType::F32; 2]
            && (gemm.is_depthwise() || gemm.groups == 1 && gemm.lanes == LaneAxis::Columns)
            && gemm.columns().is_multiple_of(gemm.kernels.lanes())
            && terms <= MAX_TERMS
            && terms * gemm.columns() <= MAX_WEIGHTS
            && (outer.input, outer.output, outer.taps, outer.origin) == (1, 1, 1, 0)
            // A pixel at the border is a tile by itself.
            && inside >= 4.max(2 * (horizontal.output - inside))
    }

    /// For a product that it [suits](Direct::suits).
    pub fn new(
        cpu: Cpu,
        gemm: &GemmProblem,
        product: &Product,
        epilogue: Option<Epilogue>,
    ) -> Self {
        let dims = product.flattened().dims;
        let ([_, vertical, horizontal], channels) = (dims.maps(), dims.in_channels);
        let (name, microkernel): (_, Microkernel) = match (cpu.isa(), gemm.is_depthwise()) {
            (Isa::Avx512, false) => ("avx512 float direct", microkernel::avx512::<false>),
            (Isa::Avx512, true) => ("avx512 float depthwise direct", microkernel::avx512::<true>),
            (_, false) => ("avx2 float direct", microkernel::avx2::<false>),
            (_, true) => ("avx2 float depthwise direct", microkernel::avx2::<true>),
        };
        let term = |index: usize| {
            let (tap, channel) = (index / gemm.group_channels, index % gemm.group_channels);
            let [y, x] = [tap / horizontal.taps, tap % horizontal.taps];
            let pixel = (y * vertical.dilation).wrapping_mul(horizontal.input);
            let pixel = pixel.wrapping_add(x * horizontal.dilation);
            Term { taps: [y, x], offset: pixel.wrapping_mul(channels).wrapping_add(channel) }
        };
        let (threads, rows, columns) =
            (Threads::new(gemm, cpu), dims.output_rows(), gemm.columns());
        let most = (TILE_SUMS / columns / PIXEL_UNIT).max(1) * PIXEL_UNIT;
        // A line that is cut needs its terms twice, so whole ones may be somewhat over.
        let tile_rows = match horizontal.output {
            width if width <= 2 * most => (most / width).max(1) * width,
            _ => most,
        };
        Self {
            task_rows: rows.div_ceil(threads.tasks()).next_multiple_of(tile_rows),
            tile_rows: tile_rows.min(rows),
            terms: (0..gemm.taps * gemm.group_channels).map(term).collect(),
            axes: [vertical, horizontal],
            fill: gemm.fill,
            threads,
            name,
            microkernel,
            channels,
            columns,
            rows,
            epilogue,
        }
    }

    fn thread_scratch<'a>(&self, carver: &mut Carver<'a>) -> ThreadScratch<'a> {
        let ([vertical, horizontal], epilogue) = (&self.axes, self.epilogue.as_ref());
        let pixels = if vertical.has_padding() { horizontal.input } else { 1 };
        ThreadScratch {
            fill: carver.take(pixels * self.channels),
            sums: carver.take(epilogue.map_or(0, |_| self.tile_rows * self.columns)),
            epilogue: carver.take(epilogue.map_or(0, Epilogue::scratch_bytes)),
        }
    }

    /// Writes the sums of these rows. `ahead` is what their epilogue will touch.
    fn multiply(
        &self,
        [x, weights, fill]: [&[f32]; 3],
        rows: Range<usize>,
        sums: &mut [f32],
        ahead: *const f32,
    ) {
        let (&Self { channels, columns, .. }, [vertical, horizontal]) = (self, &self.axes);
        let sums = sums[..rows.len() * columns].as_mut_ptr();
        let mut terms = [fill.as_ptr(); MAX_TERMS + 1];
        let (line, mut place) = (rows.start / horizontal.output, rows.start % horizontal.output);
        let (mut image, mut y, mut done) = (line / vertical.output, line % vertical.output, 0);
        while done < rows.len() {
            let (down, (across, pixels)) =
                (vertical.taps_inside(y).0, horizontal.taps_inside(place));
            let pixels = pixels.min(horizontal.output - place).min(rows.len() - done);
            let line = (image * vertical.input).wrapping_add_signed(vertical.position(y, 0));
            let pixel = line
                .wrapping_mul(horizontal.input)
                .wrapping_add_signed(horizontal.position(place, 0));
            let corner = x.as_ptr().wrapping_add(pixel.wrapping_mul(channels));
            let own = terms.iter_mut().zip(&self.terms);
            if down.len() == vertical.taps && across.len() == horizontal.taps {
                own.for_each(|(address, term)| *address = corner.wrapping_add(term.offset));
            } else {
                for (address, Term { taps, offset }) in own {
                    let is_inside = down.contains(&taps[0]) & across.contains(&taps[1]);
                    *address = if is_inside { corner.wrapping_add(*offset) } else { fill.as_ptr() };
                }
            }
            let run = Run {
                terms: &terms[..=self.terms.len()],
                pixel_step: horizontal.stride * channels,
                pixels,
                columns,
                weights: weights.as_ptr(),
                sums: sums.wrapping_add(done * columns),
                ahead: ahead.wrapping_add(done * columns),
            };
            // SAFETY: `suits` checked the instruction set. For all of the run's pixels, a term stays
            // within one line of the input, or within as much of the fill.
            unsafe { (self.microkernel)(&run) };
            (done, place) = (done + pixels, place + pixels);
            if place == horizontal.output {
                (place, y) = (0, y + 1);
            }
            if y == vertical.output {
                (y, image) = (0, image + 1);
            }
        }
    }

    /// Calls `finish` on the rows of each task, once the fill is in its scratch.
    fn for_each_task(
        &self,
        scratch: &mut [u8],
        finish: &(dyn Fn(Range<usize>, ThreadScratch) + Sync),
    ) {
        let tasks = self.rows.div_ceil(self.task_rows);
        self.threads.at_hand().for_each(tasks, scratch, &|task, scratch| {
            let own = self.thread_scratch(&mut Carver::new(scratch));
            own.fill.fill(self.fill);
            finish(block(task, self.task_rows, self.rows), own);
        });
    }
}

impl Routine for Direct {
    fn name(&self) -> &'static str {
        self.name
    }

    fn scratch_bytes(&self) -> usize {
        self.threads.scratch(Carver::measure(|carver| self.thread_scratch(carver)))
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let (x, weights, columns) =
            (cast_slice(operands[0]), cast_slice(operands[1]), self.columns);
        let Some(epilogue) = &self.epilogue else {
            let result = SharedSums::new(cast_slice_mut(results[0]));
            self.for_each_task(scratch, &|rows, own| {
                // SAFETY: tasks share no row.
                let sums = unsafe { result.part(rows.start * columns..rows.end * columns) };
                let ahead = sums.as_ptr();
                self.multiply([x, weights, own.fill], rows, sums, ahead);
            });
            return Ok(());
        };
        let epilogue = epilogue.bind(operands, results);
        let touched = epilogue.touched_rows();
        self.for_each_task(scratch, &|task, own| {
            for first in task.clone().step_by(self.tile_rows) {
                let rows = first..task.end.min(first + self.tile_rows);
                let ahead = touched.map_or(own.sums.as_ptr(), |rows| rows.at(first, 0).start);
                self.multiply([x, weights, own.fill], rows.clone(), own.sums, ahead);
                // SAFETY: tasks and their tiles share no row.
                unsafe {
                    epilogue.tile(rows, 0..columns, Sums::F32(own.sums), columns, own.epilogue)
                };
            }
        });
        Ok(())
    }
}
