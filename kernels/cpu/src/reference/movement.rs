//! Ops that move elements about.

use bitgrad_ir::{Binary, DType, MAX_RANK, Shape};

use super::{Array, positions};
use crate::{Fault, scalar};

pub(super) fn gather(
    axis: usize,
    batch: usize,
    x: &Array,
    indices: &Array,
    result: &mut Array,
) -> Result<(), Fault> {
    let sources = picks(axis, batch, x.ty.shape, indices)?;
    for (index, value) in result.values.iter_mut().enumerate() {
        *value = x.values[sources(index)];
    }
    Ok(())
}

pub(super) fn scatter_add(
    axis: usize,
    batch: usize,
    accumulator: DType,
    updates: &Array,
    indices: &Array,
    result: &mut Array,
) -> Result<(), Fault> {
    let targets = picks(axis, batch, result.ty.shape, indices)?;
    for (index, &update) in updates.values.iter().enumerate() {
        let sum = &mut result.values[targets(index)];
        *sum = scalar::binary(Binary::Add, accumulator, *sum, update);
    }
    Ok(())
}

/// Checks the indices, and says which element of a `table` each gathered element is.
fn picks(
    axis: usize,
    batch: usize,
    table: Shape,
    indices: &Array,
) -> Result<impl Fn(usize) -> usize, Fault> {
    let size = table[axis];
    if let Some(&index) = indices.values.iter().find(|&&index| index < 0.0 || index >= size as f64)
    {
        return Err(Fault::IndexOutOfRange { index: index as i32, size });
    }
    let per_batch: usize = table[batch..axis].iter().product();
    let inner: usize = table[axis + 1..].iter().product();
    let count: usize = indices.ty.shape[batch..].iter().product();
    Ok(move |index: usize| {
        let (outer, pick) = (index / inner / count, index / inner % count);
        let picked = indices.values[outer / per_batch * count + pick] as usize;
        (outer * size + picked) * inner + index % inner
    })
}

pub(super) fn permute(order: &[usize], x: &Array, result: &mut Array) {
    for (position, value) in positions(result.ty.shape).zip(&mut result.values) {
        let mut source = [0; MAX_RANK];
        order.iter().zip(position).for_each(|(&axis, at)| source[axis] = at);
        *value = x.values[x.index(&source)];
    }
}

pub(super) fn slice(axis: usize, start: usize, step: usize, x: &Array, result: &mut Array) {
    for (mut position, value) in positions(result.ty.shape).zip(&mut result.values) {
        position[axis] = start + position[axis] * step;
        *value = x.values[x.index(&position)];
    }
}

/// Puts `part` where `slice` would take it from.
pub(super) fn place(axis: usize, start: usize, step: usize, part: &Array, result: &mut Array) {
    for (mut position, &value) in positions(part.ty.shape).zip(&part.values) {
        position[axis] = start + position[axis] * step;
        let index = result.index(&position);
        result.values[index] = value;
    }
}
