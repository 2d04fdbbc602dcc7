//! Named tensors in `safetensors` files, as PyTorch and Hugging Face write them.

mod dtypes;
pub mod header;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::fs::File;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use bitgrad_autograd::{Error, ErrorKind, Result, Tensor, internal, try_ops};
use bitgrad_cpu::Buffer;
use bitgrad_ir::FileKind;
use safetensors::tensor::TensorInfo;

use self::dtypes::{decode, stored_as};
use self::header::{Header, MAX_BYTES, Unreadable, Unwritable};
use crate::file::{self, about, damaged};
use crate::save::{FileFormat, write_atomically_with};

/// A `.safetensors` file, whose tensors are read one by one.
///
/// No value is ever rounded. A type that tensors have is kept, and 8-bit floats become `f32`. Other
/// integers become `i32`, or `f64` if one of them does not fit. Complex numbers and floats of fewer
/// than 8 bits are an error when they are asked for.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_data::*};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("arrays.safetensors");
/// write_safetensors(&path, [("x", &Tensor::ones([2, 3])), ("y", &Tensor::arange(2))])?;
/// let file = Safetensors::open(&path)?;
/// assert!(file.names().eq(["x", "y"]));
/// assert_eq!(file.get("y")?.to_vec::<i32>(), [0, 1]);
/// # Ok::<(), Error>(())
/// ```
pub struct Safetensors {
    path: PathBuf,
    file: Mutex<File>,
    /// Where the tensors begin.
    start: u64,
    index: BTreeMap<String, TensorInfo>,
}

impl Safetensors {
    /// Reads the file's header.
    ///
    /// # Errors
    /// If the file cannot be read, is of another kind, or is not whole.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        about(path, || {
            let mut file = file::open(path)?;
            let header = Header::read(&mut file)?.map_err(unreadable)?;
            let (size, whole) = (file.seek(SeekFrom::End(0))?, header.file_bytes());
            if size != whole {
                return Err(damaged(format!("it has {size} bytes, but its header says {whole}")));
            }
            let Header { index, start } = header;
            let index = index.tensors().into_iter().map(|(name, info)| (name, info.clone()));
            Ok(Self { path: path.into(), file: file.into(), start, index: index.collect() })
        })
    }

    /// The names of its tensors, in alphabetical order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.index.keys().map(String::as_str)
    }

    /// Reads one tensor.
    ///
    /// # Errors
    /// If there is none of this name, no tensor can hold its values, or the file cannot be read.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        about(&self.path, || {
            let absent = || Error::new(ErrorKind::Mismatch, format!("it has no tensor `{name}`"));
            let info = self.index.get(name).ok_or_else(absent)?;
            self.read(info).map_err(|error| error.context(format_args!("`{name}`")))
        })
    }

    /// Reads every tensor.
    ///
    /// # Errors
    /// As for [`get`](Self::get).
    pub fn tensors(&self) -> Result<BTreeMap<String, Tensor>> {
        self.names().map(|name| Ok((name.into(), self.get(name)?))).collect()
    }

    fn read(&self, info: &TensorInfo) -> Result<Tensor> {
        let (from, to) = info.data_offsets;
        let mut bytes = Buffer::zeroed(to - from)?;
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(self.start + from as u64))?;
        file.read_exact(&mut bytes)?;
        drop(file);
        decode(info.dtype, &info.shape, bytes)
    }
}

impl fmt::Debug for Safetensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Safetensors({:?}, {} tensors)", self.path, self.index.len())
    }
}

fn unreadable(why: Unreadable) -> Error {
    let hint = match why {
        Unreadable::Damaged(error) => {
            return damaged(format!("its header is cut short or damaged: {error}"));
        }
        Unreadable::OtherKind(start)
            if FileKind::of(&start) == Some(FileKind::Keras) && start.starts_with(b"PK") =>
        {
            "; it is a zip archive, as from `torch.save`: write it with `safetensors.torch.save_file`"
        }
        Unreadable::OtherKind(start) => FileKind::Checkpoint.hint(&start),
        Unreadable::TooLarge => "",
    };
    damaged(format!("it is not a safetensors file{hint}"))
}

/// Writes named tensors as a `.safetensors` file. If that fails, a file that was at `path` stays as it was.
///
/// Signs and other codes of fewer than 8 bits become `i8` or `u8`. All other dtypes are kept.
///
/// # Errors
/// If a name comes twice, a tensor has no values, or the file cannot be written or is of another kind.
pub fn write_safetensors<'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>,
) -> Result<()> {
    let path = path.as_ref();
    let entry = |(name, tensor): (_, &'a Tensor)| (String::from(AsRef::as_ref(&name)), tensor);
    let mut tensors: Vec<(String, &Tensor)> = tensors.into_iter().map(entry).collect();
    // With the widest first, each is aligned for a reader that maps the file.
    tensors.sort_by_cached_key(|(name, tensor)| (Reverse(stored_as(tensor).1), name.clone()));
    let header = about(path, || header_of(&tensors))?;
    write_atomically_with(path, FileFormat::Tensors, |file| {
        about(path, || {
            let mut file = BufWriter::new(file);
            file.write_all(&header)?;
            for (_, tensor) in &tensors {
                let stored = internal::on_host(&try_ops(|| tensor.cast(stored_as(tensor).0))?)?;
                let captured = || Error::new(ErrorKind::Usage, "a captured tensor has no values");
                file.write_all(internal::bytes(&stored).ok_or_else(captured)?)?;
            }
            Ok(file.flush()?)
        })
    })
}

fn header_of(tensors: &[(String, &Tensor)]) -> Result<Vec<u8>> {
    let unwritable = |cause: String| Error::new(ErrorKind::Usage, cause);
    let mut taken = HashSet::from(["__metadata__"]);
    if let Some((name, _)) = tensors.iter().find(|(name, _)| !taken.insert(name)) {
        return Err(unwritable(format!("the name `{name}` is taken")));
    }
    let entries = tensors.iter().map(|(name, it)| (&**name, stored_as(it).1, it.shape()));
    header::encode(None, entries).map_err(|why| match why {
        Unwritable::TooLarge => unwritable(format!("the names take over {MAX_BYTES} bytes")),
        Unwritable::Refused(cause) => unwritable(cause),
    })
}
