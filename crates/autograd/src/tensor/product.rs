//! What convolutions and matrix products share: the types of their factors and of their sums.

use bitgrad_ir::{Conv, Op, Product};

use super::promotion::{common, common_float};
use crate::apply::apply;
use crate::{DType, Tensor};

/// The sums of a product op, in `dtype` or else as the op gives them. Codes stay as they are.
#[track_caller]
pub(super) fn sums(op: Op, factors: [&Tensor; 2], dtype: Option<DType>) -> Tensor {
    let common = common(&factors);
    let (a, b) = (factors[0].unless_codes(common), factors[1].unless_codes(common));
    let Some(split) = Split::of(&op, &a, &b) else { return multiply(&op, &a, &b, dtype) };
    let mut total = multiply(&op, &split.cut(&a, 0, 0), &split.cut(&b, 1, 0), dtype);
    for start in (split.part..split.channels).step_by(split.part) {
        total = total + multiply(&op, &split.cut(&a, 0, start), &split.cut(&b, 1, start), dtype);
    }
    total
}

#[track_caller]
fn multiply(op: &Op, a: &Tensor, b: &Tensor, dtype: Option<DType>) -> Tensor {
    let sums = apply(op.clone(), &[a, b]);
    sums.cast(dtype.unwrap_or(sums.dtype()))
}

/// Cuts sums of codes that could wrap into parts that cannot, by the channels that they run over.
struct Split {
    /// Those of one group.
    channels: usize,
    part: usize,
    /// For each factor, the axis that has the channels, and the groups along it.
    axes: [(usize, usize); 2],
}

impl Split {
    /// `None` if one op will do, or if no parts would: the shape rule then has the last word.
    fn of(op: &Op, a: &Tensor, b: &Tensor) -> Option<Self> {
        let dtypes = [a.dtype(), b.dtype()];
        let most = Product::max_depth(dtypes).filter(|_| dtypes != [DType::Bit; 2])?;
        let (last, rows) = (a.rank().checked_sub(1)?, b.rank().checked_sub(2)?);
        let (Conv { window, groups, .. }, right) = match *op {
            Op::Conv { conv, .. } => (conv, (rows, 1)),
            Op::ConvInputGrad { conv, .. } => (conv, (rows + 1, conv.groups)),
            _ => (Conv::DENSE, (rows, 1)),
        };
        let (channels, part) =
            (a.extent(last).checked_div(groups)?, most.checked_div(window.taps())?);
        let fits = a.extent(last) == channels * groups && b.extent(right.0) == channels * right.1;
        // Parts of whole words are quicker to cut, and fill the kernels' blocks.
        let is_needed = fits && (1..channels).contains(&part);
        let part = if part > 64 { part / 64 * 64 } else { part };
        is_needed.then_some(Self { channels, part, axes: [(last, groups), right] })
    }

    #[track_caller]
    fn cut(&self, factor: &Tensor, side: usize, start: usize) -> Tensor {
        let ((axis, groups), end) = (self.axes[side], self.channels.min(start + self.part));
        let with =
            |sizes: &[usize]| [&factor.dims()[..axis], sizes, &factor.dims()[axis + 1..]].concat();
        if groups == 1 {
            return factor.slice(axis, start..end);
        }
        let part = factor.reshape(with(&[groups, self.channels])).slice(axis + 1, start..end);
        part.reshape(with(&[groups * (end - start)]))
    }
}

impl Tensor {
    /// The sums of a product, in `dtype` or else in the float type of its factors. Sums of codes
    /// alone stay as they are, since half precision would not hold them exactly.
    #[track_caller]
    pub(super) fn rounded_like(&self, factors: [&Self; 2], dtype: Option<DType>) -> Self {
        match dtype {
            Some(dtype) => self.cast(dtype),
            None if factors.iter().all(|factor| factor.dtype().is_code()) => self.clone(),
            None => self.cast(common_float(&factors)),
        }
    }
}
