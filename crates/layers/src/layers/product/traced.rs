//! What a captured graph says of a layer's product.

use bitgrad_autograd::DType;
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
        Self::of_layer(*trace.factors.get(&tag)?)
    }

    /// [`Factors::of`], for an op in the body of the scan with this tag.
    pub fn in_scan(trace: &Trace, scan: usize, tag: u32) -> Option<Self> {
        Self::of_layer(*trace.body_factors.get(&(scan, tag))?)
    }

    fn of_layer([input, weights]: [Quantization; 2]) -> Option<Self> {
        let is_width_alone = |factor: Quantization| factor == factor.width_alone();
        (!is_width_alone(input) && !is_width_alone(weights)).then_some(Self { input, weights })
    }

    /// Why it is not a product of codes by codes, if it is not. `dtypes` are those of its op's factors.
    pub fn why_not_packed(&self, dtypes: [DType; 2]) -> Option<&'static str> {
        const FLOAT: u32 = Quantization::NONE.bits;
        let Self { input, weights } = self;
        let is_input = !dtypes[0].is_code();
        let culprit = if is_input { input } else { weights };
        Some(match (input.bits, weights.bits) {
            _ if dtypes.iter().all(|dtype| dtype.is_code()) => return None,
            (FLOAT, FLOAT) => "neither the input nor the weights are quantized",
            (FLOAT, _) if input.codes == Codes::Integers => {
                "the input is the sums of the depthwise stage"
            }
            (FLOAT, _) => "the input is not quantized",
            (_, FLOAT) => "the weights are not quantized",
            _ if culprit.dequantized => "a scale differs between the terms of a sum",
            _ if culprit.bits > 8 => "its codes have more than 8 bits",
            _ if dtypes[0] == DType::F64 => "a window has too many taps for 32-bit sums",
            _ if culprit.codes == Codes::Integers => {
                "its codes are not known to fit 8 bits; cast them to a type such as `DType::I8`"
            }
            (1, _) if is_input => "the input claims one bit, but its quantizer returns floats",
            _ if is_input => "the input's quantizer returns floats",
            (_, 1) => {
                "the weights claim one bit, but their quantizer returns floats; for ±1 use \
                 `NoOp::signs`"
            }
            _ => "the weights' quantizer returns floats",
        })
    }
}
