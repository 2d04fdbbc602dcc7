use bitgrad_autograd::internal::{Codes, Quantization};
use bitgrad_autograd::{Cx, DType, Tensor};
use bitgrad_layers::internal::wide;
use bitgrad_layers::quantizers::{Quantized, Quantizer};

/// Turns values that are quantized already back into their codes, and passes the gradient on
/// untouched.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Requantize {
    /// How the values were quantized: to signs or to integers.
    pub quantization: Quantization,
    /// The type that their codes had.
    pub dtype: DType,
    /// Dropout or noise has come between, so in training they are any floats.
    pub only_in_inference: bool,
}

impl Quantizer for Requantize {
    fn bits(&self) -> u32 {
        self.quantization.bits
    }

    fn quantize(&self, cx: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        let Quantization { bits, codes: kind, zero_point, scale, .. } = self.quantization;
        if self.only_in_inference && cx.is_training() {
            return Quantized::floats(bits, x);
        }
        let (is_signs, offset) = (kind == Codes::Signs, -zero_point);
        // Half precision has too few digits for a code and its offset.
        let mut codes = if is_signs && scale == 1.0 { x.clone() } else { wide(x) * (1.0 / scale) };
        if offset != 0.0 {
            codes = codes - offset;
        }
        let quantized = match is_signs {
            true => Quantized::signs(&codes, &codes),
            false if self.dtype.is_float() => Quantized::integers(bits, &codes.round(), &codes),
            false => Quantized::integers(bits, &codes.round().cast(self.dtype), &codes),
        };
        quantized.with_offset(offset as f32).scaled(scale)
    }
}
