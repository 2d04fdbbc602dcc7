//! Running sums and products, as trees of neighbouring pairs.
//!
//! Each level is half as long as the one before, so the work follows the axis's length, and the number
//! of ops and the rounding error its logarithm. Gradients take no division, and so are right at zeros.

use bitgrad_ir::Binary;

use super::Bounds;
use crate::{Axes, Axis, DType, Tensor};

impl Tensor {
    /// The sum of each element and those before it along an axis. Dtypes add up as in [`sum`](Self::sum).
    #[must_use]
    #[track_caller]
    pub fn cumsum(&self, axis: impl Axis) -> Self {
        let axis = or_fail!(self, "cumsum", axis.resolve(self.rank()));
        let (lanes, terms) = (Lanes::of(self.dims(), axis), self.widened());
        let terms = terms.reshape(lanes.shape());
        let mut sums = lanes.running_sums(&terms);
        let each = Bounds::of(&terms);
        sums.bounds = each.union(each.times(lanes.len as f64)).into();
        sums.check_sum(&terms, |terms| lanes.running_sums(terms));
        self.narrowed(sums.reshape(self.dims()))
    }

    /// The product along `axes`; 1 along an empty one. Half precision multiplies in `f32`. Integers
    /// give `i32`, and a product that does not fit is an error.
    #[must_use]
    #[track_caller]
    pub fn prod<A: Axes>(&self, axes: A) -> Self {
        let axes = or_fail!(self, "prod", axes.list(self.rank()));
        let mut product = self.widened().product_along(&axes);
        if product.dtype() == DType::I32 {
            product.bounds = Bounds::unknown();
            product.check_against(&self.cast(DType::F32).product_along(&axes));
        }
        self.narrowed(product.reshape(self.reduced_shape(&axes, A::KEEP)))
    }

    /// Leaves the axes with size 1. Integers wrap.
    #[track_caller]
    fn product_along(&self, axes: &[usize]) -> Self {
        let mut product = self.clone();
        for &axis in axes {
            let mut len = self.dims().get(axis).copied().unwrap_or(1);
            while len != 1 {
                let pairs = len.div_ceil(2).max(1);
                let whole = product.pad(axis, 0, 2 * pairs - len, 1);
                let (even, odd) = (whole.slice_by(axis, .., 2), whole.slice_by(axis, 1.., 2));
                (product, len) = (even.wrapping(Binary::Mul, &odd), pairs);
            }
        }
        product
    }
}

/// A tensor as `[before, len, after]`.
#[derive(Clone, Copy)]
struct Lanes {
    before: usize,
    len: usize,
    after: usize,
}

impl Lanes {
    fn of(shape: &[usize], axis: usize) -> Self {
        let [before, after] = [&shape[..axis], &shape[axis + 1..]].map(|it| it.iter().product());
        Self { before, len: shape[axis], after }
    }

    fn shape(self) -> [usize; 3] {
        [self.before, self.len, self.after]
    }

    /// The sums up to odd positions are the running sums of the pairs. Integers wrap.
    #[track_caller]
    fn running_sums(self, terms: &Tensor) -> Tensor {
        let Self { before, len, after } = self;
        if len < 2 {
            return terms.clone();
        }
        let pairs = len.div_ceil(2);
        let whole = terms.pad(1, 0, len % 2, 0);
        let (even, odd) = (whole.slice_by(1, .., 2), whole.slice_by(1, 1.., 2));
        let to_odd = Self { len: pairs, ..self }.running_sums(&even.wrapping(Binary::Add, &odd));
        let to_even = to_odd.slice(1, ..pairs - 1).pad(1, 1, 0, 0).wrapping(Binary::Add, &even);
        let sums = Tensor::stack(&[to_even, to_odd], 2).reshape([before, 2 * pairs, after]);
        if len % 2 == 0 { sums } else { sums.slice(1, ..len) }
    }
}
