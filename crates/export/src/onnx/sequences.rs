//! Scans and attention.

use bitgrad_autograd::Result;
use bitgrad_ir::{Node, Scan, Value};
use bitgrad_onnx::{DataType, Dimension, GraphProto};
use bitgrad_runtime::internal::{Size, encode};

use super::OnnxOps;
use super::builder::{Attribute, value_info};
use super::translator::Translator;
use super::values::{Layout, Values, working_type};

impl Translator<'_> {
    /// The body reads no value of the outer graph, since qonnx runs each node by itself. Shared
    /// constants are the body's own, and other shared values are carried unchanged.
    pub fn scan(&self, node: &Node, scan: &Scan, sizes: &[Size]) -> Result<()> {
        let (values, layout) = (self.values, scan.layout());
        let is_varying = |&at: &usize| values.constant(node.operands[at]).is_none();
        let shared: Vec<_> =
            (scan.first_shared()..node.operands.len()).filter(is_varying).collect();
        let passed = (0..layout.carried).chain(shared.iter().copied());
        let passed: Vec<_> = passed.chain(layout.carried..scan.first_shared()).collect();
        let element = |value| working_type(values.dtype(value));
        let outer = passed.iter().map(|&at| node.operands[at]);
        let inputs: Vec<_> = outer.map(|it| values.get(it, element(it), Layout::Plain)).collect();

        let body = self.builder.subgraph(|| self.body(node, scan, &passed, &shared, sizes))?;
        let directions = |count| std::iter::repeat_n(usize::from(layout.reverse), count).collect();
        let mut attributes = vec![
            ("body", Attribute::Graph(body)),
            ("num_scan_inputs", layout.sequences.len().into()),
            ("scan_input_axes", layout.sequences.iter().copied().collect()),
            ("scan_input_directions", directions(layout.sequences.len())),
        ];
        if !layout.stacked.is_empty() {
            attributes.push(("scan_output_axes", layout.stacked.iter().copied().collect()));
            attributes.push(("scan_output_directions", directions(layout.stacked.len())));
        }
        let inputs: Vec<_> = inputs.iter().map(String::as_str).collect();
        let count = node.results.len() + shared.len();
        let mut names = self.builder.node("", "Scan", &inputs, attributes, count);
        names.drain(layout.carried..layout.carried + shared.len());
        for (&result, name) in node.results.iter().zip(names) {
            values.define(result, name, element(result), Layout::Plain);
        }
        Ok(())
    }

    /// `passed` and `shared` are positions among the operands: the body's inputs, and those of them
    /// that it hands on as they are.
    fn body(
        &self,
        node: &Node,
        scan: &Scan,
        passed: &[usize],
        shared: &[usize],
        sizes: &[Size],
    ) -> Result<GraphProto> {
        let (builder, body) = (self.builder, scan.body());
        // ONNX Runtime runs the body for qonnx too, and knows no quantizer.
        let (values, symbols) =
            (Values::new(builder, body, OnnxOps::Standard), self.symbols.anew());
        let element = |value: Value| working_type(values.dtype(value));
        // ONNX Runtime needs each rank, and works out the sizes.
        let port = |name: &str, value: Value| {
            value_info(name, element(value), vec![Dimension::default(); values.rank(value)])
        };
        let mut ports = GraphProto { name: builder.fresh("step"), ..Default::default() };
        for value in passed.iter().map(|&at| body.inputs()[at]) {
            let name = builder.fresh(&format!("{}/input", ports.name));
            ports.input.push(port(&name, value));
            values.define(value, name, element(value), Layout::Plain);
        }
        for (&inner, &outer) in body.inputs().iter().zip(&node.operands).skip(scan.first_shared()) {
            self.values
                .constant(outer)
                .into_iter()
                .for_each(|it| values.define_constant(inner, it));
        }

        // The scan's attributes end with each node's tag, attributes and operands, both behind a count.
        let attributes = |node: &Node| encode(&node.op).map_or(0, |(_, own)| own.len());
        let length = |node: &Node| 3 + attributes(node) + node.operands.len();
        let mut start = sizes.len() - body.nodes().iter().map(length).sum::<usize>();
        let translator = Translator::new(&values, &symbols);
        for node in body.nodes() {
            translator.add(node, &sizes[start + 2..][..attributes(node)])?;
            start += length(node);
        }

        let (states, stacked) = body.outputs().split_at(scan.layout().carried);
        let unchanged = shared.iter().map(|&at| &body.inputs()[at]);
        for &value in states.iter().chain(unchanged).chain(stacked) {
            let name = builder.op("Identity", &[&values.get(value, element(value), Layout::Plain)]);
            ports.output.push(port(&name, value));
        }
        Ok(ports)
    }

    /// ONNX has no such op before opset 23, so the scores are all computed.
    pub fn attention(&self, node: &Node, causal: bool) {
        let (builder, values) = (self.builder, self.values);
        let element = working_type(values.dtype(node.results[0]));
        let heads = |at: usize| values.graph.type_of(node.operands[at]).shape[2];
        let [q, k, v] =
            [(0, [0, 2, 1, 3]), (1, [0, 2, 3, 1]), (2, [0, 2, 1, 3])].map(|(at, order)| {
                let x = builder
                    .transpose(&values.get(node.operands[at], element, Layout::Plain), order);
                if heads(at) == heads(0) {
                    return x;
                }
                let groups =
                    builder.indices((0..heads(0)).map(|head| head / (heads(0) / heads(at))));
                builder.op_with("Gather", &[&x, &groups], vec![("axis", 1.into())])
            });
        let is_earlier = causal.then(|| {
            let queries = builder.unsqueeze(&builder.range(&builder.sizes_of(&q, 2..3)), [1]);
            builder.op("LessOrEqual", &[&builder.range(&builder.sizes_of(&k, 3..4)), &queries])
        });
        let mask = node.operands.get(3).map(|&it| values.get(it, DataType::Bool, Layout::Plain));
        let is_seen =
            mask.into_iter().chain(is_earlier).reduce(|a, b| builder.op("And", &[&a, &b]));
        let masked = |x: String, elsewhere| match &is_seen {
            Some(is_seen) => {
                builder.op("Where", &[is_seen, &x, &builder.scalar(element, elsewhere)])
            }
            None => x,
        };
        let scores = masked(builder.op("MatMul", &[&q, &k]), f64::NEG_INFINITY);
        // A query that sees no key has NaN for weights, and gets zeros.
        let weights = masked(builder.op("Softmax", &[&scores]), 0.0);
        let name = builder.transpose(&builder.op("MatMul", &[&weights, &v]), [0, 2, 1, 3]);
        values.define(node.results[0], name, element, Layout::Plain);
    }
}
