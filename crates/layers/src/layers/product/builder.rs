//! The typed front of [`ProductSettings`].

use std::marker::PhantomData;
use std::sync::Arc;

use bitgrad_autograd::Scope;

use super::options::can;
use super::settings::ProductSettings;
use super::shape::LayerShape;
use crate::quantizers::{Quantizer, SteSign};

/// The settings of a dense, convolutional or locally connected layer `L`, with Keras's names and
/// defaults. Each layer has the methods that apply to it.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::{layers::*, quantizers::*}};
/// let mut vars = Vars::new(Device::best(), 0);
/// let conv = QuantConv2d::builder(vars.scope("conv"), 32, 64, 3)
///     .strides(2)
///     .padding(Padding::Same)
///     .pad_values(1.0)
///     .input_quantizer(ApproxSign)
///     .use_bias(false)
///     .build();
/// assert_eq!(conv.kernel().shape(), [3, 3, 32, 64]);
/// ```
#[derive(Debug)]
#[must_use = "the layer is made by `build`"]
pub struct LayerBuilder<'v, L> {
    scope: Scope<'v>,
    pub(super) settings: ProductSettings,
    layer: PhantomData<L>,
}

impl<'v, L: can::Build> LayerBuilder<'v, L> {
    pub(super) fn new(scope: Scope<'v>, shape: LayerShape) -> Self {
        let quantizer = L::IS_QUANTIZED.then(|| Arc::new(SteSign::default()) as Arc<dyn Quantizer>);
        Self { scope, settings: ProductSettings::new(shape, quantizer), layer: PhantomData }
    }

    /// Makes the layer and its variables. A mistake in the settings fails the first step, and
    /// [`Vars::check`](bitgrad_autograd::Vars::check).
    #[track_caller]
    pub fn build(self) -> L {
        L::from_product(self.settings.build(self.scope))
    }
}
