//! Sixteen registers of eight lanes: a tile of 6 by 16 sums.

use core::arch::x86_64::*;

use super::{Dot, Line, Microkernels, Terms, Vector, Widening};

pub(super) fn microkernels(has_vnni: bool, bits: u32) -> Microkernels {
    macro_rules! with {
        ($rows:literal, $panels:literal, $($arguments:tt)+) => {
            microkernels!($($arguments)+, [($rows, 1), (3, 1), (1, $panels), (1, 1)])
        };
    }
    match (has_vnni, bits) {
        (true, _) => with!(6, 4, "avx2 integer vnni", "avx2,avxvnni", Vnni, bits in [1, 2, 4, 8]),
        (false, 8) => with!(6, 2, "avx2 integer vpmaddwd", "avx2", Halves, bits in [8]),
        // The products and the mask take a register each, which leaves none for a sixth row.
        (false, _) => Microkernels {
            widening: Some(Widening {
                widen: match bits {
                    1 => widen::<1>,
                    2 => widen::<2>,
                    _ => widen::<4>,
                },
                tiles: tiles!("avx2", Narrow, 8, [(6, 1), (2, 1), (1, 1)]),
            }),
            ..with!(5, 2, "avx2 integer vpmaddubsw", "avx2", Narrow, bits in [1, 2, 4])
        },
    }
}

#[target_feature(enable = "avx2")]
fn widen<const BITS: u32>(words: &[Line], to: &mut [Line]) {
    // SAFETY: it is compiled for the vector's instructions.
    unsafe { super::generic::widen_words::<__m256i, BITS>(words, to) }
}

dots!(__m256i, ymm_reg, "avx2", vnni: "avx2,avxvnni" "{{vex}} ", [_mm256_maddubs_epi16, _mm256_madd_epi16, _mm256_add_epi16, _mm256_srli_epi16]);

impl Vector for __m256i {
    const LANES: usize = 8;

    #[inline(always)]
    unsafe fn splat(lane: u32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm256_set1_epi32(lane.cast_signed()) }
    }

    #[inline(always)]
    unsafe fn load(from: *const u32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm256_loadu_si256(from.cast()) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u32) {
        // SAFETY: the trait's contract.
        unsafe { _mm256_storeu_si256(to.cast(), self) }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm256_add_epi32(self, other) }
    }

    #[inline(always)]
    unsafe fn xor(self, other: Self) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm256_xor_si256(self, other) }
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> [Self; 2] {
        // SAFETY: the trait's contract.
        unsafe {
            let (low, high) =
                (_mm256_unpacklo_epi32(self, other), _mm256_unpackhi_epi32(self, other));
            [
                _mm256_permute2x128_si256::<0x20>(low, high),
                _mm256_permute2x128_si256::<0x31>(low, high),
            ]
        }
    }

    #[inline(always)]
    unsafe fn field(self, shift: u32, mask: u32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm256_and_si256(_mm256_srlv_epi32(self, Self::splat(shift)), Self::splat(mask)) }
    }

    #[inline(always)]
    unsafe fn signed_byte(self, is_high: bool) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm256_srai_epi16::<8>(if is_high { self } else { _mm256_slli_epi16::<8>(self) }) }
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm256_castps_si256(_mm256_cvtepi32_ps(self)) }
    }
}
