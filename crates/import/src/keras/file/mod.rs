//! The containers: HDF5, a zip file with HDF5 inside, JSON, a SavedModel and its checkpoint.

mod archive;
mod bytes;
mod checkpoint;
mod h5;
mod hdf5;
mod json;
mod objects;
mod saved_model;
mod values;
mod version;

use std::path::Path;

use bitgrad_autograd::Result;
use serde_json::Value;

use archive::Archive;
use bytes::JSON_WEIGHT;
use checkpoint::Checkpoint;
pub use h5::SavedLayer;
use hdf5::Hdf5;
pub(crate) use objects::{Location, Objects, Rank};

use crate::limits::{Budget, damaged, read_file};

/// A model's configuration, its weights, or both.
pub(crate) struct Saved {
    pub config: Option<Value>,
    pub store: Option<Store>,
}

pub(crate) enum Store {
    /// `.h5`: one named list for each layer of the outermost model.
    Layers(Vec<SavedLayer>),
    /// All other containers.
    Objects(Box<dyn Objects>),
}

impl Saved {
    fn of(config: Option<Value>, objects: impl Objects + 'static) -> Self {
        Self { config, store: Some(Store::Objects(Box::new(objects))) }
    }
}

/// The content decides the format: TensorFlow before 2.12 wrote HDF5 under the name `.keras`.
pub(crate) fn open(path: &Path, max_bytes: u64) -> Result<Saved> {
    if let Some(prefix) = Checkpoint::prefix(path) {
        return Ok(Saved::of(None, Checkpoint::open(&prefix, max_bytes)?));
    }
    if path.is_dir() {
        let (config, checkpoint) = saved_model::open(path, max_bytes)?;
        return Ok(Saved::of(Some(config), checkpoint));
    }
    let bytes = read_file(path, max_bytes)?;
    if bytes.is_empty() {
        return Err(damaged("the file is empty"));
    }
    if bytes.starts_with(b"PK") {
        let (config, archive) = archive::open(bytes, max_bytes)?;
        return Ok(Saved::of(Some(config), archive));
    }
    if json::is_document(&bytes) {
        Budget::new(max_bytes).spend(bytes.len() as u64 * JSON_WEIGHT, "once parsed, the file")?;
        return Ok(Saved { config: Some(json::document(&bytes)?), store: None });
    }
    let file = Hdf5::open(bytes, max_bytes)?;
    if !h5::has_names(&file)? {
        return Ok(Saved::of(None, Archive::new(file)?));
    }
    let (config, layers) = h5::open(&file)?;
    Ok(Saved { config, store: Some(Store::Layers(layers)) })
}
