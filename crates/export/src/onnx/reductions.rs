//! Sums, maxima, moments and sorting.

use std::ops::Range;

use bitgrad_ir::{Node, Reduction};
use bitgrad_onnx::DataType;
use bitgrad_runtime::internal::Size;

use super::builder::Attribute;
use super::translator::Translator;
use super::values::{Layout, working_type};

impl Translator<'_> {
    fn reduced(&self, node: &Node, layout: Layout) -> (String, DataType) {
        let element = working_type(self.values.dtype(node.operands[0]));
        (self.values.get(node.operands[0], element, layout), element)
    }

    pub fn reduce(&self, node: &Node, kind: Reduction, axes: Range<usize>) {
        let layout = self.values.layout(node.operands[0]);
        let places = axes.clone().map(|axis| layout.axis(axis));
        let (builder, (x, element)) = (self.builder, self.reduced(node, layout));
        let name = match kind {
            Reduction::ArgMax => return self.argmax(node, axes),
            _ if axes.is_empty() => x,
            Reduction::Sum => builder.op("ReduceSum", &[&x, &builder.indices(places)]),
            Reduction::Max => builder.op_with("ReduceMax", &[&x], vec![("axes", places.collect())]),
        };
        self.values.define(node.results[0], name, element, layout);
    }

    /// ONNX's takes one axis, so several are merged.
    fn argmax(&self, node: &Node, Range { start, end }: Range<usize>) {
        let (builder, (mut x, _)) = (self.builder, self.reduced(node, Layout::Plain));
        if end != start + 1 {
            let rank = self.values.rank(node.operands[0]);
            let [front, back] = [0..start, end..rank].map(|axes| builder.sizes_of(&x, axes));
            x = builder
                .op("Reshape", &[&x, &builder.concat(&[front, builder.ints(&[-1]), back], 0)]);
        }
        let attributes = vec![("axis", start.into()), ("keepdims", (end > start).into())];
        let name = builder.unsqueeze(&builder.op_with("ArgMax", &[&x], attributes), start + 1..end);
        self.values.define(node.results[0], name, DataType::Int64, Layout::Plain);
    }

    pub fn column_sum(&self, node: &Node) {
        let (builder, layout) = (self.builder, self.values.layout(node.operands[0]));
        let (x, element) = self.reduced(node, layout);
        let name = match self.values.rank(node.operands[0]) {
            0 => builder.unsqueeze(&x, [0]),
            1 => x,
            rank => {
                let axes = builder.indices((0..rank - 1).map(|axis| layout.axis(axis)));
                builder.op_with("ReduceSum", &[&x, &axes], vec![("keepdims", false.into())])
            }
        };
        self.values.define(node.results[0], name, element, Layout::Plain);
    }

    pub fn moments(&self, node: &Node) {
        let (builder, layout) = (self.builder, self.values.layout(node.operands[0]));
        let (x, element) = self.reduced(node, layout);
        let axis = layout.axis(self.values.rank(node.operands[0]) - 1);
        let mean_of = |x: &str| {
            builder.op_with("ReduceMean", &[x], vec![("axes", Attribute::from_iter([axis]))])
        };
        let mean = mean_of(&x);
        let centred = builder.op("Sub", &[&x, &mean]);
        let variance = mean_of(&builder.op("Mul", &[&centred, &centred]));
        let epsilon = self.values.get(node.operands[1], element, Layout::Plain);
        let deviation = builder.op("Sqrt", &[&builder.op("Add", &[&variance, &epsilon])]);
        let name = builder.concat(&[mean, deviation], axis);
        self.values.define(node.results[0], name, element, layout);
    }

    pub fn argsort(&self, node: &Node, descending: bool, count: Size) {
        let (x, _) = self.reduced(node, Layout::Plain);
        let inputs = [&*x, &self.symbols.get(count)];
        let mut results =
            self.builder.node("", "TopK", &inputs, vec![("largest", descending.into())], 2);
        self.values.define(node.results[0], results.remove(1), DataType::Int64, Layout::Plain);
    }
}
