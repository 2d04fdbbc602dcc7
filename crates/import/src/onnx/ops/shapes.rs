//! Ops that give all of a tensor's elements another shape.

use bitgrad_autograd::Result;
use bitgrad_ir::MAX_RANK;

use super::elementwise::{check_alike, check_does_not_wrap};
use crate::graph::{Binary, Math, Unary};
use crate::layout::{Kind, Size, View};
use crate::limits::{damaged, unsupported};
use crate::onnx::node::{Node, distinct_axes, missing, open_size};

pub(super) fn reshape(node: &Node) -> Result<View> {
    let (x, mut shape) = (node.input(0)?, node.required_sizes(1)?);
    if !node.flag("allowzero", false) {
        let copied = shape.iter_mut().zip(&x.shape).filter(|(size, _)| size.known() == Some(0));
        copied.for_each(|(size, own)| *size = own.clone());
    }
    node.writer.reshape(&x, &shape)
}

pub(super) fn flatten(node: &Node) -> Result<View> {
    let (x, axis) = (node.input(0)?, node.int("axis", 1));
    let (rows, columns) =
        x.shape.split_at(if axis == x.rank() as i64 { x.rank() } else { x.axis(axis)? });
    node.writer.reshape(&x, &[product(rows)?, product(columns)?])
}

pub(super) fn squeeze(node: &Node) -> Result<View> {
    let x = node.input(0)?;
    let axes = match node.axes(1, x.rank())?.filter(|axes| !axes.is_empty()) {
        Some(axes) => axes,
        None if x.shape.iter().any(|size| size.known().is_none()) => {
            return Err(open_size("without `axes`, the rank of its result"));
        }
        None => (0..x.rank()).filter(|&axis| x.shape[axis].is_one()).collect(),
    };
    node.writer.squeeze(&x, &axes)
}

pub(super) fn unsqueeze(node: &Node) -> Result<View> {
    let (x, axes) = (node.input(0)?, node.known_setting("axes", 1)?.ok_or_else(|| missing(1))?);
    node.writer.unsqueeze(&x, &distinct_axes(&axes, checked_rank(x.rank() + axes.len())?)?)
}

pub(super) fn transpose(node: &Node) -> Result<View> {
    let x = node.input(0)?;
    let axes = match node.ints("perm") {
        Some(axes) if axes.len() == x.rank() => distinct_axes(axes, x.rank())?,
        Some(_) => return Err(damaged(format!("`perm` does not have {} axes", x.rank()))),
        None => (0..x.rank()).rev().collect(),
    };
    node.writer.transpose(&x, &axes)
}

pub(super) fn expand(node: &Node) -> Result<View> {
    node.writer.expand(&node.input(0)?, &node.required_sizes(1)?)
}

pub(super) fn tile(node: &Node) -> Result<View> {
    let (w, x, repeats) = (node.writer, node.input(0)?, node.required_sizes(1)?);
    if repeats.len() != x.rank() {
        return Err(damaged(format!("it needs {} repeats", x.rank())));
    }
    let tiled = |x: View, (axis, times): (usize, &Size)| {
        let (mut copies, mut joined) = (vec![Size::ONE; x.rank() + 1], x.shape.clone());
        (copies[axis], joined[axis]) = (times.clone(), product([times, &x.shape[axis]])?);
        w.reshape(&w.expand(&w.unsqueeze(&x, &[axis])?, &copies)?, &joined)
    };
    repeats.iter().enumerate().filter(|(_, times)| !times.is_one()).try_fold(x, tiled)
}

pub(super) fn concat(node: &Node) -> Result<View> {
    let parts = node.all()?;
    let rank = parts.iter().map(View::rank).max().unwrap_or(0);
    parts.iter().try_for_each(|part| check_alike(part, &parts[0]).map(drop))?;
    node.writer.concat(&parts, View::axis_among(node.int("axis", 1), rank)?)
}

pub(super) fn blocks(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, node.input(0)?);
    let ([n, c, h, v], side @ 1..=0xffff) = (&x.shape[..], node.int("blocksize", 0)) else {
        return Err(damaged("it needs an image, and a positive `blocksize`"));
    };
    let (area, side, rest) = (Size::from(side * side), Size::from(side), Size::from(-1i64));
    let shaped = |x: &View, sizes: &[&Size]| {
        w.reshape(x, &sizes.iter().copied().cloned().collect::<Vec<_>>())
    };
    let is_depth_first = node.text("mode") != "CRD";
    if node.op() == "DepthToSpace" {
        let split = match is_depth_first {
            true => {
                w.transpose(&shaped(&x, &[n, &side, &side, &rest, h, v])?, &[0, 3, 4, 1, 5, 2])?
            }
            false => {
                w.transpose(&shaped(&x, &[n, &rest, &side, &side, h, v])?, &[0, 1, 4, 2, 5, 3])?
            }
        };
        return shaped(&split, &[n, &split.shape[1], &product([h, &side])?, &product([v, &side])?]);
    }
    let rows = shaped(&x, &[n, c, &rest, &side, v])?;
    let split = shaped(&rows, &[n, c, &rows.shape[2], &side, &rest, &side])?;
    let order = if is_depth_first { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    shaped(
        &w.transpose(&split, &order)?,
        &[n, &product([c, &area])?, &split.shape[2], &split.shape[4]],
    )
}

pub(super) fn range(node: &Node) -> Result<View> {
    let w = node.writer;
    let scalar = |at| w.reshape(&node.input(at)?, &[]);
    let [start, stop, step] = [scalar(0)?, scalar(1)?, scalar(2)?];
    check_does_not_wrap(check_alike(check_alike(&start, &stop)?, &step)?)?;
    if start.kind == Kind::INDEX && (w.number(&start)?, w.number(&step)?) == (Some(0.0), Some(1.0))
    {
        return w.iota(&node.required_sizes(1)?[0]);
    }
    // The ceiling of a quotient is the negated floor of its negative.
    let floor = w.binary(Binary::FloorDivide, &w.subtract(&start, &stop)?, &step)?;
    let len = match start.kind {
        Kind::Float => {
            w.map(Math::Unary(Unary::Ceil), &w.divide(&w.subtract(&stop, &start)?, &step)?)
        }
        _ => w.map(Math::Unary(Unary::Negate), &floor),
    };
    let len = w.sizes(&len, 1)?;
    let len =
        len.ok_or_else(|| unsupported("its inputs must follow from constants and shapes alone"))?;
    w.add(&w.multiply(&w.cast(&w.iota(&len[0])?, start.kind), &step)?, &start)
}

pub(super) fn product<'a>(sizes: impl IntoIterator<Item = &'a Size>) -> Result<Size> {
    Size::product(sizes).ok_or_else(|| damaged("its result is too large"))
}

fn checked_rank(rank: usize) -> Result<usize> {
    let fits = rank <= MAX_RANK;
    fits.then_some(rank)
        .ok_or_else(|| unsupported(format!("a tensor can have {MAX_RANK} axes at most")))
}
