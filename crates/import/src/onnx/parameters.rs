//! Tells a model's parameters from its buffers, which a file stores alike.
//!
//! PyTorch's exporters keep the names of the state dict. Whatever neither its name nor its role shows
//! to be learned stays fixed.

use std::collections::HashSet;

use bitgrad_autograd::Tensor;
use bitgrad_onnx::GraphProto;

use super::ops;

/// The words of parameters' names, such as `cls_token`, `gamma_1` and `position_embeddings`.
const LEARNED: &str = "weight bias gamma beta alpha lambda threshold token tokens query queries \
                       emb embed embedding embeddings";
/// A `scale` alone is as often a buffer.
const LEARNED_SCALES: [&str; 2] = ["layer_scale", "logit_scale"];
const COMPUTED: &str = "alibi causal rope rotary running mean std";
/// What masks add to a score is no greater.
const HIDDEN: f32 = -1e4;

#[derive(Default)]
pub(super) struct Parameters<'a> {
    of_norms: HashSet<&'a str>,
    of_quantizers: HashSet<&'a str>,
    /// The modules with moving statistics. A frozen BatchNorm's `weight` and `bias` are buffers.
    with_statistics: HashSet<&'a str>,
}

impl<'a> Parameters<'a> {
    pub fn note_graph(&mut self, graph: &'a GraphProto) {
        let modules = graph.initializer.iter().filter_map(|it| it.name.strip_suffix("running_var"));
        self.with_statistics.extend(modules);
        for node in &graph.node {
            let inputs = node.input.iter().map(|name| &**name);
            if ops::is_qonnx(node) || node.op_type.ends_with("uantizeLinear") {
                self.of_quantizers.extend(inputs);
            } else if node.op_type.ends_with("Normalization") {
                self.of_norms.extend(inputs.skip(1).take(2));
            }
        }
    }

    /// Whether an initializer of floats is a parameter.
    pub fn includes(&self, name: &str, value: &Tensor) -> bool {
        let (module, own) = name.split_at(name.rfind('.').map_or(0, |dot| dot + 1));
        let is_named = is_name_of_parameter(own);
        if !(is_named || self.of_norms.contains(name))
            || self.of_quantizers.contains(name)
            || self.with_statistics.contains(module)
        {
            return false;
        }
        let numbers = value.to_vec::<f32>();
        if !numbers.iter().all(|&number| number.is_finite() && number > HIDDEN) {
            return false;
        }
        // A norm without weights is exported with nameless ones and zeros.
        if numbers.windows(2).all(|pair| pair[0] == pair[1]) {
            return is_named && !numbers.is_empty();
        }
        // Masks, and tables of sines and cosines, reach exactly 1.
        numbers.iter().fold(0.0, |most, number| number.abs().max(most)) != 1.0
    }
}

fn is_name_of_parameter(name: &str) -> bool {
    let has_word_of = |words: &str| {
        let mut own = name.split('_').map(|word| word.trim_end_matches(char::is_numeric));
        own.any(|own| words.split(' ').any(|word| word == own))
    };
    let is_attribute = name.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
    let is_scale = LEARNED_SCALES.iter().any(|scale| name.starts_with(scale));
    is_attribute && (is_scale || has_word_of(LEARNED)) && !has_word_of(COMPUTED)
}
