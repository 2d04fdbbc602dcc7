//! The products of a compact runner: a direct convolution that reads both factors where they lie,
//! whatever their types. `docs/kernels/compact.md` describes the method.

mod counter;
mod factor;
mod totals;

use core::ops::Range;

use bitgrad_ir::{AxisMap, DType, Fill, Product, ProductKind, Type, WORD_BITS};

use self::counter::{Counter, ROUND};
use self::factor::{Factor, Number};
use self::totals::Totals;
use super::tasks::{block, unravel};
use super::tiled::{self, Tiled};
use crate::Encoded;
use crate::map::{BoundEpilogue, Epilogue};
use crate::routine::{Choice, Request};

/// The rows of a tile, which share the widening of each weight.
const MR: usize = 8;
/// The columns of a tile: the fewest that an epilogue takes.
const NR: usize = WORD_BITS;
/// The terms that are added in one pass over a tile.
const KR: usize = 4;

pub(super) fn prepare(product: &Product, request: &Request) -> Choice {
    let [mut depth, mut width] = product.dims.group_channels();
    let is_input_grad = product.kind == ProductKind::InputGrad;
    let transposed = match product.kind {
        ProductKind::Forward => [false; 2],
        ProductKind::InputGrad => [false, true],
        ProductKind::Matmul { transposed } => transposed,
        // No model file holds one.
        ProductKind::WeightGrad => return Ok(None),
    };
    if is_input_grad {
        (depth, width) = (width, depth);
    }
    let epilogue = Epilogue::new(product, request)?;
    let direct = Direct {
        factors: product.factors,
        encoded: request.encoded,
        transposed,
        is_input_grad,
        axes: product.dims.maps(),
        fill: product.dims.fill,
        matrices: product.matrices,
        rows: product.sums.shape.rows() / product.matrices,
        taps: product.dims.taps(),
        groups: product.dims.groups,
        depth,
        width,
        epilogue_bytes: epilogue.scratch_bytes(),
    };
    Ok(Some(tiled::routine(direct, epilogue)))
}

struct Direct {
    factors: [Type; 2],
    /// Of the right factor.
    encoded: Option<Encoded>,
    /// Whether each factor's terms run down its rows, for the left one, or along them, for the right.
    transposed: [bool; 2],
    is_input_grad: bool,
    /// Those of the forward convolution.
    axes: [AxisMap; 3],
    fill: Fill,
    matrices: usize,
    /// Of each matrix of the result.
    rows: usize,
    taps: usize,
    groups: usize,
    /// The terms that one tap adds to a sum.
    depth: usize,
    /// The columns of one group.
    width: usize,
    epilogue_bytes: usize,
}

/// Some sums of one matrix. The sum for a row and a column is at `row * stride + column`, counting
/// from the tile's first.
struct Tile<'a, T> {
    left: &'a Factor<'a>,
    right: &'a Factor<'a>,
    matrix: usize,
    /// The image, and the position in it, of each row.
    positions: &'a [[usize; 4]],
    columns: Range<usize>,
    sums: &'a mut [T],
    stride: usize,
}

impl Direct {
    /// The row of the left factor under a tap, or `None` in the padding.
    fn source(&self, [image, position @ ..]: [usize; 4], tap: [usize; 3]) -> Option<usize> {
        let mut row = image;
        for ((axis, at), tap) in self.axes.iter().zip(position).zip(tap) {
            let (at, len) = if self.is_input_grad {
                let offset = usize::try_from(at.cast_signed() - axis.position(0, tap)).ok()?;
                (offset.is_multiple_of(axis.stride).then(|| offset / axis.stride)?, axis.output)
            } else {
                (usize::try_from(axis.position(at, tap)).ok()?, axis.input)
            };
            row = row * len + (at < len).then_some(at)?;
        }
        Some(row)
    }

    fn tap(&self, index: usize) -> [usize; 3] {
        unravel(index, self.axes.map(|axis| axis.taps))
    }

    /// Hands each tile to `multiply`, as zeros, and then to the epilogue.
    fn for_each_tile<T: Number>(
        &self,
        factors: [&[u8]; 2],
        epilogue: BoundEpilogue,
        scratch: &mut [u8],
        multiply: fn(&Self, Tile<T>),
    ) {
        let left = &Factor::new(&self.factors[0], None, factors[0]);
        let right = &Factor::new(&self.factors[1], self.encoded, factors[1]);
        let [z, y, x] =
            self.axes.map(|axis| if self.is_input_grad { axis.input } else { axis.output });
        let (blocks, all_columns) = (self.rows.div_ceil(MR), self.groups * self.width);
        for index in 0..self.matrices * blocks {
            let (matrix, rows) = (index / blocks, block(index % blocks, MR, self.rows));
            let mut positions = [[0; 4]; MR];
            for (position, row) in positions.iter_mut().zip(rows.clone()) {
                *position = unravel(row, [self.rows, z, y, x]);
            }
            let positions = &positions[..rows.len()];
            let rows = matrix * self.rows + rows.start..matrix * self.rows + rows.end;
            for columns in (0..all_columns.div_ceil(NR)).map(|at| block(at, NR, all_columns)) {
                let (sums, stride) = (&mut [T::default(); MR * NR], columns.len());
                let own = columns.clone();
                multiply(self, Tile { left, right, matrix, positions, columns: own, sums, stride });
                // SAFETY: each tile comes once.
                unsafe { epilogue.tile(rows.clone(), columns, T::sums(sums), stride, scratch) };
            }
        }
    }

    /// Cuts a tile where groups meet.
    fn for_each_group<T>(&self, tile: Tile<T>, multiply: fn(&Self, Tile<T>)) {
        let Range { start: first, end } = tile.columns;
        for group in first / self.width..end.div_ceil(self.width) {
            let columns = first.max(group * self.width)..end.min((group + 1) * self.width);
            let sums = &mut tile.sums[columns.start - first..];
            multiply(self, Tile { columns, sums, ..tile });
        }
    }

    fn widening<T: Number>(&self, tile: Tile<T>) {
        if self.depth == 1 && self.groups > 1 && !self.is_input_grad {
            self.depthwise(tile);
        } else {
            self.for_each_group(tile, Self::widened_group);
        }
    }

    /// Widens [`KR`] rows of the weights at a time, and adds them to every row of the tile.
    fn widened_group<T: Number>(&self, tile: Tile<T>) {
        let Tile { left, right, matrix, positions, columns, sums, stride } = tile;
        let Self { depth, width, .. } = *self;
        let (group, len) = (columns.start / width, columns.len());
        let fill = T::of_integer(self.fill.value().into());
        let (mut xs, mut weights) = ([[T::default(); KR]; MR], [[T::default(); NR]; KR]);
        let mut totals = Totals::default();
        let mut add = |xs: &[[T; KR]; MR], [a, b, c, d]: &[[T; NR]; KR]| {
            for (row, x) in xs[..positions.len()].iter().enumerate() {
                let sums = &mut sums[row * stride..][..len];
                for i in 0..len.min(NR) {
                    sums[i] = sums[i] + (x[0] * a[i] + x[1] * b[i] + (x[2] * c[i] + x[3] * d[i]));
                }
            }
            totals.count(KR, sums);
        };
        let mut slot = 0;
        for tap in 0..self.taps {
            let (mut sources, offsets) = ([None; MR], self.tap(tap));
            for (source, &position) in sources.iter_mut().zip(positions) {
                *source = self.source(position, offsets);
            }
            // Between the strides of a transposed convolution there is nothing to multiply.
            if self.is_input_grad && sources == [None; MR] {
                continue;
            }
            let slab = matrix * self.taps + tap;
            for term in 0..depth {
                let channel = group * depth + term;
                let (first, step) = if self.transposed[1] {
                    ((slab * width + columns.start % width) * right.pitch + channel, right.pitch)
                } else {
                    ((slab * depth + term) * right.pitch + columns.start, 1)
                };
                right.read(first, step, &mut weights[slot][..len]);
                for (x, source) in xs.iter_mut().zip(&sources[..positions.len()]) {
                    x[slot] = fill;
                    let Some(row) = *source else { continue };
                    let at = if self.transposed[0] {
                        (matrix * depth + term) * left.pitch + row
                    } else {
                        (matrix * self.rows + row) * left.pitch + channel
                    };
                    left.read(at, 1, &mut x[slot..=slot]);
                }
                slot = (slot + 1) % KR;
                if slot == 0 {
                    add(&xs, &weights);
                }
            }
        }
        if slot > 0 {
            weights[slot..].fill([T::default(); NR]);
            xs.iter_mut().for_each(|x| x[slot..].fill(T::default()));
            add(&xs, &weights);
        }
        totals.finish(sums);
    }

    /// Each group has one input channel, so neighbouring columns read neighbouring channels.
    fn depthwise<T: Number>(&self, tile: Tile<T>) {
        let Tile { left, right, positions, columns, sums, stride, .. } = tile;
        let channels = columns.start / self.width..columns.end.div_ceil(self.width);
        let (mut xs, mut weights) = ([T::default(); NR], [T::default(); NR]);
        let (xs, weights) = (&mut xs[..channels.len()], &mut weights[..columns.len()]);
        let mut totals = Totals::default();
        for tap in 0..self.taps {
            right.read(tap * right.pitch + columns.start, 1, weights);
            for (sums, &position) in sums.chunks_mut(stride).zip(positions) {
                match self.source(position, self.tap(tap)) {
                    Some(row) => left.read(row * left.pitch + channels.start, 1, xs),
                    None => xs.fill(T::of_integer(self.fill.value().into())),
                }
                for ((sum, &weight), column) in sums.iter_mut().zip(&*weights).zip(columns.clone())
                {
                    *sum = *sum + xs[column / self.width - channels.start] * weight;
                }
            }
            totals.count(1, sums);
        }
        totals.finish(sums);
    }

    fn counting(&self, tile: Tile<i32>) {
        self.for_each_group(tile, Self::counted_group);
    }

    /// Each bit of the input flips one word of the weights, whose columns are then counted.
    fn counted_group(&self, tile: Tile<i32>) {
        let Tile { left, right, matrix, positions, columns, sums, stride } = tile;
        let (depth, first_channel) = (self.depth, columns.start / self.width * self.depth);
        for (sums, &position) in sums.chunks_mut(stride).zip(positions) {
            let (mut counter, mut terms) = (Counter::default(), 0);
            for tap in 0..self.taps {
                let source = self.source(position, self.tap(tap));
                if source.is_none() && self.fill == Fill::Zero {
                    continue;
                }
                let mut at = (matrix * self.taps + tap) * depth * right.pitch + columns.start;
                for term in (0..depth).step_by(ROUND) {
                    let mut signs = match source {
                        Some(row) => left
                            .word((matrix * self.rows + row) * left.pitch + first_channel + term),
                        None => (self.fill.value() >> 1) as u32,
                    };
                    let mut differing = [0; ROUND];
                    for word in &mut differing[..ROUND.min(depth - term)] {
                        *word = right.word(at) ^ (signs & 1).wrapping_neg();
                        (at, signs) = (at + right.pitch, signs >> 1);
                    }
                    counter.add(differing);
                }
                terms += depth;
            }
            counter.write_sums(terms, &mut sums[..columns.len()]);
        }
    }

    fn counts(&self) -> bool {
        self.factors.iter().all(|factor| factor.dtype == DType::Bit)
            && self.transposed == [false; 2]
            && self.depth > 1
    }
}

impl Tiled for Direct {
    fn name(&self) -> &'static str {
        if self.counts() { "portable packed in place" } else { "portable in place" }
    }

    fn scratch_bytes(&self) -> usize {
        self.epilogue_bytes
    }

    fn run(&self, factors: [&[u8]; 2], epilogue: BoundEpilogue, scratch: &mut [u8]) {
        if self.factors.iter().any(|factor| factor.dtype.is_float()) {
            self.for_each_tile::<f32>(factors, epilogue, scratch, Self::widening);
        } else {
            let multiply = if self.counts() { Self::counting } else { Self::widening };
            self.for_each_tile::<i32>(factors, epilogue, scratch, multiply);
        }
    }
}
