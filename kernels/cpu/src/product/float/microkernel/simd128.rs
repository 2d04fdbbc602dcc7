//! Four lanes without a fused multiply-add. An engine may have only sixteen registers for them: a
//! tile of 6 by 8 sums.

use core::arch::wasm32::*;

use super::Vector;

kernels!("simd128", v128, wide: [2], flat: 8);

impl Vector for v128 {
    const LANES: usize = 4;
    const NR_VECTORS: usize = 2;
    const SQUARE: usize = 4;

    #[inline(always)]
    unsafe fn splat(x: f32) -> Self {
        f32x4_splat(x)
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { v128_load(from.cast()) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the trait's contract.
        unsafe { v128_store(to.cast(), self) }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        f32x4_add(self, other)
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self {
        f32x4_add(f32x4_mul(self, factor), sum)
    }

    #[inline(always)]
    unsafe fn total(self) -> f32 {
        let pairs = f32x4_add(self, i32x4_shuffle::<2, 3, 0, 1>(self, self));
        f32x4_extract_lane::<0>(pairs) + f32x4_extract_lane::<1>(pairs)
    }

    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_step: usize, to: *mut f32, to_step: usize) {
        let zip = |a, b| [i32x4_shuffle::<0, 4, 1, 5>(a, b), i32x4_shuffle::<2, 6, 3, 7>(a, b)];
        // SAFETY: the trait's contract.
        unsafe {
            let [a, b, c, d] = [0, 1, 2, 3].map(|i| Self::load(from.add(i * from_step)));
            let (ac, bd) = (zip(a, c), zip(b, d));
            for (j, row) in [zip(ac[0], bd[0]), zip(ac[1], bd[1])].as_flattened().iter().enumerate()
            {
                row.store(to.add(j * to_step));
            }
        }
    }
}
