//! Makes variables of the parameters that are no layer's weights, such as a table of positions.
//!
//! They are constants while the graph is written. One that has been read by then stays so, since its
//! elements may have gone into a quantizer or a kernel, which would not follow it.

use std::collections::HashSet;
use std::ops::Range;

use bitgrad_autograd::Tensor;

use super::view::{Kind, View};
use super::writer::{Origin, Taken, Writer};
use crate::graph::{Binary, Call, Graph, Math, Movement, Node, Op, Unary, Value};
use crate::passes;

impl Writer {
    /// Lets a stored constant train, if `is_parameter` holds for its floats.
    pub fn offer_parameter(&self, x: &View, is_parameter: impl FnOnce(&Tensor) -> bool) {
        let stored = self.stored(x.value).filter(|_| x.kind == Kind::Float);
        let is_parameter = stored.is_some_and(|tensor| is_parameter(&tensor));
        self.facts(x.value, |facts| facts.is_parameter = is_parameter);
    }

    /// The several elements of a stored constant, in any order, without their counting as read.
    pub(super) fn glimpse(&self, value: Value) -> Option<Tensor> {
        let source = match self.producer(value) {
            Some((Op::Movement(Movement::Arrange(_)), operands)) => operands[0],
            _ => value,
        };
        self.stored(source).filter(|tensor| tensor.size() > 1)
    }

    /// For each value, whether it is a parameter that can train, or a constant that follows from one.
    pub(super) fn learned(&self, graph: &Graph, needed: &[bool]) -> Vec<bool> {
        let (mut has_gradient, mut has_flat_use) = (vec![false; needed.len()], HashSet::new());
        graph.outputs.iter().for_each(|output| has_gradient[output.value] = true);
        for (value, call) in graph.calls().rev().filter(|&(value, _)| needed[value]) {
            let sloped = if has_gradient[value] { sloped(graph, call) } else { 0..0 };
            for (at, &operand) in call.operands.iter().enumerate() {
                if sloped.contains(&at) {
                    has_gradient[operand] = true;
                } else {
                    has_flat_use.insert(operand);
                }
            }
        }
        // The readers of equal elements are not tied, so one without a gradient would fall behind.
        let is_uniform = |all: Tensor| all.to_vec::<f32>().windows(2).all(|two| two[0] == two[1]);
        let trains = |value| {
            has_gradient[value]
                && self.facts(value, |facts| facts.is_parameter && !facts.is_read)
                && !(has_flat_use.contains(&value) && self.stored(value).is_some_and(is_uniform))
        };
        let mut learned: Vec<_> = (0..needed.len()).map(trains).collect();
        for (value, call) in graph.calls() {
            learned[value] = self.origin(value) == Origin::Constants
                && call.operands.iter().any(|&operand| learned[operand]);
        }
        learned
    }

    /// Puts a layer between each stored constant that is `learned` and each call that reads it.
    /// Those of one constant are then tied like any other weights.
    pub(super) fn insert_parameters(&self, graph: &mut Graph, learned: &[bool]) -> Vec<Taken> {
        let (needed, first) = (passes::needed(graph), graph.inputs.len());
        let (mut numbers, mut taken): (Vec<_>, _) = ((0..first).collect(), Vec::new());
        for mut node in std::mem::take(&mut graph.nodes) {
            if let Node::Call(call) = &mut node {
                for operand in &mut call.operands {
                    let source = std::mem::replace(operand, numbers[*operand]);
                    if needed[numbers.len()]
                        && learned[source]
                        && let Node::Constant(value) = &graph.nodes[*operand - first]
                    {
                        let (layer, operands) = (graph.layers.len(), vec![*operand]);
                        let reader = &graph.layers[call.layer].name;
                        graph.layers.push(self.parameter(reader, source, value.clone()));
                        taken.push((layer, 0, source));
                        *operand = graph.push(Node::Call(Call { layer, operands, training: None }));
                    }
                }
            }
            numbers.push(graph.push(node));
        }
        graph.outputs.iter_mut().for_each(|output| output.value = numbers[output.value]);
        taken
    }
}

/// The places of the operands to which a call passes a gradient.
fn sloped(graph: &Graph, call: &Call) -> Range<usize> {
    use Binary::{Equal, FloorDivide, Greater, GreaterEqual, Less, LessEqual, NotEqual};
    match graph.op(call) {
        Op::Math(Math::Binary(Binary::StraightThrough) | Math::Select) => 1..call.operands.len(),
        Op::Math(Math::Cast(dtype)) if !dtype.is_float() => 0..0,
        Op::Math(
            Math::Binary(
                Equal | NotEqual | Less | LessEqual | Greater | GreaterEqual | FloorDivide,
            )
            | Math::Unary(Unary::Round | Unary::Floor | Unary::Ceil | Unary::Sign)
            | Math::ArgMax { .. }
            | Math::ArgSort { .. }
            | Math::Size(_)
            | Math::Shape,
        )
        | Op::Movement(Movement::StopGradient)
        | Op::Embedding { .. } => 0..0,
        Op::Movement(Movement::Stack(_)) => 0..call.operands.len(),
        Op::Movement(_) => 0..1,
        _ => 0..call.operands.len(),
    }
}
