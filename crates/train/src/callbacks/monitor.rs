use bitgrad_autograd::{Error, ErrorKind, Metrics, Result};

use crate::History;

/// A metric, and which way is better.
#[derive(Clone, Debug)]
pub struct Monitor {
    name: String,
    /// 1 if higher is better, and -1 if lower is.
    direction: f32,
    min_delta: f32,
}

impl Monitor {
    /// Lower is better, as for `val_loss`.
    pub fn min(name: &str) -> Self {
        Self { name: name.into(), direction: -1.0, min_delta: 0.0 }
    }

    /// Higher is better, as for `val_accuracy`.
    pub fn max(name: &str) -> Self {
        Self { direction: 1.0, ..Self::min(name) }
    }

    /// An epoch is better than the best before it only if it is so by more than this.
    #[must_use]
    pub fn min_delta(self, min_delta: f32) -> Self {
        Self { min_delta: min_delta.abs(), ..self }
    }

    /// The position of the best epoch in [`History::epochs`]. One whose value is not finite never is.
    ///
    /// # Errors
    /// If the last epoch did not report the metric.
    pub fn best_epoch(&self, history: &History) -> Result<Option<usize>> {
        let mut best = Best::default();
        best.update(self, history)?;
        Ok(best.epoch())
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// The metric, with the sign that makes higher better, if it is finite.
    pub(super) fn score(&self, metrics: &Metrics) -> Option<f32> {
        Some(metrics.get(&self.name).filter(|value| value.is_finite())? * self.direction)
    }

    pub(super) fn beats(&self, score: f32, best: Option<f32>) -> bool {
        best.is_none_or(|best| score > best + self.min_delta)
    }
}

/// The best epoch of a history that grows, found by looking at each epoch once.
#[derive(Clone, Debug, Default)]
pub(super) struct Best {
    seen: usize,
    /// Its position and score.
    pub found: Option<(usize, f32)>,
}

impl Best {
    /// Takes in the epoch that has just ended. Given any other history, it starts over.
    pub fn update(&mut self, monitor: &Monitor, history: &History) -> Result<()> {
        if !history.is_empty() && history.last(&monitor.name).is_none() {
            let (name, names) = (&monitor.name, history.names());
            let message = format!("there is no metric `{name}` to monitor, only {names:?}");
            return Err(Error::new(ErrorKind::Usage, message));
        }
        if history.len() != self.seen + 1 {
            *self = Self::default();
        }
        for (epoch, metrics) in (self.seen..).zip(&history.epochs()[self.seen..]) {
            let best = self.found.map(|(_, score)| score);
            if let Some(score) = monitor.score(metrics).filter(|&score| monitor.beats(score, best))
            {
                self.found = Some((epoch, score));
            }
        }
        self.seen = history.len();
        Ok(())
    }

    pub fn epoch(&self) -> Option<usize> {
        self.found.map(|(epoch, _)| epoch)
    }

    /// Whether the best epoch is the last, and no step has been taken since.
    pub fn is_now(&self, history: &History) -> bool {
        self.epoch().is_some_and(|best| best + 1 == history.len()) && history.batches_done() == 0
    }
}

#[cfg(test)]
mod tests {
    use bitgrad_autograd::internal::metrics_from_sums;

    use super::*;

    #[test]
    fn no_epoch_is_looked_at_twice() -> Result<()> {
        let loss = |value| metrics_from_sums([("loss", value, 1.0)]);
        let (monitor, mut best, mut history) =
            (Monitor::min("loss"), Best::default(), History::default());
        for value in [3.0, 1.0, 2.0, 4.0] {
            // A second look at an earlier epoch would find this.
            history.epochs.fill(loss(0.0));
            history.epochs.push(loss(value));
            best.update(&monitor, &history)?;
        }
        assert_eq!(best.found, Some((1, -1.0)));
        Ok(())
    }
}
