//! The vocabulary that the networks are written in.

use std::cell::RefCell;
use std::fmt::Display;
use std::sync::Arc;

use bitgrad_autograd::internal::is_under;
use bitgrad_autograd::{Error, ErrorKind, Initializer, Regularizer, Scope};
use bitgrad_layers::Layer;
use bitgrad_layers::layers::{
    Activation, AveragePool2d, BatchNorm, Branches, Conv2d, Dense, DepthwiseConv2d, Flatten,
    GlobalAveragePool2d, LayerBuilder, MaxPool2d, Merge, QuantConv2d, QuantDense, Residual,
    Sequential,
};
use bitgrad_layers::quantizers::Quantizer;

use crate::features::Feature;
use crate::overrides::{Overrides, Published};
use crate::window::Window;

/// Layers in sequence, and the shape that they end in. Products have no bias unless they are given one.
pub(crate) struct Stack<'a, 'v> {
    scope: &'a RefCell<Scope<'v>>,
    overrides: &'a Overrides,
    prefix: String,
    style: Style,
    layers: Sequential,
    features: Vec<Feature>,
    size: [usize; 2],
    channels: usize,
}

/// The settings that layers get from here on.
#[derive(Clone)]
struct Style {
    initializer: Initializer,
    regularizer: Option<Regularizer>,
    quantizers: Published,
    momentum: f32,
    epsilon: f32,
    gamma: bool,
}

impl<'a, 'v> Stack<'a, 'v> {
    /// With Keras's defaults, and `SteSign`.
    pub fn new(
        scope: &'a RefCell<Scope<'v>>,
        overrides: &'a Overrides,
        [height, width, channels]: [usize; 3],
    ) -> Self {
        let style = Style {
            initializer: Initializer::GlorotUniform,
            regularizer: None,
            quantizers: Published::default(),
            momentum: 0.99,
            epsilon: 1e-3,
            gamma: true,
        };
        let (prefix, layers, features) = Default::default();
        Self { scope, overrides, prefix, style, layers, features, size: [height, width], channels }
    }

    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    pub fn channels(&self) -> usize {
        self.channels
    }

    pub fn shape(&self) -> [usize; 3] {
        [self.size[0], self.size[1], self.channels]
    }

    /// The layers, and the feature maps in front of the top.
    pub fn into_parts(mut self) -> (Sequential, Vec<Feature>) {
        self.features.retain(|feature| !is_under(&feature.name, "top"));
        (self.layers, self.features)
    }

    pub fn initializer(mut self, initializer: Initializer) -> Self {
        self.style.initializer = initializer;
        self
    }

    pub fn regularizer(mut self, regularizer: Regularizer) -> Self {
        self.style.regularizer = Some(regularizer);
        self
    }

    pub fn quantizers(mut self, input: impl Quantizer, kernel: impl Quantizer) -> Self {
        self.style.quantizers.input = Arc::new(input);
        self.style.quantizers.kernel = Arc::new(kernel);
        self
    }

    pub fn least_input(mut self, least: f32) -> Self {
        self.style.quantizers.least_input = least;
        self
    }

    pub fn with_thresholds(mut self) -> Self {
        self.style.quantizers.has_thresholds = true;
        self
    }

    pub fn norms(mut self, momentum: f32, epsilon: f32) -> Self {
        (self.style.momentum, self.style.epsilon) = (momentum, epsilon);
        self
    }

    pub fn without_gamma(mut self) -> Self {
        self.style.gamma = false;
        self
    }

    /// An empty stack that starts where this one ends, and whose variables lie under `name`.
    pub fn branch(&self, name: impl Display) -> Self {
        let prefix = format!("{}{name}/", self.prefix);
        Self {
            prefix,
            style: self.style.clone(),
            layers: Sequential::new(),
            features: Vec::new(),
            ..*self
        }
    }

    /// Goes on with a branch.
    pub fn chain(self, branch: Self) -> Self {
        Self { size: branch.size, channels: branch.channels, ..self }
            .then(branch.layers)
            .marked(&branch.prefix)
    }

    /// Goes on with the sum of two branches.
    pub fn residual(self, body: Self, shortcut: Self) -> Self {
        if body.size != shortcut.size {
            self.refuse(format!(
                "a shortcut is {:?} where its block is {:?}",
                shortcut.size, body.size
            ));
        }
        let sum = Residual::with_shortcut(body.layers, shortcut.layers);
        Self { size: body.size, channels: body.channels, ..self }.then(sum).marked(&body.prefix)
    }

    /// Adds a branch to its input.
    pub fn add(self, body: Self) -> Self {
        self.then(Residual::new(body.layers)).marked(&body.prefix)
    }

    /// Appends a branch's channels to its input's.
    pub fn concatenate(self, new: Self) -> Self {
        let both =
            Branches::new(Merge::Concatenate(-1)).branch(Sequential::new()).branch(new.layers);
        Self { channels: self.channels + new.channels, ..self }.then(both).marked(&new.prefix)
    }

    /// Goes on with a branch times a gate.
    pub fn gated(self, body: Self, gate: Self) -> Self {
        let product = Branches::new(Merge::Multiply).branch(gate.layers).branch(body.layers);
        Self { size: body.size, channels: body.channels, ..self }.then(product)
    }

    /// A layer that keeps the shape.
    pub fn then(mut self, layer: impl Layer + 'static) -> Self {
        self.layers.push(layer);
        self
    }

    /// A layer with variables, made from its scope and its input's channels.
    pub fn named<L: Layer + 'static>(
        self,
        name: impl Display,
        make: impl FnOnce(Scope<'_>, usize) -> L,
    ) -> Self {
        let path = format!("{}{name}", self.prefix);
        let layer = make(self.scope.borrow_mut().scope(&path), self.channels);
        self.then(layer).marked(&path)
    }

    pub fn conv(self, name: &str, outputs: usize, window: Window) -> Self {
        self.conv_with(name, outputs, window, |conv| conv)
    }

    pub fn conv_with(
        self,
        name: &str,
        outputs: usize,
        window: Window,
        change: impl Change<Conv2d>,
    ) -> Self {
        let Style { initializer, regularizer, .. } = self.style.clone();
        let conv = |scope: Scope<'_>, inputs| {
            let conv = Conv2d::builder(scope, inputs, outputs, window.size).use_bias(false);
            let conv = conv.strides(window.stride).padding(window.padding);
            change(conv.kernel_initializer(initializer).kernel_regularizer(regularizer)).build()
        };
        self.named(name, conv).slid(window).with_channels(outputs)
    }

    pub fn quant_conv(self, name: &str, outputs: usize, window: Window) -> Self {
        self.quant_conv_with(name, outputs, window, |conv| conv)
    }

    pub fn quant_conv_with(
        self,
        name: &str,
        outputs: usize,
        window: Window,
        change: impl Change<QuantConv2d>,
    ) -> Self {
        let Style { initializer, regularizer, quantizers, .. } = self.style.clone();
        let [input_quantizer, kernel_quantizer] = self.overrides.instead_of(&quantizers);
        let conv = |scope: Scope<'_>, inputs| {
            let conv = QuantConv2d::builder(scope, inputs, outputs, window.size).use_bias(false);
            let conv = conv.strides(window.stride).padding(window.padding);
            let conv = conv.input_quantizer(input_quantizer).kernel_quantizer(kernel_quantizer);
            change(conv.kernel_initializer(initializer).kernel_regularizer(regularizer)).build()
        };
        self.named(name, conv).slid(window).with_channels(outputs)
    }

    pub fn depthwise_with(
        self,
        name: &str,
        window: Window,
        change: impl Change<DepthwiseConv2d>,
    ) -> Self {
        let conv = |scope: Scope<'_>, inputs| {
            let conv = DepthwiseConv2d::builder(scope, inputs, window.size).use_bias(false);
            change(conv.strides(window.stride).padding(window.padding)).build()
        };
        self.named(name, conv).slid(window)
    }

    pub fn dense(self, name: &str, outputs: usize, bias: bool) -> Self {
        let Style { initializer, regularizer, .. } = self.style.clone();
        let dense = |scope: Scope<'_>, inputs| {
            let dense = Dense::builder(scope, inputs, outputs).use_bias(bias);
            dense.kernel_initializer(initializer).kernel_regularizer(regularizer).build()
        };
        self.named(name, dense).with_channels(outputs)
    }

    pub fn quant_dense(self, name: &str, outputs: usize) -> Self {
        let [input_quantizer, kernel_quantizer] = self.overrides.instead_of(&self.style.quantizers);
        let dense = |scope: Scope<'_>, inputs| {
            let dense = QuantDense::builder(scope, inputs, outputs).use_bias(false);
            dense.input_quantizer(input_quantizer).kernel_quantizer(kernel_quantizer).build()
        };
        self.named(name, dense).with_channels(outputs)
    }

    pub fn norm(self, name: &str) -> Self {
        let Style { momentum, epsilon, gamma, .. } = self.style;
        self.named(name, |scope, channels| {
            BatchNorm::builder(scope, channels)
                .momentum(momentum)
                .epsilon(epsilon)
                .scale(gamma)
                .build()
        })
    }

    pub fn relu(self) -> Self {
        self.then(Activation::Relu)
    }

    pub fn max_pool(self, window: Window) -> Self {
        self.then(MaxPool2d::new(window.size).strides(window.stride).padding(window.padding))
            .slid(window)
    }

    pub fn average_pool(self, window: Window) -> Self {
        self.then(AveragePool2d::new(window.size).strides(window.stride).padding(window.padding))
            .slid(window)
    }

    pub fn global_pool(self) -> Self {
        Self { size: [1, 1], ..self }.then(GlobalAveragePool2d::new())
    }

    pub fn flatten(self) -> Self {
        let channels = self.size.into_iter().fold(self.channels, usize::saturating_mul);
        Self { size: [1, 1], channels, ..self }.then(Flatten::new())
    }

    /// The usual top, if one is wanted.
    pub fn classifier(self, classes: Option<usize>) -> Self {
        let Some(classes) = classes else { return self };
        self.global_pool().dense("top/logits", classes, true)
    }

    /// Records what the last layer did to the channels.
    pub fn with_channels(self, channels: usize) -> Self {
        Self { channels, ..self }.resized()
    }

    /// Makes the last layer's output a feature map.
    fn marked(mut self, path: &str) -> Self {
        let (name, depth) = (path.trim_end_matches('/').into(), self.layers.layers().len());
        self.features.push(Feature { name, depth, shape: self.shape() });
        self
    }

    /// Gives the last layer's feature map, if it has one, the present shape.
    fn resized(mut self) -> Self {
        let (depth, shape) = (self.layers.layers().len(), self.shape());
        if let Some(feature) = self.features.last_mut().filter(|feature| feature.depth == depth) {
            feature.shape = shape;
        }
        self
    }

    fn slid(self, window: Window) -> Self {
        let size = self.size.map(|len| window.count(len));
        if size.contains(&0) {
            self.refuse(format!("a window of {} meets a map of {:?}", window.size, self.size));
        }
        Self { size, ..self }.resized()
    }

    fn refuse(&self, reason: String) {
        let message =
            format!("the network does not fit images of this size: {reason}; pad or resize them");
        self.scope.borrow_mut().fail(Error::new(ErrorKind::Shape, message));
    }
}

/// Further settings of one layer.
pub(crate) trait Change<L>:
    for<'v> FnOnce(LayerBuilder<'v, L>) -> LayerBuilder<'v, L>
{
}

impl<L, F: for<'v> FnOnce(LayerBuilder<'v, L>) -> LayerBuilder<'v, L>> Change<L> for F {}
