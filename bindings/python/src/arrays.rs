//! NumPy's arrays, in and out.

use bitgrad::runtime::Values;
use bitgrad::{DType, Result, Tensor};
use numpy::ndarray::ArrayD;
use numpy::{
    Element, IntoPyArray, PyArrayDyn, PyArrayMethods, PyReadonlyArrayDyn, PyUntypedArrayMethods,
};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

/// An array of a type that models take, which no other Rust code can write while this lives.
pub enum Lent<'py> {
    F32(PyReadonlyArrayDyn<'py, f32>),
    U8(PyReadonlyArrayDyn<'py, u8>),
    I8(PyReadonlyArrayDyn<'py, i8>),
    I32(PyReadonlyArrayDyn<'py, i32>),
}

/// The elements and the shape of a [`Lent`] array, for use without the GIL.
#[derive(Clone)]
pub struct View<'a> {
    pub values: Values<'a>,
    /// A copy, since another thread may reshape the array.
    pub shape: Vec<usize>,
}

impl<'py> Lent<'py> {
    pub fn all(arrays: &[Bound<'py, PyAny>]) -> PyResult<Vec<Self>> {
        let lend = |array: &Bound<'py, PyAny>| {
            Ok(if let Ok(floats) = array.cast::<PyArrayDyn<f32>>() {
                Self::F32(floats.try_readonly()?)
            } else if let Ok(bytes) = array.cast::<PyArrayDyn<u8>>() {
                Self::U8(bytes.try_readonly()?)
            } else if let Ok(codes) = array.cast::<PyArrayDyn<i8>>() {
                Self::I8(codes.try_readonly()?)
            } else {
                Self::I32(array.cast::<PyArrayDyn<i32>>()?.try_readonly()?)
            })
        };
        arrays.iter().map(lend).collect()
    }

    pub fn views(arrays: &[Self]) -> PyResult<Vec<View<'_>>> {
        fn view<'a, T: Element + bitgrad::runtime::Element>(
            array: &'a PyReadonlyArrayDyn<T>,
        ) -> PyResult<View<'a>> {
            // A slice is also to be had of an array in Fortran's order.
            if !array.is_c_contiguous() {
                return Err(PyTypeError::new_err("the array is not in row-major order"));
            }
            Ok(View { values: Values::new(array.as_slice()?), shape: array.shape().into() })
        }
        let views = arrays.iter().map(|array| match array {
            Self::F32(array) => view(array),
            Self::U8(array) => view(array),
            Self::I8(array) => view(array),
            Self::I32(array) => view(array),
        });
        views.collect()
    }
}

impl View<'_> {
    pub fn to_tensor(&self) -> Result<Tensor> {
        let (bytes, shape) = (self.values.as_bytes(), &self.shape);
        match self.values.dtype() {
            DType::U8 => Tensor::new(bytes, shape),
            DType::I8 => {
                let codes: Vec<i32> =
                    elements::<i8>(bytes).iter().map(|&code| code.into()).collect();
                Ok(Tensor::from_vec(codes, shape)?.cast(DType::I8))
            }
            DType::I32 => Tensor::new::<i32>(elements(bytes), shape),
            _ => Tensor::new::<f32>(elements(bytes), shape),
        }
    }
}

pub fn tensors(views: &[View]) -> Result<Vec<Tensor>> {
    views.iter().map(View::to_tensor).collect()
}

/// No bytes may lie anywhere.
fn elements<T: bytemuck::Pod>(bytes: &[u8]) -> &[T] {
    if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
}

/// A result, which becomes an array without a copy.
pub enum Owned {
    F32(ArrayD<f32>),
    U8(ArrayD<u8>),
    I8(ArrayD<i8>),
    I32(ArrayD<i32>),
}

impl Owned {
    pub fn copy_of(values: Values, shape: Vec<usize>) -> Self {
        let bytes = values.as_bytes();
        match values.dtype() {
            DType::U8 => Self::U8(shaped(bytes.into(), shape)),
            DType::I8 => Self::I8(shaped(elements(bytes).into(), shape)),
            DType::I32 => Self::I32(shaped(elements(bytes).into(), shape)),
            _ => Self::F32(shaped(elements(bytes).into(), shape)),
        }
    }

    pub fn of_variable(tensor: &Tensor) -> Self {
        match tensor.dtype() {
            DType::I32 => Self::I32(shaped(tensor.to_vec(), tensor.shape().into())),
            _ => Self::F32(shaped(tensor.to_vec(), tensor.shape().into())),
        }
    }

    pub fn into_arrays(all: Vec<Self>, py: Python<'_>) -> Vec<Bound<'_, PyAny>> {
        let arrays = all.into_iter().map(|owned| match owned {
            Self::F32(array) => array.into_pyarray(py).into_any(),
            Self::U8(array) => array.into_pyarray(py).into_any(),
            Self::I8(array) => array.into_pyarray(py).into_any(),
            Self::I32(array) => array.into_pyarray(py).into_any(),
        });
        arrays.collect()
    }
}

fn shaped<T>(elements: Vec<T>, shape: Vec<usize>) -> ArrayD<T> {
    ArrayD::from_shape_vec(shape, elements).expect("the elements fill the shape")
}

/// A port's name, NumPy's name for its dtype, and its shape, with the batch's axis and `None` where open.
pub type PortSpec = (String, &'static str, Vec<Option<usize>>);

pub fn dtype_name(dtype: DType) -> &'static str {
    match dtype {
        DType::U8 => "uint8",
        DType::I8 => "int8",
        DType::I32 => "int32",
        _ => "float32",
    }
}
