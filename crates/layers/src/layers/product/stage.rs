//! One kernel times one input: the codes are multiplied, and the scales applied to the sums.

use bitgrad_autograd::internal::{Codes, Quantization};
use bitgrad_autograd::{Cx, DType, Tensor, Var, internal};

use super::shape::{LayerKind, LayerShape, is_per_channel};
use super::sums::Operands;
use crate::floats::wide;
use crate::quantizers::{Attached, Quantized};

const FLOAT_BITS: u32 = Quantization::NONE.bits;

/// What a layer tells summaries. The next product op in the trace is the one that it describes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProductNote {
    /// The latent weights.
    pub kernel: Var,
    /// The width that the input is quantized to; 32 if it is not.
    pub input_bits: u32,
    /// The width that the weights are quantized to; 32 if they are not.
    pub weight_bits: u32,
    /// Multiply-accumulates for the whole batch.
    pub macs: u64,
    /// Why it is not a product of bits by bits, if it is not.
    pub not_packed: Option<&'static str>,
}

#[derive(Debug)]
pub(super) struct Stage {
    pub shape: LayerShape,
    pub kernel: Var,
    pub quantizer: Option<Attached>,
}

impl Stage {
    pub fn apply(&self, cx: &Cx, x: Quantized) -> Quantized {
        let shape = &self.shape;
        if let Err(error) = shape.check_input(x.codes.shape()) {
            return Quantized::unquantized(&cx.fail(error));
        }
        let latent = cx.read(&self.kernel);
        let w = match &self.quantizer {
            Some(quantizer) => quantizer.quantize(cx, &latent),
            None => Quantized::unquantized(&latent),
        };
        let exact = x.is_exact() && w.is_exact();
        let declared = why_not_packed(&x, &w);
        let (x, w) = self.with_scales_of_output(x, w);
        let note = ProductNote {
            kernel: self.kernel.clone(),
            input_bits: x.bits(),
            weight_bits: w.bits(),
            macs: shape.macs(x.codes.shape()),
            not_packed: declared
                .or(why_not_packed(&x, &w).and(Some("a scale differs between the terms of a sum"))),
        };

        let operand = |q: &Quantized| match (q.is_exact(), exact) {
            (true, _) => q.codes.clone(),
            (false, true) => wide(&q.codes),
            (false, false) => q.codes.cast(cx.dtype()),
        };
        let operands = Operands::new(shape, &operand(&x), &operand(&w), w.offset());
        let pad = f64::from(shape.pad_value) / x.quantization.scale;
        internal::note(cx, note);
        let sums = match &x.tensor_scale {
            None => operands.unflatten(&operands.sums(&operands.input, x.offset(), pad)),
            Some(scale) => {
                let inside =
                    operands.unflatten(&operands.sums(&operands.input, x.offset(), 0.0)) * scale;
                // The padding is not scaled, so its share is summed apart.
                let border = || operands.sums(&operands.constant_input(0.0, DType::F32), 0.0, pad);
                if pad == 0.0 { inside } else { inside + border() }
            }
        };
        let scale = x.quantization.scale * w.quantization.scale;
        let sums = Quantized { tensor_scale: w.tensor_scale, ..Quantized::unquantized(&sums) };
        let codes = if exact { Codes::Integers } else { Codes::Floats };
        Quantized::new(FLOAT_BITS, codes, &sums.scaled(scale).values())
    }

    /// The same operands, whose scales now broadcast to the output. A scale that cannot be applied
    /// to the sums is multiplied in, on the input's side if that keeps the weights packed.
    fn with_scales_of_output(&self, mut x: Quantized, mut w: Quantized) -> (Quantized, Quantized) {
        let multiplied_in = |q: &Quantized| Quantized::floats(q.bits(), &q.values());
        if let Some(scale) = w.tensor_scale.take() {
            match self.shape.kernel_scale_of_output(&scale) {
                Some(of_output) => w.tensor_scale = Some(of_output),
                None if self.shape.kind == LayerKind::Transposed && is_per_channel(&scale) => {
                    x = x.scaled(flat(&scale));
                }
                None => w = multiplied_in(&w.scaled(scale)),
            }
        }
        if let Some(scale) = &x.tensor_scale {
            match self.shape.input_scale_of_output(scale) {
                Some(of_output) => x.tensor_scale = Some(of_output),
                None => x = multiplied_in(&x),
            }
        }
        (x, w)
    }
}

fn flat(scale: &Tensor) -> Tensor {
    scale.reshape([scale.size()])
}

fn why_not_packed(x: &Quantized, w: &Quantized) -> Option<&'static str> {
    let is_bits = |q: &Quantized| q.codes.dtype() == DType::Bit;
    Some(match (x.bits(), w.bits()) {
        _ if is_bits(x) && is_bits(w) => return None,
        (FLOAT_BITS, FLOAT_BITS) => "neither the input nor the weights are quantized",
        (FLOAT_BITS, _) if x.is_exact() => "the input is the sums of the depthwise stage",
        (FLOAT_BITS, _) => "the input is not quantized",
        (_, FLOAT_BITS) => "the weights are not quantized",
        (2.., _) => "the input has more than one bit",
        (_, 2..) => "the weights have more than one bit",
        _ if is_bits(w) => "the input claims one bit, but its quantizer returns floats",
        _ => {
            "the weights claim one bit, but their quantizer returns floats; for ±1 use `NoOp::signs`"
        }
    })
}
