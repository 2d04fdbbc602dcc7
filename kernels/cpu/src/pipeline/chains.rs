//! Which nodes of a graph are worth running depth first.

use alloc::vec::Vec;
use core::ops::Range;

use bitgrad_ir::{DType, Graph, MAX_OPERANDS, Node, Op, Pooling};

use super::window_of;
use crate::Cpu;

pub(super) const MAX_STAGES: usize = 6;

/// A thread's share of a smaller value stays in its second-level cache in any case.
const MIN_BYTES: usize = 512 << 10;

/// The same for a convolution of bits, whose tables serve fewer rows in a band than in an image.
const MIN_BYTES_OF_BITS: usize = 1 << 20;

/// Each band reads the weights again, and each shape of band has them packed for itself.
const MAX_WEIGHT_BYTES: usize = 48 << 10;

/// Runs of nodes, each of which gives a large image to the next and to nothing else. `constants` has
/// an entry for each value.
pub(crate) fn find_chains(
    cpu: Cpu,
    graph: &Graph,
    constants: &[Option<&[u8]>],
) -> Vec<Range<usize>> {
    if !cpu.has_vector_registers() || cpu.is_compact() {
        return Vec::new();
    }
    let (uses, nodes) = (graph.use_counts(), graph.nodes());
    let works_on_bands = |node: &Node| works_on_bands(graph, node, constants);
    let feeds = |node: &Node, next: &Node| {
        let [result] = node.results[..] else { return false };
        next.operands.first() == Some(&result)
            && uses[result.index()] == 1
            && graph.type_of(result).bytes() / cpu.threads() >= min_bytes(graph, node)
            && works_on_bands(node)
            && works_on_bands(next)
    };
    let (mut chains, mut start) = (Vec::new(), 0);
    while start < nodes.len() {
        let (mut end, mut operands) = (start + 1, nodes[start].operands.len());
        while end < nodes.len().min(start + MAX_STAGES) && feeds(&nodes[end - 1], &nodes[end]) {
            operands += nodes[end].operands.len() - 1;
            if operands > MAX_OPERANDS {
                break;
            }
            end += 1;
        }
        chains.extend((end > start + 1).then_some(start..end));
        start = end;
    }
    chains
}

fn min_bytes(graph: &Graph, node: &Node) -> usize {
    if graph.type_of(node.operands[0]).dtype == DType::Bit { MIN_BYTES_OF_BITS } else { MIN_BYTES }
}

/// Whether some of its rows can be had cheaply from the same op on fewer rows, with the same bits.
fn works_on_bands(graph: &Graph, node: &Node, constants: &[Option<&[u8]>]) -> bool {
    let Some(&[vertical, _]) = window_of(&node.op).map(|window| window.axes()) else {
        return false;
    };
    let (types, result) = (graph.types_of(&node.operands), graph.type_of(node.results[0]));
    let suits = if let Op::Conv { epilogue, .. } = &node.op {
        matches!(
            [types[0].dtype, types[1].dtype],
            [DType::F32, DType::F32] | [DType::Bit, DType::Bit] | [DType::U8, DType::I8]
        ) && constants[node.operands[1].index()].is_some()
            && types[1].bytes() <= MAX_WEIGHT_BYTES
            && types[2..].iter().all(|ty| ty.shape == result.shape || ty.shape.rows() == 1)
            && !epilogue.as_ref().is_some_and(|program| program.uses_f64(&types))
    } else {
        matches!(node.op, Op::Pool(Pooling::Max | Pooling::Average, _))
            && result.dtype == DType::F32
    };
    // Every band then has a row of input.
    let covers_input = vertical.before.max(vertical.after) < vertical.span();
    // Each band also copies the rows between its taps, which soon costs more than the caches save.
    let is_dense = vertical.span().div_ceil(2) <= vertical.size;
    suits && covers_input && is_dense && types.iter().chain([&result]).all(|ty| ty.bytes() > 0)
}
