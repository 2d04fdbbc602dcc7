//! Packs the binary input, with its bits along positions instead of channels.
//!
//! What one tap sees through a run of neighbouring windows is then a run of bits. With a stride
//! along the last axis, each remainder of the position is stored apart, as a phase, to keep it so.

use core::ops::Range;

use bitgrad_ir::{ConvDims, Fill, Phases, WORD_BITS};

use crate::Cpu;
use crate::product::float_binary::microkernel::{KC, LutKernels};
use crate::product::tasks::unravel;
use crate::scratch::Carver;

/// About the `u64`s that one task packs.
const TASK_LEN: usize = 2048;

/// The layout `[block of 64 places, channel]`. Places count through phases, lines and columns.
pub(super) struct PackedInput {
    dims: ConvDims,
    phases: usize,
    /// The input's lines along its last axis, and the columns of each within one phase.
    lines: usize,
    columns: usize,
    /// Rounded up to whole words.
    channels: usize,
}

impl PackedInput {
    pub fn new(dims: ConvDims) -> Self {
        let phases = Phases::transposed(dims.maps()[2]);
        let (lines, channels) =
            (dims.input_rows() / dims.input[2], dims.in_channels.next_multiple_of(WORD_BITS));
        Self { dims, phases: phases.count(), lines, columns: phases.most_positions(), channels }
    }

    fn blocks(&self) -> usize {
        (self.phases * self.lines * self.columns).div_ceil(KC)
    }

    pub fn len(&self) -> usize {
        self.blocks() * self.channels
    }

    /// About how many runs the windows of a K block make. Lines join if no place lies between them.
    pub fn runs(&self) -> usize {
        let ConvDims { output, .. } = self.dims;
        let joins = self.columns == output[2] && self.lines * output[2] == self.dims.output_rows();
        if joins { 1 } else { (KC / output[2] + 1).min(KC) }
    }

    pub fn pack(&self, cpu: Cpu, x: &[u32], bits: &mut [u64]) {
        let (kernels, row_words) = (LutKernels::new(cpu), self.channels / WORD_BITS);
        let (width, stride) = (self.dims.input[2], self.dims.axes[2].stride);
        let task_blocks = TASK_LEN.div_ceil(self.channels);
        cpu.for_chunks(bits, task_blocks * self.channels, &|start, bits| {
            let sizes = [self.phases, self.lines, self.columns];
            let [mut phase, mut line, mut column] = unravel(start / self.channels * KC, sizes);
            for bits in bits.chunks_exact_mut(self.channels) {
                let starts: [usize; KC] = core::array::from_fn(|_| {
                    // Places that stand for no position are never read.
                    let row = line * width + (column * stride + phase).min(width - 1);
                    column += 1;
                    if column == self.columns {
                        (column, line) = (0, line + 1);
                        if line == self.lines {
                            (line, phase) = (0, phase + 1);
                        }
                    }
                    row * row_words
                });
                for (word, bits) in bits.as_chunks_mut().0.iter_mut().enumerate() {
                    kernels.transpose_signs(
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
struct WindowRun {
    windows: u64,
    origin: usize,
}

/// The windows of one K block. Places wrap: only those inside the input mean anything.
pub(super) struct BlockWindows<'a> {
    packed: &'a PackedInput,
    runs: [WindowRun; KC],
    run_count: usize,
    /// For each axis and each tap along it, a bit for every window whose tap is in the padding.
    outside: [&'a mut [u64]; 3],
}

impl<'a> BlockWindows<'a> {
    pub fn new<'s: 'a>(packed: &'a PackedInput, carver: &mut Carver<'s>) -> Self {
        let outside = packed.dims.axes.map(|axis| carver.take(axis.size));
        Self { packed, runs: [WindowRun::default(); KC], run_count: 0, outside }
    }

    /// Moves to the windows of these output rows, one line of the output at a time.
    pub fn place(&mut self, rows: Range<usize>) {
        let ConvDims { batch, input, output: [depth, height, width], axes, .. } = self.packed.dims;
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

            let origin = line.wrapping_mul(self.packed.columns).wrapping_add(x).wrapping_sub(done);
            match self.runs[..self.run_count].last_mut() {
                Some(run) if run.origin == origin => run.windows |= windows,
                _ => {
                    self.runs[self.run_count] = WindowRun { windows, origin };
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
        kernels: LutKernels,
        bits: &[u64],
        tap: usize,
        first: usize,
        signs: &mut [u64],
    ) -> u64 {
        let PackedInput {
            dims: ConvDims { input, axes, fill, .. }, lines, columns, channels, ..
        } = *self.packed;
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
        let last = self.packed.blocks() - 1;
        for run in &self.runs[..self.run_count] {
            let place = run.origin.wrapping_add(offset);
            // A block beyond either end holds only places that are masked out.
            let block = |place: usize| &bits[(place / KC).min(last) * channels + first..];
            let blocks = [block(place), block(place.wrapping_add(KC))];
            kernels.splice_signs(blocks, (place % KC) as u32, run.windows & !outside, signs);
        }
        outside
    }
}

/// `len` set bits from `start`.
fn ones(start: usize, len: usize) -> u64 {
    (((1_u128 << len) - 1) << start) as u64
}
