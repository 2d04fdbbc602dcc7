//! Collects ONNX nodes and initializers, and gives each a name of its own.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};

use bitgrad_autograd::Result;
use bitgrad_onnx::{
    AttributeProto, AttributeType, DataType, Dimension, GraphProto, ModelProto, NodeProto,
    OperatorSetIdProto, TensorProto, TensorShapeProto, TensorTypeProto, TypeProto, ValueInfoProto,
};

use super::unsupported;

const QONNX_DOMAIN: &str = "qonnx.custom_op.general";

/// The newest that FINN and hls4ml are at home with. The ops that are written mean the same up to 17.
const OPSET: i64 = 13;

/// Protocol Buffers' limit on a message, less some room for the nodes.
const MAX_INITIALIZER_BYTES: usize = (2 << 30) - (32 << 20);

/// The value of a node's attribute.
pub(super) enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Text(&'static str),
    Graph(GraphProto),
}

impl From<usize> for Attribute {
    fn from(number: usize) -> Self {
        Self::Int(number as i64)
    }
}

impl From<bool> for Attribute {
    fn from(flag: bool) -> Self {
        Self::Int(flag.into())
    }
}

impl FromIterator<usize> for Attribute {
    fn from_iter<I: IntoIterator<Item = usize>>(numbers: I) -> Self {
        Self::Ints(numbers.into_iter().map(|number| number as i64).collect())
    }
}

impl Attribute {
    fn named(self, name: &str) -> AttributeProto {
        let of = |kind: AttributeType| AttributeProto {
            name: name.into(),
            r#type: kind.into(),
            ..Default::default()
        };
        match self {
            Self::Int(number) => AttributeProto { i: Some(number), ..of(AttributeType::Int) },
            Self::Ints(ints) => AttributeProto { ints, ..of(AttributeType::Ints) },
            Self::Text(text) => {
                AttributeProto { s: Some(text.into()), ..of(AttributeType::String) }
            }
            Self::Graph(graph) => {
                AttributeProto { g: Some(graph.into()), ..of(AttributeType::Graph) }
            }
        }
    }
}

pub(super) type Attributes = Vec<(&'static str, Attribute)>;

/// Its methods take `&self`, so that calls can nest as the expressions that they stand for do.
#[derive(Default)]
pub(super) struct Builder {
    graph: RefCell<GraphProto>,
    /// Each name that is taken, with the last number that was tried behind it.
    names: RefCell<HashMap<String, usize>>,
    /// The names that the graph's outputs replace.
    renamed: RefCell<HashMap<String, String>>,
    layer: RefCell<String>,
    opset: Cell<i64>,
    initializer_bytes: Cell<usize>,
}

impl Builder {
    /// `wanted`, with a number behind it if it is taken.
    pub fn fresh(&self, wanted: &str) -> String {
        let wanted = if wanted.is_empty() { "value" } else { wanted };
        let (mut names, mut name) = (self.names.borrow_mut(), wanted.to_owned());
        while names.contains_key(&name) {
            let tried = names.entry(wanted.into()).and_modify(|tried| *tried += 1).or_default();
            name = format!("{wanted}_{tried}");
        }
        names.insert(name.clone(), 0);
        name
    }

    /// Names what follows after this layer.
    pub fn enter_layer(&self, layer: &str) {
        self.layer.replace(layer.into());
    }

    fn fresh_in_layer(&self, what: &str) -> String {
        match &**self.layer.borrow() {
            "" => self.fresh(what),
            layer => self.fresh(&format!("{layer}/{what}")),
        }
    }

    /// Raises the file's opset for an op that needs it.
    pub fn need_opset(&self, version: i64) {
        self.opset.set(self.opset.get().max(version));
    }

    /// Adds a standard node with one result and no attributes, and gives the result's name.
    pub fn op(&self, op: &str, inputs: &[&str]) -> String {
        self.op_with(op, inputs, Vec::new())
    }

    pub fn op_with(&self, op: &str, inputs: &[&str], attributes: Attributes) -> String {
        self.node("", op, inputs, attributes, 1).remove(0)
    }

    pub fn qonnx_op(&self, op: &str, inputs: &[&str], attributes: Attributes) -> String {
        self.node(QONNX_DOMAIN, op, inputs, attributes, 1).remove(0)
    }

    /// Adds a node, and gives the names of its results.
    pub fn node(
        &self,
        domain: &str,
        op: &str,
        inputs: &[&str],
        attributes: Attributes,
        results: usize,
    ) -> Vec<String> {
        let name = self.fresh_in_layer(op);
        let output: Vec<_> = (0..results).map(|at| self.fresh(&format!("{name}:{at}"))).collect();
        self.graph.borrow_mut().node.push(NodeProto {
            input: inputs.iter().map(|&input| input.into()).collect(),
            output: output.clone(),
            name,
            op_type: op.into(),
            attribute: attributes.into_iter().map(|(name, value)| value.named(name)).collect(),
            domain: domain.into(),
        });
        output
    }

    /// Adds an initializer with these little-endian elements.
    pub fn initializer(&self, element: DataType, shape: &[usize], bytes: Vec<u8>) -> String {
        let name = self.fresh_in_layer("constant");
        self.initializer_bytes.set(self.initializer_bytes.get() + bytes.len());
        self.graph.borrow_mut().initializer.push(TensorProto {
            dims: shape.iter().map(|&size| size as i64).collect(),
            data_type: element.into(),
            name: name.clone(),
            raw_data: Some(bytes.into()),
            ..Default::default()
        });
        name
    }

    /// A vector of `int64`, as sizes and axes are.
    pub fn ints(&self, numbers: &[i64]) -> String {
        self.initializer(DataType::Int64, &[numbers.len()], bytemuck::cast_slice(numbers).into())
    }

    /// [`Builder::ints`], of numbers that are not negative.
    pub fn indices(&self, numbers: impl IntoIterator<Item = usize>) -> String {
        self.ints(&numbers.into_iter().map(|number| number as i64).collect::<Vec<_>>())
    }

    /// A scalar of a float or integer type.
    pub fn scalar(&self, element: DataType, number: f64) -> String {
        let bytes = match element {
            DataType::Double => number.to_le_bytes().into(),
            DataType::Int32 => (number as i32).to_le_bytes().into(),
            DataType::Int64 => (number as i64).to_le_bytes().into(),
            _ => (number as f32).to_le_bytes().into(),
        };
        self.initializer(element, &[], bytes)
    }

    pub fn cast(&self, x: &str, to: DataType) -> String {
        self.op_with("Cast", &[x], vec![("to", Attribute::Int(to as i64))])
    }

    /// Axis `i` of the result is axis `order[i]` of `x`.
    pub fn transpose(&self, x: &str, order: impl IntoIterator<Item = usize>) -> String {
        let order: Vec<_> = order.into_iter().collect();
        if order.is_sorted() {
            return x.into();
        }
        self.op_with("Transpose", &[x], vec![("perm", order.into_iter().collect())])
    }

    pub fn unsqueeze(&self, x: &str, axes: impl IntoIterator<Item = usize>) -> String {
        let axes: Vec<_> = axes.into_iter().collect();
        if axes.is_empty() { x.into() } else { self.op("Unsqueeze", &[x, &self.indices(axes)]) }
    }

    pub fn concat(&self, parts: &[String], axis: usize) -> String {
        let parts: Vec<_> = parts.iter().map(String::as_str).collect();
        self.op_with("Concat", &parts, vec![("axis", axis.into())])
    }

    /// The sizes of some axes of `x`, as they are when the file runs.
    pub fn sizes_of(&self, x: &str, axes: std::ops::Range<usize>) -> String {
        self.op("Gather", &[&self.op("Shape", &[x]), &self.indices(axes)])
    }

    /// The `int64` numbers from 0 up to a size, which is a vector of one.
    pub fn range(&self, size: &str) -> String {
        let [zero, one] = [0.0, 1.0].map(|number| self.scalar(DataType::Int64, number));
        self.op("Range", &[&zero, &self.op("Squeeze", &[size]), &one])
    }

    /// Makes a value the graph's output of this name.
    pub fn rename(&self, value: &str, output: &str) {
        let is_result =
            self.graph.borrow().node.iter().any(|node| node.output.iter().any(|it| it == value));
        let is_free = is_result && !self.renamed.borrow().contains_key(value);
        let value = if is_free { value.into() } else { self.op("Identity", &[value]) };
        self.renamed.borrow_mut().insert(value, output.into());
    }

    /// The graph of what `body` adds, with the ports that it returns.
    pub fn subgraph(&self, body: impl FnOnce() -> Result<GraphProto>) -> Result<GraphProto> {
        let outer = self.graph.take();
        let ports = body();
        let inner = self.graph.replace(outer);
        Ok(without_dead_code(inner, ports?))
    }

    pub fn check_size(&self) -> Result<()> {
        match self.initializer_bytes.get() {
            ..=MAX_INITIALIZER_BYTES => Ok(()),
            _ => Err(unsupported("its weights would pass the format's limit of 2 GiB")),
        }
    }

    /// The file, with the graph's name, inputs and outputs from `ports`.
    pub fn finish(&self, ports: GraphProto) -> ModelProto {
        let (mut graph, renamed) = (self.graph.take(), self.renamed.take());
        for node in &mut graph.node {
            for name in node.input.iter_mut().chain(&mut node.output) {
                renamed.get(name).into_iter().for_each(|output| name.clone_from(output));
            }
        }
        let graph = without_dead_code(graph, ports);
        let version = self.opset.get().max(OPSET);
        let mut opset_import = vec![OperatorSetIdProto { domain: String::new(), version }];
        if graph.node.iter().any(|node| node.domain == QONNX_DOMAIN) {
            opset_import.push(OperatorSetIdProto { domain: QONNX_DOMAIN.into(), version: 1 });
        }
        ModelProto {
            ir_version: 8,
            producer_name: "bitgrad".into(),
            producer_version: env!("CARGO_PKG_VERSION").into(),
            graph: Some(graph),
            opset_import,
            ..Default::default()
        }
    }
}

fn without_dead_code(graph: GraphProto, ports: GraphProto) -> GraphProto {
    let GraphProto { mut node, mut initializer, .. } = graph;
    let mut live: HashSet<_> = ports.output.iter().map(|output| output.name.clone()).collect();
    node.reverse();
    node.retain(|node| {
        let is_live = node.output.iter().any(|output| live.contains(output));
        live.extend(node.input.iter().filter(|_| is_live).cloned());
        is_live
    });
    node.reverse();
    initializer.retain(|tensor| live.contains(&tensor.name));
    GraphProto { node, initializer, ..ports }
}

pub(super) fn value_info(name: &str, element: DataType, dim: Vec<Dimension>) -> ValueInfoProto {
    let shape = Some(TensorShapeProto { dim });
    let tensor_type = Some(TensorTypeProto { elem_type: element.into(), shape });
    ValueInfoProto { name: name.into(), r#type: Some(TypeProto { tensor_type }) }
}
