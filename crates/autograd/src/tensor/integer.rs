//! Integer results never wrap.
//!
//! The kernels wrap, as hardware does. Where [`Bounds`](super::Bounds) cannot rule that out, the op
//! runs in `f32` too: rounding moves that estimate by little, and wrapping by a multiple of 2^32.

use bitgrad_ir::{Binary, Op, Requirement};

use super::arguments::Argument;
use super::{Content, promotion};
use crate::apply::{apply, fail};
use crate::{DType, Error, ErrorKind, Operand, Tensor};

const HALF_A_WRAP: f64 = (1u64 << 31) as f64;

/// While a sum's terms have magnitudes that add up to less, its estimate is good to 2^30.
const MOST_CANCELLATION: f64 = (1u64 << 46) as f64;

impl Tensor {
    /// The `i32` quotient of integers, rounded down, as `//` in Python. A divisor of 0 is an error.
    ///
    /// ```
    /// # use bitgrad_autograd::*;
    /// let x = Tensor::from([7, -7]);
    /// assert_eq!(x.floor_divide(2).to_vec::<i32>(), [3, -4]);
    /// assert_eq!((x / 2).to_vec::<f32>(), [3.5, -3.5]);
    /// ```
    #[must_use]
    #[track_caller]
    pub fn floor_divide(&self, divisor: impl Operand) -> Self {
        let (dividend, divisor) = (Argument::Tensor(self.clone()), divisor.into_argument());
        let dtype = promotion::of_choice(&dividend, &divisor);
        if dtype.is_float() {
            let message =
                format!("floor_divide takes integers, not {dtype}; use `(a / b).floor()`");
            return fail(&[self], Error::new(ErrorKind::DType, message));
        }
        let (a, b) = (self.promoted(dividend, DType::I32), self.promoted(divisor, DType::I32));
        let truncated = a.wrapping(Binary::Div, &b);
        if truncated.may_have_wrapped() {
            truncated.full_like(&b).equal(0).refuse(Requirement::NonZeroDivisor);
            truncated.check_against(&(&a / &b));
        }
        let rest = a.wrapping(Binary::Sub, &truncated.wrapping(Binary::Mul, &b));
        let was_rounded_up = rest.not_equal(0) & rest.less(0).not_equal(b.less(0));
        truncated.wrapping(Binary::Sub, &was_rounded_up.cast(DType::I32))
    }

    /// Whether these are integers that may have wrapped in the op that just made them.
    pub(super) fn may_have_wrapped(&self) -> bool {
        let has_failed = matches!(self.content, Content::Poisoned);
        self.dtype() == DType::I32 && !self.bounds.fit_i32() && !has_failed
    }

    /// Fails where this result has wrapped. `estimate` is that of the same op in `f32`.
    #[track_caller]
    pub(super) fn check_against(&self, estimate: &Self) {
        (estimate - self).abs().greater_equal(HALF_A_WRAP).refuse(Requirement::NoOverflow);
    }

    /// Fails where this result of `sum(terms)` has wrapped, or cancels too much to tell.
    #[track_caller]
    pub(super) fn check_sum(&self, terms: &Self, sum: impl Fn(&Self) -> Self) {
        if !self.may_have_wrapped() {
            return;
        }
        let terms = terms.cast(DType::F32);
        self.check_against(&sum(&terms));
        if !self.bounds.are_within(MOST_CANCELLATION) {
            sum(&terms.abs()).greater(MOST_CANCELLATION).refuse(Requirement::NoOverflow);
        }
    }

    /// Fails if any of these conditions is true.
    #[track_caller]
    pub(crate) fn refuse(&self, requirement: Requirement) {
        apply(Op::Assert(requirement), &[self]);
    }
}
