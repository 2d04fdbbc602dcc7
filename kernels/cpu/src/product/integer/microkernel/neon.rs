//! Thirty-two registers of four lanes: a tile of 6 by 16 sums with `sdot`, and of 3 by 16 without.

use core::arch::aarch64::*;

use super::{Dot, Microkernels, Terms, Vector};

pub(super) fn microkernels(has_dotprod: bool, bits: u32) -> Microkernels {
    if has_dotprod {
        microkernels!("neon integer sdot", "dotprod", Sdot, bits in [1, 2, 4, 8], [(6, 1), (2, 1), (1, 2), (1, 1)])
    } else {
        microkernels!("neon integer smull", Smull, bits in [1, 2, 4, 8], [(3, 1), (1, 1)])
    }
}

/// Four products of bytes, added in one instruction.
struct Sdot;

impl Dot for Sdot {
    type Vector = int32x4_t;
    type Sum = int32x4_t;
    const TERMS: Terms = Terms::I8;

    #[inline(always)]
    unsafe fn zero() -> int32x4_t {
        // SAFETY: the trait's contract.
        unsafe { vdupq_n_s32(0) }
    }

    #[inline]
    #[target_feature(enable = "dotprod")]
    unsafe fn add(mut sum: int32x4_t, terms: int32x4_t, weights: int32x4_t) -> int32x4_t {
        // SAFETY: the trait's contract. It touches only its operands. The intrinsic is not stable.
        unsafe {
            core::arch::asm!(
                "sdot {:v}.4s, {:v}.16b, {:v}.16b",
                inout(vreg) sum, in(vreg) terms, in(vreg) weights,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sum
    }

    #[inline(always)]
    unsafe fn total(sum: int32x4_t) -> int32x4_t {
        sum
    }
}

/// Products of 16 bits, added in pairs to 32. Adding two of them first would overflow at -128 by -128.
struct Smull;

impl Dot for Smull {
    type Vector = int32x4_t;
    /// Two for each lane.
    type Sum = [int32x4_t; 2];
    const TERMS: Terms = Terms::I8;

    #[inline(always)]
    unsafe fn zero() -> Self::Sum {
        // SAFETY: the trait's contract.
        unsafe { [vdupq_n_s32(0); 2] }
    }

    #[inline(always)]
    unsafe fn add([low, high]: Self::Sum, terms: int32x4_t, weights: int32x4_t) -> Self::Sum {
        // SAFETY: the trait's contract.
        unsafe {
            let (terms, weights) = (vreinterpretq_s8_s32(terms), vreinterpretq_s8_s32(weights));
            [
                vpadalq_s16(low, vmull_s8(vget_low_s8(terms), vget_low_s8(weights))),
                vpadalq_s16(high, vmull_high_s8(terms, weights)),
            ]
        }
    }

    #[inline(always)]
    unsafe fn total([low, high]: Self::Sum) -> int32x4_t {
        // SAFETY: the trait's contract.
        unsafe { vpaddq_s32(low, high) }
    }
}

impl Vector for int32x4_t {
    const LANES: usize = 4;

    #[inline(always)]
    unsafe fn splat(lane: u32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { vdupq_n_s32(lane.cast_signed()) }
    }

    #[inline(always)]
    unsafe fn load(from: *const u32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { vld1q_s32(from.cast()) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u32) {
        // SAFETY: the trait's contract.
        unsafe { vst1q_s32(to.cast(), self) }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        // SAFETY: the trait's contract.
        unsafe { vaddq_s32(self, other) }
    }

    #[inline(always)]
    unsafe fn xor(self, other: Self) -> Self {
        // SAFETY: the trait's contract.
        unsafe { veorq_s32(self, other) }
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> [Self; 2] {
        // SAFETY: the trait's contract.
        unsafe { [vzip1q_s32(self, other), vzip2q_s32(self, other)] }
    }

    #[inline(always)]
    unsafe fn field(self, shift: u32, mask: u32) -> Self {
        // SAFETY: the trait's contract. The mask drops the copies of the sign.
        unsafe { vandq_s32(vshlq_s32(self, Self::splat(shift.wrapping_neg())), Self::splat(mask)) }
    }

    #[inline(always)]
    unsafe fn signed_byte(self, is_high: bool) -> Self {
        // SAFETY: the trait's contract.
        unsafe {
            let slots = vreinterpretq_s16_s32(self);
            let high = if is_high { slots } else { vshlq_n_s16::<8>(slots) };
            vreinterpretq_s32_s16(vshrq_n_s16::<8>(high))
        }
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Self {
        // SAFETY: the trait's contract.
        unsafe { vreinterpretq_s32_f32(vcvtq_f32_s32(self)) }
    }
}
