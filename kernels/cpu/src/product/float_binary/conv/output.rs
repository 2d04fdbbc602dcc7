//! Where the sums of a convolution go.

use core::ops::Range;

use bytemuck::cast_slice_mut;

use crate::map::{BoundEpilogue, Epilogue};
use crate::parallel::Disjoint;
use crate::prefetch::prefetch;
use crate::product::Sums;
use crate::product::float_binary::microkernel::{LANES, Line, LutKernels};

#[expect(clippy::large_enum_variant, reason = "there is one, on the stack: runs do not allocate")]
pub(super) enum Destination<'a> {
    /// Tiles have short rows, which an epilogue that only stores would be slow to take.
    Plain {
        result: Disjoint<'a, f32>,
        width: usize,
    },
    Fused(BoundEpilogue<'a>),
}

impl<'a> Destination<'a> {
    pub fn new(
        epilogue: Option<&'a Epilogue>,
        width: usize,
        operands: &'a [&'a [u8]],
        results: &'a mut [&mut [u8]],
    ) -> Self {
        match epilogue {
            Some(epilogue) => Self::Fused(epilogue.bind(operands, results)),
            None => Self::Plain { result: Disjoint::new(cast_slice_mut(results[0])), width },
        }
    }

    /// Asks for part of a row that will be written soon.
    pub fn prefetch(&self, row: usize, columns: &Range<usize>) {
        if let Self::Plain { result, width } = self {
            prefetch(result.start().wrapping_add(row * width + columns.start), columns.len());
        }
    }

    /// Takes a tile, each of whose rows starts a new line.
    ///
    /// # Safety
    /// The calls of one run cover disjoint tiles.
    pub unsafe fn write(
        &self,
        kernels: LutKernels,
        rows: Range<usize>,
        columns: Range<usize>,
        sums: &[Line],
        scratch: &mut [u8],
    ) {
        let (sums, stride) = (sums.as_flattened(), columns.len().next_multiple_of(LANES));
        match self {
            // SAFETY: the caller's promise.
            Self::Fused(epilogue) => unsafe {
                epilogue.tile(rows, columns, Sums::F32(sums), stride, scratch)
            },
            Self::Plain { result, width } => {
                // Whole rows of whole lines follow one another on both sides.
                let joined =
                    if stride == *width && stride == columns.len() { rows.len() } else { 1 };
                for (row, sums) in rows.step_by(joined).zip(sums.chunks(joined * stride)) {
                    let start = row * width + columns.start;
                    // SAFETY: the caller's promise.
                    let target = unsafe { result.part(start..start + joined * columns.len()) };
                    kernels.copy_row(sums, LANES, target);
                }
            }
        }
    }
}
