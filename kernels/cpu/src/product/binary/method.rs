//! The contract of a *method*, which is a panel layout and its microkernels, and the choice of one.

use alloc::boxed::Box;

use bitgrad_ir::WORD_BITS;
use bytemuck::cast_slice_mut;

use super::popcount::Popcount;
use crate::Cpu;
use crate::product::Sums;

/// The columns that one call multiplies: two panels.
pub(in crate::product) const NC: usize = 2 * WORD_BITS;

/// One row of a tile: the bits of its sums, in the method's [`SumType`].
pub(super) type SumRow = [u32; NC];

/// How a method stores its sums, which are integers either way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SumType {
    /// As they were counted. The epilogue converts them, in a pass of its own.
    I32,
    /// Converted in registers, which saves that pass.
    F32,
}

impl SumType {
    pub(super) fn view(self, tile: &mut [SumRow]) -> Sums<'_> {
        match self {
            Self::I32 => Sums::I32(cast_slice_mut(tile)),
            Self::F32 => Sums::F32(cast_slice_mut(tile)),
        }
    }
}

/// Patches come in blocks of a multiple of this many; the rows beyond the real ones are zeros.
pub(super) const ROW_UNIT: usize = 2;

/// A *panel* is one word of every row of the weights (NR = 32 columns), in the method's own layout.
/// Panels and scratch start on cache lines.
pub(super) trait Method: Send + Sync {
    fn name(&self) -> &'static str;

    fn sum_type(&self) -> SumType;

    /// The words from one patch to the next.
    fn patch_words(&self) -> usize;

    fn panel_bytes(&self) -> usize;

    /// Packs a panel from one word of each row of the weights.
    fn pack(&self, column: &[u32], panel: &mut [u8]);

    /// The scratch for a block of this many patches.
    fn scratch_bytes(&self, _rows: usize) -> usize {
        0
    }

    /// Does, once for a block, the work that all its calls of `multiply` share.
    fn prepare(&self, _patches: &[u32], _scratch: &mut [u8]) {}

    /// The macrokernel. Writes a row of `sums` for each patch, and 32 columns for each of one or two
    /// panels. `word` is the first panel's place among the weights' words.
    fn multiply(
        &self,
        patches: &[u32],
        scratch: &mut [u8],
        word: usize,
        panels: &[&[u8]],
        sums: &mut [SumRow],
    );
}

/// The method for `rows` patches of `depth` bits each.
pub(super) fn for_patches(cpu: Cpu, rows: usize, depth: usize) -> Box<dyn Method> {
    // A GEMV reads each weight once, and a table's weights take twice the memory.
    if rows > 1 {
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        if let Some(table) = super::table::LookupTable::new(cpu, depth) {
            return Box::new(table);
        }
    }
    Box::new(Popcount::new(cpu, depth))
}
