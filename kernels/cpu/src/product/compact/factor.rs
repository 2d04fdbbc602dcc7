//! Reads a factor's elements where they lie, at any width.

use core::ops::{Add, Mul};

use bitgrad_ir::{Repr, Type, narrow_integers};
use half::{bf16, f16};

use crate::elements::row_pitch;
use crate::product::Sums;

/// What elements are widened to, and summed in.
pub(super) trait Number: Copy + Default + Add<Output = Self> + Mul<Output = Self> {
    fn of_float(x: f32) -> Self;
    fn of_integer(x: i32) -> Self;
    fn sums(tile: &mut [Self]) -> Sums<'_>;
}

impl Number for f32 {
    fn of_float(x: f32) -> Self {
        x
    }

    fn of_integer(x: i32) -> Self {
        x as f32
    }

    fn sums(tile: &mut [Self]) -> Sums<'_> {
        Sums::F32(tile)
    }
}

impl Number for i32 {
    fn of_float(_: f32) -> Self {
        unreachable!("a product with a float factor sums floats")
    }

    fn of_integer(x: i32) -> Self {
        x
    }

    fn sums(tile: &mut [Self]) -> Sums<'_> {
        Sums::I32(tile)
    }
}

/// A matrix whose rows lie `pitch` elements apart.
pub(super) struct Factor<'a> {
    repr: Repr,
    bytes: &'a [u8],
    pub pitch: usize,
}

impl<'a> Factor<'a> {
    pub fn new(ty: &Type, bytes: &'a [u8]) -> Self {
        Self { repr: Repr::of(ty.dtype), bytes, pitch: row_pitch(ty) }
    }

    /// Widens the elements `first`, `first + step` and so on.
    pub fn read<T: Number>(&self, first: usize, step: usize, values: &mut [T]) {
        let bytes = self.bytes;
        let half = |index: usize| u16::from_le_bytes(bytes.as_chunks().0[index]);
        let run = (first..).step_by(step).zip(values);
        match self.repr {
            Repr::F32 => run.for_each(|(index, value)| {
                *value = T::of_float(f32::from_le_bytes(bytes.as_chunks().0[index]));
            }),
            Repr::F16 => run.for_each(|(index, value)| {
                *value = T::of_float(f16::from_bits(half(index)).to_f32());
            }),
            Repr::BF16 => run.for_each(|(index, value)| {
                *value = T::of_float(bf16::from_bits(half(index)).to_f32());
            }),
            Repr::Bit | narrow_integers!() => run.for_each(|(index, value)| {
                let (dtype, bit) = (self.repr.dtype(), index * self.repr.dtype().bits());
                *value = T::of_integer(dtype.decode(u32::from(bytes[bit / 8]) >> (bit % 8)));
            }),
            Repr::F64 | Repr::I32 | Repr::Bool => {
                unreachable!("no such factor comes here")
            }
        }
    }

    /// The 32 one-bit elements from `first` on, with garbage for those past the end.
    #[inline(always)]
    pub fn word(&self, first: usize) -> u32 {
        let (bytes, shift) = (&self.bytes[first / 8..], first % 8);
        match bytes.first_chunk() {
            Some(&word) if shift == 0 => u32::from_le_bytes(word),
            _ => straddling_word(bytes, shift),
        }
    }
}

fn straddling_word(bytes: &[u8], shift: usize) -> u32 {
    let window = match bytes.first_chunk() {
        Some(&window) => u64::from_le_bytes(window),
        None => bytes.iter().rev().fold(0, |window, &byte| window << 8 | u64::from(byte)),
    };
    (window >> shift) as u32
}
