//! A loss with its options, and the ways in which its terms become one value or one for each sample.

mod terms;

use bitgrad_autograd::internal::{Extents, Requirement, refuse, sum_over_weights};
use bitgrad_autograd::{Error, ErrorKind, Result, Tensor};

use crate::floats::wide;
use crate::targets::{scored, spread};
use terms::{Terms, weighted};

/// One of this module's losses, with class weights, sample weights or an ignored label.
/// The formulas are PyTorch's.
///
/// A loss has a *term* for each row of logits, or for each element where there are no classes. Its
/// mean is that of the whole batch on any number of ranks, and as a metric that of all batches.
/// Where an imported Keras model masks its output, the terms of the padding are ignored.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::losses::*};
/// let loss = Loss::cross_entropy().class_weights([1.0, 3.0]).ignore_label(255);
/// let logits = Tensor::from([[200.0, 0.0], [200.0, 0.0], [0.0, 200.0]]);
/// let labels = Tensor::from([0, 1, 255]);
/// assert_eq!(loss.per_sample(&logits, &labels).to_vec::<f32>(), [0.0, 600.0, 0.0]);
/// assert_eq!(loss.mean(&logits, &labels).item::<f32>(), 150.0);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Loss {
    formula: Formula,
    smoothing: f32,
    class_weights: Option<Vec<f32>>,
    ignored: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Formula {
    CrossEntropy,
    SoftCrossEntropy,
    BinaryCrossEntropy,
    SquaredError,
    AbsoluteError,
    SquaredHinge,
    Distillation { temperature: f32 },
}

impl Loss {
    /// See [`cross_entropy`](crate::losses::cross_entropy).
    pub fn cross_entropy() -> Self {
        Self::of(Formula::CrossEntropy)
    }

    /// See [`soft_cross_entropy`](crate::losses::soft_cross_entropy).
    pub fn soft_cross_entropy() -> Self {
        Self::of(Formula::SoftCrossEntropy)
    }

    /// See [`binary_cross_entropy`](crate::losses::binary_cross_entropy).
    pub fn binary_cross_entropy() -> Self {
        Self::of(Formula::BinaryCrossEntropy)
    }

    /// See [`mean_squared_error`](crate::losses::mean_squared_error).
    pub fn mean_squared_error() -> Self {
        Self::of(Formula::SquaredError)
    }

    /// See [`mean_absolute_error`](crate::losses::mean_absolute_error).
    pub fn mean_absolute_error() -> Self {
        Self::of(Formula::AbsoluteError)
    }

    /// See [`squared_hinge`](crate::losses::squared_hinge).
    pub fn squared_hinge() -> Self {
        Self::of(Formula::SquaredHinge)
    }

    /// See [`distillation`](crate::losses::distillation).
    pub fn distillation(temperature: f32) -> Self {
        Self::of(Formula::Distillation { temperature })
    }

    /// Spreads this share of each target evenly over all classes, in the two softmax cross-entropies.
    pub fn smoothing(self, smoothing: f32) -> Self {
        Self { smoothing, ..self }
    }

    /// Multiplies each class's part in a cross-entropy. The binary one takes two: for 0 and for 1.
    ///
    /// With integer labels, the mean divides by the sum of the labels' weights. Otherwise it divides
    /// by the number of terms, as without weights.
    pub fn class_weights(self, weights: impl Into<Vec<f32>>) -> Self {
        Self { class_weights: Some(weights.into()), ..self }
    }

    /// Leaves out the terms whose target is `label`: they have no gradient, and the mean does not
    /// count them. A loss whose targets are distributions has no labels to ignore.
    pub fn ignore_label(self, label: i32) -> Self {
        Self { ignored: Some(label), ..self }
    }

    /// The mean of the terms. If none of them counts, it is 0.
    #[must_use]
    #[track_caller]
    pub fn mean(&self, predictions: &Tensor, targets: &Tensor) -> Tensor {
        self.reduced(predictions, targets, |Terms { values, weights, .. }| {
            Ok(match weights {
                Some(weights) => sum_over_weights(&values, &weights),
                None => values.mean(..),
            })
        })
    }

    /// [`mean`](Self::mean), in which each term counts by its weight, so that a weight of 2 is the
    /// same as a second copy. `weights` has the terms' first axes: `[batch]` for one a sample, or
    /// `[batch, height, width]` for one a pixel. They get no gradient, and a negative one is an error.
    #[must_use]
    #[track_caller]
    pub fn weighted_mean(
        &self,
        predictions: &Tensor,
        targets: &Tensor,
        weights: &Tensor,
    ) -> Tensor {
        self.reduced(predictions, targets, |terms| {
            let given = spread(&wide(&weights.detach()), terms.values.dims())?;
            refuse(predictions, !given.greater_equal(0.0), Requirement::Weight);
            let weights = terms.weights.map_or_else(|| given.clone(), |own| own * &given);
            Ok(sum_over_weights(&weighted(&terms.values, &given), &weights))
        })
    }

    /// Every term, times its class's weight, and 0 where it is ignored: PyTorch's `reduction="none"`.
    #[must_use]
    #[track_caller]
    pub fn unreduced(&self, predictions: &Tensor, targets: &Tensor) -> Tensor {
        self.reduced(predictions, targets, |terms| Ok(terms.values))
    }

    /// `[batch]`: the mean of each sample's [terms](Self::unreduced) that are not ignored, or 0 if
    /// all are.
    #[must_use]
    #[track_caller]
    pub fn per_sample(&self, predictions: &Tensor, targets: &Tensor) -> Tensor {
        self.reduced(predictions, targets, |Terms { values, kept, .. }| {
            let inner: Vec<usize> = (1..values.rank()).collect();
            Ok(match kept {
                Some(kept) => values.sum(&inner[..]) / wide(&kept).sum(inner).maximum(1.0),
                None => values.mean(inner),
            })
        })
    }

    fn of(formula: Formula) -> Self {
        Self { formula, smoothing: 0.0, class_weights: None, ignored: None }
    }

    #[track_caller]
    fn reduced(
        &self,
        predictions: &Tensor,
        targets: &Tensor,
        reduce: impl FnOnce(Terms) -> Result<Tensor>,
    ) -> Tensor {
        scored(self.formula.name(), predictions, targets, |predictions, mask| {
            self.check().and_then(|()| reduce(self.terms(predictions, targets)?.masked(mask)?))
        })
    }

    /// Refuses an option that the formula lacks, or that is out of range.
    fn check(&self) -> Result<()> {
        use Formula::{BinaryCrossEntropy, CrossEntropy, Distillation, SoftCrossEntropy};
        let Self { formula, smoothing, class_weights, ignored } = self;
        let is_softmax = matches!(formula, CrossEntropy | SoftCrossEntropy);
        let is_odd = |weight: &&f32| !(0.0..f32::INFINITY).contains(*weight);
        let message = if !(0.0..=1.0).contains(smoothing) {
            format!("smoothing must be in [0, 1], not {smoothing}")
        } else if *smoothing != 0.0 && !is_softmax {
            "this loss has no smoothing".into()
        } else if class_weights.is_some() && !is_softmax && *formula != BinaryCrossEntropy {
            "this loss has no class weights; give sample weights to `weighted_mean`".into()
        } else if let Some(weight) = class_weights.iter().flatten().find(is_odd) {
            format!("a class weight must be finite and at least 0, not {weight}")
        } else if ignored.is_some() && matches!(formula, SoftCrossEntropy | Distillation { .. }) {
            "this loss has no labels to ignore; give weights of 0 to `weighted_mean`".into()
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Usage, message))
    }
}

impl Formula {
    fn name(self) -> &'static str {
        match self {
            Self::CrossEntropy => "cross_entropy",
            Self::SoftCrossEntropy => "soft_cross_entropy",
            Self::BinaryCrossEntropy => "binary_cross_entropy",
            Self::SquaredError => "mean_squared_error",
            Self::AbsoluteError => "mean_absolute_error",
            Self::SquaredHinge => "squared_hinge",
            Self::Distillation { .. } => "distillation",
        }
    }
}
