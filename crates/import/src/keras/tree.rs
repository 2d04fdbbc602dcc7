//! A model as Keras has it: parts within parts.

use std::rc::Rc;

use bitgrad_autograd::Tensor;

use super::file::Location;
use crate::graph::{Input, Op};

/// A layer, a model, or a piece of a layer.
pub(crate) struct Part {
    pub name: Rc<str>,
    pub path: Rc<str>,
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
    /// The one child, of a layer that supports masks.
    Masked(Masks),
    /// The one child gets each step of each sequence as a sample.
    EachStep,
    /// The one child is a model, which takes inputs of these shapes.
    Fitted(Vec<Option<Vec<Option<usize>>>>),
    Functional(Functional),
}

/// What a layer does with masks.
#[derive(Clone, Copy)]
pub(crate) enum Masks {
    Drops,
    /// Passes that of its first input on.
    Keeps,
    /// Gives the steps that count in all its inputs.
    Joins,
    Concatenates(i32),
    /// Masks, and sets to zero, the steps whose channels all have this value.
    OfSteps {
        padding: f32,
    },
    /// Masks the token 0.
    OfTokens,
    /// Takes its first input's as a last operand, or a scalar for none.
    Reads {
        keeps: bool,
    },
    /// Keeps it, and takes it as a second operand if there is one.
    Weighs,
    /// Keeps it, and gives masked scores no share of a softmax.
    Hides {
        by_selection: bool,
    },
    /// Is the mean over the steps that count.
    Averages {
        keepdims: bool,
    },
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
    pub keywords: Keywords<Source>,
}

/// The arguments of a call that are not its inputs.
pub(crate) struct Keywords<T> {
    /// Keras's `training` argument, if it was given.
    pub training: Option<bool>,
    /// Takes the place of the first input's mask.
    pub mask: Option<T>,
}

impl<T> Default for Keywords<T> {
    fn default() -> Self {
        Self { training: None, mask: None }
    }
}

impl<T> Keywords<T> {
    pub fn tensors(&self) -> impl Iterator<Item = &T> {
        self.mask.iter()
    }

    pub fn try_map<U, E>(&self, mut map: impl FnMut(&T) -> Result<U, E>) -> Result<Keywords<U>, E> {
        Ok(Keywords {
            training: self.training,
            mask: self.mask.as_ref().map(&mut map).transpose()?,
        })
    }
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
    /// What the names of its weights start with in Keras, if that is more than its name.
    pub name_scope: Option<String>,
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
