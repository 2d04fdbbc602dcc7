//! MR = 1. On x86, engines expand `i8x16.popcnt` into two table lookups, so
//! three steps first go through a full adder, which leaves two vectors to count.

use core::arch::wasm32::*;

use bitgrad_ir::WORD_BITS;
use bytemuck::cast;

use super::{BYTE_STEPS, PanelRow, SumRow};

pub(super) fn microkernel(
    patches: &[u32],
    panel: &[PanelRow],
    depth: i32,
    sums: &mut [SumRow],
    first: usize,
) {
    for (patch, sums) in patches.chunks_exact(panel.len()).zip(sums) {
        let sums = sums[first..][..WORD_BITS].as_chunks_mut::<16>().0;
        for (half, sums) in sums.iter_mut().enumerate() {
            let signed =
                |count| f32x4_convert_i32x4(i32x4_sub(i32x4_splat(depth), i32x4_shl(count, 1)));
            *sums = cast(count(patch, panel, half).map(signed));
        }
    }
}

/// The differing bits in each of 16 columns. More would not fit sixteen registers.
#[inline(always)]
fn count(patch: &[u32], panel: &[PanelRow], half: usize) -> [v128; 4] {
    let differing = |word: u32, step: &PanelRow| {
        cast::<_, [v128; 4]>(step.as_chunks::<16>().0[half])
            .map(|weights| v128_xor(u32x4_splat(word), weights))
    };
    let mut counts = [u32x4_splat(0); 4];
    for (words, steps) in patch.chunks(BYTE_STEPS / 3 * 3).zip(panel.chunks(BYTE_STEPS / 3 * 3)) {
        let mut bytes = [u8x16_splat(0); 4];
        let ((words, last_words), (steps, last_steps)) =
            (words.as_chunks::<3>(), steps.as_chunks::<3>());
        for (words, steps) in words.iter().zip(steps) {
            let [a, b, c] = [0, 1, 2].map(|step| differing(words[step], &steps[step]));
            for (lane, bytes) in bytes.iter_mut().enumerate() {
                let odd = v128_xor(a[lane], b[lane]);
                let ones = u8x16_popcnt(v128_xor(odd, c[lane]));
                let twos = u8x16_popcnt(v128_bitselect(c[lane], a[lane], odd));
                *bytes = u8x16_add(u8x16_add(*bytes, ones), u8x16_add(twos, twos));
            }
        }
        for (&word, step) in last_words.iter().zip(last_steps) {
            for (bytes, bits) in bytes.iter_mut().zip(differing(word, step)) {
                *bytes = u8x16_add(*bytes, u8x16_popcnt(bits));
            }
        }
        for (count, bytes) in counts.iter_mut().zip(bytes) {
            *count =
                u32x4_add(*count, u32x4_extadd_pairwise_u16x8(u16x8_extadd_pairwise_u8x16(bytes)));
        }
    }
    counts
}
