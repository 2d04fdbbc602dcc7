//! Follows probabilities from a softmax or a sigmoid to the loss that must refuse them.

use bitgrad_autograd::Tensor;
use bitgrad_autograd::internal::{Bounds, bounds, with_bounds};

/// How far past 0 or 1 probabilities may be nudged, as by an epsilon, and still count as such.
const SLACK: f64 = 1e-3;

/// The function that made a tensor's values probabilities, such as `softmax`, if they still are.
pub fn final_activation(tensor: &Tensor) -> Option<&'static str> {
    let Bounds { low, high, source, .. } = bounds(tensor);
    source.filter(|_| low >= -SLACK && high <= 1.0 + SLACK)
}

/// Says that a function, if there is one, has made these floats probabilities.
pub fn mark_probabilities(tensor: Tensor, activation: Option<&'static str>) -> Tensor {
    match activation.filter(|_| tensor.dtype().is_float()) {
        Some(activation) => with_bounds(tensor, Bounds::range_of(activation, 0.0, 1.0)),
        None => tensor,
    }
}
