//! BitNet b1.58's pair of quantizers. Their scales follow from the data, and have no gradient.
//!
//! Each multiplies by a reciprocal, as PyTorch does, so that the same values round the same way.

use bitgrad_autograd::{Cx, DType, Keep, Tensor};

use super::{Quantized, Quantizer};
use crate::floats::wide;

/// Keeps the scale of zeros finite.
const LEAST_MAGNITUDE: f64 = 1e-5;

/// BitNet's activations: 8-bit codes, scaled so that the largest magnitude along the last axis,
/// which is that of a token, becomes 127. The slope is 1 everywhere.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AbsMax;

impl Quantizer for AbsMax {
    fn bits(&self) -> u32 {
        8
    }

    fn quantize(&self, _: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        let x = wide(x);
        let gain = 1.0 / x.detach().abs().max(Keep(-1)).maximum(LEAST_MAGNITUDE) * 127.0;
        let levels = x * &gain;
        Quantized::integers(8, &levels.round().cast(DType::I8), &levels).scaled(1.0 / gain)
    }
}

/// BitNet's weights: the nearest of -1, 0 and +1 times the tensor's mean magnitude. The slope is 1
/// everywhere.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AbsMean;

impl Quantizer for AbsMean {
    fn bits(&self) -> u32 {
        2
    }

    fn quantize(&self, _: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        let x = wide(x);
        let mean = x.detach().abs().mean(..).maximum(LEAST_MAGNITUDE);
        let levels = x * (1.0 / &mean);
        Quantized::integers(2, &levels.round().cast(DType::Ternary), &levels).scaled(mean)
    }
}
