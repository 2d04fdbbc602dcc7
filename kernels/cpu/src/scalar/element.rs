//! Reads and writes single elements of any type.

use bitgrad_ir::{Repr, Type, WORD_BITS};
use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use half::{bf16, f16};

/// The element at this row-major index.
pub(crate) fn read(ty: &Type, bytes: &[u8], index: usize) -> f64 {
    fn get<T: Pod>(bytes: &[u8], index: usize) -> T {
        pod_read_unaligned(&bytes[index * size_of::<T>()..][..size_of::<T>()])
    }
    let is_set = || {
        let bit = bit_position(ty, index);
        bytes[bit / 8] >> (bit % 8) & 1 == 1
    };
    match Repr::of(ty.dtype) {
        Repr::F32 => get::<f32>(bytes, index).into(),
        Repr::F16 => get::<f16>(bytes, index).to_f32().into(),
        Repr::BF16 => get::<bf16>(bytes, index).to_f32().into(),
        Repr::F64 => get(bytes, index),
        Repr::I32 => get::<i32>(bytes, index).into(),
        Repr::U8 => bytes[index].into(),
        Repr::Bool => is_set().into(),
        Repr::Bit => 1.0 - 2.0 * f64::from(is_set()),
    }
}

/// Sets the element at this row-major index to `x`, which its type must hold exactly.
pub(crate) fn write(ty: &Type, bytes: &mut [u8], index: usize, x: f64) {
    fn put<T: Pod>(bytes: &mut [u8], index: usize, x: T) {
        bytes[index * size_of::<T>()..][..size_of::<T>()].copy_from_slice(bytes_of(&x));
    }
    let mut put_bit = |set: bool| {
        let bit = bit_position(ty, index);
        bytes[bit / 8] = bytes[bit / 8] & !(1 << (bit % 8)) | u8::from(set) << (bit % 8);
    };
    match Repr::of(ty.dtype) {
        Repr::Bool => put_bit(x != 0.0),
        Repr::Bit => put_bit(x < 0.0),
        Repr::F32 => put(bytes, index, x as f32),
        Repr::F16 => put(bytes, index, f16::from_f32(x as f32)),
        Repr::BF16 => put(bytes, index, bf16::from_f32(x as f32)),
        Repr::F64 => put(bytes, index, x),
        Repr::I32 => put(bytes, index, x as i32),
        Repr::U8 => bytes[index] = x as u8,
    }
}

fn bit_position(ty: &Type, index: usize) -> usize {
    let columns = ty.shape.columns();
    index / columns * columns.next_multiple_of(WORD_BITS) + index % columns
}
