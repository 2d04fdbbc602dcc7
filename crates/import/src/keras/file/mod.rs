//! The two containers: an HDF5 file, and a zip file with one inside.

mod archive;
mod h5;
mod hdf5;
mod json;
mod version;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use bitgrad_autograd::{Error, ErrorKind, Result};
use serde_json::Value;

pub(crate) use archive::{Archive, Location};
pub use h5::SavedLayer;
use hdf5::Hdf5;

use crate::limits::{Budget, damaged};

/// A file's weights, and its model's configuration if it has one.
pub(crate) struct Saved {
    pub config: Option<Value>,
    pub store: Store,
}

pub(crate) enum Store {
    /// `.h5`: one named list for each layer of the outermost model.
    Layers(Vec<SavedLayer>),
    /// `.keras`: one unnamed list for each layer, found by its class and position.
    Archive(Archive),
}

/// The content decides the format: TensorFlow before 2.12 wrote HDF5 under the name `.keras`.
pub(crate) fn open(path: &Path, max_bytes: u64) -> Result<Saved> {
    if path.is_dir() {
        return Err(Error::new(
            ErrorKind::Unsupported,
            "this is a folder; save a SavedModel again with `model.save(\"model.h5\")`",
        ));
    }
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    Budget::new(max_bytes).spend(file.metadata()?.len(), "the file")?;
    file.take(max_bytes).read_to_end(&mut bytes)?;
    if bytes.is_empty() {
        return Err(damaged("the file is empty"));
    }
    if bytes.starts_with(b"PK") {
        let (config, archive) = archive::open(bytes, max_bytes)?;
        return Ok(Saved { config: Some(config), store: Store::Archive(archive) });
    }
    let (config, layers) = h5::open(&Hdf5::open(bytes, max_bytes)?)?;
    Ok(Saved { config, store: Store::Layers(layers) })
}
