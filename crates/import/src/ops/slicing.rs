//! `x[..]` and `tf.split`.

use std::rc::Rc;

use bitgrad_autograd::{Error, ErrorKind, Tensor};
use serde_json::Value;

use crate::config::{Options, Part, Wiring};
use crate::leaf::Leaf;

#[derive(Clone, Copy)]
enum Index {
    At(i64),
    Range { start: Option<i64>, stop: Option<i64>, step: i64 },
    NewAxis,
    Ellipsis,
}

pub(super) fn part(options: &mut Options, name: &str) -> Option<Rc<Part>> {
    Some(match name {
        "getitem" => {
            let spec: Vec<Value> = options.require_list("slice_spec");
            let indices = spec.iter().map(index).collect::<Option<Vec<_>>>().unwrap_or_else(|| {
                options.refuse_value("slice_spec", &spec.into());
                Vec::new()
            });
            options.only("var", ());
            options.leaf(Leaf::unary(move |_, x| indexed(x, &indices)).selecting())
        }
        "split" => split(options),
        _ => return None,
    })
}

fn index(value: &Value) -> Option<Index> {
    let bound = |key: &str| {
        serde_json::from_value::<Option<i32>>(value[key].clone())
            .ok()
            .map(|bound| bound.map(i64::from))
    };
    match value {
        Value::Null => Some(Index::NewAxis),
        Value::String(text) => (text == "...").then_some(Index::Ellipsis),
        Value::Object(_) => {
            let step = Some(bound("step")?.unwrap_or(1)).filter(|&step| step != 0)?;
            Some(Index::Range { start: bound("start")?, stop: bound("stop")?, step })
        }
        _ => value.as_i64().map(Index::At),
    }
}

/// By Python's rules.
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
                let len = x.dim(axis);
                let at = usize::try_from(if at < 0 { at + len as i64 } else { at });
                (x.at(axis, at.unwrap_or(len)), axis)
            }
            Index::Range { start: None, stop: None, step: 1 } => (x, axis + 1),
            Index::Range { start, stop, step } => {
                // Going backwards is going forwards through the reversed axis, where `at` is `-1 - at`.
                let (x, len) =
                    (if step < 0 { x.flip(axis) } else { x.clone() }, x.dim(axis) as i64);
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

fn split(options: &mut Options) -> Rc<Part> {
    let axis: i32 = options.get("axis").unwrap_or(0);
    options.take("num");
    let spec: Value = options.require("num_or_size_splits");
    // A size of `None` is an equal share of what the others leave.
    let sizes: Vec<Option<usize>> = match (
        serde_json::from_value::<u8>(spec.clone()),
        serde_json::from_value::<Vec<i32>>(spec.clone()),
    ) {
        (Ok(count), _) => vec![None; count.into()],
        (_, Ok(sizes)) => sizes.into_iter().map(|size| size.try_into().ok()).collect(),
        _ => {
            options.refuse_value("num_or_size_splits", &spec);
            Vec::new()
        }
    };
    let (fixed, shares) =
        (sizes.iter().flatten().sum::<usize>(), sizes.iter().filter(|size| size.is_none()).count());
    let (mut fixed_before, mut shares_before, mut pieces) = (0, 0, Vec::new());
    for size in sizes {
        let piece = Leaf::unary(move |cx, x| {
            let share = x.dim(axis).saturating_sub(fixed) / shares.max(1);
            if fixed + share * shares != x.dim(axis) {
                let message = format!(
                    "the sizes of the split do not add up to axis {axis} of {:?}",
                    x.shape()
                );
                return cx.fail(Error::new(ErrorKind::Shape, message));
            }
            let start = fixed_before + shares_before * share;
            x.slice(axis, start..start + size.unwrap_or(share))
        });
        pieces.push(options.leaf(piece.selecting()));
        fixed_before += size.unwrap_or(0);
        shares_before += usize::from(size.is_none());
    }
    options.part(Wiring::Fan, pieces)
}
