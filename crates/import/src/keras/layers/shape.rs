//! Layers without weights that pool, rearrange or merge.

use std::rc::Rc;

use bitgrad_autograd::Padding;
use bitgrad_layers::layers::Merge;
use serde_json::Value;

use crate::graph::{Borders, Math, Movement, Op, Pooling};
use crate::keras::options::Options;
use crate::keras::tree::{Part, Wiring};

/// Interpolation takes an op for each step of the factor.
const MAX_UPSAMPLING: usize = 1024;

pub(super) fn layer(options: &mut Options, family: &str, rank: usize) -> Option<Op> {
    let merge = |merge| Op::Math(Math::Merge(merge));
    let op = match (family, rank) {
        ("MaxPooling", 1..) => pool(options, Pooling::Max, rank),
        ("AveragePooling", 1..) => pool(options, Pooling::Average, rank),
        ("GlobalMaxPooling", 1..) => global_pool(options, Pooling::Max, rank),
        ("GlobalAveragePooling", 1..) => global_pool(options, Pooling::Average, rank),
        ("ZeroPadding", 1..) => Movement::ZeroPad(borders(options, "padding", rank)).into(),
        ("Cropping", 1..) => Movement::Crop(borders(options, "cropping", rank)).into(),
        ("UpSampling", 1..) => {
            let size: Vec<usize> = options.list("size").unwrap_or(vec![2]);
            if size.iter().any(|&factor| factor > MAX_UPSAMPLING) {
                options.refuse_value("size", &size.clone().into());
            }
            match options.choice("interpolation", &[("nearest", false), ("bilinear", true)]) {
                true => Math::UpsampleBilinear(size).into(),
                false => Movement::UpsampleNearest(size).into(),
            }
        }
        ("Flatten", 0) => Movement::Flatten.into(),
        ("Reshape", 0) => {
            let sizes = options.require_list::<i64>("target_shape").into_iter();
            Movement::ReshapeSamples(sizes.map(|size| size.try_into().ok()).collect()).into()
        }
        ("Permute", 0) => Movement::PermuteSamples(options.require_list("dims")).into(),
        ("RepeatVector", 0) => Movement::RepeatSamples(options.require("n")).into(),
        ("Add", 0) => merge(Merge::Add),
        ("Subtract", 0) => merge(Merge::Subtract),
        ("Multiply", 0) => merge(Merge::Multiply),
        ("Average", 0) => merge(Merge::Average),
        ("Maximum", 0) => merge(Merge::Maximum),
        ("Minimum", 0) => merge(Merge::Minimum),
        ("Concatenate", 0) => merge(Merge::Concatenate(options.get("axis").unwrap_or(-1))),
        _ => return None,
    };
    options.channels_last();
    Some(op)
}

fn pool(options: &mut Options, pooling: Pooling, rank: usize) -> Op {
    let size: Vec<usize> = options.list("pool_size").unwrap_or(vec![2]);
    let stride = options.list("strides").unwrap_or(size.clone());
    let padding = options.choice("padding", &[("valid", Padding::Valid), ("same", Padding::Same)]);
    Math::Pool { pooling, rank, size, stride, padding }.into()
}

fn global_pool(options: &mut Options, pooling: Pooling, rank: usize) -> Op {
    Math::GlobalPool { pooling, rank, keepdims: options.flag("keepdims", false) }.into()
}

/// `[before, after]` for one axis, and a list of those for more.
fn borders(options: &mut Options, key: &str, rank: usize) -> Borders {
    let value: Value = options.require(key);
    let pair = |value: &Value| {
        let alike = || serde_json::from_value(value.clone()).ok().map(|cells| (cells, cells));
        serde_json::from_value(value.clone()).ok().or_else(alike)
    };
    let borders: Option<Vec<_>> = match &value {
        Value::Array(axes) if rank > 1 => axes.iter().map(pair).collect(),
        all => pair(all).map(|pair| vec![pair; rank]),
    };
    borders.filter(|borders| borders.len() == rank).unwrap_or_else(|| {
        options.refuse_value(key, &value);
        Vec::new()
    })
}

/// Runs a layer with the time axis folded into the batch axis.
pub(super) fn time_distributed(options: &mut Options) -> Rc<Part> {
    if !options.has("layer") {
        options.refuse("`layer` is missing");
    }
    let inner = options.object("layer", |inner| inner.layer());
    options.part(Wiring::EachStep, [options.chain(inner)])
}
