//! Sorting. Equal elements keep their order, and NaN is greater than any number.

use bitgrad_ir::Op;

use crate::apply::apply;
use crate::{Axis, Tensor};

impl Tensor {
    /// The elements along an axis, least first and NaN last. Each takes its gradient with it.
    #[must_use]
    #[track_caller]
    pub fn sort(&self, axis: impl Axis) -> Self {
        self.take_along_axis(axis, &self.argsort(axis))
    }

    /// The elements along an axis, NaN first and then the greatest.
    #[must_use]
    #[track_caller]
    pub fn sort_descending(&self, axis: impl Axis) -> Self {
        self.take_along_axis(axis, &self.argsort_descending(axis))
    }

    /// The `i32` positions from which [`sort`](Self::sort) takes. Equal elements keep their order.
    #[must_use]
    #[track_caller]
    pub fn argsort(&self, axis: impl Axis) -> Self {
        self.sorted_positions(axis, false, None)
    }

    /// The `i32` positions from which [`sort_descending`](Self::sort_descending) takes. Equal
    /// elements keep their order.
    #[must_use]
    #[track_caller]
    pub fn argsort_descending(&self, axis: impl Axis) -> Self {
        self.sorted_positions(axis, true, None)
    }

    /// The `k` greatest elements along an axis, greatest first, and their `i32` positions. Of equal
    /// ones the first wins, and NaN beats any number.
    ///
    /// ```
    /// # use bitgrad_autograd::*;
    /// let (scores, classes) = Tensor::from([0.1, 0.7, 0.2]).topk(-1, 2);
    /// assert_eq!((scores.to_vec::<f32>(), classes.to_vec::<i32>()), (vec![0.7, 0.2], vec![1, 2]));
    /// ```
    #[must_use]
    #[track_caller]
    pub fn topk(&self, axis: impl Axis, k: usize) -> (Self, Self) {
        let positions = self.sorted_positions(axis, true, Some(k));
        (self.take_along_axis(axis, &positions), positions)
    }

    #[track_caller]
    fn sorted_positions(&self, axis: impl Axis, descending: bool, count: Option<usize>) -> Self {
        let axis = or_fail!(self, "sort", axis.resolve(self.rank()));
        let (last, count) = (self.rank() - 1, count.unwrap_or(self.dims()[axis]));
        let rows = self.untaped().transpose(axis, last).widened();
        apply(Op::ArgSort { descending, count }, &[&rows]).transpose(axis, last)
    }
}
