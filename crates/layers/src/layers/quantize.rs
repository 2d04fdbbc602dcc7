use std::sync::Arc;

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Cx, Scope, Tensor};

use super::check_last_axes;
use crate::Layer;
use crate::quantizers::{Attached, OptionalQuantizer, Quantized};

/// A quantizer that stands alone.
///
/// It returns floats, and a product runs packed only on what its own `input_quantizer` returns. So
/// a layer with one-bit weights and no input quantizer refuses one-bit values from here, directly
/// or through reshapes and max pools, where it would otherwise multiply them as floats.
#[derive(Clone, Debug)]
pub struct Quantize {
    path: Arc<str>,
    channels: usize,
    quantizer: Option<Attached>,
}

impl Quantize {
    /// For inputs with this many channels. With `None`, it returns its input.
    #[track_caller]
    pub fn new(scope: Scope<'_>, channels: usize, quantizer: impl OptionalQuantizer) -> Self {
        let path = scope.path().into();
        let quantizer = Attached::optional(scope, quantizer.into_option(), channels);
        Self { path, channels, quantizer }
    }

    /// The codes behind its result, for [`Quantized::matmul`].
    pub fn quantized(&self, cx: &Cx, x: &Tensor) -> Quantized {
        cx.named(&self.path, || {
            match (check_last_axes(x.dims(), &[self.channels]), &self.quantizer) {
                (Err(error), _) => Quantized::unquantized(&cx.fail(error)),
                (Ok(()), Some(quantizer)) => quantizer.quantize(cx, x),
                (Ok(()), None) => Quantized::unquantized(x),
            }
        })
    }
}

impl Layer for Quantize {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        let quantized = self.quantized(cx, x);
        let values = cx.named(&self.path, || quantized.values().cast(cx.dtype()));
        match self.quantizer {
            Some(_) => quantized.quantization.width_alone().mark(values),
            None => values,
        }
    }
}
