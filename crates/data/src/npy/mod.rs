//! NumPy's `.npy` files.

mod header;
mod storage;
mod write;

use std::io::{BufReader, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use bitgrad_autograd::{DType, Error, ErrorKind, Result, Tensor};
use bitgrad_cpu::Buffer;

use super::file::{self, damaged};
use super::{Dataset, rows};
use header::Header;
use storage::Storage;
pub use write::write_npy;

/// An open `.npy` file of any real dtype, in either byte order, in C or Fortran order.
///
/// As a [`Dataset`], it reads only the rows that a batch needs. Fortran order scatters each row over
/// the whole file, so the first batch copies such a file into C order: in memory up to 64 MiB, and
/// otherwise as a temporary file.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_data::*};
/// # let folder = tempfile::tempdir()?;
/// # let (inputs, labels) = (folder.path().join("x.npy"), folder.path().join("y.npy"));
/// write_npy(&inputs, [Ok(Tensor::ones([5, 3]))])?;
/// write_npy(&labels, [Ok(Tensor::arange(5))])?;
/// let data = Data::zip(Npy::open(&inputs)?, Npy::open(&labels)?)?;
/// assert_eq!(data.batches(2).get(0, 1)?[1].to_vec::<i32>(), [2, 3]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Npy {
    path: PathBuf,
    storage: Mutex<Storage>,
    header: Header,
    dtype: DType,
}

impl Npy {
    /// Reads the header, and checks it against the file's size.
    ///
    /// Floats will be read as `f32`, unsigned bytes and booleans as `u8`, and other integers as
    /// `i32`.
    ///
    /// # Errors
    /// If the file cannot be read, is damaged, or does not hold real numbers.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        file::about(path, || {
            let mut file = BufReader::new(file::open(path)?);
            let header = Header::read(&mut file)?;
            let present = file.seek(SeekFrom::End(0))?.saturating_sub(header.offset);
            let needed = header.shape.elements() as u64 * header.element.width as u64;
            if present != needed {
                let cause = if present < needed { "truncated" } else { "too long" };
                let shape = header.shape;
                return Err(damaged(format!(
                    "{cause}: {shape} takes {needed} bytes, not {present}"
                )));
            }
            let dtype = header.element.usual_dtype();
            Ok(Self { path: path.into(), storage: Mutex::new(Storage::new(file)), header, dtype })
        })
    }

    /// Reads the values as `f32`, `f64`, `i32`, `i8` or `u8`. One that the type cannot hold, rounding of
    /// floats aside, is an error when it is read.
    ///
    /// # Errors
    /// If `dtype` is none of those.
    pub fn with_dtype(self, dtype: DType) -> Result<Self> {
        if !matches!(dtype, DType::F32 | DType::F64 | DType::I32 | DType::I8 | DType::U8) {
            let message = format!("a .npy file is read as f32, f64, i32, i8 or u8, not as {dtype}");
            return Err(Error::new(ErrorKind::DType, message));
        }
        Ok(Self { dtype, ..self })
    }

    /// The shape of the whole array.
    pub fn shape(&self) -> &[usize] {
        &self.header.shape
    }

    /// The dtype that the values are read as.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The whole array.
    ///
    /// # Errors
    /// If the file cannot be read, or a value does not fit the dtype.
    pub fn read(&self) -> Result<Tensor> {
        let len = if self.header.shape.elements() == 0 { 0 } else { self.len() };
        self.gather(&(0..len).collect::<Vec<_>>(), self.shape())
    }

    fn row_shape(&self) -> &[usize] {
        self.header.row_shape()
    }

    fn gather(&self, indices: &[usize], shape: &[usize]) -> Result<Tensor> {
        file::about(&self.path, || {
            indices.iter().try_for_each(|&index| rows::check_index(index, self.len(), "row"))?;
            let element = self.header.element;
            let read_rows = |out: &mut [u8]| {
                let mut storage = self.storage.lock().unwrap_or_else(PoisonError::into_inner);
                storage.read_rows(&self.header, indices, out)
            };
            rows::build(self.dtype, shape, |values| {
                if element.is(self.dtype) {
                    return read_rows(values);
                }
                let width = self.dtype.bits() / 8;
                let mut stored = Buffer::zeroed(values.len() / width * element.width)?;
                read_rows(&mut stored)?;
                let pairs = stored.chunks_exact(element.width).zip(values.chunks_exact_mut(width));
                for (at, (from, to)) in pairs.enumerate() {
                    let value = element.decode(from);
                    if !encode(value, self.dtype, to) {
                        let row = indices[at / self.row_shape().iter().product::<usize>()];
                        let message =
                            format!("row {row} has {value:?}, which {} cannot hold", self.dtype);
                        return Err(Error::new(ErrorKind::OutOfRange, message));
                    }
                }
                Ok(())
            })
        })
    }
}

/// Whether the value fits.
fn encode(value: f64, dtype: DType, to: &mut [u8]) -> bool {
    let mut put = |bytes: &[u8], fits| {
        to.copy_from_slice(bytes);
        fits
    };
    match dtype {
        DType::F32 => {
            put(&(value as f32).to_le_bytes(), (value as f32).is_finite() == value.is_finite())
        }
        DType::I32 => put(&(value as i32).to_le_bytes(), f64::from(value as i32) == value),
        DType::I8 => put(&(value as i8).to_le_bytes(), f64::from(value as i8) == value),
        DType::U8 => put(&[value as u8], f64::from(value as u8) == value),
        _ => put(&value.to_le_bytes(), true),
    }
}

/// A sample is one row of the first axis. An array with no axes is one sample.
impl Dataset for Npy {
    fn len(&self) -> usize {
        self.header.rows()
    }

    fn sample(&self, index: usize) -> Result<Vec<Tensor>> {
        Ok(vec![self.gather(&[index], self.row_shape())?])
    }

    fn batch(&self, indices: &[usize]) -> Result<Vec<Tensor>> {
        Ok(vec![self.gather(indices, &[&[indices.len()], self.row_shape()].concat())?])
    }
}
