//! The graph while it is written, and what each of the file's tensors is in it.
//!
//! A quantized tensor is held as floats that count *steps* from its zero point. They are whole
//! numbers, so integer arithmetic on them is exact, and 0 pads them.

use std::collections::HashMap;

use bitgrad_autograd::{DType, Result, Tensor};

use crate::graph::{Binary, Borders, Call, Graph, Input, Layer, Math, Node, Op, Value};
use crate::limits::{Budget, Limits, damaged, unsupported};
use crate::tflite::constants;
use crate::tflite::file::{Element, File, Id, Port, TensorInfo};

/// A file's op becomes at most this many layers, unless its options ask for more.
const LAYERS_PER_OP: usize = 32;

#[derive(Clone)]
pub(super) enum Slot {
    Constant(Tensor),
    /// It follows from sizes and constants alone, so it is known whenever the model is traced.
    Size(Value),
    /// It follows from the inputs' values.
    Data(Value),
    /// Packed bits, as floats that have their signs.
    Bits(Value),
}

/// A tensor of small images, as the whole `image` that they are cut from.
#[derive(Clone)]
pub(crate) struct Blocks {
    pub image: Value,
    /// The zeros that it gets first.
    pub borders: Borders,
    pub sides: Vec<usize>,
}

pub(crate) struct Draft<'a> {
    pub graph: Graph,
    pub(super) file: &'a File<'a>,
    pub(super) slots: Vec<Option<Slot>>,
    pub(super) blocks: HashMap<Id, Blocks>,
    pub(super) budget: Budget,
    /// The size of the batch that the file was made for, unless it leaves that open.
    pub(super) batch: Option<usize>,
    max_layers: usize,
    /// The inputs that have been taken.
    taken: usize,
}

impl<'a> Draft<'a> {
    pub fn new(file: &'a File<'a>, limits: Limits) -> Self {
        let input = |port: &Port| {
            let TensorInfo { element, shape, .. } = &file.tensors[port.tensor];
            Input { name: port.name.clone(), dtype: element.dtype(), shape: Some(shape.clone()) }
        };
        let batches: Vec<_> =
            file.inputs.iter().map(|port| file.tensors[port.tensor].shape.first()).collect();
        let graph = Graph {
            inputs: file.inputs.iter().map(input).collect(),
            has_fixed_batch: batches.iter().any(|batch| batch.is_none() || *batch != batches[0]),
            keeps_dtypes: true,
            finds_codes: true,
            ..Graph::default()
        };
        Self {
            graph,
            file,
            slots: vec![None; file.tensors.len()],
            blocks: HashMap::new(),
            budget: Budget::new(limits.max_bytes),
            batch: batches[0].copied().flatten(),
            max_layers: limits.max_layers,
            taken: 0,
        }
    }

    /// To be called for each input in turn.
    pub fn take_input(&mut self, port: &Port) -> Result<()> {
        let (info, mut value) = (&self.file.tensors[port.tensor], self.taken);
        if let Some(affine) = info.affine() {
            value = self.call(&port.name, Math::Cast(DType::F32).into(), &[value]);
            value = self.with_number(&port.name, value, Binary::Add, -affine.zero_point as f32);
        }
        (self.slots[port.tensor], self.taken) = (Some(Slot::Data(value)), self.taken + 1);
        check_element(info)
    }

    /// With `as_stored`, a quantized tensor gives its codes, and otherwise what they stand for.
    pub fn give_output(&mut self, name: &str, id: Id, as_stored: bool) -> Result<Value> {
        let info = &self.file.tensors[id];
        if let Some(Slot::Bits(_)) = self.slots[id] {
            return Err(unsupported("it is packed bits; end the model with `LceDequantize`"));
        }
        if info.shape.first() != Some(&self.batch) || !matches!(self.slot(id)?, Slot::Data(_)) {
            self.fix_batch();
        }
        let value = self.held(id)?;
        Ok(match info.affine() {
            Some(affine) if as_stored => {
                let codes = self.with_number(name, value, Binary::Add, affine.zero_point as f32);
                self.call(name, Math::Cast(info.element.dtype()).into(), &[codes])
            }
            Some(affine) => self.with_number(name, value, Binary::Multiply, affine.scale),
            None => value,
        })
    }

    /// Notes an op that would mix the samples of any other batch than the file's own.
    pub(super) fn fix_batch(&mut self) {
        self.graph.has_fixed_batch |= self.batch.is_some();
    }

    pub(super) fn slot(&mut self, id: Id) -> Result<Slot> {
        let info = &self.file.tensors[id];
        if self.slots[id].is_none() && (!info.data.is_empty() || info.shape.contains(&Some(0))) {
            self.slots[id] = Some(Slot::Constant(constants::decode(info, &self.budget)?));
        }
        let missing = || damaged(format!("tensor {id} is read before anything writes it"));
        self.slots[id].clone().ok_or_else(missing)
    }

    pub(super) fn held(&mut self, id: Id) -> Result<Value> {
        match self.slot(id)? {
            Slot::Constant(tensor) => Ok(self.graph.push(Node::Constant(tensor))),
            Slot::Size(value) | Slot::Data(value) => Ok(value),
            Slot::Bits(_) => {
                Err(unsupported("only Larq Compute Engine's ops can take packed bits"))
            }
        }
    }

    pub(super) fn check_size(&self) -> Result<()> {
        let limit = self.max_layers;
        if self.graph.nodes.len() / LAYERS_PER_OP > limit {
            return Err(damaged(format!("it passes the limit (`max_layers`) of {limit}")));
        }
        Ok(())
    }

    pub(super) fn call(&mut self, name: &str, op: Op, operands: &[Value]) -> Value {
        self.call_with(name, op, Vec::new(), false, operands)
    }

    pub(super) fn call_with(
        &mut self,
        name: &str,
        op: Op,
        weights: Vec<Tensor>,
        frozen: bool,
        operands: &[Value],
    ) -> Value {
        let names = op.weights().into_iter().map(|(own, _)| format!("{name}/{own}"));
        let (weights, layer) = (names.zip(weights).collect(), self.graph.layers.len());
        let (name, path) = (name.into(), name.into());
        self.graph.layers.push(Layer { name, path, op, weights, trainable: !frozen, frozen });
        self.graph.push(Node::Call(Call { layer, operands: operands.into(), training: None }))
    }

    /// Leaves out what would change nothing.
    pub(super) fn with_number(&mut self, name: &str, x: Value, op: Binary, number: f32) -> Value {
        if matches!((op, number), (Binary::Add, 0.0) | (Binary::Multiply | Binary::Divide, 1.0)) {
            return x;
        }
        let number = self.graph.push(Node::Constant(Tensor::from(number)));
        self.call(name, Math::Binary(op).into(), &[x, number])
    }
}

pub(super) fn check_element(info: &TensorInfo) -> Result<()> {
    match info.element {
        Element::Other(name) => Err(unsupported(format!("tensors of {name} are not supported"))),
        _ if info.data.is_empty() && info.scales.len() > 1 && info.affine().is_some() => {
            Err(unsupported("only constants may have a scale for each channel"))
        }
        _ => Ok(()),
    }
}
