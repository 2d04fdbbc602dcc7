//! The builder's methods, grouped by the layers that have them.

use bitgrad_autograd::{Padding, PerAxis, Regularizer};

use super::LayerBuilder;
use crate::layers::Activation;
use crate::layers::weight::weight_options;
use crate::quantizers::OptionalQuantizer;

/// What a layer type can be told. An option that it lacks does not compile.
pub mod can {
    use crate::layers::product::ProductLayer;

    pub trait Build {
        const IS_QUANTIZED: bool;
        fn from_product(product: ProductLayer) -> Self;
    }
    pub trait Quantize {}
    pub trait Kernel {}
    pub trait Depthwise {}
    pub trait Pointwise {}
    pub trait Stride {}
    pub trait Pad {}
    pub trait PadValue {}
    pub trait Group {}
    pub trait OutputPadding {}
}

impl<L> LayerBuilder<'_, L> {
    /// Whether a bias is added. The default is true.
    pub fn use_bias(mut self, use_bias: bool) -> Self {
        self.settings.has_bias = use_bias;
        self
    }

    weight_options!(settings.bias, "the bias": bias_initializer, bias_regularizer, bias_constraint, bias_value);

    /// What is applied to the result.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.settings.activation = activation;
        self
    }

    /// A penalty on the output, which joins the loss divided by the batch size.
    pub fn activity_regularizer(mut self, regularizer: impl Into<Option<Regularizer>>) -> Self {
        self.settings.activity_regularizer = regularizer.into();
        self
    }

    /// With false, the kernels, the bias and the quantizers' variables are fixed, and are not among
    /// the parameters.
    pub fn trainable(mut self, trainable: bool) -> Self {
        self.settings.trainable = trainable;
        self
    }
}

impl<L: can::Quantize> LayerBuilder<'_, L> {
    /// The default is [`SteSign`](crate::quantizers::SteSign). A first layer usually wants `None`.
    pub fn input_quantizer(mut self, quantizer: impl OptionalQuantizer) -> Self {
        self.settings.input_quantizer = quantizer.into_option();
        self
    }
}

macro_rules! kernel_options {
    ($can:ident, $field:ident, $what:literal: $quantizer:ident, $($others:ident),+) => {
        impl<L: can::$can> LayerBuilder<'_, L> {
            weight_options!(settings.$field, $what: $($others),+);
        }

        impl<L: can::$can + can::Quantize> LayerBuilder<'_, L> {
            /// The default is [`SteSign`](crate::quantizers::SteSign). Unless a constraint is given,
            /// the latent weights get [the quantizer's](crate::quantizers::Quantizer::constraint).
            pub fn $quantizer(mut self, quantizer: impl OptionalQuantizer) -> Self {
                self.settings.$field.quantizer = quantizer.into_option();
                self
            }
        }
    };
}
kernel_options!(Kernel, kernel, "the kernel":
    kernel_quantizer, kernel_initializer, kernel_regularizer, kernel_constraint, kernel_value);
kernel_options!(Depthwise, kernel, "the depthwise kernel":
    depthwise_quantizer, depthwise_initializer, depthwise_regularizer, depthwise_constraint, depthwise_value);
kernel_options!(Pointwise, pointwise, "the pointwise kernel":
    pointwise_quantizer, pointwise_initializer, pointwise_regularizer, pointwise_constraint, pointwise_value);

impl<L: can::Stride> LayerBuilder<'_, L> {
    /// The distance between neighbouring windows. The default is 1.
    pub fn strides(mut self, stride: impl PerAxis) -> Self {
        self.settings.shape.stride = stride.values();
        self
    }
}

impl<L: can::Pad> LayerBuilder<'_, L> {
    /// The default is [`Padding::Valid`].
    pub fn padding(mut self, padding: Padding) -> Self {
        self.settings.shape.padding = padding;
        self
    }

    /// The distance between neighbouring taps. The default is 1.
    pub fn dilation_rate(mut self, dilation: impl PerAxis) -> Self {
        self.settings.shape.dilation = dilation.values();
        self
    }
}

impl<L: can::PadValue> LayerBuilder<'_, L> {
    /// What the quantized input is padded with. The default is 0; every value runs packed.
    pub fn pad_values(mut self, pad_value: f32) -> Self {
        self.settings.shape.pad_value = pad_value;
        self
    }

    /// Pads each spatial axis by so much at both ends, as PyTorch's `padding` does. With a stride,
    /// that is not [`Padding::Same`], which may pad only behind.
    pub fn symmetric_padding(mut self, cells: impl PerAxis) -> Self {
        self.settings.shape.explicit_padding = cells.values().into_iter().map(|n| (n, n)).collect();
        self
    }
}

impl<L: can::Group> LayerBuilder<'_, L> {
    /// Splits the input and output channels into contiguous blocks, paired in order.
    pub fn groups(mut self, groups: usize) -> Self {
        self.settings.shape.groups = groups;
        self
    }
}

impl<L: can::Depthwise> LayerBuilder<'_, L> {
    /// How many filters each input channel has. The default is 1.
    pub fn depth_multiplier(mut self, multiplier: usize) -> Self {
        self.settings.shape.outputs = self.settings.shape.inputs.saturating_mul(multiplier);
        self
    }
}

impl<L: can::OutputPadding> LayerBuilder<'_, L> {
    /// Chooses among the output sizes that a stride allows, as in Keras.
    pub fn output_padding(mut self, padding: impl PerAxis) -> Self {
        self.settings.shape.output_padding = Some(padding.values());
        self
    }
}
