use std::sync::Arc;

use bitgrad_autograd::internal::fused;
use bitgrad_autograd::{Cx, Error, ErrorKind, Initializer, Keep, Scope, Tensor, Var};

use super::check_last_axes;
use super::weight::{WeightSettings, weight_options};
use crate::Layer;
use crate::floats::wide;

/// `x / sqrt(mean(x²) + epsilon) * gamma` along the last axis: a [`LayerNorm`](super::LayerNorm)
/// that does not centre.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    path: Arc<str>,
    channels: usize,
    epsilon: f32,
    gamma: Option<Var>,
}

impl RmsNorm {
    /// With an epsilon of 1e-6.
    #[track_caller]
    pub fn new(scope: Scope<'_>, channels: usize) -> Self {
        Self::builder(scope, channels).build()
    }

    /// As [`new`](Self::new), with settings to change.
    pub fn builder(scope: Scope<'_>, channels: usize) -> RmsNormBuilder<'_> {
        let gamma = WeightSettings::new(Initializer::Ones);
        RmsNormBuilder { scope, channels, epsilon: 1e-6, scale: true, trainable: true, gamma }
    }
}

impl Layer for RmsNorm {
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        cx.named(&self.path, || {
            if let Err(error) = check_last_axes(x.shape(), &[self.channels]) {
                return cx.fail(error);
            }
            let (_pass, x) = (fused(), wide(x));
            // A product with the reciprocal, as in PyTorch, so that a quantizer rounds it alike.
            let y = &x * (1.0 / (x.square().mean(Keep(-1)) + self.epsilon).sqrt());
            self.gamma.iter().fold(y, |y, gamma| y * cx.read(gamma)).cast(cx.dtype())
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
    scale: bool,
    trainable: bool,
    gamma: WeightSettings,
}

impl RmsNormBuilder<'_> {
    /// What is added to the mean square. The default is 1e-6.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// Whether it has a `gamma`. The default is true.
    pub fn scale(self, scale: bool) -> Self {
        Self { scale, ..self }
    }

    /// With false, `gamma` is fixed, and is not among the parameters.
    pub fn trainable(self, trainable: bool) -> Self {
        Self { trainable, ..self }
    }

    weight_options!(gamma, "`gamma`": gamma_initializer, gamma_regularizer, gamma_constraint, gamma_value);

    /// Makes the layer and its variable.
    #[track_caller]
    pub fn build(self) -> RmsNorm {
        let Self { mut scope, channels, epsilon, trainable, .. } = self;
        if !(0.0..).contains(&epsilon) {
            let message = format!("needs an epsilon of at least 0, not {epsilon}");
            scope.fail(Error::new(ErrorKind::Usage, message));
        }
        let gamma =
            self.scale.then(|| self.gamma.make(&mut scope, "gamma", &[channels], trainable));
        RmsNorm { path: scope.path().into(), channels, epsilon, gamma }
    }
}
