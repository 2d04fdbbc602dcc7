//! What a run returns.

use std::ops::Index;

use super::{ConfusionMatrix, Layout, Memory, Metrics};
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
                Use::Ratio(name) => {
                    let [sum, weight]: [f32; 2] =
                        bytemuck::pod_read_unaligned(memory.results[position].host()?);
                    if weight != 0.0 && (!skipped || sum.is_finite()) {
                        outcome.metrics.add(name, sum.into(), weight.into());
                    }
                }
                Use::Confusion { name, is_binary } => {
                    let cells = memory.results[position].host()?.as_chunks().0.iter();
                    let counts = cells.map(|&cell| u32::from_le_bytes(cell).into()).collect();
                    let matrix = ConfusionMatrix::new(counts, *is_binary);
                    outcome.metrics.count(name, &matrix.expect("a square was reported"));
                }
                Use::Positions | Use::WriteRows(_) => {}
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
