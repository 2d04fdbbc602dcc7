//! `vpopcntd`, on a register tile of MR = 4 rows by one panel.

use core::arch::x86_64::*;
use core::array::from_mut;

use bitgrad_ir::WORD_BITS;
use bytemuck::cast;

use super::{PanelRow, SumRow};

const MR: usize = 4;

#[target_feature(enable = "avx512f,avx512vpopcntdq")]
pub(super) fn microkernel(
    patches: &[u32],
    panel: &[PanelRow],
    depth: i32,
    sums: &mut [SumRow],
    first: usize,
) {
    let (tiles, rest) = sums.as_chunks_mut::<MR>();
    let (tile_patches, rest_patches) = patches.split_at(tiles.len() * MR * panel.len());
    for (sums, patches) in tiles.iter_mut().zip(tile_patches.chunks_exact(MR * panel.len())) {
        rows(patches, panel, depth, sums, first);
    }
    for (sums, patch) in rest.iter_mut().zip(rest_patches.chunks_exact(panel.len())) {
        rows(patch, panel, depth, from_mut(sums), first);
    }
}

#[inline]
#[target_feature(enable = "avx512f,avx512vpopcntdq")]
fn rows<const MR: usize>(
    patches: &[u32],
    panel: &[PanelRow],
    depth: i32,
    sums: &mut [SumRow; MR],
    first: usize,
) {
    let patches = &patches[..MR * panel.len()];
    let mut counts = [[_mm512_setzero_si512(); 2]; MR];
    for (index, &step) in panel.iter().enumerate() {
        for (row, counts) in counts.iter_mut().enumerate() {
            // SAFETY: `patches` was cut to a word for each row and step.
            let word = unsafe { patches.get_unchecked(row * panel.len() + index) };
            let word = _mm512_set1_epi32(word.cast_signed());
            for (count, weights) in counts.iter_mut().zip(cast::<_, [__m512i; 2]>(step)) {
                let differing = _mm512_popcnt_epi32(_mm512_xor_si512(word, weights));
                *count = _mm512_add_epi32(*count, differing);
            }
        }
    }
    let (factor, depth) = (_mm512_set1_ps(-2.0), _mm512_set1_ps(depth as f32));
    for (sums, counts) in sums.iter_mut().zip(counts) {
        let sums = sums[first..][..WORD_BITS].as_chunks_mut::<16>().0;
        for (sums, count) in sums.iter_mut().zip(counts) {
            *sums = cast(_mm512_fmadd_ps(_mm512_cvtepi32_ps(count), factor, depth));
        }
    }
}
