//! Keras's losses and metrics by name, on an imported model's outputs.

use std::sync::Arc;

use bitgrad::losses::{Loss, mean_absolute_error, mean_squared_error};
use bitgrad::metrics::{accuracy, binary_accuracy, top_k_accuracy};
use bitgrad::{Cx, DType, Error, ErrorKind, Imported, Result, Tensor};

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
    Accuracy,
    TopFive,
    SquaredError,
    AbsoluteError,
}

const METRICS: &[(&str, Metric)] = &[
    ("accuracy", Metric::Accuracy),
    ("sparse_categorical_accuracy", Metric::Accuracy),
    ("categorical_accuracy", Metric::Accuracy),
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
    has_softmax: bool,
    has_sigmoid: bool,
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
    /// and perhaps a weight for each sample.
    pub fn report(&self, cx: &Cx, batch: &[Tensor]) -> Tensor {
        let network = self.imported.without_sigmoid();
        let (inputs, rest) = batch.split_at(network.inputs().len());
        let (targets, weights) = rest.split_at(self.losses.len());
        let mut total = Tensor::from(0.0);
        for (at, logits) in network.call(cx, inputs).into_iter().enumerate() {
            let (name, (kind, weight)) = (&network.outputs()[at], self.losses[at]);
            let output =
                Output::new(logits, network.has_softmax(name), self.imported.has_sigmoid(name));
            let Some(kind) = kind.or_else(|| output.usual_loss(&targets[at])) else {
                let message = format!("{name:?} ends in no softmax or sigmoid, so name its `loss`");
                return cx.fail(Error::new(ErrorKind::Usage, message));
            };
            let target = output.fitted(kind, &targets[at]);
            let loss = output.loss(kind, &target, weights.first());
            let prefix = if self.losses.len() > 1 { format!("{name}_") } else { String::new() };
            if !prefix.is_empty() {
                cx.metric(&format!("{prefix}loss"), &loss);
            }
            let is_regression = matches!(kind, Kind::SquaredError | Kind::AbsoluteError);
            let usual = &METRICS[..usize::from(!is_regression)];
            for &(metric_name, metric) in self.metrics.as_deref().unwrap_or(usual) {
                cx.metric(&format!("{prefix}{metric_name}"), &output.metric(metric, kind, &target));
            }
            total = total + loss * weight;
        }
        cx.metric("loss", &(&total + cx.penalties()));
        total
    }
}

impl Output {
    fn new(logits: Tensor, has_softmax: bool, has_sigmoid: bool) -> Self {
        let values = match () {
            _ if has_softmax => logits.softmax(-1),
            _ if has_sigmoid => logits.sigmoid(),
            _ => logits.clone(),
        };
        Self { logits, values, has_softmax, has_sigmoid }
    }

    /// The loss that leaves no doubt, if there is one.
    fn usual_loss(&self, target: &Tensor) -> Option<Kind> {
        let has_classes = self.logits.shape().last().is_some_and(|&units| units > 1);
        let is_dense = target.shape() == self.logits.shape();
        match () {
            _ if self.has_sigmoid => Some(Kind::Binary),
            _ if self.has_softmax && is_dense => Some(Kind::Categorical),
            _ if self.has_softmax => Some(Kind::SparseCategorical),
            _ => (has_classes && !is_dense && target.dtype() == DType::I32)
                .then_some(Kind::SparseCategorical),
        }
    }

    /// As in Keras, the targets of a single unit need no axis for it.
    fn fitted(&self, kind: Kind, target: &Tensor) -> Tensor {
        match self.logits.shape().split_last() {
            _ if kind == Kind::SparseCategorical => target.clone(),
            Some((1, rows)) if rows == target.shape() => target.cast(DType::F32).unsqueeze(-1),
            _ => target.cast(DType::F32),
        }
    }

    /// A cross-entropy that does not go with the final activation gets probabilities, and refuses them.
    fn loss(&self, kind: Kind, target: &Tensor, weights: Option<&Tensor>) -> Tensor {
        let logits_unless = |mismatch| if mismatch { &self.values } else { &self.logits };
        let (loss, prediction) = match kind {
            Kind::SparseCategorical => (Loss::cross_entropy(), logits_unless(self.has_sigmoid)),
            Kind::Categorical => (Loss::soft_cross_entropy(), logits_unless(self.has_sigmoid)),
            Kind::Binary => (Loss::binary_cross_entropy(), logits_unless(self.has_softmax)),
            Kind::SquaredError => (Loss::mean_squared_error(), &self.values),
            Kind::AbsoluteError => (Loss::mean_absolute_error(), &self.values),
            Kind::SquaredHinge => (Loss::squared_hinge(), &self.values),
        };
        match weights {
            // Keras divides by the number of samples, and not by the sum of their weights.
            Some(weights) => (loss.per_sample(prediction, target) * weights).mean(..),
            None => loss.mean(prediction, target),
        }
    }

    fn metric(&self, metric: Metric, kind: Kind, target: &Tensor) -> Tensor {
        let has_one_unit = self.logits.shape().last() == Some(&1);
        match metric {
            Metric::Accuracy if kind == Kind::Binary || has_one_unit => {
                binary_accuracy(&self.logits, target)
            }
            Metric::Accuracy => accuracy(&self.logits, target),
            Metric::TopFive => top_k_accuracy(&self.logits, target, 5),
            Metric::SquaredError => mean_squared_error(&self.values, target),
            Metric::AbsoluteError => mean_absolute_error(&self.values, target),
        }
    }
}
