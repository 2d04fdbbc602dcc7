//! Ops that take some of a tensor's elements, or put others around them.

use bitgrad_autograd::Result;

use super::elementwise::comparison;
use super::shapes::product;
use crate::graph::{Binary, Border, Math};
use crate::layout::{Kind, Size, View, Writer};
use crate::limits::damaged;
use crate::onnx::node::{Node, Operand, missing, open_size};

pub(super) fn slice(node: &Node) -> Result<View> {
    let x = node.input(0)?;
    let bounds = |name, at| node.setting(name, at)?.ok_or_else(|| missing(at));
    let (starts, ends) = (bounds("starts", 1)?, bounds("ends", 2)?);
    let axes = node.axes(3, x.rank())?.unwrap_or_else(|| (0..starts.len().min(x.rank())).collect());
    let steps = node.known_setting("steps", 4)?.unwrap_or_else(|| vec![1; axes.len()]);
    if [starts.len(), ends.len(), steps.len()] != [axes.len(); 3] || steps.contains(&0) {
        return Err(damaged("it needs a start, an end and a step other than 0 for each axis"));
    }
    (0..axes.len())
        .try_fold(x, |x, at| node.writer.slice(&x, axes[at], [&starts[at], &ends[at]], steps[at]))
}

pub(super) fn split(node: &Node) -> Result<Vec<Operand>> {
    let (w, x, count) = (node.writer, node.input(0)?, node.proto.output.len() as i64);
    let axis = x.axis(node.int("axis", 0))?;
    let len = x.shape[axis].known();
    let lengths = match (node.known_setting("split", 1)?.filter(|given| !given.is_empty()), len) {
        (Some(lengths), _) => lengths,
        (None, None) => return Err(open_size("the length of its parts")),
        (None, Some(len)) => {
            let each = (len + count - 1) / count;
            (0..count).map(|at| (len - at * each).clamp(0, each)).collect()
        }
    };
    let is_length = |length: &i64| (0..=i32::MAX.into()).contains(length);
    if !lengths.iter().all(is_length) || len.is_some_and(|len| len != lengths.iter().sum::<i64>()) {
        return Err(damaged(format!(
            "its parts do not add up to axis {axis} of {}",
            Size::list(&x.shape)
        )));
    }
    let mut end = 0;
    let part = |length: i64| {
        end += length;
        Ok(w.slice(&x, axis, [&(end - length).into(), &end.into()], 1)?.into())
    };
    lengths.into_iter().take(count as usize).map(part).collect()
}

pub(super) fn pad(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, node.input(0)?);
    let pads = node.known_setting("pads", 1)?.ok_or_else(|| missing(1))?;
    let axes = node.axes(3, x.rank())?.unwrap_or_else(|| (0..x.rank()).collect());
    if pads.len() != 2 * axes.len() || pads.iter().any(|cells| cells.unsigned_abs() > 1 << 24) {
        return Err(damaged(format!("`pads` must have {} values up to 2^24", 2 * axes.len())));
    }
    let fill = match node.text("mode") {
        "reflect" => Err(Border::Reflect),
        "edge" => Err(Border::Edge),
        "wrap" => Err(Border::Wrap),
        _ => Ok(node.number(2)?.map_or(node.float("value", 0.0), |number| number as f32)),
    };
    let mut sides = vec![[0; 2]; x.rank()];
    axes.iter().enumerate().for_each(|(at, &axis)| sides[axis] = [pads[at], pads[axes.len() + at]]);
    let borders: Vec<_> = sides.iter().map(|ends| ends.map(|n| n.max(0) as usize).into()).collect();
    let cropped = |x: View| {
        (0..x.rank()).try_fold(x, |x, axis| w.crop(&x, axis, sides[axis].map(|cells| -cells)))
    };
    // A crop may reach into a fill, but the cells that it removes are not repeated.
    match fill {
        Ok(_) => cropped(w.pad(&x, &borders, fill)?),
        Err(_) => w.pad(&cropped(x)?, &borders, fill),
    }
}

pub(super) fn gather(node: &Node) -> Result<View> {
    let (w, x, positions) = (node.writer, node.input(0)?, positions(node)?);
    let axis = x.axis(node.int("axis", 0))?;
    let Some(at) = w.number(&positions)?.filter(|_| positions.rank() == 0).map(|at| at as i64)
    else {
        return w.gather(&x, axis, &positions);
    };
    let end = if at == -1 { i64::MAX } else { at + 1 };
    w.squeeze(&w.slice(&x, axis, [&at.into(), &end.into()], 1)?, &[axis])
}

pub(super) fn gather_elements(node: &Node) -> Result<View> {
    let (w, x, positions) = (node.writer, node.input(0)?, positions(node)?);
    let axis = x.axis(node.int("axis", 0))?;
    if positions.rank() != x.rank() {
        return Err(damaged("its inputs differ in rank"));
    }
    let shortened = |x: View, at: usize| w.slice(&x, at, [&0i64.into(), &positions.shape[at]], 1);
    let x = (0..x.rank()).filter(|&at| at != axis).try_fold(x, shortened)?;
    w.take_along(&x, axis, &positions)
}

pub(super) fn gather_nd(node: &Node) -> Result<View> {
    let (rows, positions) = indexed_rows(node)?;
    node.writer.gather(&rows, 0, &positions)
}

pub(super) fn one_hot(node: &Node) -> Result<View> {
    let (w, labels, values) = (node.writer, node.input(0)?, node.input(2)?);
    let depth = node.required_sizes(1)?.pop().ok_or_else(|| missing(1))?;
    let axis = View::axis_among(node.int("axis", -1), labels.rank() + 1)?;
    let labels = w.unsqueeze(&w.counted_from_start(&labels, &depth)?, &[axis])?;
    let classes = w.along_axis(&w.iota(&depth)?, axis, labels.rank())?;
    let values = w.reshape(&values, &[2i64.into()])?;
    let [off, on] = [0i64, 1].map(|at| w.slice(&values, 0, [&at.into(), &(at + 1).into()], 1));
    w.zip(
        Math::Select,
        &[&comparison(w, Binary::Equal, &labels, &classes)?, &on?, &off?],
        values.kind,
    )
}

/// The input with the indexed axes joined into its first, and the positions along that.
pub(super) fn indexed_rows(node: &Node) -> Result<(View, View)> {
    let (w, x, positions) = (node.writer, node.input(0)?, positions(node)?);
    let last = positions.axis(-1)?;
    let sizes = usize::try_from(node.int("batch_dims", 0)).ok().zip(positions.known(last));
    let sizes =
        sizes.filter(|&(shared, own)| shared <= last && own > 0 && shared + own <= x.rank());
    let (shared, own) = sizes.ok_or_else(|| damaged("its indices do not fit its input"))?;
    let (count, mut joined) = (shared + own, w.integer(0));
    for (at, len) in x.shape[..count].iter().enumerate() {
        let along = match at.checked_sub(shared) {
            None => w.along_axis(&w.iota(len)?, at, last)?,
            Some(at) => w.counted_from_start(&at_position(w, &positions, last, at)?, len)?,
        };
        joined = w.add(&w.multiply(&joined, &w.scalar(len)?)?, &along)?;
    }
    let rows = w.reshape(&x, &[&[product(&x.shape[..count])?], &x.shape[count..]].concat())?;
    Ok((rows, joined))
}

pub(super) fn triangle(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, node.input(0)?);
    let [.., rows, columns] = &x.shape[..] else { return Err(damaged("its input is no matrix")) };
    let diagonal = node.optional(1)?.map_or(Ok(w.integer(0)), |at| w.reshape(&at, &[]))?;
    let rows = w.add(&w.unsqueeze(&w.iota(rows)?, &[1])?, &w.cast(&diagonal, Kind::INDEX))?;
    let side = if node.flag("upper", true) { Binary::GreaterEqual } else { Binary::LessEqual };
    let is_kept = comparison(w, side, &w.iota(columns)?, &rows)?;
    w.select(&is_kept, &x, &zero(w, x.kind))
}

/// One position along an axis, without that axis.
pub(super) fn at_position(w: &Writer, x: &View, axis: usize, at: usize) -> Result<View> {
    w.squeeze(&w.slice(x, axis, [&at.into(), &(at + 1).into()], 1)?, &[axis])
}

pub(super) fn zero(w: &Writer, kind: Kind) -> View {
    w.cast(&w.integer(0), kind)
}

pub(super) fn positions(node: &Node) -> Result<View> {
    let positions = Some(node.input(1)?).filter(|x| x.kind == Kind::INDEX);
    positions.ok_or_else(|| damaged("its indices must be int32 or int64"))
}
