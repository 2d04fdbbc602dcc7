//! Functions from a prediction and its target to their mean loss, a scalar in at least `f32`.
//! [`Loss`] has the same with weights, an ignored label, or a value for each sample.
//!
//! Classification losses take logits, and refuse the output of a softmax or a sigmoid. Nothing is
//! broadcast: `[n]` targets against `[n, 1]` predictions are an error. As with any op, a mistake
//! fails the step, and panics outside one.
//!
//! A logit of minus infinity masks its class: the loss is that over the other classes, and smoothing
//! spreads over those alone. A target that gives a masked class any probability has infinite loss.
//!
//! ```
//! # use {bitgrad_autograd::*, bitgrad_layers::losses::*};
//! let loss = cross_entropy(&Tensor::from([[100.0, 0.0, -100.0]]), &Tensor::from([2]));
//! assert_eq!(loss.item::<f32>(), 200.0);
//! ```

use bitgrad_autograd::Tensor;

pub use crate::loss::Loss;

/// Softmax cross-entropy of `[.., classes]` logits with `[..]` integer labels.
/// A label out of range is an error.
#[track_caller]
pub fn cross_entropy(logits: &Tensor, labels: &Tensor) -> Tensor {
    Loss::cross_entropy().mean(logits, labels)
}

/// [`cross_entropy`], with the share `smoothing` of each label spread evenly over all classes.
#[track_caller]
pub fn cross_entropy_smoothed(logits: &Tensor, labels: &Tensor, smoothing: f32) -> Tensor {
    Loss::cross_entropy().smoothing(smoothing).mean(logits, labels)
}

/// Softmax cross-entropy of logits with probabilities of the same shape, such as one-hot labels.
/// A negative one, as among logits or ±1 labels, is an error.
#[track_caller]
pub fn soft_cross_entropy(logits: &Tensor, probabilities: &Tensor) -> Tensor {
    Loss::soft_cross_entropy().mean(logits, probabilities)
}

/// [`soft_cross_entropy`], with the share `smoothing` of each target spread evenly over all classes.
#[track_caller]
pub fn soft_cross_entropy_smoothed(
    logits: &Tensor,
    probabilities: &Tensor,
    smoothing: f32,
) -> Tensor {
    Loss::soft_cross_entropy().smoothing(smoothing).mean(logits, probabilities)
}

/// Sigmoid cross-entropy of logits with targets in `[0, 1]`. One outside it is an error.
#[track_caller]
pub fn binary_cross_entropy(logits: &Tensor, targets: &Tensor) -> Tensor {
    Loss::binary_cross_entropy().mean(logits, targets)
}

/// The mean of `(prediction - target)²`.
#[track_caller]
pub fn mean_squared_error(predictions: &Tensor, targets: &Tensor) -> Tensor {
    Loss::mean_squared_error().mean(predictions, targets)
}

/// The mean of `|prediction - target|`.
#[track_caller]
pub fn mean_absolute_error(predictions: &Tensor, targets: &Tensor) -> Tensor {
    Loss::mean_absolute_error().mean(predictions, targets)
}

/// The mean of `max(1 - target * logit, 0)²`. Targets are ±1, and 0 counts as -1, so that one-hot
/// labels fit.
#[track_caller]
pub fn squared_hinge(logits: &Tensor, targets: &Tensor) -> Tensor {
    Loss::squared_hinge().mean(logits, targets)
}

/// Hinton's distillation: `temperature²` times the Kullback-Leibler divergence of the student's
/// softened probabilities from the teacher's. Both are logits, and the teacher gets no gradient.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::losses::*};
/// let teacher = Tensor::from([[2.0, 0.0]]);
/// assert_eq!(distillation(&teacher, &teacher, 4.0).item::<f32>(), 0.0);
/// assert!(distillation(&-&teacher, &teacher, 4.0).item::<f32>() > 1.0);
/// ```
#[track_caller]
pub fn distillation(student: &Tensor, teacher: &Tensor, temperature: f32) -> Tensor {
    Loss::distillation(temperature).mean(student, teacher)
}
