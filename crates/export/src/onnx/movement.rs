//! Ops that only rearrange, select or repeat elements.

use bitgrad_ir::{Node, Value};
use bitgrad_onnx::DataType;
use bitgrad_runtime::internal::Size;

use super::builder::Attribute;
use super::translator::Translator;
use super::values::{Holder, Layout, working_type};

impl Translator<'_> {
    /// The first operand in a layout, with the type that it is in.
    fn moved(&self, node: &Node, layout: Layout) -> (String, DataType) {
        let x = node.operands[0];
        let element = working_type(self.values.dtype(x));
        let name = match self.values.constant(x) {
            // A table of codes keeps its width.
            Some(_) => self.factor(x, element, layout),
            None => self.values.get(x, element, layout),
        };
        (name, element)
    }

    pub fn broadcast(&self, node: &Node, sizes: &[Size]) {
        let (x, element) = self.moved(node, Layout::Plain);
        let own = self.values.graph.type_of(node.operands[0]).shape;
        let mut sizes = sizes.to_vec();
        // `Expand` keeps an axis for which it is given 1, so most open sizes need not be computed.
        for (size, _) in sizes.iter_mut().rev().zip(own.iter().rev()).filter(|(_, own)| **own != 1)
        {
            *size = Size::Fixed(1);
        }
        let name = self.builder.op("Expand", &[&x, &self.symbols.vector(&sizes)]);
        self.values.define(node.results[0], name, element, Layout::Plain);
    }

    pub fn reshape(&self, node: &Node, sizes: &[Size]) {
        let (values, x, result) = (self.values, node.operands[0], node.results[0]);
        let element = working_type(values.dtype(x));
        let (from, native) = (values.graph.type_of(x).shape, values.native(x));
        if let [_, Size::Fixed(columns)] = *sizes
            && from.rank() > 2
            && from.columns() == columns
            && native.is_some()
            && self.dense_inputs.contains(&result)
        {
            let holder = values.holder(x, element, Layout::Plain);
            return values.add_holder(result, Holder { layout: Layout::RowsOf(x), ..holder });
        }
        // Rows that were never merged are in the same order.
        let layout =
            native.map(|holder| holder.layout).filter(|it| matches!(it, Layout::RowsOf(_)));
        let (x, _) = self.moved(node, layout.unwrap_or(Layout::Plain));
        let fixed: Vec<_> = sizes.iter().map(|&size| self.symbols.fixed(size)).collect();
        let is_empty = fixed.contains(&Some(0));
        let shape = if fixed.iter().filter(|size| size.is_none()).count() == 1 && !is_empty {
            let numbers = fixed.iter().map(|size| size.map_or(-1, |size| size as i64));
            self.builder.ints(&numbers.collect::<Vec<_>>())
        } else {
            self.symbols.vector(sizes)
        };
        let mut attributes = Vec::new();
        if is_empty {
            self.builder.need_opset(14);
            attributes.push(("allowzero", true.into()));
        }
        let name = self.builder.op_with("Reshape", &[&x, &shape], attributes);
        values.define(result, name, element, Layout::Plain);
    }

    pub fn permute(&self, node: &Node, order: &[usize]) {
        let (result, from) = (node.results[0], self.values.layout(node.operands[0]));
        let (x, element) = self.moved(node, from);
        // A channels-first input is turned around for the first convolution, which wants it as it was.
        let to = Layout::channels_first(order.len());
        let order: Vec<_> = order.iter().map(|&axis| from.axis(axis)).collect();
        if to.ordered(&order).is_sorted() {
            return self.values.define(result, x, element, to);
        }
        self.values.define(result, self.builder.transpose(&x, order), element, Layout::Plain);
    }

    pub fn slice(&self, node: &Node, axis: usize, start: Size, step: usize, len: Size) {
        let (builder, symbols) = (self.builder, self.symbols);
        let layout = self.values.layout(node.operands[0]);
        let (x, element) = self.moved(node, layout);
        let (axes, steps) = (builder.indices([layout.axis(axis)]), builder.indices([step]));
        let end = match (symbols.fixed(start), symbols.fixed(len)) {
            (Some(start), Some(len)) => builder.indices([start + len * step]),
            _ => {
                let span = builder.op("Mul", &[&symbols.get(len), &steps]);
                builder.op("Add", &[&symbols.get(start), &span])
            }
        };
        let name = builder.op("Slice", &[&x, &symbols.get(start), &end, &axes, &steps]);
        self.values.define(node.results[0], name, element, layout);
    }

    pub fn pad(&self, node: &Node, axis: usize, before: Size, size: Size) {
        let (builder, symbols, values) = (self.builder, self.symbols, self.values);
        let (layout, own) =
            (values.layout(node.operands[0]), values.graph.type_of(node.operands[0]));
        let (x, element) = self.moved(node, layout);
        let (rank, place) = (own.shape.rank(), layout.axis(axis));
        let mut pads = vec![Size::Fixed(0); 2 * rank];
        pads[place] = before;
        let pads = match (symbols.fixed(before), symbols.fixed(size)) {
            (Some(before), Some(size)) if !symbols.has_open_axes() => {
                pads[rank + place] = Size::Fixed(size - before - own.shape[axis]);
                symbols.vector(&pads)
            }
            _ => {
                let mut pads: Vec<_> = pads.into_iter().map(|pad| symbols.get(pad)).collect();
                let end =
                    builder.op("Add", &[&pads[place], &builder.sizes_of(&x, place..place + 1)]);
                pads[rank + place] = builder.op("Sub", &[&symbols.get(size), &end]);
                builder.concat(&pads, 0)
            }
        };
        let fill = values.get(node.operands[1], element, Layout::Plain);
        values.define(node.results[0], builder.op("Pad", &[&x, &pads, &fill]), element, layout);
    }

    pub fn concat(&self, node: &Node, axis: usize) {
        let (values, result) = (self.values, node.results[0]);
        let element = working_type(values.dtype(result));
        let mut layouts = node.operands.iter().map(|&part| values.layout(part));
        let layout = layouts.find(|&layout| layout != Layout::Plain).unwrap_or(Layout::Plain);
        let parts: Vec<_> =
            node.operands.iter().map(|&part| values.get(part, element, layout)).collect();
        values.define(result, self.builder.concat(&parts, layout.axis(axis)), element, layout);
    }

    pub fn gather(&self, node: &Node, axis: usize, batch: usize) {
        let (builder, values, [from, picks]) = (self.builder, self.values, two(node));
        let indices = values.get(picks, DataType::Int64, Layout::Plain);
        let keeps_axes = batch == 0 && values.rank(picks) == 1;
        let layout = if keeps_axes { values.layout(from) } else { Layout::Plain };
        let (x, element) = self.moved(node, layout);
        let name = if batch == 0 {
            builder.op_with("Gather", &[&x, &indices], vec![("axis", layout.axis(axis).into())])
        } else {
            // `GatherND` indexes the axis right behind the shared ones.
            let (rank, picked) = (values.rank(from), values.rank(picks));
            let order = (0..batch).chain([axis]).chain(batch..axis).chain(axis + 1..rank);
            let inputs = [&*builder.transpose(&x, order), &builder.unsqueeze(&indices, [picked])];
            let y = builder.op_with("GatherND", &inputs, vec![("batch_dims", batch.into())]);
            let (behind, rank) = (picked + axis - batch, values.rank(node.results[0]));
            let order = (0..batch).chain(picked..behind).chain(batch..picked).chain(behind..rank);
            builder.transpose(&y, order)
        };
        values.define(node.results[0], name, element, layout);
    }

    /// `ScatterElements` takes one index for each update, and one axis of them.
    pub fn scatter_add(&self, node: &Node, axis: usize, batch: usize, size: Size) {
        let (builder, values, [from, picks]) = (self.builder, self.values, two(node));
        let (updates, element) = self.moved(node, Layout::Plain);
        let (rank, picked) = (values.rank(from), values.rank(picks));
        let behind = axis + picked - batch;
        let indices = values.get(picks, DataType::Int64, Layout::Plain);
        let indices = builder.unsqueeze(&indices, (batch..axis).chain(behind..rank));
        let indices = builder.op("Expand", &[&indices, &builder.op("Shape", &[&updates])]);
        let around = |size| {
            let [front, back] =
                [0..axis, behind..rank].map(|axes| builder.sizes_of(&updates, axes));
            builder.concat(&[front, size, back], 0)
        };
        let merged = around(builder.ints(&[-1]));
        let zero = builder.scalar(element, 0.0);
        let zeros = builder.op("Expand", &[&zero, &around(self.symbols.get(size))]);
        let [indices, updates] = [&indices, &updates].map(|x| builder.op("Reshape", &[x, &merged]));
        let attributes = vec![("axis", axis.into()), ("reduction", Attribute::Text("add"))];
        builder.need_opset(16);
        let name = builder.op_with("ScatterElements", &[&zeros, &indices, &updates], attributes);
        values.define(node.results[0], name, element, Layout::Plain);
    }
}

fn two(node: &Node) -> [Value; 2] {
    [node.operands[0], node.operands[1]]
}
