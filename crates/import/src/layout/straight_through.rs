//! The straight-through estimators that PyTorch's users write, such as `x + (quantized - x).detach()`.
//!
//! A file has lost the `detach`, but still shows both terms: the result has the value of `quantized`
//! and the gradient of `x`, which may be any function, such as a clamp or Bi-Real's polynomial.

use bitgrad_autograd::Result;

use super::view::View;
use super::writer::Writer;
use crate::graph::{Binary, Encoder, FixedQuantizer, Math, Movement, Op, Value};

impl Writer {
    /// `(quantized - x) + x`, or `(x - x) + quantized`.
    pub(super) fn as_straight_through_sum(
        &self,
        first: &View,
        second: &View,
    ) -> Result<Option<View>> {
        match self.terms_of_difference(first) {
            Some([quantized, x]) if x == *second && quantized.shape != x.shape => self
                .is_quantized(&quantized)
                .then(|| self.expand(&quantized, &first.shape))
                .transpose(),
            Some([quantized, x]) if x == *second => self.straight_through(&quantized, &x),
            Some([x, same]) if x == same => self.straight_through(second, &x),
            _ => Ok(None),
        }
    }

    /// `x - (x - quantized)`, or `(quantized + x) - x`.
    pub(super) fn as_straight_through_difference(
        &self,
        x: &View,
        subtracted: &View,
    ) -> Result<Option<View>> {
        if let Some(noted) = self.facts(x.value, |facts| facts.sum.clone())
            && let [sum, quantized, added] = &*noted
            && (sum, added) == (x, subtracted)
        {
            return self.straight_through(quantized, added);
        }
        match self.terms_of_difference(subtracted) {
            Some([same, quantized]) if same == *x => self.straight_through(&quantized, x),
            _ => Ok(None),
        }
    }

    fn terms_of_difference(&self, x: &View) -> Option<[View; 2]> {
        let [difference, a, b] = &*self.facts(x.value, |facts| facts.difference.clone())?;
        (difference == x).then(|| [a.clone(), b.clone()])
    }

    /// `None` unless `quantized` has steps.
    fn straight_through(&self, quantized: &View, x: &View) -> Result<Option<View>> {
        if quantized.shape != x.shape || quantized.is_batched != x.is_batched {
            return Ok(None);
        }
        if self.is_quantized(quantized) {
            return self.codes_with_gradient_of(quantized, x).map(Some);
        }
        if let Some(own) = self.rescaling(quantized) {
            let scale = self.map(Movement::StopGradient, &own.scale);
            let inverse =
                if own.function == Binary::Divide { Binary::Multiply } else { Binary::Divide };
            let codes =
                self.codes_with_gradient_of(&own.codes, &self.binary(inverse, x, &scale)?)?;
            let result = self.binary(own.function, &codes, &scale)?;
            return Ok(Some(self.rescaled(result, &codes, own.function, &scale)));
        }
        // It has this gradient already, and a clamp behind it makes codes of it.
        if self.under_rounding(quantized.value) == Some(x.value) {
            return Ok(Some(quantized.clone()));
        }
        let with_gradient = || self.binary(Binary::StraightThrough, quantized, x);
        self.is_stepped(quantized, x).then(with_gradient).transpose()
    }

    fn codes_with_gradient_of(&self, codes: &View, x: &View) -> Result<View> {
        let aligned = self.aligned_with(0, &[codes, x])?;
        let (own, wanted) = (aligned.values[0], aligned.values[1]);
        let Some((latent, quantizer)) = self.facts(own, |facts| facts.quantized.clone()) else {
            return Ok(codes.clone());
        };
        if matches!(quantizer.encoder, Encoder::Sign)
            && !self.follows_data(codes)
            && self.under_tanh(wanted) == Some(latent)
        {
            // Weights have the signs of their tanh.
            let curved = FixedQuantizer { takes_tanh: true, ..quantizer.with_slope(1.0) };
            return Ok(self.result(self.quantized(latent, curved), &aligned, codes.kind));
        }
        let (latent, slope) = if latent == wanted {
            (latent, Some(1.0))
        } else if self.follows_data(codes) && self.follows_data(x) {
            (self.call(Math::Binary(Binary::StraightThrough), &[latent, wanted]), Some(1.0))
        } else {
            // A weight that had no gradient beyond a clamp would be stuck there.
            (latent, self.slope(latent, self.under_clamps(wanted)?.0))
        };
        let restated = |slope| self.quantized(latent, quantizer.with_slope(slope));
        Ok(self.result(slope.map_or(own, restated), &aligned, codes.kind))
    }

    /// That of `latent` in `weights`, if it is they, or their distance from a threshold.
    fn slope(&self, latent: Value, weights: Value) -> Option<f32> {
        match self.producer(latent) {
            _ if latent == weights => Some(1.0),
            Some((Op::Math(Math::Binary(Binary::Subtract)), operands)) => {
                operands.iter().position(|&operand| operand == weights).map(|at| [1.0, -1.0][at])
            }
            _ => None,
        }
    }
}
