//! Functions from a prediction and its target to their mean loss, a scalar in at least `f32`.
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

use bitgrad_autograd::internal::{Requirement, refuse};
use bitgrad_autograd::{Error, ErrorKind, Keep, Result, Tensor};

use crate::targets::{check_classes, check_logits, label_column, mean_of, same_shape};

/// Softmax cross-entropy of `[.., classes]` logits with `[..]` integer labels.
/// A label out of range is an error.
#[track_caller]
pub fn cross_entropy(logits: &Tensor, labels: &Tensor) -> Tensor {
    cross_entropy_smoothed(logits, labels, 0.0)
}

/// [`cross_entropy`], with the share `smoothing` of each label spread evenly over all classes.
#[track_caller]
pub fn cross_entropy_smoothed(logits: &Tensor, labels: &Tensor, smoothing: f32) -> Tensor {
    mean_of("cross_entropy", logits, labels, |logits| {
        let log_p = log_probabilities(logits)?;
        smoothed(&log_p.take_along_axis(-1, &label_column(logits, labels)?), &log_p, smoothing)
    })
}

/// Softmax cross-entropy of logits with probabilities of the same shape, such as one-hot labels.
/// A negative one, as among logits or ±1 labels, is an error.
#[track_caller]
pub fn soft_cross_entropy(logits: &Tensor, probabilities: &Tensor) -> Tensor {
    soft_cross_entropy_smoothed(logits, probabilities, 0.0)
}

/// [`soft_cross_entropy`], with the share `smoothing` of each target spread evenly over all classes.
#[track_caller]
pub fn soft_cross_entropy_smoothed(
    logits: &Tensor,
    probabilities: &Tensor,
    smoothing: f32,
) -> Tensor {
    mean_of("soft_cross_entropy", logits, probabilities, |logits| {
        let log_p = log_probabilities(logits)?;
        let targets = same_shape(logits, probabilities)?;
        // Above 1, a target may carry its class's weight.
        refuse(logits, targets.less(0.0), Requirement::Probability);
        smoothed(&(unless_impossible(&log_p, &targets) * targets).sum(Keep(-1)), &log_p, smoothing)
    })
}

/// Sigmoid cross-entropy of logits with targets in `[0, 1]`. One outside it is an error.
#[track_caller]
pub fn binary_cross_entropy(logits: &Tensor, targets: &Tensor) -> Tensor {
    mean_of("binary_cross_entropy", logits, targets, |logits| {
        check_logits(logits)?;
        let targets = same_shape(logits, targets)?;
        refuse(logits, targets.less(0.0) | targets.greater(1.0), Requirement::Probability);
        // An infinite logit that is right costs nothing, where the formula would give NaN.
        let is_settled = (logits.equal(f32::NEG_INFINITY) & targets.equal(0.0))
            | (logits.equal(f32::INFINITY) & targets.equal(1.0));
        let logits = is_settled.select(0.0, logits);
        Ok(is_settled.select(0.0, logits.softplus() - logits * targets))
    })
}

/// The mean of `(prediction - target)²`.
#[track_caller]
pub fn mean_squared_error(predictions: &Tensor, targets: &Tensor) -> Tensor {
    mean_of("mean_squared_error", predictions, targets, |y| {
        Ok((y - same_shape(y, targets)?).square())
    })
}

/// The mean of `|prediction - target|`.
#[track_caller]
pub fn mean_absolute_error(predictions: &Tensor, targets: &Tensor) -> Tensor {
    mean_of(
        "mean_absolute_error",
        predictions,
        targets,
        |y| Ok((y - same_shape(y, targets)?).abs()),
    )
}

/// The mean of `max(1 - target * logit, 0)²`. Targets are ±1, and 0 counts as -1, so that one-hot
/// labels fit.
#[track_caller]
pub fn squared_hinge(logits: &Tensor, targets: &Tensor) -> Tensor {
    mean_of("squared_hinge", logits, targets, |logits| {
        check_logits(logits)?;
        let targets = same_shape(logits, targets)?;
        Ok((1.0 - logits * targets.equal(0.0).select(-1.0, &targets)).relu().square())
    })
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
    mean_of("distillation", student, teacher, |student| {
        if !(temperature > 0.0 && temperature.is_finite()) {
            let message = format!("the temperature must be positive, not {temperature}");
            return Err(Error::new(ErrorKind::Usage, message));
        }
        check_logits(student).and(check_logits(teacher)).and(check_classes(student))?;
        let log_q = (student / temperature).log_softmax(-1);
        let log_p = (same_shape(student, teacher)?.detach() / temperature).log_softmax(-1);
        let p = log_p.exp();
        let log_ratios = unless_impossible(&log_p, &p) - unless_impossible(&log_q, &p);
        Ok((p * log_ratios).sum(-1) * (temperature * temperature))
    })
}

fn log_probabilities(logits: &Tensor) -> Result<Tensor> {
    check_logits(logits).and(check_classes(logits)).map(|()| logits.log_softmax(-1))
}

/// Log-probabilities to be multiplied by `weights`, such that `0 log 0` is 0.
fn unless_impossible(log_p: &Tensor, weights: &Tensor) -> Tensor {
    (log_p.equal(f32::NEG_INFINITY) & weights.equal(0.0)).select(0.0, log_p)
}

/// Each row's loss, from its target's expected log-probability.
fn smoothed(expected: &Tensor, log_p: &Tensor, smoothing: f32) -> Result<Tensor> {
    match smoothing {
        0.0 => Ok(-expected),
        0.0..=1.0 => {
            let is_open = log_p.not_equal(f32::NEG_INFINITY);
            let mean = is_open.select(log_p, 0.0).sum(Keep(-1)) / is_open.sum(Keep(-1));
            Ok(expected * (smoothing - 1.0) - mean * smoothing)
        }
        _ => Err(Error::new(
            ErrorKind::Usage,
            format!("smoothing must be in [0, 1], not {smoothing}"),
        )),
    }
}
