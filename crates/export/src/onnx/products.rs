//! Matrix products, convolutions and pools.

use bitgrad_autograd::Result;
use bitgrad_ir::{Axis, Conv, Node, Value, Window};
use bitgrad_onnx::DataType::{self, Float};
use bitgrad_runtime::internal::Size;

use super::builder::{Attribute, Attributes};
use super::translator::Translator;
use super::values::{Layout, working_type};
use super::{OnnxOps, unsupported};

impl Translator<'_> {
    /// A factor with its axes in another order. Weights lie that way in the file.
    fn permuted(&self, value: Value, element: DataType, order: Vec<usize>) -> String {
        match self.values.constant(value) {
            Some(tensor) => self.constant_factor(&tensor.permute(order), element),
            None => self.builder.transpose(&self.factor(value, element, Layout::Plain), order),
        }
    }

    /// What a product computes in. Sums of codes are floats.
    fn sum_type(&self, node: &Node) -> DataType {
        match working_type(self.values.dtype(node.results[0])) {
            DataType::Double => DataType::Double,
            _ => Float,
        }
    }

    fn define_sums(&self, node: &Node, mut name: String, element: DataType, layout: Layout) {
        let is_exact = node.operands.iter().all(|&factor| self.values.dtype(factor).is_code());
        // ONNX Runtime would fold the scale that follows into the weights. A sum of 0 could then come
        // out just below it, and get the other sign.
        if is_exact && self.values.ops == OnnxOps::Standard {
            name = self.builder.op("Round", &[&name]);
        }
        self.values.define(node.results[0], name, element, layout);
    }

    pub fn matmul(&self, node: &Node, transposed: [bool; 2]) {
        let (element, rank) = (self.sum_type(node), self.values.rank(node.results[0]));
        let [a, b] = [0, 1].map(|side| {
            let mut order: Vec<_> = (0..rank).collect();
            order[rank - 2..].rotate_left(transposed[side].into());
            self.permuted(node.operands[side], element, order)
        });
        self.define_sums(node, self.builder.op("MatMul", &[&a, &b]), element, Layout::Plain);
    }

    /// `sizes` are the window's attributes.
    pub fn conv(&self, node: &Node, conv: &Conv, sizes: &[Size]) {
        if conv.window.axes().is_empty() {
            return self.dense(node, conv.groups, false);
        }
        let (builder, (mut x, weights, layout)) = (self.builder, self.conv_operands(node));
        let (pads, mut attributes) = (pads(sizes), geometry(&conv.window, conv.groups));
        match self.fixed_pads(&pads) {
            Some(fixed) if conv.fill.value() == 0 || fixed.iter().all(|&pad| pad == 0) => {
                attributes.push(("pads", fixed.into_iter().collect()));
            }
            _ => {
                let (none, (before, after)) = ([Size::Fixed(0); 2], pads.split_at(pads.len() / 2));
                let pads = self.symbols.vector(&[&none, before, &none, after].concat());
                x = builder
                    .op("Pad", &[&x, &pads, &builder.scalar(Float, conv.fill.value().into())]);
            }
        }
        self.define_sums(node, builder.op_with("Conv", &[&x, &weights], attributes), Float, layout);
    }

    /// `sizes` are the window's attributes, and then the result's shape.
    pub fn conv_transpose(&self, node: &Node, conv: &Conv, sizes: &[Size]) {
        let axes = conv.window.axes();
        if axes.is_empty() {
            return self.dense(node, conv.groups, true);
        }
        let (builder, (x, weights, layout)) = (self.builder, self.conv_operands(node));
        let (mut attributes, rank) = (geometry(&conv.window, conv.groups), axes.len());
        let name = if self.symbols.has_open_axes() {
            // All that any size could need is computed, and then cut.
            attributes.push(("output_padding", axes.iter().map(|axis| axis.stride - 1).collect()));
            let all = builder.op_with("ConvTranspose", &[&x, &weights], attributes);
            let starts = self.symbols.vector(&pads(sizes)[..rank]);
            let lengths = self.symbols.vector(&sizes[sizes.len() - rank - 1..][..rank]);
            let ends = builder.op("Add", &[&starts, &lengths]);
            builder.op("Slice", &[&all, &starts, &ends, &builder.indices(2..rank + 2)])
        } else {
            let [from, to] =
                [node.operands[0], node.results[0]].map(|it| self.values.graph.type_of(it).shape);
            // Where the taps end, and where the result does.
            let ends = (0..rank).map(|at| {
                let axis = axes[at];
                (
                    from[at + 1].saturating_sub(1) * axis.stride + axis.span(),
                    axis.before + to[at + 1],
                )
            });
            let cut = ends.clone().map(|(taps, result)| taps.saturating_sub(result));
            let added = ends.map(|(taps, result)| result.saturating_sub(taps));
            attributes.push(("pads", axes.iter().map(|axis| axis.before).chain(cut).collect()));
            attributes.push(("output_padding", added.collect()));
            builder.op_with("ConvTranspose", &[&x, &weights], attributes)
        };
        self.define_sums(node, name, Float, layout);
    }

    /// ONNX Runtime has no convolution of doubles, so these are floats.
    fn conv_operands(&self, node: &Node) -> (String, String, Layout) {
        let rank = self.values.rank(node.operands[0]);
        let layout = Layout::channels_first(rank);
        let order = [rank - 1, rank - 2].into_iter().chain(0..rank - 2).collect();
        let x = self.factor(node.operands[0], Float, layout);
        (x, self.permuted(node.operands[1], Float, order), layout)
    }

    fn dense(&self, node: &Node, groups: usize, is_transposed: bool) {
        let (builder, x, weights) = (self.builder, node.operands[0], node.operands[1]);
        if groups > 1 {
            let x = builder.unsqueeze(&self.factor(x, Float, Layout::Plain), [2]);
            let weights = builder.unsqueeze(&self.permuted(weights, Float, vec![1, 0]), [2]);
            let op = if is_transposed { "ConvTranspose" } else { "Conv" };
            let attributes =
                geometry(&Window::new(&[Axis::UNIT]).expect("it has one axis"), groups);
            let y = builder.op_with(op, &[&x, &weights], attributes);
            let name = builder.op("Squeeze", &[&y, &builder.indices([2])]);
            return self.define_sums(node, name, Float, Layout::Plain);
        }
        let layout = self.values.native(x).map_or(Layout::Plain, |holder| holder.layout);
        let (element, order) = (self.sum_type(node), if is_transposed { [1, 0] } else { [0, 1] });
        let inputs =
            [&*self.factor(x, element, layout), &self.permuted(weights, element, order.into())];
        self.define_sums(node, builder.op("MatMul", &inputs), element, layout);
    }

    /// `sizes` are the window's attributes.
    pub fn pool(&self, node: &Node, op: &str, window: &Window, sizes: &[Size]) -> Result<()> {
        let (values, x, axes) = (self.values, node.operands[0], window.axes());
        if axes.is_empty() {
            self.alias(node);
            return Ok(());
        }
        let (shape, mut attributes) = (values.graph.type_of(x).shape, taps_and_strides(window));
        let is_same = |(axis, &size): (&Axis, &usize)| axis.padded_same(size) == *axis;
        let has_open_window =
            sizes[1..].chunks(5).any(|axis| self.fixed_pads(&axis[..3]).is_none());
        attributes.push(match self.fixed_pads(&pads(sizes)) {
            _ if has_open_window => {
                return Err(unsupported("a pool's window follows an open size"));
            }
            Some(fixed) => ("pads", fixed.into_iter().collect()),
            None if axes.iter().zip(&shape[1..]).all(is_same) => {
                ("auto_pad", Attribute::Text("SAME_UPPER"))
            }
            None => return Err(unsupported("a pool's padding follows an open size")),
        });
        let layout = Layout::channels_first(shape.rank());
        let name = self.builder.op_with(op, &[&values.get(x, Float, layout)], attributes);
        values.define(node.results[0], self.rounded(name, values.dtype(x)), Float, layout);
        Ok(())
    }

    fn fixed_pads(&self, sizes: &[Size]) -> Option<Vec<usize>> {
        sizes.iter().map(|&size| self.symbols.fixed(size)).collect()
    }
}

/// From a window's attributes: the padding in front of each axis, and then that behind each.
fn pads(sizes: &[Size]) -> Vec<Size> {
    let rank = if let Size::Fixed(rank) = sizes[0] { rank } else { 0 };
    let axes = || sizes[1..].chunks(5).take(rank);
    axes().map(|axis| axis[3]).chain(axes().map(|axis| axis[4])).collect()
}

fn taps_and_strides(window: &Window) -> Attributes {
    let each = |field: fn(&Axis) -> usize| window.axes().iter().map(field).collect();
    vec![("kernel_shape", each(|axis| axis.size)), ("strides", each(|axis| axis.stride))]
}

fn geometry(window: &Window, groups: usize) -> Attributes {
    let mut attributes = taps_and_strides(window);
    attributes.push(("dilations", window.axes().iter().map(|axis| axis.dilation).collect()));
    attributes.push(("group", groups.into()));
    attributes
}
