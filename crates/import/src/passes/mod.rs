//! Rewrites of a graph, which every format shares.

mod cut;
mod known;
mod padding;
mod quantizers;
mod requantize;

pub(crate) use cut::cut_at;

use crate::graph::Graph;

/// Lets each product whose operands are quantized run on their codes.
pub(crate) fn pack(graph: &mut Graph) {
    padding::fold_explicit_padding(graph);
    quantizers::move_into_products(graph);
    quantizers::find_binary_kernels(graph);
}
