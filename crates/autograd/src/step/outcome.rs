//! What a run returns.

use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use super::{Layout, Memory};
use crate::cx::Use;
use crate::{Device, Result, Tensor};

/// The result of one run of a [`Step`](crate::Step). Indexing gives the tensors that it returned.
#[derive(Clone, Debug)]
pub struct Outcome {
    outputs: Vec<Tensor>,
    metrics: Metrics,
    skipped: bool,
    pub(super) loss_scale: Option<f32>,
}

impl Outcome {
    /// The tensors that the step returned. Later runs do not overwrite them.
    pub fn outputs(&self) -> &[Tensor] {
        &self.outputs
    }

    /// [`outputs`](Self::outputs), by value.
    pub fn into_outputs(self) -> Vec<Tensor> {
        self.outputs
    }

    /// What the step reported with [`Cx::metric`](crate::Cx::metric). A skipped step leaves out
    /// flip ratios and values that are not finite.
    pub fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    /// Whether scaled gradients overflowed, so that only the loss scale and counters changed.
    pub fn skipped(&self) -> bool {
        self.skipped
    }

    /// The loss scale that the next step will use, if this one scaled its loss.
    pub fn loss_scale(&self) -> Option<f32> {
        self.loss_scale
    }

    /// Collects a run's results, and calls the inspections.
    pub(super) fn collect(layout: &Layout, memory: &Memory, device: Device) -> Result<Self> {
        let skipped = layout.is_skipped(memory)?;
        let mut outcome =
            Self { outputs: Vec::new(), metrics: Metrics::default(), skipped, loss_scale: None };
        for (position, (purpose, &ty)) in layout.uses.iter().zip(&layout.types).enumerate() {
            match purpose {
                Use::Output => outcome.outputs.push(memory.result(position, ty, device)),
                Use::Inspect(look) => look(&memory.result(position, ty, device)),
                Use::Metric { name, weight, of_update } => {
                    let (mean, weight) = (f64::from(memory.number(position)?), *weight as f64);
                    if weight > 0.0 && (!skipped || (mean.is_finite() && !of_update)) {
                        outcome.metrics.add(name, mean * weight, weight);
                    }
                }
                Use::Write(_) | Use::Status | Use::Drew | Use::Scaled => {}
            }
        }
        Ok(outcome)
    }
}

impl Index<usize> for Outcome {
    type Output = Tensor;

    #[track_caller]
    fn index(&self, position: usize) -> &Tensor {
        &self.outputs[position]
    }
}

/// Named means over one step or many, each weighted by batch size.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metrics(pub(crate) Vec<(Arc<str>, f64, f64)>);

impl Metrics {
    /// One mean.
    pub fn get(&self, name: &str) -> Option<f32> {
        self.iter().find(|(own, _)| *own == name).map(|(_, mean)| mean)
    }

    /// Each name and its mean, in the order in which they were first reported.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, f32)> {
        self.0.iter().map(|(name, sum, weight)| (&**name, (sum / weight) as f32))
    }

    /// Takes in those of more steps.
    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(name, sum, weight)| self.add(name, *sum, *weight));
    }

    pub(crate) fn add(&mut self, name: &Arc<str>, sum: f64, weight: f64) {
        match self.0.iter_mut().find(|entry| entry.0 == *name) {
            Some(entry) => (entry.1, entry.2) = (entry.1 + sum, entry.2 + weight),
            None => self.0.push((name.clone(), sum, weight)),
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
