//! A GEMM of many rows on AVX2, by the Method of Four Russians: the tables are made from the
//! weights, and the patches index them.
//!
//! A *step* is six bits of depth. Its table has a vector for each of the 64 values of those bits,
//! with the [half](super::table) of each of 64 columns in a nibble. One load and one add thus do 384
//! MACs, and need no shuffle. `docs/kernels/binary.md` has the method.

mod avx2;
mod patches;
mod tiling;

use alloc::boxed::Box;
use core::ops::Range;

use bitgrad_ir::WORD_BITS;
use bytemuck::{cast_slice, cast_slice_mut};

use self::patches::Patches;
use self::tiling::Tiling;
use super::bits::Spread;
use super::im2col::{GroupInput, MC, RowSet, find_padding, gather};
use super::method::{NC, SumRow, SumType};
use super::packing::Packing;
use super::problem::ConvProblem;
use super::table::{self, ColumnTerms};
use super::weights::PackedWeights;
use super::{ConvKernel, TileSink};
use crate::prefetch::{RowsAhead, prefetch};
use crate::product::{Sums, vectorized};
use crate::scratch::Carver;
use crate::{Cpu, Fault, Isa};

const STEP_BITS: usize = 6;

/// KC: a *block* along K, whose tables take 32 KiB and stay in the first-level cache.
const KC_STEPS: usize = 16;
const KC: usize = KC_STEPS * STEP_BITS;
const KC_WORDS: usize = KC / WORD_BITS;

/// A *span* is as many blocks as a byte can add up the halves of, which are at most 3.
const SPAN_BLOCKS: usize = u8::MAX as usize / 3 / KC_STEPS;

/// A byte counts the blocks in which a step is odd.
const MAX_DEPTH: usize = u8::MAX as usize * KC;

/// The microkernel fetches indices this many rows early, so as many spare ones follow the last.
const AHEAD: usize = 2;

/// One panel's weights for a block.
type Weights = [Spread; KC_STEPS];

/// A block's tables. Each byte has a column of one panel in its low nibble, and the same column of
/// the next panel in its high one.
type Tables = [[Spread; 1 << STEP_BITS]; KC_STEPS];

/// One row's place in each table of a block, in units of 8 bytes, which an address can scale by.
type Indices = [u8; KC_STEPS];

/// One row's halves over a span: the bytes added up, and likewise shifted by a nibble.
type Totals = [Spread; 2];

/// `None` if the processor cannot run it, or the problem is faster with shuffles.
pub(super) fn prepare(
    cpu: Cpu,
    problem: &ConvProblem,
    constant: Option<&[u32]>,
    sink_bytes: usize,
) -> Result<Option<Box<dyn ConvKernel>>, Fault> {
    let fits = cpu.isa() == Isa::Avx2 && problem.groups == 1 && problem.depth() <= MAX_DEPTH;
    let Some(patches) = fits.then(|| Patches::new(problem)) else { return Ok(None) };
    let Some(tiling) = Tiling::if_faster(cpu, problem, &patches) else { return Ok(None) };
    let panel_bytes = size_of::<ColumnTerms>() + blocks(problem) * size_of::<Weights>();
    let packing = Packing::new(problem, SumType::F32, panel_bytes);
    let packed = PackedWeights::new(cpu, packing.sizes(), constant, &packing.packer(pack(cpu)))?;
    Ok(Some(Box::new(FourRussians {
        problem: *problem,
        patches,
        tiling,
        packing,
        packed,
        sink_bytes,
    })))
}

fn blocks(problem: &ConvProblem) -> usize {
    problem.depth().div_ceil(KC)
}

fn pack(cpu: Cpu) -> impl Fn(&[u32], &mut [u8]) + Sync {
    move |column, panel| table::pack::<STEP_BITS>(cpu, column, panel)
}

/// Only a `Cpu` that has AVX2 makes one.
struct FourRussians {
    problem: ConvProblem,
    patches: Patches,
    tiling: Tiling,
    packing: Packing,
    packed: PackedWeights,
    sink_bytes: usize,
}

/// One thread's scratch. Patches and sums pass through it [`MC`] rows at a time.
struct ThreadScratch<'a> {
    tables: &'a mut [Tables],
    /// For each block, those of every patch.
    indices: &'a mut [Indices],
    patch_terms: &'a mut [f32],
    /// For each span, those of every row.
    totals: &'a mut [Totals],
    row_terms: &'a mut [f32],
    /// For each `MC` rows, a set for each tap that needs correcting.
    padded: &'a mut [RowSet],
    patches: &'a mut [u32],
    sums: &'a mut [SumRow],
    sink: &'a mut [u8],
}

impl FourRussians {
    /// With a spare word, since a block is loaded as four.
    fn patch_words(&self) -> usize {
        self.patches.blocks() * KC_WORDS + 1
    }

    fn thread_scratch<'a>(&self, carver: &mut Carver<'a>) -> ThreadScratch<'a> {
        let (rows, blocks) = (self.tiling.task_rows, blocks(&self.problem));
        let patches = self.patches.most(rows) + AHEAD;
        ThreadScratch {
            tables: carver.take(1),
            indices: carver.take(self.patches.blocks() * patches),
            patch_terms: carver.take(patches),
            totals: carver.take(blocks.div_ceil(SPAN_BLOCKS) * rows),
            row_terms: carver.take(rows),
            padded: carver.take(rows.div_ceil(MC) * self.packing.corrected_taps),
            patches: carver.take(MC * self.patch_words()),
            sums: carver.take(MC),
            sink: carver.take(self.sink_bytes),
        }
    }

    /// Im2col; then each patch's indices, and each row's term and padding.
    fn index(&self, x: &[u32], rows: Range<usize>, own: &mut ThreadScratch) {
        let (bits, stride) = (self.problem.group_inputs, self.patch_words());
        let source =
            GroupInput { words: x, row_words: bits.div_ceil(WORD_BITS), first_bit: 0, bits };
        let (cpu, taps) = (self.tiling.cpu, self.packing.corrected_taps);
        for (first, chunk) in chunks(self.patches.of(&rows)) {
            let mut index = |patches: &[u32], step, first: usize, count: usize| {
                let indices = (&mut own.indices[first..], own.patch_terms.len());
                let terms =
                    cast_slice_mut(&mut own.patch_terms[first..][..count.next_multiple_of(2)]);
                // SAFETY: the processor has AVX2.
                unsafe { avx2::index((patches, step), self.patches.blocks(), indices, terms) };
            };
            if let Some(step) = self.patches.step_in_line() {
                for line in self.patches.problem.lines(chunk) {
                    self.patches.pad_line(x, &line, own.patches);
                    index(own.patches, step, first + line.row, line.len);
                }
            } else {
                let (count, problem) = (chunk.len(), &self.patches.problem);
                let patches = &mut own.patches[..count.next_multiple_of(2) * stride];
                gather(cpu, problem, &source, chunk, (patches, stride), &mut []);
                index(patches, stride, first, count);
            }
        }
        own.row_terms.fill(0.0);
        for (run, first) in self.patches.runs(&rows) {
            for part in 0..self.patches.parts {
                let terms = &own.patch_terms[first + part * self.patches.step..];
                own.row_terms[run.clone()]
                    .iter_mut()
                    .zip(terms)
                    .for_each(|(sum, term)| *sum += term);
            }
        }
        for ((_, chunk), padded) in chunks(rows).zip(own.padded.chunks_mut(taps.max(1))) {
            find_padding(&self.problem, chunk, padded);
        }
    }

    /// The loops around the microkernel: NC columns, then blocks, then all of the task's rows.
    fn run_task(&self, x: &[u32], packed: &[u8], task: usize, scratch: &mut [u8], sink: &TileSink) {
        let (rows, columns) = self.tiling.task(&self.problem, task);
        let mut own = self.thread_scratch(&mut Carver::new(scratch));
        self.index(x, rows.clone(), &mut own);

        let (stride, taps) = (self.tiling.task_rows, self.packing.corrected_taps);
        let patches = &self.patches;
        for start in columns.clone().step_by(NC) {
            let columns = start..columns.end.min(start + NC);
            // Where only one panel is left, it stands in for the second too.
            let words = [start / WORD_BITS, (columns.end - 1) / WORD_BITS];
            let [(left_terms, left), (right_terms, right)] = words.map(|word| {
                let (terms, steps) =
                    self.packing.panel(packed, word).split_at(size_of::<ColumnTerms>());
                (bytemuck::from_bytes(terms), cast_slice::<_, Weights>(steps))
            });
            for (block, weights) in left.iter().zip(right).enumerate() {
                let (part, place) = (block / patches.blocks(), block % patches.blocks());
                let indices = &own.indices[place * own.patch_terms.len() + part * patches.step..];
                let totals = &mut own.totals[block / SPAN_BLOCKS * stride..];
                // SAFETY: the processor has AVX2, and `index` wrote the indices.
                unsafe {
                    avx2::tabulate(weights.into(), &mut own.tables[0]);
                    for panel in [left, right] {
                        prefetch(panel.as_ptr().wrapping_add(block + 1), 1);
                    }
                    for (run, first) in patches.runs(&rows) {
                        let (indices, totals) = (&indices[first..], &mut totals[run]);
                        match block % SPAN_BLOCKS {
                            0 => avx2::count::<true>(&own.tables[0], indices, totals),
                            _ => avx2::count::<false>(&own.tables[0], indices, totals),
                        }
                    }
                }
            }
            for (first, rows) in chunks(rows.clone()) {
                let (sums, row_terms) = (&mut own.sums[..rows.len()], &own.row_terms[first..]);
                let totals = (&own.totals[first..], stride);
                // SAFETY: the processor has AVX2.
                unsafe { avx2::finish(totals, row_terms, [left_terms, right_terms], sums) };
                let padded = &own.padded[first / MC * taps..][..taps];
                vectorized(
                    self.tiling.cpu,
                    #[inline(always)]
                    || {
                        for (place, word) in words.into_iter().enumerate() {
                            self.packing.correct(packed, word, padded, (sums, place));
                        }
                    },
                );
                sink(rows, columns.clone(), Sums::F32(cast_slice(sums)), own.sink);
            }
        }
    }
}

/// Each [`MC`] of the rows, behind how many come before them.
fn chunks(rows: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let Range { start, end } = rows;
    rows.step_by(MC).map(move |first| (first - start, first..end.min(first + MC)))
}

impl ConvKernel for FourRussians {
    fn name(&self) -> &'static str {
        "avx2 packed four Russians"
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
        _: Option<RowsAhead>,
    ) {
        let cpu = self.tiling.cpu;
        let (packed, scratch) =
            self.packed.get(cpu, weights, scratch, &self.packing.packer(pack(cpu)));
        cpu.for_each(self.tiling.tasks(&self.problem), scratch, &|task, scratch| {
            self.run_task(x, packed, task, scratch, sink);
        });
    }
}
