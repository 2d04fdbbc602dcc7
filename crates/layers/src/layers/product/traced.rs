//! What a captured graph says of a layer's product.

use bitgrad_autograd::internal::{Codes, Quantization, Trace};

/// How the input and the weights of a layer's product are quantized.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Factors {
    /// [`Quantization::NONE`] if the input is not quantized.
    pub input: Quantization,
    /// [`Quantization::NONE`] if the weights are not.
    pub weights: Quantization,
}

impl Factors {
    /// Of the op with this tag. `None` unless it is a layer's product: one that only corrects for a
    /// zero point has no record on one side, and one of the user's own has at most a bit width.
    pub fn of(trace: &Trace, tag: usize) -> Option<Self> {
        let &[input, weights] = trace.factors.get(&tag)?;
        let is_width_alone = |factor: Quantization| factor == factor.width_alone();
        (!is_width_alone(input) && !is_width_alone(weights)).then_some(Self { input, weights })
    }

    /// Why it is not a product of bits by bits, if it is not.
    pub fn why_not_packed(&self) -> Option<&'static str> {
        const FLOAT: u32 = Quantization::NONE.bits;
        let Self { input, weights } = self;
        Some(match (input.bits, weights.bits) {
            _ if [input.codes, weights.codes] == [Codes::Signs; 2] => {
                let is_multiplied_in = input.dequantized || weights.dequantized;
                return is_multiplied_in.then_some("a scale differs between the terms of a sum");
            }
            (FLOAT, FLOAT) => "neither the input nor the weights are quantized",
            (FLOAT, _) if input.codes == Codes::Integers => {
                "the input is the sums of the depthwise stage"
            }
            (FLOAT, _) => "the input is not quantized",
            (_, FLOAT) => "the weights are not quantized",
            (2.., _) => "the input has more than one bit",
            (_, 2..) => "the weights have more than one bit",
            _ if weights.codes == Codes::Signs => {
                "the input claims one bit, but its quantizer returns floats"
            }
            _ => {
                "the weights claim one bit, but their quantizer returns floats; for ±1 use \
                 `NoOp::signs`"
            }
        })
    }
}
