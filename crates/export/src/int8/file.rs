//! The description and the data of a rewritten model.

use bitgrad_autograd::Result;
use bitgrad_runtime::internal::{
    Constant, Description, Encoding, Node, Product, Size, description, encode, sizes,
};

use super::layers::{Layers, product};
use super::probe::Source;
use super::rewrite::Rewritten;
use crate::constants::store;
use crate::data::Data;

/// `old_data` is that of the source's file.
pub(super) fn describe(
    source: &Source,
    old_data: &Data,
    layers: &Layers,
    Rewritten { graph, added }: &Rewritten,
) -> Result<(Description, Data)> {
    let old = description(source.model);
    let mut new = Description { constants: vec![], nodes: vec![], ..old.clone() };
    let (uses, mut data) = (graph.use_counts(), Data::default());
    // The model's inputs and its state keep their numbers.
    let mut numbers: Vec<usize> = (0..graph.value_count()).collect();
    let mut fresh = old.varying()..;
    let (stored, rest) = graph.inputs()[old.varying()..].split_at(old.constants.len());
    let (size_values, of_added) = rest.split_at(old.size_values.len());
    for (position, value) in stored.iter().chain(of_added).enumerate() {
        if uses[value.index()] == 0 {
            continue;
        }
        new.constants.push(match old.constants.get(position) {
            Some(constant) => {
                Constant { offset: data.push(old_data.part(position).clone()), ..constant.clone() }
            }
            None => store(&added[position - old.constants.len()], Encoding::Plain, &mut data),
        });
        numbers[value.index()] = fresh.next().expect("the range has no end");
    }
    size_values.iter().zip(&mut fresh).for_each(|(value, it)| numbers[value.index()] = it);
    let sizes = sizes(source.model, source.batch)?;
    for node in graph.nodes() {
        let origin = node.tag as usize;
        let (tag, own) = encode(&node.op).expect("each op has a place in a file");
        let mut attributes: Vec<_> = own.iter().copied().map(Size::Fixed).collect();
        // Only an op that was taken over, perhaps with another fill, can have open sizes.
        let Node { tag: old_tag, attributes: old_attributes, .. } = &old.nodes[origin];
        if tag == *old_tag {
            for ((attribute, &own), &old) in attributes.iter_mut().zip(&own).zip(old_attributes) {
                *attribute = if sizes.get(old)? == own { old } else { *attribute };
            }
        }
        let operands = node.operands.iter().map(|operand| numbers[operand.index()]).collect();
        new.nodes.push(Node { tag, attributes, operands, layer: old.nodes[origin].layer });
        node.results.iter().zip(&mut fresh).for_each(|(result, it)| numbers[result.index()] = it);
    }
    let mut outputs = graph.outputs().iter().map(|output| numbers[output.index()]);
    let mut renumber = |number: &mut usize| *number = outputs.next().expect("each has an output");
    new.outputs.iter_mut().for_each(|(_, number)| renumber(number));
    new.states.iter_mut().for_each(|state| renumber(&mut state.next));
    new.caches.iter_mut().for_each(|cache| renumber(&mut cache.rows));
    new.states.iter_mut().for_each(|state| renumber(&mut state.initial));
    let of_one_sample = self::sizes(source.model, 1)?;
    let work = |row: &Product| row.macs * of_one_sample.value(row.repeats).unwrap_or(0);
    for &position in layers.chosen().flat_map(|layer| &layer.nodes) {
        let node = &source.graph.nodes()[position];
        let macs = product(&source.graph, node).macs() / source.batch as u64;
        let mut rows = new.layers[node.tag as usize].products.iter_mut();
        if let Some(row) = rows.find(|row| row.weight_bits > 8 && work(row) == macs) {
            (row.input_bits, row.weight_bits) = (row.input_bits.min(8), 8);
            row.remark.clear();
        }
    }
    Ok((new, data))
}
