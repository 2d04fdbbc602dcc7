//! Layers made of other layers, or of a closure.

use std::fmt;
use std::sync::Arc;

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Cx, Error, ErrorKind, Tensor};

use crate::Layer;

/// Layers that run one after another. An empty one returns its input.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::{*, layers::*}};
/// let mut vars = Vars::new(Device::best(), 0);
/// let mut net = vars.scope("net");
/// let model = Sequential::new()
///     .then(Dense::new(net.scope("hidden"), 8, 30))
///     .then(Activation::Relu)
///     .then(Dense::new(net.scope("output"), 30, 1));
/// let y = Step::eval(|cx, [x]| [model.forward(cx, x)]).run(&vars, &[Tensor::ones([4, 8])])?;
/// assert_eq!(y[0].shape(), [4, 1]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Sequential {
    layers: Vec<Arc<dyn Layer>>,
}

impl Sequential {
    /// Without layers.
    pub fn new() -> Self {
        Self::default()
    }

    /// With one more layer at the end.
    #[must_use]
    pub fn then(mut self, layer: impl Layer + 'static) -> Self {
        self.push(layer);
        self
    }

    /// Adds a layer at the end.
    pub fn push(&mut self, layer: impl Layer + 'static) {
        self.layers.push(Arc::new(layer));
    }

    /// The layers, in order.
    pub fn layers(&self) -> &[Arc<dyn Layer>] {
        &self.layers
    }
}

impl Layer for Sequential {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        let mut x = x.clone();
        for layer in &self.layers {
            x = layer.forward(cx, &x);
        }
        x
    }

    fn ends_in_softmax(&self) -> bool {
        self.layers.last().is_some_and(Layer::ends_in_softmax)
    }
}

impl fmt::Debug for Sequential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sequential({} layers)", self.layers.len())
    }
}

/// `body(x) + shortcut(x)`, whose terms must have one shape.
#[derive(Clone, Debug)]
pub struct Residual<B, S = Sequential> {
    body: B,
    shortcut: S,
}

impl<B: Layer> Residual<B> {
    /// `body(x) + x`.
    pub fn new(body: B) -> Self {
        Self::with_shortcut(body, Sequential::new())
    }
}

impl<B: Layer, S: Layer> Residual<B, S> {
    /// For a body that changes the shape.
    pub fn with_shortcut(body: B, shortcut: S) -> Self {
        Self { body, shortcut }
    }
}

impl<B: Layer, S: Layer> Layer for Residual<B, S> {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        // The shortcut goes first, so that the sum can fuse with the end of the body.
        let shortcut = self.shortcut.forward(cx, x);
        let y = self.body.forward(cx, x);
        if y.dims() != shortcut.dims() {
            let message = format!(
                "Residual: the body gives {:?}, but the shortcut {:?}; give it a shortcut that fits",
                y.dims(),
                shortcut.dims()
            );
            return cx.fail(Error::new(ErrorKind::Shape, message));
        }
        y + shortcut
    }
}

/// Runs a layer in eval mode, without gradients for its parameters, as [`Cx::frozen`] does.
/// Leave those parameters out of the optimizer's.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::layers::*};
/// let mut vars = Vars::new(Device::best(), 0);
/// let model = Sequential::new()
///     .then(Frozen::new(Dense::new(vars.scope("base"), 8, 4)))
///     .then(Dense::new(vars.scope("head"), 4, 2));
/// let params = vars.params("head");
/// # assert_eq!(params.len(), 2);
/// ```
#[derive(Clone, Debug)]
pub struct Frozen<L>(L);

impl<L: Layer> Frozen<L> {
    /// Freezes `layer`.
    pub fn new(layer: L) -> Self {
        Self(layer)
    }
}

impl<L: Layer> Layer for Frozen<L> {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        let caller = std::panic::Location::caller();
        cx.frozen(|cx| {
            bitgrad_autograd::internal::called_from(cx, caller, || self.0.forward(cx, x))
        })
    }

    fn ends_in_softmax(&self) -> bool {
        self.0.ends_in_softmax()
    }
}

/// A classifier whose predictions are probabilities: Keras's final `activation="softmax"`.
///
/// `predict`, `Predictor` and `export` apply a softmax over the last axis, also when this is the
/// last layer of a [`Sequential`]. [`forward`](Layer::forward) gives the logits, which is what a
/// loss or a later layer gets. For several outputs, see
/// [`Network::with_softmax`](crate::Network::with_softmax).
#[derive(Clone, Debug)]
pub struct WithSoftmax<L>(L);

impl<L: Layer> WithSoftmax<L> {
    /// For a `layer` that gives logits.
    pub fn new(layer: L) -> Self {
        Self(layer)
    }
}

impl<L: Layer> Layer for WithSoftmax<L> {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        self.0.forward(cx, x)
    }

    fn ends_in_softmax(&self) -> bool {
        true
    }
}

/// A closure as a layer: `Lambda::new(|_, x| x / 127.5 - 1.0)`.
#[derive(Clone)]
pub struct Lambda<F>(F);

impl<F: Fn(&Cx, &Tensor) -> Tensor + Send + Sync> Lambda<F> {
    /// From what its `forward` does.
    pub fn new(forward: F) -> Self {
        Self(forward)
    }
}

impl<F: Fn(&Cx, &Tensor) -> Tensor + Send + Sync> Layer for Lambda<F> {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        self.0(cx, x)
    }
}

impl<F> fmt::Debug for Lambda<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Lambda")
    }
}
