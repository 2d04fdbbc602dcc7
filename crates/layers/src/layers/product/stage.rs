//! One kernel times one input: the codes are multiplied, and the scales applied to the sums.

use bitgrad_autograd::internal::{Codes, Quantization};
use bitgrad_autograd::{Cx, DType, Tensor, Var};

use super::shape::{LayerKind, LayerShape, is_per_channel};
use super::sums::Operands;
use crate::floats::wide;
use crate::quantizers::{Attached, Quantized};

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
        let declared = [x.quantization, w.quantization];
        let (x, w) = self.with_scales_of_output(x, w);
        let quantization = [(declared[0], &x), (declared[1], &w)].map(|(declared, now)| {
            if now.quantization.codes == declared.codes { declared } else { declared.dequantized() }
        });

        let operand = |q: &Quantized| match (q.is_exact(), exact) {
            (true, _) => q.codes.clone(),
            (false, true) => wide(&q.codes),
            (false, false) => q.codes.cast(cx.dtype()),
        };
        let float = if cx.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let operands =
            Operands::new(shape, &operand(&x), &operand(&w), quantization, w.offset(), float);
        let pad = f64::from(shape.pad_value) / x.quantization.scale;
        let sums = match &x.tensor_scale {
            None => operands.unflatten(&operands.sums(&operands.input, x.offset(), pad)),
            Some(scale) => {
                let inside =
                    operands.unflatten(&operands.sums(&operands.input, x.offset(), 0.0)) * scale;
                // The padding is not scaled, so its share is summed apart.
                let border = || operands.sums(&operands.constant_input(0.0, DType::F32), 0.0, pad);
                if pad == 0.0 || !shape.is_padded() { inside } else { inside + border() }
            }
        };
        let scale = x.quantization.scale * w.quantization.scale;
        let sums = Quantized { tensor_scale: w.tensor_scale, ..Quantized::unquantized(&sums) };
        let codes = if exact { Codes::Integers } else { Codes::Floats };
        Quantized::new(Quantization::NONE.bits, codes, &sums.scaled(scale).values())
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
