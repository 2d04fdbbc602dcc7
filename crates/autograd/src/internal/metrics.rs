//! The sums and counts behind metrics.

use std::sync::Arc;

use crate::{ConfusionMatrix, Cx, Metrics, Tensor};

/// The name, weighted sum and weight of each metric.
pub fn metric_sums(metrics: &Metrics) -> impl Iterator<Item = (&str, f64, f64)> {
    metrics.means.iter().map(|(name, sum, weight)| (&**name, *sum, *weight))
}

/// The inverse of [`metric_sums`]. The names must differ.
pub fn metrics_from_sums(
    sums: impl IntoIterator<Item = (impl Into<Arc<str>>, f64, f64)>,
) -> Metrics {
    let means = sums.into_iter().map(|(name, sum, weight)| (name.into(), sum, weight)).collect();
    Metrics { means, matrices: Vec::new() }
}

/// The name of each confusion matrix, whether it is binary, and its counts.
pub fn metric_counts(metrics: &Metrics) -> impl Iterator<Item = (&str, bool, &[u64])> {
    metrics.matrices.iter().map(|(name, matrix)| (&**name, matrix.parts().1, matrix.parts().0))
}

/// Puts one item of [`metric_counts`] back beside its scores. `None` if the counts are no square.
pub fn restore_counts(
    metrics: &mut Metrics,
    name: &str,
    is_binary: bool,
    counts: Vec<u64>,
) -> Option<()> {
    ConfusionMatrix::new(counts, is_binary)
        .map(|matrix| metrics.matrices.push((name.into(), matrix)))
}

/// Reports `[classes, classes]` counts of `i32`, with a row for each label.
#[track_caller]
pub fn report_confusion_matrix(cx: &Cx, name: &str, counts: &Tensor, is_binary: bool) {
    cx.confusion_matrix(name, counts, is_binary);
}

/// A weighted mean that stays right over ranks and, as a metric, over steps.
#[track_caller]
pub fn sum_over_weights(weighted_terms: &Tensor, weights: &Tensor) -> Tensor {
    weighted_terms.sum_over_weights(weights)
}

/// `value`, which as a metric counts for as much as `mean` does.
pub fn weighing_as(mut value: Tensor, mean: &Tensor) -> Tensor {
    value.mean_weight = mean.mean_weight.filter(|_| mean.live_session().is_some());
    value
}
