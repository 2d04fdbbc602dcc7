//! Finds the quantizers that a converter has written out as float arithmetic.
//!
//! Larq's sign is `sign(sign(x) + 0.1)`. Its other quantizers end in a sign, or in the rounding of
//! a clamped value.

use std::sync::Arc;

use bitgrad_autograd::Tensor;
use bitgrad_layers::layers::{Activation, Merge};

use crate::graph::{
    Binary, Call, FixedQuantizer, Graph, Layer, Math, Node, Op, Pooling, Rounding, Scale, Unary,
    Value,
};

/// The least and the greatest that a value can be.
type Interval = [f32; 2];

const ANY: Interval = [f32::NEG_INFINITY, f32::INFINITY];

pub(super) fn find_quantizers(graph: &mut Graph) {
    let (intervals, is_multiplied) = (intervals(graph), multiplied(graph));
    let quantizer = |(value, call): (Value, &Call)| {
        let rounding = match graph.op(call) {
            Op::Math(Math::Unary(Unary::Sign)) => Rounding::AwayFromZero,
            Op::Math(Math::Unary(Unary::Round)) => Rounding::TiesToEven,
            _ => return None,
        };
        let (one, [low, high]) = (Scale::Number(1.0), intervals[value]);
        if let Some(x) = nudged_sign(graph, call.operands[0])
            && rounding == Rounding::AwayFromZero
        {
            return Some((value, x, FixedQuantizer::signs(one)));
        }
        let fits = low < high && (low >= 0.0 && high <= 255.0 || low >= -128.0 && high <= 127.0);
        let quantizer = FixedQuantizer::linear(one, 0, [low as i32, high as i32], rounding);
        (fits && is_multiplied[value]).then_some((value, call.operands[0], quantizer))
    };
    for (value, x, quantizer) in graph.calls().filter_map(quantizer).collect::<Vec<_>>() {
        let Node::Call(call) = &mut graph.nodes[value - graph.inputs.len()] else { continue };
        let Layer { name, path, trainable, frozen, .. } = &graph.layers[call.layer];
        let (name, path, op) = (name.clone(), path.clone(), Op::Quantize(Arc::new(quantizer)));
        let layer =
            Layer { name, path, op, weights: Vec::new(), trainable: *trainable, frozen: *frozen };
        (call.layer, call.operands[0]) = (graph.layers.len(), x);
        graph.layers.push(layer);
    }
}

/// The `x` of `sign(x) + c`, where `c` lies between 0 and 1.
fn nudged_sign(graph: &Graph, value: Value) -> Option<Value> {
    let Node::Call(call) = node(graph, value)? else { return None };
    let (Op::Math(Math::Binary(Binary::Add)), &[a, b]) = (graph.op(call), &call.operands[..])
    else {
        return None;
    };
    [(a, b), (b, a)].into_iter().find_map(|(sign, nudge)| match graph.producer(sign)? {
        (Op::Math(Math::Unary(Unary::Sign)), x) => {
            number(graph, nudge).filter(|&nudge| 0.0 < nudge && nudge < 1.0).map(|_| x)
        }
        _ => None,
    })
}

fn node(graph: &Graph, value: Value) -> Option<&Node> {
    graph.nodes.get(value.checked_sub(graph.inputs.len())?)
}

fn number(graph: &Graph, value: Value) -> Option<f32> {
    let is_number = |tensor: &Tensor| tensor.size() == 1 && tensor.dtype().is_float();
    match node(graph, value)? {
        Node::Constant(tensor) if is_number(tensor) => Some(tensor.to_vec()[0]),
        _ => None,
    }
}

fn intervals(graph: &Graph) -> Vec<Interval> {
    let of_constant =
        |value| number(graph, value).filter(|x| x.is_finite()).map_or(ANY, |x| [x; 2]);
    let mut all: Vec<_> = (0..graph.inputs.len() + graph.nodes.len()).map(of_constant).collect();
    for (value, call) in graph.calls() {
        let of = |at: usize| call.operands.get(at).map_or(ANY, |&operand| all[operand]);
        let (x, y) = (of(0), of(1));
        let clamped = |low: f32, high: f32| x.map(|end| end.max(low).min(high));
        let Op::Math(op) = graph.op(call) else { continue };
        all[value] = match *op {
            Math::Activation(Activation::Relu) => clamped(0.0, f32::INFINITY),
            Math::Activation(Activation::Relu6) => clamped(0.0, 6.0),
            Math::Activation(Activation::Clamp(low, high)) => clamped(low, high),
            Math::Clamp => [0, 1].map(|end| x[end].max(y[end]).min(of(2)[end])),
            Math::Binary(Binary::Maximum) => [0, 1].map(|end| x[end].max(y[end])),
            Math::Binary(Binary::Minimum) => [0, 1].map(|end| x[end].min(y[end])),
            Math::Binary(Binary::Multiply) if y[0] == y[1] && y[0] > 0.0 => x.map(|end| end * y[0]),
            Math::Unary(Unary::Round) => x.map(f32::round_ties_even),
            Math::Unary(Unary::Sign) => x.map(|end| if end == 0.0 { 0.0 } else { end.signum() }),
            _ => ANY,
        };
    }
    all
}

/// For each value, whether its elements reach a product as they are.
fn multiplied(graph: &Graph) -> Vec<bool> {
    let mut all = vec![false; graph.inputs.len() + graph.nodes.len()];
    for (value, call) in graph.calls().rev() {
        let passes_on = match graph.op(call) {
            Op::Product(_) => true,
            Op::Movement(_)
            | Op::Math(Math::Pool { pooling: Pooling::Max, .. })
            | Op::Math(Math::Merge(Merge::Concatenate(_))) => all[value],
            _ => false,
        };
        // The other operands of a movement may be lengths or positions.
        let count = if matches!(graph.op(call), Op::Movement(_)) { 1 } else { usize::MAX };
        call.operands.iter().take(count).for_each(|&operand| all[operand] |= passes_on);
    }
    all
}
