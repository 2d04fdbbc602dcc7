//! Elementary functions that give the same bits on every processor.
//!
//! They use nothing but separately rounded arithmetic, and have no branches, so that a loop over one
//! of them becomes vector code with the same results. The one exception is the sine of a large angle,
//! which is reduced in integers, one value at a time. The `f32` versions compute in `f64`, with fewer
//! terms, and are within 0.51 units in the last place. The sigmoid computes in `f32`, to within 2.

use core::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_PI_2, LOG2_E};

use bitgrad_ir::Unary;

/// Adding this to a smaller magnitude leaves the nearest integer in the low bits.
const TWO_TO_52: f64 = (1u64 << 52) as f64;
/// The leading 32 bits of ln 2, so that its product with an exponent is exact.
const LN_2_HIGH: f64 = f64::from_bits(0x3FE6_2E42_FEE0_0000);
const LN_2_LOW: f64 = 1.908_214_929_270_587_7e-10;
const MANTISSA: u64 = (1 << 52) - 1;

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

pub(crate) fn of_double(f: Unary, x: f64) -> f64 {
    match f {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Sqrt => sqrt(x),
        Unary::Exp => exp(x),
        Unary::Log => log::<11>(x),
        Unary::Tanh => tanh::<13>(x),
        Unary::Sigmoid => sigmoid(x),
        Unary::Floor => floor(x),
        Unary::Round => round(x),
        Unary::Sin => sine(x, 0),
        Unary::Cos => sine(x, 1),
    }
}

/// [`of_double`] of each value, with loops that become vector code for the common functions.
#[cfg(feature = "std")]
#[inline(always)]
pub(crate) fn of_doubles(f: Unary, values: &[f64], results: &mut [f64]) {
    macro_rules! each {
        ($x:ident => $result:expr) => {
            for (result, &$x) in results.iter_mut().zip(values) {
                *result = $result;
            }
        };
    }
    match f {
        Unary::Neg => each!(x => -x),
        Unary::Abs => each!(x => x.abs()),
        Unary::Sqrt => each!(x => sqrt(x)),
        Unary::Exp => each!(x => exp(x)),
        Unary::Log => each!(x => log::<11>(x)),
        Unary::Tanh => each!(x => tanh::<13>(x)),
        Unary::Sigmoid => each!(x => sigmoid(x)),
        _ => each!(x => of_double(f, x)),
    }
}

/// Replaces each value with `f` of it. The reference passes one value, and the SIMD kernels strips.
#[inline(always)]
pub(crate) fn of_singles<const N: usize>(f: Unary, strips: &mut [[f32; N]]) {
    // A closure might not be inlined, and so not be compiled for the caller's instruction set.
    macro_rules! each_strip {
        ($values:ident => $work:expr) => {
            for $values in strips {
                $work;
            }
        };
    }
    macro_rules! each {
        ($values:ident, $x:ident => $result:expr) => {
            for value in $values.iter_mut() {
                let $x = f64::from(*value);
                *value = $result as f32;
            }
        };
        ($x:ident => $result:expr) => {
            each_strip!(values => each!(values, $x => $result))
        };
    }
    let interleaves = cfg!(feature = "std") && N.is_multiple_of(CHAINS);
    match f {
        // The SIMD kernels have instructions for these, so they need no fast loop.
        Unary::Neg | Unary::Abs | Unary::Sqrt | Unary::Round => {
            of_singles_slowly(f, strips.as_flattened_mut())
        }
        Unary::Exp if interleaves => each_strip!(values => exp_of_singles::<CHAINS>(values)),
        Unary::Exp => each_strip!(values => exp_of_singles::<1>(values)),
        Unary::Sigmoid if interleaves => {
            each_strip!(values => sigmoid_of_singles::<CHAINS>(values))
        }
        Unary::Sigmoid => each_strip!(values => sigmoid_of_singles::<1>(values)),
        Unary::Log => each!(x => log::<6>(x)),
        Unary::Tanh => each!(x => tanh::<8>(x)),
        Unary::Floor => each!(x => floor(x)),
        Unary::Sin | Unary::Cos => each_strip!(values => {
            let (angles, quarters) = (*values, u64::from(f == Unary::Cos));
            each!(values, x => sine_of_reduced::<6>(reduce_small(x), quarters));
            if angles.iter().fold(false, |any, &angle| any | is_large(angle.into())) {
                mend_large_sines(&angles, quarters, values);
            }
        }),
    }
}

#[inline(never)]
fn of_singles_slowly(f: Unary, values: &mut [f32]) {
    values.iter_mut().for_each(|value| *value = of_double(f, (*value).into()) as f32);
}

#[inline(always)]
pub(crate) fn of_integers<const N: usize>(f: Unary, values: &mut [i32; N]) {
    match f {
        Unary::Neg => *values = values.map(i32::wrapping_neg),
        Unary::Abs => *values = values.map(i32::wrapping_abs),
        Unary::Sqrt
        | Unary::Exp
        | Unary::Log
        | Unary::Tanh
        | Unary::Sigmoid
        | Unary::Floor
        | Unary::Round
        | Unary::Sin
        | Unary::Cos => {
            unreachable!("the shape rule refuses integers")
        }
    }
}

/// To the nearest integer, ties to even.
#[inline(always)]
fn round(x: f64) -> f64 {
    if x.abs() < TWO_TO_52 { (x.abs() + TWO_TO_52 - TWO_TO_52).copysign(x) } else { x }
}

#[inline(always)]
fn floor(x: f64) -> f64 {
    let nearest = round(x);
    if nearest > x { nearest - 1.0 } else { nearest }
}

/// Correctly rounded, as the processor's instruction is.
#[inline(always)]
pub(crate) fn sqrt(x: f64) -> f64 {
    #[cfg(feature = "std")]
    return x.sqrt();
    #[cfg(not(feature = "std"))]
    return sqrt_by_integers(x);
}

#[cfg(any(test, not(feature = "std")))]
fn sqrt_by_integers(x: f64) -> f64 {
    if !(x > 0.0 && x.is_finite()) {
        return if x < 0.0 { f64::NAN } else { x };
    }
    if x < f64::MIN_POSITIVE {
        return sqrt_by_integers(x * TWO_TO_52 * TWO_TO_52) / TWO_TO_52;
    }
    let exponent = (x.to_bits() >> 52) as i64 - 1023;
    let digits = u128::from(x.to_bits() & MANTISSA | 1 << 52) << (54 + (exponent & 1));
    // The root has one bit to spare, and never lies exactly halfway.
    let root = (digits.isqrt() as u64).div_ceil(2);
    f64::from_bits((((exponent >> 1) + 1022) as u64) << 52) * 2.0 * (root as f64 / TWO_TO_52)
}

#[inline(always)]
fn polynomial<const TERMS: usize>(series: &[f64], x: f64) -> f64 {
    let mut sum = series[TERMS - 1];
    for term in 1..TERMS {
        sum = sum * x + series[TERMS - 1 - term];
    }
    sum
}

/// For an integer `k` from -1022 to 1023.
#[inline(always)]
fn two_to(k: f64) -> f64 {
    f64::from_bits((k + (TWO_TO_52 + 1023.0)).to_bits() << 52)
}

/// `round`, for small values and without regard for the sign of zero.
#[inline(always)]
fn round_small(x: f64) -> f64 {
    x + 1.5 * TWO_TO_52 - 1.5 * TWO_TO_52
}

/// An integer `k` and a small `p` with `exp(x) = 2^k (1 + p)`.
#[inline(always)]
fn split_exp<const TERMS: usize>(x: f64) -> (f64, f64) {
    let k = round_small(x * LOG2_E);
    let r = x - k * LN_2_HIGH - k * LN_2_LOW;
    (k, r * polynomial::<TERMS>(&EXP_SERIES, r))
}

#[inline(always)]
fn exp(x: f64) -> f64 {
    let (k, p) = split_exp::<13>(x.clamp(-750.0, 750.0));
    // In two steps, since 2^k itself may be out of range.
    let half = round_small(k * 0.5);
    (1.0 + p) * two_to(half) * two_to(k - half)
}

#[inline(always)]
fn sigmoid(x: f64) -> f64 {
    let decay = exp(-x.abs());
    (if x < 0.0 { decay } else { 1.0 }) / (decay + 1.0)
}

/// How many vectors the functions below have under way. One alone is a long chain of dependent
/// operations, so they step through `C` parts of their values at once.
const CHAINS: usize = 4;

#[inline(always)]
fn exp_of_singles<const C: usize>(values: &mut [f32]) {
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
fn sigmoid_of_singles<const C: usize>(values: &mut [f32]) {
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
fn tanh<const TERMS: usize>(x: f64) -> f64 {
    let (k, p) = split_exp::<TERMS>((2.0 * x.abs()).clamp(0.0, 44.0));
    let exp_minus_one = two_to(k) * p + (two_to(k) - 1.0);
    (exp_minus_one / (exp_minus_one + 2.0)).copysign(x)
}

#[inline(always)]
fn log<const TERMS: usize>(x: f64) -> f64 {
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

/// An angle as a count of quarter turns, of which the two lowest bits matter, and a rest within
/// pi / 4 of 0.
type Reduced = (u64, f64);

/// `sin(x + quarters * pi / 2)`.
fn sine(x: f64, quarters: u64) -> f64 {
    sine_of_reduced::<9>(if is_large(x) { reduce_large(x) } else { reduce_small(x) }, quarters)
}

#[inline(never)]
fn mend_large_sines(angles: &[f32], quarters: u64, sines: &mut [f32]) {
    for (&angle, result) in angles.iter().zip(sines).filter(|(x, _)| is_large((**x).into())) {
        *result = sine_of_reduced::<6>(reduce_large(angle.into()), quarters) as f32;
    }
}

#[inline(always)]
fn sine_of_reduced<const TERMS: usize>((turned, r): Reduced, quarters: u64) -> f64 {
    let quadrant = turned.wrapping_add(quarters);
    let cos = polynomial::<TERMS>(&SINE_SERIES[0], r * r);
    let sin = r * polynomial::<TERMS>(&SINE_SERIES[1], r * r);
    let unsigned = if quadrant & 1 == 1 { cos } else { sin };
    f64::from_bits(unsigned.to_bits() ^ (quadrant >> 1 << 63))
}

#[inline(always)]
fn is_large(x: f64) -> bool {
    (f64::from(1 << 20)..f64::INFINITY).contains(&x.abs())
}

/// Cody and Waite's reduction. An infinity leaves NaN.
#[inline(always)]
fn reduce_small(x: f64) -> Reduced {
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

#[cfg(test)]
mod tests {
    use bitgrad_ir::Enumeration;

    use super::*;

    const SPECIALS: [f64; 14] = [
        0.0,
        1.0,
        0.5,
        1.5,
        2.5,
        88.72,
        103.9,
        709.7,
        745.0,
        5e-324,
        1e-45,
        f64::MAX,
        f64::INFINITY,
        f64::NAN,
    ];

    /// Specials, every binade, a dense sweep of where the functions bend, and the zeros of sines.
    fn samples() -> impl Iterator<Item = f64> {
        let doubles =
            (0..100_000u64).map(|i| f64::from_bits(i.wrapping_mul(0x9E37_79B9_7F4A_7C15)));
        let singles = (0..1 << 31).step_by(20_011).map(|bits| f32::from_bits(bits).into());
        let sweep = (0..100_000).map(|i| f64::from(i) / 9_973.0);
        let quarter_turns = (0..20_000).map(|i| f64::from(i * i) * FRAC_PI_2);
        let all = SPECIALS.into_iter().chain(doubles).chain(singles).chain(sweep);
        all.chain(quarter_turns).flat_map(|x| [x, -x])
    }

    fn is_same(got: f64, want: f64) -> bool {
        got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan()
    }

    /// The standard library's version, and whether ours may differ from it at all.
    fn oracle(f: Unary) -> (fn(f64) -> f64, bool) {
        match f {
            Unary::Neg => (|x| -x, false),
            Unary::Abs => (f64::abs, false),
            Unary::Sqrt => (f64::sqrt, false),
            Unary::Exp => (f64::exp, true),
            Unary::Log => (f64::ln, true),
            Unary::Tanh => (f64::tanh, true),
            Unary::Sigmoid => (|x| x.min(0.0).exp() / (1.0 + (-x.abs()).exp()), true),
            Unary::Floor => (f64::floor, false),
            Unary::Round => (f64::round_ties_even, false),
            Unary::Sin => (f64::sin, true),
            Unary::Cos => (f64::cos, true),
        }
    }

    #[test]
    fn single_precision_is_within_its_bounds() {
        for (&f, x) in Unary::ALL.iter().flat_map(|f| samples().map(move |x| (f, x as f32))) {
            let ((oracle, is_series), mut got) = (oracle(f), [x]);
            of_singles(f, core::slice::from_mut(&mut got));
            let ([got], want) = (got, oracle(x.into()));
            let ulp = f64::from(got.abs().next_up() - got.abs());
            // The formula for the sigmoid, with an exact `exp` and `f32` arithmetic, is off by 2.36.
            let limit = if f == Unary::Sigmoid { 2.01 } else { 0.51 } * ulp;
            let is_close = is_series && got != 0.0 && (f64::from(got) - want).abs() <= limit;
            let is_nearest = is_same(got.into(), f64::from(want as f32));
            assert!(is_close || is_nearest, "{f:?}({x}): {got}, {want}");
        }
    }

    #[test]
    fn interleaving_changes_no_bit() {
        for x in samples().map(|x| x as f32).chain([f32::from_bits(!0)]) {
            for f in [Unary::Exp, Unary::Sigmoid] {
                let (mut alone, mut together) = ([x], [0.0, 1.0, x, 2.0]);
                of_singles(f, core::slice::from_mut(&mut alone));
                of_singles(f, core::slice::from_mut(&mut together));
                assert!(is_same(together[2].into(), alone[0].into()), "{f:?}({x})");
            }
        }
    }

    #[test]
    fn double_precision_is_within_four_ulps() {
        for (&f, x) in Unary::ALL.iter().flat_map(|f| samples().map(move |x| (f, x))) {
            let (oracle, is_series) = oracle(f);
            let (got, want) = (of_double(f, x), oracle(x));
            let is_close = is_series && got.to_bits().abs_diff(want.to_bits()) <= 4;
            assert!(is_close || is_same(got, want), "{f:?}({x}): {got}, {want}");
        }
    }

    /// The angle and its cosine are from Muller's "Elementary Functions".
    #[test]
    fn the_double_nearest_to_a_quarter_turn_keeps_its_digits() {
        let cosine = of_double(Unary::Cos, 6_381_956_970_095_103.0 * two_to(797.0));
        assert!((cosine / -4.687_165_924_254_628e-19 - 1.0).abs() < 1e-15, "{cosine}");
    }

    #[test]
    fn roots_without_the_standard_library_are_exact() {
        for x in samples() {
            assert!(is_same(sqrt_by_integers(x), x.sqrt()), "sqrt({x})");
        }
    }
}
