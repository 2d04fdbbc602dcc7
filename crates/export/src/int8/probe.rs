//! Runs a graph whose outputs may be any of a model's values.

use bitgrad_autograd::{Error, Result, Tensor, internal};
use bitgrad_cpu::{Buffer, Cpu, Executable};
use bitgrad_ir::{Graph, Node, passes};
use bitgrad_runtime::Model;
use bitgrad_runtime::internal::{Constants, description};

/// The float model, at the batch size that it is calibrated at.
pub(super) struct Source<'a> {
    pub model: &'a Model,
    pub batch: usize,
    /// It has a node for each of the file's.
    pub graph: Graph,
    pub constants: Constants,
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
}

impl<'a> Probe<'a> {
    /// The inputs of `graph` are those of the source's, and then `added`.
    pub fn new(source: &'a Source, mut graph: Graph, added: &'a [Tensor]) -> Result<Self> {
        let own = (0..source.graph.inputs().len()).map(|at| source.constants.get(source.model, at));
        let constants: Vec<_> = own.chain(added.iter().map(internal::bytes)).collect();
        passes::optimize(&mut graph);
        let types = graph.types_of(graph.outputs());
        let outputs =
            types.iter().map(|ty| Buffer::zeroed(ty.bytes())).collect::<Result<_, _>>()?;
        let executable = Executable::new(Cpu::best(), graph, &constants)?;
        let workspace = Buffer::zeroed(executable.workspace_bytes())?;
        Ok(Self { executable, constants, outputs, workspace })
    }

    /// The outputs, which must all be `f32`, for these inputs of the model.
    pub fn run(&mut self, inputs: &[Buffer]) -> Result<Vec<&[f32]>> {
        let input = |position: usize| self.constants[position].unwrap_or_else(|| &inputs[position]);
        let run = self.executable.run(&input, &mut self.outputs, &mut self.workspace);
        run.map_err(|failure| Error::from(failure.fault))?;
        Ok(self
            .outputs
            .iter()
            .map(|output| bytemuck::try_cast_slice(output).unwrap_or(&[]))
            .collect())
    }
}
