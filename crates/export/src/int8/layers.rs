//! Which products of a model are float layers, and which of those become int8.

use std::collections::HashMap;

use bitgrad_autograd::{DType, Error, ErrorKind, Result};
use bitgrad_ir::{Graph, Node, Op, Product, Type, Value};
use bitgrad_runtime::internal::description;

use super::probe::Source;

/// The products that one named layer makes with one set of float weights. A layer that is called
/// many times has one scale for all its inputs.
pub(super) struct FloatLayer {
    pub name: String,
    /// The position of its weights among the graph's inputs.
    pub weights: usize,
    /// Positions among the graph's nodes.
    pub nodes: Vec<usize>,
    pub why_float: Option<&'static str>,
}

pub(super) struct Layers(pub Vec<FloatLayer>);

impl Layers {
    pub fn find(source: &Source, keep_float: &[String]) -> Result<Self> {
        let graph = &source.graph;
        let (mut layers, mut known) = (Vec::<FloatLayer>::new(), HashMap::new());
        for (position, node) in graph.nodes().iter().enumerate() {
            let Some(weights) = weights_of(node).into_iter().find(|&it| is_float(source, it))
            else {
                continue;
            };
            // The graph's inputs are its first values.
            let weights = weights.index();
            let name = source.layer_of(node);
            let groups = Product::of_node(graph, node).map(|product| product.dims.groups);
            let key = (name, weights, std::mem::discriminant(&node.op), groups);
            let index = *known.entry(key).or_insert(layers.len());
            if index == layers.len() {
                let is_kept = keep_float.iter().any(|kept| covers(kept, name));
                let why_float = is_kept.then_some("it was asked to");
                layers.push(FloatLayer { name: name.into(), weights, nodes: vec![], why_float });
            }
            layers[index].nodes.push(position);
            layers[index].why_float = layers[index].why_float.or(why_float(graph, node));
        }
        let names_none = |kept: &&String| !layers.iter().any(|layer| covers(kept, &layer.name));
        if let Some(unknown) = keep_float.iter().find(names_none) {
            let mut names: Vec<_> = layers.iter().map(|layer| &layer.name).collect();
            names.dedup();
            let message = format!("no float layer is named {unknown:?}; the model has {names:?}");
            return Err(Error::new(ErrorKind::Usage, message));
        }
        Ok(Self(layers))
    }

    /// Those that become int8.
    pub fn chosen(&self) -> impl Iterator<Item = &FloatLayer> {
        self.0.iter().filter(|layer| layer.why_float.is_none())
    }
}

pub(super) fn product<'a>(graph: &Graph, node: &'a Node) -> Product<'a> {
    Product::of_node(graph, node).expect("a float layer has only products")
}

/// Those of a convolution or a dense layer, or of all that a scan's steps run.
fn weights_of(node: &Node) -> Vec<Value> {
    match &node.op {
        Op::Conv { .. } | Op::ConvInputGrad { .. } => vec![node.operands[1]],
        Op::Scan(scan) => {
            let inner: Vec<_> = scan.body().nodes().iter().flat_map(weights_of).collect();
            let shared = scan.body().inputs().iter().zip(&node.operands).skip(scan.first_shared());
            shared.filter(|(input, _)| inner.contains(input)).map(|(_, &outer)| outer).collect()
        }
        _ => Vec::new(),
    }
}

/// Whether a value is one of the file's constants, and takes more than a byte for each element.
fn is_float(source: &Source, weights: Value) -> bool {
    let description = description(source.model);
    let position = weights.index().checked_sub(description.varying());
    let constant = position.and_then(|position| description.constants.get(position));
    constant.is_some_and(|it| it.dtype.is_float() && it.encoding.bits(it.dtype) > 8)
}

fn covers(scope: &str, name: &str) -> bool {
    name.strip_prefix(scope).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

fn why_float(graph: &Graph, node: &Node) -> Option<&'static str> {
    let Some(product) = Product::of_node(graph, node) else {
        return Some("these are the products in its loop over time");
    };
    let [x, weights] = product.factors;
    let codes = [
        Type { dtype: if x.dtype.is_float() { DType::U8 } else { x.dtype }, ..x },
        Type { dtype: DType::I8, ..weights },
    ];
    if product.sums.dtype == DType::F64 {
        Some("it computes in f64")
    } else if product.macs() == 0 || x.bytes() == 0 {
        Some("it is empty")
    } else if product.dims.groups > 1 && product.dims.group_channels()[0] == 1 {
        Some("it is depthwise, and would gain nothing")
    } else if node.op.infer(&codes).is_err() {
        Some("its sums could pass 32 bits")
    } else {
        None
    }
}
