//! How a configuration writes a tensor: as a layer's result, or as numbers.

use bitgrad_autograd::Tensor;
use serde_json::Value;

use super::tree::Source;

/// A layer's name, and the number of one of its calls.
pub(crate) type Node = (String, u64);

/// `[layer, node, tensor]`, perhaps with keyword arguments behind.
pub(crate) fn reference(value: &Value) -> Option<(Node, usize)> {
    let [layer, node, tensor, ..] = &value.as_array()?[..] else { return None };
    Some(((layer.as_str()?.into(), node.as_u64()?), tensor.as_u64()?.try_into().ok()?))
}

/// A layer's output, or numbers.
pub(crate) fn source(value: &Value) -> Option<Source<Node>> {
    let result = reference(value).map(|(node, tensor)| Source::Result(node, tensor));
    result.or_else(|| constant(value).map(Source::Constant))
}

/// A number, or nested lists of them.
pub(crate) fn constant(value: &Value) -> Option<Tensor> {
    let (mut shape, mut items) = (Vec::new(), vec![value]);
    while let Some(len) = items.first().and_then(|first| first.as_array()).map(Vec::len) {
        let rows: Option<Vec<_>> =
            items.iter().map(|item| item.as_array().filter(|row| row.len() == len)).collect();
        items = rows?.into_iter().flatten().collect();
        shape.push(len);
    }
    let numbers: Option<Vec<f32>> =
        items.iter().map(|item| item.as_f64().map(|number| number as f32)).collect();
    Tensor::new(&numbers?, shape).ok()
}
