//! Runs a plan, node by node, in memory that the caller owns.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::{DerefMut, Range};
use core::{fmt, slice};

use bitgrad_ir::{
    ALIGNMENT, Graph, HAS_SCANS, MAX_OPERANDS, MAX_SCAN_OPERANDS, Node, Op, Place, Plan, Type,
    Value,
};

use crate::{Buffer, Cpu, Encoded, Fault, Kernel, pipeline};

/// An arena of up to this size stays in the caches, where it matters which core wrote a line last.
const CACHED_ARENA: usize = 16 << 20;

/// How many of the latest kernels without weights a node is compared with: a network's block has fewer.
const SHARING_WINDOW: usize = 128;

/// A fault, and where in a plan it arose.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeFault {
    /// A position in the nodes of [`Executable::plan`]; `None` if no node had started.
    pub node: Option<usize>,
    /// What went wrong.
    pub fault: Fault,
}

impl fmt::Display for NodeFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fault.fmt(f)
    }
}

impl core::error::Error for NodeFault {}

/// A [`Plan`] with a [`Kernel`] for each node. Nodes that are alike share one, which a run of many
/// small ops then finds in the caches.
#[derive(Debug)]
pub struct Executable {
    cpu: Cpu,
    plan: Plan,
    kernels: Vec<Kernel>,
    /// One for each node; `None` for views, and for all but the last node of a chain.
    calls: Vec<Option<Call>>,
    /// The buffers of all calls, in one list that a run reads in order.
    buffers: Vec<Located>,
    names: Vec<&'static str>,
    scratch_bytes: usize,
}

/// A buffer's place and length. `None` for an operand that has an in-place result, where the kernel
/// reads it.
type Located = Option<(Place, usize)>;

/// A kernel's position, and those of its buffers.
#[derive(Debug)]
struct Call {
    kernel: usize,
    operands: Range<usize>,
    results: Range<usize>,
}

/// All that a kernel is made from, apart from its weights.
#[derive(PartialEq)]
struct Signature<'a> {
    op: &'a Op,
    operands: Vec<Type>,
    encoded: Option<Encoded>,
    in_place: Vec<Option<usize>>,
}

type Inputs<'f, 'a> = &'f (dyn Fn(usize) -> &'a [u8] + Sync);

impl Executable {
    /// Plans `graph` as it is: callers run the passes. `constants[i]` is `Some` when input `i` has
    /// these bytes in every run. Constant weights are packed once, for all nodes that are alike.
    pub fn new(cpu: Cpu, graph: Graph, constants: &[Option<&[u8]>]) -> Result<Self, Fault> {
        Self::admitting(cpu, graph, constants, &[], &mut |_, _| Ok(()))
    }

    /// [`Executable::new`], asking `admit` about each kernel before it makes any.
    /// `encodings[i]` is `Some` when input `i` is in that form. Only nodes that it
    /// [suits](Encoded::suits) may read it.
    pub fn admitting<E: From<Fault>>(
        cpu: Cpu,
        graph: Graph,
        constants: &[Option<&[u8]>],
        encodings: &[Option<Encoded>],
        admit: &mut dyn FnMut(&Graph, &Node) -> Result<(), E>,
    ) -> Result<Self, E> {
        let allowance = if cpu.threads() > 1 { CACHED_ARENA } else { 0 };
        let mut known = vec![None; graph.value_count()];
        graph
            .inputs()
            .iter()
            .zip(constants)
            .for_each(|(input, &bytes)| known[input.index()] = bytes);
        let chains = pipeline::find_chains(cpu, &graph, &known);
        let plan = Plan::for_caches(graph, allowance, &chains).map_err(Fault::from)?;
        let graph = plan.graph();
        let mut buffers = Vec::new();
        let mut locate = |values: &[Value], in_place: &[Option<usize>]| {
            let start = buffers.len();
            for (at, &value) in values.iter().enumerate() {
                let is_own = !matches!(in_place.get(at), Some(Some(_)));
                buffers.push(is_own.then(|| (plan.place(value), graph.type_of(value).bytes())));
            }
            start..buffers.len()
        };
        let (mut wanted, mut calls) = (Vec::<(Signature, _)>::new(), Vec::new());
        // For each input, the kernels that hold it as their weights.
        let mut holders: Vec<Vec<usize>> = vec![Vec::new(); constants.len()];
        let mut weightless = Vec::new();
        let mut is_chained = vec![false; graph.nodes().len()];
        chains.iter().for_each(|chain| is_chained[chain.clone()].fill(true));
        for (node @ Node { op, operands, results, .. }, is_chained) in
            graph.nodes().iter().zip(is_chained)
        {
            if is_chained {
                admit(graph, node)?;
            }
            if is_chained || graph.is_view(node) {
                calls.push(None);
                continue;
            }
            let (weights, holders) = match op.is_product().then(|| plan.place(operands[1])) {
                Some(Place::Input(input)) if matches!(constants.get(input), Some(Some(_))) => {
                    (constants[input], &mut holders[input])
                }
                None if !matches!(op, Op::Scan(_)) => (None, &mut weightless),
                _ => (None, &mut Vec::new()),
            };
            let in_place = plan.in_place_results(node);
            let own = locate(operands, &in_place);
            let encoded = match operands.get(1).map(|&weights| plan.place(weights)) {
                Some(Place::Input(input)) => encodings.get(input).copied().flatten(),
                _ => None,
            };
            if encoded.is_some() && !Encoded::suits(cpu, graph, node) {
                return Err(Fault::BadBuffer.into());
            }
            let signature = Signature { op, operands: graph.types_of(operands), encoded, in_place };
            let latest = &holders[holders.len().saturating_sub(SHARING_WINDOW)..];
            let alike = latest.iter().copied().find(|&kernel| wanted[kernel].0 == signature);
            let kernel = alike.unwrap_or(wanted.len());
            if alike.is_none() {
                admit(graph, node)?;
                holders.push(kernel);
                let constants = match op {
                    Op::Scan(_) if HAS_SCANS => {
                        operands.iter().map(|operand| known[operand.index()]).collect()
                    }
                    _ => vec![None, weights],
                };
                wanted.push((signature, constants));
            }
            calls.push(Some(Call { kernel, operands: own, results: locate(results, &[]) }));
        }
        let mut kernels = Vec::with_capacity(wanted.len());
        for (Signature { op, operands, encoded, in_place }, constants) in wanted {
            let constants = &constants;
            kernels.push(Kernel::with_in_place(cpu, op, &operands, constants, encoded, &in_place)?);
        }
        let name =
            |call: &Option<Call>| call.as_ref().map_or("view", |it| kernels[it.kernel].name());
        let mut names: Vec<_> = calls.iter().map(name).collect();
        for chain in chains.into_iter().filter(|_| cpu.has_vector_registers()) {
            let nodes = &graph.nodes()[chain.clone()];
            let (operands, results) = (pipeline::operands(nodes), &nodes[nodes.len() - 1].results);
            let routine = pipeline::prepare(cpu, graph, nodes, &known, &mut names[chain.clone()])?;
            calls[chain.end - 1] = Some(Call {
                kernel: kernels.len(),
                operands: locate(&operands, &[]),
                results: locate(results, &[]),
            });
            kernels.push(Kernel::of(routine, &graph.types_of(&operands), &graph.types_of(results)));
        }
        let scratch_bytes = kernels.iter().map(Kernel::scratch_bytes).max().unwrap_or(0);
        Ok(Self { cpu, plan, kernels, calls, buffers, names, scratch_bytes })
    }

    /// The graph that runs, and where its values live.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// [`Kernel::name`] for the node at this position, or "view" if nothing runs for it.
    pub fn kernel_name(&self, node: usize) -> &'static str {
        self.names[node]
    }

    /// One step of the node at this position, if that is a scan.
    pub fn body(&self, node: usize) -> Option<&Self> {
        self.kernels[self.calls[node].as_ref()?.kernel].routine.body()
    }

    /// The largest [`Kernel::heap_bytes`].
    pub fn heap_bytes(&self) -> u64 {
        self.kernels.iter().map(Kernel::heap_bytes).max().unwrap_or(0)
    }

    /// The arena and the kernels' scratch.
    pub fn workspace_bytes(&self) -> usize {
        self.scratch_start().saturating_add(self.scratch_bytes)
    }

    /// Computes the outputs from `input(0)`, `input(1)` and so on. Only reference kernels allocate.
    ///
    /// Each output has its type's length. The workspace has at least
    /// [`Executable::workspace_bytes`]. All of them may hold anything.
    pub fn run<'a>(
        &self,
        input: &(dyn Fn(usize) -> &'a [u8] + Sync),
        outputs: &mut [Buffer],
        workspace: &mut Buffer,
    ) -> Result<(), NodeFault> {
        self.cpu.in_pool(|| self.run_calls(input, outputs, workspace, &mut |_, _| ()))
    }

    /// [`Executable::run`], showing `finished` the position of each node that has run, and the arena.
    pub fn run_watched<'a>(
        &self,
        input: &(dyn Fn(usize) -> &'a [u8] + Sync),
        outputs: &mut [Buffer],
        workspace: &mut Buffer,
        finished: &mut (dyn FnMut(usize, &[u8]) + Send),
    ) -> Result<(), NodeFault> {
        self.cpu.in_pool(|| self.run_calls(input, outputs, workspace, finished))
    }

    /// [`Executable::run`], adding the time of each node to its entry in `times`. That of nodes that
    /// run depth first goes to the last of them.
    #[cfg(feature = "std")]
    pub fn run_timed<'a>(
        &self,
        input: &(dyn Fn(usize) -> &'a [u8] + Sync),
        outputs: &mut [Buffer],
        workspace: &mut Buffer,
        times: &mut [core::time::Duration],
    ) -> Result<(), NodeFault> {
        if times.len() != self.calls.len() {
            return Err(NodeFault { node: None, fault: Fault::BadBuffer });
        }
        self.cpu.in_pool(|| {
            let mut start = std::time::Instant::now();
            self.run_calls(input, outputs, workspace, &mut |node, _| {
                let now = std::time::Instant::now();
                times[node] += now - core::mem::replace(&mut start, now);
            })
        })
    }

    fn scratch_start(&self) -> usize {
        self.plan.arena_bytes().next_multiple_of(ALIGNMENT)
    }

    /// The outputs are [`Buffer`]s or slices, and the workspace starts on a cache line.
    pub(crate) fn run_calls(
        &self,
        input: Inputs,
        outputs: &mut [impl DerefMut<Target = [u8]>],
        workspace: &mut [u8],
        finished: &mut dyn FnMut(usize, &[u8]),
    ) -> Result<(), NodeFault> {
        let graph = self.plan.graph();
        let lengths = graph.outputs().iter().map(|&value| graph.type_of(value).bytes());
        if workspace.len() < self.workspace_bytes()
            || !lengths.eq(outputs.iter().map(|output| output.len()))
        {
            return Err(NodeFault { node: None, fault: Fault::BadBuffer });
        }
        let (arena, scratch) = workspace.split_at_mut(self.scratch_start());
        for (node, call) in self.calls.iter().enumerate() {
            let Some(call) = call else { continue };
            let is_small =
                !HAS_SCANS || call.operands.len().max(call.results.len()) <= MAX_OPERANDS;
            let run =
                if is_small { Call::run::<MAX_OPERANDS> } else { Call::run::<MAX_SCAN_OPERANDS> };
            let output = &mut |position: usize, writes| match writes {
                true => outputs[position].as_mut_ptr(),
                false => outputs[position].as_ptr().cast_mut(),
            };
            // SAFETY: the call is this plan's, and the lengths were checked against the plan.
            unsafe { run(call, self, input, output, arena, scratch) }
                .map_err(|fault| NodeFault { node: Some(node), fault })?;
            finished(node, arena);
        }
        Ok(())
    }
}

impl Call {
    /// It has at most `N` operands, and as many results.
    ///
    /// # Safety
    /// It is a call of `executable`. `output` gives the start of each output, to be written or only
    /// read. They and the arena have the lengths that its plan gives them.
    unsafe fn run<const N: usize>(
        &self,
        executable: &Executable,
        input: Inputs,
        output: &mut dyn FnMut(usize, bool) -> *mut u8,
        arena: &mut [u8],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let (arena, buffers) = (arena.as_mut_ptr(), &executable.buffers);
        let mut operands: [&[u8]; N] = [&[]; N];
        for (operand, &located) in operands.iter_mut().zip(&buffers[self.operands.clone()]) {
            let Some((place, len)) = located else { continue };
            *operand = match place {
                Place::Input(position) => input(position),
                // SAFETY: that is the whole buffer, and a plan puts no result of this node in it.
                Place::Output(position) => unsafe {
                    slice::from_raw_parts(output(position, false), len)
                },
                // SAFETY: a plan keeps values in the arena, and only in-place results on operands.
                Place::Arena(offset) => unsafe { slice::from_raw_parts(arena.add(offset), len) },
            };
        }
        let mut results: [&mut [u8]; N] = core::array::from_fn(|_| Default::default());
        for (result, &located) in results.iter_mut().zip(&buffers[self.results.clone()]) {
            let (place, len) = located.ok_or(Fault::BadBuffer)?;
            let start = match place {
                Place::Input(_) => return Err(Fault::BadBuffer),
                Place::Output(position) => output(position, true),
                Place::Arena(offset) => arena.wrapping_add(offset),
            };
            // SAFETY: a plan keeps a result in bounds, and apart from all else that is borrowed.
            *result = unsafe { slice::from_raw_parts_mut(start, len) };
        }
        let (operands, results) =
            (&operands[..self.operands.len()], &mut results[..self.results.len()]);
        executable.kernels[self.kernel].run(operands, results, scratch)
    }
}
