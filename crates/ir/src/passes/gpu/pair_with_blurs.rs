//! Moves a max pool down to the depthwise convolution that alone reads it, as in a blur pool. A GPU may run
//! that pair as one kernel too.

use alloc::vec;
use alloc::vec::Vec;

use super::pair_with_maps::move_down;
use crate::{Graph, Node, Op, Pooling};

pub(super) fn pair_with_blurs(graph: &mut Graph) {
    let (uses, producers) = (graph.use_counts(), graph.producers());
    let (mut partners, mut is_read) = (Vec::new(), vec![false; graph.value_count()]);
    for Node { op, operands, .. } in &graph.nodes {
        let is_own_pool = |&source: &usize| {
            let Node { op, results, .. } = &graph.nodes[source];
            matches!(op, Op::Pool(Pooling::Max | Pooling::MaxWithTap, _))
                && results[0] == operands[0]
                && uses[results[0].index()] == 1
                && results.iter().all(|result| !is_read[result.index()])
        };
        partners.push(match op {
            Op::Conv { conv, .. } if conv.groups > 1 => {
                producers[operands[0].index()].filter(is_own_pool)
            }
            _ => None,
        });
        operands.iter().for_each(|operand| is_read[operand.index()] = true);
    }
    move_down(graph, &partners);
}
