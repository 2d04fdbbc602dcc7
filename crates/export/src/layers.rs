//! Groups a lowered model's ops into the rows of its summary.

use std::collections::HashSet;

use bitgrad_autograd::internal::Trace;
use bitgrad_autograd::{Role, Var};
use bitgrad_ir::Op;
use bitgrad_runtime::internal::{Layer, Product, Size};

use crate::lowered::{Lowered, LoweredNode};
use crate::products::{NodeProduct, products};

pub(crate) struct Layers {
    pub rows: Vec<Layer>,
    /// The row of each node.
    pub of_node: Vec<usize>,
}

impl Layers {
    /// Each run of ops under one name is a row. Outside any named layer, so is each product and each
    /// pool, and each run of other ops. Such a product has the path of its weights, if they are a variable's.
    pub fn new(lowered: &Lowered, trace: &Trace) -> Self {
        let (values, of_one_sample) = (&lowered.values, lowered.sizes_at(1, &lowered.sizes));
        let mut rows: Vec<Layer> = Vec::new();
        let mut of_node = vec![None; lowered.nodes.len()];
        // The kinds of op in the last row, if that is such a run.
        let mut unnamed: Vec<&str> = Vec::new();
        let (is_uniform, paths) = (lowered.uniform_values(), weight_paths(lowered));
        let layer_of = |node: &LoweredNode| trace.origins[node.origin].layer.as_deref();
        let own_products = lowered
            .nodes
            .iter()
            .filter(|node| products(node, lowered, trace).iter().any(|it| it.factors.is_some()));
        let product_layers: HashSet<_> = own_products.filter_map(layer_of).collect();
        for (position, node) in lowered
            .nodes
            .iter()
            .enumerate()
            .filter(|(_, node)| values[node.results[0]].depends_on_input)
        {
            let layer = &trace.origins[node.origin].layer;
            let weights = node.op.is_product().then(|| paths[node.operands[1]]).flatten();
            let name = layer.as_deref().or(weights).unwrap_or(node.op.name());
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
            let times =
                lowered.batch as u64 * of_one_sample.value(node.repeats).unwrap_or(1).max(1);
            for product in products(node, lowered, trace) {
                let corrects_for_zero_point = product.factors.is_none()
                    && product.right.is_some_and(|right| is_uniform[right])
                    && product_layers.contains(name);
                if !corrects_for_zero_point {
                    rows[index].products.push(described(&product, node.repeats, times));
                }
            }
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

/// For each value that is computed from variables alone, the path of the largest of them.
fn weight_paths(lowered: &Lowered) -> Vec<Option<&str>> {
    let mut vars: Vec<_> = lowered.values.iter().map(|value| value.var.as_ref()).collect();
    for node in &lowered.nodes {
        let sources = node.operands.iter().filter_map(|&operand| vars[operand]);
        let largest = sources.max_by_key(|var| var.shape().iter().product::<usize>());
        for &result in node.results.iter().filter(|&&it| !lowered.values[it].depends_on_input) {
            vars[result] = vars[result].or(largest);
        }
    }
    vars.into_iter().map(|var| var.map(Var::path)).collect()
}

fn sample_shape(shape: &[Size], lowered: &Lowered) -> Vec<Size> {
    shape.strip_prefix(&[lowered.symbols.batch()]).unwrap_or(shape).to_vec()
}

/// A product as the file describes it. The trace has its work so many `times`.
fn described(product: &NodeProduct, repeats: Size, times: u64) -> Product {
    let dtypes = product.types.map(|ty| ty.dtype);
    let ([input_bits, weight_bits], remark) = match product.factors {
        Some(factors) => (
            [factors.input.bits, factors.weights.bits].map(u64::from),
            factors.why_not_packed(dtypes).unwrap_or_default(),
        ),
        None => (
            dtypes.map(|dtype| dtype.bits() as u64),
            match dtypes.map(|dtype| dtype.is_code()) {
                [true, true] => "",
                [true, false] => "its weights are not quantized",
                [false, true] => "its input is not quantized",
                [false, false] => "it is not quantized",
            },
        ),
    };
    Product { input_bits, weight_bits, macs: product.macs / times, repeats, remark: remark.into() }
}
