//! Sixteen registers of eight lanes: a tile of 6 by 16 sums leaves four for the factors.

use core::arch::x86_64::*;

use super::Vector;

kernels!(#[target_feature(enable = "avx2,fma,f16c")] "avx2", __m256, wide: [2], flat: 8);

#[inline]
#[target_feature(enable = "avx2")]
fn first_lanes(count: usize) -> __m256i {
    _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}

impl Vector for __m256 {
    const LANES: usize = 8;
    const NR_VECTORS: usize = 2;
    const SQUARE: usize = 8;

    #[inline(always)]
    unsafe fn splat(x: f32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm256_set1_ps(x) }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm256_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the trait's contract.
        unsafe { _mm256_storeu_ps(to, self) }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm256_add_ps(self, other) }
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm256_fmadd_ps(self, factor, sum) }
    }

    #[inline(always)]
    unsafe fn total(self) -> f32 {
        // SAFETY: the trait's contract.
        unsafe {
            let four = _mm_add_ps(_mm256_castps256_ps128(self), _mm256_extractf128_ps::<1>(self));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_step: usize, to: *mut f32, to_step: usize) {
        // SAFETY: the trait's contract.
        unsafe {
            for half in [0, 4] {
                // Row `i` beside row `i + 4` leaves a 4x4 transpose in each half of a register.
                let mut rows = [_mm256_setzero_ps(); 4];
                for (i, row) in rows.iter_mut().enumerate() {
                    let low = from.add(i * from_step + half);
                    *row = _mm256_loadu2_m128(low.add(4 * from_step), low);
                }
                let [a, b, c, d] = rows;
                let pairs = [
                    [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)],
                    [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)],
                ];
                for (j, [ab, cd]) in pairs.into_iter().enumerate() {
                    let to = to.add((half + 2 * j) * to_step);
                    _mm256_storeu_ps(to, _mm256_shuffle_ps::<0x44>(ab, cd));
                    _mm256_storeu_ps(to.add(to_step), _mm256_shuffle_ps::<0xEE>(ab, cd));
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm256_maskload_ps(from, first_lanes(count)) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: the trait's contract.
        unsafe { _mm256_maskstore_ps(to, first_lanes(count), self) }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the trait's contract.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    unsafe fn from_fields(fields: u128, skip: usize, bits: usize, sign: u32) -> Self {
        // SAFETY: the trait's contract.
        unsafe {
            let word = _mm256_set1_epi32(fields as i32);
            let places = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            let starts = _mm256_mullo_epi32(places, _mm256_set1_epi32(bits as i32));
            let starts = _mm256_add_epi32(starts, _mm256_set1_epi32(skip as i32));
            match bits {
                2 => {
                    let table = values(_mm256_setr_epi32(0, 1, 2, 3, 0, 1, 2, 3), sign);
                    _mm256_permutevar_ps(table, _mm256_srlv_epi32(word, starts))
                }
                4 => {
                    let top =
                        _mm256_sllv_epi32(word, _mm256_sub_epi32(_mm256_set1_epi32(28), starts));
                    _mm256_cvtepi32_ps(if sign == 0 {
                        _mm256_srli_epi32::<28>(top)
                    } else {
                        _mm256_srai_epi32::<28>(top)
                    })
                }
                _ => values(_mm256_cvtepu8_epi32(bytemuck::cast(fields)), sign),
            }
        }
    }
}

/// Of a field in each lane. In the mantissa of 2^23, it needs no conversion.
#[inline]
#[target_feature(enable = "avx2")]
fn values(fields: __m256i, sign: u32) -> __m256 {
    let zero = _mm256_set1_ps(((1 << 23) + sign) as f32);
    _mm256_sub_ps(_mm256_xor_ps(_mm256_castsi256_ps(fields), zero), zero)
}
