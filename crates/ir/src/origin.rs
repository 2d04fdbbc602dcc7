//! Where in the user's program an op came from.

use alloc::sync::Arc;
use core::fmt;
use core::panic::Location;

use crate::{Error, Printable};

/// The layer and line behind an op.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The path of the innermost layer, or the name of a loss.
    pub layer: Option<Arc<str>>,
    /// The user's line.
    pub location: &'static Location<'static>,
    /// Whether the op is part of the gradient of what stands at that line.
    pub backward: bool,
}

impl Origin {
    /// The caller's line, outside any layer.
    #[track_caller]
    pub fn here() -> Self {
        Self { layer: None, location: Location::caller(), backward: false }
    }

    /// The error, which happened here unless it already says where.
    pub fn blame(&self, error: Error) -> Error {
        error.at(self.clone())
    }

    /// The error without its line: for a fault in a file, which the line that read it does not explain.
    pub fn forget_line(error: Error) -> Error {
        error.without_line()
    }

    /// The origin of an op called at `self`, inside these nested calls.
    ///
    /// Within a named layer, the op's own line is the library's. The user's is that of the
    /// outermost call.
    pub fn within(self, frames: &[Self]) -> Self {
        if let Some(gradient) = frames.iter().find(|frame| frame.backward) {
            return gradient.clone();
        }
        match frames.last() {
            Some(Self { layer: Some(layer), .. }) => {
                Self { layer: Some(layer.clone()), ..frames[0].clone() }
            }
            // `Layer::forward` takes its caller's line, which here is the library's.
            Some(library) if library.location.file() == self.location.file() => {
                Self { location: frames[0].location, ..self }
            }
            _ => self,
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.layer.as_deref().map(Printable), self.backward) {
            (Some(layer), false) => write!(f, "in `{layer}`, called ")?,
            (Some(layer), true) => write!(f, "in the gradient of `{layer}`, called ")?,
            (None, true) => f.write_str("in the gradient of the op ")?,
            (None, false) => {}
        }
        write!(f, "at {}", self.location)
    }
}
