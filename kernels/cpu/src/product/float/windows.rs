//! Windows as grids of offsets, and positions as regions. The batch counts as a fourth axis, in
//! front, with one tap.

use core::array::from_fn;

use bitgrad_ir::{Axis, AxisMap, ConvDims, Phases, Product, ProductKind};

use crate::product::tasks::unravel;

pub(super) const AXES: usize = 4;

/// One number per axis.
pub(super) type PerAxis = [usize; AXES];

/// One [`bitgrad_ir::Phase`] of each axis: result positions that form one plain convolution.
#[derive(Clone, Copy)]
pub(super) struct Subconv {
    pub maps: [AxisMap; AXES],
    /// The result's row for each position.
    pub rows: Grid,
    /// The tap of the weights for each tap of the maps; backwards, in an input gradient.
    pub taps: Grid,
}

impl Subconv {
    /// The phase that starts at `firsts`, of a window of this size.
    fn new(axes: &[Phases; AXES], window: PerAxis, firsts: PerAxis) -> Self {
        let mut rows = Grid::row_major(axes.each_ref().map(Phases::positions));
        let mut taps = Grid::row_major(window);
        let maps = from_fn(|a| {
            let phase = axes[a].get(firsts[a]);
            // A step past the end of an axis is never taken, and must not overflow.
            rows.thin(a, phase.first, axes[a].count());
            taps.thin(a, phase.first_tap, phase.tap_step.min(window[a]));
            phase.map
        });
        Self { maps, rows, taps }
    }

    pub fn positions(&self) -> PerAxis {
        self.maps.map(|map| map.output)
    }

    pub fn tap_count(&self) -> usize {
        self.maps.iter().map(|map| map.taps).product()
    }
}

/// The windows over the left operand.
#[derive(Clone, Copy)]
pub(super) struct Windows {
    axes: [Phases; AXES],
    /// The size of the whole window.
    taps: PerAxis,
    /// Most products have no other phase, and a tiny one would feel the time of making it.
    first: Subconv,
    pub backward: bool,
    /// Whether a window may reach outside its operand.
    pub may_pad: bool,
}

impl Windows {
    pub fn new(gemm: &Product) -> Self {
        let (ConvDims { batch, axes, .. }, [depth, height, width]) = (gemm.dims, gemm.phases());
        let backward = gemm.kind == ProductKind::InputGrad;
        let overhangs = |axis: &Axis| backward && (axis.size > 1 || axis.stride > 1);
        let phases =
            [Phases::forward(AxisMap::new(Axis::UNIT, batch, batch)), depth, height, width];
        let taps = [1, axes[0].size, axes[1].size, axes[2].size];
        Self {
            axes: phases,
            taps,
            first: Subconv::new(&phases, taps, [0; AXES]),
            backward,
            may_pad: axes.iter().any(|axis| axis.before > 0 || axis.after > 0 || overhangs(axis)),
        }
    }

    /// The positions of all phases together.
    pub fn result_rows(&self) -> usize {
        self.axes.iter().map(Phases::positions).product()
    }

    pub fn phases(&self) -> impl Iterator<Item = Subconv> {
        let counts = self.axes.each_ref().map(Phases::count);
        (0..counts.iter().product()).map(move |index| match index {
            0 => self.first,
            _ => Subconv::new(&self.axes, self.taps, unravel(index, counts)),
        })
    }

    /// No phase has more positions or taps than this one, whose origins and grids mean nothing in
    /// an input gradient.
    pub fn largest_phase(&self) -> Subconv {
        let mut largest = self.first;
        for (map, phases) in largest.maps.iter_mut().zip(&self.axes) {
            map.taps = phases.most_taps();
        }
        largest
    }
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
    pub fn inside(mut self, maps: &[AxisMap; AXES]) -> Self {
        for ((start, count), map) in self.start.iter_mut().zip(&mut self.counts).zip(maps) {
            let interior = map.interior(*start..*start + *count);
            (*start, *count) = (interior.start, interior.len());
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
