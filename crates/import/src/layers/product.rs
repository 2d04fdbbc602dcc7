//! Dense, convolutional and locally connected layers. A float one is its Quant twin without
//! quantizers.

use std::rc::Rc;
use std::sync::Arc;

use bitgrad_autograd::{Error, ErrorKind, Padding, Result, Role, Scope, Tensor};
use bitgrad_ir::Axis;
use bitgrad_layers::internal::with_zero_margins;
use bitgrad_layers::layers::*;
use bitgrad_layers::quantizers::Quantizer;

use super::activation;
use super::quantizer::{Saved, of_activations, quantizer};
use super::rules::{Rules, penalty, regularizer};
use crate::config::{Options, Part};
use crate::leaf::{Built, Kind, Leaf, Site};
use crate::margins::Border;

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Dense,
    Conv,
    Transposed,
    Depthwise,
    Separable,
    Local,
}

#[derive(Clone)]
struct Kernel {
    quantizer: Option<Saved>,
    rules: Rules,
}

/// A layer's options. Those that its family lacks keep their defaults.
struct Product {
    family: Family,
    rank: usize,
    outputs: usize,
    size: Vec<usize>,
    stride: Vec<usize>,
    dilation: Vec<usize>,
    padding: Padding,
    pad_value: f32,
    output_padding: Option<Vec<usize>>,
    groups: usize,
    depth_multiplier: usize,
    input_quantizer: Option<Saved>,
    kernels: Vec<Kernel>,
    bias: Option<Rules>,
    trainable: bool,
}

pub(super) fn layer(options: &mut Options, family: &str, rank: usize) -> Option<Rc<Part>> {
    let family = match (family.strip_prefix("Quant").unwrap_or(family), rank) {
        ("Dense", 0) => Family::Dense,
        ("Conv", 1..) => Family::Conv,
        ("ConvTranspose", 2..) => Family::Transposed,
        ("DepthwiseConv", 2) => Family::Depthwise,
        ("SeparableConv", 1 | 2) => Family::Separable,
        ("LocallyConnected", 1 | 2) => Family::Local,
        _ => return None,
    };
    let kernels: &[_] = match family {
        Family::Depthwise => &["depthwise_kernel"],
        Family::Separable => &["depthwise_kernel", "pointwise_kernel"],
        _ => &["kernel"],
    };
    let product = Product::new(options, family, rank, kernels);
    let weights = kernels.iter().chain(product.bias.is_some().then_some(&"bias"));
    let weights = weights.map(|&name| (name, Role::Param)).collect();
    let kind = if family == Family::Local { Kind::Positional } else { Kind::Ordinary };
    let border = product.border();
    let leaf = Leaf::new(weights, move |scope, site| product.make(scope, site));

    let mut parts =
        vec![options.leaf(leaf.kind(kind).border(border)), activation::under_key(options)];
    if let Some(regularizer) = options.object("activity_regularizer", regularizer) {
        parts.push(options.leaf(penalty(regularizer)));
    }
    Some(options.chain(parts))
}

impl Product {
    fn new(options: &mut Options, family: Family, rank: usize, kernels: &[&str]) -> Self {
        let kernel = |name: &&str| {
            let prefix = name.trim_end_matches("_kernel");
            let quantizer = options.object(&format!("{prefix}_quantizer"), quantizer);
            Kernel { quantizer, rules: Rules::of(options, prefix) }
        };
        let kernels = kernels.iter().map(kernel).collect();
        let bias = Rules::of(options, "bias");
        let mut product = Self {
            family,
            rank,
            outputs: match family {
                Family::Dense => options.require("units"),
                Family::Depthwise => 0,
                _ => options.require("filters"),
            },
            size: Vec::new(),
            stride: vec![1],
            dilation: vec![1],
            padding: Padding::Valid,
            pad_value: 0.0,
            output_padding: None,
            groups: 1,
            depth_multiplier: 1,
            input_quantizer: options.object("input_quantizer", of_activations),
            kernels,
            bias: options.flag("use_bias", true).then_some(bias),
            trainable: options.place.trainable,
        };
        if family != Family::Dense {
            product.read_window(options);
        }
        product
    }

    fn read_window(&mut self, options: &mut Options) {
        options.channels_last();
        self.size = options.require_list("kernel_size");
        self.stride = options.list("strides").unwrap_or(vec![1]);
        if self.family == Family::Local {
            options.only("padding", "valid");
            options.only("implementation", 1);
            return;
        }
        let paddings =
            [("valid", Padding::Valid), ("same", Padding::Same), ("causal", Padding::Causal)];
        self.padding = options.choice("padding", &paddings);
        self.dilation = options.list("dilation_rate").unwrap_or(vec![1]);
        match self.family {
            Family::Transposed => self.output_padding = options.list("output_padding"),
            _ => self.pad_value = options.get("pad_values").unwrap_or(0.0),
        }
        match self.family {
            Family::Conv => self.groups = options.get("groups").unwrap_or(1),
            _ => options.only("groups", 1),
        }
        if matches!(self.family, Family::Depthwise | Family::Separable) {
            self.depth_multiplier = options.get("depth_multiplier").unwrap_or(1);
            // Keras saves these, but has no such kernel to apply them to.
            options.take("kernel_regularizer");
            options.take("kernel_constraint");
        }
    }

    fn border(&self) -> Border {
        let slides = matches!(self.family, Family::Conv | Family::Depthwise | Family::Separable);
        let quantizes = self.input_quantizer.as_ref().is_some_and(|own| !own.is_no_op());
        if !slides || quantizes || self.padding != Padding::Valid {
            return Border::Other;
        }
        let span = |(&size, &dilation)| Axis { size, dilation, ..Axis::UNIT }.span();
        Border::Takes(self.size.iter().zip(self.dilation.iter().cycle()).map(span).collect())
    }

    /// A layer that does not quantize its input itself may know that it is quantized already.
    fn input_quantizer(&self, site: &Site) -> Option<Arc<dyn Quantizer>> {
        match (&self.input_quantizer, site.levels) {
            (Some(own), levels) if !own.is_no_op() || levels.is_none() => {
                Some(own.quantizer.clone())
            }
            (_, levels) => levels.map(|levels| Arc::new(levels) as _),
        }
    }

    /// The input's channels, which only the kernel's shape tells.
    fn inputs(&self, kernel: &Tensor, site: &Site) -> Result<usize> {
        let channels = match (self.family, kernel.shape()) {
            (Family::Local, _) => site.shape.last().copied(),
            (Family::Transposed, [.., inputs]) => Some(*inputs),
            (_, [.., inputs, _]) => inputs.checked_mul(self.groups),
            _ => None,
        };
        channels.ok_or_else(|| {
            Error::new(
                ErrorKind::Shape,
                format!("{:?} is not the shape of a kernel", kernel.shape()),
            )
        })
    }

    fn make(&self, scope: Scope<'_>, site: &Site) -> Result<Built> {
        let (inputs, outputs, size) =
            (self.inputs(&site.weights[0], site)?, self.outputs, &self.size[..]);
        let spatial = site.shape.get(1..=self.rank).unwrap_or_default();

        // Each builder is a type of its own, with only the methods that apply to it.
        macro_rules! kernel {
            ($builder:ident, $at:literal, $quantizer:ident $regularizer:ident $constraint:ident $value:ident) => {{
                let (Kernel { quantizer, rules }, value) =
                    (self.kernels[$at].clone(), &site.weights[$at]);
                let builder =
                    $builder.$quantizer(quantizer.map(|quantizer| quantizer.for_kernel(value)));
                builder.$regularizer(rules.regularizer).$constraint(rules.constraint).$value(value)
            }};
        }
        macro_rules! set {
            ($b:ident kernel) => { kernel!($b, 0, kernel_quantizer kernel_regularizer kernel_constraint kernel_value) };
            ($b:ident pointwise) => { kernel!($b, 1, pointwise_quantizer pointwise_regularizer pointwise_constraint pointwise_value) };
            ($b:ident depthwise) => {
                kernel!($b, 0, depthwise_quantizer depthwise_regularizer depthwise_constraint depthwise_value)
                    .depth_multiplier(self.depth_multiplier)
            };
            ($b:ident stride) => { $b.strides(&self.stride[..]) };
            ($b:ident window) => { set!($b stride).padding(self.padding).dilation_rate(&self.dilation[..]) };
            ($b:ident pad_value) => {
                match site.margins {
                    Some(margins) => with_zero_margins($b, margins),
                    None => $b.pad_values(self.pad_value),
                }
            };
            ($b:ident groups) => { $b.groups(self.groups) };
            ($b:ident output_padding) => {
                match &self.output_padding {
                    Some(padding) => $b.output_padding(&padding[..]),
                    None => $b,
                }
            };
        }
        macro_rules! build {
            ($layer:ident($($argument:expr),+): $($setting:ident)+) => {{
                let builder = $layer::builder(scope, $($argument),+);
                $(let builder = set!(builder $setting);)+
                let builder = builder.input_quantizer(self.input_quantizer(site)).trainable(self.trainable);
                let builder = match self.bias.clone() {
                    Some(Rules { regularizer, constraint }) => builder
                        .bias_regularizer(regularizer)
                        .bias_constraint(constraint)
                        .bias_value(&site.weights[self.kernels.len()]),
                    None => builder.use_bias(false),
                };
                Built::layer(builder.build())
            }};
        }
        Ok(match (self.family, self.rank) {
            (Family::Dense, _) => build!(QuantDense(inputs, outputs): kernel),
            (Family::Conv, 1) => {
                build!(QuantConv1d(inputs, outputs, size): kernel window pad_value groups)
            }
            (Family::Conv, 2) => {
                build!(QuantConv2d(inputs, outputs, size): kernel window pad_value groups)
            }
            (Family::Conv, _) => {
                build!(QuantConv3d(inputs, outputs, size): kernel window pad_value groups)
            }
            (Family::Transposed, 2) => {
                build!(QuantConv2dTranspose(inputs, outputs, size): kernel window output_padding)
            }
            (Family::Transposed, _) => {
                build!(QuantConv3dTranspose(inputs, outputs, size): kernel window output_padding)
            }
            (Family::Depthwise, _) => {
                build!(QuantDepthwiseConv2d(inputs, size): depthwise window pad_value)
            }
            (Family::Separable, 1) => {
                build!(QuantSeparableConv1d(inputs, outputs, size): depthwise pointwise window pad_value)
            }
            (Family::Separable, _) => {
                build!(QuantSeparableConv2d(inputs, outputs, size): depthwise pointwise window pad_value)
            }
            (Family::Local, 1) => {
                build!(QuantLocallyConnected1d(spatial, inputs, outputs, size): kernel stride)
            }
            (Family::Local, _) => {
                build!(QuantLocallyConnected2d(spatial, inputs, outputs, size): kernel stride)
            }
        })
    }
}
