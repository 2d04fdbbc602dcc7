//! What becomes of sums once a microkernel has stored them.

use bytemuck::cast_slice_mut;

use super::vectorized;
use crate::Cpu;

/// A finished tile, as its microkernel left it.
pub(crate) enum Sums<'a> {
    F32(&'a [f32]),
    /// Exact sums of integers. Whoever takes them may overwrite them.
    I32(&'a mut [i32]),
}

impl<'a> Sums<'a> {
    /// Converts integers where they lie, which is exact up to 2^24.
    #[inline]
    pub fn into_floats(self, cpu: Cpu) -> &'a [f32] {
        match self {
            Self::F32(sums) => sums,
            Self::I32(sums) => convert(cpu, sums),
        }
    }
}

fn convert(cpu: Cpu, sums: &mut [i32]) -> &[f32] {
    vectorized(
        cpu,
        #[inline(always)]
        || sums.iter_mut().for_each(|sum| *sum = (*sum as f32).to_bits().cast_signed()),
    );
    cast_slice_mut(sums)
}

/// Ends a split-K product: adds the partial results of the later splits to that of the first, in
/// order. A task takes `block` elements.
pub(super) fn reduce_splits(cpu: Cpu, block: usize, first: &mut [f32], later: &[f32]) {
    if later.is_empty() {
        return;
    }
    let len = first.len();
    cpu.for_chunks(first, block, &|start, sums| {
        for split in later.chunks_exact(len) {
            sums.iter_mut().zip(&split[start..]).for_each(|(sum, partial)| *sum += partial);
        }
    });
}
