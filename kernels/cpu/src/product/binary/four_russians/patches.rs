//! Which patches are gathered. Windows one above another share all lines but one, so where a line
//! is whole blocks, a patch is a single line and serves each window that holds it.
//!
//! ```text
//!   patches of one line            output row r takes
//!   r             [ a b c ]        blocks of the top taps from patch r,
//!   r + step      [ d e f ]        of the middle ones from r + step,
//!   r + 2 step    [ g h i ]        and of the bottom ones from r + 2 step
//! ```

use core::ops::Range;

use bitgrad_ir::WORD_BITS;

use super::super::problem::OutputLine;
use super::{ConvProblem, KC};

/// Each task gathers the patches below its last row again.
const MAX_OVERLAP: usize = 1024;

#[derive(Clone, Copy)]
pub(super) struct Patches {
    /// The convolution whose im2col matrix they are.
    pub problem: ConvProblem,
    /// How many make a window, and how far apart they lie.
    pub parts: usize,
    pub step: usize,
    /// The output rows of an image, or of all images if nothing lies between them.
    image_rows: usize,
}

impl Patches {
    pub fn new(problem: &ConvProblem) -> Self {
        let [outer, vertical, horizontal] = problem.axes;
        let (image_rows, span) = (vertical.output * horizontal.output, vertical.span(1));
        let is_shared = outer.taps == 1
            && vertical.stride == 1
            && (horizontal.taps * problem.group_inputs).is_multiple_of(KC)
            && span > 1
            && span - 1 <= vertical.output.min(MAX_OVERLAP / horizontal.output);
        if !is_shared {
            return Self { problem: *problem, parts: 1, step: 0, image_rows: problem.rows() };
        }
        let mut line = *problem;
        (line.axes[1].taps, line.axes[1].output) = (1, vertical.output + span - 1);
        let step = vertical.dilation * horizontal.output;
        Self { problem: line, parts: vertical.taps, step, image_rows }
    }

    /// Of one patch.
    pub fn blocks(&self) -> usize {
        self.problem.depth().div_ceil(KC)
    }

    /// The words from one patch to the next, if they can be read from a padded line of the input.
    pub fn step_in_line(&self) -> Option<usize> {
        let ConvProblem { axes: [outer, _, horizontal], group_inputs, .. } = self.problem;
        let lies_in_line = self.parts > 1
            && !outer.has_padding()
            && group_inputs.is_multiple_of(WORD_BITS)
            && horizontal.dilation == 1
            && horizontal.stride <= horizontal.taps;
        lies_in_line.then_some(horizontal.stride * group_inputs / WORD_BITS)
    }

    /// Copies the input under some patches that have a [step in a line](Patches::step_in_line), with
    /// +1 in the padding.
    pub fn pad_line(&self, x: &[u32], line: &OutputLine, padded: &mut [u32]) {
        let ([outer, vertical, horizontal], [z, y, place]) = (&self.problem.axes, line.start);
        let (words, span) = (self.problem.group_inputs / WORD_BITS, horizontal.span(line.len));
        let (y, first) = (vertical.position(y, 0).cast_unsigned(), horizontal.position(place, 0));
        let [start, end] = [0, horizontal.input.cast_signed()]
            .map(|edge| (edge - first).clamp(0, span.cast_signed()).cast_unsigned());
        padded[..span * words].fill(0);
        if y < vertical.input && start < end {
            let plane = line.image * outer.input + outer.position(z, 0).cast_unsigned();
            let pixel =
                (plane * vertical.input + y) * horizontal.input + first.max(0).cast_unsigned();
            let inside = &mut padded[start * words..end * words];
            inside.copy_from_slice(&x[pixel * words..][..inside.len()]);
        }
    }

    fn overlap(&self) -> usize {
        (self.parts - 1) * self.step
    }

    fn first_of(&self, row: usize) -> usize {
        row + row / self.image_rows * self.overlap()
    }

    /// Those that these output rows take.
    pub fn of(&self, rows: &Range<usize>) -> Range<usize> {
        self.first_of(rows.start)..self.first_of(rows.end - 1) + self.overlap() + 1
    }

    /// An even number that [`Patches::of`] never exceeds for so many rows.
    pub fn most(&self, rows: usize) -> usize {
        let images = (rows - 1).div_ceil(self.image_rows) + 1;
        let images = images.min(self.problem.rows() / (self.image_rows + self.overlap()));
        (rows + images * self.overlap()).next_multiple_of(2)
    }

    /// Each image's run of the rows, and the run's first patch. Both count from the first of `rows`.
    pub fn runs(&self, rows: &Range<usize>) -> impl Iterator<Item = (Range<usize>, usize)> {
        let (Range { start, end }, size, overlap) = (rows.clone(), self.image_rows, self.overlap());
        (start / size..end.div_ceil(size)).enumerate().map(move |(index, image)| {
            let run = (image * size).saturating_sub(start)..end.min((image + 1) * size) - start;
            (run.clone(), run.start + index * overlap)
        })
    }
}
