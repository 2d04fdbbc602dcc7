//! The passes for a GPU, where arithmetic is cheap beside memory, and an epilogue can add up columns.

mod defer_updates;
mod narrow_early;
mod pair_with_blurs;
mod pair_with_maps;
mod rematerialize_products;
mod sample_early;

pub use defer_updates::SMALL_MAP;

use super::{fuse, keep_small, pack_early, rematerialize_large, remove_dead_code};
use crate::{DType, Graph, Product};

/// What [`optimize_for_gpu`] weighs. It is estimated from the cards' published rates, not from timings.
///
/// A rate is the multiply-accumulates that take less time than to store a byte and read it again.
#[derive(Clone, Copy, Debug)]
pub struct GpuCosts {
    /// Smaller sums are not worth one more launch.
    pub least_bytes: usize,
    /// The rate for bits by bits.
    pub binary_rate: usize,
    /// The rate for halves.
    pub half_rate: usize,
}

/// The rate without tensor cores.
const FLOAT_RATE: usize = 8;

/// A smaller value is little of a card's memory, and is kept rather than computed again.
const LARGE_BYTES: usize = 128 << 20;

impl GpuCosts {
    /// For a compute capability, as in `sm_90`.
    pub fn of(architecture: u32) -> Self {
        let (binary_rate, half_rate) = match architecture {
            ..80 => (160, FLOAT_RATE),
            80..100 => (1280, 80),
            // These multiply bits as bytes.
            100.. => (160, 80),
        };
        Self { least_bytes: 8 << 20, binary_rate, half_rate }
    }

    /// Whether a product is quicker to repeat than so many bytes for each sum are to store and read.
    fn is_cheap(&self, product: &Product, bytes: usize) -> bool {
        let rate = match product.dtypes() {
            [DType::Bit, DType::Bit] => self.binary_rate,
            [DType::F16 | DType::BF16, _] => self.half_rate,
            [DType::F32, _] => FLOAT_RATE,
            _ => 0,
        };
        product.dims.groups == 1 && product.dims.depth() <= rate * bytes
    }
}

/// Takes the place of [`optimize`](super::optimize), and changes no bit of an output either.
pub fn optimize_for_gpu(graph: &mut Graph, costs: &GpuCosts) {
    keep_small::keep_small(graph);
    remove_dead_code(graph);
    pack_early::pack_early(graph);
    narrow_early::narrow_early(graph);
    sample_early::sample_early(graph, costs.least_bytes);
    remove_dead_code(graph);
    rematerialize_products::rematerialize_products(graph, costs);
    remove_dead_code(graph);
    rematerialize_large::rematerialize_large(graph, LARGE_BYTES);
    fuse(graph, true);
    defer_updates::defer_updates(graph);
    pair_with_maps::pair_with_maps(graph);
    pair_with_blurs::pair_with_blurs(graph);
    debug_assert!(super::is_well_typed(graph));
}
