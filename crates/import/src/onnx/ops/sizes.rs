//! Shapes, and the arithmetic on them that keeps what is known of each size.

use bitgrad_autograd::Result;

use crate::layout::{Kind, Size};
use crate::limits::damaged;
use crate::onnx::node::{MAX_SIZES, Node, Operand};
use crate::onnx::tensors;

pub(super) fn shape(node: &Node) -> Result<Vec<Operand>> {
    let shape = node.input(0)?.shape;
    let range = between(node.int("start", 0), node.int("end", i64::MAX), shape.len());
    Ok(vec![Operand::Sizes { sizes: shape[range].into(), is_scalar: false }])
}

pub(super) fn size(node: &Node) -> Result<Vec<Operand>> {
    let size = Size::product(&node.input(0)?.shape).ok_or_else(|| damaged("it is too large"))?;
    Ok(vec![Operand::Sizes { sizes: vec![size], is_scalar: true }])
}

/// The result of a node whose inputs are all sizes, if it is sizes too. Any other is computed as
/// tensors are, which is right as well, but hides the known sizes among open ones.
pub(super) fn computed(node: &Node) -> Result<Option<Operand>> {
    let sizes = |operand: &Option<Operand>| match operand {
        Some(Operand::Sizes { sizes, is_scalar }) => Some((sizes.clone(), *is_scalar)),
        _ => None,
    };
    let Some(inputs) = node.inputs.iter().map(sizes).collect::<Option<Vec<_>>>() else {
        return Ok(None);
    };
    let Some((first, is_scalar)) = inputs.first().cloned() else { return Ok(None) };
    let is_axis_0 = || matches!(node.int("axis", 0), 0 | -1) && !is_scalar;
    let single = |name, at, default| -> Result<Option<i64>> {
        Ok(match node.setting(name, at)?.as_deref() {
            Some([size]) => size.known(),
            Some(_) => None,
            None => default,
        })
    };
    let result = match (node.op(), &inputs[1..]) {
        ("Identity" | "CastLike", _) => Some((first, is_scalar)),
        ("Cast", []) => {
            (tensors::kind(node.int("to", 0))? == Kind::INDEX).then_some((first, is_scalar))
        }
        ("Unsqueeze", _) if is_scalar && matches!(single("axes", 1, None)?, Some(0 | -1)) => {
            Some((first, false))
        }
        ("Squeeze", _)
            if first.len() == 1 && matches!(single("axes", 1, Some(0))?, Some(0 | -1)) =>
        {
            Some((first, true))
        }
        ("Reshape", [(shape, _)]) => match &shape[..] {
            [] => (first.len() == 1).then_some((first, true)),
            [len] if [Size::from(-1i64), first.len().into()].contains(len) => Some((first, false)),
            _ => None,
        },
        ("Concat", _) if is_axis_0() => {
            Some((inputs.iter().flat_map(|(sizes, _)| sizes.clone()).collect(), false))
        }
        ("Gather", [(positions, is_scalar)]) if is_axis_0() => {
            let element = |position: &Size| {
                let at = position.known()?;
                first.get(usize::try_from(if at < 0 { at + first.len() as i64 } else { at }).ok()?)
            };
            let sizes: Option<Vec<_>> = positions.iter().map(|at| element(at).cloned()).collect();
            sizes.map(|sizes| (sizes, *is_scalar))
        }
        ("Slice", _) if !is_scalar && single("steps", 4, Some(1))? == Some(1) => {
            let bounds = single("starts", 1, None)?.zip(single("ends", 2, None)?);
            let bounds = bounds.filter(|_| matches!(single("axes", 3, Some(0)), Ok(Some(0 | -1))));
            bounds.map(|(start, end)| (first[between(start, end, first.len())].into(), false))
        }
        ("ReduceProd", []) if !is_scalar && !node.flag("noop_with_empty_axes", false) => {
            Size::product(&first).map(|size| (vec![size], !node.flag("keepdims", true)))
        }
        ("Add" | "Sub" | "Mul" | "Div", [(second, is_also_scalar)]) => {
            arithmetic(node, &first, second).map(|sizes| (sizes, is_scalar && *is_also_scalar))
        }
        _ => None,
    };
    let result = result.filter(|(sizes, _)| sizes.len() <= MAX_SIZES);
    Ok(result.map(|(sizes, is_scalar)| Operand::Sizes { sizes, is_scalar }))
}

fn arithmetic(node: &Node, first: &[Size], second: &[Size]) -> Option<Vec<Size>> {
    let len = match (first.len(), second.len()) {
        (1, len) | (len, 1) => len,
        (len, other) => (len == other).then_some(len)?,
    };
    let one = |(a, b): (&Size, &Size)| match (node.op(), a.known().zip(b.known())) {
        ("Mul", _) => a.times(b),
        ("Div", None) => a.over(b).or_else(|| node.writer.quotient(a, b)),
        ("Div", Some((a, b))) => a.checked_div(b).map(Size::from),
        ("Add", Some((a, b))) => a.checked_add(b).map(Size::from),
        ("Sub", Some((a, b))) => a.checked_sub(b).map(Size::from),
        _ => None,
    };
    first.iter().cycle().zip(second.iter().cycle()).take(len).map(one).collect()
}

/// By Python's rules.
fn between(start: i64, end: i64, len: usize) -> std::ops::Range<usize> {
    let inside =
        |at: i64| (if at < 0 { at + len as i64 } else { at }).clamp(0, len as i64) as usize;
    inside(start)..inside(end).max(inside(start))
}
