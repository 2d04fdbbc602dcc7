//! TensorFlow ops that were applied to Keras tensors, such as `a + b`. A file names the function,
//! and only those listed here are known.

mod arithmetic;
mod graph_def;
mod shape;
mod slicing;

use std::rc::Rc;

use bitgrad_autograd::Tensor;
use serde_json::Value;

use crate::config::{Node, Options, Part, Source, reference};

pub(crate) const CLASSES: [&str; 3] = ["TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer"];

/// One call of an op.
struct Op<'o, 'p, 'a> {
    options: &'o mut Options<'p, 'a>,
    /// The tensors that its leaf takes: those of its first argument, then those asked for by name.
    tensors: Vec<Source<Node>>,
}

/// The part, and what to call it with. `first` is what its first argument holds.
pub(crate) fn op(options: &mut Options, mut first: Vec<Value>) -> (Rc<Part>, Vec<Source<Node>>) {
    let function: String = match options.class.as_str() {
        "TensorFlowOpLayer" => graph_def::as_function(options, &mut first),
        _ => options.require("function"),
    };
    options.take("name");
    let mut op = Op { options, tensors: Vec::new() };
    first.iter().for_each(|value| op.push("input", value));
    let prefixes = ["compat.v1.", "__operators__.", "math.", "nn.", "linalg."];
    let name =
        prefixes.iter().fold(&*function, |name, prefix| name.strip_prefix(prefix).unwrap_or(name));
    let part = match arithmetic::leaf(&mut op, name).or_else(|| shape::leaf(&mut op, name)) {
        Some(leaf) => Some(op.options.leaf(leaf)),
        None => slicing::part(op.options, name),
    };
    let part = part.unwrap_or_else(|| {
        op.options.refuse_whole(format_args!("the op `{}` is unknown", function.escape_debug()));
        op.options.chain([])
    });
    (part, op.tensors)
}

impl Op<'_, '_, '_> {
    /// Takes the argument `key` as the leaf's next tensor.
    fn tensor(&mut self, key: &str) {
        let value = self.options.take(key).unwrap_or_default();
        self.push(key, &value);
    }

    fn push(&mut self, key: &str, value: &Value) {
        match source(value) {
            Some(source) => self.tensors.push(source),
            None => self.options.refuse_value(key, value),
        }
    }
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
