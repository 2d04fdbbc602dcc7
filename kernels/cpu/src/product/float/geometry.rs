//! Where windows fall. The batch counts as a fourth axis, in front, with one tap.

use core::array::from_fn;
use core::ops::Range;

use bitgrad_ir::{Axis, ConvDims};

pub(super) const AXES: usize = 4;

/// One number per axis.
pub(super) type PerAxis = [usize; AXES];

/// Along one axis, tap `t` of position `p` reads the cell `origin + p * stride + t * dilation`.
/// Cells outside `0..cells` are padding.
#[derive(Clone, Copy)]
pub(super) struct Walk {
    pub cells: usize,
    pub origin: isize,
    pub stride: usize,
    pub dilation: usize,
    pub taps: usize,
}

impl Walk {
    pub fn cell(&self, position: usize, tap: usize) -> isize {
        self.origin + (position * self.stride + tap * self.dilation) as isize
    }

    /// The cells from the first tap of a position to the last tap of the `count`th from there.
    pub fn span(&self, count: usize) -> usize {
        (count - 1) * self.stride + (self.taps - 1) * self.dilation + 1
    }
}

/// Result positions that share their taps, so that they form one plain convolution.
///
/// A convolution has a single phase. Its input gradient has one for each remainder of the strides,
/// with just the taps that reach such positions: none of its terms is an inserted zero.
#[derive(Clone, Copy)]
pub(super) struct Phase {
    pub walks: [Walk; AXES],
    pub positions: PerAxis,
    /// The result's row for each position.
    pub rows: Grid,
    /// The tap of the weights for each tap of the walks; backwards, in an input gradient.
    pub taps: Grid,
}

impl Phase {
    pub fn tap_count(&self) -> usize {
        self.walks.iter().map(|walk| walk.taps).product()
    }
}

/// A convolution, read forwards or as its input gradient.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    axes: [Axis; AXES],
    input: PerAxis,
    output: PerAxis,
    pub backward: bool,
}

impl Geometry {
    /// The rows of a matrix.
    pub fn dense(rows: usize) -> Self {
        let rows = [1, 1, 1, rows];
        Self { axes: [Axis::UNIT; AXES], input: rows, output: rows, backward: false }
    }

    pub fn new(dims: &ConvDims, backward: bool) -> Self {
        if dims.axes.iter().all(|&axis| Axis { dilation: 1, ..axis } == Axis::UNIT) {
            return Self { backward, ..Self::dense(dims.input_rows()) };
        }
        let [depth, height, width] = dims.axes;
        let with_batch = |[depth, height, width]: [usize; 3]| [dims.batch, depth, height, width];
        let (input, output) = (with_batch(dims.input), with_batch(dims.output));
        Self { axes: [Axis::UNIT, depth, height, width], input, output, backward }
    }

    /// Whether a window may reach outside its operand.
    pub fn has_padding(&self) -> bool {
        let overhangs = |axis: &Axis| self.backward && (axis.size > 1 || axis.stride > 1);
        self.axes.iter().any(|axis| axis.before > 0 || axis.after > 0 || overhangs(axis))
    }

    /// The positions of all phases together.
    pub fn result_rows(&self) -> usize {
        if self.backward { self.input } else { self.output }.iter().product()
    }

    pub fn phases(&self) -> impl Iterator<Item = Phase> {
        let counts: PerAxis =
            from_fn(|a| if self.backward { self.axes[a].stride.min(self.input[a]) } else { 1 });
        (0..counts.iter().product()).map(move |index| match self.backward {
            true => self.backward_phase(unravel(index, counts)),
            false => self.forward_phase(),
        })
    }

    /// No phase has more positions or taps than this one, whose origins and grids mean nothing in
    /// an input gradient.
    pub fn largest_phase(&self) -> Phase {
        if !self.backward {
            return self.forward_phase();
        }
        let mut phase = self.backward_phase([0; AXES]);
        for (walk, axis) in phase.walks.iter_mut().zip(&self.axes) {
            walk.taps = axis.size.div_ceil(axis.stride / axis.common_step());
        }
        phase
    }

    fn forward_phase(&self) -> Phase {
        let walks = from_fn(|a| {
            let Axis { size, stride, dilation, before, .. } = self.axes[a];
            Walk { cells: self.input[a], origin: -(before as isize), stride, dilation, taps: size }
        });
        let taps = Grid::row_major(self.axes.map(|axis| axis.size));
        Phase { walks, positions: self.output, rows: Grid::row_major(self.output), taps }
    }

    fn backward_phase(&self, remainders: PerAxis) -> Phase {
        let mut phase = Phase { rows: Grid::row_major(self.input), ..self.forward_phase() };
        for (a, remainder) in remainders.into_iter().enumerate() {
            // Input `remainder + p * stride` meets tap `t` of the output `p + (padded - t *
            // dilation) / stride`, for the taps that make this a whole number.
            let Axis { size, stride, dilation, before, .. } = self.axes[a];
            let (padded, common) = (remainder + before, self.axes[a].common_step());
            let period = stride / common;
            let first = (0..size.min(period)).find(|t| t * dilation % stride == padded % stride);
            let taps = first.map_or(0, |first| (size - first).div_ceil(period));
            let first = first.unwrap_or(0);
            let last = first + taps.saturating_sub(1) * period;
            let origin = (padded as isize - (last * dilation) as isize) / stride as isize;
            let (cells, dilation) = (self.output[a], dilation / common);
            phase.walks[a] = Walk { cells, origin, stride: 1, dilation, taps };
            phase.positions[a] = (self.input[a] - remainder).div_ceil(stride);
            phase.rows.thin(a, remainder, stride.min(self.input[a]));
            phase.taps.thin(a, first, period.min(size));
        }
        phase
    }
}

/// The coordinates of the `index`th point of a row-major box.
pub(super) fn unravel<const N: usize>(mut index: usize, counts: [usize; N]) -> [usize; N] {
    let mut coordinates = [0; N];
    for (coordinate, count) in coordinates.iter_mut().zip(counts).rev() {
        if count > 1 {
            (*coordinate, index) = (index % count, index / count);
        }
    }
    coordinates
}

/// Offsets that grow evenly along each axis.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub first: usize,
    pub steps: PerAxis,
}

impl Grid {
    pub fn row_major([_, depth, height, width]: PerAxis) -> Self {
        Self { first: 0, steps: [depth * height * width, height * width, width, 1] }
    }

    pub fn scaled(self, factor: usize) -> Self {
        Self { first: self.first * factor, steps: self.steps.map(|step| step * factor) }
    }

    /// With longer steps. They wrap only along an axis of one point, where no step is taken.
    pub fn by(self, factors: PerAxis) -> Self {
        Self { steps: from_fn(|a| self.steps[a].wrapping_mul(factors[a])), ..self }
    }

    /// With its origin moved to this point.
    pub fn at(self, point: PerAxis) -> Self {
        let offset: usize = (0..AXES).map(|a| point[a] * self.steps[a]).sum();
        Self { first: self.first + offset, ..self }
    }

    /// Keeps every `period`th point along an axis, from `first`.
    fn thin(&mut self, axis: usize, first: usize, period: usize) {
        self.first += first * self.steps[axis];
        self.steps[axis] *= period;
    }

    /// For a grid over taps: trades the batch axis, which has one tap, for channels behind them.
    pub fn with_channels(self, step: usize) -> Self {
        let [_, depth, height, width] = self.steps;
        Self { steps: [depth, height, width, step], ..self }
    }

    /// The offsets of a box at the origin, in row-major order, so the largest is last.
    pub fn list(self, counts: PerAxis, table: &mut [usize]) -> &mut [usize] {
        let table = &mut table[..counts.iter().product()];
        let Some(first) = table.first_mut() else { return table };
        *first = self.first;
        let mut len = 1;
        for (count, step) in counts.into_iter().zip(self.steps).rev() {
            // Doubling keeps the loops long, and so in vectors.
            let (end, mut shift) = (len * count, step);
            while len < end {
                let (done, rest) = table[..end].split_at_mut(len);
                rest.iter_mut().zip(&*done).for_each(|(new, old)| *new = old + shift);
                (len, shift) = (end.min(2 * len), 2 * shift);
            }
        }
        table
    }
}

/// A box of positions.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Region {
    pub start: PerAxis,
    pub counts: PerAxis,
}

impl Region {
    pub fn len(&self) -> usize {
        self.counts.iter().product()
    }

    /// The positions whose windows hold no padding.
    pub fn inside(mut self, walks: &[Walk; AXES]) -> Self {
        for ((start, count), walk) in self.start.iter_mut().zip(&mut self.counts).zip(walks) {
            let before = -walk.cell(*start, 0);
            let after = walk.cell(*start + *count - 1, walk.taps - 1) + 1 - walk.cells as isize;
            let [before, after] = [before, after].map(|cells| match cells {
                ..=0 => 0,
                _ => cells.unsigned_abs().div_ceil(walk.stride),
            });
            (*start, *count) = (*start + before, count.saturating_sub(before + after));
        }
        self
    }

    /// `inside`, which is a part of this region, and then the slabs that make up the rest.
    pub fn around(self, inside: Self) -> impl Iterator<Item = Self> {
        let sides = if self == inside { 0 } else { 2 * AXES };
        let slabs = (0..sides).map(move |side| {
            let (axis, mut slab) = (side / 2, self);
            slab.start[..axis].copy_from_slice(&inside.start[..axis]);
            slab.counts[..axis].copy_from_slice(&inside.counts[..axis]);
            let [end, inner_end] = [self, inside].map(|it| it.start[axis] + it.counts[axis]);
            let range =
                if side % 2 == 0 { self.start[axis]..inside.start[axis] } else { inner_end..end };
            (slab.start[axis], slab.counts[axis]) = (range.start, range.len());
            slab
        });
        core::iter::once(inside).chain(slabs.filter(|slab| slab.len() > 0))
    }
}

/// Cuts positions into regions, each of which is a run of consecutive rows.
#[derive(Clone, Copy)]
pub(super) struct Regions {
    /// The size of all but the last along each axis.
    pub shape: PerAxis,
    counts: PerAxis,
}

impl Regions {
    /// Regions of about equal size, of at most `limit` positions.
    pub fn new(positions: PerAxis, mut limit: usize) -> Self {
        let (mut shape, mut counts) = ([1; AXES], positions);
        for a in (0..AXES).rev() {
            counts[a] = positions[a].div_ceil(limit.max(1));
            shape[a] = positions[a].div_ceil(counts[a]);
            limit /= positions[a];
        }
        Self { shape, counts }
    }

    pub fn count(&self) -> usize {
        self.counts.iter().product()
    }

    /// The most positions in a region.
    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }

    /// Cut off at `positions`, which in a smaller phase may leave nothing.
    pub fn get(&self, index: usize, positions: PerAxis) -> Region {
        let coordinates = unravel(index, self.counts);
        let start: PerAxis = from_fn(|a| coordinates[a] * self.shape[a]);
        let counts = from_fn(|a| self.shape[a].min(positions[a].saturating_sub(start[a])));
        Region { start, counts }
    }
}

/// The `index`th run of `size` in `0..len`.
pub(super) fn chunk(index: usize, size: usize, len: usize) -> Range<usize> {
    index * size..len.min((index + 1) * size)
}
