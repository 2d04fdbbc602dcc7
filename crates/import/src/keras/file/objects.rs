//! Weights that are saved as Python holds them: by the attributes that lead to each layer.

use bitgrad_autograd::{Error, ErrorKind, Result, Role, Tensor};

/// The attributes that lead from the model to a layer.
#[derive(Clone, Debug, Default)]
pub(crate) struct Location(pub(super) Vec<Attribute>);

#[derive(Clone, Debug)]
pub(super) enum Attribute {
    Layer(Rank),
    Named(String),
}

/// Where a layer stands among those of its model.
#[derive(Clone, Debug)]
pub(crate) struct Rank {
    /// In `model.layers`.
    pub position: usize,
    pub class: String,
    /// Among the layers of its class that no earlier model shares.
    pub ordinal: usize,
    /// How many of those there are, if this and all behind it are such.
    pub count: usize,
}

impl Location {
    /// A layer of the model at this location.
    pub fn layer(&self, rank: Rank) -> Self {
        Self([&self.0[..], &[Attribute::Layer(rank)]].concat())
    }

    /// What the layer at this location holds under a name, or a path of names.
    pub fn attribute(&self, path: &str) -> Self {
        let names = path.split('/').filter(|name| !name.is_empty());
        Self(
            self.0.iter().cloned().chain(names.map(|name| Attribute::Named(name.into()))).collect(),
        )
    }
}

/// Keras's name for it, if the file has that, and its value.
pub(crate) type Variable = (Option<String>, Tensor);

pub(crate) trait Objects {
    /// Whether the layer at `location` is the one at `earlier`, which has its class and name.
    fn is_shared(&self, earlier: &Location, location: &Location) -> bool;

    /// How many variables the layer has itself, without those of layers inside it.
    fn count(&self, location: &Location) -> usize;

    /// Those variables, which are given in the order in which the layer made them.
    fn variables(&self, location: &Location, which: &[(&str, Role)]) -> Result<Vec<Variable>>;
}

pub(super) fn miscounted(which: &[(&str, Role)], count: usize) -> Error {
    let names: Vec<_> = which.iter().map(|(name, _)| format!("{name}:0")).collect();
    let message = format!("it needs the weights {names:?}, but the file has {count} for it");
    Error::new(ErrorKind::Mismatch, message)
}
