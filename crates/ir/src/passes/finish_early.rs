//! Runs the maps that no product waits for as soon as their operands exist.
//!
//! Those are mostly an optimizer's. Each weight is then updated while its gradient is in the cache,
//! and the gradients are never all alive together. Among ranks, each bucket of gradients is filled as
//! early, so that its sum can start.

use alloc::vec;
use alloc::vec::Vec;

use crate::{Graph, Node, Op, Value};

pub(super) fn finish_early(graph: &mut Graph) {
    let (producers, can_move) = (graph.producers(), can_move(graph));
    let sources = |node: &Node| -> Vec<usize> {
        node.operands.iter().filter_map(|operand| producers[operand.index()]).collect()
    };
    // The fixed node that each one runs after. Maps of the graph's inputs alone wait for none.
    let mut anchors: Vec<Option<usize>> = Vec::new();
    for (position, node) in graph.nodes.iter().enumerate() {
        let latest = sources(node).into_iter().filter_map(|source| anchors[source]).max();
        anchors.push(if can_move[position] { latest } else { Some(position) });
    }
    // They move only as far as their readers do.
    let mut places: Vec<usize> = (0..anchors.len()).collect();
    // The nodes that run at each place, latest first.
    let mut runs = vec![Vec::new(); anchors.len()];
    for (position, node) in graph.nodes.iter().enumerate().rev() {
        let place = anchors[position].unwrap_or(places[position]);
        runs[place].push(position);
        for source in sources(node).into_iter().filter(|&source| anchors[source].is_none()) {
            places[source] = places[source].min(place);
        }
    }
    let mut nodes: Vec<Option<Node>> = graph.nodes.drain(..).map(Some).collect();
    let order = runs.iter().flat_map(|run| run.iter().rev());
    graph.nodes.extend(order.filter_map(|&position| nodes[position].take()));
}

fn can_move(graph: &Graph) -> Vec<bool> {
    let mut feeds_product = vec![false; graph.value_count()];
    let mut feeds_sum = vec![false; graph.value_count()];
    let mut can_move = vec![false; graph.nodes.len()];
    for (node, can_move) in graph.nodes.iter().zip(&mut can_move).rev() {
        let largest = |values: &[Value]| values.iter().map(|&it| graph.type_of(it).bytes()).max();
        if node.op.is_product() || node.results.iter().any(|result| feeds_product[result.index()]) {
            node.operands.iter().for_each(|operand| feeds_product[operand.index()] = true);
        } else if let Op::Map { .. } = node.op {
            // A broadcast is cheaper to keep before it has run than after.
            *can_move = largest(&node.results) <= largest(&node.operands);
        } else {
            *can_move = matches!(node.op, Op::Reshape(_) | Op::Concat(_))
                && feeds_sum[node.results[0].index()];
            if *can_move || matches!(node.op, Op::AllReduce(_)) {
                node.operands.iter().for_each(|operand| feeds_sum[operand.index()] = true);
            }
        }
    }
    can_move
}
