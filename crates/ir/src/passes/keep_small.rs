//! Keeps small values from the forward pass, which the tape would have computed again.
//!
//! The tape repeats every binary product, with the maps and pools behind it, so that memory does not
//! grow with the depth. A pool's result or a late layer's is small beside the work that it takes. So
//! up to a fixed total, the repeats that cost most for each byte give way to their originals.

use alloc::vec;
use alloc::vec::Vec;

use crate::{DType, Effect, Graph, Node, Op, Product, Value};

/// The most bytes that are kept in all.
const BUDGET: usize = 16 << 20;

/// A repeat's original is sought among this many readers of its operand.
const MAX_READERS: usize = 16;

/// A repeated product, and the repeats that follow from it.
struct Chain {
    macs: u64,
    /// Those of its values that other nodes read.
    bytes: usize,
}

#[derive(Clone, Copy)]
struct Repeat {
    original: Value,
    chain: usize,
    is_counted: bool,
}

/// It must see the forward pass with all its results, before dead code is removed.
pub(super) fn keep_small(graph: &mut Graph) {
    let (chains, repeats) = find_repeats(graph);
    let mut order: Vec<usize> = (0..chains.len()).collect();
    order.sort_by_key(|&index| {
        core::cmp::Reverse(chains[index].macs / chains[index].bytes.max(1) as u64)
    });
    let (mut is_kept, mut room) = (vec![false; chains.len()], BUDGET);
    for index in order {
        if let Some(rest) = room.checked_sub(chains[index].bytes) {
            (is_kept[index], room) = (true, rest);
        }
    }
    for operand in graph.nodes.iter_mut().flat_map(|node| &mut node.operands) {
        if let Some(repeat) = repeats[operand.index()].filter(|repeat| is_kept[repeat.chain]) {
            *operand = repeat.original;
        }
    }
}

/// The chains, and what each value repeats.
fn find_repeats(graph: &Graph) -> (Vec<Chain>, Vec<Option<Repeat>>) {
    let (mut chains, mut repeats) =
        (Vec::<Chain>::new(), vec![None::<Repeat>; graph.value_count()]);
    let mut readers: Vec<Vec<&Node>> = vec![Vec::new(); graph.value_count()];
    for node in &graph.nodes {
        let original = |value: &Value| repeats[value.index()].map_or(*value, |it| it.original);
        let inherited = node.operands.iter().find_map(|operand| repeats[operand.index()]);
        let is_binary_product = matches!(node.op, Op::Conv { .. })
            && node.operands.iter().all(|&operand| graph.type_of(operand).dtype == DType::Bit);
        let source = match inherited {
            Some(repeat) => Some(repeat.original).filter(|_| node.op.effect() == Effect::Pure),
            None => is_binary_product.then(|| node.operands[0]),
        };
        let earlier = source.and_then(|source| {
            let operands = || node.operands.iter().map(original);
            let is_same =
                |it: &&Node| it.op == node.op && it.operands.iter().copied().eq(operands());
            readers[source.index()].iter().copied().find(is_same)
        });
        if let Some(earlier) = earlier {
            let chain = inherited.map_or(chains.len(), |repeat| repeat.chain);
            if inherited.is_none() {
                let macs = Product::of_node(graph, node).map_or(0, |product| product.macs());
                chains.push(Chain { macs, bytes: 0 });
            }
            for (result, &original) in node.results.iter().zip(&earlier.results) {
                repeats[result.index()] = Some(Repeat { original, chain, is_counted: false });
            }
            continue;
        }
        for &operand in &node.operands {
            if let Some(repeat) = repeats[operand.index()].as_mut().filter(|it| !it.is_counted) {
                let bytes = &mut chains[repeat.chain].bytes;
                (*bytes, repeat.is_counted) =
                    (bytes.saturating_add(graph.type_of(operand).bytes()), true);
            }
            if readers[operand.index()].len() < MAX_READERS {
                readers[operand.index()].push(node);
            }
        }
    }
    (chains, repeats)
}
