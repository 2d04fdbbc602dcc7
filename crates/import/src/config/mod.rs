//! From a model's JSON to a tree of parts. Whatever cannot be imported is noted on the way, so that
//! one error names it all.

mod functional;
mod models;
mod options;

use std::collections::HashMap;
use std::rc::Rc;

use bitgrad_autograd::{DType, Error, ErrorKind, Result, Tensor};
use serde_json::Value;

pub(crate) use functional::{Node, reference};
pub(crate) use options::Options;

use crate::file::{Archive, Location};
use crate::leaf::Leaf;

/// A layer, a model, or a piece of a layer.
pub(crate) struct Part {
    pub name: String,
    pub trainable: bool,
    pub children: Vec<Rc<Part>>,
    pub wiring: Wiring,
}

/// How a part's inputs reach its children.
pub(crate) enum Wiring {
    /// A position in [`Model::leaves`].
    Leaf(usize),
    /// One after another. With no children, it returns its inputs.
    Chain,
    /// Each gets all inputs, and gives one output.
    Fan,
    /// The second child gets the result of the first, and the third gets the second's and the input.
    Wrap,
    Graph(Graph),
}

/// A functional model. Its inputs are its first results, and each call adds one.
pub(crate) struct Graph {
    pub inputs: usize,
    pub calls: Vec<Call>,
    pub outputs: Vec<Source>,
}

pub(crate) struct Call {
    pub child: usize,
    pub arguments: Vec<Source>,
    /// Keras's `training` argument, if it was given.
    pub training: Option<bool>,
}

#[derive(Clone)]
pub(crate) enum Source<R = usize> {
    /// A result, and which of its tensors.
    Result(R, usize),
    Constant(Tensor),
}

#[derive(Clone)]
pub(crate) struct Input {
    pub name: String,
    pub dtype: DType,
    /// With the batch axis; `None` if the file does not say.
    pub shape: Option<Vec<Option<usize>>>,
}

/// Where a layer stands in the model.
#[derive(Clone, Default)]
pub(crate) struct Place {
    pub name: String,
    /// The names from the outermost model down, which is its variables' scope.
    pub path: String,
    pub location: Location,
    pub trainable: bool,
    /// Whether a model around it has `trainable=False`.
    pub in_frozen_model: bool,
}

/// The names of a model's inputs and outputs.
#[derive(Clone, Default)]
pub(crate) struct Interface {
    pub inputs: Vec<Input>,
    pub outputs: Vec<String>,
}

pub(crate) struct Model {
    pub root: Rc<Part>,
    pub leaves: Vec<(Place, Leaf)>,
    pub interface: Interface,
}

pub(crate) struct Parser<'a> {
    archive: Option<&'a Archive>,
    leaves: Vec<(Place, Leaf)>,
    /// By class and name, for layers that several models share.
    seen: HashMap<(String, String), Rc<Part>>,
    /// Of the model that was read last, which in the end is the outermost.
    interface: Option<Interface>,
    refusals: Vec<String>,
}

pub(crate) fn parse(config: Value, archive: Option<&Archive>) -> Result<Model> {
    let (leaves, seen, refusals) = Default::default();
    let mut parser = Parser { archive, leaves, seen, interface: None, refusals };
    let mut options = Options::new(&mut parser, Place::default(), config);
    let root = models::model(&mut options).unwrap_or_else(|| {
        options.refuse("it is neither Sequential nor functional, so the file has no record of what it computes");
        options.chain([])
    });
    options.finish();
    let Parser { leaves, interface, refusals, .. } = parser;
    match interface {
        Some(interface) if refusals.is_empty() => Ok(Model { root, leaves, interface }),
        _ => {
            let message = format!("cannot import this model:\n  {}", refusals.join("\n  "));
            Err(Error::new(ErrorKind::Unsupported, message))
        }
    }
}
