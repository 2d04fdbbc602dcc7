//! Layers that rearrange each example's elements.

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Cx, Error, ErrorKind, Tensor};

use crate::Layer;

/// Turns each example into a vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Flatten;

impl Flatten {
    /// It keeps the batch axis, and has no settings.
    pub fn new() -> Self {
        Self
    }
}

impl Layer for Flatten {
    #[track_caller]
    fn forward(&self, _: &Cx, x: &Tensor) -> Tensor {
        x.reshape([x.extent(0), x.dims().iter().skip(1).product()])
    }
}

/// Gives each example another shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reshape {
    shape: Vec<Option<usize>>,
}

impl Reshape {
    /// The shape without the batch axis. One size may be `None`, to take what the others leave.
    pub fn new(shape: impl IntoIterator<Item = impl Into<Option<usize>>>) -> Self {
        Self { shape: shape.into_iter().map(Into::into).collect() }
    }
}

impl Layer for Reshape {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        if self.shape.iter().filter(|size| size.is_none()).count() > 1 {
            let message = format!("Reshape: only one size of {:?} may be `None`", self.shape);
            return cx.fail(Error::new(ErrorKind::Shape, message));
        }
        let example: usize = x.dims().iter().skip(1).product();
        let rest = self.shape.iter().flatten().fold(example, |rest, &size| rest / size.max(1));
        let sizes = self.shape.iter().map(|size| size.unwrap_or(rest));
        x.reshape([x.extent(0)].into_iter().chain(sizes).collect::<Vec<_>>())
    }
}

/// Reorders the axes of each example.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Permute {
    order: Vec<usize>,
}

impl Permute {
    /// The axes behind the batch axis, which count from 1: `[2, 1]` swaps the first two.
    pub fn new(order: impl AsRef<[usize]>) -> Self {
        Self { order: [&[0], order.as_ref()].concat() }
    }
}

impl Layer for Permute {
    #[track_caller]
    fn forward(&self, _: &Cx, x: &Tensor) -> Tensor {
        x.permute(&self.order[..])
    }
}
