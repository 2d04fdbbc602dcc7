//! Computes what a converter has left unfolded, such as the quantizer of a very large kernel.

use std::collections::{BTreeSet, HashMap};

use bitgrad_autograd::{Result, Tensor};

use crate::build::evaluate;
use crate::graph::{Graph, Node, Value};
use crate::limits::Budget;

/// What each node counts as besides its result, so that the limit on bytes bounds the time too.
const BYTES_OF_NODE: u64 = 4096;

/// `None` unless the value follows from constants alone, through layers without weights.
pub(super) fn fold(graph: &Graph, value: Value, budget: &Budget) -> Result<Option<Tensor>> {
    let node = |value: Value| graph.nodes.get(value.checked_sub(graph.inputs.len())?);
    let (mut needed, mut pending) = (BTreeSet::from([value]), vec![value]);
    while let Some(value) = pending.pop() {
        budget.spend(BYTES_OF_NODE, "a computed constant")?;
        match node(value) {
            Some(Node::Constant(_)) => {}
            Some(Node::Call(call)) if graph.layers[call.layer].weights.is_empty() => {
                pending.extend(call.operands.iter().filter(|&&operand| needed.insert(operand)));
            }
            _ => return Ok(None),
        }
    }
    let mut known = HashMap::<Value, Tensor>::new();
    for value in needed {
        let tensor = match &graph.nodes[value - graph.inputs.len()] {
            Node::Constant(tensor) => tensor.clone(),
            Node::Call(call) => {
                let operands: Vec<_> = call.operands.iter().map(|at| known[at].clone()).collect();
                evaluate(&graph.layers[call.layer], &operands, budget)?
            }
        };
        known.insert(value, tensor);
    }
    Ok(known.remove(&value))
}
