//! Moving and counting bits.
//!
//! A word of 32 columns is *spread* into 32 bytes so that byte `b` of lane `j` belongs to column
//! `8 * b + j`. In that order, neither spreading nor widening moves anything between lanes.

use core::array::from_fn;
use core::hint::black_box;

use bitgrad_ir::WORD_BITS;

/// One byte for each of 32 columns.
pub(super) type Spread = [u32; 8];

/// Each lane's shift. As constants, the compiler would treat every lane differently.
#[inline(always)]
fn shifts() -> Spread {
    *black_box(&[0, 1, 2, 3, 4, 5, 6, 7])
}

#[inline(always)]
fn spread(word: u32, shifts: Spread) -> Spread {
    from_fn(|lane| word.wrapping_shr(shifts[lane]) & 0x0101_0101)
}

/// Each column's byte gets its bit of `rows[i]` as bit `i`. There are at most eight rows.
#[inline(always)]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) fn stack(rows: &[u32]) -> Spread {
    let (mut bytes, shifts) = ([0; 8], shifts());
    for (place, &row) in rows.iter().enumerate() {
        let bits = spread(row, shifts);
        bytes = from_fn(|lane| bytes[lane] | bits[lane] << place);
    }
    bytes
}

/// Bit `i` of word `j` becomes bit `j` of word `i`.
#[inline(always)]
pub(crate) fn transpose(mut words: [u32; WORD_BITS]) -> [u32; WORD_BITS] {
    /// Swaps the two off-diagonal quarters of every square of twice this side.
    #[inline(always)]
    fn swap<const SIDE: usize>(words: &mut [u32; WORD_BITS]) {
        let mask = u32::MAX / ((1 << SIDE) + 1);
        for square in words.chunks_exact_mut(2 * SIDE) {
            let (upper, lower) = square.split_at_mut(SIDE);
            for (upper, lower) in upper.iter_mut().zip(lower) {
                let difference = (*upper >> SIDE ^ *lower) & mask;
                (*upper, *lower) = (*upper ^ difference << SIDE, *lower ^ difference);
            }
        }
    }
    swap::<16>(&mut words);
    swap::<8>(&mut words);
    swap::<4>(&mut words);
    swap::<2>(&mut words);
    swap::<1>(&mut words);
    words
}

/// The sum of each column's signs, over `word(0..rows)`.
#[inline(always)]
pub(in crate::product) fn sum_columns(
    rows: usize,
    mut word: impl FnMut(usize) -> u32,
) -> [f32; WORD_BITS] {
    let (mut sums, mut start, shifts) = ([rows as f32; WORD_BITS], 0, shifts());
    while start < rows {
        let end = rows.min(start + usize::from(u8::MAX));
        let mut bytes = [0_u32; 8];
        for row in start..end {
            let bits = spread(word(row), shifts);
            bytes = from_fn(|lane| bytes[lane].wrapping_add(bits[lane]));
            // Keeps the compiler from vectorizing across rows, rather than across lanes.
            black_box(());
        }
        for (place, sums) in sums.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            for (sum, bytes) in sums.iter_mut().zip(bytes) {
                *sum -= 2.0 * (bytes >> (8 * place) & 0xFF).cast_signed() as f32;
            }
        }
        start = end;
    }
    sums
}

/// A word whose lowest `len` bits are set, for `len` from 1 to 32.
#[inline(always)]
pub(super) fn low_bits(len: usize) -> u32 {
    u32::MAX >> (WORD_BITS - len)
}

/// The `len` bits from bit `start`, for `len` from 1 to 32.
#[inline(always)]
pub(super) fn read(words: &[u32], start: usize, len: usize) -> u32 {
    let (low, high) = (words[start / WORD_BITS], words[(start + len - 1) / WORD_BITS]);
    ((u64::from(high) << WORD_BITS | u64::from(low)) >> (start % WORD_BITS)) as u32 & low_bits(len)
}

/// Sets, from bit `start` on, the bits that are set in `value`, which has `len` of them.
#[inline(always)]
pub(in crate::product) fn merge(words: &mut [u32], start: usize, len: usize, value: u32) {
    let shifted = u64::from(value) << (start % WORD_BITS);
    words[start / WORD_BITS] |= shifted as u32;
    words[(start + len - 1) / WORD_BITS] |= (shifted >> WORD_BITS) as u32;
}

/// The start and the length of each word of a run of `len` bits.
#[inline(always)]
pub(in crate::product) fn words_of(len: usize) -> impl Iterator<Item = (usize, usize)> {
    let starts = (0..len.div_ceil(WORD_BITS)).map(|word| word * WORD_BITS);
    starts.map(move |start| (start, WORD_BITS.min(len - start)))
}
