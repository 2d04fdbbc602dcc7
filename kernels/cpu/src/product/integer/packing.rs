//! Puts the weights into panels, at the width that they came in.

use alloc::vec::Vec;
use core::ops::Range;

use super::coding::Coding;
use super::microkernel::{Line, NR, Terms};
use super::problem::Problem;
use super::staging::Staging;
use crate::Cpu;
use crate::parallel::Disjoint;
use crate::product::tasks::{block, unravel};
use crate::product::vectorized;

/// The panels that a task packs. It writes to a line of each in turn, so they must fit a cache set.
const TASK_PANELS: usize = 8;

/// Taps whose cells lie end to end share words. Each such run starts a new word, and zeros fill its
/// last one, so that a word's terms are neighbours in the staged input.
pub(super) struct Packing {
    terms: Terms,
    /// Those of a field.
    pub bits: u32,
    /// A field is its byte plus `addend`.
    coding: Coding,
    addend: i8,
    /// The offset of the left factor's coding.
    left_offset: i32,
    /// For each tap, the place of its first weight among the fields of a column.
    places: Vec<usize>,
    /// For each word, the bytes from a window's first term to the word's.
    pub words: Vec<usize>,
    /// Those of each group of each matrix.
    pub panels: usize,
}

impl Packing {
    pub fn new(problem: &Problem, staging: &Staging, terms: Terms) -> Self {
        let (bits, coding) = (problem.field_bits(), problem.right.coding);
        let (coding, addend) = match (bits, coding.bits) {
            (8, 8) => (coding, i8::MIN),
            (8, _) => (coding, coding.offset as i8),
            _ => (coding.undoubled(), 0),
        };
        let per_word = (u32::BITS / bits) as usize;
        let (mut places, mut words) = (Vec::new(), Vec::new());
        for run in staging.taps.chunk_by(|tap, next| problem.groups == 1 && *next == tap + 1) {
            places.extend((0..run.len()).map(|tap| words.len() * per_word + tap * problem.inputs));
            let firsts = (0..run.len() * problem.inputs).step_by(per_word);
            words.extend(firsts.map(|term| run[0] * staging.cell_bytes + term * terms.bytes()));
        }
        let (left_offset, panels) = (staging.coding.offset, problem.outputs.div_ceil(NR));
        Self { terms, bits, coding, addend, left_offset, places, words, panels }
    }

    /// What a weight has beyond its field.
    pub fn offset(&self) -> i32 {
        self.coding.offset - i32::from(self.addend)
    }

    pub fn panel_lines(&self) -> usize {
        1 + self.words.len()
    }

    pub fn lines(&self, problem: &Problem) -> usize {
        (problem.matrices * problem.groups * self.panels).saturating_mul(self.panel_lines())
    }

    fn per_word(&self) -> usize {
        (u32::BITS / self.bits) as usize
    }

    /// What each thread needs.
    pub fn scratch_bytes(&self, problem: &Problem) -> usize {
        if problem.right.is_transposed { self.words.len() * self.per_word() } else { 0 }
    }

    pub fn pack(
        &self,
        cpu: Cpu,
        problem: &Problem,
        weights: &[u8],
        packed: &mut [Line],
        scratch: &mut [u8],
    ) {
        let grid = [problem.matrices, problem.groups, self.panels.div_ceil(TASK_PANELS)];
        let (packed, matrix_bytes) = (Disjoint::new(packed), weights.len() / problem.matrices);
        cpu.for_each(grid.iter().product(), scratch, &|task, scratch| {
            let [matrix, group, index] = unravel(task, grid);
            let outputs = block(index, TASK_PANELS * NR, problem.outputs);
            let first = (matrix * problem.groups + group) * self.panels + index * TASK_PANELS;
            let [start, end] = [first, first + outputs.len().div_ceil(NR)];
            // SAFETY: each task has panels of its own.
            let panels =
                unsafe { packed.part(start * self.panel_lines()..end * self.panel_lines()) };
            panels.fill([0; NR]);
            let source = Source { problem, weights: &weights[matrix * matrix_bytes..], group };
            vectorized(
                cpu,
                #[inline(always)]
                || match problem.right.is_transposed {
                    true => self.pack_columns(cpu, source, outputs, panels, scratch),
                    false => self.pack_rows(cpu, source, outputs, panels),
                },
            );
            for sum in panels.iter_mut().step_by(self.panel_lines()).flatten() {
                *sum = self.column_offset(problem, *sum);
            }
        });
    }

    /// Writes the words, and adds up each column's bytes in the first line.
    #[inline(always)]
    fn pack_rows(&self, cpu: Cpu, source: Source, outputs: Range<usize>, panels: &mut [Line]) {
        let Source { problem, weights, group } = source;
        let mut bytes = [[0; NR]; TASK_PANELS];
        // Both are powers of two.
        let [word_shift, slot_shift] = [self.per_word(), self.terms.slots()].map(usize::ilog2);
        for (&tap, &first) in problem.taps.iter().zip(&self.places) {
            for (input, place) in (0..problem.inputs).zip(first..) {
                let row = problem.right.row(weights, tap * problem.inputs + input);
                let own = &mut bytes.as_flattened_mut()[..outputs.len()];
                self.coding.decode(cpu, row, group * problem.outputs + outputs.start, own);
                let (word, term) = (place >> word_shift, place as u32 & ((1 << word_shift) - 1));
                let (field, slot) = (term >> slot_shift, term & ((1 << slot_shift) - 1));
                let shift = slot * (u32::BITS >> slot_shift) + field * self.bits;
                for (index, bytes) in bytes[..outputs.len().div_ceil(NR)].iter().enumerate() {
                    let first = index * self.panel_lines();
                    let (mut sums, mut words) = (panels[first], panels[first + 1 + word]);
                    for column in 0..NR {
                        sums[column] = sums[column].wrapping_add(bytes[column].into());
                        words[column] |=
                            u32::from(bytes[column].wrapping_add_signed(self.addend)) << shift;
                    }
                    (panels[first], panels[first + 1 + word]) = (sums, words);
                }
            }
        }
    }

    /// The same, from weights whose rows run along the terms.
    #[inline(always)]
    fn pack_columns(
        &self,
        cpu: Cpu,
        source: Source,
        outputs: Range<usize>,
        panels: &mut [Line],
        scratch: &mut [u8],
    ) {
        let Source { problem, weights, group } = source;
        let fields = &mut scratch[..self.scratch_bytes(problem)];
        fields.fill(0);
        for (column, output) in outputs.enumerate() {
            let mut sum = 0_u32;
            for (&tap, &first) in problem.taps.iter().zip(&self.places) {
                let row = problem.right.row(weights, tap * problem.outputs + output);
                let own = &mut fields[first..][..problem.inputs];
                self.coding.decode(cpu, row, group * problem.inputs, own);
                for byte in own {
                    sum = sum.wrapping_add((*byte).into());
                    *byte = byte.wrapping_add_signed(self.addend);
                }
            }
            let panel = &mut panels[column / NR * self.panel_lines()..][..self.panel_lines()];
            panel[0][column % NR] = sum;
            for (line, fields) in panel[1..].iter_mut().zip(fields.chunks_exact(self.per_word())) {
                let join = |word: u32, slots: u32| word << self.bits | slots;
                let halves = |&[low, high]: &[u8; 2]| u32::from_le_bytes([low, 0, high, 0]);
                line[column % NR] = match self.terms {
                    Terms::I16 => fields.as_chunks().0.iter().map(halves).rfold(0, join),
                    _ => {
                        fields.as_chunks().0.iter().copied().map(u32::from_le_bytes).rfold(0, join)
                    }
                };
            }
        }
    }

    /// Turns the sum of a column's bytes into what the left factor's offset adds to its products.
    #[inline]
    pub fn column_offset(&self, problem: &Problem, sum: u32) -> u32 {
        let (offset, doubles) = (self.coding.offset, self.bits == 1);
        let offsets = (problem.depth() as u32).wrapping_mul(offset.cast_unsigned());
        let weights = (sum << u32::from(doubles)).wrapping_add(offsets);
        weights.wrapping_mul(self.left_offset.cast_unsigned())
    }
}

/// One group of one matrix.
#[derive(Clone, Copy)]
struct Source<'a> {
    problem: &'a Problem,
    weights: &'a [u8],
    group: usize,
}
