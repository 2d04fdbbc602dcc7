//! Moves a product, a pool or a pool's gradient down to the map that alone reads it. A GPU runs such a pair
//! as one kernel, also where the op itself has no epilogue, or the map has sums.

use alloc::vec::Vec;

use crate::{Graph, Node, Op, Value};

pub(super) fn pair_with_maps(graph: &mut Graph) {
    let (uses, producers) = (graph.use_counts(), graph.producers());
    let mut partners = alloc::vec![None; graph.nodes.len()];
    for (node, partner) in graph.nodes.iter().zip(&mut partners) {
        let Op::Map { shape, .. } = node.op else { continue };
        let is_own =
            |value: &&Value| uses[value.index()] == 1 && graph.type_of(**value).shape == shape;
        let sources = node.operands.iter().filter(is_own).filter_map(|it| producers[it.index()]);
        // The latest moves the least.
        *partner = sources.filter(|&source| graph.nodes[source].op.can_lead_map()).max();
    }
    move_down(graph, &partners);
}

/// Puts in front of each node the earlier one, if any, whose position it has in `partners`.
pub(super) fn move_down(graph: &mut Graph, partners: &[Option<usize>]) {
    let mut nodes: Vec<Option<Node>> = graph.nodes.drain(..).map(Some).collect();
    let moved: Vec<_> = partners.iter().map(|it| it.and_then(|at| nodes[at].take())).collect();
    graph.nodes.extend(moved.into_iter().zip(nodes).flat_map(<[_; 2]>::from).flatten());
}
