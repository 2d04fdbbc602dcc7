//! Quantizers of more than one bit, or of any number.

use bitgrad_autograd::{Constraint, Cx, DType, Tensor};

use super::signs::zero_or_one;
use super::surrogate::clipped;
use super::{Quantized, Quantizer};
use crate::floats::wide;

/// -1, 0 or +1, with slope 1 where `|x| <= clip_value`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SteTern {
    /// `None` to derive it from the values.
    threshold: Option<f32>,
    clip_value: Option<f32>,
}

impl SteTern {
    /// Gives 0 where `|x| < threshold`. The default is 0.05.
    pub fn new(threshold: f32) -> Self {
        Self { threshold: Some(threshold), clip_value: Some(1.0) }
    }

    /// With the threshold of Ternary Weight Networks: 0.7 times the tensor's mean magnitude.
    pub fn ternary_weight_networks() -> Self {
        Self { threshold: None, ..Self::default() }
    }

    /// The default is 1. With `None` the slope is 1 everywhere.
    #[must_use]
    pub fn clip_value(self, clip_value: impl Into<Option<f32>>) -> Self {
        Self { clip_value: clip_value.into(), ..self }
    }
}

impl Default for SteTern {
    fn default() -> Self {
        Self::new(0.05)
    }
}

impl Quantizer for SteTern {
    fn bits(&self) -> u32 {
        2
    }

    fn quantize(&self, _: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        let fixed = wide(&x.detach());
        let threshold = self.threshold.map_or_else(|| fixed.abs().mean(..) * 0.7, Tensor::from);
        let (above, below) = (fixed.greater_equal(&threshold), fixed.less_equal(-threshold));
        let codes = above.cast(DType::F32) - below.cast(DType::F32);
        // The comparisons would take NaN for 0.
        let codes = fixed.equal(&fixed).select(codes, fixed.cast(DType::F32));
        Quantized::integers(2, &codes.cast(DType::Ternary), &clipped(x, self.clip_value))
    }

    fn constraint(&self) -> Option<Constraint> {
        self.clip_value.map(Constraint::clip)
    }
}

/// DoReFa-Net's `2^bits` evenly spaced levels. Up to 8 bits, they run on the integer kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DoReFa {
    bits: u32,
    for_weights: bool,
}

impl DoReFa {
    /// Clamps to `[0, 1]`, and rounds to the nearest level.
    pub fn activations(bits: u32) -> Self {
        Self { bits, for_weights: false }
    }

    /// Rounds `tanh(x) / max|tanh(x)|` to the nearest level in `[-1, 1]`.
    pub fn weights(bits: u32) -> Self {
        Self { bits, for_weights: true }
    }
}

impl Quantizer for DoReFa {
    fn bits(&self) -> u32 {
        self.bits
    }

    fn quantize(&self, _: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        let steps = f64::from(self.bits).exp2() - 1.0;
        let x = wide(x);
        if !self.for_weights {
            let clamped = x.detach().clamp(0.0, 1.0);
            let unit = clamped.equal(x.detach()).select(&x, &clamped);
            if self.bits == 1 {
                return zero_or_one(&x, 0.5, &unit);
            }
            let level = unit * steps;
            return Quantized::rounded(self.bits, [0.0, steps], &level, &level).scaled(1.0 / steps);
        }
        let squashed = x.tanh();
        let peak = squashed.detach().abs().max(..);
        let range = peak.equal(0.0).select(f32::INFINITY, &peak * 2.0);
        let level = (squashed / range + 0.5) * steps;
        if self.bits == 1 {
            return Quantized::signs(&(level.round() * 2.0 - steps), &(level * 2.0 - steps));
        }
        // No level is 0, so they lie halfway between the signed codes.
        let half = (steps + 1.0) / 2.0;
        let codes = (level.round() - half).clamp(-half, half - 1.0);
        Quantized::integers(self.bits, &codes, &level).with_offset(0.5).scaled(2.0 / steps)
    }

    fn constraint(&self) -> Option<Constraint> {
        None
    }
}

/// Leaves values as they are, and declares their width: for weights that an optimizer such as Bop
/// keeps quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NoOp {
    bits: u32,
    packed: bool,
}

impl NoOp {
    /// Any values, as in Larq. Nothing makes them fit `bits`, so they run in float.
    pub fn new(bits: u32) -> Self {
        Self { bits, packed: false }
    }

    /// Values that are ±1, as Bop's weights are. They run packed, and any other counts as its sign.
    pub fn signs() -> Self {
        Self { bits: 1, packed: true }
    }
}

impl Quantizer for NoOp {
    fn bits(&self) -> u32 {
        self.bits
    }

    fn quantize(&self, _: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        if self.packed { Quantized::signs(x, x) } else { Quantized::floats(self.bits, x) }
    }
}
