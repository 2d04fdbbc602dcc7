//! Keeps long sums of floats from drifting, by compensated summation of blocks.

use bitgrad_ir::MAX_F32_TERMS;

use super::factor::Number;
use super::{MR, NR};

/// What the earlier blocks of terms have added to a tile.
#[derive(Default)]
pub(super) struct Totals<T> {
    terms: usize,
    /// Most sums have a single block, and do not pay for clearing it.
    totals: Option<[T; MR * NR]>,
}

impl<T: Number> Totals<T> {
    /// Notes that `sums` have got more terms, and empties them at the end of a block.
    #[inline]
    pub fn count(&mut self, terms: usize, sums: &mut [T]) {
        self.terms += terms;
        if !T::IS_EXACT && self.terms >= MAX_F32_TERMS {
            let totals = self.totals.get_or_insert_with(|| [T::default(); MR * NR]);
            totals.iter_mut().zip(sums).for_each(|(total, sum)| total.take_from(sum));
            self.terms = 0;
        }
    }

    pub fn finish(&self, sums: &mut [T]) {
        if let Some(totals) = &self.totals {
            sums.iter_mut().zip(totals).for_each(|(sum, &total)| *sum = *sum + total);
        }
    }
}
