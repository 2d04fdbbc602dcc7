//! One-bit quantizers without a data-dependent scale.

use bitgrad_autograd::{Constraint, Cx, Scope, Tensor, Var};

use super::surrogate::{clipped, with_slope};
use super::{Quantized, Quantizer};
use crate::floats::wide;

/// The sign, with the straight-through estimator: slope 1 where `|x| <= clip_value`, and 0 beyond.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SteSign {
    clip_value: Option<f32>,
}

impl SteSign {
    /// The default is 1. With `None` the slope is 1 everywhere.
    pub fn new(clip_value: impl Into<Option<f32>>) -> Self {
        Self { clip_value: clip_value.into() }
    }
}

impl Default for SteSign {
    fn default() -> Self {
        Self::new(1.0)
    }
}

impl Quantizer for SteSign {
    fn bits(&self) -> u32 {
        1
    }

    fn quantize(&self, _: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        Quantized::signs(x, &clipped(x, self.clip_value))
    }

    fn constraint(&self) -> Option<Constraint> {
        Some(Constraint::clip(self.clip_value.unwrap_or(1.0)))
    }
}

/// The sign, with Bi-Real Net's slope: `max(0, 2 - 2|x|)`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ApproxSign;

impl Quantizer for ApproxSign {
    fn bits(&self) -> u32 {
        1
    }

    fn quantize(&self, _: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        let parabolas = |x: &Tensor| {
            let x = x.clamp(-1.0, 1.0);
            (2.0 - x.abs()) * x
        };
        Quantized::signs(x, &with_slope(x, parabolas, |x| (2.0 - x.abs() * 2.0).relu()))
    }
}

/// The sign, with the slope of BNN+'s SignSwish, which is `beta` at 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SwishSign {
    beta: f32,
}

impl SwishSign {
    /// The default is 5. A larger `beta` is closer to the sign.
    pub fn new(beta: f32) -> Self {
        Self { beta }
    }
}

impl Default for SwishSign {
    fn default() -> Self {
        Self::new(5.0)
    }
}

impl Quantizer for SwishSign {
    fn bits(&self) -> u32 {
        1
    }

    fn quantize(&self, _: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        let beta = self.beta;
        // In terms of `tanh`, which cannot overflow as `cosh` does.
        let parts = move |x: &Tensor| {
            let half = x * (beta / 2.0);
            let tanh = half.tanh();
            (1.0 - tanh.square(), tanh, half)
        };
        let swish = |x: &Tensor| {
            let (bell, tanh, half) = parts(x);
            tanh + half * bell
        };
        let slope = move |x: &Tensor| {
            let (bell, tanh, half) = parts(x);
            (1.0 - half * tanh) * bell * beta
        };
        Quantized::signs(x, &with_slope(x, swish, slope))
    }
}

/// 1 where `x > 0` and 0 elsewhere, with slope 1 where `|x| <= clip_value`. It runs packed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SteHeaviside {
    clip_value: Option<f32>,
}

impl SteHeaviside {
    /// The default is 1. With `None` the slope is 1 everywhere.
    pub fn new(clip_value: impl Into<Option<f32>>) -> Self {
        Self { clip_value: clip_value.into() }
    }
}

impl Default for SteHeaviside {
    fn default() -> Self {
        Self::new(1.0)
    }
}

impl Quantizer for SteHeaviside {
    fn bits(&self) -> u32 {
        1
    }

    fn quantize(&self, _: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        zero_or_one(x, 0.0, &clipped(x, self.clip_value))
    }

    fn constraint(&self) -> Option<Constraint> {
        SteSign::new(self.clip_value).constraint()
    }
}

/// 1 above the threshold and 0 elsewhere, as packed signs: `(sign + 1) / 2`.
pub(super) fn zero_or_one(x: &Tensor, threshold: f64, surrogate: &Tensor) -> Quantized {
    // Unlike a constant, this lets a NaN reach the sign, where it is noticed.
    let negative = wide(&x.detach()) - (threshold + 1.0);
    Quantized::signs(&x.greater(threshold).select(1.0, negative), &(surrogate * 2.0 - 1.0))
        .with_offset(1.0)
        .scaled(0.5)
}

/// ReActNet's sign with a learned `threshold` for each channel, which starts at 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RSign<Q = SteSign> {
    sign: Q,
}

impl<Q: Quantizer> RSign<Q> {
    /// Applies `sign` to `x - threshold`. The default is [`SteSign`].
    pub fn new(sign: Q) -> Self {
        Self { sign }
    }
}

impl Default for RSign {
    fn default() -> Self {
        Self::new(SteSign::default())
    }
}

impl<Q: Quantizer> Quantizer for RSign<Q> {
    fn bits(&self) -> u32 {
        self.sign.bits()
    }

    fn quantize(&self, cx: &Cx, x: &Tensor, variables: &[Tensor]) -> Quantized {
        self.sign.quantize(cx, &(x - &variables[0]), &variables[1..])
    }

    fn variables(&self, mut scope: Scope<'_>, channels: usize) -> Vec<Var> {
        let threshold = scope.var("threshold", [channels]).param();
        [vec![threshold], self.sign.variables(scope, channels)].concat()
    }

    fn observe(&self, cx: &Cx, x: &Tensor, variables: &[Var]) {
        self.sign.observe(cx, &(x - cx.read(&variables[0]).detach()), &variables[1..]);
    }

    fn is_per_output_channel(&self) -> bool {
        self.sign.is_per_output_channel()
    }

    fn constraint(&self) -> Option<Constraint> {
        self.sign.constraint()
    }
}
