//! Groups a lowered model's ops into the rows of its summary.

use std::collections::HashSet;

use bitgrad_autograd::Role;
use bitgrad_autograd::internal::Trace;
use bitgrad_ir::Op;
use bitgrad_layers::internal::Factors;
use bitgrad_runtime::internal::{Layer, Product, Size};

use crate::lowered::{Lowered, LoweredNode};

pub(crate) struct Layers {
    pub rows: Vec<Layer>,
    /// The row of each node.
    pub of_node: Vec<usize>,
}

impl Layers {
    /// Each run of ops under one name is a row. Outside any named layer, so is each product and each
    /// pool, and each run of other ops.
    pub fn new(lowered: &Lowered, trace: &Trace) -> Self {
        let (values, of_one_sample) = (&lowered.values, lowered.sizes_at(1, &lowered.sizes));
        let mut rows: Vec<Layer> = Vec::new();
        let mut of_node = vec![None; lowered.nodes.len()];
        // The kinds of op in the last row, if that is such a run.
        let mut unnamed: Vec<&str> = Vec::new();
        let is_uniform = lowered.uniform_values();
        let layer_of = |node: &LoweredNode| trace.origins[node.origin].layer.as_deref();
        let own_products =
            lowered.nodes.iter().filter(|node| Factors::of(trace, node.origin).is_some());
        let product_layers: HashSet<_> = own_products.filter_map(layer_of).collect();
        for (position, node) in lowered
            .nodes
            .iter()
            .enumerate()
            .filter(|(_, node)| values[node.results[0]].depends_on_input)
        {
            let layer = &trace.origins[node.origin].layer;
            let name = layer.as_deref().unwrap_or(node.op.name());
            let folds =
                layer.is_none() && !node.op.is_product() && !matches!(node.op, Op::Pool(..));
            let continues = match unnamed.is_empty() {
                true => !folds && rows.last().is_some_and(|row| row.name == name),
                false => folds,
            };
            if !continues {
                rows.push(Layer { name: name.into(), ..Layer::default() });
                unnamed.clear();
            }
            let index = rows.len() - 1;
            if folds && !unnamed.contains(&name) {
                unnamed.push(name);
                rows[index].name = match &unnamed[..] {
                    [first, second, _, _, ..] => format!("{first}, {second}, .."),
                    few => few.join(", "),
                };
            }
            of_node[position] = Some(index);
            rows[index].output = sample_shape(&values[node.results[0]].shape, lowered);
            let Some(plain) = plain_product(node, lowered) else { continue };
            let product = match Factors::of(trace, node.origin) {
                Some(factors) => Product {
                    input_bits: factors.input.bits.into(),
                    weight_bits: factors.weights.bits.into(),
                    remark: factors
                        .why_not_packed([0, 1].map(|side| values[node.operands[side]].ty.dtype))
                        .unwrap_or_default()
                        .into(),
                    ..plain
                },
                // It corrects the layer's own product for a zero point.
                None if is_uniform[node.operands[1]] && product_layers.contains(name) => continue,
                None => plain,
            };
            let times =
                lowered.batch as u64 * of_one_sample.value(node.repeats).unwrap_or(1).max(1);
            rows[index].products.push(Product { macs: product.macs / times, ..product });
        }
        if rows.is_empty() {
            rows.push(Layer::default());
        }

        // Variables and the ops on them belong to the first row that they feed.
        let mut first_use = vec![rows.len() - 1; values.len()];
        let mut layers = Self { rows, of_node: vec![0; of_node.len()] };
        for (position, node) in lowered.nodes.iter().enumerate().rev() {
            let row = of_node[position].unwrap_or(first_use[node.results[0]]);
            node.operands
                .iter()
                .for_each(|&operand| first_use[operand] = first_use[operand].min(row));
            layers.of_node[position] = row;
        }
        let mut seen = HashSet::new();
        for (value, &row) in values.iter().zip(&first_use) {
            if let Some(var) = value.var.as_ref().filter(|var| seen.insert(var.path())) {
                let count = value.ty.shape.elements() as u64;
                layers.rows[row].parameters += count;
                layers.rows[row].trainable += if var.role() == Role::Param { count } else { 0 };
            }
        }
        layers
    }
}

fn sample_shape(shape: &[Size], lowered: &Lowered) -> Vec<Size> {
    shape.strip_prefix(&[lowered.symbols.batch()]).unwrap_or(shape).to_vec()
}

/// The work of a product for the whole batch, as its operands' types tell it.
fn plain_product(node: &LoweredNode, lowered: &Lowered) -> Option<Product> {
    let ty = |id: usize| lowered.values[id].ty;
    let factors @ [x, weights] = node.operands.first_chunk()?.map(ty);
    let product = bitgrad_ir::Product::new(&node.op, &factors, ty(node.results[0]).shape)?;
    let remark = match (x.dtype.is_code(), weights.dtype.is_code()) {
        (true, true) => "",
        (true, false) => "its weights are not quantized",
        (false, true) => "its input is not quantized",
        (false, false) => "it is not quantized",
    };
    Some(Product {
        input_bits: x.dtype.bits() as u64,
        weight_bits: weights.dtype.bits() as u64,
        macs: product.macs(),
        repeats: node.repeats,
        remark: remark.into(),
    })
}
