//! The data crate's tests, one module per topic.

mod augment;
mod cifar;
#[cfg(feature = "csv")]
mod csv;
#[cfg(feature = "idx")]
mod idx;
#[cfg(feature = "images")]
mod images;
#[cfg(feature = "npy")]
mod npy;
mod padded;
mod pipeline;

use std::fmt::Debug;
use std::path::PathBuf;

use bitgrad_autograd::{ErrorKind, Result};
use tempfile::TempDir;

/// A folder that is removed when the test ends.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        path
    }
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T>, kind: ErrorKind, phrases: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for phrase in phrases {
        assert!(error.to_string().contains(phrase), "`{phrase}` is not in: {error}");
    }
}

/// The file with each of its bits flipped in turn.
#[cfg(any(feature = "csv", feature = "idx", feature = "images", feature = "npy"))]
fn bit_flips(file: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    (0..file.len() * 8).map(|bit| {
        let mut flipped = file.to_vec();
        flipped[bit / 8] ^= 1 << (bit % 8);
        flipped
    })
}
