//! Layers that shift and scale.

use bitgrad_autograd::internal::resolve_axis;
use bitgrad_autograd::{Cx, Error, ErrorKind, Role, Tensor, internal};
use bitgrad_layers::Layer;
use bitgrad_layers::layers::{BatchNorm, LayerNorm};

use super::rules::Rules;

use crate::config::Options;
use crate::leaf::{Built, Kind, Leaf};
use crate::ops::constant;

/// The options that BatchNormalization and LayerNormalization share.
#[derive(Clone)]
struct Affine {
    axes: Vec<i32>,
    epsilon: f32,
    scale: bool,
    center: bool,
    gamma: Rules,
    beta: Rules,
    trainable: bool,
}

impl Affine {
    fn new(options: &mut Options) -> Self {
        Self {
            axes: options.list("axis").unwrap_or(vec![-1]),
            epsilon: options.get("epsilon").unwrap_or(1e-3),
            scale: options.flag("scale", true),
            center: options.flag("center", true),
            gamma: Rules::of(options, "gamma"),
            beta: Rules::of(options, "beta"),
            trainable: options.place.trainable,
        }
    }

    fn weights(&self) -> Vec<(&'static str, Role)> {
        let present = [self.scale.then_some("gamma"), self.center.then_some("beta")];
        present.into_iter().flatten().map(|name| (name, Role::Param)).collect()
    }
}

/// The two builders have these methods, but no trait.
macro_rules! with_affine {
    ($builder:expr, $affine:expr) => {{
        let Affine { epsilon, scale, center, gamma, beta, trainable, .. } = $affine.clone();
        let builder = $builder.epsilon(epsilon).scale(scale).center(center).trainable(trainable);
        let builder =
            builder.gamma_regularizer(gamma.regularizer).gamma_constraint(gamma.constraint);
        builder.beta_regularizer(beta.regularizer).beta_constraint(beta.constraint).build()
    }};
}

pub(super) fn batch_norm(options: &mut Options) -> Leaf {
    let (affine, momentum) = (Affine::new(options), options.get("momentum").unwrap_or(0.99));
    // On one device it makes no difference.
    options.take("synchronized");
    options.only("renorm", false);
    options.only("virtual_batch_size", ());
    options.only("adjustment", ());
    if affine.axes.len() != 1 {
        options.refuse_value("axis", &affine.axes.clone().into());
    }
    let statistics = vec![("moving_mean", Role::State), ("moving_variance", Role::State)];
    Leaf::new([affine.weights(), statistics].concat(), move |scope, site| {
        let norm = with_affine!(
            BatchNorm::builder(scope, site.weights[0].size()).momentum(momentum),
            affine
        );
        let along_axis = |norm: BatchNorm| {
            let axis = affine.axes[0];
            Built::function(move |cx, inputs| normalize_along(cx, &norm, &inputs[0], axis))
        };
        let built = along_axis(norm.clone());
        Ok(if affine.trainable {
            built.or_in_inference(along_axis(norm.in_inference()))
        } else {
            built
        })
    })
}

fn normalize_along(cx: &Cx, norm: &BatchNorm, x: &Tensor, axis: i32) -> Tensor {
    match resolve_axis(axis, x.rank()) {
        Ok(axis) if axis + 1 == x.rank() => norm.forward(cx, x),
        Ok(axis) => {
            let moved = x.transpose(axis, -1);
            // Keras unbiases the moving variance only for the first and the last axis.
            let rows = if axis == 1 {
                moved.clone()
            } else {
                moved.reshape([moved.size() / moved.dim(-1).max(1), moved.dim(-1)])
            };
            norm.forward(cx, &rows).reshape(moved.shape()).transpose(axis, -1)
        }
        Err(error) => cx.fail(error),
    }
}

pub(super) fn layer_norm(options: &mut Options) -> Leaf {
    let affine = Affine::new(options);
    let leaf = Leaf::new(affine.weights(), move |scope, site| {
        let shape = site.weights.first().map_or(site.shape, Tensor::shape);
        let kept = &shape[shape.len().saturating_sub(affine.axes.len())..];
        let (norm, axes) =
            (with_affine!(LayerNorm::builder(scope, kept), affine), affine.axes.clone());
        Ok(Built::function(move |cx, inputs| {
            let rank = inputs[0].rank();
            if axes.iter().rev().zip(1..).any(|(axis, from_end)| {
                resolve_axis(*axis, rank).ok() != rank.checked_sub(from_end)
            }) {
                let message = format!("`axis` = {axes:?} is not supported: only the last axes are");
                return cx.fail(Error::new(ErrorKind::Unsupported, message));
            }
            norm.forward(cx, &inputs[0])
        }))
    });
    if leaf.weights.is_empty() { leaf.kind(Kind::Positional) } else { leaf }
}

pub(super) fn rescaling(options: &mut Options) -> Leaf {
    let scale = numbers(options, "scale").unwrap_or(1.0.into());
    let offset = numbers(options, "offset").unwrap_or(0.0.into());
    Leaf::unary(move |cx, x| (x * &scale + &offset).cast(cx.dtype()))
}

/// Its statistics are constants in the configuration, or else weights that `adapt` has set.
pub(super) fn normalization(options: &mut Options) -> Leaf {
    let axes: Vec<i32> = options.list("axis").unwrap_or_default();
    let invert = options.flag("invert", false);
    let apply = move |cx: &Cx, x: &Tensor, mean: &Tensor, variance: &Tensor| {
        let is_kept = |at: usize| {
            axes.iter().any(|axis| resolve_axis(*axis, x.rank()).is_ok_and(|axis| axis == at))
        };
        let aligned = |statistic: &Tensor| {
            let shape: Vec<_> =
                (0..x.rank()).map(|at| if is_kept(at) { x.dim(at) } else { 1 }).collect();
            let kept: Vec<_> =
                (0..x.rank()).filter(|&at| is_kept(at)).map(|at| x.dim(at)).collect();
            internal::constant(cx, statistic).broadcast_to(kept).reshape(shape)
        };
        let (mean, deviation) = (aligned(mean), aligned(variance).sqrt().maximum(1e-7));
        if invert { x * deviation + mean } else { (x - mean) / deviation }.cast(cx.dtype())
    };
    if let (Some(mean), Some(variance)) = (numbers(options, "mean"), numbers(options, "variance")) {
        return Leaf::unary(move |cx, x| apply(cx, x, &mean, &variance));
    }
    let names = ["mean", "variance", "count"];
    Leaf::new(names.map(|name| (name, Role::State)).into(), move |mut scope, site| {
        let vars = [0, 1, 2].map(|at| scope.var(names[at], site.weights[at].shape()).state());
        let apply = apply.clone();
        Ok(Built::function(move |cx, inputs| {
            apply(cx, &inputs[0], &cx.read(&vars[0]), &cx.read(&vars[1]))
        }))
    })
}

fn numbers(options: &mut Options, key: &str) -> Option<Tensor> {
    let value = options.take(key)?;
    constant(&value).or_else(|| {
        options.refuse_value(key, &value);
        None
    })
}
