//! Several tensors into one.

use std::borrow::Borrow;

use bitgrad_autograd::{Cx, Error, ErrorKind, Tensor};

use super::Sequential;
use crate::Layer;
use crate::floats::floats;

/// Keras's merging layers. As there, a batch with fewer axes gets new ones behind its batch axis, so
/// that `[n, c]` scales each channel of `[n, h, w, c]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Merge {
    /// The sum.
    Add,
    /// The first less the others.
    Subtract,
    /// The product.
    Multiply,
    /// The mean.
    Average,
    /// The largest.
    Maximum,
    /// The smallest.
    Minimum,
    /// Joins them along an axis; -1 is the channels.
    Concatenate(i32),
}

impl Merge {
    /// Merges one batch or more.
    #[track_caller]
    pub fn apply(self, cx: &Cx, inputs: &[impl Borrow<Tensor>]) -> Tensor {
        let inputs: Vec<Tensor> = inputs.iter().map(|input| floats(cx, input.borrow())).collect();
        let Some(rank) = inputs.iter().map(Tensor::rank).max() else {
            return cx.fail(Error::new(
                ErrorKind::Usage,
                format!("{self:?}: there is nothing to merge"),
            ));
        };
        let combine: fn(&Tensor, &Tensor) -> Tensor = match self {
            Self::Add | Self::Average => |a, b| a + b,
            Self::Subtract => |a, b| a - b,
            Self::Multiply => |a, b| a * b,
            Self::Maximum => |a, b| a.maximum(b),
            Self::Minimum => |a, b| a.minimum(b),
            Self::Concatenate(axis) => return Tensor::concat(&inputs, axis),
        };
        let aligned = |x: &Tensor| (x.rank()..rank).fold(x.clone(), |x, _| x.unsqueeze(1));
        cx.named(&format!("{self:?}"), || {
            let merged =
                inputs[1..].iter().fold(aligned(&inputs[0]), |a, b| combine(&a, &aligned(b)));
            if self == Self::Average { merged / inputs.len() as f64 } else { merged }
        })
    }
}

/// Layers that all get the same input, and whose outputs are merged.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::{*, layers::*}};
/// let mut vars = Vars::new(Device::best(), 0);
/// let dense_unit = Branches::new(Merge::Concatenate(-1))
///     .branch(Activation::Linear)
///     .branch(QuantDense::new(vars.scope("new_features"), 8, 4));
/// let y = Step::eval(|cx, [x]| [dense_unit.forward(cx, x)]).run(&vars, &[Tensor::ones([2, 8])])?;
/// assert_eq!(y[0].shape(), [2, 12]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Branches {
    merge: Merge,
    branches: Sequential,
}

impl Branches {
    /// Without branches.
    pub fn new(merge: Merge) -> Self {
        Self { merge, branches: Sequential::new() }
    }

    /// With one more. [`Activation::Linear`](super::Activation::Linear) passes the input on.
    #[must_use]
    pub fn branch(self, layer: impl Layer + 'static) -> Self {
        Self { branches: self.branches.then(layer), ..self }
    }
}

impl Layer for Branches {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        let mut outputs = Vec::new();
        for branch in self.branches.layers() {
            outputs.push(branch.forward(cx, x));
        }
        self.merge.apply(cx, &outputs)
    }
}
