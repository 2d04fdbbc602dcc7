//! Adds up the tiles of the passes.

use bitgrad_ir::WORD_BITS;
use bytemuck::Pod;

use super::decomposition::SCALE_BITS;
use crate::Cpu;
use crate::product::binary::NC;
use crate::product::vectorized;

/// The sums of a word of columns. Those past the last column are garbage, so arithmetic wraps.
pub(super) type Word = [i32; WORD_BITS];

/// A row of a tile.
pub(super) type TileRow = [Word; NC / WORD_BITS];

/// A sum as a binary kernel leaves it.
pub(super) trait Sum: Pod {
    fn integer(self) -> i32;
}

impl Sum for i32 {
    #[inline(always)]
    fn integer(self) -> i32 {
        self
    }
}

impl Sum for f32 {
    /// Exact below 2^22. Unlike a cast, which must saturate, it is two vector instructions.
    #[inline(always)]
    fn integer(self) -> i32 {
        const BIAS: f32 = (3 << 22) as f32;
        (self + BIAS).to_bits().wrapping_sub(BIAS.to_bits()).cast_signed()
    }
}

/// One word of the columns of a pass's tile. The rows of `sums` lie [`NC`] apart.
#[derive(Clone, Copy)]
pub(super) struct Strip<'a, T> {
    pub cpu: Cpu,
    pub sums: &'a [T],
    pub coefficient: i32,
    /// Whether no pass came before.
    pub is_first: bool,
}

impl<T: Sum> Strip<'_, T> {
    /// Adds it to the total of the passes so far.
    pub fn accumulate(self, totals: &mut [Word]) {
        vectorized(
            self.cpu,
            #[inline(always)]
            move || {
                for (row, total) in totals.iter_mut().enumerate() {
                    *total = self.added(row, if self.is_first { [0; WORD_BITS] } else { *total });
                }
            },
        );
    }

    /// Writes the true sums, at this `place` of each row. `row_terms` is empty if all are zero.
    pub fn finish(
        self,
        totals: &[Word],
        (row_terms, column_terms): (&[i32], Word),
        (rows, place): (&mut [TileRow], usize),
    ) {
        vectorized(
            self.cpu,
            #[inline(always)]
            move || {
                for (row, finished) in rows.iter_mut().enumerate() {
                    let mut sums = self.added(row, column_terms);
                    if !self.is_first {
                        let pairs = sums.iter_mut().zip(&totals[row]);
                        pairs.for_each(|(sum, &total)| *sum = sum.wrapping_add(total));
                    }
                    let row_term = row_terms.get(row).copied().unwrap_or(0);
                    sums.iter_mut().for_each(|sum| *sum = sum.wrapping_add(row_term) >> SCALE_BITS);
                    finished[place] = sums;
                }
            },
        );
    }

    #[inline(always)]
    fn added(self, row: usize, mut total: Word) -> Word {
        for (total, sum) in total.iter_mut().zip(&self.sums[row * NC..][..WORD_BITS]) {
            *total = total.wrapping_add(self.coefficient.wrapping_mul(sum.integer()));
        }
        total
    }
}
