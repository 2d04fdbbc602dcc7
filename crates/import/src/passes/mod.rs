//! Rewrites of a graph, which every format shares.

mod biases;
mod cut;
mod known;
mod matmuls;
mod padding;
mod quantizers;
mod requantize;

pub(crate) use cut::cut_at;
#[cfg(feature = "onnx")]
pub(crate) use {
    biases::fold_biases,
    cut::{needed, prune},
};

use crate::graph::Graph;

/// Lets each product whose operands are quantized run on their codes.
pub(crate) fn pack(graph: &mut Graph) {
    padding::fold_explicit_padding(graph);
    quantizers::move_into_products(graph);
    matmuls::multiply_codes(graph);
    quantizers::find_binary_kernels(graph);
}
