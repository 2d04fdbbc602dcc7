//! Lets a product of two quantized activations, as in attention, run on their codes.

use std::sync::Arc;

use super::known::quantized_values;
use crate::graph::{Graph, Layer, Math, Node, Op};

pub(super) fn multiply_codes(graph: &mut Graph) {
    let known = quantized_values(graph);
    for node in &mut graph.nodes {
        if let Node::Call(call) = node
            && let Layer { name, path, op: Op::Math(Math::Matmul { transposed }), .. } =
                &graph.layers[call.layer]
            && let (Some(a), Some(b)) = (known[call.operands[0]], known[call.operands[1]])
        {
            let quantizers = [Arc::new(a) as _, Arc::new(b) as _];
            let op = Op::QuantizedMatmul { quantizers, transposed: *transposed };
            let (name, path, weights) = (name.clone(), path.clone(), Vec::new());
            call.layer = graph.layers.len();
            graph.layers.push(Layer { name, path, op, weights, trainable: true, frozen: false });
        }
    }
}
