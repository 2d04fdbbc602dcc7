//! Numbers a lowered model's values and terms as the file does.

use bitgrad_runtime::internal::{Cache, Description, Node, Size, State, Term};

use crate::axes::Axes;
use crate::constants::{Provision, provisions, store};
use crate::data::Data;
use crate::layers::Layers;
use crate::lowered::{Id, Lowered};
use crate::probing::Ranges;

/// The file's description and data.
pub(crate) fn describe(
    lowered: &Lowered,
    (axes, ranges): (&Axes, Ranges),
    output_names: &[String],
) -> (Description, Data) {
    let (values, layers) = (&lowered.values, Layers::new(lowered, &lowered.trace));
    let mut description = Description {
        fixed_batch: axes.fixed_batch.unwrap_or(0),
        inputs: axes.inputs.clone(),
        axes: ranges.axes,
        size_reads: ranges.size_reads,
        layers: layers.rows,
        ..Description::default()
    };
    let provisions = provisions(lowered, &lowered.trace);
    let (caches, states): (Vec<_>, Vec<_>) =
        lowered.ports.iter().partition(|port| port.carried.cache_axis.is_some());

    let mut order: Vec<Id> = (0..axes.inputs.len()).collect();
    order.extend(states.iter().map(|state| state.current));
    order.extend(caches.iter().flat_map(|cache| [cache.current, cache.companion]));
    let mut data = Data::default();
    for (id, value) in values.iter().enumerate() {
        if let (Provision::Stored(encoding), Some(tensor)) = (provisions[id], &value.data) {
            description.constants.push(store(tensor, encoding, &mut data));
            order.push(id);
        }
    }
    for (id, value) in values.iter().enumerate() {
        if let (Provision::Computed, Some(of_size)) = (provisions[id], value.of_size) {
            description.size_values.push(of_size);
            order.push(id);
        }
    }
    let mut nodes: Vec<_> = lowered.nodes.iter().zip(&layers.of_node).collect();
    nodes.retain(|(node, _)| node.results.iter().any(|&id| provisions[id] == Provision::Computed));
    order.extend(nodes.iter().flat_map(|(node, _)| &node.results));
    let mut numbers = vec![0; values.len()];
    // A result that is stored as well keeps the number of its constant.
    order.iter().enumerate().rev().for_each(|(number, &id)| numbers[id] = number);

    for (node, &layer) in nodes {
        let operands = node.operands.iter().map(|&operand| numbers[operand]).collect();
        let attributes = node.attributes.clone();
        description.nodes.push(Node { tag: node.tag, attributes, operands, layer });
    }
    for (name, &output) in output_names.iter().zip(&lowered.outputs) {
        description.outputs.push((name.clone(), numbers[output]));
        if !axes.names.is_empty() {
            description.output_shapes.push(values[output].shape[1..].to_vec());
        }
    }
    for port in &lowered.ports {
        let (name, own) = (port.carried.name.clone(), &values[port.current]);
        let (dtype, shape, next) = (own.ty.dtype, own.shape.clone(), numbers[port.next]);
        let initial = numbers[port.companion];
        match port.carried.cache_axis {
            Some(axis) => description.caches.push(Cache { name, dtype, shape, axis, rows: next }),
            None => description.states.push(State { name, dtype, shape, initial, next }),
        }
    }
    keep_used_terms(&mut description, &lowered.symbols.terms);
    (description, data)
}

/// The search for expressions leaves many terms that nothing reads.
fn keep_used_terms(description: &mut Description, terms: &[Term]) {
    let first = 1 + description.axes.len();
    let mut is_used = vec![false; first + terms.len()];
    let mark = |is_used: &mut [bool], size: Size| {
        if let Size::Open(symbol) = size {
            is_used[symbol] = true;
        }
    };
    description.sizes_mut().for_each(|size| mark(&mut is_used, *size));
    for (position, term) in terms.iter().enumerate().rev() {
        if is_used[first + position] {
            [term.left, term.right].into_iter().for_each(|size| mark(&mut is_used, size));
        }
    }
    let mut numbers: Vec<usize> = (0..is_used.len()).collect();
    for (position, &term) in terms.iter().enumerate().filter(|(at, _)| is_used[first + at]) {
        numbers[first + position] = first + description.terms.len();
        description.terms.push(term);
    }
    for size in description.sizes_mut() {
        if let Size::Open(symbol) = size {
            *symbol = numbers[*symbol];
        }
    }
}
