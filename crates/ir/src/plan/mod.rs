//! Where each value of a graph lives while the graph runs.

mod arena;

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use crate::{Graph, Node, Op, Output, Program, Type, TypeError, Value};
use arena::{Lifetime, Sharing, pack};

/// Arena offsets are multiples of this: a cache line, and the widest vector.
pub const ALIGNMENT: usize = 64;

const MAX_ARENA_BYTES: usize = isize::MAX as usize / 2;

/// The buffer that holds a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The caller's input at this position.
    Input(usize),
    /// The caller's output at this position.
    Output(usize),
    /// The arena, from this byte offset.
    Arena(usize),
}

/// A graph, and a place for each of its values.
///
/// Unless a node is a view, its results overlap neither each other nor any value that it or a
/// later node reads, apart from its [`Plan::in_place_results`]. None of them is placed in an input,
/// and output `i` is at `Place::Output(i)`.
#[derive(Clone, Debug)]
pub struct Plan {
    graph: Graph,
    places: Vec<Place>,
    arena_bytes: usize,
}

impl Plan {
    /// Places the values, so that those not alive together share memory.
    pub fn new(graph: Graph) -> Result<Self, TypeError> {
        Self::place_values(graph, 0, &[], |_, _, _| false)
    }

    /// As [`Plan::new`], where the nodes of each of the `chains` run as one. So all of their operands
    /// outlive the chain, and a value that does not leave it gets no place.
    ///
    /// Kernels may hand each other `buffers` that are no node's result. Each lives while its nodes run,
    /// and is named by one of the values that are returned.
    pub fn with_chains(
        mut graph: Graph,
        chains: &[Range<usize>],
        buffers: &[(Type, Range<usize>)],
    ) -> Result<(Self, Vec<Value>), TypeError> {
        let values: Vec<Value> = buffers.iter().map(|&(ty, _)| graph.define(ty)).collect();
        for (&value, (_, nodes)) in values.iter().zip(buffers) {
            graph.nodes[nodes.start].results.push(value);
            graph.nodes[nodes.end - 1].operands.push(value);
        }
        let mut plan = Self::place_values(graph, 0, chains, |_, _, _| false)?;
        for (_, nodes) in buffers {
            plan.graph.nodes[nodes.start].results.pop();
            plan.graph.nodes[nodes.end - 1].operands.pop();
        }
        Ok((plan, values))
    }

    /// As [`Plan::new`], for memory behind caches, with `chains` as in [`Plan::with_chains`].
    ///
    /// A program stores a result over an operand that nothing reads afterwards, whose lines it has
    /// just loaded. And only values of one size share memory, if the arena then takes at most
    /// `allowance` bytes: threads cut such values alike, so each keeps the lines in its own cache.
    pub fn for_caches(
        graph: Graph,
        allowance: usize,
        chains: &[Range<usize>],
    ) -> Result<Self, TypeError> {
        Self::place_values(graph, allowance, chains, can_overwrite)
    }

    fn place_values(
        mut graph: Graph,
        allowance: usize,
        chains: &[Range<usize>],
        can_overwrite: fn(&Op, usize, usize) -> bool,
    ) -> Result<Self, TypeError> {
        give_outputs_their_own_buffers(&mut graph);
        let owners = owners(&graph);
        let mut places = vec![None; graph.value_count()];
        for (position, input) in graph.inputs.iter().enumerate() {
            places[input.index()] = Some(Place::Input(position));
        }
        for (position, output) in graph.outputs.iter().enumerate() {
            places[owners[output.index()]] = Some(Place::Output(position));
        }

        // For each node in a chain, the chain's last node, which stands for them all.
        let mut chain_end = vec![None; graph.nodes.len()];
        chains.iter().for_each(|chain| chain_end[chain.clone()].fill(Some(chain.end - 1)));
        let mut last_use = vec![0; graph.value_count()];
        for (position, node) in graph.nodes.iter().enumerate() {
            for value in node.operands.iter().chain(&node.results) {
                last_use[owners[value.index()]] = chain_end[position].unwrap_or(position);
            }
        }
        let mut lifetimes: Vec<Lifetime> = Vec::new();
        // The lifetime whose memory each value holds, until it hands that on.
        let mut holds: Vec<Option<usize>> = vec![None; graph.value_count()];
        let mut in_place = Vec::new();
        for (first, node) in graph.nodes.iter().enumerate().filter(|(_, node)| !graph.is_view(node))
        {
            let operands = || node.operands.iter().map(|operand| owners[operand.index()]);
            for (result, &value) in node.results.iter().enumerate() {
                let (ty, last) = (graph.type_of(value), last_use[value.index()]);
                if places[value.index()].is_some() || chain_end[first] == Some(last) && first < last
                {
                    continue;
                }
                let mut candidates = operands().enumerate().filter(|&(operand, owner)| {
                    last_use[owner] == first
                        && operands().filter(|&other| other == owner).count() == 1
                        && graph.type_of(node.operands[operand]) == ty
                        && !ty.is_packed()
                        && chain_end[first].is_none()
                        && can_overwrite(&node.op, operand, result)
                });
                let reused = candidates.find_map(|(_, owner)| holds[owner].take());
                holds[value.index()] = reused.or(Some(lifetimes.len()));
                if let Some(lifetime) = reused.map(|position| &mut lifetimes[position]) {
                    lifetime.last = last;
                    in_place.push((value, lifetime.value));
                } else {
                    let bytes = ty.bytes().next_multiple_of(ALIGNMENT);
                    lifetimes.push(Lifetime { value, bytes, first, last });
                }
            }
        }
        let lifetimes = arena::largest_first(&lifetimes);
        let nodes = graph.nodes.len();
        let (offsets, arena_bytes) = pack(&lifetimes, nodes, Sharing::EqualSizes, allowance)
            .or_else(|| pack(&lifetimes, nodes, Sharing::Any, MAX_ARENA_BYTES))
            .unwrap_or((Vec::new(), usize::MAX));
        require!(Shape: arena_bytes <= MAX_ARENA_BYTES, "the graph needs more memory than can be addressed");
        for (lifetime, offset) in lifetimes.iter().zip(offsets) {
            places[lifetime.value.index()] = Some(Place::Arena(offset));
        }
        for (result, first_holder) in in_place {
            places[result.index()] = places[first_holder.index()];
        }

        // Values inside a chain, or that a pass removed, have no place, and nothing asks for one.
        let places = owners.iter().map(|&owner| places[owner].unwrap_or(Place::Arena(0))).collect();
        Ok(Self { graph, places, arena_bytes })
    }

    /// The graph, with a copy added for each output that needed one.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Where a value lives.
    pub fn place(&self, value: Value) -> Place {
        self.places[value.index()]
    }

    /// For each operand of a node that is no view, the position of the result that overwrites it.
    pub fn in_place_results(&self, node: &Node) -> Vec<Option<usize>> {
        let extent = |&value: &Value| (self.place(value), self.graph.type_of(value).bytes());
        let overwriter = |operand @ (_, bytes)| {
            node.results.iter().position(|result| bytes > 0 && extent(result) == operand)
        };
        node.operands.iter().map(extent).map(overwriter).collect()
    }

    /// The size of the arena.
    pub fn arena_bytes(&self) -> usize {
        self.arena_bytes
    }
}

/// Whether the op, going element by element, is done with this operand once it stores this result.
fn can_overwrite(op: &Op, operand: usize, result: usize) -> bool {
    let (program, input) = match op {
        Op::Map { program, .. } => (program, operand),
        // The sums are an epilogue's first input, in the place of both factors.
        Op::Conv { epilogue: Some(program), .. } if operand >= 2 => (program, operand - 1),
        _ => return false,
    };
    let Output::Store(register) = program.outputs[result] else { return false };
    let Some(position) = register.checked_sub(program.inputs) else { return false };
    let later = &program.instructions[position + 1..];
    !later.iter().any(|instruction| instruction.operands().any(|read| read == input))
}

/// For each value, the index of the value whose bytes it is: its own, unless it is a view.
fn owners(graph: &Graph) -> Vec<usize> {
    let mut owners: Vec<usize> = (0..graph.value_count()).collect();
    for node in graph.nodes.iter().filter(|node| graph.is_view(node)) {
        owners[node.results[0].index()] = owners[node.operands[0].index()];
    }
    owners
}

/// Copies each output whose bytes belong to an input or to an earlier output.
fn give_outputs_their_own_buffers(graph: &mut Graph) {
    let owners = owners(graph);
    let mut taken = vec![false; graph.value_count()];
    graph.inputs.iter().for_each(|input| taken[input.index()] = true);
    for position in 0..graph.outputs.len() {
        let source = graph.outputs[position];
        if core::mem::replace(&mut taken[owners[source.index()]], true) {
            let ty = graph.type_of(source);
            let copy = graph.define(ty);
            let op = Op::Map { shape: ty.shape, program: Program::copy() };
            graph.nodes.push(Node { op, operands: vec![source], results: vec![copy], tag: 0 });
            graph.outputs[position] = copy;
        }
    }
}
