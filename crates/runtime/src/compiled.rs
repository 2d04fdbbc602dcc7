//! From a model's description to kernels for given sizes.

use alloc::vec::Vec;

use bitgrad_cpu::{Cpu, Executable};
use bitgrad_ir::{DType, Graph, Node, Type, Value, passes};

use crate::carried::Layout;
use crate::error::damaged;
use crate::folded::Constants;
use crate::format::{self, Description, Size, Sizes};
use crate::limits::Budget;
use crate::nan_guard::NanGuard;
use crate::port::Ports;
use crate::{Error, HAS_OPEN_SIZES, Model, cost, if_open};

/// The model's ops at some sizes, each checked by its shape rule.
///
/// The graph's inputs are the file's values, up to its nodes. Its outputs are the model's, each
/// state's next value, each cache's new rows, and each state's initial value.
pub(crate) fn graph(description: &Description, sizes: &Sizes) -> Result<Graph, Error> {
    let Description { inputs, states, caches, constants, size_values, .. } = description;
    let (states, caches, size_values) = (if_open(states), if_open(caches), if_open(size_values));
    let (mut graph, mut values) = (Graph::default(), Vec::new());
    let mut add = |dtype: DType, shape: &[Size]| {
        values.push(graph.input(Type::new(dtype, &sizes.all(shape)?)?));
        Ok::<_, Error>(())
    };
    for input in inputs {
        add(input.dtype, &[&[Size::BATCH], &input.shape[..]].concat())?;
    }
    for state in states {
        add(state.dtype, &state.shape)?;
    }
    for cache in caches {
        add(cache.dtype, &cache.shape)?;
        add(DType::I32, &[])?;
    }
    for constant in constants {
        values.push(graph.input(constant.ty()?));
    }
    for value in size_values {
        let size = sizes.get(value.size)?;
        require!(Shape: i32::try_from(size).is_ok(), "a size of {size} does not fit i32");
        values.push(graph.input(Type::new(DType::I32, &[size][..value.rank])?));
    }
    let defined = |values: &[Value], number: usize| {
        values.get(number).copied().ok_or_else(|| damaged("a value is used before it is defined"))
    };
    for node in &description.nodes {
        let operands = node
            .operands
            .iter()
            .map(|&number| defined(&values, number))
            .collect::<Result<Vec<_>, _>>()?;
        let layer =
            description.layers.get(node.layer).ok_or_else(|| damaged("an op has no layer"))?;
        let mut push = || {
            let attributes = sizes.all(&node.attributes)?;
            let op = format::decode(node.tag, &attributes, &graph.types_of(&operands))?;
            Ok::<_, Error>(graph.push(op, &operands, node.layer as u32)?)
        };
        values.extend(push().map_err(|error| error.context(format_args!("in {:?}", layer.name)))?);
    }
    let mut output = |number: usize| defined(&values, number).map(|value| graph.output(value));
    description.outputs.iter().try_for_each(|&(_, number)| output(number))?;
    if HAS_OPEN_SIZES {
        states.iter().try_for_each(|state| output(state.next))?;
        caches.iter().try_for_each(|cache| output(cache.rows))?;
        states.iter().try_for_each(|state| output(state.initial))?;
    }
    Ok(graph)
}

/// A model's unfused graph at one batch size, and the values of its constants.
pub struct Plain {
    /// Its inputs are the model's, its state's and its constants. Its outputs are the model's, each
    /// state's next value, and each cache's new rows.
    pub graph: Graph,
    /// An entry for each input of the graph.
    pub constants: Constants,
    /// The types of the state.
    pub layout: Layout,
    /// The value that each state starts as.
    pub initial: Vec<Value>,
    pub(crate) memory: Budget,
}

impl Plain {
    /// Checks that the graph has the model's ports at this batch size.
    pub(crate) fn new(model: &Model, batch: usize, cpu: Cpu, lower: Lower) -> Result<Self, Error> {
        let (description, sizes) = (&model.loaded.description, model.sizes(batch)?);
        let mut graph = graph(description, &sizes)?;
        let ports = Ports::new(description, &graph, batch, &model.ports.axes)?;
        require!(Format: ports == *model.ports, "the model is damaged: its outputs do not follow the batch size");
        cost::check(&graph, &model.loaded.limits, samples(model, batch))?;
        let layout = Layout::new(description, &graph)?;
        lower(&mut graph)?;
        let mut memory = model.loaded.limits.memory(samples(model, batch));
        let constants = Constants::new(model, &graph, &sizes, cpu, &mut memory)?;
        let results = graph.outputs().len() - layout.states.len();
        let initial = graph.outputs()[results..].to_vec();
        graph.truncate_outputs(results);
        Ok(Self { graph, constants, layout, initial, memory })
    }

    /// Runs the ops on constants. Gives the position of each state's initial value among them.
    pub(crate) fn fold(&mut self, model: &Model, cpu: Cpu) -> Result<Vec<usize>, Error> {
        let Self { graph, constants, layout, initial, memory } = self;
        constants.fold(model, graph, cpu, memory)?;
        if if_open(initial).is_empty() {
            return Ok(Vec::new());
        }
        let mut positions = alloc::vec![0; graph.value_count()];
        graph.inputs().iter().zip(0..).for_each(|(input, at)| positions[input.index()] = at);
        let position = |(&value, &ty): (&Value, &Type)| {
            let position = positions[value.index()];
            let fits = position >= model.loaded.description.varying() && graph.type_of(value) == ty;
            fits.then_some(position).ok_or_else(|| damaged("a state has no constant to start from"))
        };
        initial.iter().zip(&layout.states).map(position).collect()
    }
}

/// Rewrites the graph before its constants are read. It keeps the inputs and outputs.
pub(crate) type Lower<'a> = &'a dyn Fn(&mut Graph) -> Result<(), Error>;

/// How many times its limits a model may take. The caller chose the batch size, unless the file did.
pub(crate) fn samples(model: &Model, batch: usize) -> usize {
    if model.fixed_batch_size().is_some() { 1 } else { batch }
}

pub(crate) struct Compiled {
    pub executable: Executable,
    pub nan_guard: NanGuard,
    pub constants: Constants,
    pub layout: Layout,
    pub cpu: Cpu,
    /// The position of each state's initial value among the constants.
    pub initial: Vec<usize>,
}

impl Compiled {
    pub fn new(model: &Model, batch: usize, cpu: Cpu) -> Result<Self, Error> {
        let mut plain = Plain::new(model, batch, cpu, &|_| Ok(()))?;
        let nan_guard = NanGuard::new(model, &plain.constants, &mut plain.graph, batch, cpu);
        let initial = plain.fold(model, cpu)?;
        let Plain { mut graph, constants, layout, mut memory, .. } = plain;
        let encodings: Vec<_> = (0..graph.inputs().len()).map(|at| constants.encoded(at)).collect();
        let known: Vec<_> =
            (0..graph.inputs().len()).map(|position| constants.get(model, position)).collect();
        graph = passes::sink_max_pools(&graph, &known)?;
        passes::optimize(&mut graph);
        let admit =
            &mut |graph: &Graph, node: &Node| memory.spend(cost::of_preparing(cpu, graph, node));
        let executable = Executable::admitting(cpu, graph, &known, &encodings, admit)?;
        memory.spend(cost::of_running(&executable, model.loaded.description.varying()))?;
        Ok(Self { executable, nan_guard, constants, layout, cpu, initial })
    }

    /// The bytes of one of the graph's inputs, given those of the model's and its state's.
    pub fn input<'a>(
        &'a self,
        model: &'a Model,
        position: usize,
        given: impl Fn(usize) -> &'a [u8],
    ) -> &'a [u8] {
        self.constants.get(model, position).unwrap_or_else(|| given(position))
    }
}
