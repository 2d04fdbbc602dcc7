use std::sync::Arc;

use bitgrad_autograd::{Cx, Tensor};

/// A function of one tensor, whose variables live in a [`Vars`](bitgrad_autograd::Vars).
///
/// For several inputs or outputs, see [`Network`](crate::Network).
///
/// A layer of your own makes its variables in a [`Scope`](bitgrad_autograd::Scope), keeps their
/// handles, and reads them through the [`Cx`]. Its gradient and its export follow from `forward`.
/// To have errors and summaries call it by a name, run its ops inside [`Cx::named`].
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::*};
/// struct Gain(Var);
///
/// impl Gain {
///     fn new(mut scope: Scope<'_>, channels: usize) -> Self {
///         Self(scope.var("gain", [channels]).initializer(Initializer::Constant(2.0)).param())
///     }
/// }
///
/// impl Layer for Gain {
///     fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
///         x * cx.read(&self.0)
///     }
/// }
///
/// let mut vars = Vars::new(Device::best(), 0);
/// let gain = Gain::new(vars.scope("net"), 2);
/// let y = Step::eval(|cx, [x]| [gain.forward(cx, x)]).run(&vars, &[Tensor::ones([1, 2])])?;
/// assert_eq!(y[0].to_vec::<f32>(), [2.0, 2.0]);
/// # Ok::<(), Error>(())
/// ```
pub trait Layer: Send + Sync {
    /// The output for a batch. `cx` says whether this is training.
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor;

    /// `forward`, for calls through a `dyn Layer`. The library's layers blame their caller's line, which
    /// passes through a vtable only if the trait asks for it. If `forward` did, the user's layers would
    /// lose their own lines.
    #[doc(hidden)]
    #[track_caller]
    fn forward_for_caller(&self, cx: &Cx, x: &Tensor) -> Tensor {
        self.forward(cx, x)
    }

    /// Whether prediction and export turn the logits of `forward` into probabilities. Unless a
    /// layer says so, they do not: see [`WithSoftmax`](crate::layers::WithSoftmax).
    fn ends_in_softmax(&self) -> bool {
        false
    }
}

macro_rules! layer_behind {
    ($($pointer:ty),+) => {$(
        impl<L: Layer + ?Sized> Layer for $pointer {
            #[track_caller]
            fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
                (**self).forward_for_caller(cx, x)
            }

            fn ends_in_softmax(&self) -> bool {
                (**self).ends_in_softmax()
            }
        }
    )+};
}
layer_behind!(&L, Box<L>, Arc<L>);
