//! Making the variables and the network of a model that has been read.

use std::collections::HashSet;
use std::sync::Arc;

use bitgrad_autograd::{Error, ErrorKind, Result, Role, Tensor, TensorSpec, Vars, internal};
use bitgrad_cpu::Buffer;
use bitgrad_ir::Type;
use bitgrad_layers::Network;

use crate::config::{Input, Model};
use crate::file::Budget;
use crate::leaf::{Built, Kind, Site};
use crate::levels::Levels;
use crate::program::{self, Flat, Instruction, Node};
use crate::weights::Weights;
use crate::{Import, Imported, Weight, damaged, margins};

/// Stands for a size that the file leaves open, in the trace that finds the ranks.
const OPEN_SIZE: usize = 224;

pub(crate) fn assemble(
    settings: &Import,
    model: &Model,
    saved: &Weights,
    vars: &mut Vars,
) -> Result<Imported> {
    let mut flat = Flat::new(model, settings.max_layers)?;
    let names = match &settings.output_layers[..] {
        [] => model.interface.outputs.clone(),
        layers => flat.cut(model, layers)?,
    };
    let margins = margins::absorb(&mut flat, model);
    let specs = specs(&model.interface.inputs, &settings.input_shapes)?;
    let is_open = specs.iter().any(|spec| spec.shape()[1..].contains(&None));
    let probes = probes(&model.interface.inputs, &specs, settings.max_bytes)?;

    let levels = flat.input_levels(model);
    let mut assembly = Assembly { scope: &settings.scope, model, saved, vars, weights: Vec::new() };
    let (mut built, mut instructions) = (vec![None; model.leaves.len()], Vec::new());
    for node in &flat.nodes {
        let (id, arguments, training) = match node {
            Node::Call { leaf, arguments, training } => (*leaf, arguments.clone(), *training),
            Node::Constant(value) => {
                let value = value.clone();
                let function =
                    Built::function(move |cx, _| internal::constant(cx, &value)).function;
                instructions.push(Instruction {
                    path: String::new(),
                    function,
                    arguments: Vec::new(),
                    is_penalty: false,
                });
                continue;
            }
        };
        let (path, kind) = (assembly.path(id), model.leaves[id].1.kind);
        let Built { function, in_inference } = match &mut built[id] {
            Some(built) => built,
            empty => {
                let shape = match kind {
                    Kind::Positional => {
                        program::shapes(assembly.vars, &instructions, &probes, &arguments)?.concat()
                    }
                    _ => Vec::new(),
                };
                empty.insert(assembly.make(id, levels[id], margins[id].as_deref(), &shape)?)
            }
        };
        let function = match (training, in_inference) {
            (Some(false), Some(in_inference)) => in_inference.clone(),
            (Some(true), Some(_)) => {
                let message = format!(
                    "`{path}` is called with `training=True`, and would train in prediction too"
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            _ => function.clone(),
        };
        instructions.push(Instruction {
            path,
            function,
            arguments,
            is_penalty: kind == Kind::Penalty,
        });
    }

    let shapes = match program::shapes(assembly.vars, &instructions, &probes, &flat.outputs) {
        Err(_) if is_open => Vec::new(),
        shapes => shapes?,
    };
    let instructions: Arc<[Instruction]> = instructions.into();
    let names = output_names(&names, flat.outputs.len());
    let fixed = assembly.weights.iter().filter(|weight| !weight.trainable);
    let fixed: Arc<[_]> = fixed.map(|weight| weight.var.clone()).collect();
    let network = |keeps_sigmoid: bool| {
        let (mut outputs, mut softmaxes) = (flat.outputs.clone(), Vec::new());
        for (at, output) in outputs.iter_mut().enumerate() {
            let is_last = |axis| {
                axis == -1 || shapes.get(at).is_some_and(|shape| axis == shape.len() as i32 - 1)
            };
            match flat.producer(model, *output).map(|(leaf, input)| (leaf.kind, input)) {
                Some((Kind::Softmax(axis), logits)) if is_last(axis) => {
                    softmaxes.push(&names[at]);
                    *output = logits;
                }
                Some((Kind::Sigmoid, logits)) if !keeps_sigmoid => *output = logits,
                _ => {}
            }
        }
        let (instructions, fixed) = (instructions.clone(), fixed.clone());
        let network = Network::new_variadic(specs.clone(), names.clone(), move |cx, inputs| {
            let outputs = program::run(cx, &instructions, inputs, &outputs);
            internal::leave_untrained(cx, &fixed);
            outputs
        });
        softmaxes.into_iter().fold(network, |network, name| network.with_softmax(name))
    };
    Ok(Imported {
        network: network(true),
        without_sigmoid: network(false),
        weights: assembly.weights,
    })
}

struct Assembly<'a> {
    scope: &'a str,
    model: &'a Model,
    saved: &'a Weights,
    vars: &'a mut Vars,
    weights: Vec<Weight>,
}

impl Assembly<'_> {
    fn path(&self, id: usize) -> String {
        let path = &self.model.leaves[id].0.path;
        if self.scope.is_empty() { path.clone() } else { format!("{}/{path}", self.scope) }
    }

    /// Makes a leaf's variables, and gives them the file's values.
    fn make(
        &mut self,
        id: usize,
        levels: Option<Levels>,
        margins: Option<&[(usize, usize)]>,
        shape: &[usize],
    ) -> Result<Built> {
        let ((place, leaf), path) = (&self.model.leaves[id], self.path(id));
        let values: Vec<_> = self.saved[id].iter().map(|(_, value)| value.clone()).collect();
        let mut paths = leaf.weights.iter().map(|(role, _)| format!("{path}/{role}"));
        if let Some(taken) = paths.rfind(|path| self.vars.find(path).is_some()) {
            let message =
                format!("the path `{taken}` is taken; give the model its own with `Import::scope`");
            return Err(Error::new(ErrorKind::Usage, message));
        }
        let built =
            (leaf.make)(self.vars.scope(&path), &Site { weights: &values, levels, margins, shape });
        let built = built.map_err(|error| error.context(format_args!("`{path}`")))?;
        self.vars.check()?;
        for ((role, _), (name, value)) in leaf.weights.iter().zip(&self.saved[id]) {
            let var = self
                .vars
                .find(&format!("{path}/{role}"))
                .expect("a leaf makes the weights that it lists");
            self.vars.set(&var, value)?;
            let trainable = var.role() == Role::Param && !place.in_frozen_model;
            self.weights.push(Weight {
                var,
                layer: place.name.clone(),
                name: name.clone(),
                trainable,
            });
        }
        Ok(built)
    }
}

fn specs(inputs: &[Input], given: &[Vec<usize>]) -> Result<Vec<TensorSpec>> {
    let misuse = |message| Error::new(ErrorKind::Usage, message);
    if given.len() > inputs.len() {
        return Err(misuse(format!(
            "{} input shapes were given for {} inputs",
            given.len(),
            inputs.len()
        )));
    }
    let spec = |(at, Input { name, dtype, shape }): (usize, &Input)| {
        let saved = shape.as_ref().and_then(|shape| shape.get(1..));
        let saved = saved.map(|sample| TensorSpec::new(*dtype, [&[None], sample].concat()));
        let spec = match (saved, given.get(at).map(|sample| TensorSpec::batch_of(*dtype, sample))) {
            (None, None) => {
                return Err(misuse(format!(
                    "the file has no shape for the input {name:?}; give it with `input_shape`"
                )));
            }
            (Some(saved), Some(given)) if !fits(saved.shape(), given.shape()) => {
                return Err(Error::new(
                    ErrorKind::Shape,
                    format!("the input {name:?} is {saved}, not {given}"),
                ));
            }
            (_, Some(spec)) | (Some(spec), None) => spec,
        };
        Ok(spec.named(name))
    };
    inputs.iter().enumerate().map(spec).collect()
}

fn fits(saved: &[Option<usize>], given: &[Option<usize>]) -> bool {
    saved.len() == given.len()
        && saved.iter().zip(given).all(|(saved, given)| saved.is_none() || saved == given)
}

/// A batch to trace with. Its pages are never touched.
fn probes(inputs: &[Input], specs: &[TensorSpec], max_bytes: u64) -> Result<Vec<Tensor>> {
    let batch = inputs.iter().find_map(|input| *input.shape.as_ref()?.first()?).unwrap_or(1);
    let budget = Budget::new(max_bytes);
    let probe = |spec: &TensorSpec| {
        let sample = spec.shape()[1..].iter().map(|size| size.unwrap_or(OPEN_SIZE));
        let ty = Type::new(spec.dtype(), &[batch].into_iter().chain(sample).collect::<Vec<_>>())
            .map_err(damaged)?;
        budget.spend(ty.bytes() as u64, &format!("the input {ty}"))?;
        Ok(internal::from_buffer(ty, Buffer::zeroed(ty.bytes())?))
    };
    specs.iter().map(probe).collect()
}

/// As in Keras, several outputs of one layer are `name`, `name_1` and so on.
fn output_names(saved: &[String], count: usize) -> Vec<String> {
    let mut taken = HashSet::new();
    let unique = |name: &String| {
        let mut candidates =
            [name.clone()].into_iter().chain((1..).map(|number| format!("{name}_{number}")));
        candidates
            .find(|candidate| taken.insert(candidate.clone()))
            .expect("there is no end to the numbers")
    };
    saved.iter().cycle().take(count).map(unique).collect()
}
