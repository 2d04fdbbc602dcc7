use std::fs::File;
use std::io::{Seek, Write};
use std::path::Path;

use bitgrad_autograd::{DType, Error, ErrorKind, Result, Tensor, internal};

use super::header::MAGIC;
use crate::rows;
use crate::save::{FileFormat, write_atomically_with};

/// Room for any shape, so that the row count can be filled in last.
const HEADER_LEN: usize = 256;

/// Writes batches one below another as a `.npy` file, in bounded memory, and returns the number of
/// rows. If a batch is an error, a file that was at `path` stays as it was.
///
/// `f64`, `i32`, `i8` and `u8` are kept, and other dtypes become `f32`.
///
/// # Errors
/// If a batch is an error or does not fit the others, or the file cannot be written.
pub fn write_npy(
    path: impl AsRef<Path>,
    batches: impl IntoIterator<Item = Result<Tensor>>,
) -> Result<usize> {
    let path = path.as_ref();
    let failed = |error| Error::io(path, error);
    write_atomically_with(path, FileFormat::Npy, |file| {
        write_header(file, DType::F32, &[0]).map_err(failed)?;
        let (mut first, mut len) = (None, 0);
        for batch in batches {
            let batch = batch?;
            let kept = matches!(batch.dtype(), DType::F64 | DType::I32 | DType::I8 | DType::U8);
            let batch = if kept { batch } else { batch.cast(DType::F32) };
            let ty = internal::type_of(&batch);
            let first = *first.get_or_insert(ty);
            if batch.rank() == 0 || ty.dtype != first.dtype || ty.shape[1..] != first.shape[1..] {
                let message = format!("{ty} is not a batch of rows like those of {first}");
                return Err(Error::new(ErrorKind::Shape, message).context(path.display()));
            }
            file.write_all(rows::bytes(&batch)?).map_err(failed)?;
            len += ty.shape[0];
        }
        if let Some(first) = first {
            let shape = [&[len], &first.shape[1..]].concat();
            write_header(file, first.dtype, &shape).map_err(failed)?;
        }
        Ok(len)
    })
}

fn write_header(file: &mut File, dtype: DType, shape: &[usize]) -> std::io::Result<()> {
    let descr = match dtype {
        DType::F64 => "<f8",
        DType::I32 => "<i4",
        DType::I8 => "|i1",
        DType::U8 => "|u1",
        _ => "<f4",
    };
    let shape: String = shape.iter().map(|dim| format!("{dim},")).collect();
    let text = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape}), }}");
    let len = HEADER_LEN - MAGIC.len() - 4;
    let text = format!("{text:width$}\n", width = len - 1);
    file.rewind()?;
    file.write_all(&[MAGIC, &[1, 0], &(len as u16).to_le_bytes(), text.as_bytes()].concat())
}
