//! The options of a network of the zoo.

use std::cell::RefCell;
use std::sync::Arc;

use bitgrad_autograd::Scope;
use bitgrad_layers::quantizers::Quantizer;

use crate::overrides::{Choice, Overrides};
use crate::stack::Stack;
use crate::{Architecture, Built};

/// The settings of a published network. They apply to the layers that it quantizes, and leave the
/// paths of its variables as they are, so one stage of training can start from another's checkpoint.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_zoo::*};
/// let mut vars = Vars::new(Device::best(), 0);
/// let first_stage = Architecture::MnistTutorial
///     .builder(vars.scope("net"), [28, 28, 1])
///     .classes(10)
///     .float_weights()
///     .build();
/// assert!(vars.params("net").iter().all(|param| !param.is_binary()));
/// ```
#[derive(Debug)]
#[must_use = "the network is made by `build`"]
pub struct ArchitectureBuilder<'v> {
    architecture: Architecture,
    scope: Scope<'v>,
    input_shape: [usize; 3],
    classes: Option<usize>,
    overrides: Overrides,
}

impl Architecture {
    /// As [`build_without_top`](Self::build_without_top), with settings to change.
    pub fn builder(self, scope: Scope<'_>, input_shape: [usize; 3]) -> ArchitectureBuilder<'_> {
        let overrides = Overrides::default();
        ArchitectureBuilder { architecture: self, scope, input_shape, classes: None, overrides }
    }
}

impl ArchitectureBuilder<'_> {
    /// Gives it its top, which ends in the logits of so many classes.
    pub fn classes(self, classes: usize) -> Self {
        Self { classes: Some(classes), ..self }
    }

    /// Takes the place of the network's own. ReActNet's thresholds stay in front of it.
    pub fn input_quantizer(mut self, quantizer: impl Quantizer) -> Self {
        self.overrides.inputs = Choice::Given(Arc::new(quantizer));
        self
    }

    /// Takes the place of the network's own.
    pub fn kernel_quantizer(mut self, quantizer: impl Quantizer) -> Self {
        self.overrides.kernels = Choice::Given(Arc::new(quantizer));
        self
    }

    /// Clamps activations to the range of their quantizer, and does not round them. Most of these
    /// networks have no other nonlinearity.
    pub fn float_activations(mut self) -> Self {
        self.overrides.inputs = Choice::Float;
        self
    }

    /// Uses the kernels as they are, with no constraint.
    pub fn float_weights(mut self) -> Self {
        self.overrides.kernels = Choice::Float;
        self
    }

    /// Makes the network and its variables. See [`Architecture::build`].
    pub fn build(self) -> Built {
        let Self { architecture, scope, input_shape, classes, overrides } = self;
        let (path, scope) = (scope.path().into(), RefCell::new(scope));
        let y = architecture.stacked(Stack::new(&scope, &overrides, input_shape), classes);
        let output_shape = classes.map_or_else(|| y.shape().into(), |classes| vec![classes]);
        let (layers, features) = y.into_parts();
        Built { architecture, path, input_shape, output_shape, layers, features }
    }
}
