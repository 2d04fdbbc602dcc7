use std::sync::Arc;

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Cx, Error, ErrorKind, Keep, Scope, Tensor};

use super::affine::{Affine, AffineSettings, affine_options};
use super::check_last_axes;
use crate::Layer;
use crate::floats::wide;

/// Keras's `GroupNormalization`: each example is normalized by its own statistics, over all its
/// positions and one contiguous group of channels at a time.
///
/// With a group for each channel, it is instance normalization.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    path: Arc<str>,
    channels: usize,
    groups: usize,
    epsilon: f32,
    affine: Affine,
}

impl GroupNorm {
    /// `groups` must divide `channels`. Epsilon is 0.001.
    #[track_caller]
    pub fn new(scope: Scope<'_>, channels: usize, groups: usize) -> Self {
        Self::builder(scope, channels, groups).build()
    }

    /// As [`new`](Self::new), with settings to change.
    pub fn builder(scope: Scope<'_>, channels: usize, groups: usize) -> GroupNormBuilder<'_> {
        GroupNormBuilder {
            scope,
            channels,
            groups,
            epsilon: 1e-3,
            trainable: true,
            affine: AffineSettings::default(),
        }
    }
}

impl Layer for GroupNorm {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        cx.named(&self.path, || {
            if let Err(error) = check_last_axes(x.dims(), &[self.channels]) {
                return cx.fail(error);
            }
            let (positions, width) =
                (x.dims()[1..x.rank() - 1].iter().product(), self.channels / self.groups);
            let grouped = wide(x).reshape([x.extent(0), positions, self.groups, width]);
            let centred = &grouped - grouped.mean(Keep([1, 3]));
            // The result does not depend on this unit, in which no square overflows.
            let unit = centred.detach().abs().max(Keep([1, 3])).maximum(1.0);
            let centred = centred / &unit;
            let variance = centred.square().mean(Keep([1, 3])) + self.epsilon / &unit / &unit;
            self.affine.apply(cx, (centred / variance.sqrt()).reshape(x.dims()))
        })
    }
}

/// The settings of a [`GroupNorm`].
#[derive(Debug)]
#[must_use = "the layer is made by `build`"]
pub struct GroupNormBuilder<'v> {
    scope: Scope<'v>,
    channels: usize,
    groups: usize,
    epsilon: f32,
    trainable: bool,
    affine: AffineSettings,
}

impl GroupNormBuilder<'_> {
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
    pub fn build(self) -> GroupNorm {
        let Self { mut scope, channels, groups, epsilon, trainable, .. } = self;
        if channels == 0 || !channels.is_multiple_of(groups) {
            let message = format!("{channels} channels do not split into {groups} groups");
            scope.fail(Error::new(ErrorKind::Shape, message));
        }
        if !(0.0..).contains(&epsilon) {
            let message = format!("epsilon must be at least 0, not {epsilon}");
            scope.fail(Error::new(ErrorKind::Usage, message));
        }
        GroupNorm {
            path: scope.path().into(),
            channels,
            groups,
            epsilon,
            affine: self.affine.build(&mut scope, &[channels], trainable),
        }
    }
}
