use alloc::string::String;
use alloc::vec::Vec;

use bitgrad_ir::{Graph, Type};

use crate::error::damaged;
use crate::format::{Description, Size};
use crate::{DType, Error, HAS_OPEN_SIZES};

/// One input or output of a [`Model`](crate::Model).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    /// The positions in the shape that are open axes, and their names.
    axes: Vec<(usize, String)>,
}

impl Port {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements: [`DType::F32`], [`DType::U8`], [`DType::I8`] or [`DType::I32`].
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The shape of one sample: channels last, and without the batch axis. A size that follows an
    /// open axis is 0 until [`Model::with_sizes`](crate::Model::with_sizes) has been called.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The name of the open axis that is at this position of its [`shape`](Self::shape), if one is.
    pub fn axis_name(&self, position: usize) -> Option<&str> {
        self.axes.iter().find(|(at, _)| *at == position).map(|(_, name)| &**name)
    }

    /// The number of elements in one sample.
    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }
}

/// All of a model's, with the sizes of its open axes, if it has been given any.
#[derive(PartialEq)]
pub(crate) struct Ports {
    pub axes: Vec<usize>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

impl Ports {
    /// Those of the model's `graph` at these sizes. With no `axes`, open sizes are left out.
    pub fn new(
        description: &Description,
        graph: &Graph,
        batch: usize,
        axes: &[usize],
    ) -> Result<Self, Error> {
        let port = |name: &String, ty: Type, stated: &[Size]| {
            let (DType::F32 | DType::U8 | DType::I8 | DType::I32, Some(shape)) =
                (ty.dtype, ty.shape.strip_prefix(&[batch]))
            else {
                return Err(damaged(format_args!("{name:?} cannot be {ty}")));
            };
            let mut port =
                Port { name: name.clone(), dtype: ty.dtype, shape: shape.into(), axes: Vec::new() };
            for (position, (size, &stated)) in port.shape.iter_mut().zip(stated).enumerate() {
                let (true, Size::Open(symbol)) = (HAS_OPEN_SIZES, stated) else { continue };
                let axis = description.axes.get(symbol.wrapping_sub(1));
                port.axes.extend(axis.map(|axis| (position, axis.name.clone())));
                *size = if axes.is_empty() { 0 } else { *size };
            }
            Ok(port)
        };
        let mut ports = Self { axes: axes.into(), inputs: Vec::new(), outputs: Vec::new() };
        for (input, &value) in description.inputs.iter().zip(graph.inputs()) {
            ports.inputs.push(port(&input.name, graph.type_of(value), &input.shape)?);
        }
        for (position, (name, _)) in description.outputs.iter().enumerate() {
            let stated = description.output_shapes.get(position).map_or(&[][..], |shape| shape);
            ports.outputs.push(port(name, graph.type_of(graph.outputs()[position]), stated)?);
        }
        Ok(ports)
    }
}
