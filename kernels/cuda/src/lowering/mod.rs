//! From a graph to the routines that run it, and the places of its values. Nothing here needs a GPU.

mod blur_pool;
mod packing;
mod together;

use std::ops::Range;

use bitgrad_ir::{Graph, Op, Output, Plan, Program, Result, Value};

use crate::ops::plan_with_epilogue;
use crate::{Routine, plan};
use blur_pool::blur_pool;
use packing::shared_packings;
use together::together;

/// A routine, and the values behind its slots.
pub(crate) struct Task {
    /// The position of the first node that it computes.
    pub node: usize,
    pub operands: Vec<Value>,
    pub results: Vec<Value>,
    pub routine: Routine,
}

/// The tasks are in the order of their nodes. A view has none.
pub(crate) fn lower(architecture: u32, graph: Graph) -> Result<(Plan, Vec<Task>)> {
    let (uses, count) = (graph.use_counts(), graph.nodes().len());
    let (mut tasks, mut chains) = (Vec::new(), Vec::<Range<usize>>::new());
    let mut position = 0;
    while position < count {
        let fused = blur_pool(architecture, &graph, position, &uses)
            .or_else(|| Some((with_epilogue(architecture, &graph, position, &uses)?, 2)));
        let several = match fused {
            None => together(architecture, &graph, position, &uses)?,
            fused => fused,
        };
        if let Some((task, nodes)) = several {
            tasks.push(task);
            chains.push(position..position + nodes);
            position += nodes;
        } else {
            tasks.extend(alone(architecture, &graph, position)?);
            position += 1;
        }
    }
    let packings = shared_packings(&graph, &tasks);
    let buffers: Vec<_> = packings.iter().flat_map(|packing| packing.buffers(&tasks)).collect();
    let (memory_plan, values) = Plan::with_chains(graph, &chains, &buffers)?;
    let mut values = values.into_iter();
    packings.iter().for_each(|packing| packing.share(&mut tasks, &mut values));
    // The plan has added copies for some of the outputs.
    for position in count..memory_plan.graph().nodes().len() {
        tasks.extend(alone(architecture, memory_plan.graph(), position)?);
    }
    Ok((memory_plan, tasks))
}

fn alone(architecture: u32, graph: &Graph, position: usize) -> Result<Option<Task>> {
    let node = &graph.nodes()[position];
    if graph.is_view(node) {
        return Ok(None);
    }
    let routine = plan(architecture, &node.op, &graph.types_of(&node.operands))
        .map_err(|error| error.context(node.op.name()))?;
    let (operands, results) = (node.operands.clone(), node.results.clone());
    Ok(Some(Task { node: position, operands, results, routine }))
}

/// A node and the map behind it, if the node's kernel is willing.
fn with_epilogue(
    architecture: u32,
    graph: &Graph,
    position: usize,
    uses: &[usize],
) -> Option<Task> {
    let node = &graph.nodes()[position];
    let Follower { program, others, results } = Follower::of(graph, position, uses)?;
    let [own_types, other_types] = [&node.operands, &others].map(|values| graph.types_of(values));
    let routine = plan_with_epilogue(architecture, &node.op, &own_types, &program, &other_types)?;
    let operands = [node.operands.as_slice(), &others].concat();
    Some(Task { node: position, operands, results, routine })
}

/// The map behind a node, as its epilogue. The node's own result is stored only if others read it too.
struct Follower {
    /// Its first input is that result.
    program: Program,
    others: Vec<Value>,
    results: Vec<Value>,
}

impl Follower {
    fn of(graph: &Graph, position: usize, uses: &[usize]) -> Option<Self> {
        let [node, map] = graph.nodes()[position..].first_chunk()?;
        let (Op::Map { shape, program }, value) = (&map.op, node.results[0]) else { return None };
        let input = map.operands.iter().position(|&operand| operand == value)?;
        let others = [&map.operands[..input], &map.operands[input + 1..]].concat();
        if !node.op.can_lead_map()
            || others.contains(&value)
            || graph.type_of(value).shape != *shape
        {
            return None;
        }
        let (mut program, mut results) = (program.with_first_input(input), map.results.clone());
        if uses[value.index()] > 1 {
            program.outputs.push(Output::Store(0));
            results.push(value);
        }
        Some(Self { program, others, results })
    }
}
