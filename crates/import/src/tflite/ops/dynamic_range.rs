//! A product of floats and int8 weights. TFLite quantizes each sample, or each row of a dense
//! layer, by its own range, and multiplies codes.

use std::sync::Arc;

use bitgrad_autograd::{Padding, Result, Tensor};
use bitgrad_layers::internal::{LayerKind, LayerShape, ProductSettings};

use super::kernel::Kernel;
use crate::graph::{
    Binary, Borders, FixedQuantizer, Math, Movement, Reduction, Rounding, Scale, Unary, Value,
};
use crate::tflite::file::Id;
use crate::tflite::site::Site;

const CODES: [i32; 2] = [-128, 127];

pub(super) fn product(
    site: &mut Site,
    mut shape: LayerShape,
    (input, x): (Id, Value),
    kernel: Kernel,
    bias: Option<Tensor>,
    is_symmetric: bool,
) -> Result<Value> {
    let axes = if shape.kind == LayerKind::Dense {
        vec![-1]
    } else {
        (1..shape.rank as i32 + 2).collect()
    };
    let borders = borders(&shape, site.sample_shape(input));
    let needs_sizes = borders.as_ref().is_some_and(|borders| !borders.is_empty());
    let x =
        if needs_sizes && site.sample_shape(input).is_some() { site.sized(input)?.0 } else { x };
    let (scale, zero_point) = range(site, x, axes, is_symmetric);
    let one = site.literal(1f32);
    let inverse = site.binary(one, Binary::Divide, scale);
    let mut levels = site.binary(x, Binary::Multiply, inverse);
    let totals = totals(&kernel.values, &shape);
    let scales = Tensor::new(&kernel.scales, [kernel.scales.len()])?;
    let of_codes = |shape| {
        let quantizer = FixedQuantizer::linear(Scale::Number(1.0), 0, CODES, Rounding::TiesAway);
        let input_quantizer = Some(Arc::new(quantizer) as _);
        ProductSettings { input_quantizer, ..ProductSettings::new(shape, None) }
    };

    let sums = match (zero_point, borders) {
        (None, _) => kernel.apply(site, of_codes(shape), None, levels),
        // The padding is each sample's own zero point, which a product cannot take.
        (Some(zero_point), Some(borders)) => {
            if !borders.is_empty() {
                levels = site.call(Movement::ZeroPad(borders), &[levels]);
                shape.padding = Padding::Valid;
            }
            let levels = site.binary(levels, Binary::Add, zero_point);
            let sums = kernel.apply(site, of_codes(shape), None, levels);
            let totals = site.literal(totals);
            let excess = site.binary(zero_point, Binary::Multiply, totals);
            site.binary(sums, Binary::Subtract, excess)
        }
        (Some(zero_point), None) => {
            let levels = site.binary(levels, Binary::Add, zero_point);
            let codes = site.rounded(levels, Rounding::TiesAway, CODES);
            let steps = site.binary(codes, Binary::Subtract, zero_point);
            kernel.apply(site, ProductSettings::new(shape, None), None, steps)
        }
    };
    let scales = site.literal(scales);
    let y = site.binary(sums, Binary::Multiply, scales);
    let y = site.binary(y, Binary::Multiply, scale);
    Ok(bias.map_or(y, |bias| {
        let bias = site.literal(bias);
        site.binary(y, Binary::Add, bias)
    }))
}

/// The scale and the zero point that cover 0 and all values along `axes`.
fn range(site: &mut Site, x: Value, axes: Vec<i32>, is_symmetric: bool) -> (Value, Option<Value>) {
    let x = site.call(Movement::StopGradient, &[x]);
    let extreme = |site: &mut Site, x, reduction, bound| {
        let op = Math::Reduce { reduction, axes: Some(axes.clone()), keepdims: true };
        let extreme = site.call(op, &[x]);
        site.with_number(extreme, bound, 0.0)
    };
    let scale = |site: &mut Site, span, steps| {
        let scale = site.with_number(span, Binary::Divide, steps);
        site.with_number(scale, Binary::Maximum, 1e-30)
    };
    if is_symmetric {
        let magnitudes = site.call(Math::Unary(Unary::Abs), &[x]);
        let largest = extreme(site, magnitudes, Reduction::Max, Binary::Maximum);
        return (scale(site, largest, 127.0), None);
    }
    let low = extreme(site, x, Reduction::Min, Binary::Minimum);
    let high = extreme(site, x, Reduction::Max, Binary::Maximum);
    let span = site.binary(high, Binary::Subtract, low);
    let (scale, least) = (scale(site, span, 255.0), site.literal(CODES[0] as f32));
    let below = site.binary(low, Binary::Divide, scale);
    let level = site.binary(least, Binary::Subtract, below);
    (scale, Some(site.rounded(level, Rounding::TiesAway, CODES)))
}

/// The cells that a convolution pads with, if they can be told.
fn borders(shape: &LayerShape, sample: Option<Vec<usize>>) -> Option<Borders> {
    if shape.kind == LayerKind::Transposed {
        return None;
    }
    if shape.padding == Padding::Valid || shape.size.iter().all(|&size| size == 1) {
        return Some(Vec::new());
    }
    let along = |axis: usize| {
        let stride = shape.stride[axis];
        let rest = if stride == 1 { 0 } else { sample.as_ref()?.get(axis)? % stride };
        let span = (shape.size[axis] - 1).checked_mul(shape.dilation[axis])?.checked_add(1)?;
        let total = span.saturating_sub(if rest == 0 { stride } else { rest });
        Some((total / 2, total - total / 2))
    };
    (0..shape.rank).map(along).collect()
}

/// The sum of each output channel's weights.
fn totals(kernel: &Tensor, shape: &LayerShape) -> Tensor {
    kernel.reshape([kernel.size() / shape.outputs, shape.outputs]).sum(0)
}
