//! Cutting a tensor into parts along an axis.

use super::Content;
use crate::apply::fail;
use crate::{Axis, Error, ErrorKind, Tensor};

/// A failed `chunk` gives as many parts as were asked for, so that indexing them is safe, up to this.
const MOST_STAND_INS: usize = 1 << 12;

impl Tensor {
    /// Consecutive parts of these sizes, which must add up to the axis's.
    #[must_use]
    #[track_caller]
    pub fn split(&self, axis: impl Axis, sizes: impl AsRef<[usize]>) -> Vec<Self> {
        let (sizes, whole) = (sizes.as_ref(), self.extent(axis));
        if sizes.iter().try_fold(0, |sum: usize, &size| sum.checked_add(size)) != Some(whole) {
            let message = format!("split: {sizes:?} do not add up to an axis of size {whole}");
            return vec![fail(&[self], Error::new(ErrorKind::Shape, message)); sizes.len()];
        }
        let (mut parts, mut start) = (Vec::new(), 0);
        for size in sizes {
            parts.push(self.slice(axis, start..start + size));
            start += size;
        }
        parts
    }

    /// Parts of `ceil(size / count)` positions, as in PyTorch. Unless `count` divides the size, the
    /// last may be smaller, and there may be fewer than `count`. An empty axis gives one part.
    #[must_use]
    #[track_caller]
    pub fn chunk(&self, axis: impl Axis, count: usize) -> Vec<Self> {
        if count == 0 {
            return vec![fail(&[self], Error::new(ErrorKind::Shape, "chunk: the count is 0"))];
        }
        let whole = self.extent(axis);
        // By the number of parts.
        self.reveal("chunk", &[whole]);
        let each = whole.div_ceil(count).max(1);
        let sizes = (0..whole.max(1)).step_by(each).map(|start| each.min(whole - start));
        let mut parts = self.split(axis, sizes.collect::<Vec<_>>());
        if matches!(parts[0].content, Content::Poisoned) {
            parts.resize(count.min(MOST_STAND_INS), parts[0].clone());
        }
        parts
    }

    /// Each position along an axis, which leaves the shape: the inverse of [`stack`](Self::stack).
    #[must_use]
    #[track_caller]
    pub fn unbind(&self, axis: impl Axis) -> Vec<Self> {
        let mut parts = Vec::new();
        for position in 0..self.extent(axis) {
            parts.push(self.at(axis, position));
        }
        self.reveal("unbind", &[parts.len()]);
        parts
    }
}
