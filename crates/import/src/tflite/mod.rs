//! Reads TensorFlow Lite models, with Larq Compute Engine's ops.
//!
//! `file` parses one, and `ops` writes each of its operators into the graph through a `site`.
//! Whatever cannot be imported is noted on the way, so that one error names it all.

mod constants;
mod file;
mod integer;
mod names;
mod ops;
mod refusals;
mod site;
mod sparse;

use std::path::Path;

use bitgrad_autograd::{Error, ErrorKind, Result};

use file::{File, Id};
use names::Names;
use refusals::Refusals;
use site::{Draft, Site};

use crate::graph::{Graph, Input, Output};
use crate::limits::{Limits, read_file};

/// With `output_layers`, only the ops in front of those are read, so those behind may be unknown.
pub(crate) fn read(
    path: &Path,
    limits: Limits,
    input_shapes: &[Vec<usize>],
    output_layers: &[String],
) -> Result<Graph> {
    let bytes = read_file(path, limits.max_bytes)?;
    let file = File::parse(&bytes, limits.max_layers)?;

    let names = Names::of(&file);
    let ends: Option<Vec<Id>> = output_layers.iter().map(|name| names.tensor(name)).collect();
    let ends = ends.ok_or_else(|| names.unknown(output_layers))?;
    let wanted: Vec<(&String, Id)> = match output_layers {
        [] => file.outputs.iter().map(|port| (&port.name, port.tensor)).collect(),
        _ => output_layers.iter().zip(ends).collect(),
    };
    let (mut draft, mut refusals) = (Draft::new(&file, limits), Refusals::default());
    for port in &file.inputs {
        refusals.note(&format!("the input `{}`", port.name), None, draft.take_input(port))?;
    }
    for at in needed(&file, wanted.iter().map(|(_, id)| *id)) {
        let (operator, name) = (&file.operators[at], names.of_operator(at));
        let mut site = Site::new(&mut draft, operator, name);
        let outcome = ops::write(&mut site);
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
            site.give_up();
        }
        refusals.note(&operator.name, Some(name), outcome)?;
    }
    for (name, id) in wanted {
        let outcome = draft.give_output(name, id, output_layers.is_empty()).map(|value| {
            draft.graph.outputs.push(Output { name: name.clone(), value });
            // A layer that is named twice is still called once.
            if draft.graph.labels.iter().take(output_layers.len()).all(|(own, _)| **own != **name) {
                draft.graph.labels.push((name.as_str().into(), vec![value]));
            }
        });
        refusals.note(&format!("the output `{name}`"), None, outcome)?;
    }
    refusals.finish()?;
    if draft.graph.has_fixed_batch {
        draft.graph.inputs.iter_mut().zip(input_shapes).try_for_each(set_sizes)?;
    }
    Ok(draft.graph)
}

/// Puts the given shape of one sample behind an input's fixed batch.
fn set_sizes((input, given): (&mut Input, &Vec<usize>)) -> Result<()> {
    let sample = input.shape.as_mut().and_then(|shape| shape.get_mut(1..)).unwrap_or_default();
    let fits = |(own, &size): (&Option<usize>, &usize)| own.is_none_or(|own| own == size);
    if sample.len() != given.len() || !sample.iter().zip(given).all(fits) {
        let message = format!("the input {:?} cannot take samples of {given:?}", input.name);
        return Err(Error::new(ErrorKind::Shape, message));
    }
    sample.iter_mut().zip(given).for_each(|(own, &size)| *own = Some(size));
    Ok(())
}

/// The operators that lead to these tensors, in order.
fn needed(file: &File, wanted: impl Iterator<Item = Id>) -> Vec<usize> {
    let (mut is_needed, mut operators) = (vec![false; file.tensors.len()], Vec::new());
    wanted.for_each(|id| is_needed[id] = true);
    for (at, operator) in file.operators.iter().enumerate().rev() {
        if operator.outputs.iter().any(|&id| is_needed[id]) {
            operator.inputs.iter().flatten().for_each(|&id| is_needed[id] = true);
            operators.push(at);
        }
    }
    operators.reverse();
    operators
}
