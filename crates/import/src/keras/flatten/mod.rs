//! Writes a tree out as one graph, with nested models at each of their uses.

mod masks;
mod writer;

use bitgrad_autograd::{Error, Result};
use bitgrad_layers::layers::Merge;

use super::layers::fit_channels;
use super::tree::{ChildCall, Functional, Keywords, Model, Part, Source, Wiring};
use super::weights::{self, Weights};
use crate::graph::{
    Attention, Call, Graph, Layer, Math, Movement, Node, Op, Output, Sequence, Value,
};
use crate::limits::damaged;
use masks::Prepared;
use writer::{Signal, Writer};

pub(super) fn graph(model: Model, weights: Weights, max_layers: usize) -> Result<Graph> {
    let weight_order = weights::order(&model);
    let Model { root, leaves, interface } = model;
    let mut graph = Graph { inputs: interface.inputs, weight_order, ..Graph::default() };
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
    let inputs = (0..graph.inputs.len()).map(Signal::from).collect();
    let mut flat = Flat { graph, calls_left: max_layers };
    let results =
        flat.call(&root, inputs, Keywords::default(), Context { training: None, depth: 0 })?;
    flat.note_masks(&results);
    // A Sequential model has one name for all the results of its last layer.
    let outputs = interface.outputs.into_iter().cycle().zip(results);
    Ok(Graph {
        outputs: outputs.map(|(name, Signal { value, .. })| Output { name, value }).collect(),
        ..flat.graph
    })
}

struct Flat {
    graph: Graph,
    calls_left: usize,
}

/// What a call passes on to those within it.
#[derive(Clone, Copy)]
struct Context {
    training: Option<bool>,
    depth: usize,
}

impl Flat {
    fn call(
        &mut self,
        part: &Part,
        inputs: Vec<Signal>,
        keywords: Keywords<Signal>,
        outer: Context,
    ) -> Result<Vec<Signal>> {
        // Shared models can nest deeper than the JSON does.
        const MAX_DEPTH: usize = 128;
        // The layer inside it is counted.
        let is_wrapper = matches!(part.wiring, Wiring::Masked(_));
        let cost = if is_wrapper { 0 } else { inputs.len().max(1) };
        let left = self.calls_left.checked_sub(cost).filter(|_| outer.depth < MAX_DEPTH);
        self.calls_left = left.ok_or_else(|| {
            damaged(format!(
                "the model is past the limit on layers (`max_layers`), or nests over \
                 {MAX_DEPTH} deep"
            ))
        })?;
        let context = Context {
            training: keywords.training.or(outer.training),
            depth: outer.depth + usize::from(!is_wrapper),
        };
        let mut inputs = inputs;
        let Some(first) = inputs.first_mut() else { return Err(miscounted(part, 0)) };
        first.mask = keywords.mask.map(|mask| mask.value).or(first.mask);
        match &part.wiring {
            &Wiring::Leaf(layer) => {
                let (op, training) = (&self.graph.layers[layer].op, context.training);
                let (is_penalty, fits) = (op.is_penalty(), op.arity().contains(&inputs.len()));
                let mut call =
                    |operands| self.graph.push(Node::Call(Call { layer, operands, training }));
                if is_penalty {
                    inputs.iter().for_each(|input| _ = call(vec![input.value]));
                    return Ok(inputs);
                }
                if !fits {
                    return Err(miscounted(part, inputs.len()));
                }
                Ok(vec![call(inputs.iter().map(|input| input.value).collect()).into()])
            }
            Wiring::Chain => {
                let mut children = part.children.iter();
                children.try_fold(inputs, |inputs, next| self.child(part, next, inputs, context))
            }
            Wiring::Fan => {
                let branches = part.children.iter();
                let outputs = branches.map(|next| self.child(part, next, inputs.clone(), context));
                Ok(outputs.collect::<Result<Vec<_>>>()?.concat())
            }
            &Wiring::Masked(rule) => {
                let mut results =
                    match masks::prepared(&mut self.writer(part, context), rule, &inputs) {
                        Prepared::Inputs(inputs) => {
                            self.child(part, &part.children[0], inputs, context)?
                        }
                        Prepared::Result(result) => return Ok(vec![result]),
                    };
                if let Some(first) = results.first_mut() {
                    first.mask = masks::of_result(&mut self.writer(part, context), rule, &inputs);
                }
                Ok(results)
            }
            Wiring::EachStep => self.each_step(part, &inputs, context),
            Wiring::Model(shapes) => {
                // The outermost model's inputs have its shapes.
                for (input, shape) in inputs.iter_mut().zip(shapes).filter(|_| outer.depth > 0) {
                    input.value = fitted(&mut self.writer(part, context), input.value, shape);
                }
                self.child(part, &part.children[0], inputs, context)
            }
            Wiring::Functional(model) => self.functional(part, model, inputs, context),
            &Wiring::Bidirectional { merge, sequences } => {
                self.bidirectional(part, merge, sequences, &inputs, context)
            }
            Wiring::Attention(op) => self.attention(part, op, &inputs, keywords, context),
        }
    }

    fn writer<'a>(&'a mut self, part: &'a Part, context: Context) -> Writer<'a> {
        Writer { graph: &mut self.graph, part, training: context.training }
    }

    fn child(
        &mut self,
        part: &Part,
        child: &Part,
        inputs: Vec<Signal>,
        context: Context,
    ) -> Result<Vec<Signal>> {
        let results = self.call(child, inputs, Keywords::default(), context)?;
        self.label(part, child, &results);
        Ok(results)
    }

    fn label(&mut self, part: &Part, child: &Part, results: &[Signal]) {
        // The pieces of a layer have its name.
        if child.name != part.name {
            let values = results.iter().map(|result| result.value).collect();
            self.graph.labels.push((child.name.clone(), values));
            self.note_masks(results);
        }
    }

    fn note_masks(&mut self, results: &[Signal]) {
        for &Signal { value, mask } in results {
            match mask {
                Some(mask) => self.graph.masks.insert(value, mask),
                None => self.graph.masks.remove(&value),
            };
        }
    }

    fn functional(
        &mut self,
        part: &Part,
        model: &Functional,
        inputs: Vec<Signal>,
        context: Context,
    ) -> Result<Vec<Signal>> {
        if model.inputs != inputs.len() {
            return Err(miscounted(part, inputs.len()));
        }
        let mut results: Vec<_> = inputs.into_iter().map(|input| vec![input]).collect();
        for ChildCall { child, arguments, keywords } in &model.calls {
            let arguments = self.signals(arguments, &results)?;
            let keywords = keywords.try_map(|source| self.signal(source, &results))?;
            let outputs = self.call(&part.children[*child], arguments, keywords, context)?;
            self.label(part, &part.children[*child], &outputs);
            results.push(outputs);
        }
        self.signals(&model.outputs, &results)
    }

    /// Runs the child with the time axis folded into the batch axis.
    fn each_step(
        &mut self,
        part: &Part,
        inputs: &[Signal],
        context: Context,
    ) -> Result<Vec<Signal>> {
        let &[Signal { value: x, mask }] = inputs else {
            return Err(miscounted(part, inputs.len()));
        };
        let mut writer = self.writer(part, context);
        let mut fold = |value| writer.apply(Movement::FoldTime, [value]);
        let folded = Signal { value: fold(x), mask: mask.map(fold) };
        let results = self.child(part, &part.children[0], vec![folded], context)?;
        let mut writer = self.writer(part, context);
        let unfolded = |result: Signal| {
            let mut unfold = |value| writer.apply(Movement::UnfoldTime, [value, x]);
            let (value, own) = (unfold(result.value), result.mask.map(unfold));
            Signal { value, mask: own.or_else(|| Some(masks::any_in_step(&mut writer, mask?))) }
        };
        Ok(results.into_iter().map(unfolded).collect())
    }

    fn bidirectional(
        &mut self,
        part: &Part,
        merge: Option<Merge>,
        sequences: bool,
        inputs: &[Signal],
        context: Context,
    ) -> Result<Vec<Signal>> {
        let (x, first) = (inputs[0], &inputs[1..]);
        let (mut outputs, mut states) = (Vec::new(), Vec::new());
        for (layer, first) in
            part.children.iter().zip(<[_; 2]>::from(first.split_at(first.len() / 2)))
        {
            let results = self.call(layer, [&[x], first].concat(), Keywords::default(), context)?;
            outputs.push(results[0].value);
            states.extend(&results[1..]);
        }
        let mut writer = self.writer(part, context);
        if sequences {
            outputs[1] = writer.apply(Movement::Reverse(vec![1]), [outputs[1]]);
        }
        if let Some(merge) = merge {
            outputs = vec![writer.apply(Math::Merge(merge), outputs)];
        }
        let mask = x.mask.filter(|_| sequences);
        Ok(outputs.into_iter().map(|value| Signal { value, mask }).chain(states).collect())
    }

    fn attention(
        &mut self,
        part: &Part,
        op: &Attention,
        inputs: &[Signal],
        keywords: Keywords<Signal>,
        context: Context,
    ) -> Result<Vec<Signal>> {
        let (&[query], Some(value)) = (inputs, keywords.value) else {
            return Err(damaged(format!("{:?} needs one query and one value", part.name)));
        };
        let key = keywords.key.unwrap_or(value);
        let mut operands = Vec::new();
        for (projection, input) in part.children.iter().zip([query, key, value]) {
            operands.push(self.child(part, projection, vec![input], context)?[0].value);
        }
        let mut writer = self.writer(part, context);
        let of_keys = masks::all(&mut writer, value.mask.into_iter().chain(key.mask));
        let of_pairs = keywords.attention_mask.map(|mask| mask.value);
        operands.extend([query.mask, of_keys, of_pairs].map(|mask| writer.operand(mask)));
        let mut attend = |gives_weights| -> Signal {
            let op = Attention { causal: keywords.use_causal_mask, gives_weights, ..op.clone() };
            writer.apply(Op::Sequence(Sequence::Attention(op)), operands.clone()).into()
        };
        let (heads, scores) =
            (attend(false), keywords.return_attention_scores.then(|| attend(true)));
        let output = self.child(part, &part.children[3], vec![heads], context)?[0].value;
        let results = [Signal { value: output, mask: query.mask }].into_iter().chain(scores);
        self.child(part, &part.children[4], results.collect(), context)
    }

    fn signals(&mut self, sources: &[Source], results: &[Vec<Signal>]) -> Result<Vec<Signal>> {
        sources.iter().map(|source| self.signal(source, results)).collect()
    }

    fn signal(&mut self, source: &Source, results: &[Vec<Signal>]) -> Result<Signal> {
        match *source {
            Source::Constant(ref value) => {
                Ok(self.graph.push(Node::Constant(value.clone())).into())
            }
            Source::Result(result, tensor) => {
                results[result].get(tensor).copied().ok_or_else(|| {
                    damaged(format!(
                        "the model uses output {tensor} of a layer that has {}",
                        results[result].len()
                    ))
                })
            }
        }
    }
}

fn miscounted(part: &Part, count: usize) -> Error {
    damaged(format!("{:?} cannot take {count} inputs", part.name))
}

/// `x`, with the last axis of size 1 that Keras adds or drops for a model that takes `shape`.
fn fitted(writer: &mut Writer, x: Value, shape: &Option<Vec<Option<usize>>>) -> Value {
    // A convolution must be able to see the padding in front of it, whose rank is plain.
    let rank = match writer.graph.producer(x) {
        Some((Op::Movement(Movement::ZeroPad(borders)), _)) => Some(borders.len() + 2),
        Some((Op::Movement(Movement::Pad { borders, .. }), _)) => Some(borders.len()),
        _ => None,
    };
    match shape {
        Some(shape) if rank != Some(shape.len()) => {
            let may_add = shape.last() == Some(&Some(1));
            writer.apply(Movement::FitRank { rank: shape.len(), may_add }, [x])
        }
        _ => x,
    }
}
