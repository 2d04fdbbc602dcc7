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

/// What holds the total of the passes before the last. The narrower one, where the depth allows
/// it, leaves more of the cache to the binary kernel.
pub(super) trait Total: Pod + Into<i32> {
    fn truncating(total: i32) -> Self;
}

impl Total for i16 {
    #[inline(always)]
    fn truncating(total: i32) -> Self {
        total as i16
    }
}

impl Total for i32 {
    #[inline(always)]
    fn truncating(total: i32) -> Self {
        total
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

// Each case is a loop of its own over arrays that it has copied, or the compiler does not vectorize it.
impl<T: Sum> Strip<'_, T> {
    /// Adds it to the total of the passes so far.
    pub fn accumulate<U: Total>(self, totals: &mut [[U; WORD_BITS]]) {
        vectorized(
            self.cpu,
            #[inline(always)]
            move || {
                let rows = totals.iter_mut().enumerate();
                if self.is_first {
                    for (row, total) in rows {
                        *total = narrowed(self.scaled(row));
                    }
                } else {
                    for (row, total) in rows {
                        *total = narrowed(plus(self.scaled(row), *total));
                    }
                }
            },
        );
    }

    /// Writes the true sums, at this `place` of each row. `row_terms` is empty if all are zero.
    pub fn finish<U: Total>(
        self,
        totals: &[[U; WORD_BITS]],
        (row_terms, column_terms): (&[i32], Word),
        (rows, place): (&mut [TileRow], usize),
    ) {
        vectorized(
            self.cpu,
            #[inline(always)]
            move || {
                let rows = rows.iter_mut().enumerate();
                if self.is_first {
                    for (row, sums) in rows {
                        sums[place] = finished(self.scaled(row), row_terms.get(row), column_terms);
                    }
                } else {
                    for ((row, sums), &total) in rows.zip(totals) {
                        let total = plus(self.scaled(row), total);
                        sums[place] = finished(total, row_terms.get(row), column_terms);
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn scaled(self, row: usize) -> Word {
        let mut scaled = [0; WORD_BITS];
        for (scaled, sum) in scaled.iter_mut().zip(&self.sums[row * NC..][..WORD_BITS]) {
            *scaled = self.coefficient.wrapping_mul(sum.integer());
        }
        scaled
    }
}

#[inline(always)]
fn plus<U: Total>(mut sums: Word, terms: [U; WORD_BITS]) -> Word {
    sums.iter_mut().zip(&terms).for_each(|(sum, &term)| *sum = sum.wrapping_add(term.into()));
    sums
}

#[inline(always)]
fn finished(total: Word, row_term: Option<&i32>, column_terms: Word) -> Word {
    let mut sums = plus(plus(total, column_terms), [*row_term.unwrap_or(&0); WORD_BITS]);
    sums.iter_mut().for_each(|sum| *sum >>= SCALE_BITS);
    sums
}

#[inline(always)]
fn narrowed<U: Total>(sums: Word) -> [U; WORD_BITS] {
    let mut totals = [U::truncating(0); WORD_BITS];
    totals.iter_mut().zip(&sums).for_each(|(total, &sum)| *total = U::truncating(sum));
    totals
}
