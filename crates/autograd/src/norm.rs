//! Euclidean norms whose squares neither overflow nor vanish.

use crate::Tensor;

/// Magnitudes that add up to between these two have a sum of squares that `f32` holds well.
const SMALL: f64 = 1.0 / (1u64 << 30) as f64;
const LARGE: f64 = (1u64 << 60) as f64;

/// Takes all others into that range. As a power of two, it rounds nothing.
const RESCALE: f64 = (1u128 << 84) as f64;

/// A Euclidean norm as a quotient, since it may lie beyond `f32` when the values do not.
#[derive(Clone, Debug)]
pub struct Norm {
    of_scaled: Tensor,
    scale: Tensor,
}

impl Norm {
    /// That of all the elements of some tensors together.
    #[track_caller]
    pub fn of_all<'a>(parts: impl IntoIterator<Item = &'a Tensor>) -> Self {
        let parts: Vec<Tensor> = parts.into_iter().map(Tensor::fractional).collect();
        Self::summed_by(|term| {
            let sums = parts.iter().map(|part| term(part).sum(..));
            sums.reduce(|total, sum| total + sum).unwrap_or_else(|| 0.0.into())
        })
    }

    /// `sum` adds up a function of the values.
    #[track_caller]
    pub(crate) fn summed_by(sum: impl Fn(&dyn Fn(&Tensor) -> Tensor) -> Tensor) -> Self {
        let magnitude = sum(&|x| x.detach().abs());
        let unless_large = magnitude.less(SMALL).select(RESCALE, 1.0);
        let scale = magnitude.greater(LARGE).select(1.0 / RESCALE, unless_large);
        let squares = sum(&|x| (x * &scale).square());
        // The slope of the root at 0 would make the gradient NaN.
        let is_zero = squares.equal(0.0);
        Self { of_scaled: is_zero.select(0.0, is_zero.select(1.0, squares).sqrt()), scale }
    }

    /// The norm itself.
    #[track_caller]
    pub fn value(&self) -> Tensor {
        &self.of_scaled / &self.scale
    }

    /// The function that shrinks the values by one factor, so that the norm is at most `limit`.
    #[track_caller]
    pub fn clip_to(&self, limit: &Tensor) -> impl Fn(&Tensor) -> Tensor + use<> {
        let exceeds = self.value().greater(limit);
        let (scale, factor) =
            (exceeds.select(&self.scale, 1.0), limit / exceeds.select(&self.of_scaled, limit));
        move |x| x * &scale * &factor
    }
}
