//! Finds the lookups that fail at a trace's sizes whatever the inputs, as `arange(length)` does in a
//! table of positions that is too short. A capture computes nothing, so it does not see them.

use std::collections::{HashMap, HashSet};

use bitgrad_autograd::internal::{self, Source};
use bitgrad_autograd::{Error, ErrorKind, Result, Tensor, Vars};
use bitgrad_ir::Op;

use super::Capture;

pub(super) fn check(capture: &Capture, vars: &Vars) -> Result<()> {
    let (graph, sources) = (&capture.trace.graph, &capture.trace.sources);
    let is_gather = |op: &Op| matches!(op, Op::Gather { .. });
    if !graph.nodes().iter().any(|node| is_gather(&node.op)) {
        return Ok(());
    }
    let mut is_known = vec![false; graph.value_count()];
    for (input, source) in graph.inputs().iter().zip(sources) {
        is_known[input.index()] = matches!(source, Source::Constant(_));
    }
    for node in graph.nodes() {
        let follows = node.operands.iter().all(|operand| is_known[operand.index()]);
        node.results.iter().for_each(|result| is_known[result.index()] = follows);
    }
    let mut wanted = HashSet::new();
    for node in graph.nodes().iter().rev() {
        if node.results.iter().any(|result| wanted.contains(result)) {
            wanted.extend(node.operands.iter().copied());
        } else if is_gather(&node.op) && is_known[node.operands[1].index()] {
            wanted.insert(node.operands[1]);
        }
    }

    let mut values = HashMap::<_, Tensor>::new();
    for (position, input) in graph.inputs().iter().enumerate() {
        if wanted.contains(input) {
            values.extend(capture.data(position, vars)?.map(|data| (*input, data)));
        }
    }
    for node in graph.nodes() {
        let blame = |error: Error| {
            capture.trace.origins[node.tag as usize].blame(error.context(node.op.name()))
        };
        if node.results.iter().any(|result| wanted.contains(result)) {
            let operands: Vec<_> = node.operands.iter().map(|it| values[it].clone()).collect();
            let results = internal::run_op(vars.device(), &node.op, &operands).map_err(blame)?;
            values.extend(node.results.iter().copied().zip(results));
        } else if let Op::Gather { axis, .. } = node.op
            && let Some(positions) = values.get(&node.operands[1])
        {
            check_within(positions, graph.type_of(node.operands[0]).shape[axis]).map_err(blame)?;
        }
    }
    Ok(())
}

fn check_within(positions: &Tensor, size: usize) -> Result<()> {
    if positions.size() == 0 {
        return Ok(());
    }
    let ends = [positions.min(..), positions.max(..)].map(|end| end.item::<i32>());
    match ends.into_iter().find(|&end| !usize::try_from(end).is_ok_and(|end| end < size)) {
        Some(end) => {
            let message = format!("the index {end} is out of the range 0..{size}");
            Err(Error::new(ErrorKind::OutOfRange, message))
        }
        None => Ok(()),
    }
}
