//! One operator of the file, at the place in the graph where it is being written.

use bitgrad_autograd::{Result, Tensor};

use super::draft::{Blocks, Draft, check_element};
use crate::graph::{Binary, Math, Node, Op, Value};
use crate::limits::damaged;
use crate::tflite::file::{File, Id, Operator, TensorInfo};

pub(crate) struct Site<'d, 'a> {
    pub(super) draft: &'d mut Draft<'a>,
    pub operator: &'a Operator<'a>,
    /// All layers that it becomes have this name.
    pub(super) name: &'d str,
    /// Whether any operand follows from the inputs' values.
    pub(super) has_data: bool,
}

impl<'d, 'a> Site<'d, 'a> {
    pub fn new(draft: &'d mut Draft<'a>, operator: &'a Operator<'a>, name: &'d str) -> Self {
        let mut site = Self { draft, operator, name, has_data: false };
        site.has_data = operator.inputs.iter().flatten().any(|&id| site.is_data(id));
        site
    }

    pub fn file(&self) -> &'a File<'a> {
        self.draft.file
    }

    pub fn info(&self, id: Id) -> &'a TensorInfo<'a> {
        &self.draft.file.tensors[id]
    }

    pub fn optional(&self, at: usize) -> Option<Id> {
        self.operator.inputs.get(at).copied().flatten()
    }

    pub fn input(&self, at: usize) -> Result<Id> {
        self.optional(at).ok_or_else(|| damaged(format!("its operand {at} is missing")))
    }

    /// All operands, of which there is at least one.
    pub fn inputs(&self) -> Result<Vec<Id>> {
        (0..self.operator.inputs.len().max(1)).map(|at| self.input(at)).collect()
    }

    pub fn output(&self) -> Id {
        self.operator.outputs[0]
    }

    /// Refuses the tensors that no op can take, and a graph that has grown too large.
    pub fn check(&self) -> Result<()> {
        self.draft.check_size()?;
        let mut all = self.operator.inputs.iter().flatten().chain(&self.operator.outputs);
        all.try_for_each(|&id| check_element(self.info(id)))
    }

    pub fn call(&mut self, op: impl Into<Op>, operands: &[Value]) -> Value {
        self.draft.call(self.name, op.into(), operands)
    }

    /// Weights that are `frozen` get no gradient.
    pub fn call_with(&mut self, op: Op, weights: Vec<Tensor>, frozen: bool, x: Value) -> Value {
        self.draft.call_with(self.name, op, weights, frozen, &[x])
    }

    pub fn binary(&mut self, x: Value, op: Binary, y: Value) -> Value {
        self.call(Math::Binary(op), &[x, y])
    }

    pub fn with_number(&mut self, x: Value, op: Binary, number: f32) -> Value {
        self.draft.with_number(self.name, x, op, number)
    }

    pub fn literal(&mut self, tensor: impl Into<Tensor>) -> Value {
        self.draft.graph.push(Node::Constant(tensor.into()))
    }

    /// Notes what the result was cut from.
    pub fn remember(&mut self, blocks: Blocks) {
        self.draft.blocks.insert(self.operator.outputs[0], blocks);
    }

    pub fn blocks(&self, id: Id) -> Option<Blocks> {
        self.draft.blocks.get(&id).cloned()
    }

    /// Counts floats that are about to be made against the limit.
    pub fn spend(&self, floats: usize) -> Result<()> {
        self.draft.budget.spend((floats as u64).saturating_mul(4), "its weights")
    }
}
