//! Sorting with a heap, which takes little code.

use alloc::collections::BinaryHeap;

use super::Array;
use crate::Fault;

pub(super) fn argsort(descending: bool, x: &Array, result: &mut Array) -> Result<(), Fault> {
    if result.values.is_empty() {
        return Ok(());
    }
    let (length, count) = (x.ty.shape.columns(), result.ty.shape.columns());
    let mut first = BinaryHeap::new();
    let bytes = count.saturating_mul(size_of::<(i64, usize)>());
    first.try_reserve_exact(count).map_err(|_| Fault::OutOfMemory { bytes })?;
    for (row, positions) in x.values.chunks(length).zip(result.values.chunks_mut(count)) {
        for (position, &value) in row.iter().enumerate() {
            let entry = (if descending { -rank(value) } else { rank(value) }, position);
            if first.len() < count {
                first.push(entry);
            } else if let Some(mut last) = first.peek_mut() {
                *last = entry.min(*last);
            }
        }
        for position in positions.iter_mut().rev() {
            *position = first.pop().map_or(0.0, |(_, from)| from as f64);
        }
    }
    Ok(())
}

/// The bits of a magnitude rise with it.
fn rank(x: f64) -> i64 {
    let magnitude = if x.is_nan() { i64::MAX } else { x.abs().to_bits().cast_signed() };
    if x < 0.0 { -magnitude } else { magnitude }
}
