//! From a model's description to kernels for one batch size.

use alloc::vec::Vec;

use bitgrad_cpu::{Cpu, Executable};
use bitgrad_ir::{Graph, Node, Value, passes};

use crate::error::damaged;
use crate::folded::Constants;
use crate::format::{self, Description};
use crate::nan_guard::NanGuard;
use crate::{Error, Model, cost};

/// The model's ops at one batch size, each checked by its shape rule. The graph's inputs are the
/// model's, and then its constants.
pub(crate) fn graph(description: &Description, batch: usize) -> Result<Graph, Error> {
    let mut graph = Graph::default();
    let mut values = Vec::new();
    for input in &description.inputs {
        values.push(
            graph
                .input(bitgrad_ir::Type::new(input.dtype, &[&[batch], &input.shape[..]].concat())?),
        );
    }
    for constant in &description.constants {
        values.push(graph.input(constant.ty()?));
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
        let attributes =
            node.attributes.iter().map(|size| size.at(batch)).collect::<Result<Vec<_>, _>>()?;
        let op = format::decode(node.tag, &attributes, &graph.types_of(&operands))?;
        require!(Format: node.layer < description.layers.len(), "the model is damaged: an op has no layer");
        values.extend(graph.push(op, &operands, node.layer as u32)?);
    }
    for &(_, number) in &description.outputs {
        graph.output(defined(&values, number)?);
    }
    Ok(graph)
}

/// [`graph`], if it has the model's ports at this batch size.
pub(crate) fn checked_graph(model: &Model, batch: usize) -> Result<Graph, Error> {
    let description = &model.0.description;
    let plain = graph(description, batch)?;
    let (inputs, outputs) = crate::model::ports(description, &plain, batch)?;
    require!(Format: inputs == model.inputs() && outputs == model.outputs(), "the model is damaged: its outputs do not follow the batch size");
    cost::check(&plain, &model.0.limits, samples(model, batch))?;
    Ok(plain)
}

/// How many times its limits a model may take. The caller chose the batch size, unless the file did.
pub(crate) fn samples(model: &Model, batch: usize) -> usize {
    if model.fixed_batch_size().is_some() { 1 } else { batch }
}

pub(crate) struct Compiled {
    pub executable: Executable,
    pub nan_guard: NanGuard,
    pub constants: Constants,
}

impl Compiled {
    pub fn new(model: &Model, batch: usize, cpu: Cpu) -> Result<Self, Error> {
        let mut graph = checked_graph(model, batch)?;
        let mut memory = model.0.limits.memory(samples(model, batch));
        let mut constants = Constants::new(model, &graph, cpu, &mut memory)?;
        let nan_guard = NanGuard::new(model, &constants, &mut graph, batch, cpu);
        constants.fold(model, &mut graph, cpu, &mut memory)?;
        let encodings: Vec<_> = (0..graph.inputs().len()).map(|at| constants.encoded(at)).collect();
        let known: Vec<_> =
            (0..graph.inputs().len()).map(|position| constants.get(model, position)).collect();
        graph = passes::sink_max_pools(&graph, &known)?;
        passes::optimize(&mut graph);
        let admit =
            &mut |graph: &Graph, node: &Node| memory.spend(cost::of_preparing(cpu, graph, node));
        let executable = Executable::admitting(cpu, graph, &known, &encodings, admit)?;
        memory.spend(cost::of_running(&executable, model.inputs().len()))?;
        Ok(Self { executable, nan_guard, constants })
    }

    /// The bytes of one of the graph's inputs, given those of the model's.
    pub fn input<'a>(
        &'a self,
        model: &'a Model,
        position: usize,
        given: impl Fn(usize) -> &'a [u8],
    ) -> &'a [u8] {
        self.constants.get(model, position).unwrap_or_else(|| given(position))
    }
}
