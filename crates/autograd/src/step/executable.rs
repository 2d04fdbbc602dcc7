//! Runs a trace's graph on either kind of device.

use std::time::Duration;

use bitgrad_cpu::{Buffer, NodeFault};
use bitgrad_ir::{EarlySum, Graph, Plan, Type};

use crate::session::{Source, Trace, stray_tensor};
use crate::storage::{Bytes, Storage};
use crate::tensor::Content;
use crate::{Device, Error, Result, Tensor, Vars};

/// A planned graph with one device's kernels.
pub enum Executable {
    /// It runs node by node, and starts these sums on the way.
    Cpu(bitgrad_cpu::Executable, Vec<EarlySum>),
    /// It runs as one CUDA graph.
    #[cfg(feature = "cuda")]
    Gpu {
        /// The kernels.
        executable: bitgrad_cuda::Executable,
        /// Which outputs the host reads after every run. They come back in one copy.
        for_host: Vec<bool>,
    },
}

impl Executable {
    /// The graph that runs, and where its values live.
    pub fn plan(&self) -> &Plan {
        match self {
            Self::Cpu(executable, _) => executable.plan(),
            #[cfg(feature = "cuda")]
            Self::Gpu { executable, .. } => executable.plan(),
        }
    }

    /// The CPU's kernels, if that is where it runs.
    pub fn cpu(&self) -> Option<&bitgrad_cpu::Executable> {
        match self {
            Self::Cpu(executable, _) => Some(executable),
            #[cfg(feature = "cuda")]
            Self::Gpu { .. } => None,
        }
    }

    /// The bytes that a run needs beside its inputs and outputs.
    pub fn workspace_bytes(&self) -> usize {
        match self {
            Self::Cpu(executable, _) => executable.workspace_bytes(),
            #[cfg(feature = "cuda")]
            Self::Gpu { executable, .. } => executable.workspace_bytes(),
        }
    }
}

/// The buffers that replays reuse. All traces of a step share them.
#[derive(Default)]
pub struct Memory {
    /// One per output of the graph. A run overwrites those that nothing else shares by then.
    pub(crate) results: Vec<Storage>,
    /// The results' buffers, while the CPU writes them.
    lent: Vec<Buffer>,
    /// One per input of the graph; empty unless the host fills it.
    feeds: Vec<Buffer>,
    workspace: Buffer,
    #[cfg(feature = "cuda")]
    gpu_workspace: Option<bitgrad_cuda::Memory>,
}

impl Memory {
    /// One result of the last run.
    pub fn result(&self, position: usize, ty: Type, device: Device) -> Tensor {
        Tensor::from_parts(ty, Content::Stored(self.results[position].clone()), device)
    }

    /// A result that is one `f32`.
    pub(super) fn number(&self, position: usize) -> Result<f32> {
        self.results[position].host().map(bytemuck::pod_read_unaligned)
    }
}

impl Trace {
    /// Kernels for `graph`, which has this trace's inputs, on the device of `vars`.
    pub fn executable(&self, graph: Graph, vars: &Vars) -> Result<Executable> {
        self.executable_for_host(graph, vars, Vec::new())
    }

    /// `for_host` says which outputs the host reads, so that a GPU brings those back.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub(super) fn executable_for_host(
        &self,
        graph: Graph,
        vars: &Vars,
        for_host: Vec<bool>,
    ) -> Result<Executable> {
        let constants = self.sources.iter().map(|source| match source {
            Source::Constant(bytes) => Some(bytes),
            Source::Batch(_) | Source::Var(_) | Source::Host(_) => None,
        });
        #[cfg(feature = "cuda")]
        if let Some(gpu) = vars.device().gpu {
            let constants = constants.map(|bytes| bytes.map(|bytes| bytes.input(gpu)).transpose());
            let constants = constants.collect::<Result<Vec<_>>>()?;
            let executable = bitgrad_cuda::Executable::new(gpu, graph, &constants)?;
            return Ok(Executable::Gpu { executable, for_host });
        }
        let constants = constants.map(|bytes| bytes.map(|bytes| bytes.host()).transpose());
        let constants = constants.collect::<Result<Vec<_>>>()?;
        let executable = bitgrad_cpu::Executable::new(vars.device().kernels(), graph, &constants)?;
        let early_sums = executable.plan().early_sums();
        Ok(Executable::Cpu(executable, early_sums))
    }

    /// Runs an executable that has this trace's inputs. The CPU adds each node's time to `times`.
    pub fn execute(
        &self,
        executable: &Executable,
        vars: &Vars,
        batch: &[Tensor],
        memory: &mut Memory,
        times: Option<&mut [Duration]>,
    ) -> Result<()> {
        let graph = executable.plan().graph();
        let feeds = &mut memory.feeds;
        feeds.resize_with(self.sources.len(), Buffer::default);
        for ((source, feed), &input) in self.sources.iter().zip(feeds).zip(graph.inputs()) {
            if let Source::Host(fill) = source {
                fill(vars, resized(feed, graph.type_of(input).bytes())?);
            }
        }
        let run = Run { trace: self, graph, vars, batch };
        memory.results.resize_with(graph.outputs().len(), || Bytes::on_host(Buffer::default()));
        match executable {
            Executable::Cpu(executable, sums) => run.on_cpu(executable, sums, memory, times),
            #[cfg(feature = "cuda")]
            Executable::Gpu { executable, for_host } => run.on_gpu(executable, for_host, memory),
        }
    }
}

struct Run<'a> {
    trace: &'a Trace,
    graph: &'a Graph,
    vars: &'a Vars,
    batch: &'a [Tensor],
}

impl<'a> Run<'a> {
    /// `None` for an input that the host fills.
    fn input(&self, position: usize) -> Result<Option<&'a Storage>> {
        let tensor = match &self.trace.sources[position] {
            Source::Batch(index) => &self.batch[*index],
            Source::Var(var) => self.vars.get(var)?,
            Source::Constant(storage) => return Ok(Some(storage)),
            Source::Host(_) => return Ok(None),
        };
        tensor.storage().map(Some).ok_or_else(stray_tensor)
    }

    fn output_bytes(&self) -> impl Iterator<Item = usize> {
        self.graph.outputs().iter().map(|&output| self.graph.type_of(output).bytes())
    }

    fn blame(&self, node: Option<usize>, error: Error) -> Error {
        let Some(node) = node.map(|node| &self.graph.nodes()[node]) else { return error };
        self.trace.origins[node.tag as usize].blame(error.context(node.op.name()))
    }

    fn on_cpu(
        &self,
        executable: &bitgrad_cpu::Executable,
        early_sums: &[EarlySum],
        memory: &mut Memory,
        times: Option<&mut [Duration]>,
    ) -> Result<()> {
        let Memory { results, lent, feeds, workspace, .. } = memory;
        let input = |position: usize| {
            self.input(position)?.map_or(Ok(&*feeds[position]), |bytes| bytes.host())
        };
        (0..feeds.len()).try_for_each(|position| input(position).map(drop))?;
        lent.clear();
        for (result, bytes) in results.iter_mut().zip(self.output_bytes()) {
            lent.push(std::mem::take(host_result(result, bytes)?));
        }
        resized(workspace, executable.workspace_bytes().max(workspace.len()))?;

        let input = |position| input(position).unwrap_or_default();
        let mut waiting = early_sums.iter().peekable();
        let start_sums = &mut |node: usize, arena: &[u8]| {
            while let Some(sum) = waiting.next_if(|sum| sum.start <= node + 1) {
                sum.peers.0.start(bytemuck::cast_slice(&arena[sum.terms.clone()]));
            }
        };
        let ran = match times {
            Some(times) => executable.run_timed(&input, lent, workspace, times),
            None => executable.run_watched(&input, lent, workspace, start_sums),
        };
        let buffers = results.iter_mut().filter_map(Bytes::own_buffer);
        buffers.zip(lent.drain(..)).for_each(|(home, buffer)| *home = buffer);
        ran.map_err(|NodeFault { node, fault }| self.blame(node, fault.into()))
    }

    #[cfg(feature = "cuda")]
    fn on_gpu(
        &self,
        executable: &bitgrad_cuda::Executable,
        for_host: &[bool],
        memory: &mut Memory,
    ) -> Result<()> {
        use bitgrad_cuda::{Input, NodeError, Output};

        let (gpu, Memory { results, feeds, gpu_workspace, .. }) = (executable.gpu(), &mut *memory);
        let input = |position: usize| {
            self.input(position)?
                .map_or(Ok(Input::Host(&feeds[position])), |bytes| bytes.input(gpu))
        };
        let outputs = results.iter_mut().zip(self.output_bytes()).enumerate();
        let outputs = outputs.map(|(position, (result, bytes))| match for_host.get(position) {
            Some(true) => Ok(Output::Host(host_result(result, bytes)?)),
            _ => Ok(Output::Device(gpu_result(result, bytes, gpu)?)),
        });
        let ran = outputs.collect::<Result<Vec<_>>>().and_then(|mut outputs| {
            let ran = executable.run(input, &mut outputs, gpu_workspace);
            ran.map_err(|NodeError { node, error }| self.blame(node, error))
        });
        // A smaller batch may need the room that the failed one had taken.
        ran.inspect_err(|_| *memory = Memory::default())
    }
}

/// Makes `result` a buffer of the host's that nothing else shares.
fn host_result(result: &mut Storage, bytes: usize) -> Result<&mut Buffer> {
    if Bytes::own_buffer(result).is_none() {
        *result = Bytes::on_host(Buffer::default());
    }
    resized(Bytes::own_buffer(result).expect("it was just made"), bytes)
}

/// Makes `result` memory of the GPU's that nothing else shares.
#[cfg(feature = "cuda")]
fn gpu_result<'a>(
    result: &'a mut Storage,
    bytes: usize,
    gpu: &'static bitgrad_cuda::Gpu,
) -> Result<&'a mut bitgrad_cuda::Memory> {
    use std::sync::Arc;

    let fits = |memory: &bitgrad_cuda::Memory| memory.gpu() == gpu && memory.bytes() == bytes;
    if !matches!(Arc::get_mut(result), Some(Bytes::Gpu(memory, _)) if fits(memory)) {
        *result = Bytes::on_host(Buffer::default());
        *result = Bytes::on_gpu(gpu.allocate(bytes)?);
    }
    let Some(Bytes::Gpu(memory, copy)) = Arc::get_mut(result) else {
        unreachable!("it was just made")
    };
    copy.take();
    Ok(memory)
}

fn resized(buffer: &mut Buffer, len: usize) -> Result<&mut Buffer> {
    if buffer.len() != len {
        *buffer = Buffer::default();
        *buffer = Buffer::zeroed(len)?;
    }
    Ok(buffer)
}
