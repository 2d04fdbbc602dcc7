//! Makes a product's bias of the constant that is added to it.

use bitgrad_layers::layers::{Activation, Merge};

use super::cut::needed;
use crate::graph::{Binary, Call, Graph, Math, Movement, Node, Op, Value};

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
        let is_vector_of = |outputs| bias.rank() <= 1 && bias.size() == outputs;
        let (own, weight) = if calls[adder] == 1
            && channels_behind_products(graph, call).is_some_and(is_vector_of)
        {
            let weight = bias.reshape([bias.size()]);
            graph.layers[adder].op = Op::Bias;
            (adder, Some(weight))
        } else if let Op::Product(settings) = &mut graph.layers[call.layer].op
            && is_alone
            && !settings.has_bias
            && settings.activation == Activation::Linear
            && is_vector_of(settings.shape.outputs)
        {
            // PyTorch's newer exporter gives nameless zeros to a convolution without a bias.
            settings.has_bias =
                name(term).is_some() || bias.to_vec::<f32>().iter().any(|&term| term != 0.0);
            let weight = settings.has_bias.then(|| bias.reshape([bias.size()]));
            graph.layers[adder].op = Movement::Identity.into();
            (call.layer, weight)
        } else {
            continue;
        };
        if let Some(weight) = weight {
            let layer = &mut graph.layers[own];
            let name = name(term).unwrap_or_else(|| format!("{}/bias", layer.path));
            folded.push((own, layer.weights.len(), term));
            layer.weights.push((name, weight));
        }
        if let Node::Call(call) = &mut graph.nodes[sum - first] {
            call.operands = vec![product];
        }
    }
    folded
}

/// The output channels of a product that takes a further op: its sums are scaled by what follows from
/// the data, or it is written group by group.
fn channels_behind_products(graph: &Graph, call: &Call) -> Option<usize> {
    let outputs = |&value: &Value| match graph.producer(value)? {
        (Op::Product(settings), _) if !settings.has_bias => Some(settings.shape.outputs),
        _ => None,
    };
    match graph.op(call) {
        Op::Math(Math::Binary(Binary::Multiply | Binary::Divide)) => {
            graph.producer(call.operands[1]).and(outputs(&call.operands[0]))
        }
        Op::Math(Math::Merge(Merge::Concatenate(_))) => call.operands.iter().map(outputs).sum(),
        _ => None,
    }
}
