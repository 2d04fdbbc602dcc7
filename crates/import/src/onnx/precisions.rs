//! The precision that a file gives each of its floats.
//!
//! All floats are computed in `f32`, and only a cast rounds. But a cast to the type that a tensor
//! has already must change nothing, so the types are followed from node to node.

use std::collections::HashMap;

use bitgrad_autograd::DType;
use bitgrad_onnx::{DataType, GraphProto, NodeProto};

use super::tensors;

/// That of each tensor of floats. `F32` also stands for `double`, and for what is not known.
#[derive(Default)]
pub(super) struct Precisions<'a>(HashMap<&'a str, DType>);

impl<'a> Precisions<'a> {
    /// Its inputs and initializers.
    pub fn note_graph(&mut self, graph: &'a GraphProto) {
        for input in &graph.input {
            let declared = input.r#type.as_ref().and_then(|own| own.tensor_type.as_ref());
            self.note(&input.name, declared.and_then(|own| float(own.elem_type.into())));
        }
        for tensor in &graph.initializer {
            self.note(&tensor.name, float(tensor.data_type.into()));
        }
    }

    /// Its results have the type that it states, or else that which its floats share.
    pub fn note_node(&mut self, node: &'a NodeProto, are_floats: impl Iterator<Item = bool>) {
        let stated = node.attribute.iter().find_map(|given| match &*given.name {
            "to" | "output_dtype" => given.i.filter(|&code| code != 0),
            "value" => given.t.as_ref().map(|tensor| tensor.data_type.into()),
            _ => None,
        });
        let skipped = usize::from(node.op_type == "CastLike");
        let mut given = node.input.iter().skip(skipped).filter_map(|name| self.0.get(&**name));
        let shared = given.next().filter(|&first| given.all(|own| own == first)).copied();
        let precision = stated.map_or(shared, float).unwrap_or(DType::F32);
        for (name, is_float) in node.output.iter().zip(are_floats) {
            self.note(name, is_float.then_some(precision));
        }
    }

    /// The half precision that a cast rounds to, if its input does not have it already.
    pub fn rounding(&self, cast: &NodeProto) -> Option<DType> {
        let of_input = |at: usize| self.0.get(&**cast.input.get(at)?).copied();
        let to = cast.attribute.iter().find(|given| given.name == "to");
        let to = to.map_or_else(|| of_input(1), |to| float(to.i?));
        to.filter(|&to| to != DType::F32 && Some(to) != of_input(0))
    }

    fn note(&mut self, name: &'a str, precision: Option<DType>) {
        self.0.remove(name);
        self.0.extend(precision.map(|precision| (name, precision)));
    }
}

fn float(code: i64) -> Option<DType> {
    match tensors::data_type(code).ok()? {
        DataType::Float16 => Some(DType::F16),
        DataType::Bfloat16 => Some(DType::BF16),
        DataType::Float | DataType::Double => Some(DType::F32),
        _ => None,
    }
}
