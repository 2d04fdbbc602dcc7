//! Layers that shift and scale.

use bitgrad_autograd::internal::{self, Extents};
use bitgrad_autograd::{Cx, Error, ErrorKind, Scope, Tensor};
use bitgrad_ir::resolve_axis;
use bitgrad_layers::Layer;
use bitgrad_layers::layers::{BatchNorm, LayerNorm};

use crate::graph::Affine;

pub(super) fn batch_norm(
    scope: Scope<'_>,
    channels: usize,
    Affine { epsilon, gamma, beta }: Affine,
    momentum: f32,
    trainable: bool,
) -> BatchNorm {
    let builder = BatchNorm::builder(scope, channels).momentum(momentum).epsilon(epsilon);
    let builder = builder.scale(gamma.is_some()).center(beta.is_some()).trainable(trainable);
    let (gamma, beta) = (gamma.unwrap_or_default(), beta.unwrap_or_default());
    let builder = builder.gamma_regularizer(gamma.regularizer).gamma_constraint(gamma.constraint);
    builder.beta_regularizer(beta.regularizer).beta_constraint(beta.constraint).build()
}

/// `norm`, with the channels on any axis.
pub(super) fn along(
    cx: &Cx,
    norm: &BatchNorm,
    x: &Tensor,
    mask: Option<&Tensor>,
    axis: i32,
) -> Tensor {
    // Keras's kernel for images and volumes ignores a mask.
    let mask = mask.filter(|_| cx.is_training() && !matches!(x.rank(), 4 | 5));
    match (resolve_axis(axis, x.rank()), mask) {
        (Ok(axis), None) if axis + 1 == x.rank() => norm.forward(cx, x),
        (Ok(axis), Some(mask)) if axis + 1 == x.rank() => {
            norm.forward_with_mask(cx, x, &mask.not_equal(0.0))
        }
        (Ok(_), Some(_)) => cx.fail(Error::new(
            ErrorKind::Unsupported,
            "with a mask, only a norm over the last axis can be trained",
        )),
        (Ok(axis), None) => {
            let moved = x.transpose(axis, -1);
            // The moving variance is unbiased only for the first and the last axis, as in Keras.
            let rows = if axis == 1 {
                moved.clone()
            } else {
                moved.reshape([moved.elements() / moved.extent(-1).max(1), moved.extent(-1)])
            };
            norm.forward(cx, &rows).reshape(moved.dims()).transpose(axis, -1)
        }
        (Err(error), _) => cx.fail(error),
    }
}

/// `norm` over the last axis. Its moving variance is the unbiased one only for images and volumes.
pub(super) fn unbiased(cx: &Cx, norm: &BatchNorm, x: &Tensor) -> Tensor {
    if !cx.is_training() || matches!(x.rank(), 0 | 4 | 5) {
        return norm.forward(cx, x);
    }
    let pixels = x.reshape([x.elements() / x.extent(-1).max(1), 1, 1, x.extent(-1)]);
    norm.forward(cx, &pixels).reshape(x.dims())
}

/// `shape` ends in the sizes of the `axes`.
pub(super) fn layer_norm(
    scope: Scope<'_>,
    shape: &[usize],
    Affine { epsilon, gamma, beta }: Affine,
    axes: Vec<i32>,
    trainable: bool,
) -> impl Fn(&Cx, &Tensor) -> Tensor + use<> {
    let sizes = &shape[shape.len().saturating_sub(axes.len())..];
    let builder = LayerNorm::builder(scope, sizes).epsilon(epsilon);
    let builder = builder.scale(gamma.is_some()).center(beta.is_some()).trainable(trainable);
    let (gamma, beta) = (gamma.unwrap_or_default(), beta.unwrap_or_default());
    let builder = builder.gamma_regularizer(gamma.regularizer).gamma_constraint(gamma.constraint);
    let norm = builder.beta_regularizer(beta.regularizer).beta_constraint(beta.constraint).build();
    move |cx, x| {
        let is_in_place =
            |(&axis, from_end)| resolve_axis(axis, x.rank()).ok() == x.rank().checked_sub(from_end);
        if !axes.iter().rev().zip(1..).all(is_in_place) {
            let message = format!("`axis` = {axes:?} is not supported: only the last axes are");
            return cx.fail(Error::new(ErrorKind::Unsupported, message));
        }
        norm.forward(cx, x)
    }
}

pub(super) fn standardize(
    cx: &Cx,
    x: &Tensor,
    [mean, variance]: &[Tensor; 2],
    axes: &[i32],
    invert: bool,
) -> Tensor {
    let is_kept = |at: usize| {
        axes.iter().any(|axis| resolve_axis(*axis, x.rank()).is_ok_and(|axis| axis == at))
    };
    let aligned = |statistic: &Tensor| {
        let shape: Vec<_> =
            (0..x.rank()).map(|at| if is_kept(at) { x.extent(at) } else { 1 }).collect();
        let kept: Vec<_> = (0..x.rank()).filter(|&at| is_kept(at)).map(|at| x.extent(at)).collect();
        internal::constant(cx, statistic).broadcast_to(kept).reshape(shape)
    };
    let (mean, deviation) = (aligned(mean), aligned(variance).sqrt().maximum(1e-7));
    if invert { x * deviation + mean } else { (x - mean) / deviation }.cast(cx.dtype())
}
