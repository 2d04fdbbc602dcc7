//! The IDX format of MNIST and its relatives.

use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use bitgrad_autograd::{DType, Error, ErrorKind, Result, Tensor};
use bitgrad_ir::Shape;
use flate2::bufread::MultiGzDecoder;

use super::file::{self, damaged};
use super::{Data, rows};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Reads an IDX file, gzipped or not.
#[derive(Clone, Debug)]
pub struct Idx {
    path: PathBuf,
    max_bytes: u64,
}

impl Idx {
    /// For the file at `path`.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self { path: path.as_ref().into(), max_bytes: 4 << 30 }
    }

    /// Refuses a file whose values take more than this once unpacked. The default is 4 GiB.
    #[must_use]
    pub fn max_bytes(self, max_bytes: u64) -> Self {
        Self { max_bytes, ..self }
    }

    /// The array. Signed bytes and 16-bit integers become `i32`; other types are kept.
    ///
    /// # Errors
    /// If the file cannot be read, is damaged, or is past the limit.
    pub fn read(&self) -> Result<Tensor> {
        file::about(&self.path, || {
            let mut reader = BufReader::new(file::open(&self.path)?);
            if reader.fill_buf()?.starts_with(&GZIP_MAGIC) {
                self.parse(&mut MultiGzDecoder::new(reader))
            } else {
                self.parse(&mut reader)
            }
        })
    }

    fn parse(&self, reader: &mut dyn Read) -> Result<Tensor> {
        let (code, rank, width) = match read_exactly(reader, 4, "header")?[..] {
            [0, 0, code @ (0x08 | 0x09), rank] => (code, rank, 1),
            [0, 0, code @ 0x0b, rank] => (code, rank, 2),
            [0, 0, code @ (0x0c | 0x0d), rank] => (code, rank, 4),
            [0, 0, code @ 0x0e, rank] => (code, rank, 8),
            ref magic => {
                return Err(damaged(format!("not an IDX file: it starts with {magic:02x?}")));
            }
        };
        let dims = read_exactly(reader, 4 * u64::from(rank), "header")?;
        let shape = Shape::new(&decode(&dims, |dim| u32::from_be_bytes(dim) as usize))
            .map_err(|error| damaged(format!("the header's shape {error}")))?;
        let len = shape.elements() as u64 * width;
        if len > self.max_bytes {
            let message = format!(
                "the header claims {shape}, which is {len} bytes; the limit (`max_bytes`) is {}",
                self.max_bytes
            );
            return Err(damaged(message));
        }
        let bytes = read_exactly(reader, len, "values")?;
        // Reading to the end also makes gzip verify its checksum.
        if reader.read(&mut [0]).map_err(unpacking)? > 0 {
            return Err(damaged(format!("there is more data than the header's {shape}")));
        }
        match code {
            0x08 => Tensor::new(&bytes, &*shape),
            0x09 => Tensor::new(&decode(&bytes, |x| i32::from(i8::from_be_bytes(x))), &*shape),
            0x0b => Tensor::new(&decode(&bytes, |x| i32::from(i16::from_be_bytes(x))), &*shape),
            0x0c => Tensor::new(&decode(&bytes, i32::from_be_bytes), &*shape),
            0x0d => Tensor::new(&decode(&bytes, f32::from_be_bytes), &*shape),
            _ => Tensor::new(&decode(&bytes, f64::from_be_bytes), &*shape),
        }
    }
}

/// Memory grows with what arrives, not with what the header claims.
fn read_exactly(reader: &mut dyn Read, len: u64, part: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(len).read_to_end(&mut bytes).map_err(unpacking)?;
    if (bytes.len() as u64) < len {
        return Err(damaged(format!(
            "truncated: {} of the {len} bytes of its {part}",
            bytes.len()
        )));
    }
    Ok(bytes)
}

fn unpacking(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => damaged("truncated: the gzip stream ends early"),
        io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData => damaged(error),
        io::ErrorKind::OutOfMemory => Error::new(ErrorKind::OutOfMemory, error),
        _ => error.into(),
    }
}

fn decode<const N: usize, T>(bytes: &[u8], convert: impl Fn([u8; N]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().copied().map(convert).collect()
}

/// The training and test sets in a folder of MNIST, Fashion-MNIST or KMNIST: the four files under
/// their original names, gzipped or not.
///
/// A sample is a `u8` image of `[height, width, 1]` and an `i32` label.
///
/// # Errors
/// If a file is missing or damaged, or the images and labels do not match.
pub fn mnist(folder: impl AsRef<Path>) -> Result<(Data, Data)> {
    Ok((labelled_images(folder.as_ref(), "train")?, labelled_images(folder.as_ref(), "t10k")?))
}

fn labelled_images(folder: &Path, set: &str) -> Result<Data> {
    let (images_path, images) = read_part(folder, set, "images", 3)?;
    let (labels_path, labels) = read_part(folder, set, "labels", 1)?;
    if images.dim(0) != labels.dim(0) {
        let message = format!(
            "{} has {} images, but {} has {} labels",
            images_path.display(),
            images.dim(0),
            labels_path.display(),
            labels.dim(0)
        );
        return Err(Error::new(ErrorKind::Mismatch, message));
    }
    let labels = decode(rows::bytes(&labels)?, |[label]| i32::from(label));
    Data::from_tensors([images.unsqueeze(3), Tensor::new(&labels, [labels.len()])?])
}

fn read_part(folder: &Path, set: &str, part: &str, rank: usize) -> Result<(PathBuf, Tensor)> {
    // The last spelling is what some unpacking tools make of the original files.
    let names = [("-", ".gz"), ("-", ""), (".", "")]
        .map(|(joint, suffix)| folder.join(format!("{set}-{part}{joint}idx{rank}-ubyte{suffix}")));
    let path = names.iter().find(|path| path.is_file()).unwrap_or(&names[0]);
    let tensor = Idx::new(path).read()?;
    if tensor.dtype() != DType::U8 || tensor.rank() != rank {
        let message = format!(
            "expected {part} (u8, of rank {rank}), but found {}{:?}",
            tensor.dtype(),
            tensor.shape()
        );
        return Err(damaged(message).context(path.display()));
    }
    Ok((path.clone(), tensor))
}
