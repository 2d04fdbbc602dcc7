//! The float types that layers compute in.

use bitgrad_autograd::{Cx, DType, Tensor};

/// `x` as floats, without rounding: it may hold integer sums that half precision cannot.
#[track_caller]
pub fn floats(cx: &Cx, x: &Tensor) -> Tensor {
    if x.dtype().is_float() && cx.dtype() != DType::F64 { x.clone() } else { x.cast(cx.dtype()) }
}

/// `x` in at least `f32`.
#[track_caller]
pub fn wide(x: &Tensor) -> Tensor {
    if x.dtype() == DType::F64 { x.clone() } else { x.cast(DType::F32) }
}
