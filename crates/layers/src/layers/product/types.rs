//! Larq's eleven layers and their float twins. All are handles to one [`ProductLayer`].

use std::sync::Arc;

use bitgrad_autograd::{Cx, PerAxis, Scope, Tensor, Var};

use super::options::can;
use super::shape::{LayerKind, LayerShape};
use super::{LayerBuilder, ProductLayer};
use crate::Layer;

/// `new` and `builder`, with the arguments of one family of layers.
macro_rules! constructors {
    (Dense, $rank:literal) => {
        constructors!(|scope, inputs: usize, outputs: usize| {
            LayerBuilder::new(scope, LayerShape::new(LayerKind::Dense, $rank, inputs, outputs, Vec::new()))
        });
    };
    (Depthwise, $rank:literal) => {
        constructors!(|scope, inputs: usize, kernel_size: impl PerAxis| {
            LayerBuilder::new(scope, LayerShape::new(LayerKind::Depthwise, $rank, inputs, inputs, kernel_size.values()))
        });
    };
    (Separable, $rank:literal) => {
        constructors!(|scope, inputs: usize, outputs: usize, kernel_size: impl PerAxis| {
            let shape = LayerShape::new(LayerKind::Depthwise, $rank, inputs, inputs, kernel_size.values());
            let mut builder = LayerBuilder::new(scope, shape);
            builder.settings.pointwise_outputs = Some(outputs);
            builder
        });
    };
    (Local, $rank:literal) => {
        constructors!(|scope, input_size: impl PerAxis, inputs: usize, outputs: usize, kernel_size: impl PerAxis| {
            let shape = LayerShape::new(LayerKind::Local, $rank, inputs, outputs, kernel_size.values());
            LayerBuilder::new(scope, LayerShape { input_size: Some(input_size.values()), ..shape })
        });
    };
    ($kind:ident, $rank:literal) => {
        constructors!(|scope, inputs: usize, outputs: usize, kernel_size: impl PerAxis| {
            LayerBuilder::new(scope, LayerShape::new(LayerKind::$kind, $rank, inputs, outputs, kernel_size.values()))
        });
    };
    (|$scope:ident, $($argument:ident: $type:ty),+| $builder:block) => {
        /// With the default settings. `inputs` counts the channels, which are the last axis.
        #[track_caller]
        pub fn new($scope: Scope<'_>, $($argument: $type),+) -> Self {
            Self::builder($scope, $($argument),+).build()
        }

        /// As [`new`](Self::new), with settings to change.
        pub fn builder<'v>($scope: Scope<'v>, $($argument: $type),+) -> LayerBuilder<'v, Self> $builder
    };
}

macro_rules! layer {
    ($(#[$doc:meta])+ $name:ident, $quantized:literal, $family:ident, $rank:literal, [$($can:ident),+]) => {
        $(#[$doc])+
        #[derive(Clone, Debug)]
        pub struct $name(Arc<ProductLayer>);

        impl $name {
            constructors!($family, $rank);

            /// The latent weights; in a separable layer, the depthwise ones.
            pub fn kernel(&self) -> &Var {
                &self.0.first.kernel
            }

            /// The bias, if it has one.
            pub fn bias(&self) -> Option<&Var> {
                self.0.bias.as_ref()
            }
        }

        impl Layer for $name {
            #[track_caller]
            fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
                self.0.forward(cx, x)
            }
        }

        impl can::Build for $name {
            const IS_QUANTIZED: bool = $quantized;

            fn from_product(product: ProductLayer) -> Self {
                Self(Arc::new(product))
            }
        }

        $(impl can::$can for $name {})+
    };
}

macro_rules! twins {
    ($($(#[$doc:meta])+ $float:ident, $quant:ident: $family:ident $rank:literal, $($can:ident)+;)+) => {$(
        layer!($(#[$doc])+ $float, false, $family, $rank, [$($can),+]);
        layer!(
            #[doc = concat!("A [`", stringify!($float), "`] that quantizes its input and its weights.")]
            ///
            /// By default both go through [`SteSign`](crate::quantizers::SteSign), and the latent
            /// weights are clipped to `[-1, 1]`. Sums of quantized values are `f32` in every precision.
            $quant, true, $family, $rank, [Quantize, $($can),+]
        );
    )+};
}

twins! {
    /// Multiplies the last axis by a `[inputs, outputs]` kernel.
    ///
    /// ```
    /// # use {bitgrad_autograd::*, bitgrad_layers::{*, layers::*}};
    /// let mut vars = Vars::new(Device::best(), 0);
    /// let dense = Dense::new(vars.scope("dense"), 8, 3);
    /// let y = Step::eval(|cx, [x]| [dense.forward(cx, x)]).run(&vars, &[Tensor::ones([5, 8])])?;
    /// assert_eq!(y[0].shape(), [5, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    Dense, QuantDense: Dense 0, Kernel;
    /// Convolves `[batch, length, inputs]` with a `[size, inputs / groups, outputs]` kernel.
    Conv1d, QuantConv1d: Conv 1, Kernel Stride Pad PadValue Group;
    /// Convolves `[batch, height, width, inputs]` with a `[rows, columns, inputs / groups, outputs]` kernel.
    Conv2d, QuantConv2d: Conv 2, Kernel Stride Pad PadValue Group;
    /// Convolves `[batch, depth, height, width, inputs]` with a `[sizes.., inputs / groups, outputs]` kernel.
    Conv3d, QuantConv3d: Conv 3, Kernel Stride Pad PadValue Group;
    /// Convolves each channel by itself, with a `[rows, columns, inputs, depth_multiplier]` kernel.
    DepthwiseConv2d, QuantDepthwiseConv2d: Depthwise 2, Depthwise Stride Pad PadValue;
    /// A depthwise convolution of sequences, then a pointwise one. Nothing is quantized between them.
    SeparableConv1d, QuantSeparableConv1d: Separable 1, Depthwise Pointwise Stride Pad PadValue;
    /// A depthwise convolution of images, then a pointwise one. Nothing is quantized between them.
    SeparableConv2d, QuantSeparableConv2d: Separable 2, Depthwise Pointwise Stride Pad PadValue;
    /// The adjoint of a [`Conv2d`], with a `[rows, columns, outputs, inputs]` kernel.
    Conv2dTranspose, QuantConv2dTranspose: Transposed 2, Kernel Stride Pad OutputPadding;
    /// The adjoint of a [`Conv3d`], with a `[sizes.., outputs, inputs]` kernel.
    Conv3dTranspose, QuantConv3dTranspose: Transposed 3, Kernel Stride Pad OutputPadding;
    /// A [`Conv1d`] with other weights at each position: `[positions, size * inputs, outputs]`.
    LocallyConnected1d, QuantLocallyConnected1d: Local 1, Kernel Stride;
    /// A [`Conv2d`] with other weights at each position: `[positions, rows * columns * inputs, outputs]`.
    LocallyConnected2d, QuantLocallyConnected2d: Local 2, Kernel Stride;
}
