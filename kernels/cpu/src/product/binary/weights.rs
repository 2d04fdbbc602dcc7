//! The weights as panels, and what padding other than +1 adds to a sum.

use core::array::from_fn;

use bitgrad_ir::{ALIGNMENT, Fill, WORD_BITS};
use bytemuck::{cast_slice, cast_slice_mut};

use super::bits::{sum_columns, vectorized};
use super::geometry::Geometry;
use super::method::{Method, Sums};
use super::patches::RowSet;
use crate::Cpu;
use crate::parallel::Disjoint;

type Correction = [f32; WORD_BITS];

/// Each word of the weights' rows becomes the method's panel, then one correction for each tap.
pub(super) struct WeightLayout {
    words: usize,
    depth: usize,
    tap_rows: usize,
    fill: Fill,
    /// All taps, or none if no sum needs correcting.
    pub corrected_taps: usize,
    panel_bytes: usize,
}

impl WeightLayout {
    pub(super) fn new(geometry: &Geometry, method: &dyn Method) -> Self {
        let is_corrected = geometry.fill != Fill::PlusOne && geometry.has_padding();
        Self {
            words: geometry.columns.div_ceil(WORD_BITS),
            depth: geometry.depth(),
            tap_rows: geometry.group_inputs,
            fill: geometry.fill,
            corrected_taps: if is_corrected { geometry.taps() } else { 0 },
            panel_bytes: method.panel_bytes().next_multiple_of(ALIGNMENT),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.words.saturating_mul(self.stride())
    }

    /// What [`WeightLayout::repack`] needs on each thread.
    pub(super) fn scratch_bytes(&self) -> usize {
        if self.stride() == 0 { 0 } else { self.depth * size_of::<u32>() }
    }

    fn stride(&self) -> usize {
        self.panel_bytes + self.corrected_taps * size_of::<Correction>()
    }

    pub(super) fn repack(
        &self,
        cpu: Cpu,
        method: &dyn Method,
        weights: &[u32],
        packed: &mut [u8],
        scratch: &mut [u8],
    ) {
        let packed = Disjoint::new(packed);
        cpu.for_each(self.words, scratch, &|word, scratch| {
            let column: &mut [u32] = cast_slice_mut(&mut scratch[..self.scratch_bytes()]);
            for (own, row) in column.iter_mut().zip(weights.chunks_exact(self.words)) {
                *own = row[word];
            }
            // SAFETY: each task has its own word.
            let part = unsafe { packed.part(word * self.stride()..(word + 1) * self.stride()) };
            let (panel, corrections) = part.split_at_mut(self.panel_bytes);
            method.repack(column, panel);
            self.write_corrections(cpu, column, cast_slice_mut(corrections));
        });
    }

    /// Patches hold +1 in the padding, so a padded tap has added the sum of its weights.
    fn write_corrections(&self, cpu: Cpu, column: &[u32], corrections: &mut [Correction]) {
        let factor = f32::from(self.fill.value() - 1);
        vectorized(
            cpu,
            #[inline(always)]
            || {
                for (correction, tap) in corrections.iter_mut().zip(column.chunks(self.tap_rows)) {
                    let sums = sum_columns(tap.len(), |row| tap[row]);
                    *correction = from_fn(|column| factor * sums[column]);
                }
            },
        );
    }

    pub(super) fn panel<'a>(&self, weights: &'a [u32], packed: &'a [u8], word: usize) -> &'a [u8] {
        if self.panel_bytes == 0 {
            return cast_slice(&weights[word..]);
        }
        &packed[word * self.stride()..][..self.panel_bytes]
    }

    /// Corrects the columns of `word`, which are the `place`th 32 of `sums`.
    #[inline(always)]
    pub(super) fn correct(
        &self,
        packed: &[u8],
        word: usize,
        padded: &[RowSet],
        (sums, place): (&mut [Sums], usize),
    ) {
        let corrections = &packed[word * self.stride()..][self.panel_bytes..self.stride()];
        for (&correction, &rows) in cast_slice::<_, Correction>(corrections).iter().zip(padded) {
            let mut rows = rows;
            while rows != 0 {
                let sums = &mut sums[rows.trailing_zeros() as usize][place * WORD_BITS..];
                for (sum, correction) in sums[..WORD_BITS].iter_mut().zip(correction) {
                    *sum += correction;
                }
                rows &= rows - 1;
            }
        }
    }
}
