//! Runs a product's fused program on each tile of sums.

use core::ops::Range;

use bitgrad_ir::{DType, Instruction, Product, Program, Type};

use super::engine::{Buffers, Engine, Panel, Traffic, fold_for};
use super::layout::Layout;
use crate::prefetch::RowsAhead;
use crate::product::Sums;
use crate::routine::Request;
use crate::simd::LANES;
use crate::{Cpu, Fault};

/// As `f32`, a second-level cache's worth.
const CACHED_SUMS: usize = 256 << 10;

/// What becomes of a product's sums.
pub(crate) struct Epilogue {
    cpu: Cpu,
    engine: Engine,
    rows: usize,
    columns: usize,
    /// For tiles that have every column.
    fold: usize,
    /// Whether integer sums reach the program as they are.
    takes_integers: bool,
}

/// An [`Epilogue`] with the buffers of one run.
pub(crate) struct BoundEpilogue<'a> {
    epilogue: &'a Epilogue,
    buffers: Buffers<'a>,
}

impl Epilogue {
    /// For a product without a program, it stores the sums.
    pub(crate) fn new(product: &Product, request: &Request) -> Result<Self, Fault> {
        let copy = Program::copy();
        let (program, shape) = (product.epilogue.unwrap_or(&copy), product.sums.shape);
        // Sums that are only cast are converted beforehand, so that the program can be a straight line.
        let takes_integers = product.is_integer() && !only_casts_sums(program);
        let sums = Type { dtype: if takes_integers { DType::I32 } else { DType::F32 }, shape };
        let inputs = [&[sums], &request.operands[2..]].concat();
        let (dtypes, columns) = (program.register_dtypes(&inputs)?, shape.columns());
        let layouts = inputs.iter().map(|input| Layout::broadcast(input, &shape, columns));
        let in_place = &request.in_place[1..];
        let mut engine = Engine::new(
            request.cpu,
            program,
            &dtypes,
            layouts,
            in_place,
            [columns, shape.elements()],
            Traffic::Tiles,
        );
        if product.is_integer() || product.dtypes() == [DType::Bit; 2] {
            engine.assume_numbers();
        }
        let fold = if columns.is_multiple_of(LANES) { 1 } else { fold_for(columns) };
        Ok(Self { cpu: request.cpu, engine, rows: shape.rows(), columns, fold, takes_integers })
    }

    /// The scratch that [`BoundEpilogue::tile`] needs on each thread, aligned to 8 bytes at least.
    pub(crate) fn scratch_bytes(&self) -> usize {
        self.engine.scratch_bytes()
    }

    /// Whether the sums must come as `Sums::I32`. If not, a kernel may convert them itself.
    #[cfg(feature = "integer")]
    pub(crate) fn takes_integers(&self) -> bool {
        self.takes_integers
    }

    /// `operands` are the op's own, the two factors included.
    pub(crate) fn bind<'a>(
        &'a self,
        operands: &'a [&'a [u8]],
        results: &'a mut [&mut [u8]],
    ) -> BoundEpilogue<'a> {
        // The second factor holds the place of the sums, which each tile supplies.
        BoundEpilogue { epilogue: self, buffers: self.engine.buffers(&operands[1..], results) }
    }
}

/// Whether all that it does with input 0 is to cast it to `F32`.
fn only_casts_sums(program: &Program) -> bool {
    let is_apart = |one: &Instruction| one.operands().all(|register| register != 0);
    program.outputs.iter().all(|output| output.register() != 0)
        && program
            .instructions
            .iter()
            .all(|one| *one == Instruction::Cast(DType::F32, 0) || is_apart(one))
}

impl BoundEpilogue<'_> {
    /// A residual, or else the result, if it has an `f32` for each sum.
    pub(crate) fn touched_rows(&self) -> Option<RowsAhead> {
        let start = self.epilogue.engine.first_full_buffer(&self.buffers)?.cast();
        Some(RowsAhead { start, columns: self.epilogue.columns })
    }

    /// The same, if it is too large to be in a cache. A packed kernel gains nothing by a smaller one.
    pub(crate) fn rows_ahead(&self) -> Option<RowsAhead> {
        self.touched_rows().filter(|_| self.epilogue.rows * self.epilogue.columns > CACHED_SUMS)
    }

    /// Runs the program on a tile and writes the results. The sum for `rows.start + r` and
    /// `columns.start + c` is `sums[r * stride + c]`. `columns` starts on a multiple of 32, and
    /// ends on one or at the last column. A program that takes integers needs `Sums::I32`.
    ///
    /// A call costs as much as some hundreds of elements. Rows of fewer than 32 columns are fastest
    /// when `stride` is their length.
    ///
    /// # Safety
    /// The calls of one run cover disjoint tiles. Even one after another they must, since a result
    /// may overwrite an operand.
    pub(crate) unsafe fn tile(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        sums: Sums,
        stride: usize,
        scratch: &mut [u8],
    ) {
        let epilogue = self.epilogue;
        if rows.is_empty() || columns.is_empty() {
            return;
        }
        let (start, len) = match &sums {
            Sums::F32(sums) => (sums.as_ptr(), sums.len()),
            Sums::I32(sums) => (sums.as_ptr().cast(), sums.len()),
        };
        assert!(rows.end <= epilogue.rows && columns.end <= epilogue.columns);
        assert!(columns.start.is_multiple_of(LANES));
        assert!((rows.len() - 1) * stride + columns.len() <= len);
        let layout = Layout::full(8 * size_of::<f32>(), stride);
        // Where the sums would start if the tile were part of a whole value.
        let whole = |start: *const f32| {
            Some((
                start.wrapping_sub(rows.start * stride + columns.start).cast_mut().cast(),
                &layout,
            ))
        };
        let tile =
            Panel { first_row: rows.start, fold: 1, lines: rows.len(), columns: columns.clone() };
        let converts = matches!(sums, Sums::I32(_)) && !epilogue.takes_integers;
        // SAFETY: the tile was checked above, and is the caller's.
        if unsafe {
            epilogue.engine.run_straight(&self.buffers, (whole(start), converts), &tile, scratch)
        } {
            return;
        }
        // The machine moves lanes of 32 bits, whatever they hold.
        let sums = whole(if converts { sums.into_floats(epilogue.cpu).as_ptr() } else { start });
        let mut run = |panel: Panel| {
            // SAFETY: the panel is part of the tile, which was checked above and is the caller's.
            unsafe { epilogue.engine.run(&self.buffers, sums, &panel, scratch) };
        };
        if epilogue.fold == 1 || columns.len() < epilogue.columns {
            return run(tile);
        }
        let fold = epilogue.fold;
        let (lines, rest) = (rows.len() / fold, rows.len() % fold);
        run(Panel { first_row: rows.start, fold, lines, columns: 0..fold * columns.end });
        run(Panel { first_row: rows.end - rest, fold, lines: 1, columns: 0..rest * columns.end });
    }
}
