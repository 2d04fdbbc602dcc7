//! Keras's losses and metrics by name, on an imported model's outputs.

use std::sync::Arc;

use bitgrad::losses::Loss;
use bitgrad::{Cx, DType, Error, ErrorKind, Imported, Result, Tensor};
use bitgrad_autograd::internal::{Bounds, bounds, sum_over_weights};

/// Keras keeps a probability this far from 0 and 1 where it cannot reach the logit.
const EPSILON: f32 = 1e-7;

/// How far past 0 or 1 a model may nudge its probabilities.
const SLACK: f64 = 1e-3;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    SparseCategorical,
    Categorical,
    Binary,
    SquaredError,
    AbsoluteError,
    SquaredHinge,
}

const LOSSES: &[(&str, Kind)] = &[
    ("sparse_categorical_crossentropy", Kind::SparseCategorical),
    ("categorical_crossentropy", Kind::Categorical),
    ("binary_crossentropy", Kind::Binary),
    ("mean_squared_error", Kind::SquaredError),
    ("mse", Kind::SquaredError),
    ("mean_absolute_error", Kind::AbsoluteError),
    ("mae", Kind::AbsoluteError),
    ("squared_hinge", Kind::SquaredHinge),
];

#[derive(Clone, Copy)]
enum Metric {
    /// One of the next two, by the number of units.
    Accuracy,
    BinaryAccuracy,
    CategoricalAccuracy,
    TopFive,
    SquaredError,
    AbsoluteError,
}

const METRICS: &[(&str, Metric)] = &[
    ("accuracy", Metric::Accuracy),
    ("acc", Metric::Accuracy),
    ("binary_accuracy", Metric::BinaryAccuracy),
    ("sparse_categorical_accuracy", Metric::CategoricalAccuracy),
    ("categorical_accuracy", Metric::CategoricalAccuracy),
    ("top_k_categorical_accuracy", Metric::TopFive),
    ("sparse_top_k_categorical_accuracy", Metric::TopFive),
    ("mean_squared_error", Metric::SquaredError),
    ("mse", Metric::SquaredError),
    ("mean_absolute_error", Metric::AbsoluteError),
    ("mae", Metric::AbsoluteError),
];

fn named<T: Copy>(
    what: &str,
    name: &str,
    known: &[(&'static str, T)],
) -> Result<(&'static str, T)> {
    known.iter().copied().find(|(own, _)| *own == name).ok_or_else(|| {
        let names: Vec<_> = known.iter().map(|(name, _)| name).collect();
        Error::new(
            ErrorKind::Usage,
            format!("there is no {what} {name:?}; the choices are {names:?}"),
        )
    })
}

pub struct Objective {
    imported: Arc<Imported>,
    losses: Vec<(Option<Kind>, f32)>,
    /// `None` for the accuracy of each classifier.
    metrics: Option<Vec<(&'static str, Metric)>>,
}

/// One output, before and after its final softmax or sigmoid.
struct Output {
    logits: Tensor,
    values: Tensor,
    ending: Ending,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Softmax,
    Sigmoid,
    /// Values from 0 to 1 whose logits are out of reach, as behind a `Reshape` or an `Average`, and
    /// the function that they come from.
    Probabilities(Option<&'static str>),
    Other,
}

impl Objective {
    pub fn new(
        imported: Arc<Imported>,
        losses: &[(Option<String>, f32)],
        metrics: Option<&[String]>,
    ) -> Result<Self> {
        let loss = |(name, weight): &(Option<String>, f32)| {
            let kind = name.as_ref().map(|name| named("loss", name, LOSSES)).transpose()?;
            Ok((kind.map(|(_, kind)| kind), *weight))
        };
        let all = |names: &[String]| names.iter().map(|it| named("metric", it, METRICS)).collect();
        let losses = losses.iter().map(loss).collect::<Result<_>>()?;
        Ok(Self { imported, losses, metrics: metrics.map(all).transpose()? })
    }

    /// Reports the metrics, and returns the loss. A batch has the inputs, a target for each output,
    /// and any number of weights.
    pub fn report(&self, cx: &Cx, batch: &[Tensor]) -> Tensor {
        self.total(cx, batch).unwrap_or_else(|error| cx.fail(error))
    }

    fn total(&self, cx: &Cx, batch: &[Tensor]) -> Result<Tensor> {
        let network = self.imported.network();
        let (inputs, rest) = batch.split_at(network.inputs().len());
        let (targets, weights) = rest.split_at(self.losses.len());
        let mut total = Tensor::from(0.0);
        for (at, (logits, mask)) in
            self.imported.call_with_masks(cx, inputs).into_iter().enumerate()
        {
            let (name, (kind, weight)) = (&network.outputs()[at], self.losses[at]);
            let output =
                Output::new(logits, network.has_softmax(name), self.imported.has_sigmoid(name));
            let kind = kind.or_else(|| output.usual_loss(&targets[at])).ok_or_else(|| {
                let message = format!("{name:?} ends in no softmax or sigmoid, so name its `loss`");
                Error::new(ErrorKind::Usage, message)
            })?;
            let target = output.fitted(kind, &targets[at]);
            let loss = output.loss(kind, &target, weights, mask.as_ref())?;
            let prefix = if self.losses.len() > 1 { format!("{name}_") } else { String::new() };
            if !prefix.is_empty() {
                cx.metric(&format!("{prefix}loss"), &loss);
            }
            for &(metric_name, metric) in
                self.metrics.as_deref().unwrap_or(output.usual_metrics(kind))
            {
                let scores = output.scores(metric, kind, &target).cast(DType::F32);
                let (kept, counted) = masked(&scores, mask.as_ref())?;
                cx.metric(&format!("{prefix}{metric_name}"), &sum_over_weights(&kept, &counted));
            }
            total = total + loss * weight;
        }
        cx.metric("loss", &(&total + cx.penalties()));
        Ok(total)
    }
}

impl Output {
    fn new(logits: Tensor, has_softmax: bool, has_sigmoid: bool) -> Self {
        let Bounds { low, high, source, .. } = bounds(&logits);
        let (values, ending) = match () {
            _ if has_softmax => (logits.softmax(-1), Ending::Softmax),
            _ if has_sigmoid => (logits.sigmoid(), Ending::Sigmoid),
            _ if low >= -SLACK && high <= 1.0 + SLACK => {
                (logits.clone(), Ending::Probabilities(source))
            }
            _ => (logits.clone(), Ending::Other),
        };
        Self { logits, values, ending }
    }

    fn has_one_unit(&self) -> bool {
        self.logits.rank() < 2 || self.logits.dim(-1) == 1
    }

    /// The loss that leaves no doubt, if there is one.
    fn usual_loss(&self, target: &Tensor) -> Option<Kind> {
        let is_dense = target.shape() == self.logits.shape();
        match self.ending {
            Ending::Sigmoid | Ending::Probabilities(Some("sigmoid")) => Some(Kind::Binary),
            Ending::Softmax | Ending::Probabilities(Some("softmax")) => {
                Some(if is_dense { Kind::Categorical } else { Kind::SparseCategorical })
            }
            _ => (!self.has_one_unit() && !is_dense && target.dtype() == DType::I32)
                .then_some(Kind::SparseCategorical),
        }
    }

    fn usual_metrics(&self, kind: Kind) -> &'static [(&'static str, Metric)] {
        match kind {
            Kind::SquaredError | Kind::AbsoluteError => &[],
            Kind::Binary if !self.has_one_unit() => &[("binary_accuracy", Metric::BinaryAccuracy)],
            _ => &[("accuracy", Metric::Accuracy)],
        }
    }

    /// As in Keras, a last axis of size 1 may be missing from the targets, or be one too many.
    fn fitted(&self, kind: Kind, target: &Tensor) -> Tensor {
        let (own, given) = (self.logits.shape(), target.shape());
        match kind {
            Kind::SparseCategorical => target.clone(),
            _ if own == [given, &[1]].concat() || given == [own, &[1]].concat() => {
                target.cast(DType::F32).reshape(own)
            }
            _ => target.cast(DType::F32),
        }
    }

    /// What a loss takes. A cross-entropy that does not go with the final activation gets
    /// probabilities, and refuses them.
    fn prediction(&self, kind: Kind) -> Tensor {
        let clipped = || self.values.clamp(EPSILON, 1.0 - EPSILON);
        match (kind, self.ending) {
            (Kind::SparseCategorical | Kind::Categorical, Ending::Softmax)
            | (Kind::Binary, Ending::Sigmoid) => self.logits.clone(),
            (Kind::SparseCategorical | Kind::Categorical, Ending::Probabilities(_)) => {
                clipped().log()
            }
            (Kind::Binary, Ending::Probabilities(_)) => {
                let kept = clipped();
                (&kept + EPSILON).log() - (1.0 - &kept + EPSILON).log()
            }
            _ => self.values.clone(),
        }
    }

    /// Keras divides by the number of terms that are not masked, and not by the sum of their weights.
    fn loss(
        &self,
        kind: Kind,
        target: &Tensor,
        weights: &[Tensor],
        mask: Option<&Tensor>,
    ) -> Result<Tensor> {
        let loss = match kind {
            Kind::SparseCategorical => Loss::cross_entropy(),
            Kind::Categorical => Loss::soft_cross_entropy(),
            Kind::Binary => Loss::binary_cross_entropy(),
            Kind::SquaredError => Loss::mean_squared_error(),
            Kind::AbsoluteError => Loss::mean_absolute_error(),
            Kind::SquaredHinge => Loss::squared_hinge(),
        };
        if weights.is_empty() && mask.is_none() {
            return Ok(loss.mean(&self.prediction(kind), target));
        }
        let mut terms = loss.unreduced(&self.prediction(kind), target);
        for weights in weights {
            terms = spread("the weights", weights, &terms)? * terms;
        }
        let (kept, counted) = masked(&terms, mask)?;
        Ok(kept.sum(..) / counted.sum(..).maximum(1.0))
    }

    /// Those of each row, or of each element.
    fn scores(&self, metric: Metric, kind: Kind, target: &Tensor) -> Tensor {
        let labels = || match kind {
            Kind::SparseCategorical => {
                target.reshape(self.logits.shape().split_last().map_or(&[][..], |(_, rows)| rows))
            }
            _ => target.argmax(-1),
        };
        match metric {
            Metric::Accuracy if self.has_one_unit() => {
                self.scores(Metric::BinaryAccuracy, kind, target)
            }
            Metric::Accuracy | Metric::CategoricalAccuracy => {
                self.logits.argmax(-1).equal(labels())
            }
            Metric::BinaryAccuracy => {
                let are_logits = self.ending == Ending::Other
                    && matches!(kind, Kind::Binary | Kind::SquaredHinge);
                let is_one = self.values.greater(if are_logits { 0.0 } else { 0.5 });
                Loss::mean_absolute_error()
                    .unreduced(&is_one.cast(DType::F32), &target.greater(0.5).cast(DType::F32))
                    .equal(0.0)
            }
            // As in Keras, a tie counts for the label.
            Metric::TopFive => {
                let own = self.logits.take_along_axis(-1, &labels().unsqueeze(-1));
                (!self.logits.less_equal(own)).sum(-1).less(5)
            }
            Metric::SquaredError => Loss::mean_squared_error().unreduced(&self.values, target),
            Metric::AbsoluteError => Loss::mean_absolute_error().unreduced(&self.values, target),
        }
    }
}

/// The terms with 0 for padding, and 1 for each that counts.
fn masked(terms: &Tensor, mask: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
    let Some(mask) = mask else { return Ok((terms.clone(), terms.full_like(1.0))) };
    let counted = spread("the mask", mask, terms)?;
    Ok((counted.not_equal(0.0).select(terms, 0.0), counted))
}

/// Factors in the shape of the terms, whose first axes they must have.
fn spread(what: &str, factors: &Tensor, terms: &Tensor) -> Result<Tensor> {
    let (given, wanted) = (factors.shape(), terms.shape());
    let own = &given[..given.iter().rposition(|&size| size != 1).map_or(0, |last| last + 1)];
    if !wanted.starts_with(own) {
        let message = format!(
            "the loss has terms of {wanted:?}, so {what} must have that shape or its first axes, \
             not {given:?}"
        );
        return Err(Error::new(ErrorKind::Shape, message));
    }
    Ok(factors.reshape([own, &vec![1; wanted.len() - own.len()]].concat()).broadcast_to(wanted))
}
