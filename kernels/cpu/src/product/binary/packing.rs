//! Packs the weights into panels, beside the corrections for padding other than +1.

use core::array::from_fn;
use core::ops::AddAssign;

use bitgrad_ir::{ALIGNMENT, Fill, WORD_BITS};
use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};

use super::bits::sum_columns;
use super::im2col::RowSet;
use super::method::{NC, SumRow, SumType};
use super::problem::ConvProblem;
use crate::Cpu;
use crate::parallel::Disjoint;
use crate::product::vectorized;

/// What one padded tap adds to each column of a panel, in the [`SumType`].
type Correction = [u32; WORD_BITS];

/// Packs a panel from one word of each row of the weights.
type PackPanel<'a> = dyn Fn(&[u32], &mut [u8]) + Sync + 'a;

/// Each word of the weights' rows becomes the method's panel, then one correction for each tap.
pub(super) struct Packing {
    words: usize,
    depth: usize,
    tap_rows: usize,
    fill: Fill,
    /// All taps, or none if no sum needs correcting.
    pub corrected_taps: usize,
    pub sum_type: SumType,
    panel_bytes: usize,
}

impl Packing {
    pub(super) fn new(problem: &ConvProblem, sum_type: SumType, panel_bytes: usize) -> Self {
        let is_corrected = problem.fill != Fill::PlusOne && problem.has_padding();
        Self {
            words: problem.columns.div_ceil(WORD_BITS),
            depth: problem.depth(),
            tap_rows: problem.group_inputs,
            fill: problem.fill,
            corrected_taps: if is_corrected { problem.taps() } else { 0 },
            sum_type,
            panel_bytes: panel_bytes.next_multiple_of(ALIGNMENT),
        }
    }

    /// The packed bytes, and the scratch that [`Packing::pack`] needs on each thread.
    pub(super) fn sizes(&self) -> [usize; 2] {
        [self.words.saturating_mul(self.stride()), self.depth * size_of::<u32>()]
    }

    fn stride(&self) -> usize {
        self.panel_bytes + self.corrected_taps * size_of::<Correction>()
    }

    /// Packs all panels with `pack_panel`, as a [`Pack`](super::weights::Pack).
    pub(super) fn packer(
        &self,
        pack_panel: impl Fn(&[u32], &mut [u8]) + Sync,
    ) -> impl Fn(Cpu, &[u32], &mut [u8], &mut [u8]) {
        move |cpu, weights, packed, scratch| self.pack(cpu, &pack_panel, weights, packed, scratch)
    }

    fn pack(
        &self,
        cpu: Cpu,
        pack_panel: &PackPanel,
        weights: &[u32],
        packed: &mut [u8],
        scratch: &mut [u8],
    ) {
        let packed = Disjoint::new(packed);
        cpu.for_each(self.words, scratch, &|word, scratch| {
            let column: &mut [u32] = cast_slice_mut(&mut scratch[..self.sizes()[1]]);
            for (own, row) in column.iter_mut().zip(weights.chunks_exact(self.words)) {
                *own = row[word];
            }
            // SAFETY: each task has its own word.
            let part = unsafe { packed.part(word * self.stride()..(word + 1) * self.stride()) };
            let (panel, corrections) = part.split_at_mut(self.panel_bytes);
            pack_panel(column, panel);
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
                    let terms: [f32; WORD_BITS] = from_fn(|column| factor * sums[column]);
                    *correction = match self.sum_type {
                        SumType::I32 => cast(terms.map(|term| term as i32)),
                        SumType::F32 => cast(terms),
                    };
                }
            },
        );
    }

    pub(super) fn panel<'a>(&self, packed: &'a [u8], word: usize) -> &'a [u8] {
        &packed[word * self.stride()..][..self.panel_bytes]
    }

    /// Corrects the columns of `word`, which are the `place`th 32 of `sums`.
    #[inline(always)]
    pub(super) fn correct(
        &self,
        packed: &[u8],
        word: usize,
        padded: &[RowSet],
        (sums, place): (&mut [SumRow], usize),
    ) {
        let corrections = &packed[word * self.stride()..][self.panel_bytes..self.stride()];
        match self.sum_type {
            SumType::I32 => add::<i32>(corrections, padded, sums, place),
            SumType::F32 => add::<f32>(corrections, padded, sums, place),
        }
    }
}

/// Adds each tap's correction to the rows where that tap is padding.
#[inline(always)]
fn add<T: Pod + AddAssign>(
    corrections: &[u8],
    padded: &[RowSet],
    sums: &mut [SumRow],
    place: usize,
) {
    let sums: &mut [[T; NC]] = cast_slice_mut(sums);
    for (&correction, &rows) in cast_slice::<_, [T; WORD_BITS]>(corrections).iter().zip(padded) {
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
