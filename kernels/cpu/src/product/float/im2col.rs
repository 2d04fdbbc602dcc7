//! The left factor, by implicit im2col: the windows over one region, as two tables of offsets.
//!
//! Windows that stay inside an `F32` operand are read where they lie. Otherwise the cells under the
//! region are staged once, widened and with their padding; they are not repeated for each tap.

use core::array::from_fn;
use core::ops::Range;

use bitgrad_ir::{AxisMap, DType};

use super::macrokernel::LaneAxis;
use super::matrix::Matrix;
use super::microkernel::MAX_LANES;
use super::problem::GemmProblem;
use super::windows::{AXES, Grid, PerAxis, Region};
use crate::scratch::Carver;

/// Staging costs little beside the products with more columns than this.
const FEW_COLUMNS: usize = 32;
/// Staging fewer floats costs less than cutting a region up.
const FEW_FLOATS: usize = 8192;
/// The floats in a cache line.
const LINE: usize = 16;

/// The element for a position and a term is `values[positions[p] + terms[t]]`.
pub(super) struct Im2colView<'a> {
    pub values: &'a [f32],
    pub positions: &'a [usize],
    pub terms: &'a [usize],
}

/// Which block of the im2col matrix is wanted.
#[derive(Clone)]
pub(super) struct LeftBlock<'a> {
    pub maps: &'a [AxisMap; AXES],
    pub region: Region,
    /// Within a group.
    pub channels: Range<usize>,
    /// One of [`GemmProblem::runs`].
    pub columns: Range<usize>,
}

impl LeftBlock<'_> {
    /// The box of terms, for a grid made by [`Grid::with_channels`].
    pub fn term_counts(&self, gemm: &GemmProblem) -> PerAxis {
        let [_, depth, height, width] = self.maps.map(|map| map.taps);
        [depth, height, width, self.cell(gemm).0]
    }

    /// The terms of a tap, and the floats from one to the next.
    fn cell(&self, gemm: &GemmProblem) -> (usize, usize) {
        let (channels, lanes) = (self.channels.len(), gemm.kernels.lanes());
        match gemm.lanes {
            LaneAxis::Columns => (channels, 1),
            LaneAxis::Groups => (channels, self.columns.len().next_multiple_of(lanes)),
            LaneAxis::Terms => (channels.div_ceil(lanes), lanes),
        }
    }

    /// The columns of the operand that the block holds.
    fn source<'x>(&self, gemm: &GemmProblem, x: Matrix<'x>) -> Matrix<'x> {
        let Self { channels, columns, .. } = self;
        let start = |column: usize| column / gemm.group_columns * gemm.group_channels;
        x.columns(start(columns.start) + channels.start..start(columns.end - 1) + channels.end)
    }

    /// The region; or, where staging would take much of the time, its inside and its borders.
    pub fn pieces(&self, gemm: &GemmProblem) -> impl Iterator<Item = Region> + use<> {
        let pays = (gemm.lanes == LaneAxis::Groups || self.columns.len() <= FEW_COLUMNS)
            && Im2col::floats(gemm, self) >= FEW_FLOATS
            && self.lies_in_vectors(gemm);
        let inside = if pays { self.region.inside(self.maps) } else { self.region };
        self.region.around(if inside.len() > 0 { inside } else { self.region })
    }

    /// Whether tiles could read the operand's cells as they are.
    fn lies_in_vectors(&self, gemm: &GemmProblem) -> bool {
        let lanes = gemm.kernels.lanes();
        gemm.operands[0].dtype == DType::F32
            && match gemm.lanes {
                LaneAxis::Columns => true,
                LaneAxis::Groups => gemm.is_depthwise() && self.columns.len().is_multiple_of(lanes),
                LaneAxis::Terms => self.channels.len().is_multiple_of(lanes),
            }
    }

    /// Whether tiles can read cells that are `step` apart where they lie, and do so no slower.
    fn can_stay(&self, gemm: &GemmProblem, step: usize) -> bool {
        // Distant cells fall into few cache sets, which hurts once several panels read them.
        let collides = gemm.left_transposed
            && gemm.lanes == LaneAxis::Columns
            && step > 4 * LINE
            && self.columns.len() > gemm.kernels.nr();
        !collides && self.lies_in_vectors(gemm) && self.region.inside(self.maps) == self.region
    }
}

/// How one axis is staged: as `runs` runs of `len` cells that lie `step` apart in the operand.
#[derive(Clone, Copy)]
struct Staging {
    runs: usize,
    len: usize,
    step: usize,
    /// The staged cells between neighbouring positions, and between neighbouring taps.
    stride: usize,
    dilation: usize,
}

impl Staging {
    /// The span of all windows; or a run for each tap, if the windows skip so much that this is
    /// smaller.
    fn new(map: &AxisMap, count: usize) -> Self {
        let (span, AxisMap { stride, dilation, taps, .. }) = (map.span(count), *map);
        if span <= count * taps {
            Self { runs: 1, len: span, step: 1, stride, dilation }
        } else {
            Self { runs: taps, len: count, step: stride, stride: 1, dilation: count }
        }
    }

    fn cells(&self) -> usize {
        self.runs * self.len
    }
}

/// One thread's scratch for the offset tables, and for a staged copy of the cells.
pub(super) struct Im2col<'a> {
    values: &'a mut [f32],
    positions: &'a mut [usize],
    terms: &'a mut [usize],
    /// For each lane, the first channel of its group; and one cell's channels, widened.
    lane_channels: &'a mut [usize],
    widened: &'a mut [f32],
}

impl<'a> Im2col<'a> {
    /// The floats that staging a region of this shape takes.
    pub fn floats(gemm: &GemmProblem, part: &LeftBlock) -> usize {
        let always_stays = !gemm.windows.may_pad
            && !gemm.left_transposed
            && gemm.lanes != LaneAxis::Groups
            && LeftBlock { channels: 0..gemm.group_channels, ..part.clone() }.lies_in_vectors(gemm);
        if always_stays {
            return 0;
        }
        let cells = |a: usize| Staging::new(&part.maps[a], part.region.counts[a]).cells();
        let (terms, step) = part.cell(gemm);
        let cell = terms * step + if gemm.left_transposed { LINE } else { 0 };
        (0..AXES).map(cells).fold(cell, usize::saturating_mul)
    }

    /// For any part that is no larger than this one.
    pub fn new(gemm: &GemmProblem, largest: &LeftBlock, carver: &mut Carver<'a>) -> Self {
        let spreads = gemm.lanes == LaneAxis::Groups && !gemm.is_depthwise();
        let lanes = if spreads { largest.columns.len() } else { 0 };
        Self {
            values: carver.take(Self::floats(gemm, largest).saturating_add(MAX_LANES)),
            positions: carver.take(largest.region.len()),
            terms: carver.take(largest.term_counts(gemm).iter().product()),
            lane_channels: carver.take(lanes),
            widened: carver.take(lanes * gemm.group_channels + MAX_LANES),
        }
    }

    pub fn gather<'s>(
        &'s mut self,
        gemm: &GemmProblem,
        x: Matrix<'s>,
        part: &LeftBlock,
    ) -> Im2colView<'s> {
        let LeftBlock { maps, region, .. } = part;
        let (x, (terms, term_step)) = (part.source(gemm, x), part.cell(gemm));
        let in_place = x.in_place().filter(|&(_, step)| part.can_stay(gemm, step));
        let (values, positions, taps) = if let Some((values, step)) = in_place {
            let cells = Grid::row_major(maps.map(|map| map.input)).scaled(step);
            let corner = from_fn(|a| maps[a].position(region.start[a], 0).unsigned_abs());
            let steps = |step: fn(&AxisMap) -> usize| from_fn(|a| step(&maps[a]));
            let values = &values[cells.at(corner).first..];
            (values, cells.by(steps(|map| map.stride)), cells.by(steps(|map| map.dilation)))
        } else {
            let mut cell = terms * term_step;
            if gemm.left_transposed && term_step == 1 && cell.is_multiple_of(2 * LINE) {
                // Tiles step from cell to cell: an odd number of lines spreads over all cache sets.
                cell += LINE;
            }
            let axes = from_fn(|a| Staging::new(&maps[a], region.counts[a]));
            self.stage(gemm, x, part, &axes, cell);
            let cells = Grid::row_major(axes.map(|axis| axis.cells())).scaled(cell);
            let [strides, dilations] =
                [axes.map(|axis| axis.stride), axes.map(|axis| axis.dilation)];
            (&*self.values, cells.by(strides), cells.by(dilations))
        };
        Im2colView {
            values,
            positions: positions.list(region.counts, self.positions),
            terms: taps.with_channels(term_step).list(part.term_counts(gemm), self.terms),
        }
    }

    /// Writes in ascending order, because a copy may run over into the next cell.
    fn stage(
        &mut self,
        gemm: &GemmProblem,
        x: Matrix,
        part: &LeftBlock,
        axes: &[Staging; AXES],
        cell: usize,
    ) {
        let LeftBlock { maps, region, columns, .. } = part;
        let first_group = columns.start / gemm.group_columns;
        for (channel, column) in self.lane_channels.iter_mut().zip(columns.clone()) {
            *channel = (column / gemm.group_columns - first_group) * gemm.group_channels;
        }
        // The row of each staged cell along an outer axis, within the row `outer` of those before.
        let rows = |a: usize, outer: Option<usize>| {
            let (map, axis) = (&maps[a], axes[a]);
            (0..axis.runs).flat_map(move |run| {
                let first = map.position(region.start[a], run);
                (0..axis.len).map(move |index| {
                    let cell = usize::try_from(first + (index * axis.step) as isize).ok()?;
                    (cell < map.input).then_some(outer? * map.input + cell)
                })
            })
        };
        let (map, Staging { runs, len, step, .. }) = (&maps[AXES - 1], axes[AXES - 1]);
        // The cells of a run that are no padding, and the first one's place in its line.
        let inside = |run: usize| {
            let first = map.position(region.start[AXES - 1], run);
            let count_below = |limit: usize| {
                let distance = usize::try_from(limit as isize - first).unwrap_or(0);
                len.min(if step == 1 { distance } else { distance.div_ceil(step) })
            };
            let (low, high) = (count_below(0), count_below(map.input));
            (low, high, (first + (low * step) as isize).unsigned_abs())
        };
        // A border has many short lines, and a plain copy of each needs no setting up.
        let plain = x.as_one_run(cell).filter(|_| self.lane_channels.is_empty() && step == 1);
        let (mut start, first_run) = (0, inside(0));
        let lines = rows(0, Some(0)).flat_map(|row| rows(1, row)).flat_map(|row| rows(2, row));
        lines.for_each(|line| {
            for run in 0..runs {
                let (low, high, column) =
                    line.map_or((0, 0, 0), |_| if run == 0 { first_run } else { inside(run) });
                self.values[start..][..low * cell].fill(gemm.fill);
                if let Some(line) = line.filter(|_| low < high) {
                    let (row, to) =
                        (line * map.input + column, start + low * cell..start + high * cell);
                    if let Some(values) = plain {
                        self.values[to.clone()].copy_from_slice(&values[row * cell..][..to.len()]);
                    } else if self.lane_channels.is_empty() {
                        let to = &mut self.values[to.start..];
                        x.rows_by(row, step, high - low).copy(gemm.kernels, to, cell);
                    } else {
                        self.spread(gemm, x.rows_by(row, step, high - low), part, to);
                    }
                }
                self.values[start..][high * cell..len * cell].fill(gemm.fill);
                start += len * cell;
            }
        });
    }

    /// Stages each channel of a group in the lanes of all that group's columns.
    fn spread(&mut self, gemm: &GemmProblem, x: Matrix, part: &LeftBlock, to: Range<usize>) {
        let (channels, lanes) = part.cell(gemm);
        let lane_channels = &self.lane_channels[..part.columns.len()];
        let (last, in_place) = (lane_channels[lane_channels.len() - 1], x.in_place());
        for (row, to) in self.values[to].chunks_exact_mut(channels * lanes).enumerate() {
            let from = match in_place {
                Some((values, step)) => &values[row * step..],
                None => x.rows(row..row + 1).floats(gemm.kernels, self.widened).0,
            };
            for channel in 0..channels {
                let (from, to) =
                    (&from[channel..=channel + last], &mut to[channel * lanes..][..lanes]);
                for (lane, &first) in to.iter_mut().zip(lane_channels) {
                    // SAFETY: the table ascends, and `from` ends at its last entry.
                    *lane = unsafe { *from.get_unchecked(first) };
                }
                if lanes > lane_channels.len() {
                    to[lane_channels.len()..].fill(0.0);
                }
            }
        }
    }
}
