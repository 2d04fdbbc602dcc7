//! The loops around a method: blocks of up to MC rows, then groups, then NC columns at a time.

use alloc::boxed::Box;
use core::ops::Range;

use bitgrad_ir::WORD_BITS;
use bytemuck::cast_slice_mut;

use super::depthwise::{self, Depthwise, Expansion};
use super::im2col::{GroupInput, RowSet, gather};
use super::method::{self, Method, NC, ROW_UNIT, SumRow};
use super::packing::Packing;
use super::partition::Partition;
use super::problem::ConvProblem;
use super::weights::PackedWeights;
use super::{ConvKernel, TileSink};
use crate::prefetch::RowsAhead;
use crate::product::vectorized;
use crate::scratch::Carver;
use crate::{Cpu, Fault};

/// A convolution as im2col and a GEMM.
pub(super) struct BinaryGemm {
    problem: ConvProblem,
    method: Box<dyn Method>,
    input: InputLayout,
    weights: Packing,
    packed: PackedWeights,
    partition: Partition,
    sink_bytes: usize,
}

/// The input as patches are gathered from it.
struct InputLayout {
    expansion: Option<Expansion>,
    groups: usize,
    group_bits: usize,
}

/// One thread's scratch.
struct ThreadScratch<'a> {
    patches: &'a mut [u32],
    padded: &'a mut [RowSet],
    sums: &'a mut [SumRow],
    /// The finished columns of a word that the next group completes.
    pending: &'a mut [[u32; WORD_BITS]],
    method: &'a mut [u8],
    sink: &'a mut [u8],
}

impl BinaryGemm {
    pub(super) fn new(
        cpu: Cpu,
        problem: ConvProblem,
        constant: Option<&[u32]>,
        sink_bytes: usize,
    ) -> Result<Self, Fault> {
        let ConvProblem { groups, group_inputs, columns, .. } = problem;
        let depth = problem.depth();
        let (method, input, cost): (Box<dyn Method>, _, _) = if Depthwise::suits(&problem) {
            let group_bits = group_inputs * columns.next_multiple_of(WORD_BITS);
            let input = InputLayout { expansion: Expansion::new(&problem), groups: 1, group_bits };
            (Box::new(Depthwise::new(cpu, &problem)), input, depthwise::MAC_COST)
        } else {
            let input = InputLayout { expansion: None, groups, group_bits: group_inputs };
            (method::for_patches(cpu, problem.rows(), depth), input, 1)
        };
        let partition = Partition::new(cpu, &problem, method.patch_words(), cost * depth as u64);
        let weights = Packing::new(&problem, method.sum_type(), method.panel_bytes());
        let pack = |from: &[u32], to: &mut [u8]| method.pack(from, to);
        let packed = PackedWeights::new(cpu, weights.sizes(), constant, &weights.packer(pack))?;
        Ok(Self { problem, method, input, weights, packed, partition, sink_bytes })
    }

    pub(super) fn problem(&self) -> &ConvProblem {
        &self.problem
    }

    fn expanded<'a>(&self, carver: &mut Carver<'a>) -> &'a mut [u8] {
        carver.take(self.input.expansion.as_ref().map_or(0, Expansion::bytes))
    }

    fn thread_scratch<'a>(&self, carver: &mut Carver<'a>) -> ThreadScratch<'a> {
        let rows = self.partition.block_rows();
        ThreadScratch {
            patches: carver.take(rows * self.method.patch_words()),
            padded: carver.take(self.weights.corrected_taps),
            sums: carver.take(rows),
            pending: carver.take(if self.input.groups > 1 { rows } else { 0 }),
            method: carver.take(self.method.scratch_bytes(rows)),
            sink: carver.take(self.sink_bytes),
        }
    }

    fn block(&self, x: &[u32], packed: &[u8], task: usize, own: ThreadScratch, sink: &TileSink) {
        let (rows, columns) = self.partition.block(task);
        let InputLayout { groups, group_bits: bits, .. } = self.input;
        let (stride, group_columns) = (self.method.patch_words(), self.problem.columns / groups);
        let patches = &mut own.patches[..rows.len().next_multiple_of(ROW_UNIT) * stride];
        let sums = &mut own.sums[..rows.len()];
        let row_words = (groups * bits).div_ceil(WORD_BITS);

        for group in columns.start / group_columns..columns.end.div_ceil(group_columns) {
            let source = GroupInput { words: x, row_words, first_bit: group * bits, bits };
            let target = (&mut *patches, stride);
            gather(self.partition.cpu, &self.problem, &source, rows.clone(), target, own.padded);
            self.method.prepare(patches, own.method);

            let mut start = columns.start.max(group * group_columns);
            let group_end = columns.end.min((group + 1) * group_columns);
            while start < group_end {
                let first = start / WORD_BITS * WORD_BITS;
                let end = group_end.min(first + NC);
                let words = start / WORD_BITS..end.div_ceil(WORD_BITS);
                self.tile(patches, own.padded, packed, words, own.method, sums);

                // A word that groups share is multiplied for each, and each keeps its own columns.
                let whole = if end == columns.end { end } else { end / WORD_BITS * WORD_BITS };
                if first < start || whole < end {
                    for (sums, pending) in sums.iter_mut().zip(&mut *own.pending) {
                        sums[..start - first].copy_from_slice(&pending[..start - first]);
                        pending[..end - whole].copy_from_slice(&sums[whole - first..end - first]);
                    }
                }
                if first < whole {
                    sink(rows.clone(), first..whole, self.weights.sum_type.view(sums), own.sink);
                }
                start = end;
            }
        }
    }

    /// Multiplies the patches by these words of the weights, and puts in the true padding.
    fn tile(
        &self,
        patches: &[u32],
        padded: &[RowSet],
        packed: &[u8],
        words: Range<usize>,
        scratch: &mut [u8],
        sums: &mut [SumRow],
    ) {
        let panels = [words.start, words.end - 1].map(|word| self.weights.panel(packed, word));
        self.method.multiply(patches, scratch, words.start, &panels[..words.len()], sums);
        vectorized(
            self.partition.cpu,
            #[inline(always)]
            || {
                for (place, word) in words.enumerate() {
                    self.weights.correct(packed, word, padded, (sums, place));
                }
            },
        );
    }
}

impl ConvKernel for BinaryGemm {
    fn name(&self) -> &'static str {
        self.method.name()
    }

    fn scratch_bytes(&self) -> usize {
        let own = Carver::measure(|carver| self.thread_scratch(carver));
        Carver::measure(|carver| self.expanded(carver))
            .saturating_add(self.packed.scratch_bytes(self.partition.cpu, own))
    }

    fn run(
        &self,
        x: &[u32],
        weights: &[u32],
        scratch: &mut [u8],
        sink: &TileSink,
        _: Option<RowsAhead>,
    ) {
        let (cpu, mut carver) = (self.partition.cpu, Carver::new(scratch));
        let (expanded, pack) = (
            self.expanded(&mut carver),
            self.weights.packer(|from, to| self.method.pack(from, to)),
        );
        let (packed, scratch) = self.packed.get(cpu, weights, carver.rest(), &pack);
        let x = self.input.expansion.as_ref().map_or(x, |expansion| {
            let expanded = cast_slice_mut(expanded);
            expansion.run(cpu, x, expanded);
            expanded
        });
        cpu.for_each(self.partition.tasks(), scratch, &|task, scratch| {
            let own = self.thread_scratch(&mut Carver::new(scratch));
            self.block(x, packed, task, own, sink);
        });
    }
}
