use std::sync::Arc;

use bitgrad_autograd::internal::{Extents, is_trainable};
use bitgrad_autograd::{Cx, Error, ErrorKind, Scope, Tensor, Var};

use super::{Quantized, Quantizer};
use crate::floats::floats;

/// A quantizer together with the variables that one place in a model has made for it.
#[derive(Clone, Debug)]
pub(crate) struct Attached {
    quantizer: Arc<dyn Quantizer>,
    variables: Vec<Var>,
    channels: Channels,
    /// It has variables that must not change, so it runs in eval mode, as a fixed BatchNorm does.
    is_frozen: bool,
}

/// The axes that the quantizer sees as its last.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Channels {
    Last,
    LastTwo,
    SecondLast,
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
        let (trainable, variables) = (is_trainable(&scope), quantizer.variables(scope, channels));
        let is_frozen = !trainable && !variables.is_empty();
        Self { quantizer, variables, channels: Channels::Last, is_frozen }
    }

    /// For a kernel of this shape, whose output channels lie along `outputs`.
    #[track_caller]
    pub fn to_kernel(
        scope: Scope<'_>,
        quantizer: Arc<dyn Quantizer>,
        shape: &[usize],
        outputs: Channels,
    ) -> Self {
        let channels = if quantizer.is_per_output_channel() { outputs } else { Channels::Last };
        let &[second_last, last] = shape.last_chunk().expect("a kernel has two axes");
        let count = match channels {
            Channels::Last => last,
            Channels::LastTwo => second_last * last,
            Channels::SecondLast => second_last,
        };
        Self { channels, ..Self::new(scope, quantizer, count) }
    }

    /// Quantizes for a forward pass, from which the quantizer may learn.
    pub fn quantize(&self, cx: &Cx, x: &Tensor) -> Quantized {
        self.apply(cx, x, true)
    }

    pub fn has_variables(&self) -> bool {
        !self.variables.is_empty()
    }

    /// Quantizes, and changes no variable.
    pub fn peek(&self, cx: &Cx, x: &Tensor) -> Quantized {
        self.apply(cx, x, false)
    }

    fn apply(&self, cx: &Cx, given: &Tensor, may_observe: bool) -> Quantized {
        if self.is_frozen && cx.is_training() {
            return cx.frozen(|cx| self.apply(cx, given, false));
        }
        let x = floats(cx, given);
        let x = match self.channels {
            Channels::Last => x,
            Channels::LastTwo => x.flatten(x.rank() - 2),
            Channels::SecondLast => x.transpose(-2, -1),
        };
        if may_observe && cx.is_training() {
            self.quantizer.observe(cx, &x.detach(), &self.variables);
        }
        let variables: Vec<Tensor> = self.variables.iter().map(|var| cx.read(var)).collect();
        let quantized = self.quantizer.quantize(cx, &x, &variables);
        let (declared, bits, shape) =
            (self.quantizer.bits(), quantized.bits(), quantized.codes.dims());
        if bits != declared || shape != x.dims() {
            let message = format!(
                "{:?} must return {declared}-bit codes of shape {:?}, not {bits}-bit codes of shape {shape:?}",
                self.quantizer,
                x.dims()
            );
            cx.fail(Error::new(ErrorKind::Usage, message));
            return quantized;
        }
        match self.channels {
            Channels::Last => quantized,
            Channels::LastTwo => {
                let channels = &given.dims()[given.rank() - 2..];
                quantized.moved(|x| {
                    let last = if x.extent(-1) == 1 { &[1, 1] } else { channels };
                    x.reshape([&x.dims()[..x.rank() - 1], last].concat())
                })
            }
            Channels::SecondLast => quantized.transpose(-2, -1),
        }
    }
}
