//! Makes a product's bias of the constant that is added to it.

use bitgrad_layers::layers::Activation;

use super::cut::needed;
use crate::graph::{Binary, Graph, Math, Movement, Node, Op, Value};

/// So that it can be trained. `name` gives the file's name for a constant. Returns each new weight as
/// its layer, its place there, and the constant.
pub(crate) fn fold_biases(
    graph: &mut Graph,
    name: impl Fn(Value) -> Option<String>,
) -> Vec<(usize, usize, Value)> {
    let (needed, first) = (needed(graph), graph.inputs.len());
    let (mut uses, mut calls) = (vec![0usize; needed.len()], vec![0usize; graph.layers.len()]);
    graph.outputs.iter().for_each(|output| uses[output.value] += 1);
    let (mut sums, mut folded) = (Vec::new(), Vec::new());
    for (value, call) in graph.calls().filter(|&(value, _)| needed[value]) {
        calls[call.layer] += 1;
        match (graph.op(call), &call.operands[..]) {
            // A bias changes no size.
            (Op::Math(Math::Size(_)), _) => continue,
            (Op::Math(Math::Binary(Binary::Add)), &[a, b]) => {
                sums.extend([(value, call.layer, a, b), (value, call.layer, b, a)]);
            }
            _ => {}
        }
        call.operands.iter().for_each(|&operand| uses[operand] += 1);
    }
    for (sum, adder, product, term) in sums {
        let node = |value: Value| graph.nodes.get(value.checked_sub(first)?);
        let (Some(Node::Call(call)), Some(Node::Constant(bias))) = (node(product), node(term))
        else {
            continue;
        };
        let is_alone = uses[product] == 1 && calls[call.layer] == 1 && calls[adder] == 1;
        let layer = &mut graph.layers[call.layer];
        if let Op::Product(settings) = &mut layer.op
            && is_alone
            && !settings.has_bias
            && settings.activation == Activation::Linear
            && (bias.rank() <= 1 && bias.size() == settings.shape.outputs)
        {
            settings.has_bias = true;
            let name = name(term).unwrap_or_else(|| format!("{}/bias", layer.path));
            folded.push((call.layer, layer.weights.len(), term));
            layer.weights.push((name, bias.reshape([bias.size()])));
            graph.layers[adder].op = Movement::Identity.into();
            if let Node::Call(call) = &mut graph.nodes[sum - first] {
                call.operands = vec![product];
            }
        }
    }
    folded
}
