//! From a graph to the routines that run it, and the places of its values. Nothing here needs a GPU.

use bitgrad_ir::{Graph, Node, Plan, Result, Value};

use crate::{Routine, plan};

/// A routine, and the values behind its slots.
pub(crate) struct Task {
    /// The position of the node that it computes.
    pub node: usize,
    pub operands: Vec<Value>,
    pub results: Vec<Value>,
    pub routine: Routine,
}

/// The tasks are in the order of their nodes. A view has none.
pub(crate) fn lower(architecture: u32, graph: Graph) -> Result<(Plan, Vec<Task>)> {
    let memory_plan = Plan::new(graph)?;
    let graph = memory_plan.graph();
    let task = |(position, node): (usize, &Node)| {
        let routine = plan(architecture, &node.op, &graph.types_of(&node.operands))
            .map_err(|error| error.context(node.op.name()))?;
        let (operands, results) = (node.operands.clone(), node.results.clone());
        Ok(Task { node: position, operands, results, routine })
    };
    let nodes = graph.nodes().iter().enumerate().filter(|(_, node)| !graph.is_view(node));
    let tasks = nodes.map(task).collect::<Result<_>>()?;
    Ok((memory_plan, tasks))
}
