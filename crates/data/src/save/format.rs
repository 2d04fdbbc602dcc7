//! The formats that are saved, and how each is known by its content.

use std::fmt;
use std::io::{self, Read};

use bitgrad_ir::FileKind;

/// What a save writes, and so the only thing that it may replace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileFormat {
    /// A `.bnn` file.
    PackedModel,
    /// A `safetensors` file with bitgrad's entry in its metadata.
    Checkpoint,
    /// Any other `safetensors` file.
    Tensors,
    /// An ONNX model.
    Onnx,
    /// NumPy's `.npy`.
    Npy,
    /// A CSV file whose first column is `epoch`.
    History,
    /// An SVG picture.
    Svg,
}

impl FileFormat {
    /// Only the start is looked at, so a damaged file may be saved again.
    pub(super) fn is_in(self, mut file: impl Read) -> io::Result<bool> {
        let mut start = Vec::new();
        file.by_ref().take(FileKind::START as u64).read_to_end(&mut start)?;
        let kind = FileKind::of(&start);
        Ok(match self {
            Self::PackedModel => kind == Some(FileKind::PackedModel),
            Self::Checkpoint | Self::Tensors if kind == Some(FileKind::Checkpoint) => {
                // The key of the metadata. Any file may have tensors named `bitgrad/..`.
                const OURS: &[u8] = br#""bitgrad":""#;
                let header = u32::from_le_bytes([start[0], start[1], start[2], start[3]]);
                let rest = (u64::from(header) + 8).saturating_sub(start.len() as u64);
                file.take(rest).read_to_end(&mut start)?;
                start.windows(OURS.len()).any(|key| key == OURS) == (self == Self::Checkpoint)
            }
            Self::Checkpoint | Self::Tensors => false,
            Self::Onnx => kind == Some(FileKind::Onnx),
            Self::Npy => start.starts_with(b"\x93NUMPY"),
            Self::History => {
                matches!(start.strip_prefix(b"epoch"), Some([b',' | b'\r' | b'\n', ..]))
            }
            Self::Svg => start.starts_with(b"<svg"),
        })
    }
}

impl fmt::Display for FileFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PackedModel => "a .bnn model",
            Self::Checkpoint => "a checkpoint",
            Self::Tensors => "a plain safetensors file",
            Self::Onnx => "an ONNX model",
            Self::Npy => "a .npy file",
            Self::History => "a training history",
            Self::Svg => "an SVG plot",
        })
    }
}
