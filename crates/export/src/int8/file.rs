//! The description and the data of a rewritten model.

use bitgrad_autograd::Result;
use bitgrad_runtime::internal::{
    Constant, DATA_ALIGNMENT, Description, Encoding, Node, Size, description, encode,
};

use super::layers::{Layers, product};
use super::probe::Source;
use super::rewrite::Rewritten;
use crate::constants::store;

/// `old_data` is that of the source's file.
pub(super) fn describe(
    source: &Source,
    old_data: &[u8],
    layers: &Layers,
    Rewritten { graph, added }: &Rewritten,
) -> Result<(Description, Vec<u8>)> {
    let old = description(source.model);
    let mut new = Description { constants: vec![], nodes: vec![], ..old.clone() };
    let (uses, mut data) = (graph.use_counts(), Vec::new());
    // The model's inputs keep their numbers.
    let mut numbers: Vec<usize> = (0..graph.value_count()).collect();
    let mut fresh = old.inputs.len()..;
    for (position, value) in graph.inputs()[old.inputs.len()..].iter().enumerate() {
        if uses[value.index()] == 0 {
            continue;
        }
        new.constants.push(match old.constants.get(position) {
            Some(constant) => copy(constant, old_data, &mut data)?,
            None => store(&added[position - old.constants.len()], Encoding::Plain, &mut data),
        });
        numbers[value.index()] = fresh.next().expect("the range has no end");
    }
    for node in graph.nodes() {
        let origin = node.tag as usize;
        let (tag, attributes) = encode(&node.op).expect("each op has a place in a file");
        // Only an op that was taken over whole can have sizes that follow the batch.
        let attributes = match node.op == source.graph.nodes()[origin].op {
            true => old.nodes[origin].attributes.clone(),
            false => attributes.into_iter().map(Size::Fixed).collect(),
        };
        let operands = node.operands.iter().map(|operand| numbers[operand.index()]).collect();
        new.nodes.push(Node { tag, attributes, operands, layer: old.nodes[origin].layer });
        node.results.iter().zip(&mut fresh).for_each(|(result, it)| numbers[result.index()] = it);
    }
    for ((_, number), output) in new.outputs.iter_mut().zip(graph.outputs()) {
        *number = numbers[output.index()];
    }
    for &position in layers.chosen().flat_map(|layer| &layer.nodes) {
        let node = &source.graph.nodes()[position];
        let macs = product(&source.graph, node).macs() / source.batch as u64;
        let mut rows = new.layers[node.tag as usize].products.iter_mut();
        if let Some(row) = rows.find(|row| row.weight_bits > 8 && row.macs == macs) {
            (row.input_bits, row.weight_bits) = (row.input_bits.min(8), 8);
            row.remark.clear();
        }
    }
    Ok((new, data))
}

fn copy(constant: &Constant, from: &[u8], to: &mut Vec<u8>) -> Result<Constant> {
    to.resize(to.len().next_multiple_of(DATA_ALIGNMENT), 0);
    let offset = to.len();
    to.extend(&from[constant.offset..][..constant.encoding.bytes(constant.ty()?)]);
    Ok(Constant { offset, ..constant.clone() })
}
