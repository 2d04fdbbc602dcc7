//! Proves that a stream does not depend on how it is cut into chunks: only a layer that holds state
//! may look from one frame to another.

use bitgrad_autograd::{Error, ErrorKind, Result};
use bitgrad_ir::{Op, Program};

use crate::lowered::{Id, Lowered, LoweredNode, LoweredPort};
use crate::rows::{self, Samples};

/// How a value stands to the frames of a run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Frames {
    /// It has nothing to do with them.
    Apart,
    /// It has a part for each.
    Each(Samples),
    /// It belongs to the chunk as a whole, as a recurrent layer's last state does.
    OfChunk,
}

impl Frames {
    pub fn along(axis: usize) -> Self {
        Self::Each(Samples::along(axis))
    }
}

/// `time` is the symbol of the stream's axis. With `has_state`, the node's layer answers for it.
pub(crate) fn of_result(
    lowered: &Lowered,
    node: &LoweredNode,
    result: Id,
    time: usize,
    has_state: bool,
) -> Result<Frames> {
    let operands = || node.operands.iter().map(|&operand| lowered.values[operand].frames);
    let place = |id: Id| match lowered.values[id].frames {
        Frames::Each(place) => Some(place),
        Frames::Apart | Frames::OfChunk => None,
    };
    let has_frames = operands().any(|frames| matches!(frames, Frames::Each(_)));
    let of_chunk = operands().any(|frames| frames == Frames::OfChunk);
    if !has_frames && !grows(lowered, result, time) {
        return Ok(if of_chunk { Frames::OfChunk } else { Frames::Apart });
    }
    let axis = rows::only_axis(lowered, result, time);
    let is_broadcast = matches!(&node.op, Op::Map { program, .. } if *program == Program::copy());
    let followed = match has_frames {
        true => rows::follow(lowered, node, result, time, &place),
        false => axis.filter(|_| is_broadcast).map(Samples::along),
    };
    match followed {
        Some(place) if has_state || !of_chunk => Ok(Frames::Each(place)),
        _ if has_state => Ok(axis.map_or(Frames::OfChunk, Frames::along)),
        _ => Err(looks_across("it looks from one frame to another")),
    }
}

/// Refuses an output that is not the chunks' outputs, joined along an axis.
pub(crate) fn check_outputs(lowered: &Lowered, names: &[String]) -> Result<()> {
    for (&output, name) in lowered.outputs.iter().zip(names) {
        if matches!(lowered.values[output].frames, Frames::Each(place) if !place.is_in_order()) {
            let message = format!(
                "cannot export for streaming: an axis of the output `{name}` runs through the \
                 frames several times, so its order would depend on the chunks"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
    }
    Ok(())
}

pub(crate) fn check_ports(lowered: &Lowered, time: usize) -> Result<()> {
    for &LoweredPort { ref carried, current, companion, next } in &lowered.ports {
        let mut own = lowered.nodes.iter().filter(|node| carried.ops.contains(&node.origin));
        let meets_frames = |node: &LoweredNode| {
            let counts = |id: Id| lowered.values[id].of_size.is_some();
            node.operands.iter().any(|&id| grows(lowered, id, time) || counts(id))
        };
        let is_cache = carried.cache_axis.is_some();
        let fault = if grows(lowered, current, time) {
            "has a size that follows the length"
        } else if !is_cache && lowered.values[companion].depends_on_input {
            "starts from a value that follows an input"
        } else if !is_cache && lowered.values[companion].frames != Frames::Apart {
            "starts from a value that follows the length"
        } else if is_cache && !grows(lowered, next, time) {
            "takes rows for each run, and not for each frame"
        } else if !grows(lowered, next, time) && !own.any(meets_frames) {
            "is carried along another axis than the stream's"
        } else {
            continue;
        };
        let message = format!("cannot export for streaming: the state `{}` {fault}", carried.name);
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Ok(())
}

pub(crate) fn looks_across(what: &str) -> Error {
    let message = format!(
        "{what}, so the results of a stream would depend on its chunks; only a causal convolution, \
         or a layer between `Cx::state` and `Cx::carry`, may do that"
    );
    Error::new(ErrorKind::Unsupported, message)
}

fn grows(lowered: &Lowered, id: Id, time: usize) -> bool {
    lowered.values[id].shape.iter().any(|&size| lowered.symbols.follows(size, time))
}
