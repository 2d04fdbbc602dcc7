//! Writes a tree out as one graph, with nested models at each of their uses.

use std::rc::Rc;

use bitgrad_autograd::Result;

use super::layers::fit_channels;
use super::tree::{Model, Part, Source, Wiring};
use super::weights::Weights;
use crate::graph::{Call, Graph, Layer, Node, Op, Output, Value};
use crate::limits::damaged;

pub(super) fn graph(model: Model, weights: Weights, max_layers: usize) -> Result<Graph> {
    let Model { root, leaves, interface } = model;
    let mut graph = Graph { inputs: interface.inputs, ..Graph::default() };
    for ((place, mut op), weights) in leaves.into_iter().zip(weights) {
        if let (Op::Product(settings), [(_, kernel), ..]) = (&mut op, &weights[..]) {
            fit_channels(&mut settings.shape, kernel.shape())
                .map_err(|error| error.context(format_args!("`{}`", place.path)))?;
        }
        let (trainable, frozen) = (place.trainable, place.in_frozen_model);
        graph.layers.push(Layer {
            name: place.name,
            path: place.path,
            op,
            weights,
            trainable,
            frozen,
        });
    }
    let inputs = (0..graph.inputs.len()).collect();
    let mut flat = Flat { graph, calls_left: max_layers };
    let values = flat.call(&root, inputs, None, 0)?;
    // A Sequential model has one name for all the results of its last layer.
    let outputs = interface.outputs.into_iter().cycle().zip(values);
    Ok(Graph {
        outputs: outputs.map(|(name, value)| Output { name, value }).collect(),
        ..flat.graph
    })
}

struct Flat {
    graph: Graph,
    calls_left: usize,
}

impl Flat {
    fn call(
        &mut self,
        part: &Part,
        inputs: Vec<Value>,
        training: Option<bool>,
        depth: usize,
    ) -> Result<Vec<Value>> {
        // Shared models can nest deeper than the JSON does.
        const MAX_DEPTH: usize = 128;
        let cost = inputs.len().max(1);
        let left = self.calls_left.checked_sub(cost).filter(|_| depth < MAX_DEPTH);
        self.calls_left = left.ok_or_else(|| {
            damaged(format!(
                "the model is past the limit on layers (`max_layers`), or nests over \
                 {MAX_DEPTH} deep"
            ))
        })?;
        let miscounted = || damaged(format!("{:?} cannot take {} inputs", part.name, inputs.len()));
        let child_in_mode = |flat: &mut Self, child: &Rc<Part>, inputs, training| {
            let results = flat.call(child, inputs, training, depth + 1)?;
            // The pieces of a layer have its name.
            if child.name != part.name {
                flat.graph.labels.push((child.name.clone(), results.clone()));
            }
            Ok(results)
        };
        let child = |flat: &mut Self, child, inputs| child_in_mode(flat, child, inputs, training);
        match &part.wiring {
            &Wiring::Leaf(layer) => {
                let op = &self.graph.layers[layer].op;
                if !op.arity().contains(&inputs.len()) {
                    return Err(miscounted());
                }
                let (is_penalty, operands) = (op.is_penalty(), inputs.clone());
                let result = self.graph.push(Node::Call(Call { layer, operands, training }));
                Ok(if is_penalty { inputs } else { vec![result] })
            }
            Wiring::Chain => {
                part.children.iter().try_fold(inputs, |values, next| child(self, next, values))
            }
            Wiring::Fan => {
                let outputs =
                    part.children.iter().map(|branch| child(self, branch, inputs.clone()));
                Ok(outputs.collect::<Result<Vec<_>>>()?.concat())
            }
            Wiring::Wrap => {
                let before = child(self, &part.children[0], inputs.clone())?;
                let inner = child(self, &part.children[1], before)?;
                child(self, &part.children[2], [inner, inputs].concat())
            }
            Wiring::Functional(model) if model.inputs != inputs.len() => Err(miscounted()),
            Wiring::Functional(model) => {
                let mut results: Vec<_> = inputs.into_iter().map(|input| vec![input]).collect();
                for call in &model.calls {
                    let (callee, arguments) =
                        (&part.children[call.child], self.values(&call.arguments, &results)?);
                    results.push(child_in_mode(
                        self,
                        callee,
                        arguments,
                        call.training.or(training),
                    )?);
                }
                self.values(&model.outputs, &results)
            }
        }
    }

    fn values(&mut self, sources: &[Source], results: &[Vec<Value>]) -> Result<Vec<Value>> {
        let value = |source: &Source| match *source {
            Source::Constant(ref value) => Ok(self.graph.push(Node::Constant(value.clone()))),
            Source::Result(result, tensor) => {
                results[result].get(tensor).copied().ok_or_else(|| {
                    damaged(format!(
                        "the model uses output {tensor} of a layer that has {}",
                        results[result].len()
                    ))
                })
            }
        };
        sources.iter().map(value).collect()
    }
}
