//! Rewrites that make a graph cheaper to run. Only [`lower_precision`] changes a bit of any output.
//!
//! Each takes time in proportion to the graph: it looks things up in tables by value, and searches
//! nothing larger than one program.

mod dead_code;
mod finish_early;
mod fold_constants;
mod fuse_epilogues;
mod fuse_maps;
#[cfg(feature = "std")]
mod gpu;
mod keep_small;
mod lower_precision;
mod narrow_sums;
mod pack_early;
mod probe_for_nan;
mod rematerialize_after_sums;
mod rematerialize_large;
mod sink_max_pools;
mod unroll_scans;

pub use dead_code::remove_dead_code;
pub use fold_constants::fold_constants;
#[cfg(feature = "std")]
pub use gpu::{GpuCosts, SMALL_MAP, optimize_for_gpu};
pub use lower_precision::lower_precision;
pub use probe_for_nan::{cast_without_nan, probe_for_nan, reaches_cast_without_nan};
pub use sink_max_pools::sink_max_pools;
pub use unroll_scans::{Site, unroll_scans};

use crate::Graph;

/// Training needs `std`, so a program without it leaves out the passes that serve a backward pass.
const FOR_TRAINING: bool = cfg!(feature = "std");

/// A value of this size has left the caches long before it is read again.
const LARGE_BYTES: usize = 16 << 20;

/// Runs the passes that every graph gets: those that need no constant's value and change no bit.
pub fn optimize(graph: &mut Graph) {
    if FOR_TRAINING {
        keep_small::keep_small(graph);
    }
    remove_dead_code(graph);
    pack_early::pack_early(graph);
    if FOR_TRAINING {
        rematerialize_large::rematerialize_large(graph, LARGE_BYTES);
    }
    fuse(graph, false);
    debug_assert!(is_well_typed(graph));
}

/// The passes that join nodes, which every device runs in this order.
fn fuse(graph: &mut Graph, epilogues_can_sum: bool) {
    remove_dead_code(graph);
    fuse_maps::fuse_maps(graph);
    if FOR_TRAINING {
        // These two work on fused maps, and bring more of them together.
        finish_early::finish_early(graph);
        rematerialize_after_sums::rematerialize_after_sums(graph);
        remove_dead_code(graph);
        fuse_maps::fuse_maps(graph);
    }
    fuse_epilogues::fuse_epilogues(graph);
    if FOR_TRAINING && narrow_sums::narrow_sums(graph, epilogues_can_sum) {
        fuse_maps::fuse_maps(graph);
    }
}

fn is_well_typed(graph: &Graph) -> bool {
    graph.nodes.iter().all(|node| {
        node.op.infer(&graph.types_of(&node.operands)) == Ok(graph.types_of(&node.results))
    })
}
