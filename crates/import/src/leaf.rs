//! The smallest part of an imported model: one function, with the variables that it makes.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bitgrad_autograd::{Cx, Result, Role, Scope, Tensor};
use bitgrad_layers::Layer;

use crate::levels::{Flow, Levels};
use crate::margins::Border;

pub(crate) type Function = Arc<dyn Fn(&Cx, &[Tensor]) -> Tensor + Send + Sync>;
type Make = dyn Fn(Scope<'_>, &Site) -> Result<Built>;

pub(crate) struct Leaf {
    /// Its variables, by their names below its scope, in Keras's order.
    pub weights: Vec<(&'static str, Role)>,
    pub inputs: RangeInclusive<usize>,
    pub kind: Kind,
    pub flow: Flow,
    pub border: Border,
    pub make: Box<Make>,
}

/// What the rest of the model must know about a leaf.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Ordinary,
    /// It needs [`Site::shape`].
    Positional,
    /// It adds a penalty on its input, and its result is not used.
    Penalty,
    /// Along this axis. At the end of a model, losses take its input.
    Softmax(i32),
    Sigmoid,
}

/// What is known when a leaf is made.
pub(crate) struct Site<'a> {
    /// One for each of [`Leaf::weights`]. The variables are set to them afterwards.
    pub weights: &'a [Tensor],
    /// What its input holds, wherever it is called.
    pub levels: Option<Levels>,
    /// The zeros that it is to put around its input, if it is [`Border::Takes`].
    pub margins: Option<&'a [(usize, usize)]>,
    /// The shape of its input, if it is [`Kind::Positional`].
    pub shape: &'a [usize],
}

#[derive(Clone)]
pub(crate) struct Built {
    pub function: Function,
    /// What a call with `training=False` runs, if training is different.
    pub in_inference: Option<Function>,
}

impl Built {
    pub fn function(function: impl Fn(&Cx, &[Tensor]) -> Tensor + Send + Sync + 'static) -> Self {
        Self { function: Arc::new(function), in_inference: None }
    }

    pub fn layer(layer: impl Layer + 'static) -> Self {
        Self::function(move |cx, inputs| layer.forward(cx, &inputs[0]))
    }

    pub fn or_in_inference(self, other: Self) -> Self {
        Self { in_inference: Some(other.function), ..self }
    }
}

impl Leaf {
    /// With one input.
    pub fn new(
        weights: Vec<(&'static str, Role)>,
        make: impl Fn(Scope<'_>, &Site) -> Result<Built> + 'static,
    ) -> Self {
        Self {
            weights,
            inputs: 1..=1,
            kind: Kind::Ordinary,
            flow: Flow::Mixes,
            border: Border::Other,
            make: Box::new(make),
        }
    }

    pub fn stateless(built: Built) -> Self {
        Self::new(Vec::new(), move |_, _| Ok(built.clone()))
    }

    pub fn layer(layer: impl Layer + 'static) -> Self {
        Self::stateless(Built::layer(layer))
    }

    pub fn unary(function: impl Fn(&Cx, &Tensor) -> Tensor + Send + Sync + 'static) -> Self {
        Self::stateless(Built::function(move |cx, inputs| function(cx, &inputs[0])))
    }

    pub fn variadic(
        inputs: RangeInclusive<usize>,
        function: impl Fn(&Cx, &[Tensor]) -> Tensor + Send + Sync + 'static,
    ) -> Self {
        Self { inputs, ..Self::stateless(Built::function(function)) }
    }

    pub fn kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    pub fn flow(self, flow: Flow) -> Self {
        Self { flow, ..self }
    }

    pub fn border(self, border: Border) -> Self {
        Self { border, ..self }
    }

    /// Its output has only values that its inputs have.
    pub fn selecting(self) -> Self {
        self.flow(Flow::Selects)
    }
}
