//! Reads Keras 2 and Larq models from `.h5`, `.keras` and JSON files, and SavedModel folders.
//!
//! `file` opens one, `models` turns its JSON into a `tree` of `layers` and `ops`, `weights` finds
//! each one's tensors, and `flatten` writes the tree out as a graph. Whatever cannot be imported is
//! noted on the way, so that one error names it all.

mod custom;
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

use std::path::{Path, PathBuf};

use bitgrad_autograd::{Error, ErrorKind, Result};

use custom::CustomObjects;
pub use custom::{Config, CustomLayer};
pub use file::SavedLayer;
use file::{Saved, Store};

use crate::format::Format;
use crate::graph::Graph;
use crate::limits::{Limits, damaged};

/// The settings of `Import` that only Keras's files need.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub weights: Option<PathBuf>,
    pub custom: CustomObjects,
}

impl Settings {
    pub fn check_fits(&self, format: Format) -> Result<()> {
        if self.weights.is_some() && format != Format::Keras {
            return Err(Error::new(ErrorKind::Usage, "only a Keras model takes `weights`"));
        }
        Ok(())
    }
}

pub(crate) fn read(path: &Path, settings: &Settings, limits: Limits) -> Result<Graph> {
    let about_weights = |error: Error| match &settings.weights {
        Some(path) => error.context(path.display()),
        None => error,
    };
    let Saved { config, mut store } = file::open(path, limits.max_bytes)?;
    let config = config.ok_or_else(|| {
        damaged(
            "this file holds weights only (`save_weights`), and no model; give it as `weights` \
             beside the model's `to_json`, or save the model with `model.save`",
        )
    })?;
    if let Some(path) = &settings.weights {
        store = file::open(path, limits.max_bytes).map_err(about_weights)?.store;
    }
    let objects = match &store {
        Some(Store::Objects(objects)) => Some(&**objects),
        _ => None,
    };
    let model = models::parse(config, objects, &settings.custom)?;
    let weights = match store {
        Some(store) => weights::find(&model, store),
        None if model.leaves.iter().all(|(_, op)| op.weights().is_empty()) => {
            weights::find(&model, Store::Layers(Vec::new()))
        }
        None => Err(Error::new(
            ErrorKind::Usage,
            "this JSON has no weights; give the file from `save_weights` as `weights`",
        )),
    };
    flatten::graph(model, weights.map_err(about_weights)?, limits.max_layers)
}

/// The JSON of what a model's `compile` was given, if its file has that.
///
/// # Errors
/// If the file is damaged, or takes more than `max_bytes`.
pub fn compile_config(path: &Path, max_bytes: u64) -> Result<Option<String>> {
    let config = file::open(path, max_bytes)?.config.unwrap_or_default();
    let mut places = ["training_config", "compile_config"].into_iter().map(|key| &config[key]);
    let found = places.find(|value| !value.is_null());
    Ok(found.map(|value| value.as_str().map_or_else(|| value.to_string(), String::from)))
}

pub(crate) fn read_weights(path: &Path, limits: Limits) -> Result<Vec<SavedLayer>> {
    match file::open(path, limits.max_bytes)?.store {
        Some(Store::Layers(layers)) => Ok(layers),
        _ => Err(Error::new(
            ErrorKind::Unsupported,
            "only an .h5 file lists its weights by name; import this as a model, or as the \
             `weights` of one",
        )),
    }
}
