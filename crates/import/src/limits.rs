//! What a file may cost, whatever its format.

use std::cell::Cell;
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use bitgrad_autograd::{Error, ErrorKind, Result};

/// `Import` has a setter for each.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub max_bytes: u64,
    pub max_layers: usize,
}

/// The bytes that a file may still make the importer allocate.
pub(crate) struct Budget {
    limit: u64,
    left: Cell<u64>,
    /// What an error says of the limit.
    source: &'static str,
}

impl Budget {
    pub fn new(limit: u64) -> Self {
        Self::from_source(limit, "`max_bytes`")
    }

    pub fn from_source(limit: u64, source: &'static str) -> Self {
        Self { limit, left: Cell::new(limit), source }
    }

    pub fn spend(&self, bytes: u64, what: &str) -> Result<()> {
        let left = self.left.get().checked_sub(bytes).ok_or_else(|| {
            let Self { limit, source, .. } = self;
            damaged(format!("{what} takes {bytes} bytes, past the limit ({source}) of {limit}"))
        })?;
        self.left.set(left);
        Ok(())
    }
}

/// A whole file, or what a pipe gives, of at most `max_bytes`.
pub(crate) fn read_file(path: &Path, max_bytes: u64) -> Result<Vec<u8>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    Budget::new(max_bytes).spend(file.metadata()?.len(), "the file")?;
    file.take(max_bytes).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The error for a file that is damaged, past a limit, or not what it was taken for.
pub(crate) fn damaged(cause: impl Display) -> Error {
    Error::new(ErrorKind::Format, cause)
}

/// The error for a sound file that has something that cannot be imported.
pub(crate) fn unsupported(cause: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, cause)
}
