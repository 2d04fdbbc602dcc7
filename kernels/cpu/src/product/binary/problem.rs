//! A convolution as a GEMM: its sizes, and which input row lies under each tap of each output row.

use core::ops::Range;

use bitgrad_ir::{AxisMap, ConvDims, Fill};

/// A forward convolution, or one phase of a transposed one. Its GEMM has `rows()` for M, `columns`
/// for N and `depth()` for K.
#[derive(Clone, Copy)]
pub(super) struct ConvProblem {
    pub batch: usize,
    pub axes: [AxisMap; 3],
    pub groups: usize,
    /// The input channels of one group.
    pub group_inputs: usize,
    /// The output channels of all groups.
    pub columns: usize,
    pub fill: Fill,
}

/// Neighbouring outputs along the last axis.
pub(super) struct OutputLine {
    /// The first one's place among the rows asked for.
    pub row: usize,
    pub len: usize,
    pub image: usize,
    pub start: [usize; 3],
}

/// Neighbouring outputs that have the same rectangle of a plane of the window inside the input.
pub(super) struct TapRun {
    pub row: usize,
    pub len: usize,
    /// The rectangle's first tap.
    pub tap: usize,
    pub height: usize,
    pub width: usize,
    /// The input row under the first output's first tap.
    pub source: usize,
}

impl ConvProblem {
    pub(super) fn forward(dims: &ConvDims) -> Self {
        let ConvDims { batch, groups, out_channels: columns, fill, .. } = *dims;
        let [group_inputs, _] = dims.group_channels();
        Self { batch, axes: dims.maps(), groups, group_inputs, columns, fill }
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
        self.axes.iter().any(AxisMap::has_padding)
    }

    #[inline]
    pub(super) fn lines(&self, rows: Range<usize>) -> impl Iterator<Item = OutputLine> {
        let [depth, height, width] = self.axes.map(|axis| axis.output);
        let (line, mut x) = (rows.start / width, rows.start % width);
        let (plane, mut y) = (line / height, line % height);
        let (mut image, mut z, mut row) = (plane / depth, plane % depth, 0);
        core::iter::from_fn(move || {
            let len = (width - x).min(rows.len() - row);
            let line = OutputLine { row, len, image, start: [z, y, x] };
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
    pub(super) fn for_each_run(&self, rows: Range<usize>, mut visit: impl FnMut(TapRun)) {
        let [outer, middle, inner] = &self.axes;
        for OutputLine { mut row, len, image, start: [z, y, mut x] } in self.lines(rows) {
            let (taps_z, taps_y, end) = (outer.taps_inside(z).0, middle.taps_inside(y).0, x + len);
            while x < end {
                let (taps_x, len) = inner.taps_inside(x);
                let (len, height, width) = (len.min(end - x), taps_y.len(), taps_x.len());
                for tap_z in taps_z.clone().filter(|_| height > 0 && width > 0) {
                    let plane = image * outer.input + outer.position(z, tap_z) as usize;
                    let line = plane * middle.input + middle.position(y, taps_y.start) as usize;
                    let source = line * inner.input + inner.position(x, taps_x.start) as usize;
                    let tap = (tap_z * middle.taps + taps_y.start) * inner.taps + taps_x.start;
                    visit(TapRun { row, len, tap, height, width, source });
                }
                (row, x) = (row + len, x + len);
            }
        }
    }
}
