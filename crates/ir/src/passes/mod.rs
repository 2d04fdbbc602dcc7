//! Rewrites that make a graph cheaper to run. None of them changes a bit of any output.

mod dead_code;
mod finish_early;
mod fold_constants;
mod fuse_epilogues;
mod fuse_maps;
mod pack_early;
mod recompute_after_sums;
mod recompute_large;

pub use dead_code::remove_dead_code;
pub use fold_constants::fold_constants;

use crate::Graph;

/// Runs every pass.
pub fn optimize(graph: &mut Graph) {
    remove_dead_code(graph);
    pack_early::pack_early(graph);
    recompute_large::recompute_large(graph);
    remove_dead_code(graph);
    fuse_maps::fuse_maps(graph);
    // These two work on fused maps, and bring more of them together.
    finish_early::finish_early(graph);
    recompute_after_sums::recompute_after_sums(graph);
    remove_dead_code(graph);
    fuse_maps::fuse_maps(graph);
    fuse_epilogues::fuse_epilogues(graph);
    debug_assert!(graph.nodes.iter().all(|node| {
        node.op.infer(&graph.types_of(&node.operands)) == Ok(graph.types_of(&node.results))
    }));
}
