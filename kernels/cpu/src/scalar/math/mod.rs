//! Elementary functions that give the same bits on every processor.
//!
//! They use nothing but separately rounded arithmetic, and have no branches, so that a loop over one
//! of them becomes vector code with the same results. The one exception is the sine of a large angle,
//! which is reduced in integers, one value at a time. The `f32` versions compute in `f64`, with fewer
//! terms, and are within 0.51 units in the last place. The sigmoid computes in `f32`, to within 2.

mod exponential;
mod sine;
#[cfg(test)]
mod tests;

use bitgrad_ir::Unary;

use self::exponential::{CHAINS, exp, exp_of_singles, log, sigmoid, sigmoid_of_singles, tanh};
use self::sine::{is_large, mend_large_sines, reduce_small, sine, sine_of_reduced};

/// Adding this to a smaller magnitude leaves the nearest integer in the low bits.
const TWO_TO_52: f64 = (1u64 << 52) as f64;
const MANTISSA: u64 = (1 << 52) - 1;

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
