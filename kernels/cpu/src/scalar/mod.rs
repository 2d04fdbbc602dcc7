//! What each instruction does to one element. Every kernel must give these bits.
//!
//! An `f64` holds any element of any type exactly, so it stands for all of them here.

pub(crate) mod element;
pub(crate) mod math;
pub(crate) mod philox;

use bitgrad_ir::{Binary, DType, Instruction, Register, Repr, Unary, narrow_integers};
use half::{bf16, f16};

/// The result, of type `dtype`, of an instruction whose operands are `register(..)`.
pub(crate) fn evaluate(
    instruction: Instruction,
    dtype: DType,
    register: impl Fn(Register) -> f64,
) -> f64 {
    match instruction {
        Instruction::Unary(f, a) => unary(f, dtype, register(a)),
        Instruction::Binary(f, a, b) => binary(f, dtype, register(a), register(b)),
        Instruction::Select(condition, a, b) => {
            register(if register(condition) != 0.0 { a } else { b })
        }
        Instruction::Cast(_, a) => cast(dtype, register(a)),
    }
}

/// The element of `dtype` that a cast makes of `x`.
#[inline]
pub(crate) fn cast(dtype: DType, x: f64) -> f64 {
    match Repr::of(dtype) {
        Repr::F64 => x,
        Repr::F32 => f64::from(x as f32),
        Repr::F16 => f16::from_f32(narrow_to_odd(x)).to_f32().into(),
        Repr::BF16 => bf16::from_f32(narrow_to_odd(x)).to_f32().into(),
        Repr::I32 => f64::from(x as i32),
        narrow_integers!() => {
            let [low, high] = limits(dtype);
            f64::from((x as i32).max(low.into()).min(high.into()))
        }
        Repr::Bool => f64::from(x != 0.0),
        Repr::Bit if x < 0.0 => -1.0,
        Repr::Bit => 1.0,
    }
}

/// The least and the greatest value of a narrow integer type.
pub(crate) fn limits(dtype: DType) -> [i16; 2] {
    dtype.codes().map_or([0; 2], |codes| [*codes.start() as i16, *codes.end() as i16])
}

/// The odd one of the neighbours of an inexact `x`, from which a second rounding is still right.
fn narrow_to_odd(x: f64) -> f32 {
    let nearest = x as f32;
    if f64::from(nearest) == x || x.is_nan() {
        return nearest;
    }
    let toward_zero = nearest.to_bits() - u32::from(f64::from(nearest).abs() > x.abs());
    f32::from_bits(toward_zero | 1)
}

/// Half-precision arithmetic is `f32` arithmetic, rounded once more.
fn rounded(dtype: DType, x: f64) -> f64 {
    if dtype == DType::F64 { x } else { cast(dtype, cast(DType::F32, x)) }
}

fn unary(f: Unary, dtype: DType, x: f64) -> f64 {
    match Repr::of(dtype) {
        Repr::F64 => math::of_double(f, x),
        Repr::F32 | Repr::F16 | Repr::BF16 => {
            let mut value = [x as f32];
            math::of_singles(f, core::slice::from_mut(&mut value));
            cast(dtype, value[0].into())
        }
        Repr::I32 => {
            let mut value = [x as i32];
            math::of_integers(f, &mut value);
            value[0].into()
        }
        narrow_integers!() | Repr::Bool | Repr::Bit => {
            unreachable!("the shape rule refuses {dtype}")
        }
    }
}

/// `f(a, b)`, for a result of type `dtype`.
pub(crate) fn binary(f: Binary, dtype: DType, a: f64, b: f64) -> f64 {
    let (i, j) = (a as i32, b as i32);
    match (f, dtype) {
        (Binary::Add, DType::I32) => i.wrapping_add(j).into(),
        (Binary::Sub, DType::I32) => i.wrapping_sub(j).into(),
        (Binary::Mul, DType::I32) => i.wrapping_mul(j).into(),
        (Binary::Div | Binary::Rem, DType::I32) if j == 0 => 0.0,
        (Binary::Div, DType::I32) => i.wrapping_div(j).into(),
        (Binary::Rem, DType::I32) => i.wrapping_rem(j).into(),
        (Binary::Rem, _) => a % b,
        // With more than twice the digits of `f32`, rounding to `f64` first changes nothing.
        (Binary::Add, _) => rounded(dtype, a + b),
        (Binary::Sub, _) => rounded(dtype, a - b),
        (Binary::Mul, _) => rounded(dtype, a * b),
        (Binary::Div, _) => rounded(dtype, a / b),
        (Binary::Max, _) if a > b || a.is_nan() => a,
        (Binary::Min, _) if a < b || a.is_nan() => a,
        (Binary::Max | Binary::Min, _) => b,
        (Binary::Eq, _) => f64::from(a == b),
        (Binary::Ne, _) => f64::from(a != b),
        (Binary::Lt, _) => f64::from(a < b),
        (Binary::Le, _) => f64::from(a <= b),
    }
}
