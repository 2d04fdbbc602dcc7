//! The `safetensors` container. docs/formats.md specifies the format.
//!
//! Tensors go straight to and from the file, so that no second copy of them is ever in memory.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use bitgrad_autograd::internal::{bytes, from_buffer};
use bitgrad_autograd::{DType, Error, ErrorKind, Result, Tensor};
use bitgrad_cpu::Buffer;
use bitgrad_data::internal::safetensors_header::{
    Header, MAX_BYTES, Unreadable, Unwritable, encode,
};
use bitgrad_data::save::{FileFormat, write_atomically_with};
use bitgrad_ir::{FileKind, Type};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};

use super::header::{self, Progress};

/// The only key of `__metadata__`. Several would be written in an order that varies between runs.
const KEY: &str = "bitgrad";

/// The tensor that holds the checksum. In the metadata, it could not cover the metadata.
const CHECKSUM: &str = "bitgrad/crc32";

/// What a variable can be.
const DTYPES: [(DType, Dtype); 2] = [(DType::F32, Dtype::F32), (DType::I32, Dtype::I32)];

type Tensors = BTreeMap<String, Tensor>;
type Views<'a> = BTreeMap<&'a str, TensorView<'a>>;

pub fn write(path: &Path, tensors: &Tensors, progress: &Progress) -> Result<()> {
    let (header, mut views) = (header::write(progress), views(tensors)?);
    let sum = checksum(&header, &views);
    let sum = TensorView::new(Dtype::U32, Vec::new(), &sum).map_err(unwritable)?;
    if views.insert(CHECKSUM, sum).is_some() {
        return Err(unwritable(format_args!("the path `{CHECKSUM}` is reserved")));
    }
    // The order in which `safetensors` itself writes.
    let mut views = Vec::from_iter(views);
    views.sort_by_key(|(_, view)| Reverse(view.dtype()));
    let entries = views.iter().map(|(path, view)| (*path, view.dtype(), view.shape()));
    let start =
        encode(Some(HashMap::from([(KEY.into(), header)])), entries).map_err(|why| match why {
            Unwritable::TooLarge => {
                unwritable(format_args!("its names and history take over {MAX_BYTES} bytes"))
            }
            Unwritable::Refused(cause) => unwritable(cause),
        })?;
    write_atomically_with(path, FileFormat::Checkpoint, |file| {
        let mut file = BufWriter::new(file);
        let mut parts = [&start[..]].into_iter().chain(views.iter().map(|(_, view)| view.data()));
        let written = parts.try_for_each(|part| file.write_all(part)).and_then(|()| file.flush());
        written.map_err(|error| Error::io(path, error))
    })
}

fn views(tensors: &Tensors) -> Result<Views<'_>> {
    let mut views = Views::new();
    for (path, tensor) in tensors {
        let dtype = DTYPES.iter().find(|(own, _)| *own == tensor.dtype());
        let (_, dtype) = dtype.ok_or_else(|| unknown_dtype(path, tensor.dtype()))?;
        let data = bytes(tensor).expect("variables hold data");
        let view = TensorView::new(*dtype, tensor.shape().into(), data).map_err(unwritable)?;
        views.insert(path, view);
    }
    Ok(views)
}

/// A file of which all but the tensors has been read.
pub struct Opened {
    file: BufReader<File>,
    index: Metadata,
    header: String,
    pub progress: Progress,
}

pub fn open(path: &Path) -> Result<Opened> {
    let mut file = BufReader::new(File::open(path)?);
    let container = Header::read(&mut file)?.map_err(unreadable)?;
    let (found, size, index) =
        (file.get_ref().metadata()?, container.file_bytes(), container.index);
    if found.is_file() && found.len() != size {
        return Err(not_whole(format_args!("it has {} bytes, not {size}", found.len())));
    }
    let header = index.metadata().as_ref().and_then(|entries| entries.get(KEY)).cloned();
    let header = header.ok_or_else(|| {
        let message = format!("it is a safetensors file, but has no `{KEY}` entry in its metadata");
        Error::new(ErrorKind::Format, message)
    })?;
    // Before the tensors, since a newer version may have another checksum.
    Ok(Opened { progress: header::read(&header)?, file, index, header })
}

impl Opened {
    /// Reads the rest, and verifies the checksum.
    pub fn tensors(&mut self) -> Result<Tensors> {
        let mut read = |bytes: &mut [u8]| {
            self.file.read_exact(bytes).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => not_whole(error),
                _ => error.into(),
            })
        };
        let (mut tensors, mut saved) = (Tensors::new(), None);
        for path in self.index.offset_keys() {
            let info = self.index.info(&path).expect("the index lists it");
            if path == CHECKSUM
                && info.dtype == Dtype::U32
                && info.shape.iter().all(|&size| size == 1)
            {
                read(saved.insert([0; 4]))?;
                continue;
            }
            let dtype = DTYPES.iter().find(|(_, theirs)| *theirs == info.dtype);
            let (dtype, _) = dtype.ok_or_else(|| unknown_dtype(&path, info.dtype))?;
            let ty = Type::new(*dtype, &info.shape)
                .map_err(|error| Error::new(ErrorKind::Format, format!("`{path}`: {error}")))?;
            let mut buffer = Buffer::zeroed(ty.bytes())?;
            read(&mut buffer)?;
            tensors.insert(path, from_buffer(ty, buffer));
        }
        if saved != Some(checksum(&self.header, &views(&tensors)?)) {
            let message =
                format!("it is damaged: its checksum, `{CHECKSUM}`, is absent or differs");
            return Err(Error::new(ErrorKind::Format, message));
        }
        Ok(tensors)
    }
}

fn unreadable(why: Unreadable) -> Error {
    match why {
        Unreadable::OtherKind(start) => match FileKind::Checkpoint.hint(&start) {
            "" => not_whole("it does not start as a safetensors file does"),
            hint => Error::new(ErrorKind::Format, format!("it is not a checkpoint{hint}")),
        },
        Unreadable::TooLarge => not_whole("its header is too large"),
        Unreadable::Damaged(error) => not_whole(error),
    }
}

fn not_whole(cause: impl Display) -> Error {
    Error::new(ErrorKind::Format, format!("it is cut short, or is not a checkpoint: {cause}"))
}

/// Of all that the file means, however the container is laid out.
fn checksum(header: &str, views: &Views) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    let mut add = |part: &[u8]| {
        hasher.update(&(part.len() as u64).to_le_bytes());
        hasher.update(part);
    };
    add(header.as_bytes());
    for (path, view) in views {
        let shape: Vec<u8> =
            view.shape().iter().flat_map(|&size| (size as u64).to_le_bytes()).collect();
        let dtype = view.dtype().to_string();
        [path.as_bytes(), dtype.as_bytes(), &shape, view.data()].into_iter().for_each(&mut add);
    }
    hasher.finalize().to_le_bytes()
}

fn unknown_dtype(path: &str, dtype: impl Display) -> Error {
    let message = format!("`{path}` is {dtype}, but a checkpoint holds only F32 and I32");
    Error::new(ErrorKind::Format, message)
}

fn unwritable(error: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the checkpoint cannot be encoded: {error}"))
}
