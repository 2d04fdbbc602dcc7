//! What the model takes and gives.

use std::collections::HashSet;

use bitgrad_autograd::{DType, Error, ErrorKind, Result, TensorSpec};
use bitgrad_ir::MAX_RANK;
use bitgrad_onnx::{Dimension, GraphProto, NodeProto, ValueInfoProto};

use super::tensors;
use crate::graph::Input;
use crate::layout::Kind;
use crate::limits::{damaged, unsupported};

/// How many nodes an error lists, from the model's end.
const LISTED: usize = 40;

pub(super) struct Port {
    pub input: Input,
    pub kind: Kind,
}

impl Port {
    pub fn has_one_sample(&self) -> bool {
        self.input.shape.iter().flatten().next() == Some(&Some(1))
    }
}

/// The type in which elements go in and out: the file's, or the nearest that a packed model has.
pub(super) fn port_dtype(kind: Kind) -> DType {
    match kind {
        Kind::Float => DType::F32,
        Kind::Bool | Kind::Integer([0, ..=255]) => DType::U8,
        Kind::Integer(_) => DType::I32,
    }
}

/// Old files list their initializers as inputs too.
pub(super) fn inputs(graph: &GraphProto, given: &[Vec<usize>]) -> Result<Vec<Port>> {
    let stored: HashSet<_> = graph.initializer.iter().map(|tensor| &tensor.name).collect();
    let fed = graph.input.iter().filter(|input| !stored.contains(&input.name));
    let port = |(at, info): (usize, &ValueInfoProto)| {
        port(info, given.get(at))
            .map_err(|error| error.context(format!("the input {:?}", info.name)))
    };
    fed.enumerate().map(port).collect()
}

fn port(info: &ValueInfoProto, given: Option<&Vec<usize>>) -> Result<Port> {
    let declared = info.r#type.as_ref().and_then(|declared| declared.tensor_type.as_ref());
    let declared = declared.ok_or_else(|| unsupported("only tensors are supported"))?;
    let kind = tensors::kind(declared.elem_type.into())?;
    // Converters write an open size as -1 too.
    let size = |axis: &Dimension| usize::try_from(axis.dim_value?).ok();
    let saved = declared.shape.as_ref().map(|shape| shape.dim.iter().map(size).collect::<Vec<_>>());
    let dtype = port_dtype(kind);
    let shape = match (saved, given) {
        (Some(saved), None) => saved,
        (None, None) => {
            let message = "the file has no shape for it; give it with `input_shape`";
            return Err(Error::new(ErrorKind::Usage, message));
        }
        (saved, Some(given)) => {
            let saved = saved.unwrap_or_else(|| vec![None; given.len() + 1]);
            let fits = |(saved, &given): (&Option<usize>, _)| saved.is_none_or(|own| own == given);
            if saved.len() != given.len() + 1 || !saved[1..].iter().zip(given).all(fits) {
                let (saved, given) =
                    (TensorSpec::new(dtype, saved), TensorSpec::batch_of(dtype, given));
                return Err(Error::new(ErrorKind::Shape, format!("it is {saved}, not {given}")));
            }
            saved[..1].iter().copied().chain(given.iter().copied().map(Some)).collect()
        }
    };
    if shape.len() > MAX_RANK || shape.iter().flatten().any(|&size| i32::try_from(size).is_err()) {
        return Err(damaged("its shape is too large"));
    }
    Ok(Port { input: Input { name: info.name.clone(), dtype, shape: Some(shape) }, kind })
}

/// The name of each output, and that of its tensor. A layer is a node, or a tensor that one gives.
pub(super) fn outputs<'a>(
    graph: &'a GraphProto,
    layers: &'a [String],
) -> Result<Vec<(&'a str, &'a str)>> {
    if graph.output.is_empty() {
        return Err(damaged("the model has no output"));
    }
    if layers.is_empty() {
        return Ok(graph.output.iter().map(|output| (&*output.name, &*output.name)).collect());
    }
    let output = |layer: &'a String| {
        let of_node = |node: &'a NodeProto| {
            let is_named = node.name == *layer || layer_name(node) == *layer;
            node.output.iter().find(|&tensor| is_named || tensor == layer)
        };
        let tensor = graph.node.iter().find_map(of_node).ok_or_else(|| {
            let last = &graph.node[graph.node.len().saturating_sub(LISTED)..];
            let names: Vec<_> = last.iter().map(layer_name).collect();
            let message = format!("there is no layer `{layer}`; the model ends with {names:?}");
            Error::new(ErrorKind::Usage, message)
        })?;
        Ok((&**layer, &**tensor))
    };
    layers.iter().map(output).collect()
}

/// A node's name or, if it has none, its result's.
pub(super) fn layer_name(node: &NodeProto) -> String {
    /// Each layer that a node becomes repeats it.
    const MAX_CHARS: usize = 200;
    let names = [&node.name].into_iter().chain(&node.output).map(|name| name.trim_matches('/'));
    let name = names.into_iter().find(|name| !name.is_empty()).unwrap_or("node");
    name.chars().take(MAX_CHARS).map(|c| if c.is_control() { '\u{fffd}' } else { c }).collect()
}
