//! Four lanes of two 16-bit slots. An engine may have only sixteen registers for them: a tile of 2 by
//! 16 sums.

use core::arch::wasm32::*;

use super::{Dot, Microkernels, Terms, Vector};

pub(super) fn microkernels(bits: u32) -> Microkernels {
    microkernels!("simd128 integer", Halves, bits in [1, 2, 4, 8], [(2, 1), (1, 1)])
}

struct Halves;

impl Dot for Halves {
    type Vector = v128;
    type Sum = v128;
    const TERMS: Terms = Terms::I16;

    #[inline(always)]
    unsafe fn zero() -> v128 {
        i32x4_splat(0)
    }

    #[inline(always)]
    unsafe fn add(sum: v128, terms: v128, weights: v128) -> v128 {
        i32x4_add(sum, i32x4_dot_i16x8(terms, weights))
    }

    #[inline(always)]
    unsafe fn total(sum: v128) -> v128 {
        sum
    }
}

impl Vector for v128 {
    const LANES: usize = 4;

    #[inline(always)]
    unsafe fn splat(lane: u32) -> Self {
        u32x4_splat(lane)
    }

    #[inline(always)]
    unsafe fn load(from: *const u32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { v128_load(from.cast()) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u32) {
        // SAFETY: the trait's contract.
        unsafe { v128_store(to.cast(), self) }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        i32x4_add(self, other)
    }

    #[inline(always)]
    unsafe fn xor(self, other: Self) -> Self {
        v128_xor(self, other)
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> [Self; 2] {
        [u32x4_shuffle::<0, 4, 1, 5>(self, other), u32x4_shuffle::<2, 6, 3, 7>(self, other)]
    }

    #[inline(always)]
    unsafe fn field(self, shift: u32, mask: u32) -> Self {
        v128_and(u32x4_shr(self, shift), u32x4_splat(mask))
    }

    #[inline(always)]
    unsafe fn signed_byte(self, is_high: bool) -> Self {
        i16x8_shr(if is_high { self } else { i16x8_shl(self, 8) }, 8)
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Self {
        f32x4_convert_i32x4(self)
    }
}
