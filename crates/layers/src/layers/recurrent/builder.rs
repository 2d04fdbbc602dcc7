//! The typed front of [`RecurrentSettings`].

use std::marker::PhantomData;
use std::sync::Arc;

use bitgrad_autograd::{Regularizer, Scope};

use super::cell::Cell;
use super::settings::RecurrentSettings;
use crate::layers::Activation;
use crate::layers::weight::weight_options;
use crate::quantizers::{OptionalQuantizer, Quantizer, SteSign};

/// What a layer type can be told. An option that it lacks does not compile.
pub mod can {
    use crate::layers::Recurrent;

    pub trait Recur {
        const IS_QUANTIZED: bool;
        fn from_recurrent(recurrent: Recurrent) -> Self;
    }
    pub trait Quantize {}
    pub trait Gate {}
    pub trait Reset {}
    pub trait Forget {}
}

/// The settings of a recurrent layer `L`, with Keras's names and defaults. Each layer has the methods
/// that apply to it.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::{layers::*, quantizers::*}};
/// let mut vars = Vars::new(Device::best(), 0);
/// let gru = QuantGru::builder(vars.scope("gru"), 24, 128)
///     .input_quantizer(None)
///     .recurrent_quantizer(MagnitudeAwareSign::default())
///     .return_sequences(true)
///     .build();
/// assert_eq!(gru.recurrent_kernel().shape(), [128, 384]);
/// ```
#[derive(Debug)]
#[must_use = "the layer is made by `build`"]
pub struct RecurrentBuilder<'v, L> {
    scope: Scope<'v>,
    settings: RecurrentSettings,
    layer: PhantomData<L>,
}

/// Methods that set the field of their name.
macro_rules! options {
    ($($(#[$doc:meta])+ $field:ident: $type:ty;)+) => {$(
        $(#[$doc])+
        pub fn $field(mut self, $field: $type) -> Self {
            self.settings.$field = $field.into();
            self
        }
    )+};
}

impl<'v, L: can::Recur> RecurrentBuilder<'v, L> {
    pub(super) fn new(scope: Scope<'v>, cell: Cell, inputs: usize, units: usize) -> Self {
        let quantizer = L::IS_QUANTIZED.then(|| Arc::new(SteSign::default()) as Arc<dyn Quantizer>);
        let settings = RecurrentSettings::new(cell, inputs, units, quantizer);
        Self { scope, settings, layer: PhantomData }
    }

    /// Makes the layer and its variables. A mistake in the settings fails the first step, and
    /// [`Vars::check`](bitgrad_autograd::Vars::check).
    #[track_caller]
    pub fn build(self) -> L {
        L::from_recurrent(self.settings.build(self.scope))
    }
}

impl<L> RecurrentBuilder<'_, L> {
    options! {
        /// That of the candidate state. The default is [`Activation::Tanh`].
        activation: Activation;
        /// Whether the output is `[batch, time, units]`, and not the last step's alone. The default is false.
        return_sequences: bool;
        /// Starts at the end. As in Keras, a returned sequence is then reversed too.
        go_backwards: bool;
        /// Whether a masked step gives zeros. By default it repeats the output before it.
        zero_output_for_mask: bool;
        /// Masks each step whose inputs all have this value, as a [`Masking`](super::Masking) in front of it
        /// does in Keras. A layer of a `Sequential` can get its mask in no other way.
        mask_value: impl Into<Option<f32>>;
        /// The share of the input's channels that training drops: the same ones at each step.
        dropout: f32;
        /// [`dropout`](Self::dropout), for the state where it enters its product.
        recurrent_dropout: f32;
        /// A penalty on the output, which joins the loss divided by the batch size.
        activity_regularizer: impl Into<Option<Regularizer>>;
        /// With false, the kernels, the bias and the quantizers' variables are fixed, and are no parameters.
        trainable: bool;
    }

    /// Whether a bias is added. The default is true.
    pub fn use_bias(mut self, use_bias: bool) -> Self {
        self.settings.has_bias = use_bias;
        self
    }

    weight_options!(settings.kernel, "the input's kernel": kernel_initializer, kernel_regularizer, kernel_constraint, kernel_value);
    weight_options!(settings.recurrent_kernel, "the state's kernel": recurrent_initializer, recurrent_regularizer, recurrent_constraint, recurrent_value);
    weight_options!(settings.bias, "the bias": bias_initializer, bias_regularizer, bias_constraint, bias_value);
}

impl<L: can::Gate> RecurrentBuilder<'_, L> {
    options! {
        /// That of the gates. The default is [`Activation::Sigmoid`].
        recurrent_activation: Activation;
    }
}

impl<L: can::Forget> RecurrentBuilder<'_, L> {
    options! {
        /// Whether the forget gate's bias starts at 1. The default is true.
        unit_forget_bias: bool;
    }
}

impl<L: can::Reset> RecurrentBuilder<'_, L> {
    /// Whether the reset gate scales the state's product, which then has a bias of its own, as in
    /// PyTorch and cuDNN. That is the default. With false it scales the state, as in the first paper.
    pub fn reset_after(mut self, reset_after: bool) -> Self {
        self.settings.cell = Cell::Gru { reset_after };
        self
    }
}

impl<L: can::Quantize> RecurrentBuilder<'_, L> {
    /// The default is [`SteSign`]. A first layer usually wants `None`.
    pub fn input_quantizer(mut self, quantizer: impl OptionalQuantizer) -> Self {
        self.settings.input_quantizer = quantizer.into_option();
        self
    }

    /// What the state goes through where it enters its product. The state that is carried, and the
    /// output, stay floats. The default is [`SteSign`].
    pub fn state_quantizer(mut self, quantizer: impl OptionalQuantizer) -> Self {
        self.settings.state_quantizer = quantizer.into_option();
        self
    }

    /// That of the input's kernel. The default is [`SteSign`]. Unless a constraint is given, the latent
    /// weights get [the quantizer's](Quantizer::constraint).
    pub fn kernel_quantizer(mut self, quantizer: impl OptionalQuantizer) -> Self {
        self.settings.kernel.quantizer = quantizer.into_option();
        self
    }

    /// [`kernel_quantizer`](Self::kernel_quantizer), for the state's kernel.
    pub fn recurrent_quantizer(mut self, quantizer: impl OptionalQuantizer) -> Self {
        self.settings.recurrent_kernel.quantizer = quantizer.into_option();
        self
    }
}
