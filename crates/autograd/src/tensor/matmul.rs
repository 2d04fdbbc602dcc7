use bitgrad_ir::{Conv, Op, Shape};

use super::grid::broadcast_shapes;
use super::product::sums;
use crate::apply::fail;
use crate::{DType, Error, ErrorKind, Tensor};

impl Tensor {
    /// The matrix product over the last two axes, as in NumPy: leading axes broadcast, and a
    /// vector counts as a row on the left and as a column on the right.
    ///
    /// Either side may be [codes](DType::codes), as in [`conv`](Self::conv).
    #[must_use]
    #[track_caller]
    pub fn matmul(&self, other: &Self) -> Self {
        self.matmul_in(other, None)
    }

    /// [`matmul_in`](Self::matmul_in) of one matrix and the transpose of another.
    #[track_caller]
    pub(crate) fn matmul_transposed_in(&self, other: &Self, dtype: Option<DType>) -> Self {
        let input = or_fail!(self, "matmul", Shape::new(&[self.extent(0), other.extent(0)]));
        sums(Op::ConvInputGrad { conv: Conv::DENSE, input }, [self, other], dtype)
            .rounded_like([self, other], dtype)
    }

    /// [`matmul`](Self::matmul), with sums of this type if one is given.
    #[track_caller]
    pub(crate) fn matmul_in(&self, other: &Self, dtype: Option<DType>) -> Self {
        let (a, b) = (self.ty.shape, other.ty.shape);
        let misfit = || Error::new(ErrorKind::Shape, format!("matmul: cannot multiply {a} by {b}"));
        if a.is_empty() || b.is_empty() || a.columns() != b[b.rank().saturating_sub(2)] {
            return fail(&[self, other], misfit());
        }
        if b.rank() == 1 {
            return self.matmul_in(&other.unsqueeze(1), dtype).squeeze(-1);
        }
        if b.rank() == 2 {
            let rows = self.reshape([a.rows(), a.columns()]);
            let sums = sums(Op::Conv { conv: Conv::DENSE, epilogue: None }, [&rows, other], dtype);
            return sums
                .rounded_like([self, other], dtype)
                .reshape([&a[..a.rank() - 1], &b[1..]].concat());
        }
        if a.rank() == 1 {
            return self.unsqueeze(0).matmul_in(other, dtype).squeeze(-2);
        }

        let Some(batch) = broadcast_shapes(&a[..a.rank() - 2], &b[..b.rank() - 2]) else {
            return fail(&[self, other], misfit());
        };
        let left = self.broadcast_to([&batch, &a[a.rank() - 2..]].concat());
        let right = other.broadcast_to([&batch, &b[b.rank() - 2..]].concat());
        sums(Op::Matmul { transposed: [false; 2] }, [&left, &right], dtype)
            .rounded_like([self, other], dtype)
    }
}
