//! Runs one op, or a whole plan.

use std::collections::HashMap;
use std::fmt;
use std::sync::Mutex;

use bitgrad_ir::{Error, Graph, Op, Place, Plan, Result, Type, Value};

use crate::launch::{Repeat, split_preparation};
use crate::lowering::{Task, lower};
use crate::peers::Exchange;
use crate::replay::Replay;
use crate::schedule::{Bindings, FAULT_BYTES, LoadedLaunch, Location, place};
use crate::{Gpu, Input, Memory, Output, Routine, Slot, lock, plan};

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
            // SAFETY: both buffers have just been checked against that size.
            unsafe { self.all_reduce(peers, [bindings.bases[0], bindings.bases[1]], sizes[0])? };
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

/// A [`Plan`] with its kernels loaded, which runs as one CUDA graph. An all-reduce cuts that in two,
/// and a scan's step is a graph of its own.
pub struct Executable {
    gpu: &'static Gpu,
    plan: Plan,
    /// Those of the inputs and then the outputs.
    sizes: Vec<usize>,
    launches: Vec<LoadedLaunch>,
    /// The node that each fault belongs to.
    faults: Vec<usize>,
    /// The arena, and behind it the temporaries of one node at a time.
    workspace_bytes: usize,
    /// The constants that it has uploaded, by position.
    constants: Vec<Option<Memory>>,
    /// The temporaries that are made from constants alone.
    prepared: Memory,
    stages: Vec<Stage>,
}

/// The launches behind those of the stage before, as one CUDA graph.
struct Stage {
    end: usize,
    replay: Mutex<Replay>,
    times: usize,
    /// What follows them.
    exchange: Option<Exchange>,
}

impl Stage {
    fn new(end: usize, times: usize, exchange: Option<Exchange>) -> Self {
        Self { end, replay: Mutex::default(), times, exchange }
    }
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
        // The bases that follow the inputs and outputs.
        let [fault_base, workspace_base, prepared_base] = [0, 1, 2].map(|base| sizes.len() + base);
        let constant = |position: usize| constants.get(position).copied().flatten();
        let locate_value = |value: Value| {
            let (base, offset) = match memory_plan.place(value) {
                Place::Input(position) => (position, 0),
                Place::Output(position) => (graph.inputs().len() + position, 0),
                Place::Arena(offset) => (workspace_base, offset),
            };
            Location { base, offset, bytes: graph.type_of(value).bytes() }
        };

        let launches = tasks.iter().flat_map(|task| &task.routine.launches);
        let mut functions =
            gpu.functions(&launches.map(|launch| &launch.source).collect::<Vec<_>>())?.into_iter();

        let (mut launches, mut preparations, mut faults) = (Vec::new(), Vec::new(), Vec::new());
        let (mut workspace_bytes, mut prepared_bytes) = (memory_plan.arena_bytes(), 0);
        let mut stages = Vec::new();
        // Where each preparation's temporaries start, so that shared weights are packed once.
        let mut prepared_starts = HashMap::new();
        for Task { node: position, operands, results, routine } in &tasks {
            if let Op::AllReduce(peers) = &graph.nodes()[*position].op {
                let [own, total] = [operands[0], results[0]].map(locate_value);
                let exchange = Exchange { node: *position, peers: peers.clone(), own, total };
                stages.push(Stage::new(launches.len(), 1, Some(exchange)));
            }
            let is_constant = |operand: usize| matches!(memory_plan.place(operands[operand]), Place::Input(input) if constant(input).is_some());
            let (is_preparation, is_prepared) = split_preparation(routine, is_constant);
            let preparation = chosen(&routine.launches, &is_preparation);
            let read = preparation.iter().flat_map(|launch| launch.buffers()).map(|(slot, _)| {
                let Slot::Operand(index) = slot else { return None };
                Some(locate_value(operands[index]).base)
            });
            let read: Vec<_> = read.collect();
            let key = (preparation, read, chosen(&routine.temporaries, &is_prepared));
            let is_new = !prepared_starts.contains_key(&key);
            let mut prepared_end = *prepared_starts.entry(key).or_insert(prepared_bytes);
            let mut scratch_end = memory_plan.arena_bytes();
            let temporary = |(&bytes, is_prepared): (&usize, bool)| {
                let (base, end) = if is_prepared {
                    (prepared_base, &mut prepared_end)
                } else {
                    (workspace_base, &mut scratch_end)
                };
                Location { base, offset: place(end, bytes), bytes }
            };
            let temporaries: Vec<_> =
                routine.temporaries.iter().zip(is_prepared).map(temporary).collect();
            workspace_bytes = workspace_bytes.max(scratch_end);
            prepared_bytes = prepared_bytes.max(prepared_end);
            let locate = |slot| match slot {
                Slot::Operand(index) => locate_value(operands[index]),
                Slot::Result(index) => locate_value(results[index]),
                Slot::Temporary(index) => temporaries[index],
                Slot::Fault => Location {
                    base: fault_base,
                    offset: faults.len() * FAULT_BYTES,
                    bytes: FAULT_BYTES,
                },
            };
            let own = routine.launches.iter().zip(is_preparation).zip(&mut functions);
            for (index, ((launch, is_preparation), function)) in own.enumerate() {
                if routine.repeat.is_some_and(|repeat| repeat.from == index) {
                    stages.push(Stage::new(launches.len(), 1, None));
                }
                if !is_preparation {
                    launches.push(LoadedLaunch::new(launch, function, locate));
                } else if is_new {
                    preparations.push(LoadedLaunch::new(launch, function, locate));
                }
            }
            stages.extend(routine.repeat.map(|it| Stage::new(launches.len(), it.times, None)));
            if routine.can_fault() {
                faults.push(*position);
            }
        }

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
        let prepared = gpu.allocate(prepared_bytes)?;
        bases.resize(prepared_base, 0);
        bases.push(prepared.address());
        for launch in preparations {
            // SAFETY: it touches only constants and prepared temporaries, whose bases these are.
            gpu.enqueue(|| unsafe { gpu.driver.launch(&launch.call(&bases)) })?;
        }
        stages.push(Stage::new(launches.len(), 1, None));
        Ok(Self {
            gpu,
            plan: memory_plan,
            sizes,
            launches,
            faults,
            workspace_bytes,
            constants,
            prepared,
            stages,
        })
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
        self.workspace_bytes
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
            .filter(|memory| memory.gpu() == self.gpu && memory.bytes() >= self.workspace_bytes);
        let workspace =
            workspace.insert(fitting.map_or_else(|| self.gpu.allocate(self.workspace_bytes), Ok)?);
        let inputs = self.constants.iter().enumerate().map(|(position, constant)| {
            constant.as_ref().map_or_else(|| input(position), |memory| Ok(Input::Device(memory)))
        });
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let mut bindings =
            Bindings::new(self.gpu, &self.sizes, &inputs, outputs, self.faults.len())?;
        bindings.bases.extend([workspace.address(), self.prepared.address()]);
        let mut start = 0;
        for &Stage { end, ref replay, times, ref exchange } in &self.stages {
            for _ in (0..times).filter(|_| start < end) {
                // SAFETY: the launches were planned for buffers of the sizes that have just been checked.
                unsafe {
                    lock(replay).launch(self.gpu, &self.launches[start..end], &bindings.bases)?
                };
            }
            if let Some(Exchange { node, peers, own, total }) = exchange {
                let addresses = [own, total].map(|at| bindings.bases[at.base] + at.offset as u64);
                // SAFETY: so was the exchange.
                unsafe { self.gpu.all_reduce(peers, addresses, own.bytes) }
                    .map_err(|error| NodeError { node: Some(*node), error })?;
            }
            start = end;
        }
        match bindings.finish(outputs)? {
            Some((fault, error)) => Err(NodeError { node: Some(self.faults[fault]), error }),
            None => Ok(()),
        }
    }
}

fn chosen<'a, T>(items: &'a [T], marks: &[bool]) -> Vec<&'a T> {
    items.iter().zip(marks).filter(|(_, marked)| **marked).map(|(item, _)| item).collect()
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executable({} launches on {})", self.launches.len(), self.gpu)
    }
}
