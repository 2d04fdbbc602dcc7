//! Walks all traces side by side, and makes one node of each set of twins.

use std::collections::HashMap;

use bitgrad_autograd::internal::{self, Source};
use bitgrad_autograd::{DType, Error, ErrorKind, Result, Tensor};
use bitgrad_ir::{Binary, Graph, Instruction, Node, Op, Program, Shape, Type, Value};
use bitgrad_runtime::internal::{Size, SizeValue, encode};

use super::literals::{Literal, Pattern};
use super::symbols::{Series, Symbols};
use super::twins::{Follower, Twin};
use super::{Id, Lowered, LoweredNode, LoweredPort, LoweredValue, refusal, shapes};
use crate::capture::{Capture, Subject};
use crate::frames::{self, Frames};
use crate::rows::{self, Samples};

/// A value in each trace. Only a constant may lack one, and never in the first.
type Across = Vec<Option<Value>>;

impl Lowered {
    /// The program that all these traces are instances of. No constant is folded yet.
    pub fn new(subject: Subject, captures: &[Capture]) -> Result<Self> {
        let mut captures: Vec<&Capture> = captures.iter().collect();
        captures.sort_by_key(|capture| std::cmp::Reverse(capture.trace.graph.nodes().len()));
        let first = &captures[0].trace;
        let mut followers: Vec<_> =
            captures.iter().map(|it| Follower::new(first, &it.trace)).collect();
        let mut builder = Builder::new(subject, &captures)?;
        for node in first.graph.nodes() {
            let twins: Option<Vec<_>> = followers.iter_mut().map(|it| it.follow(node)).collect();
            let added =
                twins.ok_or_else(|| builder.differs()).and_then(|it| builder.add(node, &it));
            added.map_err(|error| refusal(error, &node.op, &first.origins[node.tag as usize]))?;
        }
        for (follower, capture) in followers.iter().zip(&captures) {
            if let Some(Node { op, tag, .. }) = follower.pending() {
                return Err(refusal(builder.differs(), op, &capture.trace.origins[*tag as usize]));
            }
        }
        builder.finish(&followers)
    }
}

struct Builder<'a> {
    subject: Subject<'a>,
    captures: &'a [&'a Capture],
    lowered: Lowered,
    /// For each trace, the position of each of its inputs.
    positions: Vec<HashMap<Value, usize>>,
    /// For each value of the first trace but its constants.
    ids: Vec<Option<Id>>,
    constants: HashMap<Across, Id>,
    literals: HashMap<Literal, Id>,
    size_values: HashMap<SizeValue, Id>,
    /// The results of each op on constants, by its tag, attributes and operands.
    subexpressions: HashMap<(usize, Vec<Size>, Vec<Id>), Vec<Id>>,
    /// What the lowered graph calls each value.
    names: Vec<Value>,
    /// That of the op at hand.
    origin: usize,
}

impl<'a> Builder<'a> {
    fn new(subject: Subject<'a>, captures: &'a [&'a Capture]) -> Result<Self> {
        let first = captures[0];
        let given: Vec<_> =
            captures.iter().map(|it| [&[it.batch], &it.sizes[..]].concat()).collect();
        let series = shapes::transposed(given.iter().map(|sizes| &**sizes));
        let lowered = Lowered {
            values: Vec::new(),
            nodes: Vec::new(),
            outputs: Vec::new(),
            ports: Vec::new(),
            symbols: Symbols::new(series.expect("each trace has the same axes")),
            trace: first.trace.clone(),
            batch: first.batch,
            sizes: first.sizes.clone(),
            inputs: subject.axes.inputs.len(),
            first_results: Vec::new(),
            graph: Graph::default(),
        };
        let positions = |it: &&Capture| it.trace.graph.inputs().iter().copied().zip(0..).collect();
        let (constants, literals, size_values, subexpressions, names) = Default::default();
        let mut builder = Self {
            subject,
            captures,
            lowered,
            positions: captures.iter().map(positions).collect(),
            ids: vec![None; first.trace.graph.value_count()],
            constants,
            literals,
            size_values,
            subexpressions,
            names,
            origin: 0,
        };
        for (input, &value) in subject.axes.inputs.iter().zip(first.trace.graph.inputs()) {
            let shape = [&[builder.lowered.symbols.batch()], &input.shape[..]].concat();
            let id = builder.fed(first.trace.graph.type_of(value), shape)?;
            let axis =
                subject.axes.time.and_then(|time| rows::only_axis(&builder.lowered, id, time));
            builder.lowered.values[id].frames = axis.map_or(Frames::Apart, Frames::along);
            builder.ids[value.index()] = Some(id);
        }
        Ok(builder)
    }

    fn finish(mut self, followers: &[Follower]) -> Result<Lowered> {
        let (captures, mut outputs) = (self.captures, Vec::new());
        let wanted = captures[0].trace.graph.outputs();
        // A constant that is an output belongs to no op.
        self.origin = captures[0].trace.origins.len().saturating_sub(1);
        for (position, &first) in wanted.iter().enumerate() {
            let twin = |(capture, follower): (&&Capture, &Follower)| {
                let own =
                    Some(capture.trace.graph.outputs()).filter(|it| it.len() == wanted.len())?;
                follower.matches(first, own[position]).then_some(Some(own[position]))
            };
            let across = captures.iter().zip(followers).map(twin).collect::<Option<_>>();
            outputs.push(self.id(across.ok_or_else(|| self.differs())?, &[])?);
        }
        let ports = outputs.split_off(self.subject.network.outputs().len());
        let port = |(carried, &[current, companion, next]): (&_, &[Id; 3])| LoweredPort {
            carried: Clone::clone(carried),
            current,
            companion,
            next,
        };
        let ports = captures[0].carried.iter().zip(ports.as_chunks().0).map(port).collect();
        let lowered = Lowered { outputs, ports, ..self.lowered };
        rows::check_outputs(&lowered, self.subject.network.outputs())?;
        if let Some(time) = self.subject.axes.time {
            frames::check_outputs(&lowered, self.subject.network.outputs())?;
            frames::check_ports(&lowered, time)?;
        }
        Ok(lowered)
    }

    fn add(&mut self, node: &Node, twins: &[Twin]) -> Result<()> {
        self.origin = node.tag as usize;
        let mut near = Vec::new();
        for known in node.operands.iter().filter_map(|operand| self.ids[operand.index()]) {
            near.extend(&self.lowered.values[known].shape);
        }
        let mut operands = Vec::new();
        for position in 0..node.operands.len() {
            operands.push(self.id(twins.iter().map(|it| it.operands[position]).collect(), &near)?);
        }
        let mut ops: Vec<_> = twins.iter().map(|twin| twin.op.clone()).collect();
        shapes::align_steps(&mut ops);
        let types = |position: usize| twins.iter().map(|twin| twin.results[position]).collect();
        let types: Vec<Vec<Type>> = (0..node.results.len()).map(types).collect();
        let results = self.push(&ops, operands, &types)?;
        self.lowered.first_results.push(results[0]);
        for (value, id) in node.results.iter().zip(results) {
            self.ids[value.index()] = Some(id);
        }
        Ok(())
    }

    /// Adds a node, given its op and the type of each result in each trace, and returns the results.
    fn push(&mut self, ops: &[Op], operands: Vec<Id>, types: &[Vec<Type>]) -> Result<Vec<Id>> {
        let unsupported = || Error::new(ErrorKind::Unsupported, "a packed model cannot hold it");
        let encoded: Vec<_> =
            ops.iter().map(encode).collect::<Option<_>>().ok_or_else(unsupported)?;
        let (op, tag) = (&ops[0], encoded[0].0);
        let Lowered { values, symbols, .. } = &mut self.lowered;
        let given: Vec<&[Size]> = operands.iter().map(|&operand| &*values[operand].shape).collect();
        let mut fit = || {
            encoded.iter().all(|(other, _)| *other == tag).then_some(())?;
            let wanted = shapes::transposed(encoded.iter().map(|(_, numbers)| &**numbers))?;
            let attributes = shapes::attributes(symbols, op, &wanted, &given)?;
            let shape =
                |types: &Vec<Type>| shapes::result(symbols, (op, &attributes), &given, types);
            let results: Vec<_> = types.iter().map(shape).collect::<Option<_>>()?;
            Some((shapes::repeats(symbols, op, &given, &results[0])?, attributes, results))
        };
        let (repeats, attributes, shapes) = fit().ok_or_else(|| self.differs())?;

        let key = (tag, attributes.clone(), operands.clone());
        if let Some(results) = self.subexpressions.get(&key) {
            return Ok(results.clone());
        }
        let depends_on_input = operands.iter().any(|&it| self.lowered.values[it].depends_on_input);
        let names: Vec<_> = operands.iter().map(|&operand| self.names[operand]).collect();
        let names = self.lowered.graph.push(op.clone(), &names, self.lowered.nodes.len() as u32)?;
        let define = |(name, shape)| self.define(name, shape, depends_on_input);
        let results: Vec<Id> = names.into_iter().zip(shapes).map(define).collect();
        if !depends_on_input {
            self.subexpressions.insert(key, results.clone());
        }
        let (op, origin) = (op.clone(), self.origin);
        let node = LoweredNode { op, tag, attributes, operands, results, repeats, origin };
        for &result in &node.results {
            self.lowered.values[result].samples = rows::of_result(&self.lowered, &node, result)?;
            if let Some(time) = self.subject.axes.time {
                let frames =
                    frames::of_result(&self.lowered, &node, result, time, self.has_state())?;
                self.lowered.values[result].frames = frames;
            }
        }
        let results = node.results.clone();
        self.lowered.nodes.push(node);
        Ok(results)
    }

    fn define(&mut self, name: Value, shape: Vec<Size>, depends_on_input: bool) -> Id {
        shape.iter().for_each(|&size| self.lowered.symbols.see(size));
        self.lowered.values.push(LoweredValue {
            ty: self.lowered.graph.type_of(name),
            shape,
            data: None,
            depends_on_input,
            samples: None,
            frames: Frames::Apart,
            var: None,
            of_size: None,
        });
        self.names.push(name);
        name.index()
    }

    /// An input of the model, or a piece of its state.
    fn fed(&mut self, ty: Type, shape: Vec<Size>) -> Result<Id> {
        let name = self.lowered.graph.input(ty);
        let id = self.define(name, shape, true);
        let shape = &self.lowered.values[id].shape;
        if shape.iter().any(|&size| self.lowered.symbols.follows(size, 0)) {
            let axis = rows::only_axis(&self.lowered, id, 0).ok_or_else(rows::mixes)?;
            self.lowered.values[id].samples = Some(Samples::along(axis));
        }
        Ok(id)
    }

    fn stored(&mut self, data: Tensor) -> Id {
        let name = self.lowered.graph.input(internal::type_of(&data));
        let id = self.define(name, data.shape().iter().copied().map(Size::Fixed).collect(), false);
        self.lowered.values[id].data = Some(data);
        id
    }

    /// The value that is these in the traces. `near` are the sizes of the operands beside it.
    fn id(&mut self, across: Across, near: &[Size]) -> Result<Id> {
        let first = across[0].expect("the first trace has every value");
        if let Some(id) = self.ids[first.index()].or_else(|| self.constants.get(&across).copied()) {
            return Ok(id);
        }
        let sides =
            || across.iter().enumerate().map(|(side, it)| it.map_or((0, first), |it| (side, it)));
        let types: Vec<_> =
            sides().map(|(side, it)| self.captures[side].trace.graph.type_of(it)).collect();
        let data = |(side, value): (usize, Value)| {
            self.captures[side].data(self.positions[side][&value], self.subject.vars)
        };
        let data: Option<Vec<Tensor>> = sides().map(data).collect::<Result<_>>()?;
        let source = |(side, value): (usize, Value)| {
            &self.captures[side].trace.sources[self.positions[side][&value]]
        };
        let id = match (source((0, first)), data) {
            (Source::Batch(_), None) => {
                let wanted = shapes::transposed(types.iter().map(|ty| &*ty.shape));
                let fit = |wanted: &Series| self.lowered.symbols.fit(wanted, near);
                let shape = wanted.and_then(|wanted| wanted.iter().map(fit).collect());
                let id = self.fed(types[0], shape.ok_or_else(|| self.differs())?)?;
                self.lowered.values[id].frames = Frames::OfChunk;
                id
            }
            (Source::Var(var), Some(data))
                if sides().all(|it| matches!(source(it), Source::Var(_))) =>
            {
                let (var, id) = (var.clone(), self.stored(data[0].clone()));
                self.lowered.values[id].var = Some(var);
                id
            }
            (_, Some(data)) => {
                let id = self.constant(&data, &types, near)?;
                // One that follows the length is checked at each use.
                if self.lowered.values[id].data.is_some() || self.subject.axes.time.is_none() {
                    self.constants.insert(across, id);
                }
                return Ok(id);
            }
            (_, None) => return Err(self.differs()),
        };
        self.ids[first.index()] = Some(id);
        Ok(id)
    }

    /// A constant that is no variable, from its value and type in each trace.
    fn constant(&mut self, data: &[Tensor], types: &[Type], near: &[Size]) -> Result<Id> {
        let map = |program: Program| move |shape| Op::Map { shape, program: program.clone() };
        let cast = map(Program::single(Instruction::Cast(types[0].dtype, 0)));
        let flat = |dtype, rank: usize| {
            let flat = |ty: &Type| Ok(Type::new(dtype, &[ty.shape.elements()][..rank])?);
            types.iter().map(flat).collect::<Result<Vec<_>>>()
        };
        let (size, rank, spread): (_, _, &dyn Fn(Shape) -> Op) = match Pattern::of(data)? {
            None => return Err(self.constant_differs()),
            Some(Pattern::Same(data)) => return Ok(self.literal(data)),
            Some(Pattern::Uniform(element)) => {
                let element = self.literal(element);
                return self.derive(&map(Program::copy()), vec![element], types);
            }
            Some(Pattern::Shifted(offsets, shifts)) => {
                let operands = vec![self.literal(offsets), self.size_value(&shifts, 0, near)?];
                let add = Program::single(Instruction::Binary(Binary::Add, 0, 1));
                return self.derive(&map(add), operands, types);
            }
            Some(Pattern::Size(sizes)) => (sizes, 0, &map(Program::copy())),
            Some(Pattern::Range) => {
                (types.iter().map(|ty| ty.shape.elements() as u64).collect(), 1, &Op::Reshape)
            }
        };
        let mut id = self.size_value(&size, rank, near)?;
        if types[0].dtype != DType::I32 {
            id = self.derive(&cast, vec![id], &flat(types[0].dtype, rank)?)?;
        }
        if types[0].shape.rank() == rank { Ok(id) } else { self.derive(spread, vec![id], types) }
    }

    /// A node that no trace has, whose op follows from its result's shape.
    fn derive(
        &mut self,
        op: &dyn Fn(Shape) -> Op,
        operands: Vec<Id>,
        types: &[Type],
    ) -> Result<Id> {
        let ops: Vec<_> = types.iter().map(|ty| op(ty.shape)).collect();
        Ok(self.push(&ops, operands, &[types.to_vec()])?[0])
    }

    fn literal(&mut self, data: Tensor) -> Id {
        let literal = Literal(data.clone());
        let id = self.literals.get(&literal).copied().unwrap_or_else(|| self.stored(data));
        *self.literals.entry(literal).or_insert(id)
    }

    fn size_value(&mut self, wanted: &[u64], rank: usize, near: &[Size]) -> Result<Id> {
        let symbols = &mut self.lowered.symbols;
        let size = symbols.fit(wanted, near).filter(|&size| !symbols.follows(size, 0));
        let value = SizeValue { rank, size: size.ok_or_else(|| self.differs())? };
        let time =
            self.subject.axes.time.filter(|&it| self.lowered.symbols.follows(value.size, it));
        if time.is_some() && !self.has_state() {
            return Err(frames::looks_across("it counts the frames of one run"));
        }
        if let Some(&id) = self.size_values.get(&value) {
            return Ok(id);
        }
        let name = self.lowered.graph.input(Type::new(DType::I32, &[wanted[0] as usize][..rank])?);
        let id = self.define(name, [value.size][..rank].to_vec(), false);
        let own = &mut self.lowered.values[id];
        own.of_size = Some(value);
        if time.is_some() {
            own.frames = if rank == 0 { Frames::OfChunk } else { Frames::along(0) };
        }
        self.size_values.insert(value, id);
        Ok(id)
    }

    /// Whether a layer holds some state while the op at hand is applied.
    fn has_state(&self) -> bool {
        self.captures[0].carried.iter().any(|carried| carried.ops.contains(&self.origin))
    }

    fn constant_differs(&self) -> Error {
        let names = &self.subject.axes.names;
        if names.is_empty() {
            return self.differs();
        }
        let message = format!(
            "a constant here changes with the batch size or with `{}`, in a way that a packed model \
             cannot follow; compute it in ops from the size or from `Tensor::arange` of it, slice \
             a table, or give such an axis a size in its `TensorSpec`",
            names.join("` or `")
        );
        Error::new(ErrorKind::Unsupported, message)
    }

    fn differs(&self) -> Error {
        let names = &self.subject.axes.names;
        if names.is_empty() {
            return rows::needs_fixed_batch("the model changes with the batch size here");
        }
        let message = format!(
            "the model changes here with the batch size or with `{}`, in a way that a packed model \
             cannot follow; give such an axis a size in its `TensorSpec`, or a range with \
             `Network::with_axis_range`",
            names.join("` or `")
        );
        Error::new(ErrorKind::Unsupported, message)
    }
}
