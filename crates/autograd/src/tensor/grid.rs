//! Ranges, and what is made by setting one against another: outer broadcasts, the identity, triangles.

use crate::apply::fail;
use crate::{Error, ErrorKind, Tensor};

impl Tensor {
    /// `len` evenly spaced `f32` values from `start` to `end`, both included.
    #[track_caller]
    pub fn linspace(start: f32, end: f32, len: usize) -> Self {
        let value = |at: usize| {
            let share = at as f64 / (len - 1).max(1) as f64;
            match at {
                0 => start,
                _ if at == len - 1 => end,
                _ => (f64::from(start) * (1.0 - share) + f64::from(end) * share) as f32,
            }
        };
        Self::made("linspace", Self::from_fn(len, value))
    }

    /// The `f32` identity matrix.
    #[track_caller]
    pub fn eye(size: usize) -> Self {
        let diagonal =
            |values: &mut [f32]| values.iter_mut().step_by(size + 1).for_each(|x| *x = 1.0);
        Self::made("eye", Self::filled(&[size, size], diagonal))
    }

    /// Repeats this tensor to the shape that NumPy would give an op on it and `other`.
    ///
    /// Ops refuse `[n, 1]` against `[1, m]`, since by accident that gives a wrong loss. This asks for it.
    ///
    /// ```
    /// # use bitgrad_autograd::*;
    /// let (column, row) = (Tensor::from([[1.0], [2.0]]), Tensor::from([10.0, 20.0, 30.0]));
    /// let sums = column.broadcast_with(&row) + &row;
    /// assert_eq!(sums.to_vec::<f32>(), [11.0, 21.0, 31.0, 12.0, 22.0, 32.0]);
    /// ```
    #[must_use]
    #[track_caller]
    pub fn broadcast_with(&self, other: &Self) -> Self {
        let Some(shape) = broadcast_shapes(self.dims(), other.dims()) else {
            let message = format!("cannot broadcast {} with {}", self.ty.shape, other.ty.shape);
            return fail(&[self, other], Error::new(ErrorKind::Shape, message));
        };
        self.beside(other).broadcast_to(shape)
    }

    /// The lower triangle of the last two axes, and zeros above it. `diagonal` is the last one that
    /// stays: 0 is the main one, and positive ones lie above it.
    #[must_use]
    #[track_caller]
    pub fn tril(&self, diagonal: i32) -> Self {
        self.is_on_or_below("tril", diagonal.into()).select(self, 0)
    }

    /// The upper triangle of the last two axes, and zeros below it. `diagonal` is the first one that
    /// stays: 0 is the main one, and positive ones lie above it.
    #[must_use]
    #[track_caller]
    pub fn triu(&self, diagonal: i32) -> Self {
        self.is_on_or_below("triu", i64::from(diagonal) - 1).select(0, self)
    }

    #[track_caller]
    fn is_on_or_below(&self, name: &str, diagonal: i64) -> Self {
        let &[.., rows, columns] = self.dims() else {
            let message = format!("{name}: {} has fewer than two axes", self.ty.shape);
            return fail(&[self], Error::new(ErrorKind::Shape, message));
        };
        // In ops, which an exported model runs for the sizes that it is given.
        let column = Self::arange(columns).beside(self).broadcast_to([rows, columns]);
        let row = Self::arange(rows).reshape([rows, 1]);
        (column - row).less_equal(diagonal.max(i32::MIN.into()) as i32)
    }

    /// A constant in the session of `other`, so that a graph stores it and not what it grows into.
    fn beside(&self, other: &Self) -> Self {
        match (self.storage(), self.live_session()) {
            (Some(_), None) => self.clone().in_session(other.live_session().cloned()),
            _ => self.clone(),
        }
    }
}

/// The shape to which NumPy broadcasts two others.
pub(super) fn broadcast_shapes(a: &[usize], b: &[usize]) -> Option<Vec<usize>> {
    let size = |shape: &[usize], from_end| shape.iter().rev().nth(from_end).copied().unwrap_or(1);
    let common = |from_end| match (size(a, from_end), size(b, from_end)) {
        (1, size) | (size, 1) => Some(size),
        (left, right) => (left == right).then_some(left),
    };
    (0..a.len().max(b.len())).rev().map(common).collect()
}
