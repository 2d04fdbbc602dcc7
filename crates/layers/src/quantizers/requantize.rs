use bitgrad_autograd::internal::{Codes, Quantization};
use bitgrad_autograd::{Cx, Tensor};

use super::{Quantized, Quantizer};

/// Turns values that are quantized already back into their codes, and passes the gradient on
/// untouched.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Requantize {
    /// How the values were quantized.
    pub quantization: Quantization,
    /// Dropout or noise has come between, so in training they are any floats.
    pub only_in_inference: bool,
}

impl Quantizer for Requantize {
    fn bits(&self) -> u32 {
        self.quantization.bits
    }

    fn quantize(&self, cx: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        let Quantization { bits, codes: kind, zero_point, scale, .. } = self.quantization;
        if kind == Codes::Floats || self.only_in_inference && cx.is_training() {
            return Quantized::floats(bits, x);
        }
        let is_signs = kind == Codes::Signs;
        let mut codes = if is_signs && scale == 1.0 { x.clone() } else { x * (1.0 / scale) };
        if zero_point != 0.0 {
            let offset = -zero_point;
            codes = codes - offset;
        }
        let quantized = match is_signs {
            true => Quantized::signs(&codes, &codes),
            false => Quantized::integers(bits, &codes.round(), &codes),
        };
        Quantized {
            quantization: Quantization { dequantized: false, ..self.quantization },
            ..quantized
        }
    }
}
