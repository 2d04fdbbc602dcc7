//! MR = 1, with `cnt`.

use core::arch::aarch64::*;

use bitgrad_ir::WORD_BITS;
use bytemuck::cast;

use super::{BYTE_STEPS, PanelRow, SumRow};

#[target_feature(enable = "neon")]
pub(super) fn microkernel(
    patches: &[u32],
    panel: &[PanelRow],
    depth: i32,
    sums: &mut [SumRow],
    first: usize,
) {
    for (patch, sums) in patches.chunks_exact(panel.len()).zip(sums) {
        let mut counts = [vdupq_n_u32(0); 8];
        for (words, steps) in patch.chunks(BYTE_STEPS).zip(panel.chunks(BYTE_STEPS)) {
            let mut bytes = [vdupq_n_u8(0); 8];
            for (&word, &step) in words.iter().zip(steps) {
                let word = vreinterpretq_u8_u32(vdupq_n_u32(word));
                for (bytes, weights) in bytes.iter_mut().zip(cast::<_, [uint8x16_t; 8]>(step)) {
                    *bytes = vaddq_u8(*bytes, vcntq_u8(veorq_u8(word, weights)));
                }
            }
            for (count, bytes) in counts.iter_mut().zip(bytes) {
                *count = vpadalq_u16(*count, vpaddlq_u8(bytes));
            }
        }
        for (sums, count) in
            sums[first..][..WORD_BITS].as_chunks_mut::<4>().0.iter_mut().zip(counts)
        {
            *sums = cast(vfmaq_n_f32(vdupq_n_f32(depth as f32), vcvtq_f32_u32(count), -2.0));
        }
    }
}
