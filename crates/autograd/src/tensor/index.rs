//! Ops that pick elements by position. Indices are integers, and one out of range is an error.

use std::ops::{Bound, RangeBounds};

use bitgrad_ir::Op;

use crate::apply::{apply, fail};
use crate::{Axis, DType, Error, ErrorKind, Tensor};

impl Tensor {
    /// A range of positions along an axis.
    #[must_use]
    #[track_caller]
    pub fn slice(&self, axis: impl Axis, range: impl RangeBounds<usize>) -> Self {
        self.slice_by(axis, range, 1)
    }

    /// Every `step`-th position of a range along an axis.
    #[must_use]
    #[track_caller]
    pub fn slice_by(&self, axis: impl Axis, range: impl RangeBounds<usize>, step: usize) -> Self {
        let axis = or_fail!(self, "slice", axis.resolve(self.rank()));
        let size = self.dims()[axis];
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => size,
        };
        if start > end || end > size || step == 0 {
            let message = format!(
                "slice: {start}..{end} by {step} does not fit axis {axis} of {}",
                self.ty.shape
            );
            return fail(&[self], Error::new(ErrorKind::Shape, message));
        }
        let len = (end - start).div_ceil(step);
        apply(Op::Slice { axis, start, step: if len > 1 { step } else { 1 }, len }, &[self])
    }

    /// One position along an axis, which leaves the shape.
    #[must_use]
    #[track_caller]
    pub fn at(&self, axis: impl Axis, position: usize) -> Self {
        self.slice(axis, position..=position).squeeze(axis)
    }

    /// Reverses an axis.
    #[must_use]
    #[track_caller]
    pub fn flip(&self, axis: impl Axis) -> Self {
        let len = self.extent(axis);
        let positions = Self::arange(len);
        self.gather(axis, &(len as i32 - 1 - positions))
    }

    /// The positions `indices` along an axis, whose place in the shape the indices' axes take.
    /// `table.gather(0, &ids)` is an embedding lookup.
    #[must_use]
    #[track_caller]
    pub fn gather(&self, axis: impl Axis, indices: &Self) -> Self {
        let axis = or_fail!(self, "gather", axis.resolve(self.rank()));
        apply(Op::Gather { axis, batch: 0 }, &[self, &indices.as_indices()])
    }

    /// Picks along an axis with other indices for each position of the other axes, which
    /// `indices` must share. The result has the shape of `indices`.
    #[must_use]
    #[track_caller]
    pub fn take_along_axis(&self, axis: impl Axis, indices: &Self) -> Self {
        let axis = or_fail!(self, "take_along_axis", axis.resolve(self.rank()));
        if indices.ty.shape.with(axis, 0).ok() != self.ty.shape.with(axis, 0).ok() {
            let message = format!(
                "take_along_axis: the indices {} do not fit {}",
                indices.ty.shape, self.ty.shape
            );
            return fail(&[self, indices], Error::new(ErrorKind::Shape, message));
        }
        let last = self.rank() - 1;
        let operands = [&self.transpose(axis, last), &indices.as_indices().transpose(axis, last)];
        apply(Op::Gather { axis: last, batch: last }, &operands).transpose(axis, last)
    }

    /// The adjoint of [`gather`](Self::gather): adds this tensor's slices into zeros of `size`
    /// along an axis, at `indices`. Integers add up as in [`sum`](Self::sum).
    #[must_use]
    #[track_caller]
    pub fn scatter_add(&self, axis: impl Axis, indices: &Self, size: usize) -> Self {
        let axis = or_fail!(self, "scatter_add", axis.resolve(self.rank()));
        let (op, terms) = (Op::ScatterAdd { axis, batch: 0, size }, self.widened());
        let indices = &indices.as_indices();
        let sums = apply(op.clone(), &[&terms, indices]);
        sums.check_sum(&terms, |terms| apply(op.clone(), &[terms, indices]));
        self.narrowed(sums)
    }

    /// For integer labels: a new last axis of `classes`, with an `f32` 1 at each label.
    #[must_use]
    #[track_caller]
    pub fn one_hot(&self, classes: usize) -> Self {
        let (axis, ones) = (self.rank(), self.full_like(1).cast(DType::F32));
        apply(Op::ScatterAdd { axis, batch: axis, size: classes }, &[&ones, &self.as_indices()])
    }

    /// Bytes as the `i32` that the ops take. They refuse any other dtype, so a mask picks nothing.
    #[track_caller]
    fn as_indices(&self) -> Self {
        if self.dtype().is_narrow_integer() { self.detach().cast(DType::I32) } else { self.clone() }
    }
}
