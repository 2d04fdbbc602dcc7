//! The binary input, with its bits along positions instead of channels.
//!
//! What one tap sees through a run of neighbouring windows is then a run of bits. With a stride
//! along the last axis, each remainder of the position gets a plane of its own to keep it so.

use core::ops::Range;

use bitgrad_ir::{ConvDims, Fill, Phases, WORD_BITS};

use crate::Cpu;
use crate::product::float_binary::tile::{DEPTH, Tile};
use crate::product::tasks::unravel;
use crate::scratch::Carver;

/// About the `u64`s that one task lays out.
const TASK_LEN: usize = 2048;

/// The layout `[block of 64 places, channel]`. Places count through planes, lines and columns.
pub(super) struct Planes {
    dims: ConvDims,
    planes: usize,
    /// The input's lines along its last axis, and the columns of each within one plane.
    lines: usize,
    columns: usize,
    /// Rounded up to whole words.
    channels: usize,
}

impl Planes {
    pub fn new(dims: ConvDims) -> Self {
        let phases = Phases::transposed(dims.maps()[2]);
        let (lines, channels) =
            (dims.input_rows() / dims.input[2], dims.in_channels.next_multiple_of(WORD_BITS));
        Self { dims, planes: phases.count(), lines, columns: phases.most_positions(), channels }
    }

    fn blocks(&self) -> usize {
        (self.planes * self.lines * self.columns).div_ceil(DEPTH)
    }

    pub fn len(&self) -> usize {
        self.blocks() * self.channels
    }

    /// About how many runs the windows of a pass make. Lines join if no place lies between them.
    pub fn runs(&self) -> usize {
        let ConvDims { output, .. } = self.dims;
        let joins = self.columns == output[2] && self.lines * output[2] == self.dims.output_rows();
        if joins { 1 } else { (DEPTH / output[2] + 1).min(DEPTH) }
    }

    pub fn lay_out(&self, cpu: Cpu, x: &[u32], bits: &mut [u64]) {
        let (tile, row_words) = (Tile::new(cpu), self.channels / WORD_BITS);
        let (width, stride) = (self.dims.input[2], self.dims.axes[2].stride);
        let task_blocks = TASK_LEN.div_ceil(self.channels);
        cpu.for_chunks(bits, task_blocks * self.channels, &|start, bits| {
            let sizes = [self.planes, self.lines, self.columns];
            let [mut plane, mut line, mut column] = unravel(start / self.channels * DEPTH, sizes);
            for bits in bits.chunks_exact_mut(self.channels) {
                let starts: [usize; DEPTH] = core::array::from_fn(|_| {
                    // Places that stand for no position are never read.
                    let row = line * width + (column * stride + plane).min(width - 1);
                    column += 1;
                    if column == self.columns {
                        (column, line) = (0, line + 1);
                        if line == self.lines {
                            (line, plane) = (0, plane + 1);
                        }
                    }
                    row * row_words
                });
                for (word, bits) in bits.as_chunks_mut().0.iter_mut().enumerate() {
                    tile.transpose_signs(
                        &core::array::from_fn(|place| x[starts[place] + word]),
                        bits,
                    );
                }
            }
        });
    }
}

/// Windows whose places follow one another: window `i` lies at `origin + i`.
#[derive(Clone, Copy, Default)]
struct Run {
    windows: u64,
    origin: usize,
}

/// The windows of one pass. Places wrap: only those inside the input mean anything.
pub(super) struct Windows<'a> {
    planes: &'a Planes,
    runs: [Run; DEPTH],
    run_count: usize,
    /// For each axis and each tap along it, a bit for every window whose tap is in the padding.
    outside: [&'a mut [u64]; 3],
}

impl<'a> Windows<'a> {
    pub fn new<'s: 'a>(planes: &'a Planes, carver: &mut Carver<'s>) -> Self {
        let outside = planes.dims.axes.map(|axis| carver.take(axis.size));
        Self { planes, runs: [Run::default(); DEPTH], run_count: 0, outside }
    }

    /// Moves to the windows of these output rows, one line of the output at a time.
    pub fn place(&mut self, rows: Range<usize>) {
        let ConvDims { batch, input, output: [depth, height, width], axes, .. } = self.planes.dims;
        let [mut image, mut z, mut y, mut x] = unravel(rows.start, [batch, depth, height, width]);
        self.outside.iter_mut().for_each(|taps| taps.fill(0));
        self.run_count = 0;
        let mut done = 0;
        while done < rows.len() {
            let len = (width - x).min(rows.len() - done);
            let windows = ones(done, len);
            let mut line = image;
            for (index, position) in [z, y].into_iter().enumerate() {
                let (axis, size) = (axes[index], input[index]);
                line = line
                    .wrapping_mul(size)
                    .wrapping_add(position * axis.stride)
                    .wrapping_sub(axis.before);
                for (tap, outside) in self.outside[index].iter_mut().enumerate() {
                    *outside |=
                        if axis.source(position, tap, size).is_none() { windows } else { 0 };
                }
            }
            for (tap, outside) in self.outside[2].iter_mut().enumerate() {
                let misses = |&step: &usize| axes[2].source(x + step, tap, input[2]).is_none();
                let front = (0..len).take_while(misses).count();
                let back = (front..len).rev().take_while(misses).count();
                *outside |= ones(done, front) | ones(done + len - back, back);
            }

            let origin = line.wrapping_mul(self.planes.columns).wrapping_add(x).wrapping_sub(done);
            match self.runs[..self.run_count].last_mut() {
                Some(run) if run.origin == origin => run.windows |= windows,
                _ => {
                    self.runs[self.run_count] = Run { windows, origin };
                    self.run_count += 1;
                }
            }
            (done, x, y) = (done + len, 0, y + 1);
            if y == height {
                (y, z, image) = if z + 1 == depth { (0, 0, image + 1) } else { (0, z + 1, image) };
            }
        }
    }

    /// Fills `signs` with what a tap sees of the channels from `first` on, taking a zero for +1.
    /// Returns the windows in which the tap is in the padding.
    pub fn read(
        &self,
        tile: Tile,
        bits: &[u64],
        tap: usize,
        first: usize,
        signs: &mut [u64],
    ) -> u64 {
        let Planes { dims: ConvDims { input, axes, fill, .. }, lines, columns, channels, .. } =
            *self.planes;
        let [z, y, x] = unravel(tap, axes.map(|axis| axis.size));
        let outside = self.outside[0][z] | self.outside[1][y] | self.outside[2][x];
        let (shift, stride) =
            ((x * axes[2].dilation) as isize - axes[2].before as isize, axes[2].stride as isize);
        let line = (shift.rem_euclid(stride) as usize)
            .wrapping_mul(lines)
            .wrapping_add((z * axes[0].dilation).wrapping_mul(input[1]))
            .wrapping_add(y * axes[1].dilation);
        let offset = line.wrapping_mul(columns).wrapping_add_signed(shift.div_euclid(stride));

        signs.fill(if fill == Fill::MinusOne { outside } else { 0 });
        let last = self.planes.blocks() - 1;
        for run in &self.runs[..self.run_count] {
            let place = run.origin.wrapping_add(offset);
            // A block beyond either end holds only places that are masked out.
            let block = |place: usize| &bits[(place / DEPTH).min(last) * channels + first..];
            let blocks = [block(place), block(place.wrapping_add(DEPTH))];
            tile.splice_signs(blocks, (place % DEPTH) as u32, run.windows & !outside, signs);
        }
        outside
    }
}

/// `len` set bits from `start`.
fn ones(start: usize, len: usize) -> u64 {
    (((1_u128 << len) - 1) << start) as u64
}
