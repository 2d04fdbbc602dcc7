//! Makes the variables and the network of a graph.

mod attention;
mod custom;
#[cfg(any(feature = "onnx", feature = "tflite"))]
mod evaluate;
mod inputs;
mod layer;
mod lengths;
mod math;
mod movement;
mod norm;
mod program;
mod resize;
mod scan;
mod sequence;
mod ties;
mod transformer;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bitgrad_autograd::internal::{Bounds, Extents};
use bitgrad_autograd::{Error, ErrorKind, Result, Role, Tensor, Vars, internal};
use bitgrad_layers::Network;
use bitgrad_layers::layers::Activation;

use crate::graph::{Call, Graph, Layer, Math, Node, Op, Output};
use crate::imported::{Imported, Weight};
#[cfg(any(feature = "onnx", feature = "tflite"))]
pub(crate) use evaluate::evaluate;
use layer::Built;
use program::{Function, Instruction};
use ties::Ties;

/// Puts the variables below `scope`. `input_shapes` has one sample's shape for the first inputs.
pub(crate) fn build(
    graph: &Graph,
    vars: &mut Vars,
    scope: &str,
    input_shapes: &[Vec<usize>],
    max_bytes: u64,
) -> Result<Imported> {
    let specs = inputs::specs(graph, input_shapes)?;
    let probes = inputs::probes(graph, &specs, max_bytes)?;
    let (built, program, weights) = (vec![None; graph.layers.len()], Vec::new(), Vec::new());
    let ties = Ties::new(graph);
    let mut builder = Builder { graph, vars, scope, probes, built, program, ties, weights };
    for node in &graph.nodes {
        let instruction = match node {
            Node::Constant(value) => {
                constant(value.clone(), graph.keeps_dtypes || !value.dtype().is_float())
            }
            Node::Call(call) => builder.call(call)?,
        };
        builder.program.push(instruction);
    }
    let Builder { vars, probes, program, mut weights, .. } = builder;
    let ranks: HashMap<_, _> = graph.weight_order.iter().zip(0usize..).collect();
    weights.sort_by_key(|(slot, _)| ranks.get(slot));
    let weights: Vec<_> = weights.into_iter().map(|(_, weight)| weight).collect();

    let outputs: Vec<_> = graph.outputs.iter().map(|output| output.value).collect();
    let is_open = specs.iter().any(|spec| spec.shape().iter().skip(1).any(Option::is_none));
    let shapes = match program::shapes(vars, &program, &probes, &outputs) {
        Err(_) if is_open => Vec::new(),
        shapes => shapes?,
    };
    let (program, names) = (Arc::<[Instruction]>::from(program), distinct_names(&graph.outputs));
    let fixed = weights.iter().filter(|weight| !weight.trainable);
    let fixed: Arc<[_]> = fixed.map(|weight| weight.var.clone()).collect();
    let keeps_dtypes = graph.keeps_dtypes;
    let masks: Vec<_> = outputs.iter().map(|value| graph.masks.get(value).copied()).collect();
    // A final activation stays out of what a loss takes.
    let network = |keeps_sigmoid: bool| {
        let (mut outputs, mut softmaxes) = (outputs.clone(), Vec::new());
        let mut are_logits = vec![false; outputs.len()];
        for (at, output) in outputs.iter_mut().enumerate() {
            let is_last = |axis| {
                axis == -1 || shapes.get(at).is_some_and(|shape| axis == shape.len() as i32 - 1)
            };
            match graph.producer(*output) {
                Some((&Op::Math(Math::Softmax(axis)), logits)) if is_last(axis) => {
                    softmaxes.push(&names[at]);
                    are_logits[at] = true;
                    *output = logits;
                }
                Some((Op::Math(Math::Activation(Activation::Sigmoid)), logits))
                    if !keeps_sigmoid =>
                {
                    *output = logits;
                }
                _ => {}
            }
        }
        let (program, fixed, masks) = (program.clone(), fixed.clone(), masks.clone());
        let network = Network::new_variadic(specs.clone(), names.clone(), move |cx, inputs| {
            // Only a loss reads the masks.
            let masks = if internal::is_exporting(cx) { &[] } else { &masks[..] };
            let wanted: Vec<_> = outputs.iter().chain(masks.iter().flatten()).copied().collect();
            let mut results =
                program::run(cx, &program, &inputs::as_taken(inputs, keeps_dtypes), &wanted);
            internal::leave_untrained(cx, &fixed);
            let mut computed = results.split_off(outputs.len()).into_iter();
            let finished = |(at, output): (usize, Tensor)| {
                // The file says that these go into a softmax, even if they have come out of one.
                let plain = Bounds { source: None, ..internal::bounds(&output) };
                let output =
                    if are_logits[at] { internal::with_bounds(output, plain) } else { output };
                masked(output, masks.get(at).and_then(|mask| mask.and_then(|_| computed.next())))
            };
            results.into_iter().enumerate().map(finished).collect()
        });
        softmaxes.into_iter().fold(network, |network, name| network.with_softmax(name))
    };
    let is_sigmoid = |value| {
        matches!(graph.producer(value), Some((Op::Math(Math::Activation(Activation::Sigmoid)), _)))
    };
    let sigmoids = names.iter().zip(&outputs).filter(|(_, value)| is_sigmoid(**value));
    let sigmoids = sigmoids.map(|(name, _)| name.clone()).collect();
    Ok(Imported { network: network(true), without_sigmoid: network(false), sigmoids, weights })
}

/// An output with the mask of its rows, if it has one.
fn masked(output: Tensor, mask: Option<Tensor>) -> Tensor {
    // A softmax's mask is one of elements, and has done its work. But behind a `Concatenate`, Keras
    // counts only the rows that it leaves whole.
    match mask.filter(|mask| mask.dims() != output.dims()) {
        Some(mask) if mask.rank() == output.rank() => internal::with_mask(output, mask.min(-1)),
        Some(mask) => internal::with_mask(output, mask),
        None => output,
    }
}

struct Builder<'a> {
    graph: &'a Graph,
    vars: &'a mut Vars,
    scope: &'a str,
    probes: Vec<Tensor>,
    /// A layer is built at its first call, so one that is never called gets no variables.
    built: Vec<Option<Built>>,
    program: Vec<Instruction>,
    ties: Ties<'a>,
    /// Each with its layer, and its place there.
    weights: Vec<((usize, usize), Weight)>,
}

impl Builder<'_> {
    fn call(&mut self, call: &Call) -> Result<Instruction> {
        let layer = &self.graph.layers[call.layer];
        let joint = if self.scope.is_empty() { "" } else { "/" };
        let path = format!("{}{joint}{}", self.scope, layer.path);
        let built = match self.built[call.layer].clone() {
            Some(built) => built,
            None => self.layer(layer, &path, call)?,
        };
        self.built[call.layer] = Some(built.clone());
        let function = match (call.training, built.in_inference) {
            (Some(false), Some(in_inference)) => in_inference,
            (Some(true), Some(_)) => {
                let message = format!(
                    "`{path}` is called with `training=True`, and would train in prediction too"
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            _ => built.function,
        };
        let own = Instruction::new(path, function, call.operands.clone(), layer.op.is_penalty());
        Ok(match layer.op {
            Op::Scan(op) => scan::closed(op, own, &self.program, self.graph.inputs.len()),
            _ => own,
        })
    }

    /// Makes a layer's variables, and gives them the file's values.
    fn layer(&mut self, layer: &Layer, path: &str, call: &Call) -> Result<Built> {
        let mut input_shape = Vec::new();
        if layer::needs_input_shape(&layer.op) {
            input_shape =
                program::shapes(self.vars, &self.program, &self.probes, &call.operands)?.concat();
        }
        let paths: Vec<_> =
            layer.op.weights().iter().map(|(name, _)| format!("{path}/{name}")).collect();
        let adopts = matches!(layer.op, Op::Adopt(_));
        if let Some(taken) = paths.iter().rfind(|path| !adopts && self.vars.find(path).is_some()) {
            let message =
                format!("the path `{taken}` is taken; give the model its own with `Import::scope`");
            return Err(Error::new(ErrorKind::Usage, message));
        }
        let share =
            |(at, path): (usize, &String)| self.ties.share(self.vars, (call.layer, at), path);
        let are_tied: Vec<_> = paths.iter().enumerate().map(share).collect();
        let built = layer::build(self.vars.scope(path), layer, &input_shape);
        self.vars.check()?;
        for (at, (path, (name, value))) in paths.iter().zip(&layer.weights).enumerate() {
            let var = match (self.vars.find(path), are_tied[at]) {
                (Some(var), false) => self.vars.set(&var, value).map(|()| var)?,
                (Some(shared), true) => shared,
                (None, true) => continue,
                (None, false) => {
                    let message = format!("no layer has made `{path}`");
                    return Err(Error::new(ErrorKind::Mismatch, message));
                }
            };
            let trainable = var.role() == Role::Param && layer.trainable && !layer.frozen;
            let weight = Weight { var, layer: layer.name.clone(), name: name.clone(), trainable };
            self.weights.push(((call.layer, at), weight));
        }
        Ok(built)
    }
}

/// With `is_loose`, it is not tied to the step, so that lengths can be computed from it at once.
fn constant(value: Tensor, is_loose: bool) -> Instruction {
    let function: Function =
        Arc::new(
            move |cx, _| if is_loose { value.clone() } else { internal::constant(cx, &value) },
        );
    Instruction::new(String::new(), function, Vec::new(), false)
}

/// Several outputs of one name become `name`, `name_1` and so on, as in Keras.
fn distinct_names(outputs: &[Output]) -> Vec<String> {
    let mut taken = HashSet::new();
    let distinct = |Output { name, .. }: &Output| {
        let mut candidates =
            [name.clone()].into_iter().chain((1..).map(|number| format!("{name}_{number}")));
        candidates
            .find(|candidate| taken.insert(candidate.clone()))
            .expect("there is no end to the numbers")
    };
    outputs.iter().map(distinct).collect()
}
