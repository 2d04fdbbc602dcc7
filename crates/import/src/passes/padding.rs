//! Moves the padding of a quantized value into the convolution behind it.
//!
//! Zeros around signs make three values, which no bit can hold. A convolution that pads by itself
//! takes the signs alone, and stays packed. With any other fill it saves a copy.

use bitgrad_autograd::Padding;
use bitgrad_ir::Axis;
use bitgrad_layers::internal::{LayerKind, ProductSettings};

use super::known::quantized_values;
use super::quantizers::quantizes_input;
use crate::graph::{Borders, Call, Graph, Movement, Node, Op};

/// Has each convolution whose quantized input is padded read it from before that.
pub(super) fn fold_explicit_padding(graph: &mut Graph) {
    let known = quantized_values(graph);
    // The padding around a call's input, and the quantized value inside it.
    let foldable = |call: &Call| {
        let (Op::Product(settings), input) = (graph.op(call), call.operands[0]) else {
            return None;
        };
        let (op, inner) = graph.producer(input)?;
        let (borders, fill) = spatial_padding(op)?;
        let is_foldable = known[inner].is_some() && fill.is_finite() && can_pad(settings, borders);
        is_foldable.then(|| ((Borders::from(borders), fill), inner))
    };
    let mut calls = vec![Vec::new(); graph.layers.len()];
    for (value, call) in graph.calls() {
        calls[call.layer].push(foldable(call).map(|found| (value - graph.inputs.len(), found)));
    }
    for (layer, calls) in graph.layers.iter_mut().zip(calls) {
        // A shared layer is built once, so all its calls must agree.
        if let Some(calls) = calls.into_iter().collect::<Option<Vec<_>>>()
            && let [(_, (padding, _)), others @ ..] = &calls[..]
            && others.iter().all(|(_, (other, _))| other == padding)
            && let Op::Product(settings) = &mut layer.op
        {
            (settings.shape.explicit_padding, settings.shape.pad_value) = padding.clone();
            for &(node, (_, inner)) in &calls {
                if let Node::Call(call) = &mut graph.nodes[node] {
                    call.operands[0] = inner;
                }
            }
        }
    }
}

/// The cells that an op puts around the spatial axes, and their value, if it does nothing else.
fn spatial_padding(op: &Op) -> Option<(&[(usize, usize)], f32)> {
    match op {
        Op::Movement(Movement::ZeroPad(borders)) => Some((borders, 0.0)),
        Op::Movement(Movement::Pad { borders, value }) => match &borders[..] {
            [(0, 0), spatial @ .., (0, 0)] => Some((spatial, *value)),
            _ => None,
        },
        _ => None,
    }
}

/// Whether it is a convolution that neither pads nor quantizes its input, and each of whose windows
/// would reach past these borders.
fn can_pad(settings: &ProductSettings, borders: &[(usize, usize)]) -> bool {
    let shape = &settings.shape;
    let span = |(&size, &dilation)| Axis { size, dilation, ..Axis::UNIT }.span();
    let spans: Vec<_> = shape.size.iter().zip(shape.dilation.iter().cycle()).map(span).collect();
    matches!(shape.kind, LayerKind::Conv | LayerKind::Depthwise)
        && shape.padding == Padding::Valid
        && shape.explicit_padding.is_empty()
        && borders.len() == spans.len()
        && borders.iter().zip(spans).all(|(&(before, after), span)| before.max(after) < span)
        && !quantizes_input(settings)
}
