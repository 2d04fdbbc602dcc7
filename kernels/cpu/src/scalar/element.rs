//! Reads and writes single elements of any type.

use bitgrad_ir::{Repr, Type, narrow_integers};
use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use half::{bf16, f16};

/// The element at this row-major index.
pub(crate) fn read(ty: &Type, bytes: &[u8], index: usize) -> f64 {
    fn get<T: Pod>(bytes: &[u8], index: usize) -> T {
        pod_read_unaligned(&bytes[index * size_of::<T>()..][..size_of::<T>()])
    }
    match Repr::of(ty.dtype) {
        Repr::F32 => get::<f32>(bytes, index).into(),
        Repr::F16 => get::<f16>(bytes, index).to_f32().into(),
        Repr::BF16 => get::<bf16>(bytes, index).to_f32().into(),
        Repr::F64 => get(bytes, index),
        Repr::I32 => get::<i32>(bytes, index).into(),
        narrow_integers!() | Repr::Bool | Repr::Bit => {
            let bit = bit_position(ty, index);
            ty.dtype.decode(u32::from(bytes[bit / 8]) >> (bit % 8)).into()
        }
    }
}

/// Sets the element at this row-major index to `x`, which its type must hold exactly.
pub(crate) fn write(ty: &Type, bytes: &mut [u8], index: usize, x: f64) {
    fn put<T: Pod>(bytes: &mut [u8], index: usize, x: T) {
        bytes[index * size_of::<T>()..][..size_of::<T>()].copy_from_slice(bytes_of(&x));
    }
    match Repr::of(ty.dtype) {
        Repr::F32 => put(bytes, index, x as f32),
        Repr::F16 => put(bytes, index, f16::from_f32(x as f32)),
        Repr::BF16 => put(bytes, index, bf16::from_f32(x as f32)),
        Repr::F64 => put(bytes, index, x),
        Repr::I32 => put(bytes, index, x as i32),
        narrow_integers!() | Repr::Bool | Repr::Bit => {
            let (bit, mask) = (bit_position(ty, index), u8::MAX >> (8 - ty.dtype.bits()));
            let field = ty.dtype.encode(x as i32) as u8;
            bytes[bit / 8] = bytes[bit / 8] & !(mask << (bit % 8)) | field << (bit % 8);
        }
    }
}

fn bit_position(ty: &Type, index: usize) -> usize {
    let columns = ty.shape.columns();
    index / columns * ty.row_bytes() * 8 + index % columns * ty.dtype.bits()
}
