//! Resampling the spatial axes of `[batch, spatial.., channels]` to any size.

use crate::apply::fail;
use crate::{Error, ErrorKind, PerAxis, Tensor};

/// How [`Tensor::resize`] finds the value of a new cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interpolation {
    /// The old cell under its centre: `nearest` in Keras and Pillow, and `nearest-exact` in PyTorch.
    Nearest,
    /// The old cell under its first corner: `nearest` in PyTorch. It shifts the image by up to half a cell.
    NearestFloor,
    /// Linear along each axis, between the centres of the cells: `bilinear` in Keras and PyTorch.
    Bilinear,
    /// The same, with the centres of the corner cells kept in place: PyTorch's `align_corners=True`.
    BilinearAlignCorners,
}

impl Interpolation {
    /// Where a new cell lies among the old ones: the one at or before it, and the way to the next.
    fn source(self, at: usize, old: usize, new: usize) -> (usize, f64) {
        let [at, old, new] = [at, old, new].map(|number| number as u128);
        let (numerator, denominator) = match self {
            Self::Nearest => ((2 * at + 1) * old, 2 * new),
            Self::NearestFloor => (at * old, new),
            Self::Bilinear => (((2 * at + 1) * old).saturating_sub(new), 2 * new),
            Self::BilinearAlignCorners => (at * (old - 1), (new - 1).max(1)),
        };
        let (cell, rest) = (numerator / denominator, numerator % denominator);
        (cell as usize, if cell + 1 < old { rest as f64 / denominator as f64 } else { 0.0 })
    }
}

impl Tensor {
    /// Resamples `[batch, spatial.., channels]` to new spatial sizes, with no antialiasing.
    ///
    /// The nearest cell keeps its dtype. Interpolated integers are `f32`.
    #[must_use]
    #[track_caller]
    pub fn resize(&self, sizes: impl PerAxis, interpolation: Interpolation) -> Self {
        let old = self.shape().get(1..self.rank().saturating_sub(1)).unwrap_or_default();
        let new = match sizes.spread(old.len()) {
            Ok(new) if !new.is_empty() && !new.contains(&0) && !old.contains(&0) => new,
            _ => {
                let (shape, sizes) = (self.ty.shape, sizes.values());
                let message = format!("resize: cannot give {shape} the spatial sizes {sizes:?}");
                return fail(&[self], Error::new(ErrorKind::Shape, message));
            }
        };
        // Axes that shrink come first, so that nothing on the way is larger than both ends.
        let mut axes: Vec<usize> = (0..old.len()).filter(|&axis| old[axis] != new[axis]).collect();
        axes.sort_by_key(|&axis| new[axis] > old[axis]);
        let blends = !matches!(interpolation, Interpolation::Nearest | Interpolation::NearestFloor);
        let mut cells = if blends { self.fractional() } else { self.clone() };
        for axis in axes {
            let source = |at| interpolation.source(at, old[axis], new[axis]);
            cells = match blends {
                true => cells.blended(axis + 1, new[axis], source),
                false => cells.picked(axis + 1, new[axis], |at| source(at).0),
            };
        }
        self.narrowed(cells)
    }

    #[track_caller]
    fn blended(&self, axis: usize, len: usize, source: impl Fn(usize) -> (usize, f64)) -> Self {
        let first = self.picked(axis, len, |at| source(at).0);
        // A cell that lies on an old one takes two halves of it. A weight of 0 would make NaN of an infinity.
        let second = self.picked(axis, len, |at| source(at).0 + usize::from(source(at).1 > 0.0));
        let share = |at| Some(source(at).1).filter(|&share| share > 0.0).unwrap_or(0.5);
        let shape = [vec![len], vec![1; self.rank().saturating_sub(axis + 1)]].concat();
        let shares = or_fail!(self, "resize", Self::from_fn(len, share)).reshape(shape);
        first * (1.0 - &shares).cast(self.dtype()) + second * shares.cast(self.dtype())
    }
}
