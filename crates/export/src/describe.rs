//! Numbers a lowered model's values as the file does.

use bitgrad_autograd::Result;
use bitgrad_autograd::internal::Trace;
use bitgrad_layers::Network;
use bitgrad_runtime::internal::{Description, Input, Node};

use crate::capture::sample_shape;
use crate::constants::{Provision, provisions, store};
use crate::layers::Layers;
use crate::lowered::Lowered;

/// The file's description and data.
pub(crate) fn describe(
    lowered: &Lowered,
    network: &Network,
    layers: Layers,
    trace: &Trace,
) -> Result<(Description, Vec<u8>)> {
    let mut description = Description { layers: layers.rows, ..Description::default() };
    if !lowered.has_free_batch() {
        description.fixed_batch = lowered.batches[0];
    }
    for (position, spec) in network.inputs().iter().enumerate() {
        let unnamed = || {
            if network.inputs().len() == 1 { "input".into() } else { format!("input_{position}") }
        };
        let name = spec.name().map_or_else(unnamed, String::from);
        description.inputs.push(Input { name, dtype: spec.dtype(), shape: sample_shape(spec)? });
    }

    let provisions = provisions(lowered, trace);
    let mut numbers: Vec<usize> = (0..lowered.values.len()).collect();
    let mut fresh = description.inputs.len()..;
    let mut data = Vec::new();
    for (id, value) in lowered.values.iter().enumerate() {
        if let (Provision::Stored(encoding), Some(tensor)) = (provisions[id], &value.data) {
            description.constants.push(store(tensor, encoding, &mut data));
            numbers[id] = fresh.next().expect("the range has no end");
        }
    }
    for (node, &layer) in lowered.nodes.iter().zip(&layers.of_node) {
        if node.results.iter().any(|&result| provisions[result] == Provision::Computed) {
            let operands = node.operands.iter().map(|&operand| numbers[operand]).collect();
            description.nodes.push(Node {
                tag: node.tag,
                attributes: node.attributes.clone(),
                operands,
                layer,
            });
            node.results
                .iter()
                .zip(&mut fresh)
                .for_each(|(&result, number)| numbers[result] = number);
        }
    }
    let outputs = lowered.outputs.iter().map(|&output| numbers[output]);
    description.outputs = network.outputs().iter().cloned().zip(outputs).collect();
    Ok((description, data))
}
