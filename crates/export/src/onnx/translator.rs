//! Hands each op to the module that knows its ONNX nodes.

use std::cell::RefCell;
use std::collections::HashSet;

use bitgrad_autograd::{Device, Result, internal};
use bitgrad_ir::{Conv, Node, Op, Pooling, Value};
use bitgrad_runtime::internal::Size;

use super::builder::Builder;
use super::quantizers::Range;
use super::sizes::Symbols;
use super::unsupported;
use super::values::Values;

pub(super) struct Translator<'a> {
    pub builder: &'a Builder,
    pub values: &'a Values<'a>,
    pub symbols: &'a Symbols<'a>,
    /// What is known of each value's elements.
    pub ranges: RefCell<Vec<Range>>,
    /// The values that a dense layer reads. Their last axis is never open.
    pub dense_inputs: HashSet<Value>,
    producers: Vec<Option<&'a Node>>,
}

impl<'a> Translator<'a> {
    pub fn new(values: &'a Values<'a>, symbols: &'a Symbols<'a>) -> Self {
        let mut producers = vec![None; values.graph.value_count()];
        for node in values.graph.nodes() {
            node.results.iter().for_each(|result| producers[result.index()] = Some(node));
        }
        let is_dense = |node: &&Node| matches!(node.op, Op::Conv { conv: Conv::DENSE, .. });
        let dense = values.graph.nodes().iter().filter(is_dense);
        let dense_inputs = dense.map(|node| node.operands[0]).collect();
        let ranges = vec![Range::ANY; producers.len()].into();
        Self { builder: values.builder, values, symbols, ranges, dense_inputs, producers }
    }

    pub fn producer(&self, value: Value) -> Option<&'a Node> {
        self.producers[value.index()]
    }

    /// Defines a node's results. `sizes` are its attributes as the model's file has them.
    pub fn add(&self, node: &Node, sizes: &[Size]) -> Result<()> {
        let of_training =
            || unsupported(&format!("it has `{}` of a backward pass", node.op.name()));
        if !node.operands.iter().all(|&operand| self.values.is_defined(operand)) {
            return Err(of_training());
        }
        if self.fold(node, sizes)? {
            return Ok(());
        }
        match &node.op {
            Op::Map { program, .. } if program.has_sums() => self.column_sum(node),
            Op::Map { program, .. } => match program.instructions.first() {
                Some(&instruction) => self.elementwise(node, instruction),
                None => self.broadcast(node, sizes),
            },
            &Op::Reduce { kind, start, end } => self.reduce(node, kind, start..end),
            &Op::ArgSort { descending, .. } => self.argsort(node, descending, sizes[1]),
            Op::Moments => self.moments(node),
            &Op::Gather { axis, batch } => self.gather(node, axis, batch),
            &Op::ScatterAdd { axis, batch, .. } => self.scatter_add(node, axis, batch, sizes[2]),
            Op::Reshape(_) => self.reshape(node, sizes),
            Op::Permute(order) => self.permute(node, order),
            &Op::Slice { axis, step, .. } => self.slice(node, axis, sizes[1], step, sizes[3]),
            &Op::Pad { axis, step: 1, .. } => self.pad(node, axis, sizes[1], sizes[3]),
            &Op::Concat(axis) => self.concat(node, axis),
            &Op::Matmul { transposed } => self.matmul(node, transposed),
            Op::Conv { conv, .. } => self.conv(node, conv, &sizes[2..]),
            Op::ConvInputGrad { conv, .. } => self.conv_transpose(node, conv, &sizes[2..]),
            Op::Pool(Pooling::Max | Pooling::MaxWithTap, window) => {
                self.pool(node, "MaxPool", window, &sizes[1..])?;
            }
            Op::Pool(Pooling::Average, window) => {
                self.pool(node, "AveragePool", window, &sizes[1..])?;
            }
            // ONNX has no assertion.
            Op::Assert(_) => self.alias(node),
            Op::Scan(scan) => self.scan(node, scan, sizes)?,
            Op::Attention { .. } if node.operands.len() > 4 => {
                return Err(unsupported("it attends over a cache"));
            }
            &Op::Attention { causal } => self.attention(node, causal),
            Op::Pad { .. }
            | Op::PoolGrad { .. }
            | Op::ConvWeightGrad(_)
            | Op::AttentionGrad { .. }
            | Op::Random { .. }
            | Op::AllReduce(_) => return Err(of_training()),
        }
        Ok(())
    }

    /// Runs a node that follows neither the inputs nor their sizes.
    fn fold(&self, node: &Node, sizes: &[Size]) -> Result<bool> {
        let is_fixed = sizes.iter().all(|&size| self.symbols.fixed(size).is_some());
        let operands = node.operands.iter().map(|&operand| self.values.constant(operand));
        let Some(operands) = operands.collect::<Option<Vec<_>>>().filter(|_| is_fixed) else {
            return Ok(false);
        };
        let results = internal::run_op(Device::cpu(), &node.op, &operands)?;
        for (&result, tensor) in node.results.iter().zip(results) {
            self.values.define_constant(result, tensor);
        }
        Ok(true)
    }

    /// Gives the result the tensor of the first operand, whose elements it has.
    pub fn alias(&self, node: &Node) {
        let (operand, result) = (node.operands[0], node.results[0]);
        match self.values.native(operand) {
            Some(holder) => self.values.define(result, holder.name, holder.element, holder.layout),
            None => self.values.constant(operand).into_iter().for_each(|tensor| {
                self.values.define_constant(result, tensor.cast(self.values.dtype(result)));
            }),
        }
    }
}
