//! Resampling the spatial axes of `[batch, spatial.., channels]` to any size.

use bitgrad_ir::Binary::{Add, Div, Mul, Rem, Sub};

use super::Bounds;
use crate::apply::fail;
use crate::{DType, Error, ErrorKind, PerAxis, Result, Tensor};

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
    /// The new cell `at` lies at `(slope * at + offset) / divisor` among the old ones, or at 0.
    fn line(self, old: usize, new: usize) -> [i128; 3] {
        let [old, new] = [old, new].map(|size| size as i128);
        match self {
            Self::Nearest => [2 * old, old, 2 * new],
            Self::NearestFloor => [old, 0, new],
            Self::Bilinear => [2 * old, old - new, 2 * new],
            Self::BilinearAlignCorners => [old - 1, 0, (new - 1).max(1)],
        }
    }

    /// Where each new cell lies among the old ones: the one at or before it, and the way to the next.
    #[track_caller]
    fn sources(self, old: usize, new: usize, is_open: bool) -> Result<[Tensor; 2]> {
        if i32::try_from(old).is_err() {
            return Err(Error::new(
                ErrorKind::Shape,
                format!("{old} is too long for i32 positions"),
            ));
        }
        let [slope, offset, divisor] = self.line(old, new);
        if is_open {
            // The same in ops, which an exported model runs for the sizes that it is given.
            let [slope, divisor, old] = [slope, divisor, old as i128].map(|number| number as i32);
            let half_step = if matches!(self, Self::Nearest | Self::Bilinear) { old } else { 0 };
            let back = if self == Self::Bilinear { new as i32 } else { 0 };
            // One check for overflow, since those of the operators would come and go with the sizes.
            let at = Tensor::arange(new);
            let place = at.wrapping(Mul, &slope.into()).wrapping(Add, &half_step.into());
            place.check_against(&(at.cast(DType::F32) * slope + half_step));
            let place = place.wrapping(Sub, &back.into()).maximum(0);
            let mut cell = place.wrapping(Div, &divisor.into());
            cell.bounds = Bounds::between(0.0, (i32::MAX - 1).into()).into();
            let way = place.wrapping(Rem, &divisor.into()).cast(DType::F64) / f64::from(divisor);
            return Ok([cell.clone(), (cell + 1).less(old).select(way, 0.0)]);
        }
        let place = |at: usize| (slope * at as i128 + offset).max(0);
        let way = |at| match place(at) / divisor + 1 < old as i128 {
            true => (place(at) % divisor) as f64 / divisor as f64,
            false => 0.0,
        };
        Ok([Tensor::from_fn(new, |at| (place(at) / divisor) as i32)?, Tensor::from_fn(new, way)?])
    }
}

impl Tensor {
    /// Resamples `[batch, spatial.., channels]` to new spatial sizes, with no antialiasing.
    ///
    /// The nearest cell keeps its dtype. Interpolated integers are `f32`.
    #[must_use]
    #[track_caller]
    pub fn resize(&self, sizes: impl PerAxis, interpolation: Interpolation) -> Self {
        let old = self.dims().get(1..self.rank().saturating_sub(1)).unwrap_or_default();
        let new = match sizes.spread(old.len()) {
            Ok(new) if !new.is_empty() && !new.contains(&0) && !old.contains(&0) => new,
            _ => {
                let (shape, sizes) = (self.ty.shape, sizes.values());
                let message = format!("resize: cannot give {shape} the spatial sizes {sizes:?}");
                return fail(&[self], Error::new(ErrorKind::Shape, message));
            }
        };
        let blends = !matches!(interpolation, Interpolation::Nearest | Interpolation::NearestFloor);
        let is_open = self.has_open_sizes();
        let mut axes: Vec<usize> =
            (0..old.len()).filter(|&it| is_open || old[it] != new[it]).collect();
        // Cells are picked first along the axes that shrink, so that nothing on the way is much larger
        // than both ends. Blends round, so they keep one order for all sizes.
        axes.sort_by_key(|&axis| !(blends || is_open) && new[axis] >= old[axis]);
        let (mut cells, mut pending) =
            (if blends { self.fractional() } else { self.clone() }, vec![]);
        for &axis in &axes {
            let [cell, way] =
                or_fail!(self, "resize", interpolation.sources(old[axis], new[axis], is_open));
            if !blends {
                cells = cells.gather(axis + 1, &cell);
                continue;
            }
            // A cell that lies on an old one takes two halves of it. A weight of 0 would make NaN of an infinity.
            let mut pair = [cell.clone(), cell + way.greater(0.0)];
            let follows_growth = (0..axis).any(|earlier| new[earlier] > old[earlier]);
            if !is_open && follows_growth && new[axis] < old[axis] / 2 {
                cells = cells.gather(axis + 1, &Self::concat(&pair, 0));
                pair = [Self::arange(new[axis]), Self::arange(new[axis]) + new[axis] as i32];
            }
            pending.push((axis + 1, pair, way));
        }
        for (axis, pair, way) in pending {
            cells = cells.blended(axis, &pair, &way);
        }
        self.narrowed(cells)
    }

    #[track_caller]
    fn blended(&self, axis: usize, [first, second]: &[Self; 2], way: &Self) -> Self {
        let (first, second) = (self.gather(axis, first), self.gather(axis, second));
        let shape = [vec![way.elements()], vec![1; self.rank().saturating_sub(axis + 1)]].concat();
        let shares = way.greater(0.0).select(way, 0.5).reshape(shape);
        first * (1.0 - &shares).cast(self.dtype()) + second * shares.cast(self.dtype())
    }
}
