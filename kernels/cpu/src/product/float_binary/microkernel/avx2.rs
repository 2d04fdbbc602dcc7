//! A line is two 256-bit registers.

use core::arch::x86_64::*;

use super::avx2_loop::{GROUP, add_groups};
use super::{LANES, Line, TableSweep, Tables, Vector};

super::loops!("avx2 float-binary table", Pair, rows = 1, "avx2,bmi2");

#[derive(Clone, Copy)]
struct Pair(__m256, __m256);

impl Vector for Pair {
    #[inline(always)]
    unsafe fn load(line: &Line) -> Self {
        // SAFETY: the caller has AVX2, and a line holds two registers.
        unsafe { Self(_mm256_loadu_ps(line.as_ptr()), _mm256_loadu_ps(line.as_ptr().add(8))) }
    }

    #[inline(always)]
    unsafe fn store(self, line: &mut Line) {
        // SAFETY: the caller has AVX2, and a line holds two registers.
        unsafe {
            _mm256_storeu_ps(line.as_mut_ptr(), self.0);
            _mm256_storeu_ps(line.as_mut_ptr().add(8), self.1);
        }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        // SAFETY: the caller has AVX2.
        unsafe { Self(_mm256_add_ps(self.0, other.0), _mm256_add_ps(self.1, other.1)) }
    }

    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        // SAFETY: the caller has AVX2.
        unsafe { Self(_mm256_sub_ps(self.0, other.0), _mm256_sub_ps(self.1, other.1)) }
    }

    #[inline(always)]
    unsafe fn add_first_rows(
        tables: &Tables,
        sweep: TableSweep,
        signs: &[u64],
        sums: &mut [Line],
    ) -> usize {
        let groups = signs.as_chunks().0;
        // SAFETY: the caller has AVX2 and BMI2.
        unsafe { add_groups(tables, sweep, groups, sums.as_chunks_mut().0) };
        groups.len() * GROUP
    }

    #[inline(always)]
    unsafe fn transpose(source: [&Line; LANES], target: &mut [Line], step: usize) {
        let target = &mut target[..=15 * step];
        // Eight rows by four columns at a time: the loads do the work across register halves.
        for column in (0..LANES).step_by(4) {
            for row in [0, 8] {
                // SAFETY: the caller has AVX2. Rows and columns stay below 16, as checked above.
                unsafe {
                    let from = |row: usize| source[row].as_ptr().add(column);
                    let a = _mm256_loadu2_m128(from(row + 4), from(row));
                    let b = _mm256_loadu2_m128(from(row + 5), from(row + 1));
                    let c = _mm256_loadu2_m128(from(row + 6), from(row + 2));
                    let d = _mm256_loadu2_m128(from(row + 7), from(row + 3));
                    let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                    let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                    let columns = [
                        _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
                        _mm256_shuffle_ps::<0xEE>(ab_low, cd_low),
                        _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
                        _mm256_shuffle_ps::<0xEE>(ab_high, cd_high),
                    ];
                    for (column, values) in (column..).zip(columns) {
                        let line = target.as_mut_ptr().add(column * step);
                        _mm256_storeu_ps(line.cast::<f32>().add(row), values);
                    }
                }
            }
        }
    }
}
