//! Vectors of two AVX-512 registers.

use core::arch::x86_64::*;

use bytemuck::cast;

use super::{LANES, Lanes, Vectorized};

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2,popcnt")]
pub(super) fn run(work: impl Vectorized) {
    work.run::<Avx512>();
}

#[derive(Clone, Copy)]
struct Avx512([__m512; 2]);

macro_rules! registers {
    ($($body:tt)+) => { for_registers!([0 1] ($($body)+)) };
}

impl Lanes for Avx512 {
    const HAS_MANY_REGISTERS: bool = cfg!(feature = "std");

    #[inline(always)]
    fn from_array(lanes: [u32; LANES]) -> Self {
        Self(cast(lanes))
    }

    #[inline(always)]
    fn to_array(self) -> [u32; LANES] {
        cast(self.0)
    }

    binary! {
        add: |a, b| _mm512_add_ps(a, b);
        sub: |a, b| _mm512_sub_ps(a, b);
        mul: |a, b| _mm512_mul_ps(a, b);
        div: |a, b| _mm512_div_ps(a, b);
        // Unmasked, these instructions give `b` if either is NaN.
        max: |a, b| _mm512_mask_max_ps(a, _mm512_cmpord_ps_mask(a, a), a, b);
        min: |a, b| _mm512_mask_min_ps(a, _mm512_cmpord_ps_mask(a, a), a, b);
        max_of_number: |a, b| _mm512_max_ps(a, b);
        eq: |a, b| _mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a, b));
        lt: |a, b| _mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b));
        le: |a, b| _mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_LE_OQ>(a, b));
        same_bits: |a, b| _mm512_movm_epi32(_mm512_cmpeq_epi32_mask(cast(a), cast(b)));
        and: |a, b| _mm512_and_ps(a, b);
        or: |a, b| _mm512_or_ps(a, b);
        xor: |a, b| _mm512_xor_ps(a, b);
    }

    #[inline(always)]
    unsafe fn store_far(self, address: *mut [u32; LANES]) {
        let registers = address.cast::<__m512>();
        // SAFETY: the caller's promise. Only `run` names this type, so the instructions are present.
        unsafe {
            if !registers.is_aligned() {
                return address.write_unaligned(self.to_array());
            }
            _mm512_stream_ps(registers.cast(), self.0[0]);
            _mm512_stream_ps(registers.add(1).cast(), self.0[1]);
        }
    }

    #[inline(always)]
    fn splat(bits: u32) -> Self {
        Self(registers!(x = [bits; 2] => _mm512_set1_ps(f32::from_bits(x))))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(registers!(x = self.0 => _mm512_sqrt_ps(x)))
    }

    #[inline(always)]
    fn round(self) -> Self {
        Self(
            registers!(x = self.0 => _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(x)),
        )
    }

    #[inline(always)]
    fn integer_to_float(self) -> Self {
        Self(registers!(x = self.0 => _mm512_cvtepi32_ps(cast(x))))
    }

    #[inline(always)]
    fn float_to_integer(self) -> Self {
        Self(registers!(x = self.0 => {
            // All that does not fit gives the least integer.
            let whole = _mm512_maskz_cvttps_epi32(_mm512_cmpord_ps_mask(x, x), x);
            let is_large = _mm512_cmp_ps_mask::<_CMP_GE_OQ>(x, _mm512_set1_ps(-(i32::MIN as f32)));
            cast(_mm512_mask_set1_epi32(whole, is_large, i32::MAX))
        }))
    }

    #[inline(always)]
    fn saturate(self, low: f32, high: f32) -> Self {
        Self(registers!(x = self.0 => {
            let inside = _mm512_min_ps(_mm512_max_ps(x, _mm512_set1_ps(low)), _mm512_set1_ps(high));
            cast(_mm512_maskz_cvttps_epi32(_mm512_cmpord_ps_mask(x, x), inside))
        }))
    }

    #[inline(always)]
    fn to_codes<const ROUNDS: bool>(self, [low, high]: [f32; 2]) -> Self {
        Self(registers!(x = self.0 => {
            // A NaN passes both limits and becomes the least integer, whose low byte is 0.
            let inside = _mm512_min_ps(_mm512_set1_ps(high), _mm512_max_ps(_mm512_set1_ps(low), x));
            cast(if ROUNDS { _mm512_cvtps_epi32(inside) } else { _mm512_cvttps_epi32(inside) })
        }))
    }

    #[inline(always)]
    fn select(self, yes: Self, no: Self) -> Self {
        Self(registers!(mask = self.0, a = yes.0, b = no.0 => {
            _mm512_mask_blend_ps(_mm512_movepi32_mask(cast(mask)), b, a)
        }))
    }

    #[inline(always)]
    fn unpack(word: u32) -> Self {
        Self(registers!(mask = cast::<_, [u16; 2]>(word) => cast(_mm512_movm_epi32(mask))))
    }

    #[inline(always)]
    fn pack(self) -> u32 {
        cast(registers!(mask = self.0 => _mm512_movepi32_mask(cast(mask))))
    }

    #[inline(always)]
    fn from_bytes(bytes: [u8; LANES]) -> Self {
        let bytes: [__m128i; 2] = cast(bytes);
        Self(registers!(x = bytes => cast(_mm512_cvtepu8_epi32(x))))
    }

    #[inline(always)]
    fn to_bytes(self) -> [u8; LANES] {
        cast(registers!(x = self.0 => _mm512_cvtepi32_epi8(cast(x))))
    }

    #[inline(always)]
    fn to_pairs(self) -> [u8; LANES / 4] {
        // SAFETY: only `run` names this vector, and AVX-512 includes AVX2.
        unsafe { super::avx2::pairs_of_bytes(self.to_bytes()) }
    }

    #[inline(always)]
    fn from_f16(halves: [u16; LANES]) -> Self {
        let halves: [__m256i; 2] = cast(halves);
        Self(registers!(x = halves => _mm512_cvtph_ps(x)))
    }

    #[inline(always)]
    fn to_f16(self) -> [u16; LANES] {
        cast(registers!(x = self.0 => _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x)))
    }

    #[inline(always)]
    fn from_bf16(halves: [u16; LANES]) -> Self {
        let halves: [__m256i; 2] = cast(halves);
        Self(registers!(x = halves => cast(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(x)))))
    }

    #[inline(always)]
    fn to_bf16(self) -> [u16; LANES] {
        cast(registers!(x = self.0 => _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(cast(x)))))
    }

    #[inline(always)]
    fn round_to_bf16(self) -> Self {
        Self(registers!(x = self.0 => {
            let odd = _mm512_srli_epi32::<31>(_mm512_slli_epi32::<15>(cast(x)));
            let half = _mm512_add_epi32(odd, _mm512_set1_epi32(0x7FFF));
            let (nan, is_number) = (_mm512_set1_epi32(!0), _mm512_cmpord_ps_mask(x, x));
            let up = _mm512_mask_add_epi32(nan, is_number, cast(x), half);
            cast(_mm512_and_si512(up, _mm512_set1_epi32(!0xFFFF)))
        }))
    }
}
