//! Functions that the obvious formula gets wrong near 0, near infinity or on an axis.
//!
//! Each is computed off the tape and then given its exact slope, so it saves only its operands.

use std::f64::consts::{FRAC_2_SQRT_PI, FRAC_PI_2, FRAC_PI_4, PI, SQRT_2};

use bitgrad_ir::Shape;

use super::arguments::Argument;
use super::promotion;
use crate::apply::fail;
use crate::fusion::fused;
use crate::{DType, Error, ErrorKind, Operand, Tensor, custom_vjp};

// Chebyshev interpolants, highest power first, for `f32` and for `f64`.

/// `erf(x) / x - 1` in `x²`, up to 1.
#[rustfmt::skip]
const ERF_HEAD: [&[f64]; 2] = [
    &[
        7.875875062685488e-05, -0.000801686428716587, 0.005189087423433974, -0.026854212010626412,
        0.11283594715160218, -0.37612626666720334, 0.12837916584835093,
    ],
    &[
        -7.795898827002142e-10, 1.3720064546777686e-08, -1.6208483801871705e-07,
        1.6447424703317362e-06, -1.492473690741966e-05, 0.00012055294904839707,
        -0.0008548325975389692, 0.0052239776071164225, -0.02686617064323777, 0.11283791670945006,
        -0.37612638903183543, 0.12837916709551256,
    ],
];

/// `erfc(x) exp(x²)` in `(x - 2.5) / (x + 2.5)`, from 1 to where `erf` rounds to 1: 4, and 6.
#[rustfmt::skip]
const ERF_TAIL: [&[f64]; 2] = [
    &[
        -0.0031158498090332614, -0.003986350313803165, 0.03996438660515563, -0.12503018126629356,
        0.25171221650607745, -0.3717367847149471, 0.21080636780144338,
    ],
    &[
        -1.587633893127344e-06, -2.2328516517555215e-06, 7.499735050763299e-06,
        1.8596747731144528e-05, -3.4175718896856294e-05, -0.00012887483134837842,
        0.0002283799633257643, 0.0008759152875774328, -0.0026423659518134547,
        -0.003993701160123029, 0.03992253907546523, -0.12503305237891782, 0.2517131932174488,
        -0.37173673394897294, 0.2108063640611436,
    ],
];

/// The terms of the arctangent's series that `f32` and `f64` need, up to `tan(π / 8)`.
const ATAN_TERMS: [i32; 2] = [9, 20];

impl Tensor {
    /// The error function.
    #[must_use]
    #[track_caller]
    pub fn erf(&self) -> Self {
        let _pass = fused();
        let input = self.fractional();
        let erf = {
            let x = input.untaped().clamp(-6.0, 6.0);
            let (size, square) = (x.abs(), x.square());
            let head = square.polynomial(x.for_precision(ERF_HEAD)) * &x + &x;
            let ratio = ((&size - 2.5) / (&size + 2.5)).polynomial(x.for_precision(ERF_TAIL));
            let tail = 1.0 - ratio * (-square).exp();
            size.less(1.0).select(head, x.less(0.0).select(-&tail, &tail))
        };
        self.narrowed(erf.with_slope(&input, |dy, x| (-x.square()).exp() * FRAC_2_SQRT_PI * dy))
    }

    /// `log(1 + x)`, accurate for small `x` too.
    #[must_use]
    #[track_caller]
    pub fn log1p(&self) -> Self {
        let _pass = fused();
        let input = self.fractional();
        let logarithm = {
            let x = input.untaped();
            let sum = &x + 1.0;
            // What rounding took from the sum, times the slope there.
            let lost = (&x - (&sum - 1.0)) / &sum;
            sum.equal(1.0).select(&x, sum.log() + lost.is_finite().select(&lost, 0.0))
        };
        self.narrowed(logarithm.with_slope(&input, |dy, x| dy / (x + 1.0)))
    }

    /// `exp(x) - 1`, accurate for small `x` too.
    #[must_use]
    #[track_caller]
    pub fn expm1(&self) -> Self {
        let _pass = fused();
        let input = self.fractional();
        let growth = {
            let x = input.untaped();
            let tanh = (x.clamp(-1.0, 1.0) * 0.5).tanh();
            let near_zero = x.abs().less(1e-17).select(&x, (&tanh + &tanh) / (1.0 - &tanh));
            x.abs().less(0.7).select(near_zero, x.exp() - 1.0)
        };
        self.narrowed(growth.with_slope(&input, |dy, x| x.exp() * dy))
    }

    /// The angle of the point `(x, self)`, from -π to π. Signed zeros and infinities give what they
    /// do in C. The slope is 0 at the origin and at infinity.
    #[must_use]
    #[track_caller]
    pub fn atan2(&self, x: impl Operand) -> Self {
        let _pass = fused();
        let ([y, x], dtype) = self.floats_with("atan2", x.into_argument());
        let angle = angle(&y.untaped(), &x.untaped());
        let slopes = |dy: &Self, [y, x]: &[Self; 2]| {
            // The slopes do not depend on the scale, which keeps the squares in range.
            let scale = y.detach().abs().maximum(x.detach().abs());
            let is_flat = scale.equal(0.0) | scale.equal(f64::INFINITY);
            let scale = is_flat.select(1.0, scale);
            let [y, x] = [y, x].map(|side| is_flat.select(0.0, side) / &scale);
            let factor = dy / is_flat.select(1.0, x.square() + y.square());
            [x * &factor / &scale, -(y * &factor / &scale)]
        };
        custom_vjp([&y, &x], |_| (angle, [y.clone(), x.clone()]), slopes).cast(dtype)
    }

    /// [`pow`](Self::pow), for a tensor of exponents.
    #[track_caller]
    pub(super) fn tensor_power(&self, exponent: Self) -> Self {
        let _pass = fused();
        let ([x, y], dtype) = self.floats_with("pow", Argument::Tensor(exponent));
        let wide = |x: &Self| x.cast(DType::F64);
        let power = power(&x.untaped().cast(DType::F64), &y.untaped().cast(DType::F64));
        let slopes = move |dy: &Self, [x, y]: &[Self; 2]| {
            let (x, y) = (wide(x), wide(y));
            // Where the power is constant, a factor of 0 must not meet an infinite one.
            let has_inverse = x.abs().greater(f64::MIN_POSITIVE);
            let lower = (y.not_equal(0.0) | has_inverse).select(&y - 1.0, 0.0);
            let base = (x.equal(0.0) & y.greater_equal(0.0)).select(1.0, &x);
            [x.tensor_power(lower) * &y * dy, base.tensor_power(y) * base.log() * dy]
        };
        custom_vjp([&x, &y], |_| (power.cast(x.dtype()), [x.clone(), y.clone()]), slopes)
            .cast(dtype)
    }

    /// Two operands at one shape, in `f32` or `f64`, and the dtype that a function of them has.
    #[track_caller]
    fn floats_with(&self, name: &str, other: Argument) -> ([Self; 2], DType) {
        let common = promotion::of_choice(&Argument::Tensor(self.clone()), &other);
        let wide = if common == DType::F64 { common } else { DType::F32 };
        let (a, b) = (self.cast(wide), self.promoted(other, wide).cast(wide));
        let (first, second) = (a.ty.shape, b.ty.shape);
        if Shape::common([first, second].into_iter()).is_none() {
            let message = format!(
                "{name}: the shapes {first} and {second} do not broadcast to one of themselves; \
                 reshape one, or call `broadcast_with`"
            );
            let failed = fail(&[&a, &b], Error::new(ErrorKind::Shape, message));
            return ([failed.clone(), failed], wide);
        }
        (
            [a.broadcast_with(&b), b.broadcast_with(&a)],
            if common.is_float() { common } else { wide },
        )
    }

    /// These values of a function of `x`, with `rule(dy, x)` as the gradient of `x`.
    #[track_caller]
    fn with_slope(self, x: &Self, rule: fn(&Self, &Self) -> Self) -> Self {
        custom_vjp([x], |_| (self, [x.clone()]), move |dy, [x]| [rule(dy, x)])
    }

    fn for_precision<T>(&self, [single, double]: [T; 2]) -> T {
        if self.dtype() == DType::F64 { double } else { single }
    }

    /// Horner's rule, for two coefficients or more.
    #[track_caller]
    fn polynomial(&self, coefficients: &[f64]) -> Self {
        let mut sum = self * coefficients[0] + coefficients[1];
        for &coefficient in &coefficients[2..] {
            sum = sum * self + coefficient;
        }
        sum
    }

    /// True for -0 too.
    #[track_caller]
    fn has_minus_sign(&self) -> Self {
        self.less(0.0) | (1.0 / self).less(0.0)
    }
}

/// Folds the point into the first eighth of the circle, and unfolds its angle.
#[track_caller]
fn angle(y: &Tensor, x: &Tensor) -> Tensor {
    let (height, width) = (y.abs(), x.abs());
    let (short, long) = (height.minimum(&width), height.maximum(&width));
    let slope = long.equal(0.0).select(0.0, short.equal(&long).select(1.0, &short / &long));
    let is_steep = slope.greater(SQRT_2 - 1.0);
    let small = is_steep.select((&slope - 1.0) / (&slope + 1.0), &slope);
    let term = |power: i32| (-1f64).powi(power) / f64::from(2 * power + 1);
    let series: Vec<f64> = (1..x.for_precision(ATAN_TERMS)).rev().map(term).collect();
    let square = small.square();
    let angle = square.polynomial(&series) * &square * &small + &small;
    let angle = is_steep.select(&angle + FRAC_PI_4, &angle);
    let angle = height.greater(&width).select(-&angle + FRAC_PI_2, &angle);
    let angle = x.has_minus_sign().select(-&angle + PI, &angle);
    y.has_minus_sign().select(-&angle, &angle)
}

/// C's `pow`. It takes `f64`, since the exponential magnifies the error of the logarithm.
#[track_caller]
fn power(x: &Tensor, y: &Tensor) -> Tensor {
    let is_endless = y.abs().equal(f64::INFINITY);
    let is_one = y.equal(0.0) | x.equal(1.0) | (x.equal(-1.0) & is_endless);
    let size = (x.abs().log() * y).exp();
    let (is_whole, half) = (y.floor().equal(y), y * 0.5);
    let is_negative = x.has_minus_sign() & &is_whole & half.floor().not_equal(&half);
    let is_complex = x.less(0.0) & x.is_finite() & !is_whole;
    is_one.select(1.0, is_complex.select(f64::NAN, is_negative.select(-&size, &size)))
}
