//! What a parameter can be declared with, so that no training loop can forget it.

use std::fmt;
use std::sync::Arc;

use crate::{Axes, Keep, Tensor};

type Function = Arc<dyn Fn(&Tensor) -> Tensor + Send + Sync>;

/// A projection of each new value of a variable. It is not applied to the first value.
#[derive(Clone)]
pub struct Constraint {
    project: Function,
    /// Whether it treats each element by itself, and leaves alone what it has given.
    pub(crate) is_clamp: bool,
}

impl Constraint {
    /// Your own.
    pub fn new(project: impl Fn(&Tensor) -> Tensor + Send + Sync + 'static) -> Self {
        Self { project: Arc::new(project), is_clamp: false }
    }

    /// Clamps to `[-limit, limit]`: Larq's `WeightClip`.
    pub fn clip(limit: f32) -> Self {
        Self { is_clamp: true, ..Self::new(move |w| w.clamp(-limit, limit)) }
    }

    /// Sets negative elements to 0.
    pub fn non_negative() -> Self {
        Self { is_clamp: true, ..Self::new(Tensor::relu) }
    }

    /// Shrinks each slice along `axes` to a Euclidean norm of at most `limit`, as Keras does.
    pub fn max_norm(limit: f32, axes: impl Axes + Clone + Send + Sync + 'static) -> Self {
        Self::new(move |w| {
            let norm = w.norm(Keep(axes.clone()));
            w * (norm.minimum(limit) / (norm + 1e-7))
        })
    }

    /// The projection of `value`.
    pub fn apply(&self, value: &Tensor) -> Tensor {
        (self.project)(value)
    }
}

/// A penalty on a tensor, which joins the loss.
#[derive(Clone)]
pub struct Regularizer(Function);

impl Regularizer {
    /// Your own. It returns a single value.
    pub fn new(penalty: impl Fn(&Tensor) -> Tensor + Send + Sync + 'static) -> Self {
        Self(Arc::new(penalty))
    }

    /// `factor * sum(|w|)`.
    pub fn l1(factor: f32) -> Self {
        Self::new(move |w| w.abs().sum(..) * factor)
    }

    /// `factor * sum(w²)`, with no half, as in Keras.
    pub fn l2(factor: f32) -> Self {
        Self::new(move |w| w.square().sum(..) * factor)
    }

    /// The sum of [`l1`](Self::l1) and [`l2`](Self::l2).
    pub fn l1_l2(l1: f32, l2: f32) -> Self {
        let (l1, l2) = (Self::l1(l1), Self::l2(l2));
        Self::new(move |w| l1.apply(w) + l2.apply(w))
    }

    /// The penalty on `value`.
    pub fn apply(&self, value: &Tensor) -> Tensor {
        self.0(&value.widened())
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Constraint")
    }
}

impl fmt::Debug for Regularizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Regularizer")
    }
}
