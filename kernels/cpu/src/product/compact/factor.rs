//! Reads a factor's elements where they lie, at any width.

use core::ops::{Add, Mul};

use bitgrad_ir::{DType, Repr, Type, narrow_integers};
use half::{bf16, f16};

use crate::Encoded;
use crate::elements::row_pitch;
use crate::product::Sums;

/// What elements are widened to, and summed in.
pub(super) trait Number: Copy + Default + Add<Output = Self> + Mul<Output = Self> {
    const IS_EXACT: bool;

    /// Adds `part`, and leaves in it what rounding has lost.
    fn take_from(&mut self, part: &mut Self);
    fn of_float(x: f32) -> Self;
    fn of_integer(x: i32) -> Self;
    fn sums(tile: &mut [Self]) -> Sums<'_>;
}

impl Number for f32 {
    const IS_EXACT: bool = false;

    fn take_from(&mut self, part: &mut Self) {
        let total = *self + *part;
        *part = if total.is_finite() { *part - (total - *self) } else { 0.0 };
        *self = total;
    }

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
    const IS_EXACT: bool = true;

    fn take_from(&mut self, part: &mut Self) {
        *self += core::mem::take(part);
    }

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
    dtype: DType,
    /// Empty if the fields are the elements.
    palette: &'a [u8],
    fields: &'a [u8],
    field_bits: usize,
    pub pitch: usize,
}

impl<'a> Factor<'a> {
    pub fn new(ty: &Type, encoded: Option<Encoded>, bytes: &'a [u8]) -> Self {
        let own = Encoded { palette_bytes: 0, field_bits: ty.dtype.bits() };
        let Encoded { palette_bytes, field_bits } = encoded.unwrap_or(own);
        let (palette, fields) = bytes.split_at(palette_bytes);
        let pitch = if encoded.is_some() { ty.shape.columns() } else { row_pitch(ty) };
        Self { dtype: ty.dtype, palette, fields, field_bits, pitch }
    }

    /// Widens the elements `first`, `first + step` and so on.
    pub fn read<T: Number>(&self, first: usize, step: usize, values: &mut [T]) {
        let Self { dtype, palette, fields, field_bits: bits, .. } = *self;
        let mut index = first;
        if palette.is_empty() && dtype == DType::F32 {
            for value in values {
                *value = T::of_float(f32::from_le_bytes(fields.as_chunks().0[index]));
                index += step;
            }
        } else if palette.is_empty() && bits <= 8 {
            // A sign is a signed field of one bit, -1 or 0, whose lowest bit is then set.
            let (sign, lowest) = (i32::from(dtype.is_signed()) << (bits - 1), i32::from(bits == 1));
            for value in values {
                let field = i32::from(fields[index * bits / 8] >> (index * bits % 8));
                *value = T::of_integer(((field & ((1 << bits) - 1) ^ sign) - sign) | lowest);
                index += step;
            }
        } else {
            for value in values {
                *value = self.widen(self.word(index * bits) & u32::MAX >> (32 - bits));
                index += step;
            }
        }
    }

    fn widen<T: Number>(&self, mut field: u32) -> T {
        if !self.palette.is_empty() {
            field =
                straddling_word(&self.palette[field as usize * self.dtype.bits().div_ceil(8)..], 0);
        }
        match Repr::of(self.dtype) {
            Repr::F32 => T::of_float(f32::from_bits(field)),
            Repr::F16 => T::of_float(f16::from_bits(field as u16).to_f32()),
            Repr::BF16 => T::of_float(bf16::from_bits(field as u16).to_f32()),
            Repr::Bit | narrow_integers!() => T::of_integer(self.dtype.decode(field)),
            Repr::F64 | Repr::I32 | Repr::Bool => unreachable!("no such factor comes here"),
        }
    }

    /// The 32 bits of the fields from bit `first` on, with zeros past the end.
    #[inline(always)]
    pub fn word(&self, first: usize) -> u32 {
        let (bytes, shift) = (&self.fields[first / 8..], first % 8);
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
