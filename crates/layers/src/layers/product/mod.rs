//! The one implementation behind dense, convolutional and locally connected layers.

mod builder;
mod options;
pub(crate) mod settings;
pub(crate) mod shape;
mod stage;
mod sums;
pub(crate) mod traced;
mod types;

use bitgrad_autograd::internal::{Codes, Quantization};
use bitgrad_autograd::{Cx, DType, Error, ErrorKind, Regularizer, Tensor, Var};

pub use builder::LayerBuilder;
use stage::Stage;
pub use types::*;

use super::Activation;
use crate::Layer;
use crate::quantizers::{Attached, Quantized};

const NOT_PACKED: &str = "a `Quantize` layer gives its one-bit values as floats, so this binary \
    product would not run packed; give that quantizer to this layer as its `input_quantizer`, or \
    choose floats with `input_quantizer(NoOp::new(1))`";

/// `activation(quantized input * quantized kernels + bias)`.
#[derive(Debug)]
pub struct ProductLayer {
    path: String,
    input_quantizer: Option<Attached>,
    first: Stage,
    pointwise: Option<Stage>,
    bias: Option<Var>,
    activation: Activation,
    activity_regularizer: Option<Regularizer>,
}

impl Layer for ProductLayer {
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        cx.named(&self.path, || {
            if let Err(error) = self.first.shape.check_input(x.shape()) {
                return cx.fail(error);
            }
            let is_one_bit = Quantization::of(x).is_some_and(|of_x| of_x.bits == 1);
            let input = match &self.input_quantizer {
                Some(quantizer) => quantizer.quantize(cx, x),
                None if x.dtype() == DType::Bit => Quantized::new(1, Codes::Signs, x),
                None if is_one_bit && self.first.kernel.is_binary() => {
                    return cx.fail(Error::new(ErrorKind::Usage, NOT_PACKED));
                }
                None => Quantized::unquantized(x),
            };
            let stages = [&self.first].into_iter().chain(&self.pointwise);
            let sums = stages.fold(input, |x, stage| stage.apply(cx, x));
            let (exact, mut y) = (sums.is_exact(), sums.codes);
            if let Some(bias) = &self.bias {
                y = y + cx.read(bias);
            }
            // Half precision would round integer sums, so they stay wide until they are normalized.
            let y = self.activation.forward(cx, &if exact { y } else { y.cast(cx.dtype()) });
            if let Some(regularizer) = &self.activity_regularizer {
                cx.add_penalty(&(regularizer.apply(&y) / x.dim(0).max(1) as f64));
            }
            y
        })
    }
}
