//! Tells files apart by their first bytes, so that a reader can say what it was given instead.

/// A file that people take for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    /// A `.bnn` file.
    PackedModel,
    /// A `safetensors` file.
    Checkpoint,
    /// An HDF5 or zip file.
    Keras,
    /// An ONNX model.
    Onnx,
    /// What a clone made without Git LFS has in a large file's place.
    LfsPointer,
}

impl FileKind {
    /// The first bytes that [`FileKind::of`] needs.
    pub const START: usize = 24;

    /// What a file that starts like this is, if it is any of these.
    pub fn of(start: &[u8]) -> Option<Self> {
        match start {
            // First, since the length that it starts with may read as any letters.
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Some(Self::Checkpoint),
            [0x89, b'B', b'N', b'N', ..] => Some(Self::PackedModel),
            [0x89, b'H', b'D', b'F', ..] | [b'P', b'K', ..] => Some(Self::Keras),
            // The IR version, and the key of one of the fields that can follow it.
            [0x08, 1..=0x7f, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42, ..] => {
                Some(Self::Onnx)
            }
            _ => start.starts_with(b"version https://git-lfs").then_some(Self::LfsPointer),
        }
    }

    /// The end of a message that refuses a file, which says what else it seems to be, or nothing.
    pub fn hint(self, start: &[u8]) -> &'static str {
        match Self::of(start).filter(|&kind| kind != self) {
            Some(Self::PackedModel) => "; it looks like a packed model, which `Model::load` reads",
            Some(Self::Checkpoint) => {
                "; it looks like a checkpoint, which holds no model: restore it, and export that"
            }
            Some(Self::Keras) => {
                "; it looks like a Keras model, which `keras::import` and `bitgrad import` read"
            }
            Some(Self::Onnx) => "; it looks like an ONNX model, which `import` reads",
            Some(Self::LfsPointer) => "; it looks like a Git LFS pointer: run `git lfs pull`",
            None => "",
        }
    }
}
