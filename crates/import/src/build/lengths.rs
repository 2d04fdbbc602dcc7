//! Lengths that follow from the inputs' sizes. They are known whenever the network is traced.

use bitgrad_autograd::Tensor;

use crate::graph::Length;

pub(super) fn length(length: Length, operands: &[Tensor]) -> i64 {
    match length {
        Length::Fixed(length) => length,
        Length::Operand(at) => operands[at].item::<i32>().into(),
    }
}
