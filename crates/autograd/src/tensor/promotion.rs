//! The dtype in which operands of different dtypes meet.

use bitgrad_ir::{Binary, Op, Repr, narrow_integers};
use half::{bf16, f16};

use super::arguments::Argument;
use crate::apply::apply;
use crate::{DType, Tensor};

/// The type that holds the values of both, up to the rounding of large integers to `F32`.
fn wider(a: DType, b: DType) -> DType {
    use Repr::{BF16, Bit, Bool, F16, F32, F64, I32};
    match (Repr::of(a), Repr::of(b)) {
        _ if a == b => a,
        (Bool, other) | (other, Bool) => other.dtype(),
        (narrow_integers!(), narrow_integers!()) => DType::I32,
        (narrow_integers!(), other) | (other, narrow_integers!()) => other.dtype(),
        (F64, _) | (_, F64) => DType::F64,
        (F32 | F16 | BF16 | I32 | Bit, F32 | F16 | BF16 | I32 | Bit) => DType::F32,
    }
}

/// Packed signs have no say: products take them as they are, and other ops refuse them.
pub(super) fn common(tensors: &[&Tensor]) -> DType {
    let dtypes = tensors.iter().map(|tensor| tensor.dtype()).filter(|&dtype| dtype != DType::Bit);
    dtypes.reduce(wider).unwrap_or(DType::Bit)
}

/// The float type that holds all these tensors; `F32` if none is a float.
pub(super) fn common_float(tensors: &[&Tensor]) -> DType {
    Some(common(tensors)).filter(|dtype| dtype.is_float()).unwrap_or(DType::F32)
}

/// Applies an op after widening its operands to one type. That lets one text serve every
/// precision, with `f32` parameters beside half-precision activations.
#[track_caller]
pub(super) fn apply_promoted(op: Op, operands: &[&Tensor]) -> Tensor {
    let dtype = common(operands);
    let mut promoted = Vec::with_capacity(operands.len());
    for operand in operands {
        promoted.push(operand.unless_bits(dtype));
    }
    apply(op, &promoted.iter().collect::<Vec<_>>())
}

/// The type in which to compare two arguments, or to choose between them.
pub(super) fn of_choice(a: &Argument, b: &Argument) -> DType {
    let (dtype, number, is_float) = match (a, b) {
        (Argument::Tensor(a), Argument::Tensor(b)) => return common(&[a, b]),
        (Argument::Tensor(tensor), &Argument::Number { value, is_float })
        | (&Argument::Number { value, is_float }, Argument::Tensor(tensor)) => {
            (tensor.dtype(), value, is_float)
        }
        _ => return DType::F32,
    };
    let is_normal_f16 = f16::from_f64(number).is_normal() || !(number as f32).is_normal();
    match Repr::of(dtype) {
        Repr::F16 if !is_normal_f16 => DType::F32,
        Repr::I32 | narrow_integers!() | Repr::Bool if is_float => DType::F32,
        narrow_integers!() | Repr::Bool if !holds(dtype, number) => DType::I32,
        Repr::F32 | Repr::F16 | Repr::BF16 | Repr::F64 => dtype,
        Repr::I32 | narrow_integers!() | Repr::Bool | Repr::Bit => dtype,
    }
}

/// The type in which to compute `function`, and the type to which its result is then rounded.
pub(super) fn of_function(function: Binary, a: &Argument, b: &Argument) -> (DType, Option<DType>) {
    let beside_number = match (a, b) {
        (Argument::Tensor(tensor), &Argument::Number { value, .. })
        | (&Argument::Number { value, .. }, Argument::Tensor(tensor)) => {
            Some((tensor.dtype(), value))
        }
        _ => None,
    };
    match (beside_number, of_choice(a, b)) {
        // `F32` would confuse neighbouring integers.
        (Some((DType::I32, number)), _)
            if function.is_comparison() && holds(DType::I32, number) =>
        {
            (DType::I32, None)
        }
        (_, dtype) if !function.is_arithmetic() => (dtype, None),
        // Only the result is rounded, and never the number.
        (Some((half @ (DType::F16 | DType::BF16), number)), _) => {
            (if holds(half, number) { half } else { DType::F32 }, Some(half))
        }
        (_, dtype) if !dtype.is_float() && dtype != DType::Bit => {
            (if function == Binary::Div { DType::F32 } else { DType::I32 }, None)
        }
        (_, dtype) => (dtype, None),
    }
}

/// The value of a float type that is nearest to `number`.
pub(super) fn rounded(dtype: DType, number: f64) -> f64 {
    match Repr::of(dtype) {
        Repr::F32 => f64::from(number as f32),
        Repr::F16 => f16::from_f64(number).into(),
        Repr::BF16 => bf16::from_f64(number).into(),
        Repr::F64 | Repr::I32 | narrow_integers!() | Repr::Bool | Repr::Bit => number,
    }
}

/// Whether `number` is exactly one of the type's values.
pub(super) fn holds(dtype: DType, number: f64) -> bool {
    match Repr::of(dtype) {
        Repr::I32 => f64::from(number as i32) == number,
        narrow_integers!() => {
            holds(DType::I32, number)
                && dtype.codes().is_some_and(|codes| codes.contains(&(number as i32)))
        }
        Repr::Bool => number == 0.0 || number == 1.0,
        Repr::Bit => number.abs() == 1.0,
        Repr::F32 | Repr::F16 | Repr::BF16 | Repr::F64 => rounded(dtype, number) == number,
    }
}
