//! Any integer product, or one phase of a transposed one, as a forward convolution.

use alloc::vec::Vec;

use bitgrad_ir::{Axis, AxisMap, Phase, Product, ProductKind, Type};

use super::coding::Coding;
use crate::product::tasks::unravel;

pub(super) struct Problem {
    /// The images, and then the spatial axes. A matmul has an image for each matrix.
    pub axes: [AxisMap; 4],
    pub groups: usize,
    /// The input channels of one group.
    pub inputs: usize,
    /// The output channels of one group.
    pub outputs: usize,
    pub fill: i32,
    /// Transposed, it has a row for each channel of each image.
    pub left: Factor,
    /// Each tap has a row for each input. Transposed, it has one for each output.
    pub right: Factor,
    /// For each tap, its place among those of `right`.
    pub taps: Vec<usize>,
    /// How many right factors there are: one, or one for each image.
    pub matrices: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Factor {
    pub coding: Coding,
    pub row_bytes: usize,
    pub is_transposed: bool,
}

impl Factor {
    fn new(ty: Type, is_transposed: bool) -> Self {
        Self { coding: Coding::of(ty.dtype), row_bytes: ty.row_bytes(), is_transposed }
    }

    /// The bytes from a row on.
    #[inline]
    pub fn row<'a>(&self, bytes: &'a [u8], row: usize) -> &'a [u8] {
        &bytes[row * self.row_bytes..]
    }
}

impl Problem {
    /// `phase` has one of [`Product::phases`] for each axis.
    pub fn new(product: &Product, phase: [Phase; 3]) -> Self {
        let line = |len| AxisMap::new(Axis::UNIT, len, len);
        let (dims, [z, y, x]) = (&product.dims, phase.map(|phase| phase.map));
        let (mut axes, [mut inputs, mut outputs]) =
            ([line(dims.batch), z, y, x], dims.group_channels());
        let mut transposed = [false; 2];
        if let ProductKind::Matmul { transposed: stored } = product.kind {
            axes = [product.matrices, 1, 1, dims.input_rows()].map(line);
            transposed = stored;
        } else if product.kind == ProductKind::InputGrad {
            (inputs, outputs, transposed) = (outputs, inputs, [false, true]);
        }
        let place = |tap| {
            let at = unravel(tap, [z.taps, y.taps, x.taps]);
            (0..3).fold(0, |place, i| place * dims.axes[i].size + phase[i].weight_tap(at[i]))
        };
        Self {
            axes,
            groups: dims.groups,
            inputs,
            outputs,
            fill: dims.fill.value().into(),
            left: Factor::new(product.factors[0], transposed[0]),
            right: Factor::new(product.factors[1], transposed[1]),
            taps: (0..z.taps * y.taps * x.taps).map(place).collect(),
            matrices: product.matrices,
        }
    }

    pub fn rows(&self) -> usize {
        self.axes.iter().map(|axis| axis.output).product()
    }

    pub fn columns(&self) -> usize {
        self.groups * self.outputs
    }

    pub fn depth(&self) -> usize {
        self.taps.len() * self.inputs
    }

    /// The width at which the weights are packed. With few inputs, narrow fields would leave their
    /// words half empty, and the offsets of the rows would cost more than the product.
    pub fn field_bits(&self) -> u32 {
        if self.inputs < 16 { 8 } else { self.right.coding.bits }
    }

    /// Whether each group has one input, and too few outputs to fill half a panel.
    pub fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.inputs == 1 && self.outputs < 8
    }
}
