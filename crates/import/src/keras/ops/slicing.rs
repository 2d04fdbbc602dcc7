//! `x[..]` and `tf.split`.

use std::rc::Rc;

use serde_json::Value;

use crate::graph::{Extent, Index, Movement, Piece};
use crate::keras::options::Options;
use crate::keras::tree::{Part, Wiring};

pub(super) fn part(options: &mut Options, name: &str) -> Option<Rc<Part>> {
    Some(match name {
        "getitem" => {
            let spec: Vec<Value> = options.require_list("slice_spec");
            let indices = spec.iter().map(index).collect::<Option<Vec<_>>>().unwrap_or_else(|| {
                options.refuse_value("slice_spec", &spec.into());
                Vec::new()
            });
            options.only("var", ());
            options.leaf(Movement::Index(indices))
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
    let extent = |size: &Option<usize>| Extent {
        cells: size.unwrap_or(0),
        shares: usize::from(size.is_none()),
    };
    let add =
        |a: Extent, b: Extent| Extent { cells: a.cells + b.cells, shares: a.shares + b.shares };
    let total = sizes.iter().map(extent).fold(Extent::default(), add);
    let (mut start, mut pieces) = (Extent::default(), Vec::new());
    for len in sizes.iter().map(extent) {
        pieces.push(options.leaf(Movement::Split(Piece { axis, start, len, total })));
        start = add(start, len);
    }
    options.part(Wiring::Fan, pieces)
}
