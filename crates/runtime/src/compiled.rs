//! From a model's description to kernels for one batch size.

use alloc::vec;
use alloc::vec::Vec;

use bitgrad_cpu::{Buffer, Cpu, Executable, Kernel};
use bitgrad_ir::{ALIGNMENT, Graph, Value, passes};

use crate::error::damaged;
use crate::format::{self, Description};
use crate::limits::Budget;
use crate::nan_guard::NanGuard;
use crate::pool_last::pool_last;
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

/// The graph's inputs behind the model's own: the file's constants, and then folded ones. `None`
/// for those that are read where they lie.
type Constants = Vec<Option<Buffer>>;

/// A constant of up to this size stays in the first-level cache and is read again and again. There,
/// a vector that straddles two lines takes twice as long, and a file aligns only to 4 bytes.
const REALIGNED_BYTES: usize = 16 << 10;

pub(crate) struct Compiled {
    pub executable: Executable,
    pub nan_guard: NanGuard,
    constants: Constants,
}

impl Compiled {
    pub fn new(model: &Model, batch: usize, cpu: Cpu) -> Result<Self, Error> {
        let plain = checked_graph(model, batch)?;
        let nan_guard = NanGuard::new(model, &plain, batch, cpu);
        let mut memory = model.0.limits.memory(samples(model, batch));
        let mut constants = realigned(model, cpu, &mut memory)?;
        let mut graph = fold_constants(model, plain, cpu, &mut constants, &mut memory)?;
        if cpu.is_compact() {
            graph = pool_last(graph, |position| constant(model, &constants, position))?;
        }
        passes::optimize(&mut graph);
        for node in graph.nodes() {
            memory.spend(cost::of_preparing(&graph, node))?;
        }
        let known: Vec<_> = (0..graph.inputs().len())
            .map(|position| constant(model, &constants, position))
            .collect();
        let executable = Executable::new(cpu, graph, &known)?;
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
        constant(model, &self.constants, position).unwrap_or_else(|| given(position))
    }
}

fn constant<'a>(model: &'a Model, constants: &'a Constants, position: usize) -> Option<&'a [u8]> {
    let position = position.checked_sub(model.inputs().len())?;
    Some(constants[position].as_deref().unwrap_or_else(|| model.constant(position)))
}

fn realigned(model: &Model, cpu: Cpu, memory: &mut Budget) -> Result<Constants, Error> {
    let mut constants = Vec::new();
    for bytes in (0..model.0.description.constants.len()).map(|position| model.constant(position)) {
        let pays = !cpu.is_compact() && (ALIGNMENT..=REALIGNED_BYTES).contains(&bytes.len());
        memory.spend(if pays { bytes.len() as _ } else { 0 })?;
        constants.push(pays.then(|| Buffer::copy_of(bytes)).transpose()?);
    }
    Ok(constants)
}

/// Runs the ops that read constants alone. The exporter leaves them where their results would
/// take more room in the file than they do.
fn fold_constants(
    model: &Model,
    plain: Graph,
    cpu: Cpu,
    constants: &mut Constants,
    memory: &mut Budget,
) -> Result<Graph, Error> {
    let mut graph = Graph::default();
    // For each value: its new name, and its position if it is an input of the new graph.
    let mut renamed: Vec<Option<(Value, Option<usize>)>> = vec![None; plain.value_count()];
    for (position, &input) in plain.inputs().iter().enumerate() {
        renamed[input.index()] = Some((graph.input(plain.type_of(input)), Some(position)));
    }
    for node in plain.nodes() {
        let (operands, positions): (Vec<_>, Vec<_>) =
            node.operands.iter().filter_map(|value| renamed[value.index()]).unzip();
        let known: Option<Vec<&[u8]>> =
            positions.iter().map(|&position| constant(model, constants, position?)).collect();
        if let Some(known) = known {
            memory.spend(cost::of_preparing(&plain, node))?;
            let kernel = Kernel::new(cpu, &node.op, &graph.types_of(&operands), &[])?;
            memory.spend(cost::of_evaluating(&plain, node, &kernel))?;
            let results = kernel.evaluate(&known)?;
            for &value in &node.results {
                let position = graph.inputs().len();
                renamed[value.index()] = Some((graph.input(plain.type_of(value)), Some(position)));
            }
            constants.extend(results.into_iter().map(Some));
        } else {
            for (old, new) in
                node.results.iter().zip(graph.push(node.op.clone(), &operands, node.tag)?)
            {
                renamed[old.index()] = Some((new, None));
            }
        }
    }
    plain
        .outputs()
        .iter()
        .filter_map(|value| renamed[value.index()])
        .for_each(|(value, _)| graph.output(value));
    Ok(graph)
}
