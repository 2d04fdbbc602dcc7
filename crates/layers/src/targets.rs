//! The checks that losses and metrics make on a prediction and its target.

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{DType, Error, ErrorKind, Result, Tensor, internal};

use crate::final_activation::final_activation;
use crate::floats::wide;

/// The mean of what `each` computes from the prediction, in at least `f32`, under a name.
#[track_caller]
pub(crate) fn mean_of(
    name: &str,
    prediction: &Tensor,
    target: &Tensor,
    each: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Tensor {
    scored(name, prediction, target, |prediction, mask| {
        let scores = each(prediction)?;
        Ok(match unless_masked(None, mask, &scores)? {
            Some(kept) => internal::sum_over_weights(&kept.select(wide(&scores), 0.0), &kept),
            None => scores.mean(..),
        })
    })
}

/// What `score` computes from the prediction, in at least `f32`, and from its mask, under a name.
#[track_caller]
pub(crate) fn scored(
    name: &str,
    prediction: &Tensor,
    target: &Tensor,
    score: impl FnOnce(&Tensor, Option<&Tensor>) -> Result<Tensor>,
) -> Tensor {
    internal::named(&[prediction, target], name, || {
        let failed = |error: Error| internal::fail(&[prediction, target], error.context(name));
        let (prediction, mask) = internal::split_mask(prediction);
        score(&wide(&prediction), mask.as_ref())
            .unwrap_or_else(|error| wide(&failed(error)).mean(..))
    })
}

/// The targets with 0 in the place of an ignored label, and which of them are kept.
pub(crate) fn unless_ignored(targets: &Tensor, ignored: Option<i32>) -> (Tensor, Option<Tensor>) {
    let kept = ignored.map(|label| targets.not_equal(label));
    (kept.as_ref().map_or_else(|| targets.clone(), |kept| kept.select(targets, 0)), kept)
}

/// Which of these terms are `kept` and are not where a mask is 0, unless all are.
pub(crate) fn unless_masked(
    kept: Option<Tensor>,
    mask: Option<&Tensor>,
    terms: &Tensor,
) -> Result<Option<Tensor>> {
    let counted = mask.map(|mask| spread(&mask.not_equal(0.0), terms.dims())).transpose()?;
    Ok(kept.into_iter().chain(counted).reduce(|kept, counted| kept & counted))
}

/// Sample weights in the shape of the terms, whose first axes they must have.
pub(crate) fn spread(weights: &Tensor, terms: &[usize]) -> Result<Tensor> {
    if weights.rank() == 0 || !terms.starts_with(weights.dims()) {
        let message = format!(
            "the loss has terms of {terms:?}, so the weights must have that shape or its first axes, \
             not {:?}",
            weights.dims()
        );
        return Err(Error::new(ErrorKind::Shape, message));
    }
    let aligned = [weights.dims(), &vec![1; terms.len() - weights.rank()]].concat();
    Ok(weights.reshape(aligned).broadcast_to(terms))
}

/// Refuses probabilities, whose saturation would silently lose the gradient.
pub(crate) fn check_logits(logits: &Tensor) -> Result<()> {
    let Some(function) = final_activation(logits) else { return Ok(()) };
    let message = format!(
        "expected logits, but got the output of a {function}; remove the {function} from the model, \
         and apply it only to predictions"
    );
    Err(Error::new(ErrorKind::Usage, message))
}

/// Refuses logits without an axis of at least two classes.
pub(crate) fn check_classes(logits: &Tensor) -> Result<()> {
    if logits.dims().last().is_some_and(|&classes| classes > 1) {
        return Ok(());
    }
    let message = format!(
        "expected one logit for each of at least two classes, but got {:?}; for a single logit use \
         `binary_cross_entropy` and `binary_accuracy`",
        logits.dims()
    );
    Err(Error::new(ErrorKind::Shape, message))
}

/// The target as floats, if it has the prediction's shape.
pub(crate) fn same_shape(prediction: &Tensor, target: &Tensor) -> Result<Tensor> {
    if prediction.dims() == target.dims() {
        return Ok(wide(target));
    }
    let message = format!(
        "the predictions are {:?}, but the targets are {:?}; give them one shape",
        prediction.dims(),
        target.dims()
    );
    Err(Error::new(ErrorKind::Shape, message))
}

/// [`label_column`], which also takes floats of the scores' shape, such as one-hot labels.
pub(crate) fn class_column(scores: &Tensor, labels: &Tensor) -> Result<Tensor> {
    check_classes(scores)?;
    let is_soft = labels.dtype().is_float() && labels.dims() == scores.dims();
    label_column(scores, &if is_soft { labels.argmax(-1) } else { labels.clone() })
}

/// One `i32` label for each row of the logits, along a last axis of size 1.
pub(crate) fn label_column(logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
    check_classes(logits)?;
    if !matches!(labels.dtype(), DType::I32 | DType::U8) {
        let message = format!(
            "labels must be i32 or u8, not {}; cast them, or give probabilities to `soft_cross_entropy`",
            labels.dtype()
        );
        return Err(Error::new(ErrorKind::DType, message));
    }
    let rows = &logits.dims()[..logits.rank() - 1];
    let column = [rows, &[1]].concat();
    if labels.dims() != rows && labels.dims() != column {
        let message = format!(
            "the logits are {:?}, so the labels must be {rows:?}, not {:?}",
            logits.dims(),
            labels.dims()
        );
        return Err(Error::new(ErrorKind::Shape, message));
    }
    Ok(labels.cast(DType::I32).reshape(column))
}
