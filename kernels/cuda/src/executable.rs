//! Runs one op, or a whole plan.

use std::fmt;

use bitgrad_ir::{Error, Graph, Op, Plan, Result, Type};

use crate::launch::Repeat;
use crate::lowering::lower;
use crate::peers::{Exchange, Sums};
use crate::schedule::{Bindings, FAULT_BYTES, LoadedLaunch, Location};
use crate::stages::{Stage, Stages};
use crate::{Gpu, Input, Memory, Output, Routine, Slot, plan};

impl Gpu {
    /// Queues one op, and returns its results. It waits only for an op that follows indices.
    pub fn evaluate(
        &'static self,
        op: &Op,
        types: &[Type],
        operands: &[Input],
    ) -> Result<Vec<Memory>> {
        let routine = plan(self.architecture(), op, types)?;
        let results = op.infer(types)?.into_iter().map(|ty| self.allocate(ty.bytes()));
        let mut results = results.collect::<Result<Vec<_>>>()?;
        let sizes: Vec<_> =
            types.iter().map(Type::bytes).chain(results.iter().map(Memory::bytes)).collect();
        let mut outputs: Vec<_> = results.iter_mut().map(Output::Device).collect();
        if let Op::AllReduce(peers) = op {
            let bindings = Bindings::new(self, &sizes, operands, &outputs, 0)?;
            let [own, total] = [0, 1].map(|base| Location { base, offset: 0, bytes: sizes[0] });
            let exchange = Exchange { node: 0, peers: peers.clone(), own, total };
            // SAFETY: both buffers have just been checked against that size.
            unsafe { Sums::new(self).finish(&exchange, &bindings.bases)? };
            return Ok(results);
        }
        // SAFETY: the routine was planned for buffers of these sizes.
        unsafe { self.run(&routine, &sizes, operands, &mut outputs)? };
        Ok(results)
    }

    /// Runs a routine by itself. `sizes` are those of its operands and then its results.
    ///
    /// # Safety
    /// Its kernels fit their arguments, and stay inside buffers of these sizes. An emulated GPU
    /// checks both.
    pub unsafe fn run(
        &'static self,
        routine: &Routine,
        sizes: &[usize],
        operands: &[Input],
        results: &mut [Output],
    ) -> Result<()> {
        let sources: Vec<_> = routine.launches.iter().map(|launch| &launch.source).collect();
        let functions = self.functions(&sources)?;
        let mut bindings =
            Bindings::new(self, sizes, operands, results, routine.can_fault().into())?;
        let temporaries = routine.temporaries.iter().map(|&bytes| self.allocate(bytes));
        let temporaries = temporaries.collect::<Result<Vec<_>>>()?;
        bindings.bases.extend(temporaries.iter().map(Memory::address));
        let sizes = [sizes, &[FAULT_BYTES], &routine.temporaries].concat();
        let locate = |slot| {
            let base = match slot {
                Slot::Operand(index) => index,
                Slot::Result(index) => operands.len() + index,
                Slot::Fault => operands.len() + results.len(),
                Slot::Temporary(index) => operands.len() + results.len() + 1 + index,
            };
            Location { base, offset: 0, bytes: sizes[base] }
        };
        let call =
            |(launch, function)| LoadedLaunch::new(launch, function, locate).call(&bindings.bases);
        let calls: Vec<_> = routine.launches.iter().zip(functions).map(call).collect();
        let Repeat { from, times } = routine.repeat.unwrap_or(Repeat { from: 0, times: 1 });
        for call in calls[..from].iter().chain((0..times).flat_map(|_| &calls[from..])) {
            // SAFETY: the caller vouches for the kernels, and the buffers have been checked.
            self.enqueue(|| unsafe { self.driver.launch(call) })?;
        }
        bindings.finish(results)?.map_or(Ok(()), |(_, fault)| Err(fault))
    }
}

/// An error, and where in a plan it arose.
#[derive(Clone, Debug)]
pub struct NodeError {
    /// A position in the nodes of [`Executable::plan`], if one is to blame.
    pub node: Option<usize>,
    /// What went wrong.
    pub error: Error,
}

impl From<Error> for NodeError {
    fn from(error: Error) -> Self {
        Self { node: None, error }
    }
}

/// A [`Plan`] with its kernels loaded, which runs as one CUDA graph. An all-reduce cuts that where
/// it starts and where it ends, and a scan's step is a graph of its own.
pub struct Executable {
    gpu: &'static Gpu,
    plan: Plan,
    /// Those of the inputs and then the outputs.
    sizes: Vec<usize>,
    /// The constants that it has uploaded, by position.
    constants: Vec<Option<Memory>>,
    stages: Stages,
    /// For each of the stages' blocks, its memory if that lasts from run to run.
    prepared: Vec<Option<Memory>>,
}

impl Executable {
    /// Plans `graph` as it is: callers run the passes. `constants[i]` is `Some` when input `i` has
    /// these bytes in every run. The slice may be shorter than the inputs. It keeps a copy of those
    /// on the host, and runs must pass in those on the GPU.
    pub fn new(gpu: &'static Gpu, graph: Graph, constants: &[Option<Input>]) -> Result<Self> {
        let (memory_plan, tasks) = lower(gpu.architecture(), graph)?;
        let graph = memory_plan.graph();
        let sizes: Vec<_> = graph
            .inputs()
            .iter()
            .chain(graph.outputs())
            .map(|&value| graph.type_of(value).bytes())
            .collect();
        let constant = |position: usize| constants.get(position).copied().flatten();
        let launches = tasks.iter().flat_map(|task| &task.routine.launches);
        let functions =
            gpu.functions(&launches.map(|launch| &launch.source).collect::<Vec<_>>())?;
        let is_constant = |position| constant(position).is_some();
        let mut stages =
            Stages::new(&memory_plan, &tasks, functions.into_iter(), is_constant, gpu.is_exact);

        let (mut constants, mut bases) = (Vec::new(), Vec::new());
        for (position, &bytes) in sizes[..graph.inputs().len()].iter().enumerate() {
            let (given, copy) = match constant(position) {
                Some(Input::Host(bytes)) => (None, Some(gpu.upload(bytes)?)),
                Some(Input::Device(memory)) => (Some(memory), None),
                None => (None, None),
            };
            let memory = given.or(copy.as_ref());
            let fits = |memory: &Memory| memory.gpu() == gpu && memory.bytes() == bytes;
            assert!(memory.is_none_or(fits), "a constant does not fit its type");
            bases.push(memory.map_or(0, Memory::address));
            constants.push(copy);
        }
        let prepared = stages
            .blocks
            .iter()
            .map(|block| block.is_prepared.then(|| gpu.allocate(block.bytes)).transpose());
        let prepared = prepared.collect::<Result<Vec<_>>>()?;
        // The outputs and the faults.
        bases.resize(sizes.len() + 1, 0);
        bases.extend(prepared.iter().map(|memory| memory.as_ref().map_or(0, Memory::address)));
        for launch in std::mem::take(&mut stages.preparations) {
            // SAFETY: it touches only constants and prepared temporaries, whose bases these are.
            gpu.enqueue(|| unsafe { gpu.driver.launch(&launch.call(&bases)) })?;
        }
        Ok(Self { gpu, plan: memory_plan, sizes, constants, stages, prepared })
    }

    /// The graph that runs, and where its values live.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The GPU that it runs on.
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    /// The arena and the kernels' temporaries.
    pub fn workspace_bytes(&self) -> usize {
        self.stages.blocks[0].bytes
    }

    /// The most launches of a run that must follow one another. The others may run beside them.
    pub fn longest_chain(&self) -> usize {
        self.stages.longest_chain()
    }

    /// Computes the outputs from `input(i)` for each input that it has no copy of.
    ///
    /// Each output has its type's length, and may hold anything. The workspace is replaced if it
    /// is too small.
    pub fn run<'a>(
        &'a self,
        input: impl Fn(usize) -> Result<Input<'a>>,
        outputs: &mut [Output],
        workspace: &mut Option<Memory>,
    ) -> Result<(), NodeError> {
        let fitting = workspace
            .take()
            .filter(|memory| memory.gpu() == self.gpu && memory.bytes() >= self.workspace_bytes());
        let workspace = workspace
            .insert(fitting.map_or_else(|| self.gpu.allocate(self.workspace_bytes()), Ok)?);
        let inputs = self.constants.iter().enumerate().map(|(position, constant)| {
            constant.as_ref().map_or_else(|| input(position), |memory| Ok(Input::Device(memory)))
        });
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let Stages { list, blocks, faults, .. } = &self.stages;
        let mut bindings = Bindings::new(self.gpu, &self.sizes, &inputs, outputs, faults.len())?;
        bindings.bases.push(workspace.address());
        for (block, prepared) in blocks.iter().zip(&self.prepared).skip(1) {
            match prepared {
                Some(memory) => bindings.bases.push(memory.address()),
                None => bindings.bind(self.gpu.allocate(block.bytes)?),
            }
        }
        let (bases, mut sums) = (&bindings.bases, Sums::new(self.gpu));
        for stage in list {
            let blame = |node| move |error| NodeError { node: Some(node), error };
            // SAFETY: the stages were planned for buffers of the sizes that have just been checked, and
            // `sums` is dropped before any of them.
            unsafe {
                match stage {
                    Stage::Launches(graphs, times) => (0..*times)
                        .flat_map(|_| graphs)
                        .try_for_each(|graph| graph.launch(self.gpu, bases))?,
                    Stage::Start(it) => sums.start(it, bases).map_err(blame(it.node))?,
                    Stage::Finish(it) => sums.finish(it, bases).map_err(blame(it.node))?,
                }
            }
        }
        drop(sums);
        match bindings.finish(outputs)? {
            Some((fault, error)) => Err(NodeError { node: Some(faults[fault]), error }),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executable({} nodes on {})", self.plan.graph().nodes().len(), self.gpu)
    }
}
