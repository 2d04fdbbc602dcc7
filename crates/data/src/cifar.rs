//! The binary version of CIFAR-10 and CIFAR-100.

use std::io::Read;
use std::path::Path;

use bitgrad_autograd::{DType, Result, Tensor};

use super::file::{self, damaged};
use super::{Data, rows};

const SIDE: usize = 32;
const PLANE: usize = SIDE * SIDE;
const IMAGE: usize = 3 * PLANE;

/// The training and test sets in a folder with CIFAR-10's `data_batch_1.bin` to `data_batch_5.bin`
/// and `test_batch.bin`.
///
/// A sample is a `u8` image of `[32, 32, 3]` and an `i32` label.
///
/// # Errors
/// If a file is missing or damaged.
pub fn cifar10(folder: impl AsRef<Path>) -> Result<(Data, Data)> {
    let folder = folder.as_ref();
    let train = [1, 2, 3, 4, 5].map(|number| format!("data_batch_{number}.bin"));
    Ok((read(folder, &train, &[10])?, read(folder, &["test_batch.bin"], &[10])?))
}

/// The training and test sets in a folder with CIFAR-100's `train.bin` and `test.bin`.
///
/// A sample is a `u8` image of `[32, 32, 3]` and its fine `i32` label.
///
/// # Errors
/// If a file is missing or damaged.
pub fn cifar100(folder: impl AsRef<Path>) -> Result<(Data, Data)> {
    let folder = folder.as_ref();
    Ok((read(folder, &["train.bin"], &[20, 100])?, read(folder, &["test.bin"], &[20, 100])?))
}

/// A record is one label byte for each count in `classes`, then three colour planes.
fn read(folder: &Path, names: &[impl AsRef<Path>], classes: &[u8]) -> Result<Data> {
    let record_len = classes.len() + IMAGE;
    let mut records = Vec::new();
    for path in names.iter().map(|name| folder.join(name)) {
        file::about(&path, || {
            let start = records.len();
            file::open(&path)?.read_to_end(&mut records)?;
            check(&records[start..], classes)
        })?;
    }
    let records = records.chunks_exact(record_len);
    let labels: Vec<i32> = records.clone().map(|record| record[classes.len() - 1].into()).collect();
    let images = rows::build(DType::U8, &[labels.len(), SIDE, SIDE, 3], |images| {
        for (image, record) in images.chunks_exact_mut(IMAGE).zip(records) {
            let planes = &record[classes.len()..];
            for (at, pixel) in image.as_chunks_mut().0.iter_mut().enumerate() {
                *pixel = [planes[at], planes[PLANE + at], planes[2 * PLANE + at]];
            }
        }
        Ok(())
    })?;
    Data::from_tensors([images, Tensor::new(&labels, [labels.len()])?])
}

fn check(bytes: &[u8], classes: &[u8]) -> Result<()> {
    let record_len = classes.len() + IMAGE;
    if !bytes.len().is_multiple_of(record_len) {
        return Err(damaged(format!(
            "truncated, or not this set's binary version: {} bytes are not a whole number of \
             {record_len}-byte records",
            bytes.len()
        )));
    }
    for (number, record) in bytes.chunks_exact(record_len).enumerate() {
        if let Some((label, count)) =
            record.iter().zip(classes).find(|(label, count)| label >= count)
        {
            return Err(damaged(format!(
                "record {number} has the label {label}, outside 0..{count}"
            )));
        }
    }
    Ok(())
}
