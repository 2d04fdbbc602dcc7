//! Normalizations, and the softmax.

use bitgrad_autograd::Result;

use super::elementwise::comparison;
use crate::graph::{Binary, Math, Reduction, Unary};
use crate::layout::{Size, View, Writer};
use crate::limits::{damaged, unsupported};
use crate::onnx::node::{Node, Operand};

/// Each is a slice of the input.
const MAX_NEIGHBOURS: i64 = 64;

pub(super) fn batch(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, with_channels(node)?);
    let weights = (1..5).map(|at| node.weights(at)).collect::<Result<Vec<_>>>()?;
    let fits =
        |weight: &View| weight.rank() == 1 && x.known(1).is_none_or(|n| weight.known(0) == Some(n));
    if !weights.iter().all(fits) {
        return Err(damaged(format!("its weights do not fit the input {}", Size::list(&x.shape))));
    }
    w.batch_norm(&x, &weights, epsilon(node), node.float("momentum", 0.9))
}

pub(super) fn layer(node: &Node) -> Result<Vec<Operand>> {
    let (w, x) = (node.writer, node.floats(0)?);
    let axes = last_axes(node, &x)?;
    let weights =
        [Some(node.floats(1)?), node.optional(2)?].into_iter().flatten().collect::<Vec<_>>();
    let is_layer = |weight: &View| w.is_constant(weight) && weight.shape == x.shape[axes[0]..];
    let [standard, mean, inverse] = standardized(w, &x, &axes, epsilon(node))?;
    let result = match axes[0] > 0 && weights.iter().all(is_layer) {
        true => w.layer_norm(&x, &weights, epsilon(node))?,
        false => affine(w, &standard, &weights)?,
    };
    Ok(vec![result.into(), mean.into(), inverse.into()])
}

pub(super) fn root_mean_square(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, node.floats(0)?);
    let inverse = inverse_root_mean_square(w, &x, &last_axes(node, &x)?, epsilon(node))?;
    w.multiply(&w.multiply(&x, &inverse)?, &node.floats(1)?)
}

pub(super) fn instance(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, with_channels(node)?);
    let [standard, ..] = standardized(w, &x, &(2..x.rank()).collect::<Vec<_>>(), epsilon(node))?;
    for_each_channel(node, &standard)
}

pub(super) fn group(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, with_channels(node)?);
    let groups = Size::from(node.int("num_groups", 0).max(0));
    let each = x.shape[1].over(&groups).unwrap_or((-1i64).into());
    let grouped = w.reshape(&x, &[&x.shape[..1], &[groups, each], &x.shape[2..]].concat())?;
    let axes: Vec<_> = (2..grouped.rank()).collect();
    let [standard, ..] = standardized(w, &grouped, &axes, epsilon(node))?;
    // Until opset 21, the weights were for each group.
    match node.opset {
        ..21 => w.reshape(&for_each_channel(node, &standard)?, &x.shape),
        _ => for_each_channel(node, &w.reshape(&standard, &x.shape)?),
    }
}

pub(super) fn lp(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, node.floats(0)?);
    let axis = x.axis(node.int("axis", -1))?;
    let total = |function| w.reduce(Reduction::Sum, &w.map(Math::Unary(function), &x), &[axis]);
    let norm = match node.int("p", 2) {
        1 => total(Unary::Abs)?,
        _ => w.map(Math::Unary(Unary::Sqrt), &total(Unary::Square)?),
    };
    let is_zero = comparison(w, Binary::Equal, &norm, &w.float(0.0))?;
    w.divide(&x, &w.select(&is_zero, &w.float(1.0), &norm)?)
}

pub(super) fn local_response(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, with_channels(node)?);
    let size @ 1..=MAX_NEIGHBOURS = node.int("size", 0) else {
        return Err(unsupported(format!("`size` must be from 1 to {MAX_NEIGHBOURS}")));
    };
    let mut borders = vec![(0, 0); x.rank()];
    borders[1] = ((size as usize - 1) / 2, size as usize / 2);
    let squares = w.pad(&w.map(Math::Unary(Unary::Square), &x), &borders, Ok(0.0))?;
    let shifted = |by: i64| w.crop(&squares, 1, [by, size - 1 - by]);
    let sums = (1..size).try_fold(shifted(0)?, |sums, by| w.add(&sums, &shifted(by)?))?;
    let terms = [node.float("alpha", 1e-4) / size as f32, node.float("bias", 1.0)];
    let base = affine(w, &sums, &terms.map(|term| w.float(term)))?;
    w.divide(&x, &w.binary(Binary::Pow, &base, &w.float(node.float("beta", 0.75)))?)
}

pub(super) fn softmax(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, node.floats(0)?);
    let op = if node.op() == "Softmax" { Math::Softmax } else { Math::LogSoftmax };
    let axis = x.axis(node.int("axis", if node.opset < 13 { 1 } else { -1 }))?;
    if node.opset >= 13 || x.shape[axis + 1..].iter().all(Size::is_one) {
        return w.scan(op, &x, axis);
    }
    // Until opset 13, it ran over all axes from that one on.
    let rows = w.reshape(&x, &[&x.shape[..axis], &[(-1i64).into()]].concat())?;
    w.reshape(&w.scan(op, &rows, axis)?, &x.shape)
}

fn epsilon(node: &Node) -> f32 {
    node.float("epsilon", 1e-5)
}

fn with_channels(node: &Node) -> Result<View> {
    Some(node.floats(0)?)
        .filter(|x| x.rank() >= 2)
        .ok_or_else(|| damaged("its input has no channels"))
}

fn last_axes(node: &Node, x: &View) -> Result<Vec<usize>> {
    Ok((x.axis(node.int("axis", -1))?..x.rank()).collect())
}

/// `x` with mean 0 and variance 1 along `axes`, its mean, and the inverse of its deviation.
fn standardized(w: &Writer, x: &View, axes: &[usize], epsilon: f32) -> Result<[View; 3]> {
    let mean = w.reduce(Reduction::Mean, x, axes)?;
    let centred = w.binary(Binary::Subtract, x, &mean)?;
    let inverse = inverse_root_mean_square(w, &centred, axes, epsilon)?;
    Ok([w.multiply(&centred, &inverse)?, mean, inverse])
}

fn inverse_root_mean_square(w: &Writer, x: &View, axes: &[usize], epsilon: f32) -> Result<View> {
    let mean = w.reduce(Reduction::Mean, &w.map(Math::Unary(Unary::Square), x), axes)?;
    Ok(w.map(Math::Unary(Unary::Rsqrt), &w.add(&mean, &w.float(epsilon))?))
}

/// Times the first of the weights, plus the second if there is one.
fn affine(w: &Writer, x: &View, weights: &[View]) -> Result<View> {
    weights[1..].iter().try_fold(w.multiply(x, &weights[0])?, |x, shift| w.add(&x, shift))
}

fn for_each_channel(node: &Node, x: &View) -> Result<View> {
    let weight = |at| node.writer.along_axis(&node.floats(at)?, 1, x.rank());
    affine(node.writer, x, &[weight(1)?, weight(2)?])
}
