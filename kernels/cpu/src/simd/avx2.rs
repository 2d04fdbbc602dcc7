//! Vectors of four AVX2 registers.

use core::arch::x86_64::*;

use bytemuck::cast;

use super::{LANES, Lanes, Vectorized};

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c,bmi2,popcnt")]
pub(super) fn run(work: impl Vectorized) {
    work.run::<Avx2>();
}

#[derive(Clone, Copy)]
struct Avx2([__m256; 4]);

macro_rules! registers {
    ($($body:tt)+) => { for_registers!([0 1 2 3] ($($body)+)) };
}

impl Avx2 {
    /// Each lane's integer, saturated to a byte.
    #[inline(always)]
    fn narrow_to_bytes<const SIGNED: bool>(self) -> __m256i {
        let [a, b, c, d]: [__m256i; 4] = cast(self.0);
        // SAFETY: only `run` names this type, so the instructions are present.
        unsafe {
            let (low, high) = (_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            let bytes =
                if SIGNED { _mm256_packs_epi16(low, high) } else { _mm256_packus_epi16(low, high) };
            _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
        }
    }
}

impl Lanes for Avx2 {
    #[inline(always)]
    fn from_array(lanes: [u32; LANES]) -> Self {
        Self(cast(lanes))
    }

    #[inline(always)]
    fn to_array(self) -> [u32; LANES] {
        cast(self.0)
    }

    binary! {
        add: |a, b| _mm256_add_ps(a, b);
        sub: |a, b| _mm256_sub_ps(a, b);
        mul: |a, b| _mm256_mul_ps(a, b);
        div: |a, b| _mm256_div_ps(a, b);
        // These instructions give `b` if either is NaN. A lane of all ones is a NaN.
        max: |a, b| _mm256_or_ps(_mm256_max_ps(a, b), _mm256_cmp_ps::<_CMP_UNORD_Q>(a, a));
        min: |a, b| _mm256_or_ps(_mm256_min_ps(a, b), _mm256_cmp_ps::<_CMP_UNORD_Q>(a, a));
        max_of_number: |a, b| _mm256_max_ps(a, b);
        eq: |a, b| _mm256_cmp_ps::<_CMP_EQ_OQ>(a, b);
        lt: |a, b| _mm256_cmp_ps::<_CMP_LT_OQ>(a, b);
        le: |a, b| _mm256_cmp_ps::<_CMP_LE_OQ>(a, b);
        same_bits: |a, b| _mm256_cmpeq_epi32(cast(a), cast(b));
        and: |a, b| _mm256_and_ps(a, b);
        or: |a, b| _mm256_or_ps(a, b);
        xor: |a, b| _mm256_xor_ps(a, b);
    }

    #[inline(always)]
    fn splat(bits: u32) -> Self {
        Self(registers!(x = [bits; 4] => _mm256_set1_ps(f32::from_bits(x))))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(registers!(x = self.0 => _mm256_sqrt_ps(x)))
    }

    #[inline(always)]
    fn round(self) -> Self {
        Self(
            registers!(x = self.0 => _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(x)),
        )
    }

    #[inline(always)]
    fn integer_to_float(self) -> Self {
        Self(registers!(x = self.0 => _mm256_cvtepi32_ps(cast(x))))
    }

    #[inline(always)]
    fn float_to_integer(self) -> Self {
        Self(registers!(x = self.0 => {
            // All that does not fit gives the least integer, whose complement is the greatest.
            let is_large = _mm256_cmp_ps::<_CMP_GE_OQ>(x, _mm256_set1_ps(-(i32::MIN as f32)));
            let whole = _mm256_xor_ps(cast(_mm256_cvttps_epi32(x)), is_large);
            _mm256_and_ps(whole, _mm256_cmp_ps::<_CMP_ORD_Q>(x, x))
        }))
    }

    #[inline(always)]
    fn saturate(self, low: f32, high: f32) -> Self {
        Self(registers!(x = self.0 => {
            let inside = _mm256_min_ps(_mm256_max_ps(x, _mm256_set1_ps(low)), _mm256_set1_ps(high));
            _mm256_and_ps(cast(_mm256_cvttps_epi32(inside)), _mm256_cmp_ps::<_CMP_ORD_Q>(x, x))
        }))
    }

    #[inline(always)]
    fn to_codes<const ROUNDS: bool>(self, [low, high]: [f32; 2]) -> Self {
        Self(registers!(x = self.0 => {
            // A NaN passes both limits and becomes the least integer, whose low byte is 0.
            let inside = _mm256_min_ps(_mm256_set1_ps(high), _mm256_max_ps(_mm256_set1_ps(low), x));
            cast(if ROUNDS { _mm256_cvtps_epi32(inside) } else { _mm256_cvttps_epi32(inside) })
        }))
    }

    #[inline(always)]
    fn select(self, yes: Self, no: Self) -> Self {
        Self(registers!(mask = self.0, a = yes.0, b = no.0 => _mm256_blendv_ps(b, a, mask)))
    }

    #[inline(always)]
    fn unpack(word: u32) -> Self {
        Self(registers!(first = [0, 8, 16, 24] => {
            let shifts = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
            let shifts = _mm256_sub_epi32(shifts, _mm256_set1_epi32(first));
            cast(_mm256_srai_epi32::<31>(_mm256_sllv_epi32(_mm256_set1_epi32(cast(word)), shifts)))
        }))
    }

    #[inline(always)]
    fn pack(self) -> u32 {
        // SAFETY: only `run` names this type, so the instructions are present.
        cast(unsafe { _mm256_movemask_epi8(self.narrow_to_bytes::<true>()) })
    }

    #[inline(always)]
    fn from_bytes(bytes: [u8; LANES]) -> Self {
        let bytes: [i64; 4] = cast(bytes);
        Self(registers!(x = bytes => cast(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(x)))))
    }

    #[inline(always)]
    fn to_bytes(self) -> [u8; LANES] {
        cast(self.and(Self::splat(0xFF)).narrow_to_bytes::<false>())
    }

    #[inline(always)]
    fn to_pairs(self) -> [u8; LANES / 4] {
        // SAFETY: only `run` names this vector.
        unsafe { pairs_of_bytes(self.to_bytes()) }
    }

    #[inline(always)]
    fn from_f16(halves: [u16; LANES]) -> Self {
        let halves: [__m128i; 4] = cast(halves);
        Self(registers!(x = halves => _mm256_cvtph_ps(x)))
    }

    #[inline(always)]
    fn to_f16(self) -> [u16; LANES] {
        cast(registers!(x = self.0 => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x)))
    }

    #[inline(always)]
    fn from_bf16(halves: [u16; LANES]) -> Self {
        let halves: [__m128i; 4] = cast(halves);
        Self(registers!(x = halves => cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(x)))))
    }

    #[inline(always)]
    fn to_bf16(self) -> [u16; LANES] {
        let [a, b, c, d] = registers!(x = self.0 => _mm256_srli_epi32::<16>(cast(x)));
        // SAFETY: only `run` names this type, so the instructions are present.
        cast(unsafe {
            [
                _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(a, b)),
                _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(c, d)),
            ]
        })
    }

    #[inline(always)]
    fn round_to_bf16(self) -> Self {
        Self(registers!(x = self.0 => {
            let odd = _mm256_srli_epi32::<31>(_mm256_slli_epi32::<15>(cast(x)));
            let up = _mm256_add_epi32(_mm256_add_epi32(cast(x), _mm256_set1_epi32(0x7FFF)), odd);
            let or_nan = _mm256_or_ps(cast(up), _mm256_cmp_ps::<_CMP_UNORD_Q>(x, x));
            _mm256_and_ps(or_nan, cast(_mm256_set1_epi32(!0xFFFF)))
        }))
    }
}

/// The low 2 bits of each byte. Two multiply-adds join each four, and two packs narrow them.
///
/// # Safety
/// The processor has AVX2.
#[inline(always)]
pub(super) unsafe fn pairs_of_bytes(bytes: [u8; LANES]) -> [u8; LANES / 4] {
    // SAFETY: the caller's promise.
    unsafe {
        let fields = _mm256_and_si256(cast(bytes), _mm256_set1_epi8(3));
        let twos = _mm256_maddubs_epi16(fields, _mm256_set1_epi16(0x0401));
        let [low, high] = cast(_mm256_madd_epi16(twos, _mm256_set1_epi32(0x0010_0001)));
        let fours = _mm_packus_epi32(low, high);
        _mm_cvtsi128_si64(_mm_packus_epi16(fours, fours)).to_le_bytes()
    }
}
