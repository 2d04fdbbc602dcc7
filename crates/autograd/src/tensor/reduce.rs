//! Ops that combine the elements along axes. Half precision accumulates in `f32`.

use bitgrad_ir::{Op, Program, Reduction, Shape};

use super::Bounds;
use crate::apply::apply;
use crate::fusion::fused;
use crate::norm::Norm;
use crate::rules::saving;
use crate::tape::Pullback;
use crate::{Axes, Axis, DType, Keep, Tensor};

impl Tensor {
    /// The sum along `axes`. Booleans and bytes sum to `i32`, and bits to `f32`.
    ///
    /// A sum of integers is an error if it does not fit `i32`, or if the magnitudes of its terms add
    /// up to more than 2^46.
    #[must_use]
    #[track_caller]
    pub fn sum(&self, axes: impl Axes) -> Self {
        self.narrowed(self.widened().reduce(Reduction::Sum, axes))
    }

    /// The mean along `axes`. That of anything but floats is `f32`.
    #[must_use]
    #[track_caller]
    pub fn mean(&self, axes: impl Axes) -> Self {
        let sum = self.fractional().reduce(Reduction::Sum, axes);
        let count = self.elements() / sum.elements().max(1);
        self.narrowed(sum / count as f64)
    }

    /// The mean squared distance from the mean, along `axes`.
    #[must_use]
    #[track_caller]
    pub fn variance(&self, axes: impl Axes) -> Self {
        let listed = or_fail!(self, "variance", axes.list(self.rank()));
        let x = self.fractional();
        let _pass = fused();
        let sum = (&x - x.mean(Keep(listed))).square().reduce(Reduction::Sum, axes);
        let count = self.elements() / sum.elements().max(1);
        self.narrowed(sum / count as f64)
    }

    /// The Euclidean norm along `axes`, however large or small the squares. Its slope at 0 is 0.
    #[must_use]
    #[track_caller]
    pub fn norm<A: Axes>(&self, axes: A) -> Self {
        let listed = or_fail!(self, "norm", axes.list(self.rank()));
        let x = self.fractional();
        let kept = Norm::summed_by(|term| term(&x).sum(Keep(&listed[..]))).value();
        self.narrowed(kept.reshape(self.reduced_shape(&listed, A::KEEP)))
    }

    /// The largest element along `axes`. Tied elements share the gradient equally.
    #[must_use]
    #[track_caller]
    pub fn max(&self, axes: impl Axes) -> Self {
        self.widened().reduce(Reduction::Max, axes).cast(self.dtype())
    }

    /// The smallest element along `axes`. Tied elements share the gradient equally.
    #[must_use]
    #[track_caller]
    pub fn min(&self, axes: impl Axes) -> Self {
        self.reversed().reduce(Reduction::Max, axes).reversed().cast(self.dtype())
    }

    /// The `i32` position of the first largest element along an axis, which leaves the shape.
    #[must_use]
    #[track_caller]
    pub fn argmax(&self, axis: impl Axis) -> Self {
        self.widened().reduce(Reduction::ArgMax, [axis])
    }

    /// The `i32` position of the first smallest element along an axis, which leaves the shape.
    #[must_use]
    #[track_caller]
    pub fn argmin(&self, axis: impl Axis) -> Self {
        self.reversed().argmax(axis)
    }

    /// `log(sum(exp(x)))` along an axis, which leaves the shape. It does not overflow.
    #[must_use]
    #[track_caller]
    pub fn logsumexp(&self, axis: impl Axis) -> Self {
        let x = self.fractional();
        let peak = x.detach().max(Keep([axis]));
        let peak = peak.is_finite().select(&peak, 0.0);
        let _pass = fused();
        let total = (x - &peak).exp().sum([axis]);
        self.narrowed(total.log() + peak.squeeze(axis))
    }

    /// Probabilities along an axis. Losses take logits, and refuse its result.
    #[must_use]
    #[track_caller]
    pub fn softmax(&self, axis: impl Axis) -> Self {
        let axis = or_fail!(self, "softmax", axis.resolve(self.rank()));
        let (x, _pass) = (self.fractional(), fused());
        let weights = (x.untaped() - x.untaped().max(Keep([axis]))).exp();
        let shares = &weights / weights.sum(Keep([axis]));
        let shares = self.narrowed(shares.with_gradient_to(&x, move |dy, y| {
            let expected = (dy * y).sum(Keep([axis]));
            y * (dy - expected)
        }));
        Self { bounds: Bounds::range_of("softmax", 0.0, 1.0).into(), ..shares }
    }

    /// The logarithm of [`softmax`](Self::softmax), accurate however small the probabilities.
    #[must_use]
    #[track_caller]
    pub fn log_softmax(&self, axis: impl Axis) -> Self {
        let axis = or_fail!(self, "log_softmax", axis.resolve(self.rank()));
        let (x, _pass) = (self.fractional(), fused());
        let [peak, offset] = x.untaped().peak_and_offset(axis);
        let logarithms = x.untaped() - peak - offset;
        let logarithms = self.narrowed(logarithms.with_gradient_to(&x, move |dy, y| {
            let total = dy.sum(Keep([axis]));
            dy - y.exp() * total
        }));
        Self { bounds: Bounds::range_of("softmax", f64::NEG_INFINITY, 0.0).into(), ..logarithms }
    }

    /// `log_softmax(-1).take_along_axis(-1, indices)`, without making the others.
    #[track_caller]
    pub(crate) fn log_softmax_at(&self, indices: &Self) -> Self {
        let axis = or_fail!(self, "log_softmax", bitgrad_ir::resolve_axis(-1, self.rank()));
        let (x, _pass) = (self.fractional(), fused());
        let [peak, offset] = x.untaped().peak_and_offset(axis);
        let offset = offset.watched_with(&[&x]);
        offset.add_rule(&x, [&x, &peak, &offset], |dy, [x, peak, offset]| {
            (x - peak - offset).exp() * dy
        });
        self.narrowed(x.take_along_axis(-1, indices) - peak - offset)
    }

    /// What a log-softmax subtracts: the maximum, and then `log(sum(exp(x - maximum)))`.
    #[track_caller]
    fn peak_and_offset(&self, axis: usize) -> [Self; 2] {
        let peak = self.max(Keep([axis]));
        let total = (self - &peak).exp().sum(Keep([axis]));
        [peak, total.log()]
    }

    /// The adjoint of broadcasting from `shape`.
    #[track_caller]
    pub(crate) fn sum_to(&self, shape: Shape) -> Self {
        if self.ty.shape == shape || self.rank() < shape.rank() {
            return self.clone();
        }
        let added = self.rank() - shape.rank();
        let repeated = (0..self.rank())
            .filter(|&axis| axis < added || shape[axis - added] != self.ty.shape[axis]);
        self.sum(repeated.collect::<Vec<_>>()).reshape(&*shape)
    }

    /// Tapes this function of `x` as one op, whose rule needs only its gradient and its result.
    #[track_caller]
    fn with_gradient_to(
        self,
        x: &Self,
        rule: impl Fn(&Self, &Self) -> Self + Send + Sync + 'static,
    ) -> Self {
        let y = self.watched_with(&[x]);
        y.add_rule(x, [&y], move |dy, [y]| rule(dy, y));
        y
    }

    /// On the tape, if one of these operands is. It has no way back until [`Self::add_rule`].
    #[track_caller]
    pub(crate) fn watched_with(self, operands: &[&Self]) -> Self {
        let taped = operands.iter().filter(|operand| operand.live_slot().is_some());
        match taped.filter_map(|operand| operand.live_session()).next() {
            Some(session) => session.watch(&self),
            None => self,
        }
    }

    /// Says how this result's gradient reaches `x`. What the rule saves keeps its history.
    pub(crate) fn add_rule<const N: usize>(
        &self,
        x: &Self,
        saved: [&Self; N],
        rule: impl Fn(&Self, &[Self; N]) -> Self + Send + Sync + 'static,
    ) {
        let (Some(session), Some(target)) = (x.live_session(), x.live_slot()) else { return };
        let slot = self.slot.expect("it was watched with `x`");
        let rule = saving(saved, rule).expect("it always gives a rule");
        session.add_pullback(slot, Pullback { targets: vec![Some(target)], ..rule });
    }

    #[track_caller]
    pub(crate) fn fractional(&self) -> Self {
        if self.dtype().is_float() { self.widened() } else { self.cast(DType::F32) }
    }

    /// `result` in this tensor's float type, if it has one.
    #[track_caller]
    pub(super) fn narrowed(&self, result: Self) -> Self {
        if self.dtype().is_float() { result.cast(self.dtype()) } else { result }
    }

    /// Values in the opposite order. Negating the least integer would overflow.
    #[track_caller]
    fn reversed(&self) -> Self {
        let x = self.widened();
        if x.dtype().is_float() { -x } else { -1 - x }
    }

    #[track_caller]
    fn reduce<A: Axes>(&self, kind: Reduction, axes: A) -> Self {
        let (shape, rank) = (self.ty.shape, self.rank());
        let mut axes = or_fail!(self, "reduce", axes.list(rank));
        axes.sort_unstable();
        let result_shape = self.reduced_shape(&axes, A::KEEP);

        // Sums over all leading axes, as in BatchNorm and in bias gradients, fuse with their maps.
        let leading = rank > 1 && (0..rank - 1).all(|axis| axes.contains(&axis));
        if kind == Reduction::Sum && leading && self.dtype().is_float() {
            let columns = apply(Op::Map { shape, program: Program::column_sum() }, &[self]);
            let sums = if axes.len() == rank { columns.reduce(kind, ..) } else { columns };
            return sums.reshape(result_shape);
        }
        let mut result = self.reduce_runs(kind, &axes);
        if kind == Reduction::Sum {
            // Those of the last run would take for granted that no earlier one has wrapped.
            let is_open = self.has_open_sizes();
            let terms = if is_open {
                i32::MAX as usize
            } else {
                self.elements() / result.elements().max(1)
            };
            result.bounds = Bounds::of(self).times(terms as f64).into();
            result.check_sum(self, |terms| terms.reduce_runs(kind, &axes));
        }
        result.reshape(result_shape)
    }

    /// Leaves the sorted `axes` with size 1.
    #[track_caller]
    fn reduce_runs(&self, kind: Reduction, axes: &[usize]) -> Self {
        let mut result = self.clone();
        for run in axes.chunk_by(|a, b| a + 1 == *b) {
            result = apply(Op::Reduce { kind, start: run[0], end: run[0] + run.len() }, &[&result]);
        }
        result
    }

    pub(super) fn reduced_shape(&self, axes: &[usize], keep: bool) -> Vec<usize> {
        let size_after = |(axis, &size): (usize, &usize)| {
            if axes.contains(&axis) { keep.then_some(1) } else { Some(size) }
        };
        self.dims().iter().enumerate().filter_map(size_after).collect()
    }
}
