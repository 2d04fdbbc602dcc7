//! Functions from a prediction and its target to a batch's mean score, for
//! [`Cx::metric`](bitgrad_autograd::Cx::metric). Any [loss](crate::losses) is one too.
//! IoU, precision and recall are no means: [`Confusion`] reports them.
//!
//! ```
//! # use {bitgrad_autograd::*, bitgrad_layers::metrics::*};
//! let logits = Tensor::from([[0.1, 0.7, 0.2], [0.5, 0.2, 0.3]]);
//! assert_eq!(accuracy(&logits, &Tensor::from([1, 2])).item::<f32>(), 0.5);
//! assert_eq!(top_k_accuracy(&logits, &Tensor::from([1, 2]), 2).item::<f32>(), 1.0);
//! ```

pub use bitgrad_autograd::ConfusionMatrix;
use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Result, Tensor};

pub use crate::confusion::Confusion;
use crate::targets::{check_logits, class_column, mean_of, same_shape};

/// The share of rows whose largest score is at the label. The labels are integers, or floats of the
/// scores' shape, such as one-hot ones. Of tied scores the first wins.
#[track_caller]
pub fn accuracy(scores: &Tensor, labels: &Tensor) -> Tensor {
    mean_of("accuracy", scores, labels, |scores| Ok(classes_ahead(scores, labels)?.equal(0)))
}

/// The share of rows whose label is among the `k` largest scores. See [`accuracy`].
#[track_caller]
pub fn top_k_accuracy(scores: &Tensor, labels: &Tensor, k: usize) -> Tensor {
    let k = i32::try_from(k).unwrap_or(i32::MAX);
    mean_of("top_k_accuracy", scores, labels, |scores| Ok(classes_ahead(scores, labels)?.less(k)))
}

/// The share of logits that are positive exactly where their target is above one half.
#[track_caller]
pub fn binary_accuracy(logits: &Tensor, targets: &Tensor) -> Tensor {
    mean_of("binary_accuracy", logits, targets, |logits| {
        check_logits(logits)?;
        let is_positive = same_shape(logits, targets)?.greater(0.5);
        Ok(is_positive.select(logits.greater(0.0), logits.less_equal(0.0)))
    })
}

/// For each row, how many classes rank before its label. A NaN ranks against the label.
fn classes_ahead(scores: &Tensor, labels: &Tensor) -> Result<Tensor> {
    let labels = class_column(scores, labels)?;
    let scores = scores.detach();
    let own = scores.take_along_axis(-1, &labels);
    let comes_later =
        labels.broadcast_to(scores.dims()).less_equal(Tensor::arange(scores.extent(-1)));
    let is_behind = scores.less(&own) | (scores.equal(&own) & comes_later);
    Ok((!is_behind).sum(-1))
}
