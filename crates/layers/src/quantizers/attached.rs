use std::sync::Arc;

use bitgrad_autograd::{Cx, Error, ErrorKind, Scope, Tensor, Var};

use super::{Quantized, Quantizer};
use crate::floats::floats;

/// A quantizer together with the variables that one place in a model has made for it.
#[derive(Clone, Debug)]
pub(crate) struct Attached {
    quantizer: Arc<dyn Quantizer>,
    variables: Vec<Var>,
}

impl Attached {
    #[track_caller]
    pub fn optional(
        scope: Scope<'_>,
        quantizer: Option<Arc<dyn Quantizer>>,
        channels: usize,
    ) -> Option<Self> {
        Some(Self::new(scope, quantizer?, channels))
    }

    #[track_caller]
    pub fn new(mut scope: Scope<'_>, quantizer: Arc<dyn Quantizer>, channels: usize) -> Self {
        let bits = quantizer.bits();
        if !(1..=32).contains(&bits) {
            let message = format!("{quantizer:?} keeps {bits} bits; choose from 1 to 32");
            scope.fail(Error::new(ErrorKind::Usage, message));
        }
        Self { variables: quantizer.variables(scope, channels), quantizer }
    }

    pub fn quantize(&self, cx: &Cx, x: &Tensor) -> Quantized {
        let variables: Vec<Tensor> = self.variables.iter().map(|var| cx.read(var)).collect();
        let quantized = self.quantizer.quantize(cx, &floats(cx, x), &variables);
        let (declared, bits, shape) =
            (self.quantizer.bits(), quantized.bits(), quantized.codes.shape());
        if bits != declared || shape != x.shape() {
            let message = format!(
                "{:?} must return {declared}-bit codes of shape {:?}, not {bits}-bit codes of shape {shape:?}",
                self.quantizer,
                x.shape()
            );
            cx.fail(Error::new(ErrorKind::Usage, message));
        }
        quantized
    }
}
