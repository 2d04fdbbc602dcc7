//! Larq Compute Engine's ops.
//!
//! Channel `c` of a packed tensor is bit `c % 32` of word `c / 32`, and a set bit is -1. In the
//! graph, such a tensor is the floats that it was packed from, and each product takes their signs.
//!
//! Before 0.4 there was no `LceQuantize`. A convolution took floats, its options had TensorFlow's
//! names, and in 0.1 it was `LqceBconv2d`.

use std::sync::Arc;

use bitgrad_autograd::{DType, Padding, Result, Tensor};
use bitgrad_layers::internal::{LayerKind, LayerShape, ProductSettings};

use super::window::positive;
use crate::graph::{Binary, FixedQuantizer, Math, Op, Pooling, Scale, Value};
use crate::limits::{damaged, unsupported};
use crate::tflite::file::{CustomOptions, Element, Id, Setting};
use crate::tflite::site::{Clamp, Site, fused_activation};

const WORD: usize = 32;

fn signs() -> Arc<FixedQuantizer> {
    Arc::new(FixedQuantizer::signs(Scale::Number(1.0)))
}

pub(super) fn quantize(site: &mut Site) -> Result<()> {
    let x = site.signs(site.input(0)?)?;
    site.set_bits(x)
}

pub(super) fn dequantize(site: &mut Site) -> Result<()> {
    let x = site.signs(site.input(0)?)?;
    let signs = site.call(Op::Quantize(signs()), &[x]);
    if site.info(site.output()).element == Element::Bool {
        let is_positive = site.with_number(signs, Binary::Greater, 0.0);
        return site.set(is_positive);
    }
    site.set_real(signs, Clamp::NONE)
}

pub(super) fn max_pool(site: &mut Site) -> Result<()> {
    let options = CustomOptions::parse(site.operator.custom_options)?;
    let size = pair(&options, ["filter_height", "filter_width"], "ksize")?;
    let stride = pair(&options, ["stride_height", "stride_width"], "strides")?;
    let padding = padding(site, &options, &size, &stride)?;
    let x = site.signs(site.input(0)?)?;
    let y = site.call(Math::Pool { pooling: Pooling::Max, rank: 2, size, stride, padding }, &[x]);
    site.set_bits(y)
}

pub(super) fn conv(site: &mut Site) -> Result<()> {
    let options = CustomOptions::parse(site.operator.custom_options)?;
    let stride = pair(&options, ["stride_height", "stride_width"], "strides")?;
    let dilation =
        pair(&options, ["dilation_height_factor", "dilation_width_factor"], "dilations")?;
    if options.get("data_format").is_some_and(|format| format != Setting::Word(b"NHWC")) {
        return Err(unsupported("its channels are not last"));
    }
    let input = site.input(0)?;
    let inputs = match (options.get("channels_in"), site.info(input).shape.last()) {
        (None, Some(&Some(inputs))) if site.info(input).element != Element::Int32 => inputs,
        _ => positive(number(&options, "channels_in")?)?,
    };
    let kernel = kernel(site, site.input(1)?, inputs)?;
    let &[height, width, depth, outputs] = kernel.shape() else { unreachable!("it has four axes") };
    let span = |size: usize, dilation| (size - 1).saturating_mul(dilation).saturating_add(1);
    let spans = [span(height, dilation[0]), span(width, dilation[1])];
    let pad_value = match options.get("pad_values") {
        None | Some(Setting::Number(0)) => 0.0,
        Some(Setting::Number(1)) => 1.0,
        _ => return Err(damaged("`pad_values` is neither 0 nor 1")),
    };
    let shape = LayerShape {
        groups: inputs / depth,
        padding: padding(site, &options, &spans, &stride)?,
        stride,
        dilation,
        pad_value,
        ..LayerShape::new(LayerKind::Conv, 2, inputs, outputs, vec![height, width])
    };
    let settings =
        ProductSettings { has_bias: false, ..ProductSettings::new(shape, Some(signs())) };
    let x = site.signs(input)?;
    let terms = (height * width * depth) as f32;
    let mut sums = site.call_with(Op::Product(settings.into()), vec![kernel], false, x);

    let is_packed = site.info(site.output()).element == Element::Int32;
    if let Some(thresholds) = site.optional(4).filter(|_| is_packed) {
        // With `p` differing bits among `k`, the sum is `k - 2p`. The bit is set if `p > threshold`.
        let thresholds = per_channel(site.constant(thresholds)?, outputs)?;
        let least = site.literal(terms - thresholds * 2.0);
        let excess = site.binary(sums, Binary::Subtract, least);
        return site.set_bits(excess);
    }
    if site.operator.name.starts_with("Lqce") {
        // Its multiplier applies to `p`.
        sums = site.with_number(sums, Binary::Subtract, terms);
        sums = site.with_number(sums, Binary::Multiply, -0.5);
    }
    let y = transformed(site, &options, sums, outputs)?;
    if is_packed { site.set_bits(y) } else { site.set_real(y, Clamp::NONE) }
}

/// The activation, and then what BatchNorm was folded into.
fn transformed(
    site: &mut Site,
    options: &CustomOptions,
    sums: Value,
    outputs: usize,
) -> Result<Value> {
    let activation = match options.get("fused_activation_function").or(options.get("activation")) {
        None | Some(Setting::Word(b"" | b"NONE")) => 0,
        Some(Setting::Word(b"RELU")) => 1,
        Some(Setting::Word(b"RELU_N1_TO_1" | b"RELU1")) => 2,
        Some(Setting::Word(b"RELU6")) => 3,
        _ => number(options, "fused_activation_function")?,
    };
    let sums = site.clamped(sums, fused_activation(activation)?);
    let mut term = |at| per_channel(site.real_constant(site.input(at)?)?, outputs);
    let terms = [term(2)?, term(3)?];
    Ok(site.call(Math::Rescale(terms.into()), &[sums]))
}

fn per_channel(values: Tensor, outputs: usize) -> Result<Tensor> {
    if values.shape() != [outputs] {
        return Err(damaged(format!("{:?} numbers do not fit {outputs} channels", values.shape())));
    }
    Ok(values.cast(DType::F32))
}

/// ±1, as `[height, width, channels of a group, outputs]`.
fn kernel(site: &mut Site, id: Id, inputs: usize) -> Result<Tensor> {
    let filter = site.constant(id)?;
    let misfit =
        || damaged(format!("a filter of {:?} cannot take {inputs} channels", filter.shape()));
    let (&[outputs, height, width, words], 1..) = (filter.shape(), filter.size()) else {
        return Err(misfit());
    };
    if filter.dtype() == DType::F32 && words == inputs {
        return Ok(filter.less(0.0).select(-1.0, 1.0).permute([1, 2, 3, 0]));
    }
    // Groups are whole words.
    let depth = if inputs.div_ceil(WORD) == words { inputs } else { words * WORD };
    if filter.dtype() != DType::I32 || inputs < depth || !inputs.is_multiple_of(depth) {
        return Err(misfit());
    }
    let (bits, taps) = (filter.as_slice::<i32>()?, height * width);
    site.spend(taps * depth * outputs)?;
    let mut signs = Vec::with_capacity(taps * depth * outputs);
    for (tap, channel) in (0..taps).flat_map(|tap| (0..depth).map(move |channel| (tap, channel))) {
        let of_outputs = bits[tap * words + channel / WORD..].iter().step_by(taps * words);
        signs.extend(of_outputs.map(|word| (1 - 2 * (word >> (channel % WORD) & 1)) as f32));
    }
    Tensor::from_vec(signs, [height, width, depth, outputs])
}

/// The engine has spelled it as a word, then as 1 and 2, and since 0.4 as 0 and 1. So 1 is settled
/// by the result's shape, and where both give that, by whether the model has `LceQuantize`.
fn padding(
    site: &Site,
    options: &CustomOptions,
    spans: &[usize],
    stride: &[usize],
) -> Result<Padding> {
    match options.get("padding") {
        Some(Setting::Number(0) | Setting::Word(b"SAME" | b"same")) => return Ok(Padding::Same),
        Some(Setting::Number(2) | Setting::Word(b"VALID" | b"valid")) => return Ok(Padding::Valid),
        Some(Setting::Number(1)) => {}
        _ => return Err(damaged("its padding is neither same nor valid")),
    }
    let [before, after] = [site.input(0)?, site.output()].map(|id| &site.info(id).shape);
    let gives_shape = |padding: Padding| {
        (0..2).all(|axis| {
            let lost = if padding == Padding::Valid { spans[axis] - 1 } else { 0 };
            let windows = |len: usize| len.saturating_sub(lost).div_ceil(stride[axis]);
            before.get(axis + 1).map(|len| len.map(windows)) == after.get(axis + 1).copied()
        })
    };
    Ok(match (gives_shape(Padding::Same), gives_shape(Padding::Valid)) {
        (true, false) => Padding::Same,
        (false, true) => Padding::Valid,
        _ if site.file().count_of("LceQuantize") == 0 => Padding::Same,
        _ => Padding::Valid,
    })
}

fn number(options: &CustomOptions, key: &str) -> Result<i64> {
    match options.get(key) {
        Some(Setting::Number(number)) => Ok(number),
        _ => Err(unsupported(format!("it has no number `{key}`; convert it with a newer engine"))),
    }
}

fn pair(options: &CustomOptions, keys: [&str; 2], old_key: &str) -> Result<Vec<usize>> {
    if let Some(Setting::Four([1, height, width, 1])) = options.get(old_key) {
        return [height, width].into_iter().map(positive).collect();
    }
    keys.into_iter().map(|key| positive(number(options, key)?)).collect()
}
