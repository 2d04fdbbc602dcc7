//! Thirty-two registers of sixteen lanes: a tile of 6 by 64 sums.

use core::arch::x86_64::*;

use super::Vector;

kernels!(
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    "avx512", __m512, wide: [4, 2], flat: 4
);

impl Vector for __m512 {
    const LANES: usize = 16;
    const NR_VECTORS: usize = 4;
    const SQUARE: usize = __m256::SQUARE;

    #[inline(always)]
    unsafe fn splat(x: f32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm512_set1_ps(x) }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm512_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the trait's contract.
        unsafe { _mm512_storeu_ps(to, self) }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm512_add_ps(self, other) }
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm512_fmadd_ps(self, factor, sum) }
    }

    #[inline(always)]
    unsafe fn total(self) -> f32 {
        // SAFETY: the trait's contract.
        unsafe {
            _mm256_add_ps(_mm512_castps512_ps256(self), _mm512_extractf32x8_ps::<1>(self)).total()
        }
    }

    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_step: usize, to: *mut f32, to_step: usize) {
        // SAFETY: the trait's contract.
        unsafe { __m256::transpose(from, from_step, to, to_step) }
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm512_maskz_loadu_ps(!(u16::MAX << count), from) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: the trait's contract.
        unsafe { _mm512_mask_storeu_ps(to, !(u16::MAX << count), self) }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn from_fields(fields: u128, skip: usize, bits: usize, sign: u32) -> Self {
        let mut shifts = [0; 16];
        for (i, shift) in shifts.iter_mut().enumerate() {
            *shift = ((skip + i * bits) % 32) as u32;
        }
        // SAFETY: the trait's contract.
        unsafe {
            if bits == 8 {
                return values(_mm512_cvtepu8_epi32(bytemuck::cast(fields)), sign);
            }
            let words = if bits == 4 {
                let both = _mm512_castsi128_si512(_mm_cvtsi64_si128(fields as i64));
                _mm512_permutexvar_epi32(_mm512_maskz_set1_epi32(0xFF00, 1), both)
            } else {
                _mm512_set1_epi32(fields as i32)
            };
            let all = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            let table = values(_mm512_and_si512(all, _mm512_set1_epi32((1 << bits) - 1)), sign);
            _mm512_permutexvar_ps(_mm512_srlv_epi32(words, bytemuck::cast(shifts)), table)
        }
    }
}

/// Of a field in each lane. In the mantissa of 2^23, it needs no conversion.
#[inline]
#[target_feature(enable = "avx512f,avx512dq")]
fn values(fields: __m512i, sign: u32) -> __m512 {
    let zero = _mm512_set1_ps(((1 << 23) + sign) as f32);
    _mm512_sub_ps(_mm512_xor_ps(_mm512_castsi512_ps(fields), zero), zero)
}
