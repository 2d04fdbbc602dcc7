//! `Resize`, and `Upsample`, which it replaced.

use bitgrad_autograd::Result;

use crate::graph::{Coordinates, Filter, Nearest};
use crate::layout::{Size, View};
use crate::limits::{damaged, unsupported};
use crate::onnx::node::{Node, open_size};

pub(super) fn resize(node: &Node) -> Result<View> {
    let (w, x, is_old) = (node.writer, node.input(0)?, node.op() == "Upsample" || node.opset < 11);
    let method = (coordinates(node, is_old), filter(node, is_old));
    if !matches!(method.1, Filter::Nearest(_)) {
        node.floats(0)?;
    }
    let axes = node.axes(usize::MAX, x.rank())?.unwrap_or_else(|| (0..x.rank()).collect());
    let factors = match node.attribute("scales") {
        Some(scales) => scales.floats.clone(),
        None => node.numbers(if is_old { 1 } else { 2 })?.unwrap_or_default(),
    };
    let lengths = node.sizes(3)?.unwrap_or_default();
    let is_factor = |factor: &f32| (f32::MIN_POSITIVE..1e6).contains(factor);
    if factors.len() + lengths.len() != axes.len() || !factors.iter().all(is_factor) {
        return Err(damaged("it needs a positive scale, or a size, for each axis"));
    }
    if lengths.is_empty() {
        if is_old && matches!(method.1, Filter::Nearest(_)) && factors.iter().any(|&by| by < 1.0) {
            return Err(unsupported("before opset 11, it is not defined which cells are kept"));
        }
        let changed = axes.into_iter().zip(factors).filter(|&(_, factor)| factor != 1.0);
        return changed
            .into_iter()
            .try_fold(x, |x, (axis, by)| w.resize(&x, axis, Err(by), method));
    }
    if lengths.len() != axes.len() {
        return Err(damaged("it has both scales and sizes"));
    }
    let lengths = with_aspect_ratio(node, &x, &axes, lengths)?;
    let resized = |x: View, (axis, len): (usize, Size)| match len == x.shape[axis] {
        true => Ok(x),
        false => w.resize(&x, axis, Ok(&len), method),
    };
    axes.into_iter().zip(lengths).try_fold(x, resized)
}

fn with_aspect_ratio(
    node: &Node,
    x: &View,
    axes: &[usize],
    lengths: Vec<Size>,
) -> Result<Vec<Size>> {
    let pick = match node.text("keep_aspect_ratio_policy") {
        "not_larger" => f64::min,
        "not_smaller" => f64::max,
        _ => return Ok(lengths),
    };
    let pair = |(&axis, new): (&usize, &Size)| Some((x.known(axis)? as f64, new.known()? as f64));
    let pairs: Option<Vec<_>> = axes.iter().zip(&lengths).map(pair).collect();
    let pairs = pairs.ok_or_else(|| open_size("the aspect ratio"))?;
    let factor = pairs.iter().map(|(old, new)| new / old).fold(f64::NAN, pick);
    // The coordinates would follow the common factor, and not the rounded lengths.
    let length = |&(old, _): &(f64, f64)| match old * factor {
        new if (new - new.round()).abs() < 1e-9 => Ok((new.round() as i64).into()),
        _ => Err(unsupported("an aspect ratio that gives no whole sizes is not supported")),
    };
    pairs.iter().map(length).collect()
}

fn coordinates(node: &Node, is_old: bool) -> Coordinates {
    match node.text("coordinate_transformation_mode") {
        _ if is_old => Coordinates::Asymmetric,
        "half_pixel_symmetric" => Coordinates::HalfPixelSymmetric,
        "pytorch_half_pixel" => Coordinates::PytorchHalfPixel,
        "align_corners" => Coordinates::AlignCorners,
        "asymmetric" => Coordinates::Asymmetric,
        "tf_half_pixel_for_nn" => Coordinates::Centres,
        _ => Coordinates::HalfPixel,
    }
}

fn filter(node: &Node, is_old: bool) -> Filter {
    let (a, excludes_outside) =
        (node.float("cubic_coeff_a", -0.75), node.flag("exclude_outside", false));
    match (node.text("mode"), node.text("nearest_mode")) {
        (mode @ ("linear" | "cubic"), _) if node.flag("antialias", false) => {
            Filter::Antialiased { a: (mode == "cubic").then_some(a), excludes_outside }
        }
        ("linear", _) => Filter::Linear,
        ("cubic", _) => Filter::Cubic { a, excludes_outside },
        (_, mode) if is_old || mode == "floor" => Filter::Nearest(Nearest::Floor),
        (_, "ceil") => Filter::Nearest(Nearest::Ceil),
        (_, "round_prefer_ceil") => Filter::Nearest(Nearest::TiesUp),
        _ => Filter::Nearest(Nearest::TiesDown),
    }
}
