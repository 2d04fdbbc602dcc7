//! The metrics that follow from counts of labels against predictions.

use bitgrad_autograd::internal::{
    Extents, Requirement, refuse, report_confusion_matrix, split_mask,
};
use bitgrad_autograd::{Cx, DType, Error, ErrorKind, Result, Tensor};

use crate::floats::wide;
use crate::targets::{check_logits, class_column, same_shape, unless_ignored, unless_masked};

/// A matrix of so many has 16 million cells, which each step brings to the host.
const MAX_CLASSES: usize = 4096;

/// Counts labels against predictions, for the metrics `NAME/accuracy`, `NAME/iou`, `NAME/precision`
/// and `NAME/recall`, and for [`Metrics::confusion_matrix`](bitgrad_autograd::Metrics::confusion_matrix).
///
/// Counts add up over batches and ranks, and the scores follow from the totals. They are
/// scikit-learn's `macro` averages: means over the classes that were labelled or predicted, in which
/// a score that would divide by 0 counts as 0.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::metrics::*};
/// let mut step = Step::eval(|cx, [scores, labels]| {
///     Confusion::new().ignore_label(255).report(cx, "pixels", scores, labels);
///     []
/// });
/// let scores = Tensor::from([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0], [0.0, 1.0]]);
/// let outcome = step.run(&Vars::new(Device::best(), 0), &[scores, Tensor::from([0, 1, 1, 255])])?;
/// assert_eq!(outcome.metrics().get("pixels/iou"), Some(0.5));
/// let matrix = outcome.metrics().confusion_matrix("pixels").unwrap();
/// assert_eq!(matrix.recall(), [Some(1.0), Some(0.5)]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Confusion {
    is_binary: bool,
    ignored: Option<i32>,
}

impl Confusion {
    /// For `[.., classes]` scores of at most 4,096 classes, with labels as for
    /// [`accuracy`](crate::metrics::accuracy). A NaN among a row's scores makes it wrong.
    pub fn new() -> Self {
        Self::default()
    }

    /// For logits and targets in `[0, 1]`, as in [`binary_accuracy`](crate::metrics::binary_accuracy).
    /// IoU, precision and recall are those of class 1.
    pub fn binary() -> Self {
        Self { is_binary: true, ignored: None }
    }

    /// Does not count the places whose label is this one.
    pub fn ignore_label(self, label: i32) -> Self {
        Self { ignored: Some(label), ..self }
    }

    /// Counts one batch, in a step of your own. A `Trainer` has `confusion`.
    #[track_caller]
    pub fn report(&self, cx: &Cx, name: &str, scores: &Tensor, labels: &Tensor) {
        let (scores, mask) = split_mask(scores);
        cx.named(name, || match self.counts(&wide(&scores.detach()), labels, mask.as_ref()) {
            Ok(counts) => report_confusion_matrix(cx, name, &counts, self.is_binary),
            Err(error) => drop(cx.fail(error)),
        });
    }

    fn counts(&self, scores: &Tensor, labels: &Tensor, mask: Option<&Tensor>) -> Result<Tensor> {
        if self.is_binary {
            check_logits(scores)?;
            let (targets, kept) = unless_ignored(&same_shape(scores, labels)?, self.ignored);
            let kept = unless_masked(kept, mask, &targets)?;
            refuse(scores, targets.less(0.0) | targets.greater(1.0), Requirement::Probability);
            let [labels, predictions] =
                [targets.greater(0.5), scores.greater(0.0)].map(|is_one| is_one.cast(DType::I32));
            return Ok(tally(2, &labels, &predictions, &scores.not_equal(scores), kept));
        }
        let (labels, kept) = unless_ignored(&class_column(scores, labels)?, self.ignored);
        let kept = unless_masked(kept, mask, &labels)?;
        let classes = scores.extent(-1);
        if classes > MAX_CLASSES {
            let message =
                format!("a confusion matrix has at most {MAX_CLASSES} classes, not {classes}");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let has_nan = wide(&scores.not_equal(scores)).max(-1).greater(0.0).unsqueeze(-1);
        Ok(tally(classes, &labels, &scores.argmax(-1).unsqueeze(-1), &has_nan, kept))
    }
}

/// `[classes, classes]`, from tensors of one shape.
fn tally(
    classes: usize,
    labels: &Tensor,
    predictions: &Tensor,
    has_nan: &Tensor,
    kept: Option<Tensor>,
) -> Tensor {
    let predictions = has_nan.select(labels.equal(0).cast(DType::I32), predictions);
    // Unlike a product, the lookup names a label that is out of range.
    let row_starts = (Tensor::arange(classes) * classes as i32).gather(0, labels);
    let flat = |tensor: Tensor| tensor.reshape([labels.elements()]);
    let ones = kept.map_or_else(|| labels.full_like(1), |kept| kept.cast(DType::I32));
    let counts = flat(ones).scatter_add(0, &flat(row_starts + predictions), classes * classes);
    counts.reshape([classes, classes])
}
