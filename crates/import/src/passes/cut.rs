//! Ending a model at some of its layers.

use bitgrad_autograd::{Error, ErrorKind, Result};

use crate::graph::{Graph, Node, Output, Value};

/// How many layers an error lists, from the model's end.
const LISTED: usize = 40;

/// Makes the results of these layers the outputs, and drops the nodes that they do not need.
pub(crate) fn cut_at(graph: &mut Graph, layers: &[String]) -> Result<()> {
    let mut outputs = Vec::new();
    for name in layers {
        let results = results_of(graph, name)?.iter();
        outputs.extend(results.map(|&value| Output { name: name.clone(), value }));
    }
    graph.outputs = outputs;
    prune(graph);
    Ok(())
}

/// Drops the nodes that no output needs, and the labels.
pub(crate) fn prune(graph: &mut Graph) {
    keep(graph, &needed(graph));
}

fn results_of<'g>(graph: &'g Graph, layer: &str) -> Result<&'g [Value]> {
    let mut calls = graph.labels.iter().filter(|(name, _)| **name == *layer);
    let message = match (calls.next(), calls.next()) {
        (Some((_, results)), None) => return Ok(results),
        (Some(_), Some(_)) => {
            format!("`{layer}` is called more than once, so it has no single output")
        }
        (None, _) => {
            let last = &graph.labels[graph.labels.len().saturating_sub(LISTED)..];
            let names: Vec<_> = last.iter().map(|(name, _)| name).collect();
            format!("there is no layer `{layer}`; the model ends with {names:?}")
        }
    };
    Err(Error::new(ErrorKind::Usage, message))
}

/// For each value, whether it is an input, leads to an output or its mask, or is a penalty on one
/// that does.
pub(crate) fn needed(graph: &Graph) -> Vec<bool> {
    let mut needed = [vec![true; graph.inputs.len()], vec![false; graph.nodes.len()]].concat();
    for Output { value, .. } in &graph.outputs {
        [value].into_iter().chain(graph.masks.get(value)).for_each(|&value| needed[value] = true);
    }
    for (value, call) in graph.calls().rev() {
        if needed[value] {
            call.operands.iter().for_each(|&operand| needed[operand] = true);
        }
    }
    for (value, call) in graph.calls().filter(|(_, call)| graph.op(call).is_penalty()) {
        needed[value] |= call.operands.iter().all(|&operand| needed[operand]);
    }
    needed
}

fn keep(graph: &mut Graph, needed: &[bool]) {
    let before = |count: &mut usize, &kept: &bool| {
        Some(std::mem::replace(count, *count + usize::from(kept)))
    };
    let numbers: Vec<Value> = needed.iter().scan(0, before).collect();
    let mut kept = needed[graph.inputs.len()..].iter();
    graph.nodes.retain(|_| kept.next() == Some(&true));
    for node in &mut graph.nodes {
        if let Node::Call(call) = node {
            call.operands.iter_mut().for_each(|operand| *operand = numbers[*operand]);
        }
    }
    let masked =
        |Output { value, .. }: &Output| Some((numbers[*value], numbers[*graph.masks.get(value)?]));
    graph.masks = graph.outputs.iter().filter_map(masked).collect();
    graph.outputs.iter_mut().for_each(|output| output.value = numbers[output.value]);
    graph.labels.clear();
}
