use std::sync::Arc;

use bitgrad_autograd::internal::{Extents, fused, layer_norm};
use bitgrad_autograd::{Cx, Error, ErrorKind, PerAxis, Scope, Tensor, Var};

use super::affine::{Affine, AffineSettings, affine_options};
use super::check_last_axes;
use crate::Layer;
use crate::floats::wide;

/// Keras's `LayerNormalization`: each example is normalized by its own statistics, over the last axes.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    path: Arc<str>,
    shape: Vec<usize>,
    epsilon: f32,
    affine: Affine,
}

impl LayerNorm {
    /// `shape` is the number of channels, or the sizes of several last axes. Epsilon is 0.001.
    #[track_caller]
    pub fn new(scope: Scope<'_>, shape: impl PerAxis) -> Self {
        Self::builder(scope, shape).build()
    }

    /// As [`new`](Self::new), with settings to change.
    pub fn builder(scope: Scope<'_>, shape: impl PerAxis) -> LayerNormBuilder<'_> {
        LayerNormBuilder {
            scope,
            shape: shape.values(),
            epsilon: 1e-3,
            trainable: true,
            affine: AffineSettings::default(),
        }
    }
}

impl Layer for LayerNorm {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        cx.named(&self.path, || {
            if let Err(error) = check_last_axes(x.dims(), &self.shape) {
                return cx.fail(error);
            }
            let _pass = fused();
            let length = self.shape.iter().product();
            let rows = [&x.dims()[..x.rank() - self.shape.len()], &[length]].concat();
            let read = |var: &Option<Var>| var.as_ref().map(|var| cx.read(var).reshape([length]));
            let mut y =
                layer_norm(&wide(x).reshape(rows), self.epsilon, read(&self.affine.gamma).as_ref());
            if let Some(beta) = read(&self.affine.beta) {
                y = y + beta;
            }
            y.cast(cx.dtype()).reshape(x.dims())
        })
    }
}

/// The settings of a [`LayerNorm`].
#[derive(Debug)]
#[must_use = "the layer is made by `build`"]
pub struct LayerNormBuilder<'v> {
    scope: Scope<'v>,
    shape: Vec<usize>,
    epsilon: f32,
    trainable: bool,
    affine: AffineSettings,
}

impl LayerNormBuilder<'_> {
    /// What is added to the variance. The default is 0.001.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// With false, its variables are fixed, and are not among the parameters.
    pub fn trainable(self, trainable: bool) -> Self {
        Self { trainable, ..self }
    }

    affine_options!(gamma, beta);

    /// Makes the layer and its variables.
    #[track_caller]
    pub fn build(self) -> LayerNorm {
        let Self { mut scope, shape, epsilon, trainable, .. } = self;
        if !(0.0..).contains(&epsilon) || shape.is_empty() {
            let message =
                format!("needs an axis, and an epsilon of at least 0, not {shape:?} and {epsilon}");
            scope.fail(Error::new(ErrorKind::Usage, message));
        }
        LayerNorm {
            path: scope.path().into(),
            epsilon,
            affine: self.affine.build(&mut scope, &shape, trainable),
            shape,
        }
    }
}
