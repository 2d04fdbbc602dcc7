//! A line is one 512-bit register.

use core::arch::x86_64::*;

use super::{LANES, Line, Vector};

super::loops!("avx512 float-binary table", __m512, rows = 8, "avx512f,avx512vl,bmi2");

impl Vector for __m512 {
    #[inline(always)]
    unsafe fn load(line: &Line) -> Self {
        // SAFETY: the caller has AVX-512, and a line holds one register.
        unsafe { _mm512_loadu_ps(line.as_ptr()) }
    }

    #[inline(always)]
    unsafe fn store(self, line: &mut Line) {
        // SAFETY: the caller has AVX-512, and a line holds one register.
        unsafe { _mm512_storeu_ps(line.as_mut_ptr(), self) }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        // SAFETY: the caller has AVX-512.
        unsafe { _mm512_add_ps(self, other) }
    }

    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        // SAFETY: the caller has AVX-512.
        unsafe { _mm512_sub_ps(self, other) }
    }

    #[inline(always)]
    unsafe fn transpose(source: [&Line; LANES], target: &mut [Line], step: usize) {
        // SAFETY: the caller has AVX-512.
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            let mut rows = [_mm512_setzero_ps(); LANES];
            for (index, row) in rows.iter_mut().enumerate() {
                *row = Self::load(source[index]);
            }
            // Each perfect shuffle of the 256 elements rotates their index by one bit.
            for _ in 0..LANES.ilog2() {
                let before = rows;
                for (index, [even, odd]) in rows.as_chunks_mut().0.iter_mut().enumerate() {
                    *even = _mm512_permutex2var_ps(before[index], low, before[index + 8]);
                    *odd = _mm512_permutex2var_ps(before[index], high, before[index + 8]);
                }
            }
            for (index, row) in rows.into_iter().enumerate() {
                row.store(&mut target[index * step]);
            }
        }
    }
}
