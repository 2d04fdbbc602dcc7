//! The one implementation behind dense, convolutional and locally connected layers.

mod builder;
mod options;
pub(crate) mod settings;
pub(crate) mod shape;
pub(crate) mod stage;
mod sums;
pub(crate) mod traced;
mod types;

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Cx, Regularizer, Tensor, Var};

pub use builder::LayerBuilder;
use stage::Stage;
pub use types::*;

use super::Activation;
use crate::Layer;
use crate::quantizers::Attached;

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
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        cx.named(&self.path, || {
            if let Err(error) = self.first.shape.check_input(x.dims()) {
                return cx.fail(error);
            }
            let input = match self.first.input(cx, self.input_quantizer.as_ref(), x) {
                Ok(input) => input,
                Err(error) => return cx.fail(error),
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
                cx.add_penalty(&(regularizer.apply(&y) / x.extent(0).max(1) as f64));
            }
            y
        })
    }
}
