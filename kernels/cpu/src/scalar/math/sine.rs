//! Sines and cosines of any angle.

use core::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use super::{MANTISSA, TWO_TO_52, polynomial, round_small, two_to};

/// The series in `r * r` of `cos(r)`, and of `sin(r) / r`.
const SINE_SERIES: [[f64; 9]; 2] = {
    let (mut series, mut factorial, mut n) = ([[0.0; 9]; 2], 1.0, 0);
    while n < 18 {
        series[n % 2][n / 2] = if n % 4 < 2 { 1.0 } else { -1.0 } / factorial;
        n += 1;
        factorial *= n as f64;
    }
    series
};

/// They add up to pi / 2. The first three have 33 bits, so their products with 20 bits are exact.
const HALF_PI_PARTS: [f64; 4] =
    [1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32];

/// The bits of 2 / pi, highest first, with the point behind the first word.
#[rustfmt::skip]
const TWO_OVER_PI: [u64; 20] = [
    0x0000_0000_0000_0000, 0xA2F9_836E_4E44_1529, 0xFC27_57D1_F534_DDC0, 0xDB62_9599_3C43_9041,
    0xFE51_63AB_DEBB_C561, 0xB724_6E3A_424D_D2E0, 0x0649_2EEA_09D1_921C, 0xFE1D_EB1C_B129_A73E,
    0xE882_35F5_2EBB_4484, 0xE99C_7026_B45F_7E41, 0x3991_D639_8353_39F4, 0x9C84_5F8B_BDF9_283B,
    0x1FF8_97FF_DE05_980F, 0xEF2F_118B_5A0A_6D1F, 0x6D36_7ECF_27CB_09B7, 0x4F46_3F66_9E5F_EA2D,
    0x7527_BAC7_EBE5_F17B, 0x3D07_39F7_8A52_92EA, 0x6BFB_5FB1_1F8D_5D08, 0x5603_3046_FC7B_6BAB,
];

/// An angle as a count of quarter turns, of which the two lowest bits matter, and a rest within
/// pi / 4 of 0.
type Reduced = (u64, f64);

/// `sin(x + quarters * pi / 2)`.
pub(super) fn sine(x: f64, quarters: u64) -> f64 {
    sine_of_reduced::<9>(if is_large(x) { reduce_large(x) } else { reduce_small(x) }, quarters)
}

#[inline(never)]
pub(super) fn mend_large_sines(angles: &[f32], quarters: u64, sines: &mut [f32]) {
    for (&angle, result) in angles.iter().zip(sines).filter(|(x, _)| is_large((**x).into())) {
        *result = sine_of_reduced::<6>(reduce_large(angle.into()), quarters) as f32;
    }
}

#[inline(always)]
pub(super) fn sine_of_reduced<const TERMS: usize>((turned, r): Reduced, quarters: u64) -> f64 {
    let quadrant = turned.wrapping_add(quarters);
    let cos = polynomial::<TERMS>(&SINE_SERIES[0], r * r);
    let sin = r * polynomial::<TERMS>(&SINE_SERIES[1], r * r);
    let unsigned = if quadrant & 1 == 1 { cos } else { sin };
    f64::from_bits(unsigned.to_bits() ^ (quadrant >> 1 << 63))
}

#[inline(always)]
pub(super) fn is_large(x: f64) -> bool {
    (f64::from(1 << 20)..f64::INFINITY).contains(&x.abs())
}

/// Cody and Waite's reduction. An infinity leaves NaN.
#[inline(always)]
pub(super) fn reduce_small(x: f64) -> Reduced {
    let (k, [a, b, c, d]) = (round_small(x * FRAC_2_PI), HALF_PI_PARTS);
    ((k + 1.5 * TWO_TO_52).to_bits(), x - k * a - k * b - k * c - k * d)
}

/// Payne and Hanek's reduction: the mantissa times the 192 bits of 2 / pi that matter at its
/// exponent. Those before them add whole turns. No `f64` lies within 2^-62 of a quarter turn, so
/// 126 bits behind the point leave a full mantissa.
fn reduce_large(x: f64) -> Reduced {
    let mantissa = u128::from(x.to_bits() & MANTISSA | 1 << 52);
    let first_bit = (x.abs().to_bits() >> 52) as usize - 1013;
    let times_word = |word: usize| {
        let [high, low] = [0, 1].map(|next| u128::from(TWO_OVER_PI[first_bit / 64 + word + next]));
        mantissa * ((high << 64 | low) << (first_bit % 64) >> 64)
    };
    let quarters = (times_word(0) << 64).wrapping_add(times_word(1) + (times_word(2) >> 64));
    let turned = (quarters.wrapping_add(1 << 125) >> 126) as u64;
    // In limbs that an `f64` holds, of which the first has the sign.
    let (rest, limb) = (quarters << 2, (1u64 << 32) as f64);
    let fraction = [64, 32, 0].into_iter().fold(f64::from((rest >> 96) as i32), |sum, shift| {
        sum * limb + f64::from((rest >> shift) as u32)
    });
    let r = fraction * (FRAC_PI_2 * two_to(-128.0));
    if x < 0.0 { (turned.wrapping_neg(), -r) } else { (turned, r) }
}
