//! Thirty-two registers of four lanes: a tile of 6 by 16 sums.

use core::arch::aarch64::*;
use core::arch::asm;

use super::Vector;

kernels!("neon", float32x4_t, wide: [4, 2], flat: 8);

impl Vector for float32x4_t {
    const LANES: usize = 4;
    const NR_VECTORS: usize = 4;
    const SQUARE: usize = 4;

    #[inline(always)]
    unsafe fn splat(x: f32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { vdupq_n_f32(x) }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { vld1q_f32(from) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the trait's contract.
        unsafe { vst1q_f32(to, self) }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        // SAFETY: the trait's contract.
        unsafe { vaddq_f32(self, other) }
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self {
        // SAFETY: the trait's contract.
        unsafe { vfmaq_f32(sum, factor, self) }
    }

    #[inline(always)]
    unsafe fn total(self) -> f32 {
        // SAFETY: the trait's contract.
        unsafe { vaddvq_f32(self) }
    }

    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_step: usize, to: *mut f32, to_step: usize) {
        // SAFETY: the trait's contract.
        unsafe {
            let [a, b, c, d] = [0, 1, 2, 3].map(|i| vld1q_f32(from.add(i * from_step)));
            let pairs =
                [[vzip1q_f32(a, c), vzip1q_f32(b, d)], [vzip2q_f32(a, c), vzip2q_f32(b, d)]];
            for (j, [ac, bd]) in pairs.into_iter().enumerate() {
                vst1q_f32(to.add(2 * j * to_step), vzip1q_f32(ac, bd));
                vst1q_f32(to.add((2 * j + 1) * to_step), vzip2q_f32(ac, bd));
            }
        }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the trait's contract.
        unsafe {
            let wide;
            asm!(
                "fcvtl {0:v}.4s, {1:v}.4h",
                lateout(vreg) wide,
                in(vreg) vld1_u16(from),
                options(pure, nomem, nostack),
            );
            wide
        }
    }
}
