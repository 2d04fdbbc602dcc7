//! Attention in tiles of queries by keys, with an online softmax, as in FlashAttention. No more
//! scores than one tile's exist at a time, and all products run on the float GEMM's macrokernel.
//!
//! The heads that share their keys share a tile, so a cache is read once. Tiles of keys start at
//! fixed positions and each sum has one order, so a query's result has the same bits however the
//! sequence is cut into runs.

#[cfg(feature = "std")]
mod backward;
mod forward;
mod tile;

use alloc::boxed::Box;

use bitgrad_ir::{Attention, DType, Op};

use self::tile::Tiling;
use crate::routine::{Choice, Request};

pub(crate) fn choose(request: &Request) -> Choice {
    let Some(dims) = Attention::new(request.op, request.operands) else { return Ok(None) };
    if request.operands[0].dtype != DType::F32 {
        return Ok(None);
    }
    let tiling = Tiling::new(request.cpu, dims);
    Ok(match request.op {
        Op::Attention { .. } => Some(Box::new(forward::Forward::new(tiling))),
        #[cfg(feature = "std")]
        Op::AttentionGrad { .. } => Some(Box::new(backward::Backward::new(tiling))),
        _ => None,
    })
}
