//! Ops that continue an axis beyond its ends: around, in a mirror, or with its edge.

use crate::apply::fail;
use crate::{Axis, Error, ErrorKind, Tensor};

impl Tensor {
    /// Moves the elements `shift` places along an axis. Those that leave one end come in at the other.
    #[must_use]
    #[track_caller]
    pub fn roll(&self, axis: impl Axis, shift: isize) -> Self {
        let axis = or_fail!(self, "roll", axis.resolve(self.rank()));
        let size = self.dims()[axis];
        let cut = match shift.checked_rem_euclid(size.cast_signed()) {
            None | Some(0) => return self.clone(),
            Some(shift) => size - shift.cast_unsigned(),
        };
        Self::concat(&[self.slice(axis, cut..), self.slice(axis, ..cut)], axis)
    }

    /// Pads an axis with its mirror image, without repeating the edge: `[a, b, c]` gets `c, b` in
    /// front. Longer margins go back and forth, as in NumPy.
    #[must_use]
    #[track_caller]
    pub fn pad_reflect(&self, axis: impl Axis, before: usize, after: usize) -> Self {
        self.pad_from_within("pad_reflect", axis, [before, after], |distance, last| {
            let phase = distance.checked_rem(2 * last).unwrap_or(0);
            phase.min(2 * last - phase)
        })
    }

    /// Pads an axis with copies of its first and its last position.
    #[must_use]
    #[track_caller]
    pub fn pad_replicate(&self, axis: impl Axis, before: usize, after: usize) -> Self {
        self.pad_from_within("pad_replicate", axis, [before, after], |_, _| 0)
    }

    /// `depth(distance, last position)` says how far inside an edge a cell that far outside it is from.
    #[track_caller]
    fn pad_from_within(
        &self,
        name: &str,
        axis: impl Axis,
        [before, after]: [usize; 2],
        depth: fn(usize, usize) -> usize,
    ) -> Self {
        let axis = or_fail!(self, "pad", axis.resolve(self.rank()));
        if before == 0 && after == 0 {
            return self.clone();
        }
        let Some(last) = self.dims()[axis].checked_sub(1) else {
            let message = format!("{name}: axis {axis} of {} is empty", self.ty.shape);
            return fail(&[self], Error::new(ErrorKind::Shape, message));
        };
        let front = self.picked(axis, before, |at| depth(before - at, last));
        let back = self.picked(axis, after, |at| last - depth(at + 1, last));
        let parts = [(before > 0).then_some(&front), Some(self), (after > 0).then_some(&back)];
        Self::concat(&parts.into_iter().flatten().collect::<Vec<_>>(), axis)
    }

    /// `len` positions along an axis, each from `source(position)`.
    #[track_caller]
    pub(super) fn picked(&self, axis: usize, len: usize, source: impl Fn(usize) -> usize) -> Self {
        if self.dims().get(axis).is_some_and(|&size| i32::try_from(size).is_err()) {
            let message = format!("{} is too long for i32 positions", self.ty.shape);
            return fail(&[self], Error::new(ErrorKind::Shape, message));
        }
        self.gather(axis, &or_fail!(self, "gather", Self::from_fn(len, |at| source(at) as i32)))
    }
}
