//! Lengths that follow from the inputs' sizes. They are known whenever the network is traced.

use bitgrad_autograd::Tensor;

use crate::graph::Length;

pub(super) fn length(length: Length, operands: &[Tensor]) -> i64 {
    match length {
        Length::Fixed(length) => length,
        Length::Operand(at) => operands[at].item::<i32>().into(),
    }
}

/// All the lengths in these operands.
pub(super) fn joined(operands: &[Tensor]) -> Vec<i32> {
    operands.iter().flat_map(Tensor::to_vec::<i32>).collect()
}

pub(super) fn vector(lengths: Vec<i32>) -> Tensor {
    Tensor::new(&lengths, [lengths.len()]).expect("a vector has its own length")
}
