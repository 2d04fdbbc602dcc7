//! Tells the formats apart by what a file or a folder holds.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use bitgrad_autograd::{Error, ErrorKind};
use bitgrad_ir::FileKind;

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
        let (metadata, mut start) = (fs::metadata(path)?, Vec::new());
        if metadata.is_dir() {
            return Ok(Some(Self::of_folder(path)));
        }
        if metadata.is_file() {
            File::open(path)?.take(FileKind::START as u64).read_to_end(&mut start)?;
        }
        Ok(match (FileKind::of(&start), &start[..]) {
            (_, [_, _, _, _, b'T', b'F', b'L', b'3', ..]) => Some(Self::Tflite),
            (Some(FileKind::Keras), _) => Some(Self::Keras),
            (Some(FileKind::PackedModel | FileKind::Checkpoint), _) => None,
            (Some(FileKind::Onnx), _) => Some(Self::Onnx),
            _ if start.trim_ascii_start().starts_with(b"{") => Some(Self::Keras),
            _ => Self::of_name(path),
        })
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
