//! Every kind of product as a grouped convolution of codes, or as its adjoint.

use bitgrad_autograd::internal::{Extents, Quantization, with_explicit_padding, with_sums_in};
use bitgrad_autograd::{ConvOptions, DType, Tensor};
use bitgrad_ir::Product;

use super::shape::{LayerKind, LayerShape};
use crate::accumulator::{Accumulator, Factor};

/// One product, with its operands in the layouts that the engine takes.
pub(super) struct Operands<'a> {
    shape: &'a LayerShape,
    pub input: Tensor,
    weights: Tensor,
    /// What is added to each of the weights.
    weight_offset: f64,
    groups: usize,
    output_shape: Vec<usize>,
    /// What sums of codes end as.
    float: DType,
}

impl<'a> Operands<'a> {
    /// `quantization` is that of `x` and of `kernel`, and goes into the graph with their product.
    pub fn new(
        shape: &'a LayerShape,
        x: &Tensor,
        kernel: &Tensor,
        quantization: [Quantization; 2],
        weight_offset: f64,
        float: DType,
    ) -> Self {
        let LayerShape { inputs, outputs, groups, .. } = *shape;
        let (input, weights, groups) = match shape.kind {
            LayerKind::Conv | LayerKind::Transposed => (x.clone(), kernel.clone(), groups),
            LayerKind::Dense => (x.reshape([x.elements() / inputs, inputs]), kernel.clone(), 1),
            LayerKind::Depthwise => {
                (x.clone(), kernel.reshape([&shape.size[..], &[1, outputs]].concat()), groups)
            }
            LayerKind::Local => {
                (im2col(shape, x), kernel.transpose(0, 1).flatten(1), kernel.extent(0))
            }
        };
        // Sums that are too long for one op are cut along the channels, of which there must be enough.
        let taps = if shape.kind == LayerKind::Local { 1 } else { shape.taps() };
        let is_too_long =
            Product::max_depth([x.dtype(), kernel.dtype()]).is_some_and(|most| taps > most);
        let input = if is_too_long { input.cast(DType::F64) } else { input };
        let (input, weights) = (quantization[0].mark(input), quantization[1].mark(weights));
        let output_shape = shape.output_shape(x.dims());
        Self { shape, input, weights, weight_offset, groups, output_shape, float }
    }

    /// The sums of `input + offset`, padded with `pad`, times the weights. One op is the product
    /// itself; any others correct for the zero points.
    pub fn sums(&self, input: &Tensor, offset: f64, pad: f64) -> Tensor {
        let is_padded = self.shape.is_padded();
        // As in a convolution's options, where a code must survive a division by its scale.
        let pad = if is_padded { f64::from((pad - offset) as f32) } else { 0.0 };
        let x = Factor { pad, ..Factor::new(input, offset) };
        let factors = [x, Factor::new(&self.weights, self.weight_offset)];
        let accumulator = Accumulator::new(factors, self.shape.depth(), self.float);
        // These come first, so that the product's epilogue can add them.
        let mut terms = Vec::new();
        if self.weight_offset != 0.0 {
            let mut totals = self.sums_with(&self.unit_weights(), input, x, accumulator);
            if self.groups > 1 {
                // A locally connected layer has a group for each position, with all its outputs.
                totals = totals.repeat(-1, self.shape.outputs / self.shape.groups);
            }
            terms.push((totals, self.weight_offset));
        }
        let sums = self.sums_with(&self.weights, input, x, accumulator);
        accumulator.finish(accumulator.corrected(1, sums, terms))
    }

    /// Gives sums the layer's output shape.
    pub fn unflatten(&self, sums: &Tensor) -> Tensor {
        sums.reshape(&self.output_shape)
    }

    /// One example of the input's shape, with one value everywhere.
    pub fn constant_input(&self, value: f32, dtype: DType) -> Tensor {
        let sizes = [&[1], self.input.dims().get(1..).unwrap_or_default()].concat();
        Tensor::from(value).cast(dtype).broadcast_to(sizes)
    }

    fn sums_with(
        &self,
        weights: &Tensor,
        input: &Tensor,
        x: Factor,
        accumulator: Accumulator,
    ) -> Tensor {
        let multiply =
            |input: &Tensor, pad: f64| self.multiply(input, weights, pad, accumulator.dtype);
        // A convolution would sum the border's share in floats.
        let is_apart = accumulator.dtype.is_some()
            && x.dtype.is_code()
            && weights.dtype().is_code()
            && !x.holds_pad();
        let (sums, mut terms) = (multiply(input, if is_apart { 0.0 } else { x.pad }), Vec::new());
        if is_apart {
            terms.push((multiply(&self.constant_input(0.0, DType::Ternary), 1.0), x.pad));
        }
        if x.offset != 0.0 {
            let weight_totals = if self.shape.kind == LayerKind::Transposed {
                // Its outputs differ in which taps reach them.
                multiply(&self.constant_input(1.0, input.dtype()), 0.0)
            } else {
                accumulator
                    .widened(weights)
                    .sum((0..weights.rank().saturating_sub(1)).collect::<Vec<_>>())
            };
            terms.push((weight_totals, x.offset));
        }
        accumulator.corrected(0, sums, terms)
    }

    /// Ones, with a single output channel for each group.
    fn unit_weights(&self) -> Tensor {
        let outputs = if self.shape.kind == LayerKind::Transposed { -2 } else { -1 };
        let part = self.weights.detach().slice(outputs, ..self.groups);
        if part.dtype().is_code() { part.cast(DType::Bit) } else { part }.full_like(1.0)
    }

    fn multiply(&self, input: &Tensor, weights: &Tensor, pad: f64, sums: Option<DType>) -> Tensor {
        let LayerShape { kind, rank, stride, dilation, padding, explicit_padding, .. } = self.shape;
        let plain = with_sums_in(ConvOptions::default().groups(self.groups), sums);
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
