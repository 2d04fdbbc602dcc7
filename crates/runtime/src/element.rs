//! The numbers that models take and return.

use bitgrad_ir::{DType, Error};

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

/// `f32`, `u8`, `i8` or `i32`.
pub trait Element: sealed::Sealed + Copy {
    /// Its name at run time, as in [`Port::dtype`](crate::Port::dtype).
    const DTYPE: DType;
}

macro_rules! elements {
    ($($number:ty => $name:ident),+) => {$(
        impl sealed::Sealed for $number {}

        impl Element for $number {
            const DTYPE: DType = DType::$name;
        }
    )+};
}
elements!(f32 => F32, u8 => U8, i8 => I8, i32 => I32);

/// A borrowed slice of any [`Element`], so that inputs of several types fit one list.
#[derive(Clone, Copy, Debug)]
pub struct Values<'a> {
    pub(crate) dtype: DType,
    pub(crate) len: usize,
    pub(crate) bytes: &'a [u8],
}

impl<'a> Values<'a> {
    /// A whole batch, in row-major order.
    pub fn new<T: Element>(values: &'a [T]) -> Self {
        Self { dtype: T::DTYPE, len: values.len(), bytes: bytemuck::cast_slice(values) }
    }

    /// [`Values::new`], for a type that is known only at run time.
    ///
    /// # Errors
    /// If `dtype` is no [`Element`]'s, or the bytes are not whole elements at their alignment.
    pub fn from_bytes(dtype: DType, bytes: &'a [u8]) -> Result<Self, Error> {
        require!(DType: matches!(dtype, DType::F32 | DType::U8 | DType::I8 | DType::I32), "a model takes f32, u8, i8 or i32, not {dtype}");
        let size = dtype.bits() / 8;
        let is_whole =
            bytes.is_empty() || (bytes.len() | bytes.as_ptr().addr()).is_multiple_of(size);
        require!(Usage: is_whole, "the address and the length of {dtype} data must be multiples of {size} bytes");
        Ok(Self { dtype, len: bytes.len() / size, bytes })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The elements, as they lie in memory.
    pub fn as_bytes(&self) -> &'a [u8] {
        self.bytes
    }
}
