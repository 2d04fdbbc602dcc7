//! Convolutions and dense layers, in floats or in codes.

use std::sync::Arc;

use bitgrad_autograd::{DType, Padding, Result, Tensor};
use bitgrad_layers::internal::{LayerKind, LayerShape, ProductSettings};

use super::kernel::Kernel;
use super::window::{padding, sizes};
use super::{dilation, dynamic_range};
use crate::graph::{Binary, Length, Math, Movement, Op, Scale, Value};
use crate::limits::{damaged, unsupported};
use crate::tflite::file::{Affine, Element, Id};
use crate::tflite::integer::Multiplier;
use crate::tflite::site::{Blocks, Clamp, Site, fused_activation, quantizer_of_steps};

/// A product's operands and options, in the graph's terms.
struct Product {
    shape: LayerShape,
    input: Id,
    /// The input as the graph holds it, in the shape that the layer takes.
    x: Value,
    kernel: Kernel,
    bias: Option<Id>,
    clamp: Clamp,
    /// Whether a float input that meets int8 weights is quantized around 0.
    is_symmetric: bool,
}

impl Product {
    fn new(site: &mut Site, shape: LayerShape, kernel: Kernel, activation: usize) -> Result<Self> {
        let at = if shape.kind == LayerKind::Transposed { [2, 3] } else { [0, 2] };
        let (input, bias) = (site.input(at[0])?, site.optional(at[1]));
        let clamp = fused_activation(site.operator.options.field::<i8>(activation)?.into())?;
        Ok(Self { shape, input, x: site.held(input)?, kernel, bias, clamp, is_symmetric: false })
    }
}

pub(super) fn conv(site: &mut Site) -> Result<()> {
    let (kernel, options) = (Kernel::read(site, 1, &[1, 2, 3, 0], 0)?, site.operator.options);
    let [height, width, depth, outputs] = kernel.shape();
    let inputs = site.info(site.input(0)?).shape.get(3).copied().flatten().unwrap_or(depth);
    let shape = LayerShape {
        groups: (inputs / depth).max(1),
        padding: padding(options)?,
        stride: sizes(options, &[2, 1])?,
        dilation: sizes(options, &[5, 4])?,
        ..LayerShape::new(LayerKind::Conv, 2, inputs, outputs, vec![height, width])
    };
    let is_symmetric = shape.groups == 1 && kernel.scales.iter().all(|&s| s == kernel.scales[0]);
    let product = Product { is_symmetric, ..Product::new(site, shape, kernel, 3)? };
    convolve(site, product)
}

pub(super) fn conv_3d(site: &mut Site) -> Result<()> {
    let (kernel, options) = (Kernel::read(site, 1, &[0, 1, 2, 3, 4], 4)?, site.operator.options);
    let [depth, height, width, inputs, outputs] = kernel.shape();
    let shape = LayerShape {
        padding: padding(options)?,
        stride: sizes(options, &[1, 3, 2])?,
        dilation: sizes(options, &[5, 7, 6])?,
        ..LayerShape::new(LayerKind::Conv, 3, inputs, outputs, vec![depth, height, width])
    };
    let product = Product::new(site, shape, kernel, 4)?;
    convolve(site, product)
}

pub(super) fn depthwise(site: &mut Site) -> Result<()> {
    let (mut kernel, options) = (Kernel::read(site, 1, &[1, 2, 0, 3], 3)?, site.operator.options);
    let [height, width, one, outputs] = kernel.shape();
    let inputs = match site.info(site.input(0)?).shape.get(3) {
        Some(&Some(inputs)) => inputs,
        _ => outputs / sizes(options, &[3])?[0],
    };
    if one != 1 || !outputs.is_multiple_of(inputs) {
        return Err(damaged(format!("its kernel does not fit {inputs} channels")));
    }
    kernel.values = kernel.values.reshape([height, width, inputs, outputs / inputs]);
    let shape = LayerShape {
        padding: padding(options)?,
        stride: sizes(options, &[2, 1])?,
        dilation: sizes(options, &[6, 5])?,
        ..LayerShape::new(LayerKind::Depthwise, 2, inputs, outputs, vec![height, width])
    };
    let product = Product::new(site, shape, kernel, 4)?;
    convolve(site, product)
}

pub(super) fn transposed(site: &mut Site) -> Result<()> {
    let (kernel, options) = (Kernel::read(site, 1, &[1, 2, 0, 3], 0)?, site.operator.options);
    let [height, width, outputs, inputs] = kernel.shape();
    let mut shape = LayerShape {
        padding: padding(options)?,
        stride: sizes(options, &[2, 1])?,
        ..LayerShape::new(LayerKind::Transposed, 2, inputs, outputs, vec![height, width])
    };
    let (before, after) = (site.sample_shape(site.input(2)?), site.sample_shape(site.output()));
    if let Some((before, after)) = before.zip(after) {
        let extra = |axis: usize| {
            let span = shape.size[axis];
            let last = if shape.padding == Padding::Valid { span } else { span % 2 };
            let strides = before.get(axis)?.checked_sub(1)?.checked_mul(shape.stride[axis])?;
            after.get(axis)?.checked_sub(strides)?.checked_sub(last)
        };
        // An even kernel that fills its last stride needs none.
        let fits = |axis: usize| extra(axis).filter(|&extra| extra < shape.stride[axis]);
        shape.output_padding = (0..2).map(fits).collect();
    }
    let product = Product::new(site, shape, kernel, 3)?;
    // The shape that the op was given is what counts, so the result is held to it.
    let mut operands = vec![write(site, product)?];
    let mut lengths = site.lengths(site.input(0)?, &mut operands)?;
    if let Some(batch) = lengths.first_mut() {
        operands.push(site.call(Math::Size(0), &operands[..1]));
        *batch = Length::Operand(operands.len() - 1);
    }
    let y = site.call(Movement::ReshapeTo(lengths), &operands);
    site.set(y)
}

pub(super) fn dense(site: &mut Site) -> Result<()> {
    let (options, input, weights) = (site.operator.options, site.input(0)?, site.input(1)?);
    if options.field::<i8>(1)? != 0 {
        return Err(unsupported("shuffled weights are not supported"));
    }
    let &[_, Some(depth @ 1..)] = &site.info(weights).shape[..] else {
        return Err(unsupported("its weights are not a matrix of known depth"));
    };
    let keeps_axes = options.field::<bool>(2)? || site.info(input).shape[..] == [None, Some(depth)];
    let rows = |site: &mut Site, x| match keeps_axes {
        true => x,
        false => site.call(Movement::Reshape(vec![None, Some(depth)]), &[x]),
    };
    if !site.is_constant(weights)? {
        let (x, w) = (site.real(input)?, site.real(weights)?);
        let x = rows(site, x);
        let mut y = site.call(Math::Matmul { transposed: [false, true] }, &[x, w]);
        if let Some(bias) = site.optional(2) {
            let bias = site.real(bias)?;
            y = site.binary(y, Binary::Add, bias);
        }
        site.works_across(site.is_data(weights).then_some(0));
        return site.set_real(y, fused_activation(options.field::<i8>(0)?.into())?);
    }
    let kernel = Kernel::read(site, 1, &[1, 0], 0)?;
    let [_, outputs] = kernel.shape();
    let shape = LayerShape::new(LayerKind::Dense, 0, depth, outputs, Vec::new());
    let mut product = Product::new(site, shape, kernel, 0)?;
    (product.x, product.is_symmetric) = (rows(site, product.x), !options.field::<bool>(3)?);
    site.keeps_samples_apart();
    write(site, product).and_then(|y| site.set(y))
}

pub(super) fn matmul(site: &mut Site) -> Result<()> {
    let (options, left, right) = (site.operator.options, site.input(0)?, site.input(1)?);
    let transposed: [bool; 2] = [options.field(0)?, options.field(1)?];
    let ranks = [left, right].map(|id| site.info(id).rank());
    if site.is_constant(right)? && ranks[1] == 2 && !transposed[0] {
        let (order, channels) = if transposed[1] { ([1, 0], 0) } else { ([0, 1], 1) };
        let kernel = Kernel::read(site, 1, &order, channels)?;
        let [inputs, outputs] = kernel.shape();
        let shape = LayerShape::new(LayerKind::Dense, 0, inputs, outputs, Vec::new());
        let (x, is_symmetric) = (site.held(left)?, !options.field::<bool>(2)?);
        let (input, bias, clamp) = (left, None, Clamp::NONE);
        let y = write(site, Product { shape, input, x, kernel, bias, clamp, is_symmetric })?;
        return site.set(y);
    }
    site.check_broadcast(&[left, right]);
    site.works_across((ranks[0].max(ranks[1]) < 3).then_some(0));
    let op = Math::Matmul { transposed };
    let [Some(a), Some(b), Some(out)] = [left, right, site.output()].map(|id| site.affine(id))
    else {
        let operands = [site.real(left)?, site.real(right)?];
        let y = site.call(op, &operands);
        return site.set_real(y, Clamp::NONE);
    };
    let mut codes = |id, affine| -> Result<Value> {
        let (steps, quantizer) = (site.held(id)?, quantizer_of_steps(affine, Scale::Number(1.0)));
        Ok(site.call(Op::Quantize(Arc::new(quantizer)), &[steps]))
    };
    let operands = [codes(left, a)?, codes(right, b)?];
    let sums = site.call(op, &operands);
    let multiplier = Multiplier::new(f64::from(a.scale * b.scale) / f64::from(out.scale));
    let y = site.rescaled(sums, &[multiplier], Clamp::NONE.steps(out));
    site.set(y)
}

/// One over the small images of `SPACE_TO_BATCH_ND` becomes a dilated one over the whole. That
/// moves no data, and keeps signs apart from the zeros around them.
fn convolve(site: &mut Site, mut product: Product) -> Result<()> {
    let LayerShape { rank, padding, stride, dilation, .. } = &product.shape;
    let is_plain = *padding == Padding::Valid && stride.iter().chain(dilation).all(|&n| n == 1);
    let has_own_ranges = product.kernel.codes.is_some() && site.affine(product.input).is_none();
    let fits = |blocks: &Blocks| is_plain && !has_own_ranges && blocks.sides.len() == *rank;
    let Some(Blocks { image, borders, sides }) = site.blocks(product.input).filter(fits) else {
        return write(site, product).and_then(|y| site.set(y));
    };
    product.x = site.call(Movement::ZeroPad(borders), &[image]);
    product.shape.dilation.clone_from(&sides);
    let image = write(site, product)?;
    dilation::give(site, Blocks { image, borders: vec![(0, 0); sides.len()], sides })
}

/// The result, as the graph holds it.
fn write(site: &mut Site, product: Product) -> Result<Value> {
    let Product { shape, input, x, kernel, bias, clamp, is_symmetric } = product;
    let (of_input, of_output) = (site.affine(input), site.affine(site.output()));
    let bias_of = |site: &mut Site, is_real: bool| -> Result<Option<Tensor>> {
        let Some(id) = bias else { return Ok(None) };
        let bias = if is_real { site.real_constant(id)? } else { site.constant(id)? };
        match bias.size() {
            0 => Ok(None),
            size if size == shape.outputs => Ok(Some(bias.cast(DType::F32).reshape([size]))),
            size => Err(damaged(format!("it has {size} biases for {} channels", shape.outputs))),
        }
    };
    let mut settings = ProductSettings::new(shape.clone(), None);
    match (of_input, kernel.codes, of_output) {
        (None, None, None) => {
            let bias = bias_of(site, true)?;
            let y = kernel.apply(site, settings, bias, x);
            Ok(site.clamped(y, clamp))
        }
        (None, Some(_), None) => {
            let bias = bias_of(site, true)?;
            let y = dynamic_range::product(site, shape, (input, x), kernel, bias, is_symmetric)?;
            Ok(site.clamped(y, clamp))
        }
        (Some(of_input), Some(_), Some(of_output)) => {
            let bias = bias_of(site, false)?;
            let is_unsigned = site.info(input).element == Element::UInt8;
            let is_one_scale = kernel.scales.len() == 1;
            let in_floats = is_unsigned || shape.kind == LayerKind::Dense && is_one_scale;
            let multipliers = multipliers(of_input, &kernel.scales, of_output, in_floats);
            let quantizer = quantizer_of_steps(of_input, Scale::Number(1.0));
            settings.input_quantizer = Some(Arc::new(quantizer));
            let sums = kernel.apply(site, settings, bias, x);
            Ok(site.rescaled(sums, &multipliers, clamp.steps(of_output)))
        }
        _ => Err(unsupported("its input, weights and result mix floats and codes")),
    }
}

/// Some of TFLite's kernels multiply the two scales `in_floats`, and some in double precision.
fn multipliers(input: Affine, scales: &[f32], result: Affine, in_floats: bool) -> Vec<Multiplier> {
    let of_sums = |&scale: &f32| match in_floats {
        true => f64::from(input.scale * scale),
        false => f64::from(input.scale) * f64::from(scale),
    };
    scales.iter().map(|scale| Multiplier::new(of_sums(scale) / f64::from(result.scale))).collect()
}
