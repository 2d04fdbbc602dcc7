//! A model as Keras has it: parts within parts.

use std::rc::Rc;

use bitgrad_autograd::Tensor;

use super::file::Location;
use crate::graph::{Input, Op};

/// A layer, a model, or a piece of a layer.
pub(crate) struct Part {
    pub name: Rc<str>,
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
    Functional(Functional),
}

/// A functional model. Its inputs are its first results, and each call adds one.
pub(crate) struct Functional {
    pub inputs: usize,
    pub calls: Vec<ChildCall>,
    pub outputs: Vec<Source>,
}

pub(crate) struct ChildCall {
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
    pub leaves: Vec<(Place, Op)>,
    pub interface: Interface,
}
