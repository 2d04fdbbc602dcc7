//! The right factor: one block, packed into panels that microkernels read from front to back.

use core::ops::Range;

use bitgrad_ir::DType;

use super::macrokernel::{LaneAxis, MR, Right};
use super::matrix::{Matrix, Placement};
use super::microkernel::MAX_LANES;
use super::problem::GemmProblem;
use crate::scratch::Carver;

/// Packing does not pay for so few rows of the result, or for rows this close together.
const FEW_ROWS: usize = 2 * MR;
const SHORT_STEP: usize = 64;

/// A block of the right factor. Its rows are each of `depth` within each of `taps`.
pub(super) struct RightBlock<'a> {
    /// The operand's row at which each tap starts.
    pub taps: &'a [usize],
    pub depth: Range<usize>,
    /// One of [`GemmProblem::runs`].
    pub columns: Range<usize>,
}

impl RightBlock<'_> {
    fn rows(&self) -> usize {
        self.taps.len() * self.depth.len()
    }

    /// What the operand holds of the block, for a tap that starts at row 0. Not for groups that are
    /// transposed and share a vector.
    fn source<'m>(&self, gemm: &GemmProblem, from: Matrix<'m>) -> Matrix<'m> {
        let Self { depth, columns, .. } = self;
        if is_row_major(gemm) {
            return from.rows(depth.clone()).columns(columns.clone());
        }
        let (group, row) = (columns.start / gemm.group_columns, columns.start % gemm.group_columns);
        let first = group * gemm.group_channels + depth.start;
        from.rows(row..row + columns.len()).columns(first..first + depth.len())
    }
}

/// Panels of `rows` rows, one behind another.
pub(super) fn packed<'a>(gemm: &GemmProblem, values: &'a [f32], rows: usize) -> Right<'a> {
    let panel = gemm.kernels.nr();
    Right { values, row_step: panel, panel_step: rows * panel }
}

/// One thread's scratch for panels.
pub(super) struct Packer<'a> {
    values: &'a mut [f32],
    widened: &'a mut [f32],
}

impl<'a> Packer<'a> {
    /// For blocks of up to this many taps, depth and columns.
    pub fn new(
        gemm: &GemmProblem,
        [taps, depth, columns]: [usize; 3],
        carver: &mut Carver<'a>,
    ) -> Self {
        let (lanes, panel) = (gemm.kernels.lanes(), gemm.kernels.nr());
        let (values, widened) = match gemm.lanes {
            LaneAxis::Columns => (depth * columns.next_multiple_of(panel), depth * panel),
            LaneAxis::Groups => {
                (depth * columns.next_multiple_of(panel), gemm.group_channels * columns)
            }
            LaneAxis::Terms => (depth.next_multiple_of(lanes) * columns, depth * columns),
        };
        let widens = gemm.operands[1].dtype != DType::F32;
        Self {
            values: carver.take(taps * values),
            widened: carver.take(if widens { widened + MAX_LANES } else { 0 }),
        }
    }

    /// The block, for a product with this many rows: where it lies, or packed.
    pub fn get<'s>(
        &'s mut self,
        gemm: &GemmProblem,
        from: Matrix<'s>,
        right_block: &RightBlock,
        rows: usize,
    ) -> Right<'s> {
        let RightBlock { taps, depth, columns } = right_block;
        if gemm.lanes == LaneAxis::Terms {
            return self.get_by_column(gemm, from, right_block);
        }
        if is_row_major(gemm)
            && columns.len().is_multiple_of(gemm.kernels.lanes())
            && taps.windows(2).all(|pair| pair[0] + depth.len() == pair[1])
            && let Some((values, row_step)) =
                right_block.source(gemm, from.skip_rows(taps[0])).in_place()
            && (rows <= FEW_ROWS || row_step <= SHORT_STEP)
        {
            return Right { values, row_step, panel_step: gemm.kernels.nr() };
        }
        if is_row_major(gemm) {
            pack(gemm, from, right_block, self.values);
        } else if gemm.lanes == LaneAxis::Groups {
            self.pack_by_lane(gemm, from, right_block);
        } else {
            self.pack_transposed(gemm, from, right_block);
        }
        packed(gemm, self.values, right_block.rows())
    }

    /// For [`LaneAxis::Terms`]: one column behind another, with whole vectors for each tap.
    fn get_by_column<'s>(
        &'s mut self,
        gemm: &GemmProblem,
        from: Matrix<'s>,
        right_block: &RightBlock,
    ) -> Right<'s> {
        let (kernels, lanes) = (gemm.kernels, gemm.kernels.lanes());
        let padded = right_block.depth.len().next_multiple_of(lanes);
        if gemm.right_transposed
            && padded == right_block.depth.len()
            && let &[tap] = right_block.taps
            && let Some((values, panel_step)) =
                right_block.source(gemm, from.skip_rows(tap)).in_place()
        {
            return Right { values, row_step: lanes, panel_step };
        }
        let panel_step = right_block.taps.len() * padded;
        for (&tap, start) in right_block.taps.iter().zip((0..).step_by(padded)) {
            let (from, to) =
                (right_block.source(gemm, from.skip_rows(tap)), &mut self.values[start..]);
            if gemm.right_transposed {
                from.copy(kernels, to, panel_step);
                continue;
            }
            let (from, step) = from.floats(kernels, self.widened);
            for (column, to) in
                to.chunks_mut(panel_step).take(right_block.columns.len()).enumerate()
            {
                let (terms, spare) = to[..padded].split_at_mut(right_block.depth.len());
                terms
                    .iter_mut()
                    .zip(from[column..].iter().step_by(step))
                    .for_each(|(to, x)| *to = *x);
                spare.fill(0.0);
            }
        }
        Right { values: self.values, row_step: lanes, panel_step }
    }

    fn pack_transposed(&mut self, gemm: &GemmProblem, from: Matrix, right_block: &RightBlock) {
        let (kernels, panel, depth) = (gemm.kernels, gemm.kernels.nr(), right_block.depth.len());
        let panels = self.values.chunks_mut(right_block.rows() * panel);
        for (column, to) in (0..right_block.columns.len()).step_by(panel).zip(panels) {
            let width = panel.min(right_block.columns.len() - column);
            if !width.is_multiple_of(kernels.lanes()) {
                // Stale subnormals in the spare lanes would be slow.
                to.fill(0.0);
            }
            for (&tap, to) in right_block.taps.iter().zip(to.chunks_mut(depth * panel)) {
                let from =
                    right_block.source(gemm, from.skip_rows(tap)).rows(column..column + width);
                let (values, step) = from.floats(kernels, self.widened);
                kernels.transpose(values, step, [width, depth], to);
            }
        }
    }

    /// Transposes within each group, for columns that span many groups.
    fn pack_by_lane(&mut self, gemm: &GemmProblem, from: Matrix, right_block: &RightBlock) {
        let GemmProblem { kernels, group_channels, group_columns, .. } = *gemm;
        let (RightBlock { taps, depth, columns }, panel) = (right_block, kernels.nr());
        let groups = columns.start / group_columns..columns.end.div_ceil(group_columns);
        let from = from.columns(groups.start * group_channels..groups.end * group_channels);
        let panel_step = right_block.rows() * panel;
        self.values[..columns.len().div_ceil(panel) * panel_step].fill(0.0);
        for (tap, start) in taps.iter().zip((0..).step_by(depth.len() * panel)) {
            for within in 0..group_columns {
                let (row, _) = from.rows_by(tap + within, 1, 1).floats(kernels, self.widened);
                for (group, row) in groups.clone().zip(row.chunks(group_channels)) {
                    let column = group * group_columns + within;
                    if columns.contains(&column) {
                        let lane = column - columns.start;
                        let to =
                            &mut self.values[start + lane / panel * panel_step + lane % panel..];
                        to.iter_mut()
                            .step_by(panel)
                            .zip(&row[depth.clone()])
                            .for_each(|(to, x)| *to = *x);
                    }
                }
            }
        }
    }
}

/// A depthwise weight is its own transpose.
fn is_row_major(gemm: &GemmProblem) -> bool {
    !gemm.right_transposed || gemm.is_depthwise()
}

/// Packs a block of a row-major factor.
pub(super) fn pack(gemm: &GemmProblem, from: Matrix, right_block: &RightBlock, to: &mut [f32]) {
    let panel = gemm.kernels.nr();
    let placement = Placement { row_step: panel, panel_step: right_block.rows() * panel };
    for (&tap, start) in right_block.taps.iter().zip((0..).step_by(right_block.depth.len() * panel))
    {
        gemm.kernels.widen(
            &right_block.source(gemm, from.skip_rows(tap)),
            &mut to[start..],
            placement,
        );
    }
}
