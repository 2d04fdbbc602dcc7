//! Runs the ops that rearrange.

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Cx, DType, Error, ErrorKind, Tensor, internal};
use bitgrad_ir::resolve_axis;
use bitgrad_layers::Layer;
use bitgrad_layers::layers::{Cropping, Flatten, Permute, Reshape, UpSampling, ZeroPadding};

use super::lengths::{joined, length};
use super::resize::MAX_LENGTH;
use crate::graph::{Border, Extent, Index, Movement, Piece};

pub(super) fn apply(cx: &Cx, op: &Movement, operands: &[Tensor]) -> Tensor {
    let x = &operands[0];
    let behind = |axes: usize| x.dims().get(axes..).unwrap_or_default();
    match op {
        Movement::Identity => x.clone(),
        Movement::StopGradient => x.detach(),
        Movement::Flatten => Flatten::new().forward(cx, x),
        Movement::ReshapeSamples(sizes) => Reshape::new(sizes.iter().copied()).forward(cx, x),
        Movement::Reshape(sizes) => {
            let rest = sizes.iter().flatten().fold(x.elements(), |rest, &size| rest / size.max(1));
            x.reshape(sizes.iter().map(|size| size.unwrap_or(rest)).collect::<Vec<_>>())
        }
        Movement::PermuteSamples(order) => Permute::new(order.clone()).forward(cx, x),
        Movement::Permute(order) => x.permute(&order[..]),
        Movement::Unsqueeze(axis) => x.unsqueeze(*axis),
        Movement::Squeeze(axes) => {
            let ones = || (1..x.rank() as i32).filter(|&axis| x.extent(axis) == 1).collect();
            without_axes(x, &axes.clone().unwrap_or_else(ones))
        }
        Movement::Reverse(axes) => axes.iter().fold(x.clone(), |x, &axis| x.flip(axis)),
        Movement::RepeatSamples(times) => x.unsqueeze(1).repeat(1, *times),
        Movement::Tile(multiples) => {
            multiples.iter().enumerate().fold(x.clone(), |x, (axis, &times)| tiled(&x, axis, times))
        }
        Movement::UpsampleNearest(size) => UpSampling::nearest(size.clone()).forward(cx, x),
        Movement::Stack(axis) => Tensor::stack(operands, *axis),
        Movement::DepthToSpace(side) => blocks(cx, x, usize::from(*side), true),
        Movement::SpaceToDepth(side) => blocks(cx, x, usize::from(*side), false),
        Movement::ZeroPad(borders) => ZeroPadding::new(borders.clone()).forward(cx, x),
        Movement::Pad { borders, value } => {
            let padded = borders.iter().enumerate().filter(|(_, border)| **border != (0, 0));
            padded.fold(x.clone(), |x, (axis, &(before, after))| x.pad(axis, before, after, *value))
        }
        Movement::Crop(borders) => Cropping::new(borders.clone()).forward(cx, x),
        Movement::Index(indices) => indexed(x, indices),
        Movement::Split(piece) => split(cx, x, *piece),
        Movement::FoldTime => x.reshape([&[x.extent(0) * x.extent(1)], behind(2)].concat()),
        Movement::UnfoldTime => {
            x.reshape([&[operands[1].extent(0), operands[1].extent(1)], behind(1)].concat())
        }
        Movement::Arrange(axes) => arranged(x, axes),
        Movement::ReshapeTo(lengths) => {
            let sizes = lengths.iter().map(|&size| usize::try_from(length(size, operands)).ok());
            apply(cx, &Movement::Reshape(sizes.collect()), &[tied_if_open(cx, operands)])
        }
        Movement::ReshapeAs => {
            let sizes = joined(&operands[1..]).into_iter().map(|size| size.try_into().ok());
            apply(cx, &Movement::Reshape(sizes.collect()), operands)
        }
        &Movement::FitRank { rank, may_add } => match x.dims() {
            [others @ .., 1] if others.len() == rank => x.squeeze(-1),
            shape if may_add && shape.len() + 1 == rank => x.unsqueeze(-1),
            _ => x.clone(),
        },
        Movement::Expand(lengths) => {
            let size = |(&own, &wanted)| match length(wanted, operands) {
                1 => own,
                wanted => usize::try_from(wanted).unwrap_or(usize::MAX),
            };
            let shape: Vec<_> = x.dims().iter().zip(lengths).map(size).collect();
            internal::constant(cx, x).broadcast_to(shape)
        }
        &Movement::Slice { axis, start, stop, step } => {
            let is_open = operands.len() > 1 && internal::symbol(x).is_some();
            let [start, stop] = [start, stop].map(|bound| Some(length(bound, operands)));
            // An export takes any slice along the batch to mix its samples.
            if is_open && (start, stop, step) == (Some(0), Some(x.extent(axis) as i64), 1) {
                return x.clone();
            }
            let mut indices = vec![Index::Range { start: None, stop: None, step: 1 }; axis];
            indices.push(Index::Range { start, stop, step });
            indexed(&tied_if_open(cx, operands), &indices)
        }
        Movement::Gather(axis) => x.gather(*axis, &operands[1].detach().cast(DType::I32)),
        Movement::TakeAlong(axis) => {
            x.take_along_axis(*axis, &operands[1].detach().cast(DType::I32))
        }
        Movement::Extend { borders, .. }
            if borders.iter().any(|&(before, after)| before.max(after) > MAX_LENGTH) =>
        {
            let message = format!("a border of its own cells can be {MAX_LENGTH} wide at most");
            cx.fail(Error::new(ErrorKind::Shape, message))
        }
        Movement::Extend { borders, border } => {
            let padded = borders.iter().enumerate().filter(|(_, border)| **border != (0, 0));
            padded.fold(x.clone(), |x, (axis, &sides)| extended(&x, axis, sides, *border))
        }
    }
}

/// The first operand. If the others are lengths, the op must be traced even on a constant, so that
/// an export can follow them.
fn tied_if_open(cx: &Cx, operands: &[Tensor]) -> Tensor {
    if operands.len() > 1 { internal::constant(cx, &operands[0]) } else { operands[0].clone() }
}

fn arranged(x: &Tensor, axes: &[Option<usize>]) -> Tensor {
    let shape: Vec<_> = axes.iter().map(|axis| axis.map_or(1, |axis| x.extent(axis))).collect();
    let kept: Vec<_> = axes.iter().flatten().copied().collect();
    if kept.is_sorted() {
        return x.reshape(shape);
    }
    let dropped = (0..x.rank()).filter(|axis| !kept.contains(axis));
    x.permute(kept.iter().copied().chain(dropped).collect::<Vec<_>>()).reshape(shape)
}

fn extended(x: &Tensor, axis: usize, (before, after): (usize, usize), border: Border) -> Tensor {
    let period = match border {
        Border::Reflect => return x.pad_reflect(axis, before, after),
        Border::Edge => return x.pad_replicate(axis, before, after),
        Border::Symmetric => Tensor::concat(&[x.clone(), x.flip(axis)], axis),
        Border::Wrap => x.clone(),
    };
    let (len, cycle) = (x.extent(axis), period.extent(axis).max(1));
    let start = (cycle - before % cycle) % cycle;
    let stop = start.saturating_add(before).saturating_add(len).saturating_add(after);
    tiled(&period, axis, stop.div_ceil(cycle)).slice(axis, start..stop)
}

/// Removes axes of size 1.
pub(super) fn without_axes(x: &Tensor, axes: &[i32]) -> Tensor {
    let mut resolved: Vec<usize> =
        axes.iter().map(|axis| resolve_axis(*axis, x.rank()).unwrap_or(x.rank())).collect();
    resolved.sort();
    resolved.iter().rfold(x.clone(), |x, &axis| x.squeeze(axis))
}

fn tiled(x: &Tensor, axis: usize, times: usize) -> Tensor {
    if times == 1 {
        return x.clone();
    }
    let grown =
        |(at, &size): (usize, &usize)| if at == axis { size.saturating_mul(times) } else { size };
    x.unsqueeze(axis)
        .repeat(axis, times)
        .reshape(x.dims().iter().enumerate().map(grown).collect::<Vec<_>>())
}

/// Moves square blocks of pixels out of the channels, or into them.
fn blocks(cx: &Cx, x: &Tensor, side: usize, to_space: bool) -> Tensor {
    let (&[n, h, w, c], 1..) = (x.dims(), side) else {
        let message = format!("cannot move blocks of {side} pixels in {:?}", x.dims());
        return cx.fail(Error::new(ErrorKind::Shape, message));
    };
    let area = side * side;
    let (split, joined) = match to_space {
        true => ([n, h, w, side, side, c / area], [n, h * side, w * side, c / area]),
        false => (
            [n, h / side, side, w / side, side, c],
            [n, h / side, w / side, c.saturating_mul(area)],
        ),
    };
    x.reshape(split).transpose(2, 3).reshape(joined)
}

fn indexed(x: &Tensor, indices: &[Index]) -> Tensor {
    let consumed =
        indices.iter().filter(|index| matches!(index, Index::At(_) | Index::Range { .. }));
    let spanned = x.rank().saturating_sub(consumed.count());
    let (mut x, mut axis) = (x.clone(), 0usize);
    for &index in indices {
        (x, axis) = match index {
            Index::Ellipsis => (x, axis + spanned),
            Index::NewAxis => (x.unsqueeze(axis), axis + 1),
            Index::At(at) => {
                let len = x.extent(axis);
                let at = usize::try_from(if at < 0 { at + len as i64 } else { at });
                (x.at(axis, at.unwrap_or(len)), axis)
            }
            Index::Range { start: None, stop: None, step: 1 } => (x, axis + 1),
            Index::Range { start, stop, step } => {
                // Going backwards is going forwards through the reversed axis, where `at` is `-1 - at`.
                let (x, len) =
                    (if step < 0 { x.flip(axis) } else { x.clone() }, x.extent(axis) as i64);
                let position = |bound: Option<i64>, default| {
                    let bound = bound.map_or(default, |at| if step < 0 { -1 - at } else { at });
                    (if bound < 0 { bound + len } else { bound }).clamp(0, len) as usize
                };
                let (start, stop) = (position(start, 0), position(stop, len));
                (x.slice_by(axis, start..stop.max(start), step.unsigned_abs() as usize), axis + 1)
            }
        };
    }
    x
}

fn split(cx: &Cx, x: &Tensor, Piece { axis, start, len, total }: Piece) -> Tensor {
    let share = x.extent(axis).saturating_sub(total.cells) / total.shares.max(1);
    let cells = |extent: Extent| extent.cells + extent.shares * share;
    if cells(total) != x.extent(axis) {
        let message =
            format!("the sizes of the split do not add up to axis {axis} of {:?}", x.dims());
        return cx.fail(Error::new(ErrorKind::Shape, message));
    }
    x.slice(axis, cells(start)..cells(start) + cells(len))
}
