//! Dense, convolutional and locally connected layers. A float one is its Quant twin without
//! quantizers.

use std::rc::Rc;

use bitgrad_autograd::{Error, ErrorKind, Padding, Result};
use bitgrad_layers::internal::{LayerKind, LayerShape, ProductSettings, WeightSettings};

use super::rules::{activity_penalty, read_rules};
use super::{activation, quantizer};
use crate::graph::Op;
use crate::keras::options::Options;
use crate::keras::tree::{Masks, Part};

/// Only the kernel's shape tells the input's channels, so it has one until [`fit_channels`].
pub(super) fn layer(options: &mut Options, family: &str, rank: usize) -> Option<Rc<Part>> {
    let (kind, is_separable) = match (family.strip_prefix("Quant").unwrap_or(family), rank) {
        ("Dense", 0) => (LayerKind::Dense, false),
        ("Conv", 1..) => (LayerKind::Conv, false),
        ("ConvTranspose", 2..) => (LayerKind::Transposed, false),
        ("DepthwiseConv", 1 | 2) => (LayerKind::Depthwise, false),
        ("SeparableConv", 1 | 2) => (LayerKind::Depthwise, true),
        ("LocallyConnected", 1 | 2) => (LayerKind::Local, false),
        _ => return None,
    };
    let mut settings = ProductSettings::new(LayerShape::new(kind, rank, 1, 1, Vec::new()), None);
    let first = if kind == LayerKind::Depthwise { "depthwise" } else { "kernel" };
    let mut adoptions = Vec::new();
    read_kernel(options, first, &mut settings.kernel, &mut adoptions);
    if is_separable {
        read_kernel(options, "pointwise", &mut settings.pointwise, &mut adoptions);
    }
    read_rules(options, "bias", &mut settings.bias);
    match kind {
        LayerKind::Dense => settings.shape.outputs = options.require("units"),
        LayerKind::Depthwise => {
            settings.pointwise_outputs = is_separable.then(|| options.require("filters"));
        }
        _ => settings.shape.outputs = options.require("filters"),
    }
    settings.input_quantizer = quantizer::under_key(options, "input_quantizer", &mut adoptions);
    settings.has_bias = options.flag("use_bias", true);
    if kind != LayerKind::Dense {
        read_window(options, &mut settings.shape);
    }

    let mut parts = [vec![options.leaf(Op::Product(settings.into()))], adoptions].concat();
    parts.push(activation::under_key(options));
    parts.extend(activity_penalty(options));
    let layer = options.chain(parts);
    Some(if kind == LayerKind::Dense { options.masked(Masks::Keeps, layer) } else { layer })
}

fn read_kernel(
    options: &mut Options,
    name: &str,
    kernel: &mut WeightSettings,
    adoptions: &mut Vec<Rc<Part>>,
) {
    kernel.quantizer = quantizer::under_key(options, &format!("{name}_quantizer"), adoptions);
    read_rules(options, name, kernel);
}

fn read_window(options: &mut Options, shape: &mut LayerShape) {
    options.channels_last();
    shape.size = options.require_list("kernel_size");
    shape.stride = options.list("strides").unwrap_or(vec![1]);
    if shape.kind == LayerKind::Local {
        options.only("padding", "valid");
        options.only("implementation", 1);
        return;
    }
    let paddings =
        [("valid", Padding::Valid), ("same", Padding::Same), ("causal", Padding::Causal)];
    shape.padding = options.choice("padding", &paddings);
    shape.dilation = options.list("dilation_rate").unwrap_or(vec![1]);
    match shape.kind {
        LayerKind::Transposed => shape.output_padding = options.list("output_padding"),
        _ => shape.pad_value = options.get("pad_values").unwrap_or(0.0),
    }
    match shape.kind {
        LayerKind::Conv => shape.groups = options.get("groups").unwrap_or(1),
        _ => options.only("groups", 1),
    }
    if shape.kind == LayerKind::Depthwise {
        shape.outputs = options.get("depth_multiplier").unwrap_or(1);
        // Keras saves these, but has no such kernel to apply them to.
        options.take("kernel_regularizer");
        options.take("kernel_constraint");
    }
}

/// Gives a layer that [`layer`] has read the input channels that its first kernel has.
pub(crate) fn fit_channels(shape: &mut LayerShape, kernel: &[usize]) -> Result<()> {
    let inputs = match (shape.kind, kernel) {
        (LayerKind::Local, _) => return Ok(()),
        (LayerKind::Transposed, [.., inputs]) => Some(*inputs),
        (_, [.., inputs, _]) => inputs.checked_mul(shape.groups),
        _ => None,
    };
    shape.inputs = inputs.ok_or_else(|| {
        Error::new(ErrorKind::Shape, format!("{kernel:?} is not the shape of a kernel"))
    })?;
    if shape.kind == LayerKind::Depthwise {
        (shape.groups, shape.outputs) = (shape.inputs, shape.inputs.saturating_mul(shape.outputs));
    }
    Ok(())
}
