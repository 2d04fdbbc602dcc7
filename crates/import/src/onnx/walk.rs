//! Visits the nodes that the outputs need, in the file's order.

use std::collections::{HashMap, HashSet};

use bitgrad_autograd::{DType, Result, Tensor, try_ops};
use bitgrad_ir::MAX_RANK;
use bitgrad_onnx::{GraphProto, NodeProto, TensorProto};

use super::file::{File, too_many_nodes};
use super::interface::{Port, layer_name, port_dtype};
use super::node::{Node, Operand, open_size};
use super::parameters::Parameters;
use super::precisions::Precisions;
use super::refusals::Refusals;
use super::{ops, tensors};
use crate::layout::{Kind, Size, View, Writer};
use crate::limits::{damaged, unsupported};

/// How many of the graph's nodes may be written for each node that a file may have.
const GROWTH: usize = 8;

enum Slot<'a> {
    /// An initializer that no node has read yet.
    Stored(&'a TensorProto),
    Ready(Operand),
    /// Its node was refused, which has been noted.
    Refused,
}

pub(super) struct Walk<'a> {
    file: &'a File,
    writer: &'a Writer,
    max_layers: usize,
    tensors: HashMap<&'a str, Slot<'a>>,
    functions: HashSet<(&'a str, &'a str)>,
    parameters: Parameters<'a>,
    precisions: Precisions<'a>,
    refusals: Refusals,
}

impl<'a> Walk<'a> {
    pub fn new(file: &'a File, writer: &'a Writer, inputs: &'a [Port], max_layers: usize) -> Self {
        let input = |(at, port): (usize, &'a Port)| {
            (&*port.input.name, Slot::Ready(writer.input(at, port.kind).into()))
        };
        let tensors = inputs.iter().enumerate().map(input).collect();
        let functions = file.functions.iter().map(|own| (&*own.domain, &*own.name)).collect();
        let (parameters, precisions, refusals) = Default::default();
        Self { file, writer, max_layers, tensors, functions, parameters, precisions, refusals }
    }

    /// For each output's name and tensor: its name, its view and its dtype.
    pub fn results<'n>(
        mut self,
        outputs: &[(&'n str, &'a str)],
    ) -> Result<Vec<(&'n str, View, DType)>> {
        let tensors: Vec<_> = outputs.iter().map(|&(_, tensor)| tensor).collect();
        let operands = self.graph(&self.file.graph, &tensors);
        self.refusals.check()?;
        let result = |(&(name, _), operand): (&(&'n str, _), Operand)| {
            let view = operand.view(self.writer)?;
            let dtype = port_dtype(view.kind);
            Ok((name, view, dtype))
        };
        outputs.iter().zip(operands?.expect("nothing was refused")).map(result).collect()
    }

    /// `None` if one of the `results` follows from a node that was refused.
    fn graph(
        &mut self,
        graph: &'a GraphProto,
        results: &[&'a str],
    ) -> Result<Option<Vec<Operand>>> {
        let stored = graph.initializer.iter().map(|tensor| (&*tensor.name, Slot::Stored(tensor)));
        self.tensors.extend(stored);
        self.parameters.note_graph(graph);
        self.precisions.note_graph(graph);
        let mut wanted: HashSet<&str> = results.iter().copied().collect();
        let mut nodes = Vec::new();
        for node in graph.node.iter().rev() {
            if node.output.iter().any(|name| !name.is_empty() && wanted.contains(&**name)) {
                note_reads(node, &mut wanted);
                nodes.push(node);
            }
        }
        for node in nodes.into_iter().rev() {
            let layer = layer_name(node);
            self.writer.set_path(&layer);
            let results = self.node(node, &wanted).unwrap_or_else(|error| {
                self.refusals.note(&node.op_type, layer, error);
                None
            });
            let is_float = |result: &_| matches!(result, Operand::View(x) if x.kind == Kind::Float);
            self.precisions.note_node(node, results.iter().flatten().map(is_float));
            let slots = results.into_iter().flatten().map(Slot::Ready);
            let slots = slots.chain(std::iter::repeat_with(|| Slot::Refused));
            self.tensors.extend(node.output.iter().map(|name| &**name).zip(slots));
            if self.writer.len() > self.max_layers.saturating_mul(GROWTH) {
                return Err(too_many_nodes(self.max_layers));
            }
        }
        results.iter().map(|name| self.tensor(name)).collect()
    }

    fn node(
        &mut self,
        proto: &'a NodeProto,
        wanted: &HashSet<&str>,
    ) -> Result<Option<Vec<Operand>>> {
        if self.functions.contains(&(&*proto.domain, &*proto.op_type)) && !ops::is_qonnx(proto) {
            return Err(unsupported(
                "the model's own functions are not supported; expand them with \
                 `onnx.inliner.inline_local_functions`",
            ));
        }
        // This comes first, so that a node behind a refused one is still checked.
        let op = ops::find(proto)?;
        let mut inputs = Vec::new();
        for name in &proto.input {
            match (!name.is_empty()).then(|| self.tensor(name)).transpose()? {
                Some(None) => return Ok(None),
                operand => inputs.push(operand.flatten()),
            }
        }
        let (opset, rounding) = (self.file.opset, self.precisions.rounding(proto));
        let node = Node { writer: self.writer, proto, inputs, opset, rounding };
        let results = match op {
            ops::Op::Constant => vec![try_ops(|| self.constant(&node))??],
            ops::Op::ConstantOfShape => vec![try_ops(|| self.constant_of_shape(&node))??],
            ops::Op::If => return self.branch(&node, proto),
            ops::Op::Scan => match self.scan(&node, proto)? {
                Some(results) => results,
                None => return Ok(None),
            },
            ops::Op::Plain(op) => try_ops(|| ops::apply(op, &node))??,
        };
        let is_wanted = |name: &String| !name.is_empty() && wanted.contains(&**name);
        if proto.output.iter().skip(results.len()).any(is_wanted) {
            return Err(unsupported(format!("output {} is not supported", results.len())));
        }
        results.iter().try_for_each(check_shape)?;
        Ok(Some(results))
    }

    /// `None` if its node was refused.
    fn tensor(&mut self, name: &str) -> Result<Option<Operand>> {
        let undefined = || damaged(format!("no earlier node gives the tensor {name:?}"));
        let slot = self.tensors.get_mut(name).ok_or_else(undefined)?;
        if let Slot::Stored(proto) = *slot {
            *slot = Slot::Refused;
            let decoded = try_ops(|| tensors::decode(self.file, self.writer, proto, Some(name)))?;
            if let Ok(Operand::View(x)) = &decoded {
                self.writer.offer_parameter(x, |value| self.parameters.includes(name, value));
            }
            *slot = Slot::Ready(decoded.map_err(|error| error.context(format!("{name:?}")))?);
        }
        Ok(if let Slot::Ready(operand) = slot { Some(operand.clone()) } else { None })
    }

    fn constant(&self, node: &Node) -> Result<Operand> {
        let [value] = &node.proto.attribute[..] else { return Err(damaged("it needs one value")) };
        let floats = |tensor| self.writer.constant(tensor, Kind::Float, None).into();
        match (&*value.name, &value.t) {
            ("value", Some(tensor)) => tensors::decode(self.file, self.writer, tensor, None),
            ("value_float", _) => Ok(floats(node.float("value_float", 0.0).into())),
            ("value_floats", _) => Ok(floats(Tensor::new(&value.floats, [value.floats.len()])?)),
            ("value_int", _) => Ok(Operand::integers(&[node.int("value_int", 0)], true)),
            ("value_ints", _) => tensors::of_integers(
                self.writer,
                &value.ints,
                &[value.ints.len()],
                Kind::INDEX,
                None,
            ),
            _ => Err(damaged("its value is missing")),
        }
    }

    fn constant_of_shape(&self, node: &Node) -> Result<Operand> {
        let value = match node.attribute("value").and_then(|value| value.t.as_ref()) {
            Some(tensor) => {
                tensors::decode(self.file, self.writer, tensor, None)?.view(self.writer)?
            }
            None => self.writer.float(0.0),
        };
        let value = self.writer.reshape(&value, &[])?;
        Ok(self.writer.expand(&value, &node.required_sizes(0)?)?.into())
    }

    /// Exporters ask whether an axis has size 1, which is known before the model runs.
    fn branch(&mut self, node: &Node, proto: &'a NodeProto) -> Result<Option<Vec<Operand>>> {
        let condition = node.input(0)?;
        let follows_data = self.writer.follows_data(&condition);
        let condition = try_ops(|| self.writer.number(&condition))??;
        let condition = condition.ok_or_else(|| match follows_data {
            true => unsupported("its condition must follow from constants and shapes alone"),
            false => open_size("its condition"),
        })?;
        let name = if condition != 0.0 { "then_branch" } else { "else_branch" };
        let graph = subgraph(proto, name).filter(|graph| graph.output.len() == proto.output.len());
        let graph = graph.ok_or_else(|| damaged(format!("`{name}` does not give its outputs")))?;
        self.graph(graph, &output_names(graph))
    }

    fn scan(&mut self, node: &Node, proto: &'a NodeProto) -> Result<Option<Vec<Operand>>> {
        let body = subgraph(proto, "body").ok_or_else(|| damaged("its body is missing"))?;
        let scan = try_ops(|| ops::Scan::open(node, body))??;
        // The body's names hide those around it, and end with it.
        let inputs = body.input.iter().map(|input| &*input.name);
        let given = body.node.iter().flat_map(|node| &node.output).map(|name| &**name);
        let names = inputs.clone().chain(given).chain(body.initializer.iter().map(|it| &*it.name));
        let hidden: Vec<_> = names.map(|name| (name, self.tensors.remove(name))).collect();
        self.tensors.extend(inputs.zip(scan.stand_ins().map(|x| Slot::Ready(x.clone().into()))));
        let results = self.graph(body, &output_names(body));
        for (name, slot) in hidden.into_iter().rev() {
            self.tensors.remove(name);
            self.tensors.extend(slot.map(|slot| (name, slot)));
        }
        let Some(results) = results? else { return Ok(None) };
        let results = results.iter().map(|x| x.view(self.writer)).collect::<Result<Vec<_>>>()?;
        let results = try_ops(|| scan.close(self.writer, &results))??;
        Ok(Some(results.into_iter().map(Operand::from).collect()))
    }
}

fn subgraph<'a>(node: &'a NodeProto, name: &str) -> Option<&'a GraphProto> {
    node.attribute.iter().find(|attribute| attribute.name == name)?.g.as_deref()
}

fn output_names(graph: &GraphProto) -> Vec<&str> {
    graph.output.iter().map(|output| &*output.name).collect()
}

/// A branch reads the tensors around it without listing them.
fn note_reads<'a>(node: &'a NodeProto, names: &mut HashSet<&'a str>) {
    names.extend(node.input.iter().map(|name| &**name));
    for graph in node.attribute.iter().filter_map(|attribute| attribute.g.as_deref()) {
        names.extend(graph.output.iter().map(|output| &*output.name));
        graph.node.iter().for_each(|node| note_reads(node, names));
    }
}

fn check_shape(operand: &Operand) -> Result<()> {
    let Operand::View(x) = operand else { return Ok(()) };
    let fits = |size: &Size| size.known().is_none_or(|size| (0..=i32::MAX.into()).contains(&size));
    if x.rank() > MAX_RANK {
        return Err(unsupported(format!("a tensor can have {MAX_RANK} axes at most")));
    }
    x.shape.iter().all(fits).then_some(()).ok_or_else(|| {
        damaged(format!("its result cannot have the shape {}", Size::list(&x.shape)))
    })
}
