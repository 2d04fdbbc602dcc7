//! Tells the formats apart by what a file or a folder holds.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use bitgrad_autograd::{Error, ErrorKind, Result};
use bitgrad_ir::FileKind;

use crate::limits::damaged;

/// A format that has a reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// An `.h5`, `.keras` or JSON file, or a SavedModel folder.
    Keras,
    /// ONNX, with or without QONNX's quantizers.
    Onnx,
    /// A TensorFlow Lite flatbuffer.
    Tflite,
    /// A folder that Hugging Face's `save_pretrained` wrote.
    Transformers,
}

impl Format {
    /// The content decides, and the name only where the content is of no known kind, as that of a
    /// damaged file is. A pipe can be read only once, so it is not looked into.
    ///
    /// # Errors
    /// If the path cannot be read.
    pub fn of(path: &Path) -> io::Result<Option<Self>> {
        if path.is_dir() {
            return Ok(Some(Self::of_folder(path)));
        }
        let start = start_of(path)?;
        Ok(match (FileKind::of(&start), &start[..]) {
            (_, [_, _, _, _, b'T', b'F', b'L', b'3', ..]) => Some(Self::Tflite),
            (Some(FileKind::Keras), _) => Some(Self::Keras),
            (Some(FileKind::PackedModel | FileKind::Checkpoint), _) => None,
            (Some(FileKind::Onnx), _) => Some(Self::Onnx),
            _ if start.trim_ascii_start().starts_with(b"{") => Some(Self::Keras),
            _ => Self::of_name(path),
        })
    }

    /// The format to read it in, or an error that says what else it is.
    pub(crate) fn to_read(path: &Path) -> Result<Self> {
        let start = start_of(path)?;
        if is_from_torch_save(&start) {
            let message = "this file is from `torch.save`, and only Python can load it; export the model \
                           with `torch.onnx.export`, or save its `state_dict` as safetensors for `TorchWeights`";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        match Self::of(path)? {
            Some(format) => Ok(format),
            // Keras's reader can read a pipe, and a file that starts in some other way.
            None if cfg!(feature = "keras") && FileKind::of(&start).is_none() => Ok(Self::Keras),
            None => {
                let hint = FileKind::Keras.hint(&start);
                Err(damaged(format!("not a Keras, ONNX or TFLite model{hint}")))
            }
        }
    }

    fn of_folder(folder: &Path) -> Self {
        let has = |name| folder.join(name).exists();
        let is_keras = has("saved_model.pb") || has("model.weights.h5");
        if has("config.json") && !is_keras { Self::Transformers } else { Self::Keras }
    }

    fn of_name(path: &Path) -> Option<Self> {
        match &*path.extension()?.to_string_lossy().to_lowercase() {
            "h5" | "hdf5" | "json" | "keras" => Some(Self::Keras),
            "onnx" | "qonnx" => Some(Self::Onnx),
            "tflite" => Some(Self::Tflite),
            _ => None,
        }
    }

    /// The error for a format whose reader was left out of the build.
    pub(crate) fn is_turned_off(self) -> Error {
        let (what, feature) = match self {
            Self::Keras => ("a Keras", "keras"),
            Self::Onnx => ("an ONNX", "onnx"),
            Self::Tflite => ("a TFLite", "tflite"),
            Self::Transformers => ("a Hugging Face", "transformers"),
        };
        let message = format!("reading {what} model needs bitgrad's feature `{feature}`");
        Error::new(ErrorKind::Unsupported, message)
    }
}

/// Enough of a file to hold the name of a zip file's first member. Nothing of a pipe or a folder.
fn start_of(path: &Path) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    if fs::metadata(path)?.is_file() {
        File::open(path)?.take(512).read_to_end(&mut start)?;
    }
    Ok(start)
}

/// A zip file whose first member is `NAME/data.pkl`, or the pickle of PyTorch before 1.6.
fn is_from_torch_save(start: &[u8]) -> bool {
    let first_member = || {
        let len = u16::from_le_bytes(*start.strip_prefix(b"PK\x03\x04")?.get(22..)?.first_chunk()?);
        start.get(30..30 + usize::from(len))
    };
    first_member().is_some_and(|name| name.ends_with(b"/data.pkl"))
        || start.starts_with(b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46")
}
