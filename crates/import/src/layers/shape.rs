//! Layers without weights that pool, rearrange or merge.

use std::rc::Rc;

use bitgrad_autograd::{Padding, Tensor};
use bitgrad_layers::layers::*;
use serde_json::Value;

use crate::config::{Options, Part, Wiring};
use crate::leaf::Leaf;
use crate::levels::Flow;
use crate::margins::{Border, Margins};

/// Interpolation takes an op for each step of the factor.
const MAX_UPSAMPLING: usize = 1024;

/// The leaf of whichever of three layers has this rank.
macro_rules! by_rank {
    ($rank:expr, [$one:ident, $two:ident, $three:ident]::$($call:tt)+) => {
        match $rank {
            1 => Leaf::layer($one::$($call)+),
            2 => Leaf::layer($two::$($call)+),
            _ => Leaf::layer($three::$($call)+),
        }
    };
}

pub(super) fn layer(options: &mut Options, family: &str, rank: usize) -> Option<Leaf> {
    let leaf = match (family, rank) {
        ("MaxPooling" | "AveragePooling", 1..) => {
            let size: Vec<usize> = options.list("pool_size").unwrap_or(vec![2]);
            let stride = options.list("strides").unwrap_or(size.clone());
            let padding =
                options.choice("padding", &[("valid", Padding::Valid), ("same", Padding::Same)]);
            if family == "MaxPooling" {
                by_rank!(rank, [MaxPool1d, MaxPool2d, MaxPool3d]::new(size).strides(stride).padding(padding)).selecting()
            } else {
                by_rank!(rank, [AveragePool1d, AveragePool2d, AveragePool3d]::new(size).strides(stride).padding(padding))
            }
        }
        ("GlobalMaxPooling", 1..) => {
            let keep = options.flag("keepdims", false);
            by_rank!(rank, [GlobalMaxPool1d, GlobalMaxPool2d, GlobalMaxPool3d]::new().keepdims(keep)).selecting()
        }
        ("GlobalAveragePooling", 1..) => {
            let keep = options.flag("keepdims", false);
            by_rank!(rank, [GlobalAveragePool1d, GlobalAveragePool2d, GlobalAveragePool3d]::new().keepdims(keep))
        }
        ("ZeroPadding", 1..) => {
            let margins = margins(options, "padding", rank);
            let leaf = Leaf::layer(ZeroPadding::new(margins.clone()));
            leaf.flow(Flow::Pads(0.0)).border(Border::Adds(margins))
        }
        ("Cropping", 1..) => {
            Leaf::layer(Cropping::new(margins(options, "cropping", rank))).selecting()
        }
        ("UpSampling", 1..) => {
            let size: Vec<usize> = options.list("size").unwrap_or(vec![2]);
            if size.iter().any(|&factor| factor > MAX_UPSAMPLING) {
                options.refuse_value("size", &size.clone().into());
            }
            match options.choice("interpolation", &[("nearest", false), ("bilinear", true)]) {
                true => Leaf::layer(UpSampling::bilinear(size)),
                false => Leaf::layer(UpSampling::nearest(size)).selecting(),
            }
        }
        ("Flatten", 0) => Leaf::layer(Flatten::new()).selecting(),
        ("Reshape", 0) => {
            let sizes: Vec<i64> = options.require_list("target_shape");
            Leaf::layer(Reshape::new(sizes.into_iter().map(|size| usize::try_from(size).ok())))
                .selecting()
        }
        ("Permute", 0) => {
            Leaf::layer(Permute::new(options.require_list::<usize>("dims"))).selecting()
        }
        ("RepeatVector", 0) => {
            let times: usize = options.require("n");
            Leaf::unary(move |_, x| x.unsqueeze(1).repeat(1, times)).selecting()
        }
        ("Add", 0) => merge(Merge::Add),
        ("Subtract", 0) => merge(Merge::Subtract),
        ("Multiply", 0) => merge(Merge::Multiply),
        ("Average", 0) => merge(Merge::Average),
        ("Maximum", 0) => merge(Merge::Maximum).selecting(),
        ("Minimum", 0) => merge(Merge::Minimum).selecting(),
        ("Concatenate", 0) => {
            merge(Merge::Concatenate(options.get("axis").unwrap_or(-1))).selecting()
        }
        _ => return None,
    };
    options.channels_last();
    Some(leaf)
}

pub(crate) fn merge(merge: Merge) -> Leaf {
    Leaf::variadic(1..=usize::MAX, move |cx, inputs| {
        let mut inputs = inputs.to_vec();
        if !matches!(merge, Merge::Concatenate(_)) {
            let others = inputs[1..].iter().filter(|other| other.rank() == inputs[0].rank());
            inputs[0] = others.fold(inputs[0].clone(), |first, other| broadcast(&first, other));
        }
        merge.apply(cx, &inputs)
    })
}

/// `x`, repeated where neither it nor `other` has the shape of their result. TensorFlow does that
/// by itself.
pub(crate) fn broadcast(x: &Tensor, other: &Tensor) -> Tensor {
    let size = |tensor: &Tensor, from_end: usize| {
        tensor.shape().iter().rev().nth(from_end).copied().unwrap_or(1)
    };
    let sizes = (0..x.rank().max(other.rank())).rev();
    let shape: Vec<_> =
        sizes.map(|at| if size(x, at) == 1 { size(other, at) } else { size(x, at) }).collect();
    if shape == x.shape() || shape == other.shape() { x.clone() } else { x.broadcast_to(shape) }
}

/// `[before, after]` for one axis, and a list of those for more.
fn margins(options: &mut Options, key: &str, rank: usize) -> Margins {
    let value: Value = options.require(key);
    let pair = |value: &Value| {
        let alike = || serde_json::from_value(value.clone()).ok().map(|margin| (margin, margin));
        serde_json::from_value(value.clone()).ok().or_else(alike)
    };
    let margins: Option<Vec<_>> = match &value {
        Value::Array(axes) if rank > 1 => axes.iter().map(pair).collect(),
        all => pair(all).map(|margin| vec![margin; rank]),
    };
    margins.filter(|margins| margins.len() == rank).unwrap_or_else(|| {
        options.refuse_value(key, &value);
        Vec::new()
    })
}

/// Runs a layer with the time axis folded into the batch axis.
pub(super) fn time_distributed(options: &mut Options) -> Rc<Part> {
    fn behind(x: &Tensor, axes: usize) -> &[usize] {
        x.shape().get(axes..).unwrap_or_default()
    }
    let fold = Leaf::unary(|_, x| x.reshape([&[x.dim(0) * x.dim(1)], behind(x, 2)].concat()));
    let unfold = Leaf::variadic(2..=2, |_, inputs| {
        inputs[0].reshape([&[inputs[1].dim(0), inputs[1].dim(1)], behind(&inputs[0], 1)].concat())
    });
    if !options.has("layer") {
        options.refuse("`layer` is missing");
    }
    let inner = options.object("layer", |inner| inner.layer());
    let parts = [options.leaf(fold.selecting()), options.chain(inner), options.leaf(unfold)];
    options.part(Wiring::Wrap, parts)
}
