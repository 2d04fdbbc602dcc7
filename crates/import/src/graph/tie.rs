//! Weights that a file stores once, and that several layers read.

use bitgrad_autograd::Tensor;

use super::op::Movement;

/// It becomes one variable, so that training keeps the layers tied.
#[derive(Clone)]
pub(crate) struct Tie {
    /// As the file has it.
    pub value: Tensor,
    pub uses: Vec<TiedWeight>,
}

#[derive(Clone)]
pub(crate) struct TiedWeight {
    pub layer: usize,
    /// Its place among the layer's weights.
    pub place: usize,
    /// What makes it of the stored tensor, but for a last reshape: ops with their further operands.
    pub moves: Vec<(Movement, Vec<Tensor>)>,
}
