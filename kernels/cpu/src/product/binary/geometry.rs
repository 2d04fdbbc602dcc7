//! Which input row lies under each tap of each output row.

use core::array::from_fn;
use core::ops::Range;

use bitgrad_ir::{ConvDims, Fill};

/// A convolution's sizes. Unlike [`ConvDims`], it can also start inside its input.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub batch: usize,
    pub axes: [Reach; 3],
    pub groups: usize,
    /// The input channels of one group.
    pub group_inputs: usize,
    /// The output channels of all groups.
    pub columns: usize,
    pub fill: Fill,
}

/// Along one axis, tap `t` of output `o` reads the input at `origin + o * stride + t * dilation`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Reach {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub origin: isize,
}

/// Neighbouring outputs along the last axis.
pub(super) struct Line {
    /// The first one's place among the rows asked for.
    pub row: usize,
    pub len: usize,
    pub image: usize,
    pub start: [usize; 3],
}

/// Neighbouring outputs that have the same rectangle of a plane of the window inside the input.
pub(super) struct Run {
    pub row: usize,
    pub len: usize,
    /// The rectangle's first tap.
    pub tap: usize,
    pub height: usize,
    pub width: usize,
    /// The input row under the first output's first tap.
    pub source: usize,
}

impl Reach {
    /// Each of `len` positions sees only itself.
    fn pointwise(len: usize) -> Self {
        Self { input: len, output: len, taps: 1, stride: 1, dilation: 1, origin: 0 }
    }

    fn position(&self, output: usize, tap: usize) -> isize {
        self.origin + (output * self.stride + tap * self.dilation).cast_signed()
    }

    /// For a tap that is inside the input.
    fn source(&self, output: usize, tap: usize) -> usize {
        self.position(output, tap).cast_unsigned()
    }

    /// The taps of `output` that fall inside the input, and for how many outputs from this one on
    /// they stay the same, at least.
    #[inline]
    fn inside(&self, output: usize) -> (Range<usize>, usize) {
        let steps = |distance: isize, step: usize| {
            let distance = distance.max(0).cast_unsigned();
            if step == 1 { distance } else { distance.div_ceil(step) }
        };
        let (first, input) = (self.position(output, 0), self.input.cast_signed());
        let last = self.position(output, self.taps - 1);
        if first >= 0 && last < input {
            return (0..self.taps, steps(input - last, self.stride));
        }
        (steps(-first, self.dilation)..steps(input - first, self.dilation).min(self.taps), 1)
    }
}

impl Geometry {
    pub(super) fn of(dims: &ConvDims) -> Self {
        let mut batch = dims.batch;
        let mut axes = from_fn(|index| {
            let axis = dims.axes[index];
            Reach {
                input: dims.input[index],
                output: dims.output[index],
                taps: axis.size,
                stride: axis.stride,
                dilation: axis.dilation,
                origin: -axis.before.cast_signed(),
            }
        });
        if axes.iter().all(|axis| *axis == Reach::pointwise(axis.input)) {
            // One long line is quicker to walk than many short ones.
            (batch, axes) = (1, [1, 1, dims.output_rows()].map(Reach::pointwise));
        }
        let (groups, columns, fill) = (dims.groups, dims.out_channels, dims.fill);
        Self { batch, axes, groups, group_inputs: dims.in_channels / groups, columns, fill }
    }

    pub(super) fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.taps).product()
    }

    pub(super) fn depth(&self) -> usize {
        self.taps() * self.group_inputs
    }

    pub(super) fn input_rows(&self) -> usize {
        self.axes.iter().fold(self.batch, |rows, axis| rows * axis.input)
    }

    pub(super) fn rows(&self) -> usize {
        self.axes.iter().fold(self.batch, |rows, axis| rows * axis.output)
    }

    pub(super) fn has_padding(&self) -> bool {
        let is_padded = |axis: &Reach, output| axis.inside(output).0 != (0..axis.taps);
        self.axes.iter().any(|axis| is_padded(axis, 0) || is_padded(axis, axis.output - 1))
    }

    #[inline]
    pub(super) fn lines(&self, rows: Range<usize>) -> impl Iterator<Item = Line> {
        let [depth, height, width] = self.axes.map(|axis| axis.output);
        let (line, mut x) = (rows.start / width, rows.start % width);
        let (plane, mut y) = (line / height, line % height);
        let (mut image, mut z, mut row) = (plane / depth, plane % depth, 0);
        core::iter::from_fn(move || {
            let len = (width - x).min(rows.len() - row);
            let line = Line { row, len, image, start: [z, y, x] };
            (row, x, y) = (row + len, 0, y + 1);
            if y == height {
                (y, z) = (0, z + 1);
            }
            if z == depth {
                (z, image) = (0, image + 1);
            }
            (len > 0).then_some(line)
        })
    }

    /// Visits every tap of `rows` that is not in the padding.
    #[inline(always)]
    pub(super) fn for_each_run(&self, rows: Range<usize>, mut visit: impl FnMut(Run)) {
        let [outer, middle, inner] = &self.axes;
        for Line { mut row, len, image, start: [z, y, mut x] } in self.lines(rows) {
            let (taps_z, taps_y, end) = (outer.inside(z).0, middle.inside(y).0, x + len);
            while x < end {
                let (taps_x, len) = inner.inside(x);
                let (len, height, width) = (len.min(end - x), taps_y.len(), taps_x.len());
                for tap_z in taps_z.clone().filter(|_| height > 0 && width > 0) {
                    let plane = image * outer.input + outer.source(z, tap_z);
                    let line = plane * middle.input + middle.source(y, taps_y.start);
                    let source = line * inner.input + inner.source(x, taps_x.start);
                    let tap = (tap_z * middle.taps + taps_y.start) * inner.taps + taps_x.start;
                    visit(Run { row, len, tap, height, width, source });
                }
                (row, x) = (row + len, x + len);
            }
        }
    }
}
