//! A model as plain data, whatever format it came in.
//!
//! Channels are the last axis, and weights have the layouts that bitgrad's layers take.

mod custom;
mod length;
mod op;
mod quantizer;
mod resize;
mod rules;
mod scan;
mod sequence;
mod tie;
mod transformer;

use std::collections::HashMap;
use std::rc::Rc;

use bitgrad_autograd::{DType, Tensor};

pub use custom::LayerCall;
pub(crate) use custom::{Custom, quantizer_variables};
pub(crate) use length::Length;
pub(crate) use op::*;
#[allow(unused_imports, reason = "each reader is behind a feature")]
pub(crate) use quantizer::*;
pub(crate) use resize::*;
pub(crate) use rules::Rules;
pub(crate) use scan::Scan;
pub(crate) use sequence::{Attention, Sequence};
pub(crate) use tie::{Tie, TiedWeight};
pub(crate) use transformer::*;

/// Values are numbered: first the inputs, then one for each node.
pub(crate) type Value = usize;

#[derive(Clone, Default)]
pub(crate) struct Graph {
    pub inputs: Vec<Input>,
    /// Several nodes may call one layer, and so share its weights.
    pub layers: Vec<Layer>,
    /// Each stands behind those whose values it takes.
    pub nodes: Vec<Node>,
    pub outputs: Vec<Output>,
    /// The names at which a user may cut the model, in order, each with the values that it gives.
    pub labels: Vec<(Rc<str>, Vec<Value>)>,
    /// The masks that the framework carries along with outputs and labelled values, for a loss.
    pub masks: HashMap<Value, Value>,
    /// The order in which the framework lists the weights, each as its layer and its place there.
    /// If this is empty, they are listed as the nodes first use them.
    pub weight_order: Vec<(usize, usize)>,
    /// The parameters that different layers have in common.
    pub ties: Vec<Tie>,
    /// Whether the inputs must have their shapes as they stand. Otherwise the first axis of each
    /// is the batch's, and open.
    pub has_fixed_batch: bool,
    /// Whether integer and Boolean inputs keep their types. Otherwise they arrive as floats.
    pub keeps_dtypes: bool,
    /// Whether a converter may have left quantizers as float arithmetic, and codes as floats.
    pub finds_codes: bool,
}

#[derive(Clone)]
pub(crate) struct Input {
    pub name: String,
    pub dtype: DType,
    /// With the batch axis; `None` if the file does not say.
    pub shape: Option<Vec<Option<usize>>>,
}

#[derive(Clone)]
pub(crate) struct Output {
    /// Several may have one name.
    pub name: String,
    pub value: Value,
}

/// An op with its weights.
#[derive(Clone)]
pub(crate) struct Layer {
    /// What the file calls it.
    pub name: String,
    /// Its variables' scope, and its name in errors and summaries.
    pub path: String,
    pub op: Op,
    /// One for each of [`Op::weights`], with the name that the file has for it.
    pub weights: Vec<(String, Tensor)>,
    /// With false, its weights are no parameters, and it keeps its statistics in training.
    pub trainable: bool,
    /// Whether its parameters are left out of those that an optimizer is given.
    pub frozen: bool,
}

#[derive(Clone)]
pub(crate) enum Node {
    Constant(Tensor),
    Call(Call),
}

#[derive(Clone)]
pub(crate) struct Call {
    /// A position in [`Graph::layers`].
    pub layer: usize,
    /// As many as [`Op::arity`] allows.
    pub operands: Vec<Value>,
    /// The mode that the file fixes for this call, if it does.
    pub training: Option<bool>,
}

impl Graph {
    pub fn push(&mut self, node: Node) -> Value {
        self.nodes.push(node);
        self.inputs.len() + self.nodes.len() - 1
    }

    /// Each call, with its value.
    pub fn calls(&self) -> impl DoubleEndedIterator<Item = (Value, &Call)> + Clone {
        self.nodes.iter().enumerate().filter_map(|(at, node)| match node {
            Node::Call(call) => Some((self.inputs.len() + at, call)),
            Node::Constant(_) => None,
        })
    }

    pub fn op(&self, call: &Call) -> &Op {
        &self.layers[call.layer].op
    }

    /// The op that made a value, and its first operand.
    pub fn producer(&self, value: Value) -> Option<(&Op, Value)> {
        match &self.nodes[value.checked_sub(self.inputs.len())?] {
            Node::Call(call) => Some((self.op(call), call.operands[0])),
            Node::Constant(_) => None,
        }
    }
}
