//! Brings the updates of small variables together, so that a GPU can run them in one launch.
//!
//! An update gives outputs, and column sums that say whether those are finite. Such maps wait until
//! a node reads a result of any.

use alloc::vec;
use alloc::vec::Vec;

use crate::{Graph, Node, Op, Output};

/// A map of at most so many elements leaves most of a GPU idle.
pub const SMALL_MAP: usize = 1 << 18;

pub(super) fn defer_updates(graph: &mut Graph) {
    let mut uses = graph.use_counts();
    graph.outputs.iter().for_each(|output| uses[output.index()] -= 1);
    let is_update = |node: &Node| {
        let Op::Map { shape, program } = &node.op else { return false };
        let outputs = program.outputs.iter().zip(&node.results);
        let mut stores = outputs.filter(|it| matches!(it.0, Output::Store(_))).peekable();
        shape.elements() <= SMALL_MAP
            && program.has_sums()
            && stores.peek().is_some()
            && stores.all(|(_, result)| uses[result.index()] == 0)
    };
    let (mut waiting, mut is_waiting) = (Vec::<Node>::new(), vec![false; graph.value_count()]);
    for node in core::mem::take(&mut graph.nodes) {
        if node.operands.iter().any(|operand| is_waiting[operand.index()]) {
            waiting.iter().flat_map(|it| &it.results).for_each(|it| is_waiting[it.index()] = false);
            graph.nodes.append(&mut waiting);
        }
        if is_update(&node) {
            node.results.iter().for_each(|result| is_waiting[result.index()] = true);
            waiting.push(node);
        } else {
            graph.nodes.push(node);
        }
    }
    graph.nodes.append(&mut waiting);
}
