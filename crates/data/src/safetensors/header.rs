//! What stands in front of the tensors in any `safetensors` file, checkpoints among them: a length,
//! and that many bytes of JSON that say where each tensor lies.

use std::collections::HashMap;
use std::io::{self, Read};

use bitgrad_ir::FileKind;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

/// The format's own limit on the JSON.
pub const MAX_BYTES: u64 = 100_000_000;

/// A header that has been read.
pub struct Header {
    /// Its JSON.
    pub index: Metadata,
    /// Where the tensors begin.
    pub start: u64,
}

/// Why a file has no header.
pub enum Unreadable {
    /// It starts with these bytes, as no `safetensors` file does.
    OtherKind(Vec<u8>),
    /// It claims more than [`MAX_BYTES`].
    TooLarge,
    /// The JSON is cut short, or its tensors do not follow each other.
    Damaged(serde_json::Error),
}

/// Why no header can be written.
pub enum Unwritable {
    /// It would take more than [`MAX_BYTES`].
    TooLarge,
    /// What `safetensors` says is wrong.
    Refused(String),
}

impl Header {
    /// Reads it from the start of a file.
    pub fn read(file: &mut impl Read) -> io::Result<Result<Self, Unreadable>> {
        let (mut start, mut json) = (Vec::new(), Vec::new());
        file.take(FileKind::START as u64).read_to_end(&mut start)?;
        let len = start.first_chunk().map(|len| u64::from_le_bytes(*len));
        let (Some(FileKind::Checkpoint), Some(len)) = (FileKind::of(&start), len) else {
            return Ok(Err(Unreadable::OtherKind(start)));
        };
        if len > MAX_BYTES {
            return Ok(Err(Unreadable::TooLarge));
        }
        start[8..].chain(file).take(len).read_to_end(&mut json)?;
        let index = serde_json::from_slice(&json).map_err(Unreadable::Damaged);
        Ok(index.map(|index| Self { index, start: 8 + len }))
    }

    /// The size of the whole file.
    pub fn file_bytes(&self) -> u64 {
        self.start.saturating_add(self.index.data_len() as u64)
    }
}

/// The header, with its length, for tensors of these names, types and shapes, which follow it in this order.
pub fn encode<'a>(
    metadata: Option<HashMap<String, String>>,
    tensors: impl Iterator<Item = (&'a str, Dtype, &'a [usize])>,
) -> Result<Vec<u8>, Unwritable> {
    let infos = tensors.scan(0, |end, (name, dtype, shape)| {
        let start = *end;
        *end += shape.iter().product::<usize>() * (dtype.bitsize() / 8);
        Some((name.into(), TensorInfo { dtype, shape: shape.into(), data_offsets: (start, *end) }))
    });
    let refused = |error: &dyn ToString| Unwritable::Refused(error.to_string());
    let index = Metadata::new(metadata, infos.collect()).map_err(|error| refused(&error))?;
    let mut json = serde_json::to_vec(&index).map_err(|error| refused(&error))?;
    json.resize(json.len().next_multiple_of(8), b' ');
    match json.len() as u64 {
        len @ ..=MAX_BYTES => Ok([&len.to_le_bytes()[..], &json].concat()),
        _ => Err(Unwritable::TooLarge),
    }
}
