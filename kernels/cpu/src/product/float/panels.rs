//! The right factor: one block, packed into panels that tiles read from front to back.

use core::ops::Range;

use bitgrad_ir::DType;

use super::isa::MAX_LANES;
use super::matrix::{Matrix, Placement};
use super::product::Gemm;
use super::tile::{Lanes, Right, TALL};
use crate::scratch::Carver;

/// Packing does not pay for so few rows of the result, or for rows this close together.
const FEW_ROWS: usize = 2 * TALL;
const SHORT_STEP: usize = 64;

/// A block of the right factor. Its rows are each of `depth` within each of `taps`.
pub(super) struct Cut<'a> {
    /// The operand's row at which each tap starts.
    pub taps: &'a [usize],
    pub depth: Range<usize>,
    /// One of [`Gemm::runs`].
    pub columns: Range<usize>,
}

impl Cut<'_> {
    fn rows(&self) -> usize {
        self.taps.len() * self.depth.len()
    }

    /// What the operand holds of the block, for a tap that starts at row 0. Not for groups that are
    /// transposed and share a vector.
    fn source<'m>(&self, product: &Gemm, from: Matrix<'m>) -> Matrix<'m> {
        let Self { depth, columns, .. } = self;
        if is_row_major(product) {
            return from.rows(depth.clone()).columns(columns.clone());
        }
        let (group, row) =
            (columns.start / product.group_columns, columns.start % product.group_columns);
        let first = group * product.group_channels + depth.start;
        from.rows(row..row + columns.len()).columns(first..first + depth.len())
    }
}

/// Panels of `rows` rows, one behind another.
pub(super) fn packed<'a>(product: &Gemm, values: &'a [f32], rows: usize) -> Right<'a> {
    let panel = product.machine.panel();
    Right { values, row_step: panel, panel_step: rows * panel }
}

/// One thread's room for panels.
pub(super) struct Panels<'a> {
    values: &'a mut [f32],
    widened: &'a mut [f32],
}

impl<'a> Panels<'a> {
    /// For blocks of up to this many taps, depth and columns.
    pub fn new(
        product: &Gemm,
        [taps, depth, columns]: [usize; 3],
        carver: &mut Carver<'a>,
    ) -> Self {
        let (lanes, panel) = (product.machine.lanes(), product.machine.panel());
        let (values, widened) = match product.lanes {
            Lanes::Columns => (depth * columns.next_multiple_of(panel), depth * panel),
            Lanes::Groups => {
                (depth * columns.next_multiple_of(panel), product.group_channels * columns)
            }
            Lanes::Terms => (depth.next_multiple_of(lanes) * columns, depth * columns),
        };
        let widens = product.operands[1].dtype != DType::F32;
        Self {
            values: carver.take(taps * values),
            widened: carver.take(if widens { widened + MAX_LANES } else { 0 }),
        }
    }

    /// The block, for a product with this many rows: where it lies, or packed.
    pub fn get<'s>(
        &'s mut self,
        product: &Gemm,
        from: Matrix<'s>,
        cut: &Cut,
        rows: usize,
    ) -> Right<'s> {
        let Cut { taps, depth, columns } = cut;
        if product.lanes == Lanes::Terms {
            return self.get_by_column(product, from, cut);
        }
        if is_row_major(product)
            && columns.len().is_multiple_of(product.machine.lanes())
            && taps.windows(2).all(|pair| pair[0] + depth.len() == pair[1])
            && let Some((values, row_step)) =
                cut.source(product, from.skip_rows(taps[0])).in_place()
            && (rows <= FEW_ROWS || row_step <= SHORT_STEP)
        {
            return Right { values, row_step, panel_step: product.machine.panel() };
        }
        if is_row_major(product) {
            pack(product, from, cut, self.values);
        } else if product.lanes == Lanes::Groups {
            self.pack_by_lane(product, from, cut);
        } else {
            self.pack_transposed(product, from, cut);
        }
        packed(product, self.values, cut.rows())
    }

    /// For [`Lanes::Terms`]: one column behind another, with whole vectors for each tap.
    fn get_by_column<'s>(&'s mut self, product: &Gemm, from: Matrix<'s>, cut: &Cut) -> Right<'s> {
        let (machine, lanes) = (product.machine, product.machine.lanes());
        let padded = cut.depth.len().next_multiple_of(lanes);
        if product.right_transposed
            && padded == cut.depth.len()
            && let &[tap] = cut.taps
            && let Some((values, panel_step)) = cut.source(product, from.skip_rows(tap)).in_place()
        {
            return Right { values, row_step: lanes, panel_step };
        }
        let panel_step = cut.taps.len() * padded;
        for (&tap, start) in cut.taps.iter().zip((0..).step_by(padded)) {
            let (from, to) = (cut.source(product, from.skip_rows(tap)), &mut self.values[start..]);
            if product.right_transposed {
                from.copy(machine, to, panel_step);
                continue;
            }
            let (from, step) = from.floats(machine, self.widened);
            for (column, to) in to.chunks_mut(panel_step).take(cut.columns.len()).enumerate() {
                let (terms, spare) = to[..padded].split_at_mut(cut.depth.len());
                terms
                    .iter_mut()
                    .zip(from[column..].iter().step_by(step))
                    .for_each(|(to, x)| *to = *x);
                spare.fill(0.0);
            }
        }
        Right { values: self.values, row_step: lanes, panel_step }
    }

    fn pack_transposed(&mut self, product: &Gemm, from: Matrix, cut: &Cut) {
        let (machine, panel, depth) = (product.machine, product.machine.panel(), cut.depth.len());
        let panels = self.values.chunks_mut(cut.rows() * panel);
        for (column, to) in (0..cut.columns.len()).step_by(panel).zip(panels) {
            let width = panel.min(cut.columns.len() - column);
            if !width.is_multiple_of(machine.lanes()) {
                // Stale subnormals in the spare lanes would be slow.
                to.fill(0.0);
            }
            for (&tap, to) in cut.taps.iter().zip(to.chunks_mut(depth * panel)) {
                let from = cut.source(product, from.skip_rows(tap)).rows(column..column + width);
                let (values, step) = from.floats(machine, self.widened);
                machine.transpose(values, step, [width, depth], to);
            }
        }
    }

    /// Transposes within each group, for columns that span many groups.
    fn pack_by_lane(&mut self, product: &Gemm, from: Matrix, cut: &Cut) {
        let Gemm { machine, group_channels, group_columns, .. } = *product;
        let (Cut { taps, depth, columns }, panel) = (cut, machine.panel());
        let groups = columns.start / group_columns..columns.end.div_ceil(group_columns);
        let from = from.columns(groups.start * group_channels..groups.end * group_channels);
        let panel_step = cut.rows() * panel;
        self.values[..columns.len().div_ceil(panel) * panel_step].fill(0.0);
        for (tap, start) in taps.iter().zip((0..).step_by(depth.len() * panel)) {
            for within in 0..group_columns {
                let (row, _) = from.rows_by(tap + within, 1, 1).floats(machine, self.widened);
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
fn is_row_major(product: &Gemm) -> bool {
    !product.right_transposed || product.is_depthwise()
}

/// Packs a block of a row-major factor.
pub(super) fn pack(product: &Gemm, from: Matrix, cut: &Cut, to: &mut [f32]) {
    let panel = product.machine.panel();
    let placement = Placement { row_step: panel, panel_step: cut.rows() * panel };
    for (&tap, start) in cut.taps.iter().zip((0..).step_by(cut.depth.len() * panel)) {
        product.machine.widen(
            &cut.source(product, from.skip_rows(tap)),
            &mut to[start..],
            placement,
        );
    }
}
