use bitgrad_ir::{Conv, Op};

use super::promotion::{apply_promoted, common_float};
use crate::apply::fail;
use crate::{Error, ErrorKind, Tensor};

impl Tensor {
    /// The matrix product over the last two axes, as in NumPy: leading axes broadcast, and a
    /// vector counts as a row on the left and as a column on the right.
    ///
    /// With a matrix on the right, either side may be [`DType::Bit`](crate::DType::Bit). Bits times bits runs on the
    /// XNOR and popcount kernels, and gives exact `f32` sums.
    #[must_use]
    #[track_caller]
    pub fn matmul(&self, other: &Self) -> Self {
        let (a, b) = (self.ty.shape, other.ty.shape);
        let misfit = || Error::new(ErrorKind::Shape, format!("matmul: cannot multiply {a} by {b}"));
        if a.is_empty() || b.is_empty() || a.columns() != b[b.rank().saturating_sub(2)] {
            return fail(&[self, other], misfit());
        }
        if b.rank() == 1 {
            return self.matmul(&other.unsqueeze(1)).squeeze(-1);
        }
        if b.rank() == 2 {
            let rows = self.reshape([a.rows(), a.columns()]);
            let sums =
                apply_promoted(Op::Conv { conv: Conv::DENSE, epilogue: None }, &[&rows, other]);
            return sums.rounded_like(self, other).reshape([&a[..a.rank() - 1], &b[1..]].concat());
        }
        if a.rank() == 1 {
            return self.unsqueeze(0).matmul(other).squeeze(-2);
        }

        let rank = a.rank().max(b.rank());
        let size = |shape: &[usize], axis: usize| {
            (axis + shape.len()).checked_sub(rank).map_or(1, |axis| shape[axis])
        };
        let common = |axis| match (size(&a, axis), size(&b, axis)) {
            (1, size) | (size, 1) => Some(size),
            (left, right) => (left == right).then_some(left),
        };
        let Some(batch) = (0..rank - 2).map(common).collect::<Option<Vec<_>>>() else {
            return fail(&[self, other], misfit());
        };
        let left = self.broadcast_to([&batch, &a[a.rank() - 2..]].concat());
        let right = other.broadcast_to([&batch, &b[b.rank() - 2..]].concat());
        apply_promoted(Op::Matmul { transposed: [false; 2] }, &[&left, &right])
            .rounded_like(self, other)
    }

    /// The sums of a product, in the float type of its factors. Sums of bits alone stay `f32`,
    /// since half precision would not hold them exactly.
    #[track_caller]
    pub(super) fn rounded_like(&self, a: &Self, b: &Self) -> Self {
        self.cast(common_float(&[a, b]))
    }
}
