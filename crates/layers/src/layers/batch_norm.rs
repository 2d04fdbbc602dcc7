use std::sync::Arc;

use bitgrad_autograd::internal::{Extents, RankSum, rank_sum, statistics_observer};
use bitgrad_autograd::{Cx, Error, ErrorKind, Initializer, Scope, Tensor, Var, custom_vjp};

use super::affine::{Affine, AffineSettings, affine_options};
use super::check_last_axes;
use crate::Layer;
use crate::floats::wide;

/// About how many rows the first guess at a mean is taken from.
const GUESS_ROWS: usize = 16;

/// Keras's `BatchNormalization` over the last axis: `gamma * (x - mean) / sqrt(variance + epsilon) + beta`.
///
/// Training uses the batch's statistics and updates the moving ones, which everything else uses.
/// As in Keras, the moving variance is the unbiased one for inputs of rank 4 and 5.
/// In a data-parallel job, see [`Ranks::synchronized_batch_norm`](bitgrad_autograd::Ranks::synchronized_batch_norm).
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::{*, layers::*}};
/// let mut vars = Vars::new(Device::best(), 0);
/// let norm = BatchNorm::builder(vars.scope("norm"), 1).momentum(0.5).scale(false).build();
/// Step::new(|cx, [x]| [norm.forward(cx, x)]).run(&mut vars, &[Tensor::from([[1.0], [3.0]])])?;
/// assert_eq!(vars.get(&vars.find("norm/moving_mean").unwrap())?.item::<f32>(), 1.0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct BatchNorm {
    path: Arc<str>,
    affine: Affine,
    moving_mean: Var,
    moving_variance: Var,
    settings: Settings,
}

#[derive(Clone, Copy, Debug)]
struct Settings {
    momentum: f32,
    epsilon: f32,
    trainable: bool,
}

impl BatchNorm {
    /// With Keras's defaults: momentum 0.99 and epsilon 0.001.
    #[track_caller]
    pub fn new(scope: Scope<'_>, channels: usize) -> Self {
        Self::builder(scope, channels).build()
    }

    /// As [`new`](Self::new), with settings to change.
    pub fn builder(scope: Scope<'_>, channels: usize) -> BatchNormBuilder<'_> {
        BatchNormBuilder {
            scope,
            channels,
            settings: Settings { momentum: 0.99, epsilon: 1e-3, trainable: true },
            affine: AffineSettings::default(),
            moving_mean: Initializer::Zeros,
            moving_variance: Initializer::Ones,
        }
    }

    /// The same layer, which uses its moving statistics in training too: Keras's `training=False`.
    /// Unlike under [`Frozen`](super::Frozen), `gamma` and `beta` still get gradients.
    #[must_use]
    pub fn in_inference(&self) -> Self {
        Self { settings: Settings { trainable: false, ..self.settings }, ..self.clone() }
    }

    /// [`forward`](Layer::forward), with the batch's statistics taken only where `mask` is true, so
    /// that padding does not count. The mask has the input's shape without the last axis. In a
    /// data-parallel job, each rank takes its own statistics.
    #[track_caller]
    pub fn forward_with_mask(&self, cx: &Cx, x: &Tensor, mask: &Tensor) -> Tensor {
        let observer = statistics_observer(cx);
        if !self.settings.trainable || !cx.is_training() && observer.is_none() {
            return self.forward(cx, x);
        }
        cx.named(&self.path, || {
            if let Err(error) = check_last_axes(x.dims(), self.moving_mean.shape()) {
                return cx.fail(error);
            }
            let x = wide(x);
            let weights = mask.broadcast_to(&x.dims()[..x.rank() - 1]).cast(x.dtype());
            let shares = (&weights / weights.sum(..).maximum(1.0)).unsqueeze(-1);
            let mean = column_sums(&(&x * &shares));
            let centered = &x - &mean;
            let variance = column_sums(&(centered.square() * &shares));
            let moving = [&self.moving_mean, &self.moving_variance];
            match observer {
                Some(observer) => observer(cx, moving, [&mean, &variance], rows(&x)),
                None => {
                    self.update(cx, moving[0], &mean);
                    self.update(cx, moving[1], &variance);
                }
            }
            self.affine.apply(cx, centered / (variance + self.settings.epsilon).sqrt())
        })
    }

    fn update(&self, cx: &Cx, moving: &Var, batch: &Tensor) {
        let old = cx.read(moving);
        cx.write(moving, &(&old - (&old - batch) * (1.0 - f64::from(self.settings.momentum))));
    }
}

impl Layer for BatchNorm {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        cx.named(&self.path, || {
            if let Err(error) = check_last_axes(x.dims(), self.moving_mean.shape()) {
                return cx.fail(error);
            }
            let read = |var: &Option<Var>, absent: f32| {
                var.as_ref().map_or_else(|| absent.into(), |var| cx.read(var))
            };
            let (gamma, beta) = (read(&self.affine.gamma, 1.0), read(&self.affine.beta, 0.0));
            let inverse_std = |variance: &Tensor| 1.0 / (variance + self.settings.epsilon).sqrt();
            let affine = |x: &Tensor, mean: &Tensor, slope: &Tensor, beta: &Tensor| {
                let intercept = beta - mean * slope;
                (wide(x) * slope + intercept).cast(cx.dtype())
            };
            if let Some(observer) = statistics_observer(cx).filter(|_| self.settings.trainable) {
                let (mean, variance) = moments(x);
                observer(
                    cx,
                    [&self.moving_mean, &self.moving_variance],
                    [&mean, &variance],
                    rows(x),
                );
                return affine(x, &mean, &(gamma * inverse_std(&variance)), &beta);
            }
            if !cx.is_training() || !self.settings.trainable {
                let slope = gamma * inverse_std(&cx.read(&self.moving_variance));
                return affine(x, &cx.read(&self.moving_mean), &slope, &beta);
            }

            let over_ranks = rank_sum(cx);
            let for_backward = over_ranks.clone();
            let normalize = |[x, gamma, beta]: &[Tensor; 3]| {
                let [mean, variance, unbiased] = statistics(x, over_ranks.as_ref());
                self.update(cx, &self.moving_mean, &mean);
                self.update(
                    cx,
                    &self.moving_variance,
                    if matches!(x.rank(), 4 | 5) { &unbiased } else { &variance },
                );
                let inverse_std = inverse_std(&variance);
                let slope = gamma * &inverse_std;
                (affine(x, &mean, &slope, beta), [x.clone(), mean, inverse_std, slope])
            };
            custom_vjp([x, &gamma, &beta], normalize, move |dy, saved| {
                backward(dy, saved, for_backward.as_ref())
            })
        })
    }
}

fn rows(x: &Tensor) -> usize {
    x.elements() / x.extent(-1).max(1)
}

fn column_sums(x: &Tensor) -> Tensor {
    x.sum((0..x.rank().saturating_sub(1)).collect::<Vec<_>>())
}

/// Each channel's mean, variance and unbiased variance, over this rank's rows or those of all ranks.
fn statistics(x: &Tensor, over_ranks: Option<&RankSum>) -> [Tensor; 3] {
    let ((own_mean, own_variance), own) = (moments(x), rows(x) as f64);
    let Some(sum) = over_ranks else {
        let unbiased = &own_variance * (own / (own - 1.0).max(1.0));
        return [own_mean, own_variance, unbiased];
    };
    let totals = sum(&[&own_mean * own, (own as f32).into()]);
    let (mean, count) = (&totals[0] / &totals[1], &totals[1]);
    // A second sum, around the mean of all, so that nothing cancels.
    let squares = &sum(&[(own_variance + (own_mean - &mean).square()) * own])[0];
    [mean, squares / count, squares / (count - 1.0).maximum(1.0)]
}

/// Each channel's mean and variance, in one pass. The squares are taken around a guess at the mean,
/// so that a large mean does not cancel the variance away.
fn moments(x: &Tensor) -> (Tensor, Tensor) {
    let rows = rows(x);
    let sample = x.reshape([rows, x.extent(-1)]).slice_by(0, .., (rows / GUESS_ROWS) | 1);
    let guess = wide(&sample).mean(0);
    let x = wide(x);
    let (sums, squares) = (column_sums(&x), column_sums(&(&x - &guess).square()));
    let mean = sums / rows as f64;
    let variance = (squares / rows as f64 - (&mean - guess).square()).relu();
    (mean, variance)
}

/// Two passes: one for both sums, and one for the input's gradient. They share no full-size value,
/// which would have to be stored between them.
fn backward(
    dy: &Tensor,
    [x, mean, inverse_std, slope]: &[Tensor; 4],
    over_ranks: Option<&RankSum>,
) -> [Tensor; 3] {
    let count = rows(x) as f64;
    let upstream = wide(dy);
    let (d_beta, covariance) =
        (column_sums(&upstream), column_sums(&(&upstream * (wide(x) - mean))));
    let d_gamma = covariance * inverse_std;
    // The sums that these rows would have if they were typical of all ranks.
    let [typical_gamma, typical_beta] = match over_ranks {
        None => [d_gamma.clone(), d_beta.clone()],
        Some(sum) => {
            let totals = sum(&[d_gamma.clone(), d_beta.clone(), (count as f32).into()]);
            [0, 1].map(|which| &totals[which] / &totals[2] * count)
        }
    };
    let along_x = slope * inverse_std * typical_gamma / count;
    let constant = &along_x * mean - slope * typical_beta / count;
    [wide(dy) * slope - wide(x) * along_x + constant, d_gamma, d_beta]
}

/// The settings of a [`BatchNorm`].
#[derive(Debug)]
#[must_use = "the layer is made by `build`"]
pub struct BatchNormBuilder<'v> {
    scope: Scope<'v>,
    channels: usize,
    settings: Settings,
    affine: AffineSettings,
    moving_mean: Initializer,
    moving_variance: Initializer,
}

impl BatchNormBuilder<'_> {
    /// The share of the moving statistics that each step keeps. The default is 0.99, with which
    /// they lag for some hundreds of steps: in a short run, use 0.9.
    pub fn momentum(mut self, momentum: f32) -> Self {
        self.settings.momentum = momentum;
        self
    }

    /// What is added to the variance. The default is 0.001.
    pub fn epsilon(mut self, epsilon: f32) -> Self {
        self.settings.epsilon = epsilon;
        self
    }

    /// With false, it has no parameters, and uses its moving statistics in training too.
    pub fn trainable(mut self, trainable: bool) -> Self {
        self.settings.trainable = trainable;
        self
    }

    affine_options!(gamma, beta);

    /// How the moving mean gets its first value.
    pub fn moving_mean_initializer(self, moving_mean: Initializer) -> Self {
        Self { moving_mean, ..self }
    }

    /// How the moving variance gets its first value.
    pub fn moving_variance_initializer(self, moving_variance: Initializer) -> Self {
        Self { moving_variance, ..self }
    }

    /// Makes the layer and its variables.
    #[track_caller]
    pub fn build(self) -> BatchNorm {
        let Self { mut scope, channels, settings, .. } = self;
        let Settings { momentum, epsilon, trainable } = settings;
        if !((0.0..=1.0).contains(&momentum) && epsilon >= 0.0) {
            let message = format!(
                "the momentum must be in [0, 1] and epsilon at least 0, not {momentum} and {epsilon}"
            );
            scope.fail(Error::new(ErrorKind::Usage, message));
        }
        BatchNorm {
            path: scope.path().into(),
            affine: self.affine.build(&mut scope, &[channels], trainable),
            moving_mean: scope.var("moving_mean", [channels]).initializer(self.moving_mean).state(),
            moving_variance: scope
                .var("moving_variance", [channels])
                .initializer(self.moving_variance)
                .state(),
            settings,
        }
    }
}
