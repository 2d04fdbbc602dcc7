//! Gives products the quantizers that their operands allow.

use std::sync::Arc;

use bitgrad_layers::internal::{Effect, ProductSettings};
use bitgrad_layers::quantizers::NoOp;

use super::known::{common, quantized_values};
use crate::graph::{Graph, Op};

/// A product whose input is quantized wherever it is called gets an input quantizer that turns the
/// values back into codes. Moving the first quantizer itself past a max pool would change which of
/// the tied cells gets the gradient.
pub(super) fn move_into_products(graph: &mut Graph) {
    let (of_value, mut of_layer) = (quantized_values(graph), vec![Vec::new(); graph.layers.len()]);
    for (_, call) in graph.calls() {
        of_layer[call.layer].push(of_value[call.operands[0]]);
    }
    for (layer, inputs) in graph.layers.iter_mut().zip(of_layer) {
        if let (Op::Product(settings), Some(requantize)) = (&mut layer.op, common(&inputs))
            && !quantizes_input(settings)
        {
            settings.input_quantizer = Some(Arc::new(requantize));
        }
    }
}

pub(super) fn quantizes_input(settings: &ProductSettings) -> bool {
    settings.input_quantizer.as_ref().is_some_and(|own| Effect::of(own) != Effect::Identity)
}

/// A kernel that is only declared to have one bit can run packed if it is ±1, as those are that
/// Bop has trained.
pub(super) fn find_binary_kernels(graph: &mut Graph) {
    for layer in &mut graph.layers {
        let Op::Product(settings) = &mut layer.op else { continue };
        for ((_, weight), (_, value)) in settings.weights().zip(&layer.weights) {
            if let Some(quantizer) = &mut weight.quantizer
                && quantizer.bits() == 1
                && Effect::of(quantizer) == Effect::Identity
                && value.to_vec::<f32>().iter().all(|element| element.abs() == 1.0)
            {
                *quantizer = Arc::new(NoOp::signs());
            }
        }
    }
}
