//! One program for every batch size, read off the traces at two of them.
//!
//! Equal constants, and equal ops on them, become one value. So the weights of a layer that is called
//! many times are quantized once, and stored once.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};

use bitgrad_autograd::internal::{self, Origin, Source};
use bitgrad_autograd::{Error, ErrorKind, Result, Tensor, Var, Vars};
use bitgrad_cpu::Buffer;
use bitgrad_cpu::nan::has_nan;
use bitgrad_ir::{Graph, Node, Op, Program, Shape, Type, Value, passes};
use bitgrad_runtime::internal::{Size, encode};

use crate::capture::Capture;
use crate::rows::{self, Samples};

/// A position in [`Lowered::values`]. The model's inputs come first.
pub(crate) type Id = usize;

pub(crate) struct Lowered {
    pub values: Vec<LoweredValue>,
    pub nodes: Vec<LoweredNode>,
    pub outputs: Vec<Id>,
    /// The batch sizes of the two traces. They are equal if the model's is fixed.
    pub batches: [usize; 2],
}

/// What is known of one value.
pub(crate) struct LoweredValue {
    /// In the first trace.
    pub ty: Type,
    pub shape: Vec<Size>,
    /// Its elements, if they depend on neither the inputs nor the batch size.
    pub data: Option<Tensor>,
    pub depends_on_input: bool,
    /// Meaningful if it depends on the input, and the batch size is free.
    pub samples: Samples,
    pub var: Option<Var>,
}

/// One op.
pub(crate) struct LoweredNode {
    /// In the first trace.
    pub op: Op,
    pub tag: usize,
    pub attributes: Vec<Size>,
    pub operands: Vec<Id>,
    pub results: Vec<Id>,
    /// A position in the first trace's origins.
    pub origin: usize,
}

impl LoweredNode {
    /// The operand that is a convolution's or dense product's weights.
    pub fn weights(&self) -> Option<Id> {
        matches!(self.op, Op::Conv { .. } | Op::ConvInputGrad { .. }).then(|| self.operands[1])
    }
}

impl Lowered {
    pub fn new(captures: [&Capture; 2], vars: &Vars) -> Result<Self> {
        let graphs = captures.map(|capture| &capture.trace.graph);
        let lowered = Self {
            values: Vec::new(),
            nodes: Vec::new(),
            outputs: Vec::new(),
            batches: captures.map(|capture| capture.batch),
        };
        let mut builder = Builder::new(captures, vars, lowered);
        let is_input = |source: &&Source| matches!(source, Source::Batch(_));
        for position in 0..captures[0].trace.sources.iter().take_while(is_input).count() {
            let pair = graphs.map(|graph| graph.inputs()[position]);
            let id = builder.leaf(builder.types(pair), None)?;
            builder.ids.insert(pair, id);
        }
        for (first, second) in std::iter::zip(graphs[0].nodes(), graphs[1].nodes()) {
            let origin = &captures[0].trace.origins[first.tag as usize];
            builder.add([first, second]).map_err(|error| refusal(error, &first.op, origin))?;
        }
        for (&first, &second) in std::iter::zip(graphs[0].outputs(), graphs[1].outputs()) {
            let id = builder.id([first, second], 0)?;
            builder.lowered.outputs.push(id);
        }
        builder.finish()
    }

    pub fn has_free_batch(&self) -> bool {
        self.batches[0] != self.batches[1]
    }

    /// For each value, whether it is one scalar, broadcast and perhaps moved about.
    pub fn uniform_values(&self) -> Vec<bool> {
        let mut is_uniform = vec![false; self.values.len()];
        for LoweredNode { op, operands, results, .. } in &self.nodes {
            is_uniform[results[0]] = match op {
                Op::Map { program, .. } if *program == Program::copy() => {
                    self.values[operands[0]].ty.shape.rank() == 0
                }
                Op::Reshape(_) | Op::Slice { .. } => is_uniform[operands[0]],
                _ => false,
            };
        }
        is_uniform
    }

    fn sizes(&self, [first, second]: [&[usize]; 2]) -> Result<Vec<Size>> {
        let size = |(&a, &b): (&usize, &usize)| match a / self.batches[0] {
            _ if a == b => Some(Size::Fixed(a)),
            each => {
                (self.batches.map(|batch| batch * each) == [a, b]).then_some(Size::PerSample(each))
            }
        };
        let sizes: Option<Vec<_>> = first.iter().zip(second).map(size).collect();
        sizes.filter(|_| first.len() == second.len()).ok_or_else(differs)
    }
}

fn refuse_hidden_nan(op: &Op, operand: &Tensor) -> Result<()> {
    let has_nan = || internal::bytes(operand).is_some_and(|bytes| has_nan(operand.dtype(), bytes));
    if passes::cast_without_nan(op, operand.dtype()).is_some() && has_nan() {
        let message = "a weight holds NaN, which its quantizer would hide";
        return Err(Error::new(ErrorKind::NonFinite, message));
    }
    Ok(())
}

struct Builder<'a> {
    captures: [&'a Capture; 2],
    vars: &'a Vars,
    lowered: Lowered,
    /// For each trace, the position of each of its inputs.
    positions: [HashMap<Value, usize>; 2],
    ids: HashMap<[Value; 2], Id>,
    literals: HashMap<Literal, Id>,
    /// The results of each op on constants, by its tag, attributes and operands.
    subexpressions: HashMap<(usize, Vec<Size>, Vec<Id>), Vec<Id>>,
    /// The nodes at the first batch size, each tagged with its position. An [`Id`] is a value's index.
    graph: Graph,
    names: Vec<Value>,
    /// One for each input of `graph`.
    constants: Vec<Option<Tensor>>,
}

impl<'a> Builder<'a> {
    fn new(captures: [&'a Capture; 2], vars: &'a Vars, lowered: Lowered) -> Self {
        let positions =
            captures.map(|capture| capture.trace.graph.inputs().iter().copied().zip(0..).collect());
        let (ids, literals, subexpressions, graph, names, constants) = Default::default();
        Self {
            captures,
            vars,
            lowered,
            positions,
            ids,
            literals,
            subexpressions,
            graph,
            names,
            constants,
        }
    }

    /// Gives each value its elements, if they follow neither the inputs nor the batch size.
    fn finish(self) -> Result<Lowered> {
        let Self { mut lowered, mut graph, mut constants, captures, vars, .. } = self;
        passes::fold_constants(&mut graph, &mut constants, |_, node, operands| {
            let node = &lowered.nodes[node.tag as usize];
            let is_fixed = node.attributes.iter().all(|size| matches!(size, Size::Fixed(_)));
            let operands: Vec<Tensor> = operands.iter().copied().cloned().collect();
            let results = is_fixed.then(|| {
                refuse_hidden_nan(&node.op, &operands[0])?;
                internal::run_op(vars.device(), &node.op, &operands)
            });
            let origin = &captures[0].trace.origins[node.origin];
            results.transpose().map_err(|error| refusal(error, &node.op, origin))
        })?;
        for (value, data) in graph.inputs().iter().zip(constants) {
            lowered.values[value.index()].data = data;
        }
        Ok(lowered)
    }

    fn add(&mut self, [first, second]: [&Node; 2]) -> Result<()> {
        let unsupported = || Error::new(ErrorKind::Unsupported, "a packed model cannot hold it");
        let (tag, attributes) = encode(&first.op).ok_or_else(unsupported)?;
        let same_op = |(other, _): &(usize, _)| {
            *other == tag && first.operands.len() == second.operands.len()
        };
        let (_, others) = encode(&second.op).filter(same_op).ok_or_else(differs)?;
        let attributes = self.lowered.sizes([&attributes, &others])?;
        let origin = first.tag as usize;
        let pairs = std::iter::zip(&first.operands, &second.operands);
        let operands = pairs.map(|(&a, &b)| self.id([a, b], origin)).collect::<Result<Vec<_>>>()?;

        let pairs = || std::iter::zip(&first.results, &second.results).map(|(&a, &b)| [a, b]);
        let types: Vec<_> = pairs().map(|pair| self.types(pair)).collect();
        let op = first.op.clone();
        let results = self.push(
            LoweredNode { op, tag, attributes, operands, results: Vec::new(), origin },
            &types,
        )?;
        self.ids.extend(pairs().zip(results));
        Ok(())
    }

    /// Adds a node that has no results yet, and returns them. `types` are theirs in both traces.
    fn push(&mut self, mut node: LoweredNode, types: &[[Type; 2]]) -> Result<Vec<Id>> {
        let key = (node.tag, node.attributes.clone(), node.operands.clone());
        if let Some(results) = self.subexpressions.get(&key) {
            return Ok(results.clone());
        }
        let depends_on_input =
            node.operands.iter().any(|&operand| self.lowered.values[operand].depends_on_input);
        let operands: Vec<_> = node.operands.iter().map(|&operand| self.names[operand]).collect();
        let names = self.graph.push(node.op.clone(), &operands, self.lowered.nodes.len() as u32)?;
        for (name, &types) in names.into_iter().zip(types) {
            node.results.push(self.define(name, types, depends_on_input)?);
        }
        let results = node.results.clone();
        if !depends_on_input {
            self.subexpressions.insert(key, results.clone());
        } else if self.lowered.has_free_batch() {
            let samples = rows::follow(&node, &self.lowered.values)
                .ok_or_else(|| needs_fixed_batch("it mixes the samples of a batch"))?;
            results.iter().for_each(|&result| self.lowered.values[result].samples = samples);
        }
        self.lowered.nodes.push(node);
        Ok(results)
    }

    /// A constant, or else one of the model's inputs.
    fn leaf(&mut self, types: [Type; 2], data: Option<Tensor>) -> Result<Id> {
        let (name, is_input) = (self.graph.input(types[0]), data.is_none());
        self.constants.push(data);
        self.define(name, types, is_input)
    }

    fn literal(&mut self, data: Tensor) -> Result<Id> {
        let literal = Literal(data.clone());
        if let Some(&id) = self.literals.get(&literal) {
            return Ok(id);
        }
        let id = self.leaf([internal::type_of(&data); 2], Some(data))?;
        self.literals.insert(literal, id);
        Ok(id)
    }

    fn define(&mut self, name: Value, types: [Type; 2], depends_on_input: bool) -> Result<Id> {
        let shape = self.lowered.sizes([&types[0].shape, &types[1].shape])?;
        self.lowered.values.push(LoweredValue {
            ty: types[0],
            shape,
            data: None,
            depends_on_input,
            samples: Samples::LEADING,
            var: None,
        });
        self.names.push(name);
        Ok(name.index())
    }

    fn types(&self, pair: [Value; 2]) -> [Type; 2] {
        [0, 1].map(|side| self.captures[side].trace.graph.type_of(pair[side]))
    }

    /// The value that is this in the first trace and that in the second.
    fn id(&mut self, pair: [Value; 2], origin: usize) -> Result<Id> {
        if let Some(&id) = self.ids.get(&pair) {
            return Ok(id);
        }
        let id = self.constant(pair, origin)?;
        self.ids.insert(pair, id);
        Ok(id)
    }

    /// The value for an input of each trace that does not come with the batch.
    fn constant(&mut self, pair: [Value; 2], origin: usize) -> Result<Id> {
        let position =
            |side: usize| self.positions[side].get(&pair[side]).copied().ok_or_else(differs);
        let (positions, types) = ([position(0)?, position(1)?], self.types(pair));
        let first = self.captures[0].data(positions[0], self.vars)?.ok_or_else(differs)?;
        let sources = [0, 1].map(|side| &self.captures[side].trace.sources[positions[side]]);
        if let [Source::Var(var), Source::Var(other)] = sources
            && var == other
        {
            let id = self.leaf(types, Some(first))?;
            self.lowered.values[id].var = Some(var.clone());
            return Ok(id);
        }
        let second = self.captures[1].data(positions[1], self.vars)?.ok_or_else(differs)?;
        match (only_element(&first)?, only_element(&second)?) {
            // Zeros or ones, perhaps for a whole batch: one value and a broadcast say the same.
            (Some(element), Some(other)) if content(&element) == content(&other) => {
                let op = Op::Map { shape: types[0].shape, program: Program::copy() };
                let (tag, _) = encode(&op).expect("a broadcast has a tag");
                let attributes = self.lowered.sizes([&types[0].shape, &types[1].shape])?;
                let operands = vec![self.literal(element)?];
                let node =
                    LoweredNode { op, tag, attributes, operands, results: Vec::new(), origin };
                Ok(self.push(node, &[types])?[0])
            }
            _ if content(&first) == content(&second) => self.literal(first),
            _ => Err(differs()),
        }
    }
}

/// A constant that is no variable. Two are equal if their types and bytes are.
struct Literal(Tensor);

impl PartialEq for Literal {
    fn eq(&self, other: &Self) -> bool {
        content(&self.0) == content(&other.0)
    }
}

impl Eq for Literal {}

impl Hash for Literal {
    fn hash<H: Hasher>(&self, state: &mut H) {
        content(&self.0).hash(state);
    }
}

fn content(tensor: &Tensor) -> (Type, Option<&[u8]>) {
    (internal::type_of(tensor), internal::bytes(tensor))
}

/// The one value that a tensor of several elements holds everywhere.
fn only_element(tensor: &Tensor) -> Result<Option<Tensor>> {
    let (ty, bytes) = (internal::type_of(tensor), internal::bytes(tensor).unwrap_or(&[]));
    if ty.shape.elements() < 2 {
        return Ok(None);
    }
    if ty.is_packed() {
        let widened = only_element(&tensor.cast(bitgrad_ir::DType::F32))?;
        return Ok(widened.map(|element| element.cast(ty.dtype)));
    }
    let first = &bytes[..ty.dtype.bits() / 8];
    let uniform = bytes.chunks(first.len()).all(|element| element == first);
    Ok(if uniform {
        Some(internal::from_buffer(Type { shape: Shape::SCALAR, ..ty }, Buffer::copy_of(first)?))
    } else {
        None
    })
}

fn needs_fixed_batch(why: &str) -> Error {
    let message = format!(
        "{why}; to export it for one batch size, give `export_network` a `Network` \
         with that size in its `TensorSpec`s"
    );
    Error::new(ErrorKind::Unsupported, message)
}

fn differs() -> Error {
    needs_fixed_batch("the model changes with the batch size here")
}

fn refusal(error: Error, op: &Op, origin: &Origin) -> Error {
    origin.blame(error.context(format_args!("cannot export `{}`", op.name())))
}
