//! Cuts a convolution's result into equal spatial tiles, one for each lane.
//!
//! Since lanes hold separate tiles, a tap moves whole lines, whatever the stride or dilation.

use alloc::collections::BinaryHeap;
use alloc::vec::Vec;
use core::array::from_fn;
use core::ops::Range;

use bitgrad_ir::{Axis, Phases, Product, WORD_BITS};

use crate::product::float_binary::microkernel::{KC, LANES};
use crate::product::float_binary::{MAX_LINES, finishing_time};
use crate::product::tasks::{block, unravel};

/// Costs, in units of adding one K block to one line: staging and tabulating a K block; starting a
/// run of additions; clearing and writing a line; starting a task.
const TABULATE_COST: usize = 110;
const TAP_COST: usize = 2;
const WRITE_COST: usize = 1;
const TASK_COST: usize = 100;

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Forward,
    Backward,
}

impl Direction {
    /// Given something of the forward input and output: that of the source, then of the target.
    pub fn order<T>(self, input: T, output: T) -> [T; 2] {
        match self {
            Self::Forward => [input, output],
            Self::Backward => [output, input],
        }
    }
}

/// Along one axis, a source position adds to a target position through a tap. Positions count from
/// the tile's origins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Link {
    pub source: isize,
    pub target: usize,
    pub tap: usize,
}

/// One axis, as seen from the result.
#[derive(Clone, Copy)]
pub(super) struct AxisTiling {
    pub axis: Axis,
    phases: Phases,
    direction: Direction,
    sources: usize,
    targets: usize,
    /// The targets of one tile.
    pub size: usize,
}

impl AxisTiling {
    fn tiles(&self) -> usize {
        self.targets.div_ceil(self.size)
    }

    /// With the next smaller tiles that cover it evenly.
    fn split(self) -> Option<Self> {
        // Tiles have the same links only if they start on multiples of the period.
        let (period, periods) = (self.phases.period(), self.phases.most_positions());
        let most = self.size.div_ceil(period) - 1;
        (most > 0).then(|| Self { size: periods.div_ceil(periods.div_ceil(most)) * period, ..self })
    }

    /// The most neighbouring targets that one source's taps lie among.
    fn spread(&self) -> usize {
        let [step, _] = self.direction.order(self.axis.stride, 1);
        self.axis.span().div_ceil(step).min(self.size)
    }

    /// About how many sources reach a tile, and through how many links.
    fn reach(&self) -> (usize, usize) {
        let Axis { size: taps, stride, .. } = self.axis;
        let (sources, links) = match self.direction {
            Direction::Forward => ((self.size - 1) * stride + self.axis.span(), self.size * taps),
            Direction::Backward => (
                (self.size - 1 + self.axis.span()).div_ceil(stride),
                (self.size * taps).div_ceil(stride),
            ),
        };
        (sources.min(links).min(self.sources), links)
    }

    /// In the order of their sources, which fixes the order of additions whatever the tile size.
    fn links(&self) -> Vec<Link> {
        let (period, mut links) = (self.phases.period(), Vec::new());
        for target in 0..self.size {
            let phase = self.phases.get(target % period);
            links.extend((0..phase.map.taps).map(|tap| Link {
                source: phase.map.position(target / period, tap),
                target,
                tap: phase.weight_tap(tap),
            }));
        }
        // A heapsort takes a tenth of the code.
        BinaryHeap::from(links).into_sorted_vec()
    }
}

/// A division of the result into tasks: 16 tiles by one block of channels.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    batch: usize,
    pub spans: [AxisTiling; 3],
    /// The target channels of one task, a multiple of 32.
    pub channels: usize,
}

impl Tiling {
    /// The division that is estimated to finish first. No result depends on it.
    pub fn new(product: &Product, direction: Direction, threads: usize) -> Self {
        let (dims, phases) = (&product.dims, product.phases());
        let spans = from_fn(|index| {
            let [sources, targets] = direction.order(dims.input[index], dims.output[index]);
            let (axis, phases) = (dims.axes[index], phases[index]);
            AxisTiling { axis, phases, direction, sources, targets, size: targets }
        });
        let [sources, targets] = direction.order(dims.in_channels, dims.out_channels);
        let (k_blocks, targets) = ((sources / dims.groups).div_ceil(KC), targets / dims.groups);

        let mut best = (u64::MAX, Self { batch: dims.batch, spans, channels: WORD_BITS });
        for spans in core::iter::successors(Some(spans), split_longest) {
            let area: usize = spans.iter().map(|span| span.size).product();
            let (reached, links) =
                spans.iter().map(AxisTiling::reach).fold((1_u64, 1_u64), |all, own| {
                    (all.0.saturating_mul(own.0 as u64), all.1.saturating_mul(own.1 as u64))
                });
            let mut candidate = Self { batch: dims.batch, spans, channels: WORD_BITS };
            let open = candidate.open_rows() * spans[2].size;
            // Huge strides can make even the smallest tiles too large: those are taken anyway.
            if open * WORD_BITS > MAX_LINES {
                best.1 = candidate;
                continue;
            }
            let most = (MAX_LINES / open / WORD_BITS * WORD_BITS).min(targets);
            let fewest_blocks = targets.div_ceil(most);
            for blocks in [1, 2, 4, 8, 16].map(|factor| factor * fewest_blocks) {
                let channels = targets.div_ceil(blocks).next_multiple_of(WORD_BITS);
                candidate.channels = channels;
                let tasks = candidate.lane_groups() * dims.groups * targets.div_ceil(channels);
                let width = channels.min(targets);
                let k_block = reached * TABULATE_COST as u64 + links * (width + TAP_COST) as u64;
                let task =
                    k_block * k_blocks as u64 + (area * width * WRITE_COST + TASK_COST) as u64;
                let cost = finishing_time(tasks, task, threads);
                if cost < best.0 {
                    best = (cost, candidate);
                }
            }
        }
        best.1
    }

    fn len(&self) -> usize {
        self.batch * self.spans.iter().map(AxisTiling::tiles).product::<usize>()
    }

    /// How many [`LaneGroup`]s there are.
    pub fn lane_groups(&self) -> usize {
        self.len().div_ceil(LANES)
    }

    /// The rows of a tile that need sums at once, as sources are visited in order.
    pub fn open_rows(&self) -> usize {
        let [depth, height, _] = &self.spans;
        if depth.axis.size == 1 { height.spread() } else { depth.spread() * height.size }
    }

    pub fn links(&self) -> [Vec<Link>; 3] {
        self.spans.each_ref().map(AxisTiling::links)
    }

    /// Images vary fastest among the lanes, so that lanes meet the padding together.
    pub fn lane_group(&self, lane_group: usize) -> LaneGroup<'_> {
        let ([z, y, x], spans) = (self.spans.map(|span| span.tiles()), &self.spans);
        let indices = block(lane_group, LANES, self.len());
        let mut tiles = [OutputTile::default(); LANES];
        for (tile, index) in tiles.iter_mut().zip(indices.clone()) {
            let [place @ .., image] = unravel(index, [z, y, x, self.batch]);
            let target = from_fn(|axis| place[axis] * spans[axis].size);
            let source = from_fn(|axis| match spans[axis].direction {
                Direction::Forward => target[axis] * spans[axis].axis.stride,
                Direction::Backward => target[axis] / spans[axis].axis.stride,
            });
            *tile = OutputTile { image, source, target };
        }
        let extent = from_fn(|axis| {
            let origins = tiles[..indices.len()].iter().map(|tile| tile.target[axis]);
            spans[axis].size.min(spans[axis].targets - origins.min().unwrap_or(0))
        });
        LaneGroup { spans, tiles, len: indices.len(), extent }
    }
}

/// An index into the operand for each lane, or [`OUTSIDE`].
pub(super) type Indices = [usize; LANES];

/// Stands for the padding, and for a lane without a tile.
pub(super) const OUTSIDE: usize = usize::MAX;

/// The origins of the tile in one lane.
#[derive(Clone, Copy, Default)]
struct OutputTile {
    image: usize,
    source: [usize; 3],
    target: [usize; 3],
}

/// Up to 16 tiles that are computed together.
pub(super) struct LaneGroup<'a> {
    spans: &'a [AxisTiling; 3],
    tiles: [OutputTile; LANES],
    len: usize,
    /// Along each axis, the positions of a tile that lie inside the result in some lane.
    pub extent: [usize; 3],
}

impl LaneGroup<'_> {
    /// Along one axis, the links of each source position that reaches a target of the lane group.
    pub fn sources<'a>(&self, axis: usize, links: &'a [Link]) -> impl Iterator<Item = &'a [Link]> {
        links.chunk_by(|a, b| a.source == b.source).filter_map(move |links| {
            let inside = links.iter().take_while(|link| link.target < self.extent[axis]).count();
            (inside > 0).then_some(&links[..inside])
        })
    }

    /// The image of each lane.
    pub fn images(&self) -> Indices {
        from_fn(|lane| if lane < self.len { self.tiles[lane].image } else { OUTSIDE })
    }

    /// Extends row-major indices into the operand by a source position along the next axis.
    #[inline]
    pub fn extend(&self, indices: &Indices, axis: usize, source: isize) -> Indices {
        let sources = self.spans[axis].sources;
        from_fn(|lane| {
            let position = self.tiles[lane].source[axis].wrapping_add_signed(source);
            let is_inside = indices[lane] != OUTSIDE && position < sources;
            if is_inside { indices[lane] * sources + position } else { OUTSIDE }
        })
    }

    /// The lanes in which a row of the tiles lies inside the result, and its rows there.
    pub fn target_rows(&self, row: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let [depth, height, width] = self.spans;
        let (z, y) = (row / height.size, row % height.size);
        self.tiles[..self.len].iter().enumerate().filter_map(move |(lane, tile)| {
            let [z, y, x] = [tile.target[0] + z, tile.target[1] + y, tile.target[2]];
            let start = ((tile.image * depth.targets + z) * height.targets + y) * width.targets;
            let rows = start + x..start + width.targets.min(x + width.size);
            (z < depth.targets && y < height.targets).then_some((lane, rows))
        })
    }
}

fn split_longest(spans: &[AxisTiling; 3]) -> Option<[AxisTiling; 3]> {
    let splits = (0..3).filter_map(|axis| Some((axis, spans[axis].split()?)));
    let (axis, split) = splits.max_by_key(|&(axis, _)| spans[axis].size)?;
    let mut spans = *spans;
    spans[axis] = split;
    Some(spans)
}
