//! Adds the nodes that a part stands for, beyond the calls of its leaves.

use bitgrad_autograd::{DType, Tensor};

use crate::graph::{Binary, Call, Graph, Layer, Math, Node, Op, Reduction, Value};
use crate::keras::tree::Part;

/// A value, and the mask that Keras carries along with it: floats of 1 where a step counts.
#[derive(Clone, Copy)]
pub(super) struct Signal {
    pub value: Value,
    pub mask: Option<Value>,
}

impl From<Value> for Signal {
    fn from(value: Value) -> Self {
        Self { value, mask: None }
    }
}

/// Its nodes bear the part's name.
pub(super) struct Writer<'a> {
    pub graph: &'a mut Graph,
    pub part: &'a Part,
    pub training: Option<bool>,
}

impl Writer<'_> {
    /// An op without weights.
    pub fn apply(&mut self, op: impl Into<Op>, operands: impl Into<Vec<Value>>) -> Value {
        self.graph.layers.push(Layer {
            name: self.part.name.to_string(),
            path: self.part.path.to_string(),
            op: op.into(),
            weights: Vec::new(),
            trainable: self.part.trainable,
            frozen: false,
        });
        let (layer, operands) = (self.graph.layers.len() - 1, operands.into());
        self.graph.push(Node::Call(Call { layer, operands, training: self.training }))
    }

    pub fn number(&mut self, number: f32) -> Value {
        self.graph.push(Node::Constant(Tensor::from(number)))
    }

    /// A mask as an operand, where a scalar stands for none.
    pub fn operand(&mut self, mask: Option<Value>) -> Value {
        mask.unwrap_or_else(|| self.number(1.0))
    }

    pub fn binary(&mut self, function: Binary, x: Value, y: Value) -> Value {
        self.apply(Math::Binary(function), [x, y])
    }

    /// 1 where the comparison holds, and 0 elsewhere.
    pub fn compare(&mut self, comparison: Binary, x: Value, y: Value) -> Value {
        let holds = self.binary(comparison, x, y);
        self.apply(Math::Cast(DType::F32), [holds])
    }

    pub fn reduce(&mut self, reduction: Reduction, x: Value, axis: i32, keepdims: bool) -> Value {
        self.apply(Math::Reduce { reduction, axes: Some(vec![axis]), keepdims }, [x])
    }
}
