//! The settings of [`Import`] for Keras's files.

use std::path::Path;
use std::sync::Arc;

use bitgrad_autograd::{Constraint, Cx, Regularizer, Result, Tensor};
use bitgrad_layers::quantizers::Quantizer;

use crate::import::Import;
use crate::keras::{Config, CustomLayer};

impl Import {
    /// Takes a Keras model's weights from here, as its `load_weights` does. The model may then be
    /// the JSON of `to_json`. This is anything that `save_weights` or `save` writes; for a TensorFlow
    /// checkpoint, its `.index` file or the prefix of its files.
    pub fn weights(mut self, path: impl AsRef<Path>) -> Self {
        self.keras.weights = Some(path.as_ref().into());
        self
    }

    /// Supplies the Keras layers of this class, or the activation function or `Lambda` of this name.
    /// `make` is called for each, with its configuration.
    ///
    /// ```no_run
    /// # use {bitgrad_autograd::*, bitgrad_import::*};
    /// let import = Import::new("model.h5").custom_layer("Scale", |config| {
    ///     let offset = config.number("offset")?;
    ///     let layer = CustomLayer::new(move |_, call| call.input() * call.weight("gamma") + offset);
    ///     Ok(layer.param("gamma"))
    /// });
    /// ```
    pub fn custom_layer(
        mut self,
        name: impl Into<String>,
        make: impl Fn(&Config) -> Result<CustomLayer> + Send + Sync + 'static,
    ) -> Self {
        self.keras.custom.layers.0.insert(name.into(), Arc::new(make));
        self
    }

    /// Supplies the function of the `Lambda` layer of this name, or an activation function. It is a
    /// [`custom_layer`](Self::custom_layer) without settings or weights, and takes the layer's inputs.
    pub fn lambda(
        self,
        name: impl Into<String>,
        function: impl Fn(&Cx, &[Tensor]) -> Tensor + Send + Sync + 'static,
    ) -> Self {
        let layer = CustomLayer::new(move |cx, call| function(cx, call.inputs()));
        self.custom_layer(name, move |_| Ok(layer.clone()))
    }

    /// Supplies the quantizers of this class or function name, whether a Larq layer holds them or
    /// they stand alone, as a `Lambda` of this name may. Products run packed on their codes.
    /// Its [variables](Quantizer::variables) get the file's values, and must have Python's names, order and shapes.
    pub fn custom_quantizer<Q: Quantizer>(
        mut self,
        name: impl Into<String>,
        make: impl Fn(&Config) -> Result<Q> + Send + Sync + 'static,
    ) -> Self {
        let make = move |config: &Config| Ok(Arc::new(make(config)?) as Arc<dyn Quantizer>);
        self.keras.custom.quantizers.0.insert(name.into(), Arc::new(make));
        self
    }

    /// Supplies the Keras constraints of this class or function name. Only training needs them.
    pub fn custom_constraint(
        mut self,
        name: impl Into<String>,
        make: impl Fn(&Config) -> Result<Constraint> + Send + Sync + 'static,
    ) -> Self {
        self.keras.custom.constraints.0.insert(name.into(), Arc::new(make));
        self
    }

    /// Supplies the Keras regularizers of this class or function name. Only training needs them.
    pub fn custom_regularizer(
        mut self,
        name: impl Into<String>,
        make: impl Fn(&Config) -> Result<Regularizer> + Send + Sync + 'static,
    ) -> Self {
        self.keras.custom.regularizers.0.insert(name.into(), Arc::new(make));
        self
    }
}
