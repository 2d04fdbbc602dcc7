//! Where each tap of each window falls, and the polyphase form of a strided transposed convolution.

use core::ops::Range;

use super::Axis;

/// A window's index map along one axis: tap `t` of output `o` reads the input at
/// `origin + o * stride + t * dilation`. Whatever lies outside `0..input` is padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "described above")]
pub struct AxisMap {
    /// The length of the input.
    pub input: usize,
    /// The length of the output.
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub origin: isize,
}

impl AxisMap {
    /// Of an axis between these lengths.
    #[inline]
    pub fn new(axis: Axis, input: usize, output: usize) -> Self {
        let Axis { size: taps, stride, dilation, before, .. } = axis;
        Self { input, output, taps, stride, dilation, origin: -before.cast_signed() }
    }

    /// The input position under a tap, which may be in the padding.
    #[inline]
    pub fn position(&self, output: usize, tap: usize) -> isize {
        self.origin + (output * self.stride + tap * self.dilation).cast_signed()
    }

    /// The length of the input under `count` neighbouring windows, padding included.
    #[inline]
    pub fn span(&self, count: usize) -> usize {
        (count - 1) * self.stride + (self.taps - 1) * self.dilation + 1
    }

    /// The taps of `output` that are not in the padding, and for how many outputs from this one on
    /// they stay the same, at least.
    #[inline]
    pub fn taps_inside(&self, output: usize) -> (Range<usize>, usize) {
        let (first, input) = (self.position(output, 0), self.input.cast_signed());
        let last = self.position(output, self.taps - 1);
        if first >= 0 && last < input {
            return (0..self.taps, steps(input - last, self.stride));
        }
        (steps(-first, self.dilation)..steps(input - first, self.dilation).min(self.taps), 1)
    }

    /// Those of `outputs` whose windows hold no padding. If there are none, the range is empty, and
    /// may start anywhere.
    #[inline]
    pub fn interior(&self, outputs: Range<usize>) -> Range<usize> {
        let room = self.input.cast_signed() - self.position(0, self.taps - 1);
        let start = outputs.start.max(steps(-self.origin, self.stride));
        start..outputs.end.min(steps(room, self.stride)).max(start)
    }

    /// Whether any window holds padding.
    pub fn has_padding(&self) -> bool {
        self.interior(0..self.output).len() < self.output
    }
}

/// How many steps it takes to cover a distance: none, unless it is positive.
#[inline]
fn steps(distance: isize, step: usize) -> usize {
    let distance = distance.max(0).cast_unsigned();
    if step == 1 { distance } else { distance.div_ceil(step) }
}

/// One axis of a convolution, as [`Phase`]s that are each a plain convolution.
///
/// A forward convolution is one phase. A transposed one has a phase for each remainder of its
/// stride: positions that are equal modulo the stride are reached by the same taps, from
/// neighbouring positions of the operand. So no zero is inserted, and none is multiplied.
///
/// ```text
/// 3 taps, stride 2:   result    0      1      2      3      4
///                     phase 0   w0 y0         w0 y1         w0 y2
///                                             w2 y0         w2 y1
///                     phase 1          w1 y0         w1 y1
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Phases {
    forward: AxisMap,
    is_transposed: bool,
    /// The greatest common divisor of the stride and the dilation: taps fall only this far apart.
    common: usize,
    /// The distance between a phase's taps among those of the weights.
    tap_step: usize,
    /// Going on by this many taps, modulo `tap_step`, goes on by `common` modulo the stride.
    inverse: usize,
}

/// The result positions `first + o * period` along one axis, for the outputs `o` of `map`.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "described above")]
pub struct Phase {
    /// Over the operand. It has no taps if nothing reaches these positions, which are then zero.
    pub map: AxisMap,
    pub first: usize,
    pub period: usize,
    /// The lowest of the weights' taps that it uses.
    pub first_tap: usize,
    /// The distance between those that it uses.
    pub tap_step: usize,
    /// Whether the taps of `map` go through them backwards.
    pub is_flipped: bool,
}

impl Phase {
    /// The weights' tap for a tap of the map.
    #[inline]
    pub fn weight_tap(&self, tap: usize) -> usize {
        let tap = if self.is_flipped { self.map.taps - 1 - tap } else { tap };
        self.first_tap + tap * self.tap_step
    }
}

impl Phases {
    /// The convolution itself.
    pub fn forward(forward: AxisMap) -> Self {
        Self { forward, is_transposed: false, common: 1, tap_step: 1, inverse: 0 }
    }

    /// The transpose of a convolution, whose result has the length of that one's input.
    pub fn transposed(forward: AxisMap) -> Self {
        // Euclid's algorithm, extended: modulo the stride, `a` is `x` dilations and `b` is `y`.
        let (mut a, mut b, mut x, mut y) = (forward.stride, forward.dilation, 0_isize, 1);
        while b > 0 {
            (a, b, x, y) = (b, a % b, y, x - (a / b).cast_signed() * y);
        }
        let tap_step = forward.stride / a;
        let inverse = x.rem_euclid(tap_step.cast_signed()).cast_unsigned();
        Self { forward, is_transposed: true, common: a, tap_step, inverse }
    }

    /// The distance between neighbouring positions of a phase.
    #[inline]
    pub fn period(&self) -> usize {
        if self.is_transposed { self.forward.stride } else { 1 }
    }

    /// The length of the result.
    #[inline]
    pub fn positions(&self) -> usize {
        if self.is_transposed { self.forward.input } else { self.forward.output }
    }

    /// The phases that have any position.
    #[inline]
    pub fn count(&self) -> usize {
        self.period().min(self.positions())
    }

    /// The positions of the first phase. The others have as many, or one fewer.
    pub fn most_positions(&self) -> usize {
        self.positions().div_ceil(self.period())
    }

    /// No phase has more taps.
    pub fn most_taps(&self) -> usize {
        self.forward.taps.div_ceil(self.tap_step)
    }

    /// The phase that starts at `first`, which is below the period.
    #[inline]
    pub fn get(&self, first: usize) -> Phase {
        if self.is_transposed {
            return self.transposed_phase(first);
        }
        Phase { map: self.forward, first, period: 1, first_tap: 0, tap_step: 1, is_flipped: false }
    }

    /// Position `first + o * stride` meets tap `t` of the operand's position
    /// `o + (padded - t * dilation) / stride`, for the taps that make this a whole number.
    fn transposed_phase(&self, first: usize) -> Phase {
        let Self { forward, common, tap_step, inverse, .. } = *self;
        let AxisMap { stride, dilation, .. } = forward;
        let padded = first + forward.origin.unsigned_abs();
        let lowest = padded / common % tap_step * inverse % tap_step;
        let (first_tap, taps) = match padded.is_multiple_of(common) && lowest < forward.taps {
            true => (lowest, (forward.taps - lowest).div_ceil(tap_step)),
            false => (0, 0),
        };
        let last_tap = first_tap + taps.saturating_sub(1) * tap_step;
        let offset = padded.cast_signed() - (last_tap * dilation).cast_signed();
        let map = AxisMap {
            input: forward.output,
            output: forward.input.saturating_sub(first).div_ceil(stride),
            taps,
            stride: 1,
            dilation: dilation / common,
            origin: offset / stride.cast_signed(),
        };
        Phase { map, first, period: stride, first_tap, tap_step, is_flipped: true }
    }
}
