//! The exponential, the functions made of it, and the logarithm.

use core::f64::consts::{FRAC_1_SQRT_2, LOG2_E};

use super::{MANTISSA, TWO_TO_52, polynomial, round_small, two_to};

/// The leading 32 bits of ln 2, so that its product with an exponent is exact.
const LN_2_HIGH: f64 = f64::from_bits(0x3FE6_2E42_FEE0_0000);
const LN_2_LOW: f64 = 1.908_214_929_270_587_7e-10;

/// `1 / (i + 1)!`: the series of `(exp(r) - 1) / r`.
const EXP_SERIES: [f64; 13] = {
    let (mut series, mut factorial, mut i) = ([0.0; 13], 1.0, 0);
    while i < series.len() {
        factorial *= (i + 1) as f64;
        series[i] = 1.0 / factorial;
        i += 1;
    }
    series
};

/// With `even = a + b r^2` and `odd = r (c + r^2)`, `(even + odd) / (even - odd)` is within 1e-10 of
/// `2^r` for `r` from -1/2 to 1/2. It is the minimax rational function of that form.
const POWER_OF_TWO: [f64; 3] =
    [360.874_171_334_070_75, 17.333_958_752_052_695, 125.069_456_966_047_35];

/// `2 / (2 i + 1)`: the series of `log((1 + s) / (1 - s)) / s` in `s * s`.
const LOG_SERIES: [f64; 11] = {
    let (mut series, mut i) = ([0.0; 11], 0);
    while i < series.len() {
        series[i] = 2.0 / (2 * i + 1) as f64;
        i += 1;
    }
    series
};

/// An integer `k` and a small `p` with `exp(x) = 2^k (1 + p)`.
#[inline(always)]
fn split_exp<const TERMS: usize>(x: f64) -> (f64, f64) {
    let k = round_small(x * LOG2_E);
    let r = x - k * LN_2_HIGH - k * LN_2_LOW;
    (k, r * polynomial::<TERMS>(&EXP_SERIES, r))
}

#[inline(always)]
pub(super) fn exp(x: f64) -> f64 {
    let (k, p) = split_exp::<13>(x.clamp(-750.0, 750.0));
    // In two steps, since 2^k itself may be out of range.
    let half = round_small(k * 0.5);
    (1.0 + p) * two_to(half) * two_to(k - half)
}

#[inline(always)]
pub(super) fn sigmoid(x: f64) -> f64 {
    let decay = exp(-x.abs());
    (if x < 0.0 { decay } else { 1.0 }) / (decay + 1.0)
}

/// How many vectors the functions below have under way. One alone is a long chain of dependent
/// operations, so they step through `C` parts of their values at once.
pub(super) const CHAINS: usize = 4;

#[inline(always)]
pub(super) fn exp_of_singles<const C: usize>(values: &mut [f32]) {
    const ROUNDER: f64 = 1.5 * TWO_TO_52;
    let ([a, b, c], lanes) = (POWER_OF_TWO, values.len() / C);
    for lane in 0..lanes {
        let [mut r, mut k, mut even, mut odd] = [[0.0; C]; 4];
        for i in 0..C {
            let power = f64::from(values[i * lanes + lane].clamp(-110.0, 90.0)) * LOG2_E;
            k[i] = power + ROUNDER;
            r[i] = power - (k[i] - ROUNDER);
        }
        for i in 0..C {
            let square = r[i] * r[i];
            (even[i], odd[i]) = (a + b * square, r[i] * (c + square));
        }
        for i in 0..C {
            // In this range, one addition scales by `2^k`. If that spoils a NaN, the divisor has one.
            let scaled = (even[i] + odd[i]).to_bits().wrapping_add(k[i].to_bits() << 52);
            values[i * lanes + lane] = (f64::from_bits(scaled) / (even[i] - odd[i])) as f32;
        }
    }
}

/// `1 / (1 + 2^k + 2^k p)`, with `exp(-x) = 2^k (1 + p)`. The divisor's terms are added from the
/// least, and both sides are scaled by `2^-40`, so that nothing overflows and results may be subnormal.
#[inline(always)]
pub(super) fn sigmoid_of_singles<const C: usize>(values: &mut [f32]) {
    const UNIT: f32 = 1.0 / (1u64 << 40) as f32;
    /// It leaves the exponent field of `2^k * UNIT` in the low bits.
    const ROUNDER: f32 = ((3 << 22) + 127 - 40) as f32;
    /// The first has 15 bits, so that its product with `k` is exact.
    const LN_2_PARTS: [f32; 2] = [0.693_145_75, 1.428_606_8e-6];
    /// The minimax polynomial of `(exp(r) - 1 - r) / r^2`.
    const SERIES: [f32; 5] =
        [0.499_999_94, 0.166_665_21, 0.041_668_39, 0.008_368_736, 0.001_381_455_3];
    let lanes = values.len() / C;
    for lane in 0..lanes {
        let [mut r, mut minus_k, mut power, mut sum] = [[SERIES[4]; C]; 4];
        for i in 0..C {
            r[i] = values[i * lanes + lane].clamp(-110.0, 20.0);
            let rounded = ROUNDER - r[i] * LOG2_E as f32;
            (minus_k[i], power[i]) = (ROUNDER - rounded, f32::from_bits(rounded.to_bits() << 23));
        }
        for i in 0..C {
            r[i] = minus_k[i] * LN_2_PARTS[0] - r[i] + minus_k[i] * LN_2_PARTS[1];
        }
        for term in 1..SERIES.len() {
            for i in 0..C {
                sum[i] = sum[i] * r[i] + SERIES[4 - term];
            }
        }
        for i in 0..C {
            let p = r[i] + r[i] * r[i] * sum[i];
            let less = if power[i] < UNIT { power[i] } else { UNIT };
            let more = if power[i] > UNIT { power[i] } else { UNIT };
            values[i * lanes + lane] = UNIT / (power[i] * p + less + more);
        }
    }
}

#[inline(always)]
pub(super) fn tanh<const TERMS: usize>(x: f64) -> f64 {
    let (k, p) = split_exp::<TERMS>((2.0 * x.abs()).clamp(0.0, 44.0));
    let exp_minus_one = two_to(k) * p + (two_to(k) - 1.0);
    (exp_minus_one / (exp_minus_one + 2.0)).copysign(x)
}

#[inline(always)]
pub(super) fn log<const TERMS: usize>(x: f64) -> f64 {
    let (normal, bias) = if x < f64::MIN_POSITIVE { (x * TWO_TO_52, 1075.0) } else { (x, 1023.0) };
    // Makes the exponent step at the square root of 2, so that x = 2^k m with m near 1.
    let lowest = FRAC_1_SQRT_2.to_bits();
    let shifted = normal.to_bits().wrapping_add(1f64.to_bits() - lowest);
    let k = f64::from_bits(TWO_TO_52.to_bits() | shifted >> 52) - (TWO_TO_52 + bias);
    let m = f64::from_bits((shifted & MANTISSA) + lowest);
    let s = (m - 1.0) / (m + 1.0);
    let result = k * LN_2_HIGH + (s * polynomial::<TERMS>(&LOG_SERIES, s * s) + k * LN_2_LOW);
    let special = if x == 0.0 { f64::NEG_INFINITY } else { x };
    let special = if x < 0.0 { f64::NAN } else { special };
    if x > 0.0 && x < f64::INFINITY { result } else { special }
}
