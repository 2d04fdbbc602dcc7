//! Ops that rearrange.

use bitgrad_autograd::internal::resolve_axis;
use bitgrad_autograd::{Error, ErrorKind, Tensor};
use bitgrad_layers::layers::Merge;

use super::Op;
use crate::layers::merge;
use crate::leaf::Leaf;
use crate::levels::Flow;
use crate::margins::Border;

pub(super) fn leaf(op: &mut Op, name: &str) -> Option<Leaf> {
    let options = &mut *op.options;
    let leaf = match name {
        "concat" => merge(Merge::Concatenate(options.require("axis"))),
        "stack" => {
            let axis: i32 = options.get("axis").unwrap_or(0);
            Leaf::variadic(1..=usize::MAX, move |_, inputs| Tensor::stack(inputs, axis))
        }
        "reshape" => {
            let sizes: Vec<i64> = options.require("shape");
            let sizes: Vec<_> = sizes.into_iter().map(|size| usize::try_from(size).ok()).collect();
            Leaf::unary(move |_, x| {
                let rest = sizes.iter().flatten().fold(x.size(), |rest, &size| rest / size.max(1));
                x.reshape(sizes.iter().map(|size| size.unwrap_or(rest)).collect::<Vec<_>>())
            })
        }
        "transpose" => {
            let order: Vec<i32> = options.require("perm");
            options.take("conjugate");
            Leaf::unary(move |_, x| x.permute(&order[..]))
        }
        "expand_dims" => {
            let axis: i32 = options.require("axis");
            Leaf::unary(move |_, x| x.unsqueeze(axis))
        }
        "squeeze" => {
            let axes: Option<Vec<i32>> = options.list("axis").filter(|axes| !axes.is_empty());
            // A batch that happens to have one sample keeps its axis.
            let ones = |x: &Tensor| (1..x.rank() as i32).filter(|&axis| x.dim(axis) == 1).collect();
            Leaf::unary(move |_, x| without_axes(x, &axes.clone().unwrap_or_else(|| ones(x))))
        }
        "reverse" => {
            let axes: Vec<i32> = options.require_list("axis");
            Leaf::unary(move |_, x| axes.iter().fold(x.clone(), |x, &axis| x.flip(axis)))
        }
        "tile" => {
            let multiples: Vec<usize> = options.require("multiples");
            Leaf::unary(move |_, x| {
                (0usize..)
                    .zip(&multiples)
                    .fold(x.clone(), |x, (axis, &times)| tiled(&x, axis, times))
            })
        }
        "depth_to_space" | "space_to_depth" => {
            options.only("data_format", "NHWC");
            blocks(options.require("block_size"), name == "depth_to_space")
        }
        "pad" => {
            let margins: Vec<(usize, usize)> = options.require("paddings");
            let value: f32 = options.get("constant_values").unwrap_or(0.0);
            options.choice("mode", &[("constant", ())]);
            let border = match &margins[..] {
                [(0, 0), spatial @ .., (0, 0)] if value == 0.0 => Border::Adds(spatial.into()),
                _ => Border::Other,
            };
            let leaf = Leaf::unary(move |_, x| {
                let padded = (0usize..).zip(&margins).filter(|(_, margin)| **margin != (0, 0));
                padded.fold(x.clone(), |x, (axis, &(before, after))| {
                    x.pad(axis, before, after, value)
                })
            });
            return Some(leaf.flow(Flow::Pads(value)).border(border));
        }
        _ => return None,
    };
    Some(leaf.selecting())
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
        .reshape(x.shape().iter().enumerate().map(grown).collect::<Vec<_>>())
}

/// Moves square blocks of pixels out of the channels, or into them.
fn blocks(side: u16, to_space: bool) -> Leaf {
    let side = usize::from(side);
    Leaf::unary(move |cx, x| {
        let (&[n, h, w, c], 1..) = (x.shape(), side) else {
            let message = format!("cannot move blocks of {side} pixels in {:?}", x.shape());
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
    })
}
