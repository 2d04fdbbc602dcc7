//! Elementwise programs: as ops of their own, and as the epilogues of products.

mod code;
#[cfg(feature = "std")]
pub(crate) mod double;
mod engine;
mod epilogue;
mod functions;
mod layout;
mod machine;
mod opcode;
#[cfg(feature = "std")]
mod row_sums;
mod straight;

use alloc::boxed::Box;
use core::ops::Range;

use bitgrad_ir::{ALIGNMENT, DType, Op, Output, Type};
use bytemuck::cast_slice_mut;

use self::engine::{BLOCK, Engine, Panel, STRIP, Traffic, fold_for};
pub(crate) use self::epilogue::{BoundEpilogue, Epilogue};
use self::layout::Layout;
use crate::parallel::{Disjoint, TASK_ELEMENTS};
use crate::routine::{Choice, Request, Routine};
use crate::simd::{LANES, name_on};
use crate::{Cpu, Fault};

/// A column sum adds this many lines in `f32`, and those sums in `f64`.
const SUM_LINES: usize = 128;

/// The most bands of lines that keep sums of their own, to be added at the end.
const SUM_BANDS: usize = 64;

pub(crate) fn choose(request: &Request) -> Choice {
    let Op::Map { shape, program } = request.op else { return Ok(None) };
    let elements = shape.elements();
    if elements == 0 {
        return Ok(None);
    }
    let dtypes: &[DType] = &program.register_dtypes(request.operands)?;
    let is_flat = |ty: &Type| match ty.shape.elements() {
        own if own == elements => !ty.is_packed() || shape.columns().is_multiple_of(LANES),
        own => own == 1,
    };
    let ignores_rows =
        !program.has_sums() && request.operands.iter().chain(request.results).all(is_flat);
    let columns = if ignores_rows { STRIP } else { shape.columns() };
    let tiling = Tiling::new(elements, columns, program.has_sums());
    let cpu = request.cpu.for_tasks(tiling.bands * tiling.parts);
    let layouts = request.operands.iter().map(|ty| Layout::broadcast(ty, shape, columns));
    let engine = Engine::new(
        cpu,
        program,
        dtypes,
        layouts,
        request.in_place,
        [columns, elements],
        Traffic::ReadsAndWrites,
    );
    let sums = program.outputs.iter().enumerate().fold(0, |sums, (position, output)| {
        sums | u32::from(matches!(output, Output::ColumnSum(_))) << position
    });
    Ok(Some(Box::new(Map { cpu, engine, tiling, sums })))
}

struct Map {
    cpu: Cpu,
    engine: Engine,
    tiling: Tiling,
    /// A bit for each result that is a sum.
    sums: u32,
}

/// The positions as lines of `fold` rows, cut into tasks: bands of lines by parts of a line.
///
/// With sums it depends on the shape alone, since it fixes the order of their additions.
struct Tiling {
    columns: usize,
    fold: usize,
    /// The length of the longest line.
    width: usize,
    whole_lines: usize,
    /// The length of the line behind the whole ones.
    rest: usize,
    band_lines: usize,
    bands: usize,
    part_width: usize,
    parts: usize,
}

impl Tiling {
    fn new(elements: usize, columns: usize, has_sums: bool) -> Self {
        let fold = fold_for(columns);
        let width = elements.min(fold * columns);
        let (whole_lines, rest) = (elements / width, elements % width);
        let least = if has_sums { SUM_LINES.max(whole_lines.div_ceil(SUM_BANDS)) } else { 1 };
        let band_lines = (TASK_ELEMENTS / width).max(least).min(whole_lines);
        let part_width = (TASK_ELEMENTS / band_lines).max(1).next_multiple_of(BLOCK);
        let (bands, parts) = (whole_lines.div_ceil(band_lines), width.div_ceil(part_width));
        Self { columns, fold, width, whole_lines, rest, band_lines, bands, part_width, parts }
    }

    /// Calls `visit` on the panels of a task, none larger than the limits.
    fn panels(&self, band: usize, part: usize, limits: [usize; 2], mut visit: impl FnMut(Panel)) {
        let cut = |range: Range<usize>, most: usize| {
            let piece = move |start: usize| start..range.end.min(start.saturating_add(most));
            core::iter::successors(Some(piece(range.start)), move |last| Some(piece(last.end)))
                .take_while(|piece| !piece.is_empty())
        };
        let nth = |index: usize, size: usize, end: usize| index * size..end.min((index + 1) * size);
        let mut emit = |lines: Range<usize>, columns| {
            let (first_row, lines) = (lines.start * self.fold, lines.len());
            visit(Panel { first_row, fold: self.fold, lines, columns });
        };
        for columns in cut(nth(part, self.part_width, self.width), limits[1]) {
            for lines in cut(nth(band, self.band_lines, self.whole_lines), limits[0]) {
                emit(lines, columns.clone());
            }
        }
        // Only lines of at most a block leave a rest, so it has one part.
        if band + 1 == self.bands && self.rest > 0 {
            emit(self.whole_lines..self.whole_lines + 1, 0..self.rest);
        }
    }
}

impl Map {
    /// The `f64` totals of one band: a line for each sum.
    fn band_totals(&self) -> usize {
        self.sums.count_ones() as usize * self.tiling.width
    }

    fn totals_bytes(&self) -> usize {
        (self.tiling.bands * self.band_totals() * size_of::<f64>()).next_multiple_of(ALIGNMENT)
    }

    /// Adds up the bands, and the rows within a line.
    fn finish_sums(&self, totals: &mut [f64], results: &mut [&mut [u8]]) {
        fn add_chunks(values: &mut [f64], len: usize) -> &mut [f64] {
            let (first, others) = values.split_at_mut(len);
            for other in others.chunks_exact(len) {
                first.iter_mut().zip(other).for_each(|(total, term)| *total += term);
            }
            first
        }
        let len = self.band_totals();
        let lines = add_chunks(&mut totals[..self.tiling.bands * len], len);
        let results = results.iter_mut().enumerate().filter(|(at, _)| self.sums >> at & 1 == 1);
        for (line, (_, result)) in lines.chunks_exact_mut(self.tiling.width).zip(results) {
            let sums = cast_slice_mut::<_, f32>(result).iter_mut();
            sums.zip(add_chunks(line, self.tiling.columns))
                .for_each(|(sum, total)| *sum = *total as f32);
        }
    }
}

impl Routine for Map {
    fn name(&self) -> &'static str {
        name_on!(self.cpu, "map")
    }

    fn scratch_bytes(&self) -> usize {
        self.totals_bytes() + self.cpu.scratch_for_threads(self.engine.scratch_bytes())
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let Self { engine, tiling, .. } = self;
        let (totals, scratch) = scratch.split_at_mut(self.totals_bytes());
        let totals: &mut [f64] = cast_slice_mut(totals);
        let (buffers, shared_totals) = (engine.buffers(operands, results), Disjoint::new(totals));
        let limits = if self.sums == 0 { [usize::MAX; 2] } else { [SUM_LINES, BLOCK] };
        let cpu = self.cpu.for_elements(tiling.whole_lines * tiling.width * operands.len());
        cpu.for_each(tiling.bands * tiling.parts, scratch, &|task, scratch| {
            let (band, part) = (task / tiling.parts, task % tiling.parts);
            tiling.panels(band, part, limits, |panel| {
                let sum_bytes = panel.columns.len() * size_of::<f32>();
                engine.sums().for_each(|sums| scratch[sums][..sum_bytes].fill(0));
                // SAFETY: the buffers fit the request. Tasks meet between rows or on whole words.
                unsafe { engine.run(&buffers, None, &panel, scratch) };
                let is_first = panel.first_row == band * tiling.band_lines * tiling.fold;
                for (position, sums) in engine.sums().enumerate() {
                    let start = band * self.band_totals() + position * tiling.width;
                    let own = start + panel.columns.start..start + panel.columns.end;
                    // SAFETY: no other task has these columns of this band.
                    let totals = unsafe { shared_totals.part(own) };
                    if is_first {
                        totals.fill(0.0);
                    }
                    let sums: &[f32] = cast_slice_mut(&mut scratch[sums]);
                    totals.iter_mut().zip(sums).for_each(|(total, &sum)| *total += f64::from(sum));
                }
            });
        });
        if self.sums != 0 {
            self.finish_sums(totals, results);
        }
        Ok(())
    }
}
