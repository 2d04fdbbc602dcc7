//! The ONNX tensors that hold each of a graph's values.
//!
//! A value is defined in whatever type and layout its op gives, and converted when an op needs
//! another. So a chain of convolutions has no transposes, and integer sums stay floats.

use std::cell::RefCell;

use bitgrad_autograd::{DType, Tensor};
use bitgrad_ir::{Graph, Repr, Value, narrow_integers};
use bitgrad_onnx::DataType;

use super::OnnxOps;
use super::builder::Builder;

/// How an ONNX tensor's axes stand to those of the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layout {
    Plain,
    /// Broadcast to this rank, with its last axis moved behind its first.
    ChannelsFirst(usize),
    /// A matrix whose rows are still the leading axes of this other value, as a dense layer's are.
    RowsOf(Value),
}

impl Layout {
    /// What ONNX's convolutions and pools take.
    pub fn channels_first(rank: usize) -> Self {
        if rank > 2 { Self::ChannelsFirst(rank) } else { Self::Plain }
    }

    /// Where an axis of the value lies.
    pub fn axis(self, axis: usize) -> usize {
        match self {
            Self::ChannelsFirst(rank) if axis == rank - 1 => 1,
            Self::ChannelsFirst(_) if axis > 0 => axis + 1,
            _ => axis,
        }
    }

    /// Sizes, or anything else that each axis has, in this layout's order.
    pub fn ordered<T: Copy>(self, of_axes: &[T]) -> Vec<T> {
        let mut ordered = of_axes.to_vec();
        if let Self::ChannelsFirst(_) = self {
            ordered[1..].rotate_right(1);
        }
        ordered
    }
}

#[derive(Clone)]
pub(super) struct Holder {
    pub name: String,
    pub element: DataType,
    pub layout: Layout,
    /// Whether it comes straight from a quantizer, which tells a reader its width.
    pub is_quantized: bool,
}

#[derive(Clone, Default)]
struct Entry {
    constant: Option<Tensor>,
    /// Unless it is a constant, the first is the one that its op gave.
    holders: Vec<Holder>,
}

pub(super) struct Values<'a> {
    pub builder: &'a Builder,
    pub graph: &'a Graph,
    pub ops: OnnxOps,
    entries: RefCell<Vec<Entry>>,
}

impl<'a> Values<'a> {
    pub fn new(builder: &'a Builder, graph: &'a Graph, ops: OnnxOps) -> Self {
        Self { builder, graph, ops, entries: vec![Entry::default(); graph.value_count()].into() }
    }

    pub fn rank(&self, value: Value) -> usize {
        self.graph.type_of(value).shape.rank()
    }

    pub fn dtype(&self, value: Value) -> DType {
        self.graph.type_of(value).dtype
    }

    pub fn define(&self, value: Value, name: String, element: DataType, layout: Layout) {
        self.add_holder(value, Holder { name, element, layout, is_quantized: false });
    }

    pub fn add_holder(&self, value: Value, holder: Holder) {
        self.entries.borrow_mut()[value.index()].holders.push(holder);
    }

    pub fn define_constant(&self, value: Value, tensor: Tensor) {
        self.entries.borrow_mut()[value.index()].constant = Some(tensor);
    }

    pub fn is_defined(&self, value: Value) -> bool {
        self.constant(value).is_some() || self.native(value).is_some()
    }

    pub fn constant(&self, value: Value) -> Option<Tensor> {
        self.entries.borrow()[value.index()].constant.clone()
    }

    /// Its one element, if it is a constant that has no other.
    pub fn number(&self, value: Value) -> Option<f64> {
        self.constant(value).filter(|tensor| tensor.size() == 1).map(|tensor| tensor.item())
    }

    /// What its op gave. A constant has nothing of the kind.
    pub fn native(&self, value: Value) -> Option<Holder> {
        let entry = &self.entries.borrow()[value.index()];
        entry.holders.first().filter(|_| entry.constant.is_none()).cloned()
    }

    /// The layout that it already has, for an op that keeps its axes apart.
    pub fn layout(&self, value: Value) -> Layout {
        match self.native(value).map(|holder| holder.layout) {
            Some(layout @ Layout::ChannelsFirst(_)) => layout,
            _ => Layout::Plain,
        }
    }

    /// The name of the value in this type and layout.
    pub fn get(&self, value: Value, element: DataType, layout: Layout) -> String {
        self.holder(value, element, layout).name
    }

    pub fn holder(&self, value: Value, element: DataType, layout: Layout) -> Holder {
        let layout = self.needed_layout(value, layout);
        let known = self.entries.borrow()[value.index()].holders.clone();
        let fits = |holder: &&Holder| holder.element == element && holder.layout == layout;
        if let Some(holder) = known.iter().rev().find(fits) {
            return holder.clone();
        }
        let holder = match self.constant(value) {
            Some(tensor) => {
                let name = initializer(self.builder, &arranged(&tensor, layout), element);
                Holder { name, element, layout, is_quantized: false }
            }
            None if known[0].element == element => self.rearranged(value, &known[0], layout),
            None if known[0].layout == layout => {
                let name = self.builder.cast(&known[0].name, element);
                Holder { name, element, layout, is_quantized: false }
            }
            None => self.rearranged(value, &self.holder(value, element, known[0].layout), layout),
        };
        self.add_holder(value, holder.clone());
        holder
    }

    /// One number, or one row, broadcasts alike in several layouts.
    fn needed_layout(&self, value: Value, layout: Layout) -> Layout {
        let has_it = self.native(value).is_some_and(|holder| holder.layout == layout);
        match layout {
            _ if self.rank(value) == 0 => Layout::Plain,
            Layout::RowsOf(_) if !has_it => Layout::Plain,
            _ => layout,
        }
    }

    fn rearranged(&self, value: Value, from: &Holder, layout: Layout) -> Holder {
        let (builder, rank) = (self.builder, self.rank(value));
        let name = match (from.layout, layout) {
            (Layout::ChannelsFirst(_), Layout::Plain) => {
                builder.transpose(&from.name, (0..rank).map(|axis| from.layout.axis(axis)))
            }
            (Layout::RowsOf(source), Layout::Plain) => {
                let axis = self.rank(source) - 1;
                builder.op_with("Flatten", &[&from.name], vec![("axis", axis.into())])
            }
            (Layout::Plain, Layout::ChannelsFirst(wide)) => {
                let order = layout.ordered(&(0..wide).collect::<Vec<_>>());
                builder.transpose(&builder.unsqueeze(&from.name, 0..wide - rank), order)
            }
            _ => {
                let plain = self.holder(value, from.element, Layout::Plain);
                return self.rearranged(value, &plain, layout);
            }
        };
        Holder { name, layout, ..*from }
    }
}

/// A constant in a layout.
pub(super) fn arranged(tensor: &Tensor, layout: Layout) -> Tensor {
    let Layout::ChannelsFirst(rank) = layout else { return tensor.clone() };
    let shape = [&vec![1; rank - tensor.rank()], tensor.shape()].concat();
    tensor.reshape(shape).permute(layout.ordered(&(0..rank).collect::<Vec<_>>()))
}

pub(super) fn initializer(builder: &Builder, tensor: &Tensor, element: DataType) -> String {
    fn bytes<T: bytemuck::Pod>(elements: Vec<T>) -> Vec<u8> {
        bytemuck::cast_slice(&elements).into()
    }
    let integers = || tensor.cast(DType::I32).to_vec::<i32>().into_iter();
    let bytes = match element {
        DataType::Double => bytes(tensor.cast(DType::F64).to_vec::<f64>()),
        DataType::Int32 => bytes(integers().collect()),
        DataType::Int64 => bytes(integers().map(i64::from).collect()),
        DataType::Bool | DataType::Uint8 | DataType::Int8 => integers().map(|x| x as u8).collect(),
        _ => bytes(tensor.cast(DType::F32).to_vec::<f32>()),
    };
    builder.initializer(element, tensor.shape(), bytes)
}

/// The type that ops on a dtype compute in. ONNX Runtime has few kernels for any other.
pub(super) fn working_type(dtype: DType) -> DataType {
    match Repr::of(dtype) {
        Repr::F64 => DataType::Double,
        Repr::I32 => DataType::Int32,
        Repr::F32 | Repr::F16 | Repr::BF16 | Repr::Bool | Repr::Bit => DataType::Float,
        narrow_integers!() => DataType::Float,
    }
}

/// The type of one of the file's inputs or outputs.
pub(super) fn port_type(dtype: DType) -> DataType {
    match dtype {
        DType::U8 => DataType::Uint8,
        DType::I8 => DataType::Int8,
        DType::Bool => DataType::Bool,
        _ => working_type(dtype),
    }
}
