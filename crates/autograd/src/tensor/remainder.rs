//! What a division leaves over.

use bitgrad_ir::{Binary, Requirement};

use super::arguments::Argument;
use super::{Bounds, promotion};
use crate::{DType, Operand, Tensor};

impl Tensor {
    /// The remainder with the divisor's sign, as `%` in Python. An integer divisor of 0 is an error.
    ///
    /// ```
    /// # use bitgrad_autograd::*;
    /// let x = Tensor::from([7, -7]);
    /// assert_eq!(x.remainder(3).to_vec::<i32>(), [1, 2]);
    /// assert_eq!(x.fmod(3).to_vec::<i32>(), [1, -1]);
    /// ```
    #[must_use]
    #[track_caller]
    pub fn remainder(&self, divisor: impl Operand) -> Self {
        let (rest, divisor, dtype) = self.divided(divisor.into_argument());
        let has_other_sign = rest.not_equal(0) & rest.less(0).not_equal(divisor.less(0));
        has_other_sign.select(rest.wrapping(Binary::Add, &divisor), &rest).cast(dtype)
    }

    /// The remainder with this tensor's sign, as `%` in Rust. It is exact, however large the
    /// quotient. An integer divisor of 0 is an error.
    #[must_use]
    #[track_caller]
    pub fn fmod(&self, divisor: impl Operand) -> Self {
        let (rest, _, dtype) = self.divided(divisor.into_argument());
        rest.cast(dtype)
    }

    /// The remainder and the divisor, and the type that the result is rounded to.
    #[track_caller]
    fn divided(&self, divisor: Argument) -> (Self, Self, DType) {
        let dividend = Argument::Tensor(self.clone());
        let (dtype, rounded_to) = promotion::of_function(Binary::Rem, &dividend, &divisor);
        let (dividend, divisor) = (self.promoted(dividend, dtype), self.promoted(divisor, dtype));
        let Bounds { low, high, .. } = Bounds::of(&divisor);
        if dtype == DType::I32 && low <= 0.0 && high >= 0.0 {
            divisor.equal(0).refuse(Requirement::NonZeroDivisor);
        }
        (dividend.wrapping(Binary::Rem, &divisor), divisor, rounded_to.unwrap_or(dtype))
    }
}
