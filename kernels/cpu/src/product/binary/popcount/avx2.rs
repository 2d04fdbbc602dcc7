//! MR = 1: two shuffles count the bits of each byte.

use core::arch::x86_64::*;

use bitgrad_ir::WORD_BITS;
use bytemuck::cast;

use super::{BYTE_STEPS, PanelRow, SumRow};

#[target_feature(enable = "avx2")]
pub(super) fn microkernel(
    patches: &[u32],
    panel: &[PanelRow],
    depth: i32,
    sums: &mut [SumRow],
    first: usize,
) {
    const BITS_IN: [u8; 16] = [0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4];
    let (table, nibble) = (cast([BITS_IN; 2]), _mm256_set1_epi8(0x0F));
    let bits_in = |bytes| _mm256_shuffle_epi8(table, _mm256_and_si256(bytes, nibble));

    for (patch, sums) in patches.chunks_exact(panel.len()).zip(sums) {
        let mut totals = [_mm256_set1_epi32(depth); 4];
        for (words, steps) in patch.chunks(BYTE_STEPS).zip(panel.chunks(BYTE_STEPS)) {
            let mut bytes = [_mm256_setzero_si256(); 4];
            for (&word, &step) in words.iter().zip(steps) {
                let word = _mm256_set1_epi32(word.cast_signed());
                for (bytes, weights) in bytes.iter_mut().zip(cast::<_, [__m256i; 4]>(step)) {
                    let bits = _mm256_xor_si256(word, weights);
                    let high = bits_in(_mm256_srli_epi16::<4>(bits));
                    *bytes = _mm256_add_epi8(*bytes, _mm256_add_epi8(bits_in(bits), high));
                }
            }
            for (total, bytes) in totals.iter_mut().zip(bytes) {
                let halves = _mm256_maddubs_epi16(bytes, _mm256_set1_epi8(-2));
                *total = _mm256_add_epi32(*total, _mm256_madd_epi16(halves, _mm256_set1_epi16(1)));
            }
        }
        for (sums, total) in
            sums[first..][..WORD_BITS].as_chunks_mut::<8>().0.iter_mut().zip(totals)
        {
            *sums = cast(total);
        }
    }
}
