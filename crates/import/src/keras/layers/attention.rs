//! `MultiHeadAttention`.

use std::rc::Rc;

use super::rules::{activity_penalty, rules};
use crate::graph::{Attention, Op, Sequence};
use crate::keras::options::Options;
use crate::keras::tree::{Part, Wiring};

/// Each projection's name, its attribute, and how many axes it takes.
const PROJECTIONS: [(&str, &str, usize); 4] = [
    ("query", "_query_dense", 1),
    ("key", "_key_dense", 1),
    ("value", "_value_dense", 1),
    ("attention_output", "_output_dense", 2),
];

pub(super) fn multi_head(options: &mut Options) -> Rc<Part> {
    // The kernels' shapes say the same.
    for key in ["num_heads", "key_dim", "value_dim", "output_shape"] {
        options.take(key);
    }
    for key in ["query_shape", "key_shape", "value_shape"] {
        options.take(key);
    }
    let attention = Attention {
        axes: options.list("attention_axes"),
        causal: false,
        dropout: options.get("dropout").unwrap_or(0.0),
        hides_by_selection: options.flag("softmax_robust_masking", false),
        gives_weights: false,
    };
    let (kernel, bias) = (rules(options, "kernel"), rules(options, "bias"));
    let bias = options.flag("use_bias", true).then_some(bias);
    let penalty = activity_penalty(options);
    let projections = PROJECTIONS.map(|(name, attribute, axes)| {
        let op = Sequence::Projection { axes, kernel: kernel.clone(), bias: bias.clone() };
        let mut place = options.place.inner(name, attribute);
        place.name.clone_from(&options.place.name);
        options.leaf_at(place, Op::Sequence(op))
    });
    let children = projections.into_iter().chain([options.chain(penalty)]);
    options.part(Wiring::Attention(attention), children)
}
