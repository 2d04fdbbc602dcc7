//! A model as Keras has it: parts within parts.

use std::rc::Rc;

use bitgrad_autograd::Tensor;
use bitgrad_layers::layers::Merge;

use super::file::Location;
use crate::graph::{Attention, Input, Op};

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
    /// A model for inputs of these shapes. The one child has its layers.
    Model(Vec<Option<Vec<Option<usize>>>>),
    Functional(Functional),
    /// A forward and a backward recurrent layer, which share out the first states. Without `merge`,
    /// their outputs stay apart.
    Bidirectional {
        merge: Option<Merge>,
        sequences: bool,
    },
    /// The children project the queries, keys, values and result. A fifth gets all results.
    Attention(Attention),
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
    /// This and the rest are attention's.
    pub value: Option<T>,
    pub key: Option<T>,
    pub attention_mask: Option<T>,
    pub use_causal_mask: bool,
    pub return_attention_scores: bool,
}

impl<T> Default for Keywords<T> {
    fn default() -> Self {
        let (training, mask, value, key, attention_mask) = Default::default();
        let (use_causal_mask, return_attention_scores) = (false, false);
        Self {
            training,
            mask,
            value,
            key,
            attention_mask,
            use_causal_mask,
            return_attention_scores,
        }
    }
}

impl<T> Keywords<T> {
    pub fn tensors(&self) -> impl Iterator<Item = &T> {
        [&self.mask, &self.value, &self.key, &self.attention_mask].into_iter().flatten()
    }

    pub fn try_map<U, E>(&self, mut map: impl FnMut(&T) -> Result<U, E>) -> Result<Keywords<U>, E> {
        let mut map = |tensor: &Option<T>| tensor.as_ref().map(&mut map).transpose();
        Ok(Keywords {
            training: self.training,
            mask: map(&self.mask)?,
            value: map(&self.value)?,
            key: map(&self.key)?,
            attention_mask: map(&self.attention_mask)?,
            use_causal_mask: self.use_causal_mask,
            return_attention_scores: self.return_attention_scores,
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

impl Place {
    /// That of a layer which the one here holds under `attribute`, and which has a scope of its own.
    pub fn inner(&self, name: &str, attribute: &str) -> Self {
        Self {
            name: name.into(),
            path: format!("{}/{}", self.path, name.replace(char::is_control, "\u{fffd}")),
            name_scope: Some(format!("{}/{name}", self.name_scope.as_ref().unwrap_or(&self.name))),
            location: self.location.attribute(attribute),
            ..self.clone()
        }
    }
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
