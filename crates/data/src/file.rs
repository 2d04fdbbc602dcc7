//! What the readers share.

use std::fmt::Display;
use std::fs::File;
use std::path::Path;

use bitgrad_autograd::{Error, ErrorKind, Result};

/// Runs `body`, and puts the path in front of its error.
pub(crate) fn about<T>(path: &Path, body: impl FnOnce() -> Result<T>) -> Result<T> {
    body().map_err(|error| error.context(path.display()))
}

/// The error for a file that is damaged, or is not what it was taken for.
pub(crate) fn damaged(cause: impl Display) -> Error {
    Error::new(ErrorKind::Format, cause)
}

/// Opens a file that is not empty.
pub(crate) fn open(path: &Path) -> Result<File> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_dir() {
        return Err(Error::new(ErrorKind::Io, "this is a folder, not a file"));
    }
    if metadata.is_file() && metadata.len() == 0 {
        return Err(damaged("the file is empty"));
    }
    Ok(file)
}
