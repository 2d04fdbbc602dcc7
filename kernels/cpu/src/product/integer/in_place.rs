//! Large constant weights of two bits, with a row for each output, are read where they lie. A packed
//! copy would double the memory of a language model.

use alloc::vec::Vec;
use core::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::microkernel::{BLOCK, Job, Line, MR, Microkernels, NR, RowJob, RowKernels, Rows, Terms};
use super::packing::Packing;
use super::problem::Problem;
use crate::Cpu;
use crate::product::vectorized;

/// Smaller weights stay in the caches, where packed ones are faster.
const LEAST_BYTES: usize = 64 << 10;

const WORD_TERMS: usize = 16;
const LINE_TERMS: usize = WORD_TERMS * NR;

pub(super) struct InPlace {
    cpu: Cpu,
    kernels: RowKernels,
    terms: Terms,
    /// Those of one output.
    words: usize,
    flips: u32,
    /// As in the first line of a panel.
    column_offsets: Vec<u32>,
    /// Whether a region has so few rows that they meet the weights as they are. More rows share the
    /// cost of packing each tile's.
    pub has_few_rows: bool,
}

impl InPlace {
    /// For regions of so many rows, if it applies.
    pub fn new(
        cpu: Cpu,
        problem: &Problem,
        (microkernels, packing): (&Microkernels, &Packing),
        weights: &[u8],
        rows: usize,
    ) -> Option<Self> {
        let Problem { inputs, outputs, right, .. } = *problem;
        let applies = right.is_transposed
            && packing.bits == 2
            && (problem.groups, problem.matrices, &problem.taps[..]) == (1, 1, &[0])
            && inputs >= LINE_TERMS
            && inputs.is_multiple_of(WORD_TERMS)
            && outputs * right.row_bytes >= LEAST_BYTES;
        if !applies {
            return None;
        }
        let (flips, mut column_offsets) = (right.coding.flips(), alloc::vec![0; outputs]);
        vectorized(
            cpu,
            #[inline(always)]
            || {
                for (offset, row) in column_offsets.iter_mut().zip(weights.chunks(right.row_bytes))
                {
                    let mut sum = 0_u32;
                    for &word in row.as_chunks().0 {
                        let fields = u32::from_le_bytes(word) ^ flips;
                        let nibbles = (fields & 0x3333_3333) + (fields >> 2 & 0x3333_3333);
                        let bytes = (nibbles + (nibbles >> 4)) & 0x0F0F_0F0F;
                        sum = sum.wrapping_add(bytes.wrapping_mul(0x0101_0101) >> 24);
                    }
                    *offset = packing.column_offset(problem, sum);
                }
            },
        );
        Some(Self {
            cpu,
            kernels: microkernels.row_major,
            terms: microkernels.terms,
            words: inputs / WORD_TERMS,
            flips,
            column_offsets,
            has_few_rows: rows <= MR,
        })
    }

    /// Those of the scratch, for tiles of this size.
    pub fn lines(&self, [rows, columns]: [usize; 2]) -> usize {
        match self.has_few_rows {
            true => rows * self.planes(),
            false => columns.div_ceil(NR) * (1 + self.words),
        }
    }

    /// The panels of these columns, as [`Packing`] makes them.
    pub fn pack(&self, weights: &[u8], columns: Range<usize>, panels: &mut [Line]) {
        for (first, panel) in columns.clone().step_by(NR).zip(panels.chunks_mut(1 + self.words)) {
            let (own, (offsets, lines)) =
                (first..columns.end.min(first + NR), panel.split_at_mut(1));
            offsets[0][..own.len()].copy_from_slice(&self.column_offsets[own.clone()]);
            // SAFETY: the kernels are this processor's.
            unsafe { (self.kernels.transpose)(self.rows(weights, own), lines) };
            let words = lines.as_flattened_mut();
            vectorized(
                self.cpu,
                #[inline(always)]
                || match self.terms {
                    Terms::I16 => deal(words, [(2, 0x0C0C_0C0C), (4, 0x00F0_00F0), (8, 0xFF00)]),
                    Terms::U8 | Terms::I8 => deal(words, [(6, 0x00CC_00CC), (12, 0xF0F0)]),
                },
            );
        }
    }

    /// Does a job for these columns without its panels. `staged` and `sums` are what it points to.
    pub fn multiply(
        &self,
        (job, staged, sums): (&Job, &[u8], &mut [i32]),
        weights: &[u8],
        columns: Range<usize>,
        scratch: &mut [Line],
    ) {
        let planes = &mut scratch[..job.rows.len() * self.planes()];
        for (&row, planes) in job.rows.iter().zip(planes.chunks_mut(self.planes())) {
            let terms = &staged[row..][..self.words * WORD_TERMS * self.terms.bytes()];
            vectorized(
                self.cpu,
                #[inline(always)]
                || match self.terms {
                    Terms::I16 => split::<u16, 8>(cast_slice(terms), cast_slice_mut(planes)),
                    Terms::U8 | Terms::I8 => split::<u8, 4>(terms, cast_slice_mut(planes)),
                },
            );
        }
        let Job { row_offsets, to_floats, stride, .. } = *job;
        let (column_offsets, weights) =
            (&self.column_offsets[columns.clone()], self.rows(weights, columns));
        let job = RowJob { weights, planes, column_offsets, row_offsets, to_floats, stride };
        // SAFETY: the kernels are this processor's.
        unsafe { (self.kernels.multiply)(&job, sums) }
    }

    /// The lines that one row's terms take.
    fn planes(&self) -> usize {
        self.words.div_ceil(NR).next_multiple_of(BLOCK) * WORD_TERMS / self.terms.slots()
    }

    fn rows<'a>(&self, weights: &'a [u8], columns: Range<usize>) -> Rows<'a> {
        let all = &cast_slice(weights)[columns.start * self.words..columns.end * self.words];
        Rows { all, words: self.words, flips: self.flips }
    }
}

/// Deals each word's terms out to its slots. Each step swaps the bits of a mask with those that lie
/// so far above them.
#[inline(always)]
fn deal<const STEPS: usize>(words: &mut [u32], steps: [(u32, u32); STEPS]) {
    for word in words {
        for (distance, mask) in steps {
            let changes = (*word ^ *word >> distance) & mask;
            *word ^= changes | changes << distance;
        }
    }
}

/// Sorts a row's terms by the field of a slot that each meets. See [`RowJob::planes`].
#[inline(always)]
fn split<T: Pod, const FIELDS: usize>(terms: &[T], planes: &mut [T]) {
    let slots = LINE_TERMS / FIELDS;
    for (line, planes) in planes.as_chunks_mut::<LINE_TERMS>().0.iter_mut().enumerate() {
        let start = (line * LINE_TERMS).min(terms.len() - LINE_TERMS);
        let own = terms[start..][..LINE_TERMS].as_chunks::<FIELDS>().0;
        for slot in 0..slots {
            for field in 0..FIELDS {
                planes[field * slots + slot] = own[slot][field];
            }
        }
        let overlap = ((line * LINE_TERMS - start) / FIELDS).min(slots);
        for plane in planes.chunks_exact_mut(slots).filter(|_| overlap > 0) {
            plane[..overlap].fill(T::zeroed());
        }
    }
}
