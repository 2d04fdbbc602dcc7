//! Functions from floats to a few levels, with a gradient that lets a network learn through them.
//!
//! A quantizer is a plain setting, which any number of layers may share. Those that Larq has
//! keep its names and formulas. The sign of zero is +1.

mod annealed;
mod attached;
mod bitnet;
pub(crate) mod effect;
mod lsq;
pub(crate) mod matmul;
mod multi_bit;
mod quantized;
mod scaled;
mod signs;
mod surrogate;

use std::fmt;
use std::sync::Arc;

use bitgrad_autograd::{Constraint, Cx, Scope, Tensor, Var};

pub use annealed::{AnnealedSign, Blended};
pub(crate) use attached::{Attached, Channels};
pub use bitnet::{AbsMax, AbsMean};
pub use lsq::Lsq;
pub use multi_bit::{DoReFa, NoOp, SteTern};
pub use quantized::Quantized;
pub use scaled::{MagnitudeAwareSign, UnclippedMagnitudeAwareSign, XnorWeightScale};
pub use signs::{ApproxSign, RSign, SteHeaviside, SteSign, SwishSign};

/// How a layer quantizes its input or its kernel.
///
/// One with a learned scale for each output channel:
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::{layers::*, quantizers::*}};
/// #[derive(Debug)]
/// struct LearnedScale;
///
/// impl Quantizer for LearnedScale {
///     fn bits(&self) -> u32 {
///         1
///     }
///
///     fn variables(&self, mut scope: Scope<'_>, channels: usize) -> Vec<Var> {
///         vec![scope.var("scale", [channels]).initializer(Initializer::Ones).param()]
///     }
///
///     fn quantize(&self, _: &Cx, x: &Tensor, variables: &[Tensor]) -> Quantized {
///         Quantized::signs(x, &x.tanh()).scaled(&variables[0])
///     }
/// }
///
/// let mut vars = Vars::new(Device::best(), 0);
/// QuantDense::builder(vars.scope("dense"), 8, 4).kernel_quantizer(LearnedScale).build();
/// assert_eq!(vars.find("dense/kernel_quantizer/scale").unwrap().shape(), [4]);
/// ```
pub trait Quantizer: fmt::Debug + Send + Sync + 'static {
    /// The bits that each element keeps.
    fn bits(&self) -> u32;

    /// Quantizes floats. `variables` are the values of those that [`variables`](Self::variables)
    /// made for this layer.
    fn quantize(&self, cx: &Cx, x: &Tensor, variables: &[Tensor]) -> Quantized;

    /// Makes its learned state, once for each place that uses it. `channels` is the size of the last
    /// axis of what it will quantize. A mistake in its settings goes to [`Scope::fail`].
    fn variables(&self, scope: Scope<'_>, channels: usize) -> Vec<Var> {
        let _ = (scope, channels);
        Vec::new()
    }

    /// Sets its variables from the data, with [`Cx::write`]. A trainable layer calls it in
    /// training, just before [`quantize`](Self::quantize). By default it does nothing.
    fn observe(&self, cx: &Cx, x: &Tensor, variables: &[Var]) {
        let _ = (cx, x, variables);
    }

    /// Whether it is to see a kernel with the output channels as its last axis, which in Keras's
    /// layouts for depthwise and transposed kernels they are not. By default it sees those layouts.
    fn is_per_output_channel(&self) -> bool {
        false
    }

    /// The constraint on a kernel that it quantizes, unless the layer is given another.
    /// By default, one-bit weights are clipped to `[-1, 1]`.
    fn constraint(&self) -> Option<Constraint> {
        (self.bits() == 1).then(|| Constraint::clip(1.0))
    }
}

/// A [`Quantizer`], `None`, or an `Option<Arc<dyn Quantizer>>` that is chosen at run time.
pub trait OptionalQuantizer: sealed::Sealed {}

pub(crate) mod sealed {
    use super::{Arc, Quantizer};

    pub trait Sealed {
        fn into_option(self) -> Option<Arc<dyn Quantizer>>;
    }
}

impl<T: sealed::Sealed> OptionalQuantizer for T {}

impl<Q: Quantizer> sealed::Sealed for Q {
    fn into_option(self) -> Option<Arc<dyn Quantizer>> {
        Some(Arc::new(self))
    }
}

impl sealed::Sealed for Option<Arc<dyn Quantizer>> {
    fn into_option(self) -> Self {
        self
    }
}
