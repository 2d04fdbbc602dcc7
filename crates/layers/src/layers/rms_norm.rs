use std::sync::Arc;

use bitgrad_autograd::internal::{Extents, fused};
use bitgrad_autograd::{Cx, Error, ErrorKind, Keep, Scope, Tensor};

use super::affine::{Affine, AffineSettings, affine_options};
use super::check_last_axes;
use crate::Layer;
use crate::floats::wide;

/// `x / sqrt(mean(x²) + epsilon) * gamma` along the last axis: a [`LayerNorm`](super::LayerNorm)
/// that does not centre.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    path: Arc<str>,
    channels: usize,
    epsilon: f32,
    affine: Affine,
}

impl RmsNorm {
    /// With an epsilon of 1e-6.
    #[track_caller]
    pub fn new(scope: Scope<'_>, channels: usize) -> Self {
        Self::builder(scope, channels).build()
    }

    /// As [`new`](Self::new), with settings to change.
    pub fn builder(scope: Scope<'_>, channels: usize) -> RmsNormBuilder<'_> {
        let affine = AffineSettings { center: false, ..AffineSettings::default() };
        RmsNormBuilder { scope, channels, epsilon: 1e-6, trainable: true, affine }
    }
}

impl Layer for RmsNorm {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        cx.named(&self.path, || {
            if let Err(error) = check_last_axes(x.dims(), &[self.channels]) {
                return cx.fail(error);
            }
            let (_pass, x) = (fused(), wide(x));
            // A product with the reciprocal, as in PyTorch, so that a quantizer rounds it alike.
            let y = &x * (1.0 / (x.square().mean(Keep(-1)) + self.epsilon).sqrt());
            self.affine.apply(cx, y)
        })
    }
}

/// The settings of an [`RmsNorm`].
#[derive(Debug)]
#[must_use = "the layer is made by `build`"]
pub struct RmsNormBuilder<'v> {
    scope: Scope<'v>,
    channels: usize,
    epsilon: f32,
    trainable: bool,
    affine: AffineSettings,
}

impl RmsNormBuilder<'_> {
    /// What is added to the mean square. The default is 1e-6.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// With false, `gamma` is fixed, and is not among the parameters.
    pub fn trainable(self, trainable: bool) -> Self {
        Self { trainable, ..self }
    }

    affine_options!(gamma);

    /// Makes the layer and its variable.
    #[track_caller]
    pub fn build(self) -> RmsNorm {
        let Self { mut scope, channels, epsilon, trainable, .. } = self;
        if !(0.0..).contains(&epsilon) {
            let message = format!("needs an epsilon of at least 0, not {epsilon}");
            scope.fail(Error::new(ErrorKind::Usage, message));
        }
        let affine = self.affine.build(&mut scope, &[channels], trainable);
        RmsNorm { path: scope.path().into(), channels, epsilon, affine }
    }
}
