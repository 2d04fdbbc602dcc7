//! The hidden file that a save writes, and then renames.
//!
//! A draft is locked for as long as its save goes on, and the system unlocks it when the process
//! dies. So a draft that can be locked is abandoned. Only the holder of the lock removes or renames
//! one. Drafts are numbered, so that finding them needs no listing of a folder that may be huge.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use same_file::Handle;

/// This many numbers are always searched, since saves that have ended leave gaps.
const SEARCHED: usize = 16;
const AT_ONCE: usize = 1024;
/// Of the target's name. File systems allow 255.
const NAME_BYTES: usize = 100;

/// A locked draft, which is removed when it is dropped.
pub(super) struct Draft {
    path: PathBuf,
    handle: Handle,
}

impl Draft {
    /// Clears the abandoned drafts of `target`, and starts a new one.
    pub fn beside(target: &Path) -> io::Result<Self> {
        let name = target.file_name().ok_or(io::ErrorKind::InvalidFilename)?.to_string_lossy();
        let name = &name[..name.floor_char_boundary(NAME_BYTES)];
        let path = |number| target.with_file_name(format!(".{name}.{number}.bitgrad-draft"));
        for number in 0.. {
            match fs::symlink_metadata(path(number)) {
                Ok(found) if found.is_file() => drop(Self::abandoned(path(number))),
                Err(_) if number >= SEARCHED => break,
                _ => {}
            }
        }
        let mut drafts = (0..AT_ONCE).filter_map(|number| Self::create(path(number)).transpose());
        drafts.next().unwrap_or_else(|| Err(io::Error::other("too many saves to it are under way")))
    }

    pub fn file(&mut self) -> &mut File {
        self.handle.as_file_mut()
    }

    pub fn rename(self, target: &Path) -> io::Result<()> {
        if !self.is_in_place() {
            return Err(io::Error::other("its draft was removed while it was being written"));
        }
        fs::rename(&self.path, target)
    }

    fn abandoned(path: PathBuf) -> Option<Self> {
        let file = File::options().write(true).open(&path).ok()?;
        file.try_lock().ok()?;
        Some(Self { path, handle: Handle::from_file(file).ok()? })
    }

    /// `None` if another save has this path, or took the file for abandoned before it was locked.
    fn create(path: PathBuf) -> io::Result<Option<Self>> {
        let file = match File::create_new(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(None),
            file => file?,
        };
        // Where a file system has no locks, no draft counts as abandoned.
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            return Ok(None);
        }
        let draft = Self { path, handle: Handle::from_file(file)? };
        Ok(draft.is_in_place().then_some(draft))
    }

    fn is_in_place(&self) -> bool {
        Handle::from_path(&self.path).is_ok_and(|found| found == self.handle)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if self.is_in_place() {
            // If this fails, the next save tries again.
            let _ = fs::remove_file(&self.path);
        }
    }
}
