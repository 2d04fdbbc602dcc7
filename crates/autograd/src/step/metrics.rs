//! What steps have measured.

use std::fmt;
use std::sync::Arc;

use super::ConfusionMatrix;

/// Named means and confusion matrices, over one step or many.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metrics {
    /// Each name with its weighted sum and its weight. The scores of a matrix are among them.
    pub(crate) means: Vec<(Arc<str>, f64, f64)>,
    pub(crate) matrices: Vec<(Arc<str>, ConfusionMatrix)>,
}

impl Metrics {
    /// One mean, or one score of a confusion matrix. A mean of nothing is not reported.
    pub fn get(&self, name: &str) -> Option<f32> {
        self.iter().find(|(own, _)| *own == name).map(|(_, mean)| mean)
    }

    /// Each name and its mean, in the order in which they were first reported.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, f32)> {
        self.means.iter().map(|(name, sum, weight)| (&**name, (sum / weight) as f32))
    }

    /// The counts behind the scores `NAME/iou`, `NAME/precision` and so on.
    pub fn confusion_matrix(&self, name: &str) -> Option<&ConfusionMatrix> {
        self.matrices.iter().find(|(own, _)| **own == *name).map(|(_, matrix)| matrix)
    }

    /// Takes in those of more steps.
    pub fn merge(&mut self, other: &Self) {
        other.means.iter().for_each(|(name, sum, weight)| self.add(name, *sum, *weight));
        // This comes second, since it replaces the scores.
        other.matrices.iter().for_each(|(name, matrix)| self.count(name, matrix));
    }

    pub(crate) fn add(&mut self, name: &Arc<str>, sum: f64, weight: f64) {
        match self.means.iter_mut().find(|entry| entry.0 == *name) {
            Some(entry) => (entry.1, entry.2) = (entry.1 + sum, entry.2 + weight),
            None => self.means.push((name.clone(), sum, weight)),
        }
    }

    /// Adds to a matrix, and computes its scores from all that it has counted.
    pub(crate) fn count(&mut self, name: &Arc<str>, more: &ConfusionMatrix) {
        match self.matrices.iter_mut().find(|(own, _)| own == name) {
            Some((_, matrix)) => matrix.merge(more),
            None => self.matrices.push((name.clone(), more.clone())),
        }
        let scores = self.confusion_matrix(name).and_then(ConfusionMatrix::scores);
        for (score, value) in scores.into_iter().flatten() {
            let new = (format!("{name}/{score}").into(), value, 1.0);
            match self.means.iter_mut().find(|entry| entry.0 == new.0) {
                Some(entry) => *entry = new,
                None => self.means.push(new),
            }
        }
    }
}

/// `loss: 0.4120, accuracy: 0.8410`, to four places unless a precision is given.
impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let places = f.precision().unwrap_or(4);
        self.iter().enumerate().try_for_each(|(position, (name, mean))| {
            write!(f, "{}{name}: {mean:.places$}", if position == 0 { "" } else { ", " })
        })
    }
}
