//! Layers that shift and scale.

use bitgrad_autograd::Tensor;

use super::rules::rules;
use crate::graph::{Affine, Math, Op};
use crate::keras::operands::constant;
use crate::keras::options::Options;

/// The options that BatchNormalization and LayerNormalization share: the axes, and the rest.
fn affine(options: &mut Options) -> (Vec<i32>, Affine) {
    let axes = options.list("axis").unwrap_or(vec![-1]);
    let epsilon = options.get("epsilon").unwrap_or(1e-3);
    let (scale, center) = (options.flag("scale", true), options.flag("center", true));
    let gamma = scale.then_some(rules(options, "gamma"));
    (axes, Affine { epsilon, gamma, beta: center.then_some(rules(options, "beta")) })
}

pub(super) fn batch_norm(options: &mut Options) -> Op {
    let ((axes, affine), momentum) = (affine(options), options.get("momentum").unwrap_or(0.99));
    // On one device it makes no difference.
    options.take("synchronized");
    options.only("renorm", false);
    options.only("virtual_batch_size", ());
    options.only("adjustment", ());
    let axis = options.only_axis(&axes);
    Op::BatchNorm { affine, axis, momentum, is_unbiased: false }
}

pub(super) fn layer_norm(options: &mut Options) -> Op {
    let (axes, affine) = affine(options);
    Op::LayerNorm { affine, axes }
}

pub(super) fn rescaling(options: &mut Options) -> Op {
    let scale = numbers(options, "scale").unwrap_or(1.0.into());
    let offset = numbers(options, "offset").unwrap_or(0.0.into());
    Math::Rescale(Box::new([scale, offset])).into()
}

/// Its statistics are constants in the configuration, or else weights that `adapt` has set.
pub(super) fn normalization(options: &mut Options) -> Op {
    let (axes, invert) = (options.list("axis").unwrap_or_default(), options.flag("invert", false));
    let statistics = numbers(options, "mean").zip(numbers(options, "variance"));
    let statistics = statistics.map(|pair| Box::new(pair.into()));
    Op::Standardize { axes, invert, statistics }
}

fn numbers(options: &mut Options, key: &str) -> Option<Tensor> {
    let value = options.take(key)?;
    constant(&value).or_else(|| {
        options.refuse_value(key, &value);
        None
    })
}
