//! Runs a scan: its body is planned once, and that plan runs for each step.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

use bitgrad_ir::{MAX_SCAN_OPERANDS, Scan, Type, passes};

use crate::routine::{Request, Routine};
use crate::scratch::Carver;
use crate::{Cpu, Executable, Fault, NodeFault};

pub(crate) fn prepare(scan: &Arc<Scan>, request: &Request) -> Result<Box<dyn Routine>, Fault> {
    let (mut graph, layout) = (scan.body().clone(), scan.layout());
    let (inputs, outputs) = (graph.types_of(graph.inputs()), graph.types_of(graph.outputs()));
    let runs = |types: &[Type], axes: &[usize]| {
        let runs = |(ty, &axis): (&Type, _)| Runs::new(ty.runs_in_stack(axis));
        types[layout.carried..].iter().zip(axes).map(runs).collect()
    };
    let mut constants = request.constants.to_vec();
    constants[..scan.first_shared()].fill(None);
    passes::optimize(&mut graph);
    Ok(Box::new(Loop {
        cpu: request.cpu,
        scan: scan.clone(),
        body: Executable::new(request.cpu, graph, &constants)?,
        length: scan.length(request.operands),
        states: inputs[..layout.carried].iter().map(Type::bytes).collect(),
        sequences: runs(&inputs, &layout.sequences),
        stacks: runs(&outputs, &layout.stacked),
    }))
}

struct Loop {
    cpu: Cpu,
    scan: Arc<Scan>,
    body: Executable,
    length: usize,
    /// The bytes of each.
    states: Vec<usize>,
    sequences: Vec<Runs>,
    stacks: Vec<Runs>,
}

/// How one step's value lies in a sequence. One that is a single run is used where it lies.
#[derive(Clone, Copy)]
struct Runs {
    count: usize,
    bytes: usize,
}

impl Runs {
    fn new((count, bytes): (usize, usize)) -> Self {
        Self { count: if bytes == 0 { 1 } else { count }, bytes }
    }

    fn staged_bytes(&self) -> usize {
        if self.count == 1 { 0 } else { self.count * self.bytes }
    }
}

type Buffers<'a> = [&'a mut [u8]; MAX_SCAN_OPERANDS];

impl Loop {
    /// The body's workspace, and a buffer for each of its inputs and outputs that is not shared.
    fn carve<'a>(&self, carver: &mut Carver<'a>) -> (&'a mut [u8], [Buffers<'a>; 2]) {
        let buffers = [&self.sequences, &self.stacks].map(|runs| {
            let mut sizes = self.states.iter().copied().chain(runs.iter().map(Runs::staged_bytes));
            core::array::from_fn(|_| carver.take(sizes.next().unwrap_or(0)))
        });
        (carver.take(self.body.workspace_bytes()), buffers)
    }

    fn run_steps(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let (workspace, [mut inputs, mut outputs]) = self.carve(&mut Carver::new(scratch));
        let (carried, length) = (self.states.len(), self.length);
        let (states, stacks) = results.split_at_mut(carried);
        for (state, first) in inputs[..carried].iter_mut().zip(operands) {
            state.copy_from_slice(first);
        }
        for position in self.scan.positions(length) {
            for (index, &Runs { count, bytes }) in (carried..).zip(&self.sequences) {
                if count > 1 {
                    let from = &operands[index][position * bytes..];
                    copy_runs(from, length * bytes, inputs[index], bytes, bytes);
                }
            }
            let input = |index: usize| match index.checked_sub(carried) {
                None => &*inputs[index],
                Some(sequence) => match self.sequences.get(sequence) {
                    Some(&Runs { count: 1, bytes }) => {
                        &operands[index][position * bytes..][..bytes]
                    }
                    Some(_) => &*inputs[index],
                    None => operands[index],
                },
            };
            let mut targets: Buffers = core::array::from_fn(|_| Default::default());
            let targets = &mut targets[..carried + stacks.len()];
            targets.iter_mut().zip(&mut outputs).for_each(|(target, own)| *target = own);
            let stacked = targets[carried..].iter_mut().zip(&mut *stacks).zip(&self.stacks);
            for ((target, stack), runs) in stacked.filter(|(_, runs)| runs.count == 1) {
                *target = &mut stack[position * runs.bytes..][..runs.bytes];
            }
            let ran = self.body.run_calls(&input, targets, workspace, &mut |_, _| ());
            ran.map_err(|fault| self.blame(fault, position))?;
            let stacked = outputs[carried..].iter().zip(&mut *stacks).zip(&self.stacks);
            for ((from, stack), &Runs { bytes, .. }) in stacked.filter(|(_, runs)| runs.count > 1) {
                copy_runs(from, bytes, &mut stack[position * bytes..], length * bytes, bytes);
            }
            inputs[..carried].swap_with_slice(&mut outputs[..carried]);
        }
        states.iter_mut().zip(inputs).for_each(|(result, last)| result.copy_from_slice(last));
        Ok(())
    }

    #[cold]
    fn blame(&self, NodeFault { node, fault }: NodeFault, position: usize) -> Fault {
        let Some(node) = node.map(|node| &self.body.plan().graph().nodes()[node]) else {
            return fault;
        };
        let (op, origin) = (node.op.name(), self.scan.origin(node.tag).cloned());
        Fault::InScan { position, op, origin, fault: Box::new(fault) }
    }
}

/// Copies runs of `bytes`, which lie a stride apart on each side.
fn copy_runs(from: &[u8], from_stride: usize, to: &mut [u8], to_stride: usize, bytes: usize) {
    for (from, to) in from.chunks(from_stride).zip(to.chunks_mut(to_stride)) {
        to[..bytes].copy_from_slice(&from[..bytes]);
    }
}

impl Routine for Loop {
    fn name(&self) -> &'static str {
        "scan"
    }

    fn scratch_bytes(&self) -> usize {
        Carver::measure(|carver| self.carve(carver))
    }

    fn heap_bytes(&self) -> u64 {
        self.body.heap_bytes()
    }

    fn body(&self) -> Option<&Executable> {
        Some(&self.body)
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        self.cpu.in_pool(|| self.run_steps(operands, results, scratch))
    }
}
