//! Convolutions, pools and matrix products.

use bitgrad_autograd::{Padding, Result};
use bitgrad_ir::Axis;
use bitgrad_layers::internal::{LayerKind, LayerShape};

use crate::graph::{Binary, Pooling};
use crate::layout::{Size, View, Writer};
use crate::limits::{damaged, unsupported};
use crate::onnx::node::{Node, open_size};

/// A transposed convolution is one layer for each group.
const MAX_TRANSPOSED_GROUPS: usize = 4096;

/// Each is a slice of the input.
const MAX_DILATED_TAPS: usize = 64;

pub(super) fn conv(node: &Node) -> Result<View> {
    let (w, x, kernel) = (node.writer, node.floats(0)?, node.weights(1)?);
    let (sizes, groups) = (kernel_sizes(&x, &kernel)?, groups(node)?);
    let (mut window, inputs) = (window(node, &sizes[2..])?, sizes[1].saturating_mul(groups));
    check_channels(&x, inputs)?;
    let is_same = pad_automatically(node, &x, &mut window)?;
    let mut shape = layer_shape(LayerKind::Conv, [inputs, sizes[0]], &window);
    shape.groups = groups;
    if is_same {
        shape.padding = Padding::Same;
    } else if window.iter().any(|axis| axis.before + axis.after > 0) {
        shape.explicit_padding = window.iter().map(|axis| (axis.before, axis.after)).collect();
    }
    let sums = w.convolve(&x, &kernel, shape, lengths(&x, &window)?)?;
    with_bias(w, sums, node.optional(2)?)
}

pub(super) fn conv_transpose(node: &Node) -> Result<View> {
    let (w, x, kernel) = (node.writer, node.floats(0)?, node.weights(1)?);
    let (sizes, groups) = (kernel_sizes(&x, &kernel)?, groups(node)?);
    check_channels(&x, sizes[0])?;
    if !sizes[0].is_multiple_of(groups) || groups > MAX_TRANSPOSED_GROUPS {
        return Err(unsupported(format!(
            "cannot split {} channels into {groups} groups",
            sizes[0]
        )));
    }
    let window = window(node, &sizes[2..])?;
    let crops = crops(node, &x, &window)?;
    let mut shape = layer_shape(LayerKind::Transposed, [sizes[0] / groups, sizes[1]], &window);
    // What a result of `stride` cells for each of the input's leaves out of the whole one.
    let same = |axis: &Axis| {
        let total = axis.span() as i64 - axis.stride as i64;
        [total.max(0) / 2, total - total.max(0) / 2]
    };
    let is_same = window.iter().map(same).eq(crops.iter().copied());
    match is_same {
        true => shape.padding = Padding::Same,
        false => shape.output_padding = Some(vec![0]),
    }
    let length = |(at, axis): (usize, &Axis)| {
        let last = if is_same { axis.stride } else { axis.span() };
        Some((x.known(at + 2)?.saturating_sub(1) * axis.stride).saturating_add(last).into())
    };
    let lengths: Vec<_> = window.iter().enumerate().map(length).collect();
    let group = |group: usize| {
        let bounds = [group, group + 1].map(|at| Size::from(at * shape.inputs));
        let part = |x, axis| w.slice(x, axis, [&bounds[0], &bounds[1]], 1);
        w.convolve(&part(&x, 1)?, &part(&kernel, 0)?, shape.clone(), lengths.clone())
    };
    let mut sums = w.concat(&(0..groups).map(group).collect::<Result<Vec<_>>>()?, 1)?;
    if is_same {
        return with_bias(w, sums, node.optional(2)?);
    }
    let grown = crops.iter().map(|sides| sides.map(|cells| (-cells).max(0) as usize).into());
    sums = w.pad(&sums, &[(0, 0); 2].into_iter().chain(grown).collect::<Vec<_>>(), Ok(0.0))?;
    sums = with_bias(w, sums, node.optional(2)?)?;
    (2..).zip(crops).try_fold(sums, |sums, (axis, crop)| w.crop(&sums, axis, crop))
}

pub(super) fn pool(node: &Node) -> Result<View> {
    let (w, mut x) = (node.writer, node.input(0)?);
    if !x.kind.dtype().is_float() {
        return Err(unsupported("only floats and codes are supported"));
    }
    let sizes = list(node, "kernel_shape", spatial_rank(&x)?, None, 1)?;
    let mut window = window(node, &sizes)?;
    let mut is_same = pad_automatically(node, &x, &mut window)?;
    let pooling = if node.op() == "MaxPool" { Pooling::Max } else { Pooling::Average };
    let mut overhangs = vec![0; window.len()];
    if node.flag("ceil_mode", false) && !node.text("auto_pad").starts_with("SAME") {
        for (at, axis) in window.iter().enumerate().filter(|(_, axis)| axis.stride > 1) {
            let len = x.known(at + 2).ok_or_else(|| open_size("`ceil_mode`"))?;
            let padded = axis.before + len + axis.after;
            let last = padded.saturating_sub(axis.span()).next_multiple_of(axis.stride);
            // The last window must start in front of the padding behind the input.
            overhangs[at] = if last < axis.before + len { last + axis.span() - padded } else { 0 };
        }
    }
    let borders = window.iter().map(|axis| (axis.before, axis.after));
    let borders: Vec<_> = [(0, 0); 2].into_iter().chain(borders).collect();
    if node.flag("count_include_pad", false) {
        if is_same && (2..x.rank()).any(|axis| x.known(axis).is_none()) {
            return Err(open_size("the padding"));
        }
        // Engines differ in whether the cells that `ceil_mode` adds count here.
        if window.iter().zip(&overhangs).any(|(axis, &cells)| axis.dilation > 1 && cells > 0) {
            return Err(unsupported(
                "`dilations` with `ceil_mode` and `count_include_pad` is not supported",
            ));
        }
        (x, is_same) = (w.pad(&x, &borders, Ok(0.0))?, false);
        window.iter_mut().for_each(|axis| (axis.before, axis.after) = (0, 0));
    }
    window.iter_mut().zip(overhangs).for_each(|(axis, overhang)| axis.after += overhang);
    if window.iter().any(|axis| axis.before.max(axis.after) >= axis.span()) {
        return Err(unsupported("the padding must be narrower than the window"));
    }
    let lengths = lengths(&x, &window)?;
    if window.iter().all(|axis| axis.dilation == 1) {
        return w.pool(pooling, &x, window, is_same, lengths);
    }
    let pooled = |x: View, (at, axis)| pool_by_slices(w, pooling, &x, at + 2, axis);
    window.iter().enumerate().try_fold(x, pooled)
}

/// Along one axis, as the pools that the engine has cannot be dilated.
fn pool_by_slices(w: &Writer, pooling: Pooling, x: &View, at: usize, axis: &Axis) -> Result<View> {
    let len = x.known(at).ok_or_else(|| open_size("a dilated pool"))?;
    if axis.size > MAX_DILATED_TAPS {
        return Err(unsupported(format!(
            "a dilated window can have {MAX_DILATED_TAPS} taps at most"
        )));
    }
    let combined = |x: &View, at: usize, function, fill| {
        let sides = |own| if own == at { (axis.before, axis.after) } else { (0, 0) };
        let padded = w.pad(x, &(0..x.rank()).map(sides).collect::<Vec<_>>(), Ok(fill))?;
        let starts = axis.before + len + axis.after + 1 - axis.span();
        let tap = |tap: usize| {
            let start = tap * axis.dilation;
            w.slice(&padded, at, [&start.into(), &(start + starts).into()], axis.stride as i64)
        };
        (1..axis.size).try_fold(tap(0)?, |all, next| w.binary(function, &all, &tap(next)?))
    };
    match pooling {
        Pooling::Max => combined(x, at, Binary::Maximum, f32::NEG_INFINITY),
        Pooling::Average => {
            let counts = combined(&w.expand(&w.float(1.0), &[len.into()])?, 0, Binary::Add, 0.0)?;
            w.divide(&combined(x, at, Binary::Add, 0.0)?, &w.along_axis(&counts, at, x.rank())?)
        }
    }
}

pub(super) fn gemm(node: &Node) -> Result<View> {
    let w = node.writer;
    let matrix = |at, name| match node.floats(at)? {
        x if at == 1 && x.rank() != 2 => Err(damaged("input 1 is no matrix")),
        x if node.flag(name, false) && x.rank() > 1 => w.swapped(&x),
        x => Ok(x),
    };
    let scaled = |x: View, name| match node.float(name, 1.0) {
        1.0 => Ok(x),
        factor => w.multiply(&x, &w.float(factor)),
    };
    let product = scaled(w.matmul(&matrix(0, "transA")?, &matrix(1, "transB")?)?, "alpha")?;
    match node.operand(2).filter(|_| node.float("beta", 1.0) != 0.0) {
        Some(_) => w.add(&product, &scaled(node.floats(2)?, "beta")?),
        None => Ok(product),
    }
}

pub(super) fn matmul(node: &Node) -> Result<View> {
    node.writer.matmul(&node.floats(0)?, &node.floats(1)?)
}

fn with_bias(w: &Writer, sums: View, bias: Option<View>) -> Result<View> {
    let Some(bias) = bias else { return Ok(sums) };
    w.add(&sums, &w.along_axis(&bias, 1, sums.rank())?)
}

fn spatial_rank(x: &View) -> Result<usize> {
    let rank = x.rank().checked_sub(2).filter(|rank| (1..=3).contains(rank));
    rank.ok_or_else(|| {
        unsupported(format!("{} does not have 1 to 3 spatial axes", Size::list(&x.shape)))
    })
}

fn kernel_sizes(x: &View, kernel: &View) -> Result<Vec<usize>> {
    let sizes: Option<Vec<_>> = (0..kernel.rank()).map(|axis| kernel.known(axis)).collect();
    let rank = spatial_rank(x)? + 2;
    sizes.filter(|sizes| sizes.len() == rank && !sizes.contains(&0)).ok_or_else(|| {
        let (kernel, x) = (Size::list(&kernel.shape), Size::list(&x.shape));
        damaged(format!("the kernel {kernel} does not fit the input {x}"))
    })
}

fn check_channels(x: &View, channels: usize) -> Result<()> {
    let fits = x.known(1).is_none_or(|own| own == channels);
    fits.then_some(()).ok_or_else(|| {
        damaged(format!(
            "the kernel takes {channels} channels, but the input is {}",
            Size::list(&x.shape)
        ))
    })
}

fn groups(node: &Node) -> Result<usize> {
    let groups = usize::try_from(node.int("group", 1)).ok().filter(|&groups| groups > 0);
    groups.ok_or_else(|| damaged("`group` must be at least 1"))
}

/// An attribute of `len` extents, each at least `least`.
fn list(
    node: &Node,
    name: &str,
    len: usize,
    default: Option<usize>,
    least: i64,
) -> Result<Vec<usize>> {
    match (node.ints(name), default) {
        (None | Some([]), Some(default)) => Ok(vec![default; len]),
        (Some(list), _)
            if list.len() == len && list.iter().all(|at| (least..1 << 24).contains(at)) =>
        {
            Ok(list.iter().map(|&extent| extent as usize).collect())
        }
        _ => Err(damaged(format!("`{name}` must have {len} values from {least} to 2^24"))),
    }
}

/// With the padding that `pads` gives.
fn window(node: &Node, sizes: &[usize]) -> Result<Vec<Axis>> {
    let rank = sizes.len();
    let strides = list(node, "strides", rank, Some(1), 1)?;
    let dilations = list(node, "dilations", rank, Some(1), 1)?;
    let pads = list(node, "pads", 2 * rank, Some(0), 0)?;
    let axis = |at: usize| Axis {
        size: sizes[at],
        stride: strides[at],
        dilation: dilations[at],
        before: pads[at],
        after: pads[rank + at],
    };
    Ok((0..rank).map(axis).collect())
}

/// Applies `auto_pad`, and tells whether that is `Padding::Same`, which needs no known sizes.
fn pad_automatically(node: &Node, x: &View, window: &mut [Axis]) -> Result<bool> {
    let mode = node.text("auto_pad");
    for (at, axis) in window.iter_mut().enumerate() {
        let len = x.known(at + 2).or((axis.stride == 1).then_some(1));
        *axis = match (mode, len.map(|len| axis.padded_same(len))) {
            ("SAME_UPPER", Some(same)) => same,
            ("SAME_LOWER", Some(same)) => Axis { before: same.after, after: same.before, ..same },
            ("SAME_LOWER", None) => return Err(open_size("the padding")),
            ("VALID" | "SAME_UPPER", _) => Axis { before: 0, after: 0, ..*axis },
            _ => *axis,
        };
    }
    Ok(mode == "SAME_UPPER")
}

/// The spatial sizes of the result, where they are known.
fn lengths(x: &View, window: &[Axis]) -> Result<Vec<Option<Size>>> {
    let length =
        |(size, axis): (&Size, &Axis)| match size.known() {
            None => Ok((axis.stride == 1 && axis.before + axis.after + 1 == axis.span())
                .then(|| size.clone())),
            Some(len) => match (len as usize + axis.before + axis.after).checked_sub(axis.span()) {
                Some(last) => Ok(Some((last / axis.stride + 1).into())),
                None => Err(damaged(format!(
                    "a window that spans {} does not fit {len} cells",
                    axis.span()
                ))),
            },
        };
    x.shape[2..].iter().zip(window).map(length).collect()
}

/// The cells that a transposed convolution takes off each end of its whole result, or adds to it.
fn crops(node: &Node, x: &View, window: &[Axis]) -> Result<Vec<[i64; 2]>> {
    let (rank, mode) = (window.len(), node.text("auto_pad"));
    let extras = list(node, "output_padding", rank, Some(0), 0)?;
    let wanted = node.ints("output_shape").map(|shape| &shape[shape.len().saturating_sub(rank)..]);
    let crop = |(at, axis): (usize, &Axis)| {
        let [span, stride, extra] = [axis.span(), axis.stride, extras[at]].map(|n| n as i64);
        let total = match wanted.map(|shape| shape.get(at)) {
            Some(Some(&wanted @ 1..=0xff_ffff)) => {
                let len = x.known(at + 2).ok_or_else(|| open_size("the padding"))? as i64;
                (len - 1) * stride + span + extra - wanted
            }
            Some(_) => return Err(damaged("`output_shape` is not valid")),
            None if mode.starts_with("SAME") => span + extra - stride,
            None if mode == "VALID" => 0,
            None => return Ok([axis.before as i64, axis.after as i64 - extra]),
        };
        let (half, cells) = (total.max(0) / 2, total.max(0));
        let before = if mode == "SAME_UPPER" { half } else { cells - half };
        Ok([before, total - before - extra])
    };
    window.iter().enumerate().map(crop).collect()
}

fn layer_shape(kind: LayerKind, [inputs, outputs]: [usize; 2], window: &[Axis]) -> LayerShape {
    let each = |part: fn(&Axis) -> usize| window.iter().map(part).collect();
    LayerShape {
        stride: each(|axis| axis.stride),
        dilation: each(|axis| axis.dilation),
        ..LayerShape::new(kind, window.len(), inputs, outputs, each(|axis| axis.size))
    }
}
