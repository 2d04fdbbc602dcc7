//! Runs a graph whose outputs may be any of a model's values.

use std::slice::Chunks;

use bitgrad_autograd::{Error, Result, Tensor, internal};
use bitgrad_cpu::{Buffer, Cpu, Executable};
use bitgrad_ir::{Graph, Node, Type, passes};
use bitgrad_runtime::Model;
use bitgrad_runtime::internal::{Constants, description};

use super::samples::Batch;

/// The float model, at the batch size that it is calibrated at.
pub(super) struct Source<'a> {
    pub model: &'a Model,
    pub batch: usize,
    /// It has a node for each of the file's.
    pub graph: Graph,
    pub constants: Constants,
    /// What each sample starts from.
    pub state: Vec<Buffer>,
}

impl Source<'_> {
    /// The name of the layer that one of the graph's nodes belongs to.
    pub fn layer_of(&self, node: &Node) -> &str {
        &description(self.model).layers[node.tag as usize].name
    }
}

pub(super) struct Probe<'a> {
    executable: Executable,
    /// One for each input of the graph, and `None` for the model's own.
    constants: Vec<Option<&'a [u8]>>,
    outputs: Vec<Buffer>,
    workspace: Buffer,
    batch: usize,
    /// For each output, whether its first axis can be cut into the samples.
    has_samples: Vec<bool>,
}

impl<'a> Probe<'a> {
    /// The inputs of `graph` are those of the source's, and then `added`.
    pub fn new(source: &'a Source, mut graph: Graph, added: &'a [Tensor]) -> Result<Self> {
        let own = (0..source.graph.inputs().len()).map(|at| {
            let state = source.state.get(at.wrapping_sub(source.model.inputs().len()));
            state.map(|state| &**state).or_else(|| source.constants.get(source.model, at))
        });
        let constants: Vec<_> = own.chain(added.iter().map(internal::bytes)).collect();
        passes::optimize(&mut graph);
        let types = graph.types_of(graph.outputs());
        let outputs =
            types.iter().map(|ty| Buffer::zeroed(ty.bytes())).collect::<Result<_, _>>()?;
        let has_samples = |ty: &Type| ty.shape.first().is_some_and(|len| len % source.batch == 0);
        let has_samples = types.iter().map(has_samples).collect();
        let executable = Executable::new(Cpu::best(), graph, &constants)?;
        let workspace = Buffer::zeroed(executable.workspace_bytes())?;
        Ok(Self { executable, constants, outputs, workspace, batch: source.batch, has_samples })
    }

    /// The outputs, which must all be `f32`. Each is cut into the batch's own samples, if it can be.
    pub fn run(&mut self, batch: &Batch) -> Result<Vec<Chunks<'_, f32>>> {
        let input = |at: usize| self.constants[at].unwrap_or_else(|| &batch.inputs[at]);
        let run = self.executable.run(&input, &mut self.outputs, &mut self.workspace);
        run.map_err(|failure| Error::from(failure.fault))?;
        let cut = self.outputs.iter().zip(&self.has_samples).map(|(output, &has_samples)| {
            let values: &[f32] = bytemuck::try_cast_slice(output).unwrap_or(&[]);
            let [all, own] = if has_samples { [self.batch, batch.samples] } else { [1, 1] };
            let len = values.len() / all;
            values[..own * len].chunks(len.max(1))
        });
        Ok(cut.collect())
    }
}
