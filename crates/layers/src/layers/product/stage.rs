//! One kernel times one input: the codes are multiplied, and the scales applied to the sums.

use bitgrad_autograd::internal::{Codes, Extents, Quantization};
use bitgrad_autograd::{Cx, DType, Error, ErrorKind, Result, Tensor, Var};

use super::shape::{LayerKind, LayerShape, is_per_channel};
use super::sums::Operands;
use crate::floats::wide;
use crate::quantizers::{Attached, Quantized};

const NOT_PACKED: &str = "a `Quantize` layer gives its one-bit values as floats, so this binary \
    product would not run packed; give that quantizer to this layer as its `input_quantizer`, or \
    choose floats with `input_quantizer(NoOp::new(1))`";

#[derive(Clone, Debug)]
pub(crate) struct Stage {
    pub shape: LayerShape,
    pub kernel: Var,
    pub quantizer: Option<Attached>,
}

impl Stage {
    /// A layer's input as this kernel's other factor.
    pub fn input(&self, cx: &Cx, quantizer: Option<&Attached>, x: &Tensor) -> Result<Quantized> {
        let is_one_bit = Quantization::of(x).is_some_and(|of_x| of_x.bits == 1);
        Ok(match quantizer {
            Some(quantizer) => quantizer.quantize(cx, x),
            None if x.dtype() == DType::Bit => Quantized::new(1, Codes::Signs, x),
            None if is_one_bit && self.kernel.is_binary() => {
                return Err(Error::new(ErrorKind::Usage, NOT_PACKED));
            }
            None => Quantized::unquantized(x),
        })
    }

    pub fn apply(&self, cx: &Cx, x: Quantized) -> Quantized {
        if let Err(error) = self.shape.check_input(x.codes.dims()) {
            return Quantized::unquantized(&cx.fail(error));
        }
        self.multiply(cx, x, self.weights(cx))
    }

    pub fn weights(&self, cx: &Cx) -> Quantized {
        let latent = cx.read(&self.kernel);
        match &self.quantizer {
            Some(quantizer) => quantizer.quantize(cx, &latent),
            None => Quantized::unquantized(&latent),
        }
    }

    /// The sums of an input that fits, and of weights of the kernel's shape.
    pub fn multiply(&self, cx: &Cx, x: Quantized, w: Quantized) -> Quantized {
        let shape = &self.shape;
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
    scale.reshape([scale.elements()])
}
