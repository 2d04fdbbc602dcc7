//! Every kind of product as a grouped convolution of codes, or as its adjoint.

use bitgrad_autograd::internal::{Quantization, with_explicit_padding};
use bitgrad_autograd::{ConvOptions, DType, Tensor};

use super::shape::{LayerKind, LayerShape};
use crate::floats::wide;

/// One product, with its operands in the layouts that the engine takes.
pub(super) struct Operands<'a> {
    shape: &'a LayerShape,
    pub input: Tensor,
    weights: Tensor,
    /// What is added to each of the weights.
    weight_offset: f64,
    groups: usize,
    output_shape: Vec<usize>,
}

impl<'a> Operands<'a> {
    /// `quantization` is that of `x` and of `kernel`, and goes into the graph with their product.
    pub fn new(
        shape: &'a LayerShape,
        x: &Tensor,
        kernel: &Tensor,
        quantization: [Quantization; 2],
        weight_offset: f64,
    ) -> Self {
        let LayerShape { inputs, outputs, groups, .. } = *shape;
        let (input, weights, groups) = match shape.kind {
            LayerKind::Conv | LayerKind::Transposed => (x.clone(), kernel.clone(), groups),
            LayerKind::Dense => (x.reshape([x.size() / inputs, inputs]), kernel.clone(), 1),
            LayerKind::Depthwise => {
                (x.clone(), kernel.reshape([&shape.size[..], &[1, outputs]].concat()), groups)
            }
            LayerKind::Local => {
                (im2col(shape, x), kernel.transpose(0, 1).flatten(1), kernel.dim(0))
            }
        };
        let (input, weights) = (quantization[0].mark(input), quantization[1].mark(weights));
        let output_shape = shape.output_shape(x.shape());
        Self { shape, input, weights, weight_offset, groups, output_shape }
    }

    /// The sums of `input + offset`, padded with `pad`, times the weights. One op is the product
    /// itself; any others correct for the zero points.
    pub fn sums(&self, input: &Tensor, offset: f64, pad: f64) -> Tensor {
        let mut sums = self.sums_with(&self.weights, input, offset, pad);
        if self.weight_offset != 0.0 {
            let totals =
                self.sums_with(&self.unit_weights(), input, offset, pad) * self.weight_offset;
            let spread = if self.groups == 1 { 1 } else { sums.dim(-1) / self.groups };
            sums = sums + totals.repeat(-1, spread);
        }
        sums
    }

    /// Gives sums the layer's output shape.
    pub fn unflatten(&self, sums: &Tensor) -> Tensor {
        sums.reshape(&self.output_shape)
    }

    /// One example of the input's shape, with one value everywhere.
    pub fn constant_input(&self, value: f32, dtype: DType) -> Tensor {
        let sizes = [&[1], self.input.shape().get(1..).unwrap_or_default()].concat();
        Tensor::from(value).cast(dtype).broadcast_to(sizes)
    }

    fn sums_with(&self, weights: &Tensor, input: &Tensor, offset: f64, pad: f64) -> Tensor {
        let sums = self.multiply(input, weights, pad - offset);
        if offset == 0.0 {
            return sums;
        }
        let weight_totals = if self.shape.kind == LayerKind::Transposed {
            // Its outputs differ in which taps reach them.
            self.multiply(&self.constant_input(1.0, input.dtype()), weights, 0.0)
        } else {
            wide(weights).sum((0..weights.rank().saturating_sub(1)).collect::<Vec<_>>())
        };
        sums + weight_totals * offset
    }

    /// Ones, with a single output channel for each group.
    fn unit_weights(&self) -> Tensor {
        let outputs = if self.shape.kind == LayerKind::Transposed { -2 } else { -1 };
        self.weights.detach().slice(outputs, ..self.groups).full_like(1.0)
    }

    fn multiply(&self, input: &Tensor, weights: &Tensor, pad: f64) -> Tensor {
        let LayerShape { kind, rank, stride, dilation, padding, explicit_padding, .. } = self.shape;
        let plain = ConvOptions::default().groups(self.groups);
        if matches!(kind, LayerKind::Dense | LayerKind::Local) {
            return input.conv(weights, &plain);
        }
        let options = plain.strides(&stride[..]).dilation_rate(&dilation[..]).padding(*padding);
        if *kind == LayerKind::Transposed {
            input.conv_transpose(weights, &self.output_shape[1..=*rank], &options)
        } else {
            input.conv(
                weights,
                &with_explicit_padding(options, explicit_padding).pad_values(pad as f32),
            )
        }
    }
}

/// One row per example: each window in turn, flattened.
fn im2col(shape: &LayerShape, x: &Tensor) -> Tensor {
    let mut cells = x.clone();
    for (axis, &windows) in shape.positions().iter().enumerate().rev() {
        let (size, stride) = (shape.size[axis], shape.stride[axis]);
        let taps = (0..windows)
            .flat_map(|window| (0..size).map(move |tap| (window * stride + tap) as i32));
        let indices = Tensor::new(&taps.collect::<Vec<_>>(), [windows, size]);
        cells = cells.gather(axis + 1, &indices.expect("there is one index per tap"));
    }
    let spatial = |first: usize| (first..=2 * shape.rank).step_by(2);
    let order = [0].into_iter().chain(spatial(1)).chain(spatial(2)).chain([2 * shape.rank + 1]);
    cells.permute(order.collect::<Vec<_>>()).flatten(1)
}
