//! Random values of a distribution in one call, with the bits that a step's ops give them.

use core::f32::consts::SQRT_2;

use bitgrad_ir::Unary;

use crate::Cpu;
use crate::random::uniform;
use crate::scalar::math;
use crate::simd::{Lanes, Vectorized};

/// The share of a normal distribution within two standard deviations.
const WITHIN_TWO: f32 = 0.954_499_7;

/// The values that go through each stage of a transform together.
const BLOCK: usize = 128;

/// The polynomials of Giles, "Approximating the erfinv function" (2010), highest power first.
#[expect(clippy::excessive_precision, reason = "as published")]
pub const CENTRE: [f32; 9] = [
    2.81022636e-8,
    3.43273939e-7,
    -3.5233877e-6,
    -4.39150654e-6,
    2.1858087e-4,
    -1.25372503e-3,
    -4.17768164e-3,
    0.246640727,
    1.50140941,
];
/// Those for the tails.
#[expect(clippy::excessive_precision, reason = "as published")]
pub const TAILS: [f32; 9] = [
    -2.00214257e-4,
    1.00950558e-4,
    1.34934322e-3,
    -3.67342844e-3,
    5.73950773e-3,
    -7.6224613e-3,
    9.43887047e-3,
    1.00167406,
    2.83297682,
];

/// Taken from twice a uniform value, it leaves one that is symmetric about 0, and never -1 or 1.
pub const NEARLY_ONE: f32 = 1.0 - f32::EPSILON / 2.0;

/// A distribution, before it is scaled and shifted.
#[derive(Clone, Copy, Debug)]
pub enum Standard {
    /// In `[0, 1)`.
    Uniform,
    /// With mean 0 and variance 1.
    Normal,
    /// `Normal`, within two standard deviations.
    TruncatedNormal,
}

impl Standard {
    /// Fills `values` from stream 0 of a key, times `scale` plus `shift`.
    pub fn draw(self, cpu: Cpu, key: [u32; 4], [scale, shift]: [f32; 2], values: &mut [f32]) {
        uniform(cpu, key, 0, values, &|values| {
            cpu.vectorized(Transform { standard: self, scale, shift, values });
        });
    }
}

struct Transform<'a> {
    standard: Standard,
    scale: f32,
    shift: f32,
    values: &'a mut [f32],
}

impl Vectorized for Transform<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self { standard, scale, shift, values } = self;
        let (share, limit) = match standard {
            Standard::Uniform => return values.iter_mut().for_each(|x| *x = *x * scale + shift),
            Standard::Normal => (1.0, f32::INFINITY),
            Standard::TruncatedNormal => (WITHIN_TWO, 2.0),
        };
        // In stages, since one long chain of dependent operations would stall the processor.
        for values in values.chunks_mut(BLOCK) {
            let mut centred = [0.0; BLOCK];
            for (centred, uniform) in centred.iter_mut().zip(&*values) {
                *centred = (uniform * 2.0 - NEARLY_ONE) * share;
            }
            for (value, x) in values.iter_mut().zip(inverse_erf(&centred)) {
                *value = (x * SQRT_2).clamp(-limit, limit) * scale + shift;
            }
        }
    }
}

#[inline(always)]
fn inverse_erf(x: &[f32; BLOCK]) -> [f32; BLOCK] {
    let mut values = [0.0; BLOCK];
    for (value, x) in values.iter_mut().zip(x) {
        *value = (1.0 - x) * (x + 1.0);
    }
    math::of_singles(Unary::Log, core::slice::from_mut(&mut values));
    for (value, x) in values.iter_mut().zip(x) {
        let w = -*value;
        let (centre, tails) =
            (polynomial(&CENTRE, w - 2.5), polynomial(&TAILS, w.abs().sqrt() - 3.0));
        *value = if w < 5.0 { centre } else { tails } * x;
    }
    values
}

#[inline(always)]
fn polynomial(coefficients: &[f32; 9], x: f32) -> f32 {
    let mut sum = coefficients[0];
    for coefficient in &coefficients[1..] {
        sum = sum * x + coefficient;
    }
    sum
}
