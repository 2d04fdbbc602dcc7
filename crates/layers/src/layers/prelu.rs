//! Activations with learned slopes.

use std::sync::Arc;

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Cx, Error, ErrorKind, Initializer, PerAxis, Scope, Tensor, Var};

use super::check_last_axes;
use super::weight::{WeightSettings, weight_options};
use crate::Layer;
use crate::floats::floats;

/// `x` where it is positive, and a learned `alpha * x` elsewhere. As in Keras, the slope at 0 is 0.
#[derive(Clone, Debug)]
pub struct PRelu {
    path: Arc<str>,
    alpha: Var,
}

impl PRelu {
    /// `shape` is that of `alpha`, which starts at 0: the number of channels, or the sizes of several
    /// last axes, with 1 for one that shares its slopes.
    #[track_caller]
    pub fn new(scope: Scope<'_>, shape: impl PerAxis) -> Self {
        Self::builder(scope, shape).build()
    }

    /// As [`new`](Self::new), with settings to change.
    pub fn builder(scope: Scope<'_>, shape: impl PerAxis) -> PReluBuilder<'_> {
        let alpha = WeightSettings::new(Initializer::Zeros);
        PReluBuilder { scope, shape: shape.values(), alpha, trainable: true }
    }
}

impl Layer for PRelu {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        cx.named(&self.path, || {
            let (shape, alpha) = (x.dims(), self.alpha.shape());
            let mut sizes = alpha.iter().rev().zip(shape.iter().rev());
            if shape.len() <= alpha.len() || sizes.any(|(&own, &given)| own != 1 && own != given) {
                let message =
                    format!("the slopes {alpha:?} do not fit the last axes of the batch {shape:?}");
                return cx.fail(Error::new(ErrorKind::Shape, message));
            }
            let x = floats(cx, x);
            bent(&x, &cx.read(&self.alpha)).cast(x.dtype())
        })
    }
}

fn bent(x: &Tensor, alpha: &Tensor) -> Tensor {
    x.relu() - (-x).relu() * alpha
}

/// The settings of a [`PRelu`].
#[derive(Debug)]
#[must_use = "the layer is made by `build`"]
pub struct PReluBuilder<'v> {
    scope: Scope<'v>,
    shape: Vec<usize>,
    alpha: WeightSettings,
    trainable: bool,
}

impl PReluBuilder<'_> {
    weight_options!(alpha, "`alpha`": alpha_initializer, alpha_regularizer, alpha_constraint);

    /// With false, `alpha` is fixed, and is not among the parameters.
    pub fn trainable(self, trainable: bool) -> Self {
        Self { trainable, ..self }
    }

    /// Makes the layer and its variable.
    #[track_caller]
    pub fn build(mut self) -> PRelu {
        let alpha = self.alpha.make(&mut self.scope, "alpha", &self.shape, self.trainable);
        PRelu { path: self.scope.path().into(), alpha }
    }
}

/// ReActNet's activation: `prelu(x - threshold) + shift`, all learned for each channel.
#[derive(Clone, Debug)]
pub struct RPRelu {
    path: Arc<str>,
    threshold: Var,
    alpha: Var,
    shift: Var,
}

impl RPRelu {
    /// `alpha` starts at 0.25, and the others at 0.
    #[track_caller]
    pub fn new(mut scope: Scope<'_>, channels: usize) -> Self {
        Self {
            path: scope.path().into(),
            threshold: scope.var("threshold", [channels]).param(),
            alpha: scope.var("alpha", [channels]).initializer(Initializer::Constant(0.25)).param(),
            shift: scope.var("shift", [channels]).param(),
        }
    }
}

impl Layer for RPRelu {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        cx.named(&self.path, || {
            if let Err(error) = check_last_axes(x.dims(), self.alpha.shape()) {
                return cx.fail(error);
            }
            let x = floats(cx, x);
            let y = bent(&(&x - cx.read(&self.threshold)), &cx.read(&self.alpha));
            (y + cx.read(&self.shift)).cast(x.dtype())
        })
    }
}
