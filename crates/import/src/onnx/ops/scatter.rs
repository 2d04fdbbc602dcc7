//! `ScatterND` and `ScatterElements`, as a gather from the input and the updates.

use bitgrad_autograd::{Result, Tensor};

use super::elementwise::{check_alike, comparison};
use super::indexing::{indexed_rows, positions};
use super::shapes::product;
use crate::graph::{Binary, Math};
use crate::layout::{Kind, Size, View, Writer};
use crate::limits::damaged;
use crate::onnx::node::Node;

/// An assignment to a slice.
pub(super) fn nd(node: &Node) -> Result<View> {
    let (rows, positions) = indexed_rows(node)?;
    overwritten(node, &rows, &positions)
}

pub(super) fn elements(node: &Node) -> Result<View> {
    let (w, x, positions) = (node.writer, node.input(0)?, positions(node)?);
    let axis = x.axis(node.int("axis", 0))?;
    if positions.rank() != x.rank() {
        return Err(damaged("its inputs differ in rank"));
    }
    let mut joined = w.integer(0);
    for (at, len) in x.shape.iter().enumerate() {
        let along = match at == axis {
            true => w.counted_from_start(&positions, len)?,
            false => w.along_axis(&w.iota(&positions.shape[at])?, at, x.rank())?,
        };
        joined = w.add(&w.multiply(&joined, &w.scalar(len)?)?, &along)?;
    }
    overwritten(node, &w.reshape(&x, &[product(&x.shape)?])?, &joined)
}

/// A scatter's result, given its input as `rows`. Of several updates to one row, the last wins.
fn overwritten(node: &Node, rows: &View, positions: &View) -> Result<View> {
    let (w, x, count) = (node.writer, node.input(0)?, product(&positions.shape)?);
    let positions = w.reshape(positions, std::slice::from_ref(&count))?;
    let updates =
        w.reshape(check_alike(&node.input(2)?, &x)?, &[&[count], &rows.shape[1..]].concat())?;
    let sources = match rows.known(0).zip(w.tensor(&positions)?) {
        Some((len, positions)) => listed_sources(w, len, &positions)?,
        None => sorted_sources(w, &rows.shape[0], &positions)?,
    };
    w.reshape(&w.gather(&w.concat(&[rows.clone(), updates], 0)?, 0, &sources)?, &x.shape)
}

/// Where each of `len` rows comes from, among those rows and the updates behind them.
fn listed_sources(w: &Writer, len: usize, positions: &Tensor) -> Result<View> {
    w.spend(len)?;
    let mut sources: Vec<_> = (0..len).map(|row| row as i32).collect();
    for (update, position) in (len..).zip(positions.to_vec::<i32>()) {
        let source = usize::try_from(position).ok().and_then(|row| sources.get_mut(row));
        *source.ok_or_else(|| damaged("an index is out of range"))? = update as i32;
    }
    Ok(w.constant(Tensor::from_vec(sources, [len])?, Kind::INDEX, None))
}

/// The same, once the model runs. A stable sort by row puts each row in front of its updates, so
/// that its source is the last of its group.
fn sorted_sources(w: &Writer, len: &Size, positions: &View) -> Result<View> {
    let order_of = |x: &View| -> Result<View> {
        let order = w.scan(|axis| Math::ArgSort { axis, descending: false }, x, 0)?;
        Ok(order.with_kind(Kind::INDEX))
    };
    let own = w.iota(len)?;
    // The lookup fails on a position that is out of range.
    let rows = w.concat(&[own.clone(), w.take_along(&own, 0, positions)?], 0)?;
    let order = order_of(&rows)?;
    let sorted = w.take_along(&rows, 0, &order)?;
    let next = w.pad(&w.crop(&sorted, 0, [1, 0])?, &[(0, 1)], Ok(-1.0))?;
    let is_overwritten = w.cast(&comparison(w, Binary::Equal, &sorted, &next)?, Kind::INDEX);
    w.take_along(&order, 0, &w.slice(&order_of(&is_overwritten)?, 0, [&0i64.into(), len], 1)?)
}
