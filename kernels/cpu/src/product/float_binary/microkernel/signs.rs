//! Turns bits that lie along channels into bits that lie along the depth of a product.

use bitgrad_ir::WORD_BITS;

use super::KC;

/// Bit `row` of `columns[column]` becomes bit `column` of `rows[row]`.
#[inline(always)]
pub(super) fn transpose(rows: &[u32; KC], columns: &mut [u64; WORD_BITS]) {
    // The two halves of each word hold two square matrices, which are transposed side by side.
    let mut words: [u64; WORD_BITS] =
        core::array::from_fn(|row| u64::from(rows[row]) | u64::from(rows[row + WORD_BITS]) << 32);
    swap_corners::<16>(&mut words, 0x0000_FFFF_0000_FFFF);
    swap_corners::<8>(&mut words, 0x00FF_00FF_00FF_00FF);
    swap_corners::<4>(&mut words, 0x0F0F_0F0F_0F0F_0F0F);
    swap_corners::<2>(&mut words, 0x3333_3333_3333_3333);
    swap_corners::<1>(&mut words, 0x5555_5555_5555_5555);
    *columns = words;
}

/// Swaps the two off-diagonal quarters of every square of side `2 * HALF`.
#[inline(always)]
fn swap_corners<const HALF: usize>(words: &mut [u64; WORD_BITS], low_columns: u64) {
    for square in words.chunks_exact_mut(2 * HALF) {
        let (upper, lower) = square.split_at_mut(HALF);
        for (upper, lower) in upper.iter_mut().zip(lower) {
            let difference = (*upper >> HALF ^ *lower) & low_columns;
            *upper ^= difference << HALF;
            *lower ^= difference;
        }
    }
}

/// See [`super::LutKernels::splice_signs`].
#[inline(always)]
pub(super) fn splice([low, high]: [&[u64]; 2], shift: u32, mask: u64, signs: &mut [u64]) {
    for ((signs, low), high) in signs.iter_mut().zip(low).zip(high) {
        *signs |= (low >> shift | high << 1 << (u64::BITS - 1 - shift)) & mask;
    }
}
