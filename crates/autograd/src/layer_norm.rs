//! Layer normalization as one function on the tape: two passes forward, and two backward.
//!
//! It saves only its input and two numbers for each example, and has higher derivatives. Values on
//! the way are written out again where they are needed, which costs less than storing them.

use bitgrad_ir::Op;

use crate::apply::apply;
use crate::fusion::fused;
use crate::{Keep, Tensor};

/// `(x - mean) / sqrt(variance + epsilon) * gamma` along the last axis, for `x` in `f32` or `f64`.
#[track_caller]
pub fn layer_norm(x: &Tensor, epsilon: f32, gamma: Option<&Tensor>) -> Tensor {
    let _pass = fused();
    let epsilon = Tensor::scalar(epsilon.into(), x.dtype());
    let [mean, deviation] = halves(&apply(Op::Moments, &[x, &epsilon]));
    let standard = (x.untaped() - mean.untaped()) / deviation.untaped();
    let Some(gamma) = gamma else {
        let y = standard.watched_with(&[x]);
        y.add_rule(x, [x, &mean, &deviation], |dy, saved| {
            backward(|| dy.clone(), saved.each_ref())
        });
        return y;
    };
    let y = (standard * gamma.untaped()).watched_with(&[x, gamma]);
    y.add_rule(x, [x, &mean, &deviation, gamma], |dy, [x, mean, deviation, gamma]| {
        backward(|| dy * gamma, [x, mean, deviation])
    });
    let shape = gamma.ty.shape;
    y.add_rule(gamma, [x, &mean, &deviation], move |dy, [x, mean, deviation]| {
        ((x - mean) / deviation * dy).sum_to(shape)
    });
    y
}

/// The means and the deviations in a result of [`Op::Moments`].
#[track_caller]
pub(crate) fn halves(moments: &Tensor) -> [Tensor; 2] {
    [moments.slice(-1, ..1), moments.slice(-1, 1..)]
}

/// The gradient of `x`, given that of the standardized values.
#[track_caller]
fn backward(dy: impl Fn() -> Tensor, [x, mean, deviation]: [&Tensor; 3]) -> Tensor {
    let inverse = 1.0 / deviation;
    let terms = dy();
    let sums = [terms.sum(Keep(-1)), ((x - mean) * &inverse * &terms).sum(Keep(-1))];
    drop(terms);
    let [offset, slope] = sums.map(|sum| sum / x.extent(-1) as f64);
    let slope = slope * &inverse;
    let fitted = (x - mean) * slope + offset;
    (dy() - fitted) * inverse
}
