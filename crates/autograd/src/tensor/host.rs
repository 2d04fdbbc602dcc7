//! Making tensors from the program's data, and reading them back.

use bitgrad_cpu::Buffer;
use bitgrad_ir::{Repr, Shape, Type, narrow_integers};
use half::{bf16, f16};

use super::arguments::{Argument, sealed};
use super::{Bounds, Content};
use crate::apply::fail;
use crate::storage::Bytes;
use crate::{DType, Device, Error, ErrorKind, Operand, Result, Tensor};

/// A Rust number that tensors are made from and read as: `f32`, `f64`, `i32` or `u8`.
pub trait Element: sealed::Element + Copy {
    /// The dtype of a tensor made from it.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($number:ty => $dtype:ident),+) => {$(
        impl sealed::Element for $number {}

        impl Element for $number {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}
elements!(f32 => F32, f64 => F64, i32 => I32, u8 => U8);

impl Tensor {
    /// A copy of `data`, in row-major order. Unsuffixed float literals are `f64` in Rust, so write
    /// `1.0f32`, or use `Tensor::from` on an array.
    ///
    /// # Errors
    /// If the shape does not have as many elements as the data.
    pub fn new<T: Element>(data: &[T], shape: impl AsRef<[usize]>) -> Result<Self> {
        let ty = type_for(data, shape.as_ref())?;
        Ok(Self::from_buffer(ty, Buffer::copy_of(bytemuck::cast_slice(data))?))
    }

    /// As [`new`](Self::new), but it takes over the memory of `data`, and copies nothing.
    ///
    /// # Errors
    /// If the shape does not have as many elements as the data.
    pub fn from_vec<T: Element>(data: Vec<T>, shape: impl AsRef<[usize]>) -> Result<Self> {
        let ty = type_for(&data, shape.as_ref())?;
        Ok(Self::from_parts(
            ty,
            Content::Stored(Bytes::Given(Box::new(data)).into()),
            Device::cpu(),
        ))
    }

    /// `f32` zeros.
    #[track_caller]
    pub fn zeros(shape: impl AsRef<[usize]>) -> Self {
        Self::full(shape, 0.0)
    }

    /// `f32` ones.
    #[track_caller]
    pub fn ones(shape: impl AsRef<[usize]>) -> Self {
        Self::full(shape, 1.0)
    }

    /// One `f32` value everywhere.
    #[track_caller]
    pub fn full(shape: impl AsRef<[usize]>, value: f32) -> Self {
        Self::from(value).broadcast_to(shape)
    }

    /// The `i32` values `0..len`.
    #[track_caller]
    pub fn arange(len: usize) -> Self {
        let range = match i32::try_from(len) {
            Ok(_) => Self::from_fn(len, |at| at as i32),
            Err(_) => Err(Error::new(ErrorKind::Shape, format!("0..{len} does not fit i32"))),
        };
        // Ops on a constant run at once, which would hide from export how they follow `len`.
        let export = crate::ambient::innermost().filter(|session| session.has_open_sizes());
        let most = if export.is_some() { i32::MAX.into() } else { len as f64 };
        Self { bounds: Bounds::between(0.0, most).into(), ..Self::made("arange", range) }
            .in_session(export)
    }

    /// One value everywhere, with this tensor's shape and dtype.
    #[must_use]
    #[track_caller]
    pub fn full_like(&self, value: impl Operand) -> Self {
        let value = self.element(value.into_argument());
        value.in_session(self.live_session().cloned()).broadcast_to(self.dims())
    }

    /// The elements in row-major order, with no copy. Those on a GPU are downloaded once.
    ///
    /// # Errors
    /// If the dtype is not that of `T`, or the tensor has no values: see [`to_vec`](Self::to_vec).
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        let bytes = self.storage().ok_or_else(unreadable)?.host()?;
        if self.dtype() != T::DTYPE {
            let message = format!("{} is not {}; cast it, or call `to_vec`", self.ty, T::DTYPE);
            return Err(Error::new(ErrorKind::DType, message));
        }
        Ok(bytemuck::cast_slice(bytes))
    }

    /// The elements in row-major order, cast to `T`.
    ///
    /// A compiled step has no values while it is captured, so there this fails the step. Use
    /// [`Cx::inspect`](crate::Cx::inspect), or return the tensor from the step.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Vec<T> {
        let read = || {
            self.storage().ok_or_else(unreadable)?;
            self.bare().moved_to(self.device.host())?.cast(T::DTYPE).as_slice().map(<[T]>::to_vec)
        };
        match read() {
            Ok(values) => return values,
            Err(error) => fail(&[self], error),
        };
        vec![T::zeroed(); self.elements()]
    }

    /// The only element, cast to `T`. See [`to_vec`](Self::to_vec).
    #[track_caller]
    pub fn item<T: Element>(&self) -> T {
        if self.elements() != 1 {
            let message = format!("item: {} does not have exactly one element", self.ty.shape);
            fail(&[self], Error::new(ErrorKind::Shape, message));
            return T::zeroed();
        }
        self.to_vec()[0]
    }

    pub(crate) fn host_bytes(&self) -> Result<&[u8]> {
        self.storage().ok_or_else(crate::session::stray_tensor)?.host()
    }

    pub(crate) fn from_buffer(ty: Type, buffer: Buffer) -> Self {
        Self::from_parts(ty, Content::Stored(Bytes::on_host(buffer)), Device::cpu())
    }

    /// Zeros, after `fill` has changed them.
    pub(crate) fn filled<T: Element>(shape: &[usize], fill: impl FnOnce(&mut [T])) -> Result<Self> {
        let ty = Type::new(T::DTYPE, shape)?;
        let mut buffer = Buffer::zeroed(ty.bytes())?;
        fill(bytemuck::cast_slice_mut(&mut buffer));
        Ok(Self::from_buffer(ty, buffer))
    }

    pub(crate) fn from_fn<T: Element>(len: usize, element: impl Fn(usize) -> T) -> Result<Self> {
        Self::filled(&[len], |values| {
            (0..).zip(values).for_each(|(at, value)| *value = element(at))
        })
    }

    /// The result of an op without operands, which fails as other ops do.
    #[track_caller]
    pub(crate) fn made(name: &str, result: Result<Self>) -> Self {
        match result {
            Ok(tensor) => tensor,
            Err(error) => fail(&[], error.context(name)),
        }
    }

    pub(crate) fn scalar(value: f64, dtype: DType) -> Self {
        let bytes: &[u8] = match Repr::of(dtype) {
            Repr::F32 => &(value as f32).to_le_bytes(),
            Repr::F16 => &f16::from_f64(value).to_le_bytes(),
            Repr::BF16 => &bf16::from_f64(value).to_le_bytes(),
            Repr::F64 => &value.to_le_bytes(),
            Repr::I32 => &(value as i32).to_le_bytes(),
            narrow_integers!() => {
                let codes = dtype.codes().expect("narrow integers are codes");
                let field = dtype.encode((value as i32).clamp(*codes.start(), *codes.end()));
                &field.to_le_bytes()[..Type { dtype, shape: Shape::SCALAR }.bytes()]
            }
            Repr::Bool => &u32::from(value != 0.0).to_le_bytes(),
            Repr::Bit => &u32::from(value < 0.0).to_le_bytes(),
        };
        let buffer = Buffer::copy_of(bytes).expect("there is memory for a scalar");
        let scalar = Self::from_buffer(Type { dtype, shape: Shape::SCALAR }, buffer);
        Self { bounds: Bounds::exactly(value).into(), ..scalar }
    }

    #[track_caller]
    pub(crate) fn scalar_like(&self, value: f64) -> Self {
        self.element(Argument::Number { value, is_float: true })
    }

    #[track_caller]
    fn from_elements<T: Element>(data: &[T], shape: &[usize]) -> Self {
        Self::made("from", Self::new(data, shape))
    }
}

fn type_for<T: Element>(data: &[T], shape: &[usize]) -> Result<Type> {
    let ty = Type::new(T::DTYPE, shape)?;
    if ty.shape.elements() != data.len() {
        let message = format!("{} values do not fill the shape {}", data.len(), ty.shape);
        return Err(Error::new(ErrorKind::Shape, message));
    }
    Ok(ty)
}

fn unreadable() -> Error {
    let message = "a tensor's values cannot be read while its step is captured, or inside a scan; \
                   use `cx.inspect`, or return the tensor from the step";
    Error::new(ErrorKind::Usage, message)
}

/// Only `f32` among the floats, so that unsuffixed literals become the dtype that models use.
macro_rules! from_literals {
    ($($element:ty),+) => {$(
        impl From<$element> for Tensor {
            fn from(value: $element) -> Self {
                Self::from_elements(&[value], &[])
            }
        }

        impl<const N: usize> From<[$element; N]> for Tensor {
            fn from(values: [$element; N]) -> Self {
                Self::from_elements(&values, &[N])
            }
        }

        impl<const M: usize, const N: usize> From<[[$element; N]; M]> for Tensor {
            fn from(rows: [[$element; N]; M]) -> Self {
                Self::from_elements(rows.as_flattened(), &[M, N])
            }
        }
    )+};
}
from_literals!(f32, i32);
