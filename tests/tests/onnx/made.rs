//! Models that a test puts together, node by node.

use std::fs;

use bitgrad::prelude::*;
use bitgrad::{Import, Imported};
use bitgrad_onnx::*;
use tempfile::NamedTempFile;

use crate::recorded::imported;

#[derive(Clone, Default)]
pub struct Made(pub GraphProto);

impl Made {
    /// With one input of floats, `x`. A size of 0 is open.
    pub fn taking(shape: &[usize]) -> Self {
        let size = |&size: &usize| Dimension {
            dim_value: (size > 0).then_some(size as i64),
            dim_param: None,
        };
        let shape = Some(TensorShapeProto { dim: shape.iter().map(size).collect() });
        let tensor_type = Some(TensorTypeProto { elem_type: DataType::Float.into(), shape });
        let input = ValueInfoProto { name: "x".into(), r#type: Some(TypeProto { tensor_type }) };
        Self(GraphProto { input: vec![input], ..GraphProto::default() })
    }

    /// Adds a node, which becomes the output, and gives its name. An op may have a domain: `a.b/Op`.
    pub fn node(&mut self, op: &str, inputs: &[&str], attributes: &[AttributeProto]) -> String {
        let (domain, op) = op.split_once('/').unwrap_or(("", op));
        let name = format!("{op}{}", self.0.node.len());
        self.0.node.push(NodeProto {
            input: inputs.iter().map(|&input| input.into()).collect(),
            output: vec![name.clone()],
            op_type: op.into(),
            domain: domain.into(),
            attribute: attributes.into(),
            ..NodeProto::default()
        });
        self.0.output = vec![ValueInfoProto { name: name.clone(), r#type: None }];
        name
    }

    pub fn floats(&mut self, tensor: &Tensor) -> String {
        let (dims, float_data) =
            (tensor.shape().iter().map(|&size| size as i64).collect(), tensor.to_vec());
        self.stored(TensorProto {
            dims,
            float_data,
            data_type: DataType::Float.into(),
            ..TensorProto::default()
        })
    }

    pub fn float(&mut self, number: f32) -> String {
        self.floats(&number.into())
    }

    pub fn integers(&mut self, integers: &[i64]) -> String {
        let (dims, int64_data) = (vec![integers.len() as i64], integers.into());
        self.stored(TensorProto {
            dims,
            int64_data,
            data_type: DataType::Int64.into(),
            ..TensorProto::default()
        })
    }

    pub fn stored(&mut self, tensor: TensorProto) -> String {
        let name = format!("stored{}", self.0.initializer.len());
        self.0.initializer.push(TensorProto { name: name.clone(), ..tensor });
        name
    }

    pub fn bytes(&self) -> Vec<u8> {
        let opset_import = vec![OperatorSetIdProto { domain: String::new(), version: 18 }];
        ModelProto {
            ir_version: 9,
            graph: Some(self.0.clone()),
            opset_import,
            ..ModelProto::default()
        }
        .encode_to_vec()
    }

    pub fn imported(&self) -> Result<(Imported, Vars)> {
        imported(&Import::new(saved(&self.bytes()).path()))
    }

    pub fn predict(&self, x: &Tensor) -> Result<Tensor> {
        let (model, vars) = self.imported()?;
        let mut step =
            Step::eval_variadic(|cx, inputs| model.network().call_with_softmax(cx, inputs));
        Ok(step.run(&vars, std::slice::from_ref(x))?[0].clone())
    }
}

/// It has no ending, so its content must tell its format.
pub fn saved(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

pub fn int(name: &str, value: i64) -> AttributeProto {
    AttributeProto { name: name.into(), i: Some(value), ..AttributeProto::default() }
}

pub fn ints(name: &str, values: &[i64]) -> AttributeProto {
    AttributeProto { name: name.into(), ints: values.into(), ..AttributeProto::default() }
}

pub fn text(name: &str, value: &str) -> AttributeProto {
    AttributeProto { name: name.into(), s: Some(value.into()), ..AttributeProto::default() }
}
