//! What one run of a graph asks of a GPU, counted from its launches. Nothing here needs a GPU.

use std::iter::Sum;

use bitgrad_ir::{Graph, Place, Result, Type};

use crate::driver::Function;
use crate::launch::split_preparation;
use crate::lowering::{Task, lower};
use crate::schedule::FAULT_BYTES;
use crate::stages::Stages;
use crate::{Launch, Slot, Source};

/// The work of some launches.
///
/// A launch counts each byte that it needs once. So this is what passes through device memory if the
/// caches hold everything within a launch, and nothing from one launch to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Of kernels.
    pub launches: u64,
    /// In bytes.
    pub read: u64,
    /// In bytes.
    pub written: u64,
    /// `mma.sync` instructions, each of a whole warp.
    pub matrix_instructions: u64,
}

impl Counts {
    /// Those read and those written.
    pub fn bytes(&self) -> u64 {
        self.read + self.written
    }
}

impl Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |all, part| Self {
            launches: all.launches + part.launches,
            read: all.read + part.read,
            written: all.written + part.written,
            matrix_instructions: all.matrix_instructions + part.matrix_instructions,
        })
    }
}

/// One launch of a run, with all its repeats in a scan.
#[derive(Clone, Debug)]
pub struct CountedLaunch {
    /// The kernel.
    pub source: Source,
    /// The name of the op that it serves.
    pub op: &'static str,
    /// Those of the op's operands that it reads.
    pub operands: Vec<Type>,
    /// Those of the op's results that it writes.
    pub results: Vec<Type>,
    /// Its work.
    pub counts: Counts,
}

/// What a graph becomes on a GPU.
#[derive(Clone, Debug)]
pub struct Census {
    /// In order, without those that prepare constants once.
    pub launches: Vec<CountedLaunch>,
    /// The graph's inputs and outputs, and its workspace.
    pub memory_bytes: usize,
    /// The most launches that must follow one another. The others may run beside them.
    pub longest_chain: usize,
}

impl Census {
    /// Of `graph` as it is: callers run the passes. `is_constant` takes the position of an input.
    pub fn of(
        architecture: u32,
        graph: Graph,
        is_constant: impl Fn(usize) -> bool,
    ) -> Result<Self> {
        let (plan, tasks) = lower(architecture, graph)?;
        let (graph, mut launches) = (plan.graph(), Vec::new());
        for task @ Task { routine, .. } in &tasks {
            let (is_preparation, _) = split_preparation(
                routine,
                |operand| matches!(plan.place(task.operands[operand]), Place::Input(at) if is_constant(at)),
            );
            let own = routine.launches.iter().enumerate();
            for (index, launch) in own.filter(|&(index, _)| !is_preparation[index]) {
                let repeat = routine.repeat.filter(|repeat| repeat.from <= index);
                launches.push(count(graph, task, launch, repeat.map_or(1, |it| it.times as u64)));
            }
        }
        let ports = graph.inputs().iter().chain(graph.outputs());
        let ports: usize = ports.map(|&value| graph.type_of(value).bytes()).sum();
        let stages = Stages::new(&plan, &tasks, std::iter::repeat(Function(0)), is_constant, false);
        let memory_bytes = ports + stages.blocks[0].bytes;
        Ok(Self { launches, memory_bytes, longest_chain: stages.longest_chain() })
    }

    /// The work of the whole run.
    pub fn total(&self) -> Counts {
        self.launches.iter().map(|launch| launch.counts).sum()
    }
}

fn count(graph: &Graph, task: &Task, launch: &Launch, times: u64) -> CountedLaunch {
    let matrix_instructions = times * launch.matrix_instructions;
    let mut counts = Counts { launches: times, matrix_instructions, ..Counts::default() };
    let (mut operands, mut results, mut seen) = (Vec::new(), Vec::new(), Vec::new());
    for (slot, is_written) in launch.buffers() {
        let (value, types) = match slot {
            Slot::Operand(index) => (Some(task.operands[index]), &mut operands),
            Slot::Result(index) => (Some(task.results[index]), &mut results),
            Slot::Temporary(_) | Slot::Fault => (None, &mut results),
        };
        // Several slots may hold one value.
        let buffer = (value.ok_or(slot), is_written);
        if seen.contains(&buffer) {
            continue;
        }
        seen.push(buffer);
        let ty = value.map(|value| graph.type_of(value));
        types.extend(ty);
        let whole = match slot {
            Slot::Temporary(index) => task.routine.temporaries[index],
            _ => ty.map_or(FAULT_BYTES, |ty| ty.bytes()),
        };
        let part = launch.parts.iter().find(|part| part.0 == slot);
        let total = if is_written { &mut counts.written } else { &mut counts.read };
        *total += times * part.map_or(whole, |part| part.1.min(whole)) as u64;
    }
    let op = graph.nodes()[task.node].op.name();
    CountedLaunch { source: launch.source.clone(), op, operands, results, counts }
}
