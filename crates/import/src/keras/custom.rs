//! What a user supplies in the place of Python code: Keras's `custom_objects`.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bitgrad_autograd::{Constraint, Cx, Error, ErrorKind, Regularizer, Result, Role, Tensor};
use bitgrad_layers::quantizers::Quantizer;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::graph::{Custom, LayerCall};

/// What a Python object's `get_config` saved. Each getter fails if its key is absent, or holds
/// something else.
#[derive(Clone, Debug)]
pub struct Config(pub(super) Map<String, Value>);

impl Config {
    /// Whether the key is there, and not `None`.
    pub fn has(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(|value| !value.is_null())
    }

    /// An `int` or a `float`.
    pub fn number(&self, key: &str) -> Result<f64> {
        self.get(key, "a number")
    }

    /// A list or a tuple of numbers.
    pub fn numbers(&self, key: &str) -> Result<Vec<f64>> {
        self.get(key, "a list of numbers")
    }

    /// A `bool`.
    pub fn flag(&self, key: &str) -> Result<bool> {
        self.get(key, "true or false")
    }

    /// A `str`.
    pub fn text(&self, key: &str) -> Result<String> {
        self.get(key, "text")
    }

    /// A `dict`, such as a `Lambda`'s `arguments`.
    pub fn object(&self, key: &str) -> Result<Self> {
        self.get(key, "a dictionary").map(Self)
    }

    fn get<T: DeserializeOwned>(&self, key: &str, kind: &str) -> Result<T> {
        let value = self.0.get(key).and_then(|value| T::deserialize(value).ok());
        value.ok_or_else(|| {
            let keys: Vec<_> = self.0.keys().collect();
            let message = format!("`{key}` is not {kind}; the configuration has {keys:?}");
            Error::new(ErrorKind::Mismatch, message)
        })
    }
}

/// A layer that was Python code, written again in tensor ops. The importer makes its variables, and
/// gives them the file's values.
#[derive(Clone)]
#[must_use]
pub struct CustomLayer {
    pub(super) op: Custom,
    pub(super) keeps_mask: bool,
}

impl CustomLayer {
    /// With the layer's `call`, and no weights yet.
    pub fn new(call: impl Fn(&Cx, &LayerCall) -> Tensor + Send + Sync + 'static) -> Self {
        Self { op: Custom { weights: Vec::new(), function: Arc::new(call) }, keeps_mask: false }
    }

    /// Adds a trainable weight. Weights have their names in Python, and are added in the order in
    /// which Python made them. That of an inner layer is behind its attribute, as `dense/kernel`.
    pub fn param(mut self, name: impl Into<String>) -> Self {
        self.op.weights.push((name.into(), Role::Param));
        self
    }

    /// Adds a weight that is not trained.
    pub fn state(mut self, name: impl Into<String>) -> Self {
        self.op.weights.push((name.into(), Role::State));
        self
    }

    /// Passes its first input's mask on, as Keras's `supports_masking` does.
    pub fn supports_masking(self) -> Self {
        Self { keeps_mask: true, ..self }
    }
}

impl fmt::Debug for CustomLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CustomLayer").field("weights", &self.op.weights).finish_non_exhaustive()
    }
}

pub(crate) type Make<T> = Arc<dyn Fn(&Config) -> Result<T> + Send + Sync>;

/// The makers of one kind of object, by name.
#[derive(Clone)]
pub(crate) struct Makers<T>(pub BTreeMap<String, Make<T>>);

impl<T> Default for Makers<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> fmt::Debug for Makers<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct CustomObjects {
    pub layers: Makers<CustomLayer>,
    pub quantizers: Makers<Arc<dyn Quantizer>>,
    pub constraints: Makers<Constraint>,
    pub regularizers: Makers<Regularizer>,
}
