//! The formulas.

use bitgrad_autograd::internal::{Extents, Requirement, log_softmax_at, refuse};
use bitgrad_autograd::{Error, ErrorKind, Keep, Result, Tensor};

use super::{Formula, Loss};
use crate::floats::wide;
use crate::targets::{
    check_classes, check_logits, label_column, same_shape, unless_ignored, unless_masked,
};

/// A loss before it is reduced. The tensors have one shape.
pub struct Terms {
    /// They include the class weights, and are 0 where ignored.
    pub values: Tensor,
    /// What each adds to the divisor of the mean, unless that is 1 for all.
    pub weights: Option<Tensor>,
    /// Which are not ignored, unless all are kept.
    pub kept: Option<Tensor>,
}

impl Terms {
    fn new(values: Tensor, kept: Option<Tensor>) -> Self {
        Self { values: zero_unless(kept.as_ref(), &values), weights: kept.as_ref().map(wide), kept }
    }

    /// Also ignores the terms where a mask is 0.
    pub fn masked(self, mask: Option<&Tensor>) -> Result<Self> {
        if mask.is_none() {
            return Ok(self);
        }
        let kept = unless_masked(self.kept, mask, &self.values)?;
        let weights = self.weights.map(|weights| zero_unless(kept.as_ref(), &weights));
        let terms = Self::new(self.values, kept);
        Ok(Self { weights: weights.or(terms.weights), ..terms })
    }
}

impl Loss {
    pub(super) fn terms(&self, y: &Tensor, targets: &Tensor) -> Result<Terms> {
        if !matches!(self.formula, Formula::SquaredError | Formula::AbsoluteError) {
            check_logits(y)?;
        }
        match self.formula {
            Formula::CrossEntropy => self.of_labels(y, targets),
            Formula::SoftCrossEntropy => self.of_probabilities(y, targets),
            Formula::BinaryCrossEntropy => {
                let weights = self.weights_of(2)?;
                self.of_elements(y, targets, |y, targets| binary(y, targets, weights))
            }
            Formula::SquaredError => self.of_elements(y, targets, |y, t| (y - t).square()),
            Formula::AbsoluteError => self.of_elements(y, targets, |y, t| (y - t).abs()),
            Formula::SquaredHinge => self.of_elements(y, targets, |y, targets| {
                (1.0 - y * targets.equal(0.0).select(-1.0, targets)).relu().square()
            }),
            Formula::Distillation { temperature } => {
                Ok(Terms::new(divergence(y, targets, temperature)?, None))
            }
        }
    }

    fn of_labels(&self, logits: &Tensor, labels: &Tensor) -> Result<Terms> {
        let (labels, kept) = unless_ignored(&label_column(logits, labels)?, self.ignored);
        let class_weights = self.weight_vector(logits)?;
        let logits = zero_unless(kept.as_ref(), logits);
        // Only smoothing needs the other classes' log-probabilities.
        let log_p = (self.smoothing != 0.0).then(|| logits.log_softmax(-1));
        let own_weights = class_weights.as_ref().map(|weights| weights.gather(0, &labels));
        let expected = match &log_p {
            Some(log_p) => log_p.take_along_axis(-1, &labels),
            None => log_softmax_at(&logits, &labels),
        };
        let expected = own_weights.iter().fold(expected, |log_p, own| weighted(&log_p, own));
        let values = match &log_p {
            Some(log_p) => self.smoothed(&expected, log_p, class_weights.as_ref()),
            None => -expected,
        };
        let mut terms = Terms::new(values.squeeze(-1), kept.map(|kept| kept.squeeze(-1)));
        if let Some(own) = own_weights {
            terms.weights = Some(zero_unless(terms.kept.as_ref(), &own.squeeze(-1)));
        }
        Ok(terms)
    }

    fn of_probabilities(&self, logits: &Tensor, probabilities: &Tensor) -> Result<Terms> {
        check_classes(logits)?;
        let (targets, class_weights) =
            (same_shape(logits, probabilities)?, self.weight_vector(logits)?);
        // Above 1, a target may carry its class's weight.
        refuse(logits, targets.less(0.0), Requirement::Probability);
        let targets = class_weights.iter().fold(targets, |targets, weights| targets * weights);
        let log_p = logits.log_softmax(-1);
        let expected = weighted(&log_p, &targets).sum(Keep(-1));
        Ok(Terms::new(self.smoothed(&expected, &log_p, class_weights.as_ref()).squeeze(-1), None))
    }

    fn of_elements(
        &self,
        y: &Tensor,
        targets: &Tensor,
        formula: impl FnOnce(&Tensor, &Tensor) -> Tensor,
    ) -> Result<Terms> {
        let (targets, kept) = unless_ignored(&same_shape(y, targets)?, self.ignored);
        Ok(Terms::new(formula(&zero_unless(kept.as_ref(), y), &targets), kept))
    }

    /// Each row's loss, from its target's expected log-probability.
    fn smoothed(&self, expected: &Tensor, log_p: &Tensor, weights: Option<&Tensor>) -> Tensor {
        if self.smoothing == 0.0 {
            return -expected;
        }
        let is_open = log_p.not_equal(f32::NEG_INFINITY);
        let open = weights.iter().fold(is_open.select(log_p, 0.0), |open, &weights| open * weights);
        let mean = open.sum(Keep(-1)) / is_open.sum(Keep(-1));
        expected * (self.smoothing - 1.0) - mean * self.smoothing
    }

    fn weights_of(&self, classes: usize) -> Result<Option<&[f32]>> {
        match self.class_weights.as_deref() {
            Some(weights) if weights.len() != classes => {
                let message = format!("there are {classes} classes, but {} weights", weights.len());
                Err(Error::new(ErrorKind::Shape, message))
            }
            weights => Ok(weights),
        }
    }

    fn weight_vector(&self, logits: &Tensor) -> Result<Option<Tensor>> {
        let weights = self.weights_of(logits.extent(-1))?;
        weights.map(|weights| Tensor::new(weights, [weights.len()])).transpose()
    }
}

/// The product, in which a weight of 0 cancels even an infinite value, as in `0 log 0`.
pub fn weighted(values: &Tensor, weights: &Tensor) -> Tensor {
    unless_impossible(values, weights) * weights
}

fn unless_impossible(values: &Tensor, weights: &Tensor) -> Tensor {
    (values.abs().equal(f32::INFINITY) & weights.equal(0.0)).select(0.0, values)
}

/// On a prediction, this keeps what is infinite in an ignored place out of the gradient.
fn zero_unless(kept: Option<&Tensor>, values: &Tensor) -> Tensor {
    kept.map_or_else(|| values.clone(), |kept| kept.select(values, 0.0))
}

fn binary(logits: &Tensor, targets: &Tensor, class_weights: Option<&[f32]>) -> Tensor {
    refuse(logits, targets.less(0.0) | targets.greater(1.0), Requirement::Probability);
    // An infinite logit that is right costs nothing, where the formula would give NaN.
    let is_settled = (logits.equal(f32::NEG_INFINITY) & targets.equal(0.0))
        | (logits.equal(f32::INFINITY) & targets.equal(1.0));
    let logits = is_settled.select(0.0, logits);
    let values = match class_weights {
        Some(weights) => {
            weighted(&logits.softplus(), &((1.0 - targets) * weights[0]))
                + weighted(&(-&logits).softplus(), &(targets * weights[1]))
        }
        None => logits.softplus() - logits * targets,
    };
    is_settled.select(0.0, values)
}

fn divergence(student: &Tensor, teacher: &Tensor, temperature: f32) -> Result<Tensor> {
    if !(temperature > 0.0 && temperature.is_finite()) {
        let message = format!("the temperature must be positive, not {temperature}");
        return Err(Error::new(ErrorKind::Usage, message));
    }
    check_logits(teacher).and(check_classes(student))?;
    let log_q = (student / temperature).log_softmax(-1);
    let log_p = (same_shape(student, teacher)?.detach() / temperature).log_softmax(-1);
    let p = log_p.exp();
    let log_ratios = unless_impossible(&log_p, &p) - unless_impossible(&log_q, &p);
    Ok((p * log_ratios).sum(-1) * (temperature * temperature))
}
