//! Ops that tensors have no public method for.

use bitgrad_ir::{Op, Requirement, Type};

use super::type_of;
use crate::tensor::{Bounds, Content};
use crate::{ConvOptions, DType, Device, Operand, Result, Tensor};

/// Runs one op on a device, outside any step, and returns all its results.
pub fn run_op(device: Device, op: &Op, operands: &[Tensor]) -> Result<Vec<Tensor>> {
    let types: Vec<Type> = operands.iter().map(type_of).collect();
    let stored: Vec<_> = operands.iter().filter_map(Tensor::storage).collect();
    let results = std::iter::zip(op.infer(&types)?, device.run(op, &types, &stored)?);
    Ok(results.map(|(ty, bytes)| Tensor::from_parts(ty, Content::Stored(bytes), device)).collect())
}

/// `logits.log_softmax(-1).take_along_axis(-1, indices)`, without making the others.
#[track_caller]
pub fn log_softmax_at(logits: &Tensor, indices: &Tensor) -> Tensor {
    logits.log_softmax_at(indices)
}

/// [`Tensor::max_pool`], with any padding.
#[track_caller]
pub fn max_pool_over(x: &Tensor, window: bitgrad_ir::Window) -> Tensor {
    x.max_pool_over(window)
}

/// [`Tensor::matmul`], as [`with_sums_in`] says.
#[track_caller]
pub fn matmul_in(a: &Tensor, b: &Tensor, dtype: Option<DType>) -> Tensor {
    a.matmul_in(b, dtype)
}

/// [`matmul_in`] of one matrix and the transpose of another, which is read as it lies.
#[track_caller]
pub fn matmul_transposed_in(a: &Tensor, b: &Tensor, dtype: Option<DType>) -> Tensor {
    a.matmul_transposed_in(b, dtype)
}

/// The options with more padding, before and after each spatial axis.
pub fn with_explicit_padding(mut options: ConvOptions, padding: &[(usize, usize)]) -> ConvOptions {
    options.explicit_padding = padding.into();
    options
}

/// The options with the type that the sums are to have. They are cast to it and not rounded to the
/// factors' type, and the parts of a sum of codes that is too long for one op are added in it.
pub fn with_sums_in(mut options: ConvOptions, dtype: Option<DType>) -> ConvOptions {
    options.sums = dtype;
    options
}

/// The tensor that an operand is, or else its number.
pub fn tensor_or_number(operand: impl Operand) -> Result<Tensor, f64> {
    operand.into_argument().tensor_or_number()
}

/// What is known of a tensor's values.
pub fn bounds(tensor: &Tensor) -> Bounds {
    Bounds::of(tensor)
}

/// The tensor with other [`bounds`], which ops on it then carry forward.
pub fn with_bounds(mut tensor: Tensor, bounds: Bounds) -> Tensor {
    tensor.bounds = bounds.into();
    tensor
}

/// Fails the step of `beside`, when it runs, if any of these conditions is true.
#[track_caller]
pub fn refuse(beside: &Tensor, violations: Tensor, requirement: Requirement) {
    let session = beside.live_session().or(violations.live_session()).cloned();
    violations.in_session(session).refuse(requirement);
}
