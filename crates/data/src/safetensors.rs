//! Named tensors in `safetensors` files, as PyTorch and Hugging Face write them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::fs::File;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use bitgrad_autograd::{DType, Error, ErrorKind, Result, Tensor, internal, try_ops};
use bitgrad_cpu::Buffer;
use bitgrad_ir::{FileKind, Type};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::file::{self, about, damaged};
use crate::save::{FileFormat, write_atomically_with};

/// The format's own limit on the JSON in front of the tensors.
const MAX_HEADER: u64 = 100_000_000;

/// The types whose bytes are the same in a tensor and in a file.
const SAME_BYTES: [(DType, Dtype); 7] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F64, Dtype::F64),
    (DType::I32, Dtype::I32),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
];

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
            let header = read_header(&mut file)?;
            let index: Metadata = serde_json::from_slice(&header)
                .map_err(|error| damaged(format!("its header is cut short or damaged: {error}")))?;
            let (start, size) = (8 + header.len() as u64, file.seek(SeekFrom::End(0))?);
            let whole = start.saturating_add(index.data_len() as u64);
            if size != whole {
                return Err(damaged(format!("it has {size} bytes, but its header says {whole}")));
            }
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

fn read_header(file: &mut File) -> Result<Vec<u8>> {
    let (mut start, mut header) = (Vec::new(), Vec::new());
    file.take(FileKind::START as u64).read_to_end(&mut start)?;
    let len = start.first_chunk().map(|len| u64::from_le_bytes(*len));
    let (Some(FileKind::Checkpoint), Some(len @ ..=MAX_HEADER)) = (FileKind::of(&start), len)
    else {
        let hint = match FileKind::of(&start) {
            Some(FileKind::Keras) if start.starts_with(b"PK") => {
                "; it is a zip archive, as from `torch.save`: write it with `safetensors.torch.save_file`"
            }
            _ => FileKind::Checkpoint.hint(&start),
        };
        return Err(damaged(format!("it is not a safetensors file{hint}")));
    };
    start[8..].chain(file).take(len).read_to_end(&mut header)?;
    Ok(header)
}

fn decode(dtype: Dtype, shape: &[usize], bytes: Buffer) -> Result<Tensor> {
    let tensor =
        |dtype, bytes| Ok::<_, Error>(internal::from_buffer(Type::new(dtype, shape)?, bytes));
    if let Some(&(same, _)) = SAME_BYTES.iter().find(|(_, theirs)| *theirs == dtype) {
        return tensor(same, bytes);
    }
    let small_float: fn(u8) -> f32 = match dtype {
        Dtype::BOOL => {
            return tensor(DType::U8, bytes).and_then(|x| try_ops(|| x.cast(DType::Bool)));
        }
        Dtype::I16 => return integers(&bytes, shape, |it| i16::from_le_bytes(it).into()),
        Dtype::U16 => return integers(&bytes, shape, |it| u16::from_le_bytes(it).into()),
        Dtype::U32 => return integers(&bytes, shape, |it| u32::from_le_bytes(it).into()),
        Dtype::I64 => return integers(&bytes, shape, |it| i64::from_le_bytes(it).into()),
        Dtype::U64 => return integers(&bytes, shape, |it| u64::from_le_bytes(it).into()),
        Dtype::F8_E4M3 => |byte| if byte & 0x7F == 0x7F { f32::NAN } else { float(byte, 3, 7) },
        Dtype::F8_E5M2 => |byte| match byte & 0x7F {
            0x7C => float(byte, 2, 15) * f32::INFINITY,
            0x7D.. => f32::NAN,
            _ => float(byte, 2, 15),
        },
        Dtype::F8_E4M3FNUZ => |byte| if byte == 0x80 { f32::NAN } else { float(byte, 3, 8) },
        Dtype::F8_E5M2FNUZ => |byte| if byte == 0x80 { f32::NAN } else { float(byte, 2, 16) },
        Dtype::F8_E8M0 => {
            |byte| if byte == 0xFF { f32::NAN } else { two_to(i32::from(byte) - 127) }
        }
        _ => return Err(Error::new(ErrorKind::Unsupported, format!("no tensor can hold {dtype}"))),
    };
    let table: [f32; 256] = std::array::from_fn(|byte| small_float(byte as u8));
    Tensor::from_vec(bytes.iter().map(|&byte| table[usize::from(byte)]).collect(), shape)
}

/// A byte as a sign, an exponent and a mantissa.
fn float(byte: u8, mantissa_bits: i32, bias: i32) -> f32 {
    let one = 1 << mantissa_bits;
    let (exponent, mantissa) = (i32::from(byte & 0x7F) / one, i32::from(byte) % one);
    let units = if exponent == 0 { mantissa } else { one + mantissa };
    let size = units as f32 * two_to(exponent.max(1) - bias - mantissa_bits);
    if byte < 0x80 { size } else { -size }
}

fn two_to(exponent: i32) -> f32 {
    f64::from_bits(((exponent + 1023) as u64) << 52) as f32
}

fn integers<const N: usize>(
    bytes: &[u8],
    shape: &[usize],
    read: fn([u8; N]) -> i128,
) -> Result<Tensor> {
    let values = || bytes.as_chunks().0.iter().map(|&element| read(element));
    if values().all(|value| i32::try_from(value).is_ok()) {
        return Tensor::from_vec(values().map(|value| value as i32).collect(), shape);
    }
    match values().find(|&value| value as f64 as i128 != value) {
        None => Tensor::from_vec(values().map(|value| value as f64).collect(), shape),
        Some(value) => {
            Err(Error::new(ErrorKind::Unsupported, format!("no tensor can hold {value}")))
        }
    }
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
    let header = about(path, || header(&tensors))?;
    write_atomically_with(path, FileFormat::Tensors, |file| {
        about(path, || {
            let mut file = BufWriter::new(file);
            file.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;
            for (_, tensor) in &tensors {
                let stored = internal::on_host(&try_ops(|| tensor.cast(stored_as(tensor).0))?)?;
                let captured = || Error::new(ErrorKind::Usage, "a captured tensor has no values");
                file.write_all(internal::bytes(&stored).ok_or_else(captured)?)?;
            }
            Ok(file.flush()?)
        })
    })
}

/// The type whose bytes a file holds, and what the file calls it.
fn stored_as(tensor: &Tensor) -> (DType, Dtype) {
    match (tensor.dtype(), SAME_BYTES.iter().find(|(own, _)| *own == tensor.dtype())) {
        (_, Some(&same)) => same,
        (DType::Bool, _) => (DType::U8, Dtype::BOOL),
        (codes, _) if codes.is_signed() => (DType::I8, Dtype::I8),
        _ => (DType::U8, Dtype::U8),
    }
}

fn header(tensors: &[(String, &Tensor)]) -> Result<Vec<u8>> {
    let unwritable = |cause: &dyn fmt::Display| Error::new(ErrorKind::Usage, cause);
    let (mut taken, mut infos, mut end) = (HashSet::from(["__metadata__"]), Vec::new(), 0);
    for (name, tensor) in tensors {
        if !taken.insert(name) {
            return Err(unwritable(&format_args!("the name `{name}` is taken")));
        }
        let (start, (own, dtype)) = (end, stored_as(tensor));
        end += tensor.size() * (own.bits() / 8);
        let info = TensorInfo { dtype, shape: tensor.shape().into(), data_offsets: (start, end) };
        infos.push((name.clone(), info));
    }
    let index = Metadata::new(None, infos).map_err(|error| unwritable(&error))?;
    let mut header = serde_json::to_vec(&index).map_err(|error| unwritable(&error))?;
    header.resize(header.len().next_multiple_of(8), b' ');
    match header.len() as u64 {
        ..=MAX_HEADER => Ok(header),
        _ => Err(unwritable(&format_args!("the names take over {MAX_HEADER} bytes"))),
    }
}
