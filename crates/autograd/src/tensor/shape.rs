//! Ops that rearrange elements.

use std::borrow::Borrow;

use bitgrad_ir::{MAX_OPERANDS, Op, Program, Shape};

use super::promotion::apply_promoted;
use crate::apply::{apply, fail};
use crate::{Axes, Axis, Error, ErrorKind, Operand, Tensor};

impl Tensor {
    /// The same elements in another shape.
    #[must_use]
    #[track_caller]
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Self {
        let shape = or_fail!(self, "reshape", Shape::new(shape.as_ref()));
        if shape == self.ty.shape {
            return self.clone();
        }
        apply(Op::Reshape(shape), &[self])
    }

    /// Merges `from` and all later axes into one. `flatten(1)` keeps the batch axis.
    #[must_use]
    #[track_caller]
    pub fn flatten(&self, from: impl Axis) -> Self {
        let (kept, merged) =
            self.dims().split_at(or_fail!(self, "flatten", from.resolve(self.rank())));
        self.reshape([kept, &[merged.iter().product()]].concat())
    }

    /// Inserts an axis of size 1, which becomes `axis` of the result.
    #[must_use]
    #[track_caller]
    pub fn unsqueeze(&self, axis: impl Axis) -> Self {
        let (front, back) =
            self.dims().split_at(or_fail!(self, "unsqueeze", axis.resolve(self.rank() + 1)));
        self.reshape([front, &[1], back].concat())
    }

    /// Removes an axis of size 1.
    #[must_use]
    #[track_caller]
    pub fn squeeze(&self, axis: impl Axis) -> Self {
        let axis = or_fail!(self, "squeeze", axis.resolve(self.rank()));
        if self.dims()[axis] != 1 {
            let message = format!("squeeze: axis {axis} of {} does not have size 1", self.ty.shape);
            return fail(&[self], Error::new(ErrorKind::Shape, message));
        }
        self.reshape([&self.dims()[..axis], &self.dims()[axis + 1..]].concat())
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]` of this tensor.
    #[must_use]
    #[track_caller]
    pub fn permute(&self, order: impl Axes) -> Self {
        let order = or_fail!(self, "permute", order.list(self.rank()));
        if order.iter().copied().eq(0..self.rank()) {
            self.clone()
        } else {
            apply(Op::Permute(order), &[self])
        }
    }

    /// Swaps two axes.
    #[must_use]
    #[track_caller]
    pub fn transpose(&self, first: impl Axis, second: impl Axis) -> Self {
        let mut order: Vec<usize> = (0..self.rank()).collect();
        let first = or_fail!(self, "transpose", first.resolve(self.rank()));
        order.swap(first, or_fail!(self, "transpose", second.resolve(self.rank())));
        self.permute(order)
    }

    /// Repeats along new leading axes and along axes of size 1.
    #[must_use]
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl AsRef<[usize]>) -> Self {
        let shape = or_fail!(self, "broadcast", Shape::new(shape.as_ref()));
        if shape == self.ty.shape {
            self.clone()
        } else {
            apply(Op::Map { shape, program: Program::copy() }, &[self])
        }
    }

    /// Repeats each position along an axis in place: `[a, b]` twice is `[a, a, b, b]`.
    #[must_use]
    #[track_caller]
    pub fn repeat(&self, axis: impl Axis, times: usize) -> Self {
        let axis = or_fail!(self, "repeat", axis.resolve(self.rank()));
        let result = or_fail!(
            self,
            "repeat",
            self.ty.shape.with(axis, self.dims()[axis].saturating_mul(times))
        );
        let (front, back) = self.dims().split_at(axis + 1);
        self.unsqueeze(axis + 1).broadcast_to([front, &[times], back].concat()).reshape(&*result)
    }

    /// Adds `before` and `after` positions of one value along an axis.
    #[must_use]
    #[track_caller]
    pub fn pad(&self, axis: impl Axis, before: usize, after: usize, value: impl Operand) -> Self {
        let axis = or_fail!(self, "pad", axis.resolve(self.rank()));
        if before == 0 && after == 0 {
            return self.clone();
        }
        let size = self.dims()[axis].saturating_add(before).saturating_add(after);
        let value = self.element(value.into_argument());
        apply(Op::Pad { axis, start: before, step: 1, size }, &[self, &value])
    }

    /// Joins tensors along an axis that they have.
    ///
    /// # Panics
    /// If there are none.
    #[track_caller]
    pub fn concat(parts: &[impl Borrow<Self>], axis: impl Axis) -> Self {
        let parts: Vec<&Self> = parts.iter().map(Borrow::borrow).collect();
        let Some(&first) = parts.first() else {
            return fail(&[], Error::new(ErrorKind::Shape, "concat: there is nothing to join"));
        };
        let axis = or_fail!(first, "concat", axis.resolve(first.rank()));
        if parts.len() == 1 {
            return first.clone();
        }
        if parts.len() <= MAX_OPERANDS {
            return apply_promoted(Op::Concat(axis), &parts);
        }
        let mut joined = Vec::new();
        for chunk in parts.chunks(MAX_OPERANDS) {
            joined.push(if chunk.len() == 1 {
                chunk[0].clone()
            } else {
                apply_promoted(Op::Concat(axis), chunk)
            });
        }
        Self::concat(&joined, axis)
    }

    /// Joins tensors of one shape along a new axis.
    ///
    /// # Panics
    /// If there are none.
    #[track_caller]
    pub fn stack(parts: &[impl Borrow<Self>], axis: impl Axis) -> Self {
        let mut layers = Vec::new();
        for part in parts {
            layers.push(part.borrow().unsqueeze(axis));
        }
        Self::concat(&layers, axis)
    }
}
