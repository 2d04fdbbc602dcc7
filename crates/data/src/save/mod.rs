//! Saving a file without ever losing another.

mod cell;
mod draft;
mod format;

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use bitgrad_ir::{Error, Result};

pub use cell::as_text;
use draft::Draft;
pub use format::FileFormat;

/// Replaces the file with `bytes`, or leaves it as it was. See [`check_replaceable`].
pub fn write_atomically(path: impl AsRef<Path>, format: FileFormat, bytes: &[u8]) -> Result<()> {
    let path = path.as_ref();
    write_atomically_with(path, format, |file| {
        file.write_all(bytes).map_err(|error| Error::io(path, error))
    })
}

/// Replaces the file with what `write` writes, if that succeeds. See [`check_replaceable`].
pub fn write_atomically_with<T>(
    path: &Path,
    format: FileFormat,
    write: impl FnOnce(&mut File) -> Result<T>,
) -> Result<T> {
    let failed = |error: io::Error| Error::io(path, error);
    if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
        // Renaming onto a pipe or a device would replace it.
        return write(&mut File::create(path).map_err(failed)?);
    }
    let permissions = replaceable(path, format).map_err(failed)?;
    let target = behind_links(path);
    let mut draft = Draft::beside(&target).map_err(failed)?;
    if let Some(permissions) = permissions {
        draft.file().set_permissions(permissions).map_err(failed)?;
    }
    let result = write(draft.file())?;
    draft.file().sync_all().map_err(failed)?;
    // Writing may have taken hours.
    check_replaceable(path, format)?;
    draft.rename(&target).map_err(failed)?;
    Ok(result)
}

/// Refuses a file that is read-only, or that holds anything but `format`.
pub fn check_replaceable(path: &Path, format: FileFormat) -> Result<()> {
    replaceable(path, format).map(drop).map_err(|error| Error::io(path, error))
}

/// The permissions of the file that a save would replace, if there is one.
fn replaceable(path: &Path, format: FileFormat) -> io::Result<Option<Permissions>> {
    let existing = match fs::metadata(path) {
        Ok(existing) if existing.is_file() => existing,
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => return Ok(None),
    };
    // A rename asks only the folder's permission, and root needs none.
    if existing.permissions().readonly() {
        let cause = "it is read-only, so it was not replaced";
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, cause));
    }
    let file = File::options().read(true).write(true).open(path)?;
    if existing.len() > 0 && !format.is_in(&file)? {
        let cause =
            format!("it is not {format}, so it was not replaced; remove it, or save elsewhere");
        return Err(io::Error::new(io::ErrorKind::AlreadyExists, cause));
    }
    Ok(Some(existing.permissions()))
}

/// Where a chain of symbolic links ends, whether or not a file is there.
fn behind_links(path: &Path) -> PathBuf {
    /// Above what any system follows, so `replaceable` has refused a longer chain.
    const MAX_LINKS: usize = 64;
    let next = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let chain = std::iter::successors(Some(path.into()), next);
    chain.take(MAX_LINKS).last().expect("the chain starts with the path")
}
