//! Keras's three recurrent layers and their quantized twins. All are handles to one [`Recurrent`].

use bitgrad_autograd::{Cx, Scope, Tensor, Var};

use super::builder::can;
use super::cell::Cell;
use super::{Recurrent, RecurrentBuilder, RecurrentOutput};
use crate::Layer;

macro_rules! layer {
    ($(#[$doc:meta])+ $name:ident, $quantized:literal, $cell:expr, [$($can:ident),*]) => {
        $(#[$doc])+
        #[derive(Clone, Debug)]
        pub struct $name(Recurrent);

        impl $name {
            /// With the default settings. `inputs` counts the channels, which are the last axis.
            #[track_caller]
            pub fn new(scope: Scope<'_>, inputs: usize, units: usize) -> Self {
                Self::builder(scope, inputs, units).build()
            }

            /// As [`new`](Self::new), with settings to change.
            pub fn builder(scope: Scope<'_>, inputs: usize, units: usize) -> RecurrentBuilder<'_, Self> {
                RecurrentBuilder::new(scope, $cell, inputs, units)
            }

            /// [`Layer::forward`], with a mask and states: see [`Recurrent::call`].
            #[track_caller]
            pub fn call(&self, cx: &Cx, x: &Tensor, mask: Option<&Tensor>, initial: &[Tensor]) -> RecurrentOutput {
                self.0.call(cx, x, mask, initial)
            }

            /// The latent weights for the input.
            pub fn kernel(&self) -> &Var {
                &self.0.0.kernel.kernel
            }

            /// The latent weights for the state.
            pub fn recurrent_kernel(&self) -> &Var {
                &self.0.0.recurrent_kernel.kernel
            }

            /// The bias, if it has one.
            pub fn bias(&self) -> Option<&Var> {
                self.0.0.bias.as_ref()
            }
        }

        impl Layer for $name {
            #[track_caller]
            fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
                self.0.forward(cx, x)
            }
        }

        impl From<$name> for Recurrent {
            fn from(layer: $name) -> Self {
                layer.0
            }
        }

        impl can::Recur for $name {
            const IS_QUANTIZED: bool = $quantized;

            fn from_recurrent(recurrent: Recurrent) -> Self {
                Self(recurrent)
            }
        }

        $(impl can::$can for $name {})*
    };
}

macro_rules! twins {
    ($($(#[$doc:meta])+ $float:ident, $quant:ident: $cell:expr, [$($can:ident),*];)+) => {$(
        layer!($(#[$doc])+ $float, false, $cell, [$($can),*]);
        layer!(
            #[doc = concat!("A [`", stringify!($float), "`] that quantizes both factors of both its products.")]
            ///
            /// By default all four go through [`SteSign`](crate::quantizers::SteSign). Sums of many signs
            /// saturate the activations, so a wide layer wants quantizers with a scale for its kernels.
            $quant, true, $cell, [Quantize $(, $can)*]
        );
    )+};
}

twins! {
    /// `h = tanh(x W + h U + b)` along `[batch, time, inputs]`.
    SimpleRnn, QuantSimpleRnn: Cell::Simple, [];
    /// A gated recurrent unit. Its kernels have the columns of the update gate, the reset gate and
    /// the candidate, in that order.
    ///
    /// ```
    /// # use {bitgrad_autograd::*, bitgrad_layers::{*, layers::*}};
    /// let mut vars = Vars::new(Device::best(), 0);
    /// let gru = Gru::new(vars.scope("gru"), 8, 3);
    /// let y = Step::eval(|cx, [x]| [gru.forward(cx, x)]).run(&vars, &[Tensor::ones([5, 20, 8])])?;
    /// assert_eq!(y[0].shape(), [5, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    Gru, QuantGru: Cell::Gru { reset_after: true }, [Gate, Reset];
    /// Long short-term memory. Its kernels have the columns of the input gate, the forget gate, the
    /// candidate and the output gate, in that order.
    Lstm, QuantLstm: Cell::Lstm, [Gate, Forget];
}
