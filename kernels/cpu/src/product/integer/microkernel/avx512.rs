//! Thirty-two registers of sixteen lanes: a tile of 6 by 64 sums.

use core::arch::x86_64::*;

use super::{Dot, Microkernels, Terms, Vector};

pub(super) fn microkernels(has_vnni: bool, bits: u32) -> Microkernels {
    macro_rules! with {
        ($($arguments:tt)+) => {
            microkernels!($($arguments)+, [(6, 4), (2, 4), (1, 4), (6, 2), (1, 2), (6, 1), (1, 1)])
        };
    }
    match (has_vnni, bits) {
        (true, _) => {
            with!("avx512 integer vnni", "avx512bw,avx512vnni", Vnni, bits in [1, 2, 4, 8])
        }
        (false, 8) => with!("avx512 integer vpmaddwd", "avx512bw", Halves, bits in [8]),
        (false, _) => with!("avx512 integer vpmaddubsw", "avx512bw", Narrow, bits in [1, 2, 4]),
    }
}

dots!(__m512i, zmm_reg, "avx512bw", vnni: "avx512bw,avx512vnni" "", [_mm512_maddubs_epi16, _mm512_madd_epi16, _mm512_add_epi16, _mm512_srli_epi16]);

impl Vector for __m512i {
    const LANES: usize = 16;

    #[inline(always)]
    unsafe fn splat(lane: u32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm512_set1_epi32(lane.cast_signed()) }
    }

    #[inline(always)]
    unsafe fn load(from: *const u32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm512_loadu_si512(from.cast()) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u32) {
        // SAFETY: the trait's contract.
        unsafe { _mm512_storeu_si512(to.cast(), self) }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm512_add_epi32(self, other) }
    }

    #[inline(always)]
    unsafe fn xor(self, other: Self) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm512_xor_si512(self, other) }
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> [Self; 2] {
        // SAFETY: the trait's contract.
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = low.add(Self::splat(8));
            [
                _mm512_permutex2var_epi32(self, low, other),
                _mm512_permutex2var_epi32(self, high, other),
            ]
        }
    }

    #[inline(always)]
    unsafe fn field(self, shift: u32, mask: u32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm512_and_si512(_mm512_srlv_epi32(self, Self::splat(shift)), Self::splat(mask)) }
    }

    #[inline(always)]
    unsafe fn signed_byte(self, is_high: bool) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm512_srai_epi16::<8>(if is_high { self } else { _mm512_slli_epi16::<8>(self) }) }
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm512_castps_si512(_mm512_cvtepi32_ps(self)) }
    }
}
