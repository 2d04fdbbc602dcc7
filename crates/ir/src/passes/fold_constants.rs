//! Runs, once, the nodes that read nothing but constants.

use alloc::vec;
use alloc::vec::Vec;

use crate::{Graph, Node};

/// `constants` has an entry for each input of the graph, which is `Some` if its value is known.
///
/// `evaluate` gives a node's results from its operands, or `None` to leave the node where it is.
/// The results keep their [`Value`](crate::Value)s, and join the graph's inputs and `constants`.
pub fn fold_constants<C, E>(
    graph: &mut Graph,
    constants: &mut Vec<Option<C>>,
    mut evaluate: impl FnMut(&Graph, &Node, &[&C]) -> Result<Option<Vec<C>>, E>,
) -> Result<(), E> {
    assert_eq!(constants.len(), graph.inputs.len(), "each input has an entry");
    let mut positions = vec![None; graph.value_count()];
    for (position, input) in graph.inputs.iter().enumerate() {
        positions[input.index()] = Some(position);
    }
    for node in core::mem::take(&mut graph.nodes) {
        let operands: Option<Vec<&C>> =
            node.operands.iter().map(|it| constants[positions[it.index()]?].as_ref()).collect();
        let Some(results) = operands.map_or(Ok(None), |known| evaluate(graph, &node, &known))?
        else {
            graph.nodes.push(node);
            continue;
        };
        assert_eq!(results.len(), node.results.len(), "each result has a value");
        for (&value, result) in node.results.iter().zip(results) {
            positions[value.index()] = Some(constants.len());
            graph.inputs.push(value);
            constants.push(Some(result));
        }
    }
    Ok(())
}
