//! Reads Keras 2 and Larq models from `.h5` and `.keras` files.
//!
//! `file` opens one, `models` turns its JSON into a `tree` of `layers` and `ops`, `weights` finds
//! each one's tensors, and `flatten` writes the tree out as a graph. Whatever cannot be imported is
//! noted on the way, so that one error names it all.

mod entries;
mod file;
mod flatten;
mod functional;
mod layers;
mod models;
mod operands;
mod ops;
mod options;
mod tree;
mod weights;

use std::path::Path;

use bitgrad_autograd::{Error, ErrorKind, Result};

pub use file::SavedLayer;
use file::{Saved, Store};

use crate::graph::Graph;
use crate::limits::{Limits, damaged};

pub(crate) fn read(path: &Path, limits: Limits) -> Result<Graph> {
    let Saved { config, store } = file::open(path, limits.max_bytes)?;
    let config = config.ok_or_else(|| {
        damaged(
            "this file holds weights only (`save_weights`), and no model; save the model with \
             `model.save`",
        )
    })?;
    let archive = match &store {
        Store::Archive(archive) => Some(archive),
        Store::Layers(_) => None,
    };
    let model = models::parse(config, archive)?;
    let weights = weights::find(&model, store)?;
    flatten::graph(model, weights, limits.max_layers)
}

pub(crate) fn read_weights(path: &Path, limits: Limits) -> Result<Vec<SavedLayer>> {
    match file::open(path, limits.max_bytes)?.store {
        Store::Layers(layers) => Ok(layers),
        Store::Archive(_) => Err(Error::new(
            ErrorKind::Unsupported,
            "a .keras file has no names for its weights; import it as a model",
        )),
    }
}
