//! The `.h5` layout, for whole models and for weights alone.

use bitgrad_autograd::{Result, Tensor};
use serde_json::Value;

use super::hdf5::{Attributes, Hdf5, broken};
use super::json;
use super::version::check_version;
use crate::limits::damaged;

const TRAINING: &str = "training_config";

/// The weights that an `.h5` file holds for one layer. A nested model counts as one layer.
#[derive(Clone, Debug)]
pub struct SavedLayer {
    pub(crate) name: String,
    pub(crate) weights: Vec<(String, Tensor)>,
}

impl SavedLayer {
    /// The layer's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Each weight's name, such as `dense/kernel:0`, and its `f32` values, in the file's order.
    pub fn weights(&self) -> &[(String, Tensor)] {
        &self.weights
    }
}

/// Whether the file has this layout, and not that of a `.weights.h5` file.
pub(super) fn has_names(file: &Hdf5) -> Result<bool> {
    let (root, is_vars) = (file.root(), |group: &String| group == "vars");
    Ok(!root.groups().map_err(broken)?.iter().any(is_vars)
        || Attributes::of(&root)?.list("layer_names").is_some())
}

/// The model's configuration, if there is one, and the weights.
pub(super) fn open(file: &Hdf5) -> Result<(Option<Value>, Vec<SavedLayer>)> {
    let root = file.root();
    let attributes = Attributes::of(&root)?;
    check_version(attributes.text("keras_version"))?;
    let mut config = attributes.text("model_config").map(json::parse).transpose()?;
    // Where a SavedModel has it. It stays text, since a model opens whatever is in it.
    if let (Some(Value::Object(config)), Some(text)) = (&mut config, attributes.text(TRAINING)) {
        config.insert(TRAINING.into(), text.into());
    }
    let groups = root.groups().map_err(broken)?;
    let is_whole = groups.iter().any(|group| group == "model_weights");
    let top = if is_whole { root.group("model_weights").map_err(broken)? } else { root };
    let names = Attributes::of(&top)?.list("layer_names");
    let names = names.ok_or_else(|| damaged("this HDF5 file holds no Keras layers"))?;
    let layer = |name: String| {
        let read = || {
            let group = top.group(&name).map_err(broken)?;
            let names = Attributes::of(&group)?.list("weight_names");
            let names = names.ok_or_else(|| damaged("the list of its weights is missing"))?;
            names
                .into_iter()
                .map(|name| file.tensor(&group, &name).map(|tensor| (name, tensor)))
                .collect()
        };
        let weights: Result<_> = read();
        Ok(SavedLayer {
            weights: weights.map_err(|error| error.context(format_args!("layer {name:?}")))?,
            name,
        })
    };
    Ok((config, names.into_iter().map(layer).collect::<Result<_>>()?))
}
