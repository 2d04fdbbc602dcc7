//! The instructions that are too long or too rare for the machine's own loop.

use bitgrad_ir::{Binary, DType, Unary};
use bytemuck::{Pod, cast, cast_mut, cast_slice_mut};

use crate::scalar::{self, math};
use crate::simd::{LANES, Lanes, Vectorized};

#[derive(Clone, Copy, Default)]
pub(super) enum Function {
    Unary(Unary),
    IntegerUnary(Unary),
    Integer(Binary),
    /// Of floats.
    Remainder,
    /// Of integers, to the least and the greatest.
    Clamp([i16; 2]),
    /// Of fields with this sign bit.
    SignExtend(u8),
    #[default]
    IntegerToBf16,
}

/// Replaces the strips of `values` with `function(values, others)`.
pub(super) struct Call<'a> {
    pub function: Function,
    pub values: &'a mut [[[u32; LANES]; 2]],
    pub others: &'a [[&'a [u32; LANES]; 2]],
}

impl Call<'_> {
    #[inline(always)]
    fn each<T: Pod, U: Pod>(self, f: impl Fn(T, i32) -> U) {
        for (values, &others) in
            self.values.as_flattened_mut().iter_mut().zip(self.others.as_flattened())
        {
            for (value, &other) in values.iter_mut().zip(others) {
                *value = cast(f(cast(*value), cast(other)));
            }
        }
    }
}

impl Vectorized for Call<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let mask = |is_set: bool| -i32::from(is_set);
        match self.function {
            Function::Unary(f) => math::of_singles::<{ 2 * LANES }>(f, cast_slice_mut(self.values)),
            Function::IntegerUnary(f) => {
                for strip in self.values {
                    math::of_integers::<{ 2 * LANES }>(f, cast_mut(strip));
                }
            }
            Function::Integer(Binary::Add) => self.each(i32::wrapping_add),
            Function::Integer(Binary::Sub) => self.each(i32::wrapping_sub),
            Function::Integer(Binary::Mul) => self.each(i32::wrapping_mul),
            Function::Integer(Binary::Div) => {
                self.each(|a: i32, b| if b == 0 { 0 } else { a.wrapping_div(b) })
            }
            Function::Integer(Binary::Rem) => self.each(|a: i32, b| a.checked_rem(b).unwrap_or(0)),
            Function::Remainder => self.each(|a: f32, b| a % cast::<_, f32>(b)),
            Function::Integer(Binary::Max) => self.each(i32::max),
            Function::Integer(Binary::Min) => self.each(i32::min),
            Function::Integer(Binary::Eq) => self.each(|a: i32, b| mask(a == b)),
            Function::Integer(Binary::Ne) => self.each(|a: i32, b| mask(a != b)),
            Function::Integer(Binary::Lt) => self.each(|a: i32, b| mask(a < b)),
            Function::Integer(Binary::Le) => self.each(|a: i32, b| mask(a <= b)),
            Function::Clamp([low, high]) => {
                self.each(|x: i32, _| x.max(low.into()).min(high.into()))
            }
            Function::SignExtend(sign) => {
                self.each(|x: i32, _| (x ^ i32::from(sign)) - i32::from(sign))
            }
            // By way of `f32` it would be rounded twice.
            Function::IntegerToBf16 => {
                self.each(|x: i32, _| scalar::cast(DType::BF16, x.into()) as f32)
            }
        }
    }
}
