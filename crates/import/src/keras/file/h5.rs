//! The `.h5` layout, for whole models and for weights alone.

use bitgrad_autograd::{Result, Tensor};
use serde_json::Value;

use super::hdf5::{Attributes, Hdf5, broken};
use super::json;
use super::version::check_version;
use crate::limits::damaged;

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

/// The model's configuration, if there is one, and the weights.
pub(super) fn open(file: &Hdf5) -> Result<(Option<Value>, Vec<SavedLayer>)> {
    let root = file.root();
    let attributes = Attributes::of(&root)?;
    check_version(attributes.text("keras_version"))?;
    let config = attributes.text("model_config").map(json::parse).transpose()?;
    let groups = root.groups().map_err(broken)?;
    let has = |name: &str| groups.iter().any(|group| group == name);
    let top =
        if has("model_weights") { root.group("model_weights").map_err(broken)? } else { root };
    let Some(names) = Attributes::of(&top)?.list("layer_names") else {
        return Err(damaged(if has("vars") {
            "this file holds weights only, without their names (`.weights.h5`); save the model \
             with `model.save`"
        } else {
            "this HDF5 file holds no Keras layers"
        }));
    };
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
