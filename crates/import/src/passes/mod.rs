//! Rewrites of a graph, which every format shares.

mod biases;
mod cut;
mod kernel_codes;
mod known;
mod matmuls;
mod padding;
mod quantizers;
mod requantize;
mod signs;

pub(crate) use cut::cut_at;
#[cfg(feature = "onnx")]
pub(crate) use {
    biases::fold_biases,
    cut::{needed, prune},
};

use crate::graph::Graph;

/// Lets each product whose operands are quantized run on their codes.
pub(crate) fn pack(graph: &mut Graph) {
    if graph.finds_codes {
        signs::find_quantizers(graph);
    }
    padding::fold_explicit_padding(graph);
    quantizers::move_into_products(graph);
    matmuls::multiply_codes(graph);
    quantizers::find_binary_kernels(graph);
    if graph.finds_codes {
        kernel_codes::find_kernel_codes(graph);
    }
}
