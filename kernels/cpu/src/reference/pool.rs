//! Pooling and its gradient.

use bitgrad_ir::{Binary, DType, Pooling, Shape, Window};

use super::products::sources;
use super::{Array, first_maximum, positions};
use crate::scalar::{binary, cast};

pub(super) fn pool(
    kind: Pooling,
    window: &Window,
    accumulator: DType,
    x: &Array,
    results: &mut [Array],
) {
    let wide = widened(x.ty.dtype);
    for (index, position) in positions(results[0].ty.shape).enumerate() {
        let cells =
            || cells(window, &x.ty.shape, &position).map(|(tap, cell)| (tap, x.values[cell]));
        if kind == Pooling::Average {
            let sum =
                cells().fold(0.0, |sum, (_, cell)| binary(Binary::Add, accumulator, sum, cell));
            results[0].values[index] = binary(Binary::Div, wide, sum, cells().count() as f64);
        } else {
            let (tap, maximum) = first_maximum(cells());
            for (result, value) in results.iter_mut().zip([maximum, tap as f64]) {
                result.values[index] = value;
            }
        }
    }
}

pub(super) fn pool_grad(
    window: &Window,
    accumulator: DType,
    dy: &Array,
    taps: Option<&Array>,
    dx: &mut Array,
) {
    let (wide, input) = (widened(dy.ty.dtype), dx.ty.shape);
    for (index, position) in positions(dy.ty.shape).enumerate() {
        let count = cells(window, &input, &position).count();
        for (tap, cell) in cells(window, &input, &position) {
            let share = match taps {
                None => binary(Binary::Div, wide, dy.values[index], cast(wide, count as f64)),
                Some(taps) if taps.values[index] == tap as f64 => dy.values[index],
                Some(_) => continue,
            };
            dx.values[cell] = binary(Binary::Add, accumulator, dx.values[cell], share);
        }
    }
    dx.values.iter_mut().for_each(|sum| *sum = cast(wide, *sum));
}

fn widened(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F64 } else { DType::F32 }
}

/// The taps that lie inside the input, each with the index of its element.
fn cells(
    window: &Window,
    input: &Shape,
    position: &[usize],
) -> impl Iterator<Item = (usize, usize)> {
    let (channels, channel) = (input.columns(), position[input.rank() - 1]);
    let rows = sources(window, input, position).enumerate();
    rows.filter_map(move |(tap, row)| Some((tap, row? * channels + channel)))
}
