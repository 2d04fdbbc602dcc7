//! The macrokernel, which covers one block of a GEMM with register tiles, and the generic
//! microkernel that each instruction set compiles.

use core::ops::Range;

use super::microkernel::{Microkernels, Vector};
use crate::parallel::Disjoint;
use crate::prefetch::prefetch;

/// The rows of the usual tile, and of the one that finishes a block. Together they cover any even
/// number of rows exactly.
pub(super) const MR: usize = 6;
pub(super) const MR_EDGE: usize = 4;
/// The rows of a tile that is one vector wide: enough sums to hide the latency of an addition, and
/// all taps of a 3x3 window.
pub(super) const MR_NARROW: usize = 9;

/// What the lanes of a vector hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LaneAxis {
    /// Neighbouring columns, which share each element of the left factor.
    Columns,
    /// Neighbouring columns of narrow groups, as in a depthwise convolution: column `j` reads the
    /// left factor `j` elements further on.
    Groups,
    /// Neighbouring terms of one sum, where there are too few columns: each step takes a vector of
    /// both factors, and the lanes are added at the end.
    Terms,
}

/// The left factor. Its element `(i, k)` is `values[rows[i] + steps[k]]`, which describes a matrix,
/// its transpose and the windows over an image alike. Each table ends with its largest offset.
pub(super) struct Left<'a> {
    pub values: &'a [f32],
    pub rows: &'a [usize],
    pub steps: &'a [usize],
}

/// The right factor, in panels of [`Microkernels::nr`] columns. Its element `(k, j)` is
/// `values[k * row_step + j / panel * panel_step + j % panel]`, up to the end of the last vector.
/// With [`LaneAxis::Terms`] each column is a panel, and each element a vector.
#[derive(Clone, Copy)]
pub(super) struct Right<'a> {
    pub values: &'a [f32],
    pub row_step: usize,
    pub panel_step: usize,
}

/// Sums that several tasks may write, each its own.
pub(super) type SharedSums<'a> = Disjoint<'a, f32>;

/// One GEMM of cache-sized blocks. Every tile adds the terms of a sum in the order of the
/// steps, starting from zero, so the choice of tile never shows in a result.
pub(super) struct Macrokernel<'a> {
    pub lanes: LaneAxis,
    pub left: Left<'a>,
    pub right: Right<'a>,
    pub sums: SharedSums<'a>,
    /// Where each row starts in `sums`, the largest offset last.
    pub sum_rows: &'a [usize],
    pub columns: usize,
    /// Adds to the sums, where it would otherwise replace them.
    pub accumulate: bool,
}

/// [`microkernel`], for one shape of tile.
pub(super) type Microkernel = unsafe fn(&Macrokernel, Range<usize>, Range<usize>);

/// The register tiles of one width.
pub(super) struct TileShape {
    pub vectors: usize,
    /// The shape is passed over for blocks of more rows.
    pub max_rows: usize,
    pub microkernel: Microkernel,
    /// Where `microkernel` has [`MR`] rows, its twin of [`MR_EDGE`] rows.
    pub short: Option<Microkernel>,
}

impl Macrokernel<'_> {
    /// Panics if an element lies outside its slice.
    ///
    /// # Safety
    /// The offset tables end with their largest entries. No other thread uses the same sums.
    pub unsafe fn run(&self, kernels: Microkernels) {
        let rows = self.sum_rows.len();
        let (per_vector, panel) = match self.lanes {
            LaneAxis::Terms => (1, 1),
            LaneAxis::Columns | LaneAxis::Groups => (kernels.lanes(), kernels.nr()),
        };
        let width = self.columns.next_multiple_of(per_vector);
        self.check_bounds(width, panel, kernels.lanes() / per_vector);
        let short_rows = match rows % MR {
            rest @ 1..=2 if rows > MR => rest + MR,
            rest @ 1..=MR_EDGE => rest,
            _ => 0,
        };
        let mut start = 0;
        for shape in kernels.shapes(self.lanes) {
            let tile = shape.vectors * per_vector;
            if start + tile > width || rows > shape.max_rows {
                continue;
            }
            let end = width - (width - start) % tile;
            let split = if shape.short.is_some() { rows - short_rows } else { rows };
            // SAFETY: the instruction set is present, and the bounds were checked above.
            unsafe {
                (shape.microkernel)(self, 0..split, start..end);
                if let Some(short) = shape.short {
                    short(self, split..rows, start..end);
                }
            }
            start = end;
        }
    }

    /// Tiles read `width` columns, and `element` floats for each element of a factor.
    fn check_bounds(&self, width: usize, panel: usize, element: usize) {
        let Self { left, right, sums, sum_rows, columns, .. } = self;
        let (row, step, column) = (sum_rows.len() - 1, left.steps.len() - 1, width - 1);
        assert!(left.rows.len() == sum_rows.len() && sum_rows[row] + columns <= sums.len());
        let reach = if self.lanes == LaneAxis::Groups { width } else { element };
        assert!(left.rows[row] + left.steps[step] + reach <= left.values.len());
        let corner = step * right.row_step + column / panel * right.panel_step + column % panel;
        assert!(right.panel_step >= panel && corner + element <= right.values.len());
    }
}

/// Computes these rows and columns of a block, in tiles of `ROWS` rows by `VECTORS` vectors.
///
/// # Safety
/// The processor has `V`. The block has passed its bounds check, its lanes are `LANES`, and no
/// other thread uses its sums. `columns` holds whole tiles, none of which starts inside a panel and
/// leaves it, and ends within the block's last vector.
#[inline(always)]
pub(super) unsafe fn microkernel<
    V: Vector,
    const ROWS: usize,
    const VECTORS: usize,
    const LANES: u8,
>(
    block: &Macrokernel,
    rows: Range<usize>,
    columns: Range<usize>,
) {
    let Macrokernel { left, right, .. } = block;
    let [of_groups, of_terms] = [LANES == LaneAxis::Groups as u8, LANES == LaneAxis::Terms as u8];
    let (per_vector, panel) = if of_terms { (1, 1) } else { (V::LANES, V::NR_VECTORS * V::LANES) };
    let right_offset = |column: usize| column / panel * right.panel_step + column % panel;
    let vectors: [usize; VECTORS] = core::array::from_fn(|v| right_offset(v * per_vector));
    let mut row = rows.start;
    // SAFETY: each address is that of an element that the bounds check covered.
    unsafe {
        while row < rows.end {
            // A last, partial tile repeats its last row and stores it once.
            let height = ROWS.min(rows.end - row);
            let mut starts = [left.values.as_ptr(); ROWS];
            for (r, start) in starts.iter_mut().enumerate() {
                *start = start.wrapping_add(*left.rows.get_unchecked(row + r.min(height - 1)));
            }
            let mut column = columns.start;
            while column < columns.end {
                let mut weights = right.values.as_ptr().wrapping_add(right_offset(column));
                let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
                let sum_rows = block.sum_rows.get_unchecked(row..row + height);
                if block.accumulate {
                    for &start in sum_rows {
                        prefetch(
                            block.sums.start().wrapping_add(start + column),
                            VECTORS * per_vector,
                        );
                    }
                }
                for &step in left.steps {
                    let mut b = [V::splat(0.0); VECTORS];
                    for v in 0..VECTORS {
                        b[v] = V::load(weights.wrapping_add(vectors[v]));
                    }
                    for r in 0..ROWS {
                        let from = starts[r].wrapping_add(step);
                        for v in 0..VECTORS {
                            let a = if of_groups {
                                V::load(from.wrapping_add(column).wrapping_add(v * V::LANES))
                            } else if of_terms {
                                V::load(from)
                            } else {
                                V::splat(*from)
                            };
                            sums[r][v] = a.mul_add(b[v], sums[r][v]);
                        }
                    }
                    weights = weights.wrapping_add(right.row_step);
                }
                if of_terms {
                    store_totals(block, &sums, sum_rows, column);
                } else {
                    store(block, &sums, sum_rows, column);
                }
                column += VECTORS * per_vector;
            }
            row += ROWS;
        }
    }
}

/// # Safety
/// As for [`microkernel`].
#[inline(always)]
unsafe fn store_totals<V: Vector, const ROWS: usize, const VECTORS: usize>(
    block: &Macrokernel,
    sums: &[[V; VECTORS]; ROWS],
    rows: &[usize],
    column: usize,
) {
    let (start, accumulate) = (block.sums.start().wrapping_add(column), block.accumulate);
    for (r, sums) in sums.iter().enumerate() {
        let Some(&row) = rows.get(r) else { break };
        for (v, &sum) in sums.iter().enumerate() {
            // SAFETY: the bounds check covered `block.columns` sums from the start of each row.
            unsafe {
                let (to, total) = (start.add(row).add(v), sum.total());
                *to = if accumulate { *to + total } else { total };
            }
        }
    }
}

/// # Safety
/// As for [`microkernel`].
#[inline(always)]
unsafe fn store<V: Vector, const ROWS: usize, const VECTORS: usize>(
    block: &Macrokernel,
    sums: &[[V; VECTORS]; ROWS],
    rows: &[usize],
    column: usize,
) {
    let last_lanes = (block.columns - column - (VECTORS - 1) * V::LANES).min(V::LANES);
    let (start, accumulate) = (block.sums.start().wrapping_add(column), block.accumulate);
    // SAFETY: the bounds check covered `block.columns` sums from the start of each row.
    unsafe {
        for (r, sums) in sums.iter().enumerate() {
            let Some(&row) = rows.get(r) else { break };
            for (v, &sum) in sums.iter().enumerate() {
                let to = start.add(row).add(v * V::LANES);
                if v + 1 < VECTORS || last_lanes == V::LANES {
                    let sum = if accumulate { V::load(to).add(sum) } else { sum };
                    sum.store(to);
                } else {
                    let sum = if accumulate { V::load_first(to, last_lanes).add(sum) } else { sum };
                    sum.store_first(to, last_lanes);
                }
            }
        }
    }
}
