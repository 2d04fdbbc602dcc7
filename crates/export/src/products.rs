//! The products that a node makes: itself, or those of a scan's body.

use bitgrad_autograd::internal::Trace;
use bitgrad_ir::{Node, Op, Product, Type};
use bitgrad_layers::internal::Factors;

use crate::lowered::{Id, Lowered, LoweredNode};

/// One product, in the first trace.
pub(crate) struct NodeProduct {
    pub types: [Type; 2],
    /// For the whole batch, and all steps.
    pub macs: u64,
    /// `None` unless it is a layer's own.
    pub factors: Option<Factors>,
    /// Its second factor, unless a step computes that.
    pub right: Option<Id>,
    /// Whether that is a convolution's or dense product's weights.
    pub has_weights: bool,
}

pub(crate) fn products(node: &LoweredNode, lowered: &Lowered, trace: &Trace) -> Vec<NodeProduct> {
    let types: Vec<Type> = node.operands.iter().map(|&id| lowered.values[id].ty).collect();
    let Op::Scan(scan) = &node.op else {
        let own = types.first_chunk().and_then(|factors: &[Type; 2]| {
            let product =
                Product::new(&node.op, factors, lowered.values[node.results[0]].ty.shape)?;
            Some(NodeProduct {
                types: *factors,
                macs: product.macs(),
                factors: Factors::of(trace, node.origin),
                right: Some(node.operands[1]),
                has_weights: has_weights(&node.op),
            })
        });
        return Vec::from_iter(own);
    };
    let (body, steps) = (scan.body(), scan.length(&types) as u64);
    let of_step = |inner: &Node| {
        let product = Product::of_node(body, inner)?;
        let mut shared = body.inputs().iter().zip(&node.operands).skip(scan.first_shared());
        Some(NodeProduct {
            types: product.factors,
            macs: product.macs().saturating_mul(steps),
            factors: Factors::in_scan(trace, node.origin, inner.tag),
            right: shared.find(|(input, _)| **input == inner.operands[1]).map(|(_, &id)| id),
            has_weights: has_weights(&inner.op),
        })
    };
    body.nodes().iter().filter_map(of_step).collect()
}

fn has_weights(op: &Op) -> bool {
    matches!(op, Op::Conv { .. } | Op::ConvInputGrad { .. })
}
