//! Gives products the quantizers that their operands allow.

use std::sync::Arc;

use bitgrad_layers::internal::{Effect, ProductSettings};
use bitgrad_layers::quantizers::NoOp;

use super::cut::needed;
use super::known::{common, quantized_values};
use crate::graph::{Call, Graph, Math, Node, Op};

/// A product whose input is quantized wherever it is called gets an input quantizer that turns the
/// values back into codes. Moving the first quantizer itself past a max pool would change which of
/// the tied cells gets the gradient.
pub(super) fn move_into_products(graph: &mut Graph) {
    take_over_quantizers(graph);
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

/// A quantizer that serves one call of a product, and stands right in front of it, becomes its own.
fn take_over_quantizers(graph: &mut Graph) {
    let (needed, first) = (needed(graph), graph.inputs.len());
    let (mut uses, mut calls) = (vec![0usize; needed.len()], vec![0usize; graph.layers.len()]);
    graph.outputs.iter().for_each(|output| uses[output.value] += 1);
    for (value, call) in graph.calls() {
        calls[call.layer] += 1;
        if needed[value] && !matches!(graph.op(call), Op::Math(Math::Size(_))) {
            call.operands.iter().for_each(|&operand| uses[operand] += 1);
        }
    }
    for at in 0..graph.nodes.len() {
        if let Node::Call(Call { layer, ref operands, .. }) = graph.nodes[at]
            && let Op::Product(settings) = &graph.layers[layer].op
            && (calls[layer], uses[operands[0]]) == (1, 1)
            && needed[first + at]
            && let Some((Op::Quantize(quantizer), input)) = graph.producer(operands[0])
            && Effect::of(quantizer) != Effect::Identity
            && !quantizes_input(settings)
        {
            let input_quantizer = Some(quantizer.clone());
            graph.layers[layer].op =
                Op::Product(ProductSettings { input_quantizer, ..(**settings).clone() }.into());
            if let Node::Call(call) = &mut graph.nodes[at] {
                call.operands[0] = input;
            }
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
