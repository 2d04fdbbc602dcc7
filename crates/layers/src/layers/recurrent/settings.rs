//! A plain description of a recurrent layer, and how it becomes variables.

use std::sync::Arc;

use bitgrad_autograd::internal::{first_value, with_trainable};
use bitgrad_autograd::{Error, ErrorKind, Initializer, Regularizer, Scope, Tensor};

use super::cell::Cell;
use super::{Parts, Recurrent};
use crate::layers::Activation;
use crate::layers::product::settings::stage;
use crate::layers::product::shape::{LayerKind, LayerShape};
use crate::layers::weight::WeightSettings;
use crate::quantizers::{Attached, Quantizer};

/// All that describes a recurrent layer. A [`RecurrentBuilder`](super::RecurrentBuilder) fills one in,
/// and so does the importer. The builder's methods of the same names say more.
#[derive(Clone, Debug)]
pub struct RecurrentSettings {
    /// Its kind.
    pub cell: Cell,
    /// The input's channels.
    pub inputs: usize,
    /// The state's.
    pub units: usize,
    /// That of the candidate state.
    pub activation: Activation,
    /// That of the gates.
    pub recurrent_activation: Activation,
    /// `[inputs, gates * units]`.
    pub kernel: WeightSettings,
    /// `[units, gates * units]`.
    pub recurrent_kernel: WeightSettings,
    /// Whether a bias is added.
    pub has_bias: bool,
    /// `[gates * units]`, or `[2, gates * units]` in a GRU that resets after its product.
    pub bias: WeightSettings,
    /// Whether an LSTM's forget gate starts with a bias of 1, unless the bias is given a value.
    pub unit_forget_bias: bool,
    /// What the input goes through before its product.
    pub input_quantizer: Option<Arc<dyn Quantizer>>,
    /// What the state goes through before its product.
    pub state_quantizer: Option<Arc<dyn Quantizer>>,
    /// The share of the input's channels that training drops.
    pub dropout: f32,
    /// The same for the state, in its product.
    pub recurrent_dropout: f32,
    /// Whether the output has every step.
    pub return_sequences: bool,
    /// Whether it starts at the end.
    pub go_backwards: bool,
    /// Whether a masked step gives zeros.
    pub zero_output_for_mask: bool,
    /// Masks the steps whose inputs all have this value.
    pub mask_value: Option<f32>,
    /// A penalty on the output.
    pub activity_regularizer: Option<Regularizer>,
    /// Whether the kernels, the bias and what the quantizers learn are parameters.
    pub trainable: bool,
}

impl RecurrentSettings {
    /// With Keras's defaults, and one quantizer for the input, the state and both kernels.
    pub fn new(
        cell: Cell,
        inputs: usize,
        units: usize,
        quantizer: Option<Arc<dyn Quantizer>>,
    ) -> Self {
        let kernel = |initializer| WeightSettings {
            quantizer: quantizer.clone(),
            ..WeightSettings::new(initializer)
        };
        Self {
            cell,
            inputs,
            units,
            activation: Activation::Tanh,
            recurrent_activation: Activation::Sigmoid,
            kernel: kernel(Initializer::GlorotUniform),
            recurrent_kernel: kernel(Initializer::Orthogonal(1.0)),
            has_bias: true,
            bias: WeightSettings::new(Initializer::Zeros),
            unit_forget_bias: true,
            input_quantizer: quantizer.clone(),
            state_quantizer: quantizer,
            dropout: 0.0,
            recurrent_dropout: 0.0,
            return_sequences: false,
            go_backwards: false,
            zero_output_for_mask: false,
            mask_value: None,
            activity_regularizer: None,
            trainable: true,
        }
    }

    /// The weights that the layer has, in the order in which it makes them, each with the name of
    /// its variable.
    pub fn weights(&mut self) -> impl Iterator<Item = (&'static str, &mut WeightSettings)> {
        let kernels =
            [("kernel", &mut self.kernel), ("recurrent_kernel", &mut self.recurrent_kernel)];
        kernels.into_iter().chain(self.has_bias.then_some(("bias", &mut self.bias)))
    }

    /// Makes the layer and its variables. A mistake in the settings goes to [`Scope::fail`].
    #[track_caller]
    pub fn build(self, mut scope: Scope<'_>) -> Recurrent {
        let Self { cell, inputs, units, trainable, .. } = self;
        for rate in [self.dropout, self.recurrent_dropout] {
            if !(0.0..1.0).contains(&rate) {
                let message =
                    format!("a rate of dropout must be at least 0 and less than 1, not {rate}");
                scope.fail(Error::new(ErrorKind::Usage, message));
            }
        }
        let width = units.saturating_mul(cell.gates());
        let dense = |inputs| LayerShape::new(LayerKind::Dense, 0, inputs, width, Vec::new());
        let mut attach = |name: &str, quantizer: &Option<_>, channels| {
            Attached::optional(
                with_trainable(scope.scope(name), trainable),
                quantizer.clone(),
                channels,
            )
        };
        let input_quantizer = attach("input_quantizer", &self.input_quantizer, inputs);
        let state_quantizer = attach("state_quantizer", &self.state_quantizer, units);
        let kernel = stage(&mut scope, "kernel", dense(inputs), &self.kernel, trainable);
        let recurrent_kernel =
            stage(&mut scope, "recurrent_kernel", dense(units), &self.recurrent_kernel, trainable);

        let mut bias = None;
        if self.has_bias {
            let mut settings = self.bias.clone();
            if cell == Cell::Lstm && self.unit_forget_bias && settings.value.is_none() {
                // A failure is reported when the variable is made.
                let drawn =
                    first_value(&scope.var("bias", [width]).initializer(settings.initializer));
                settings.value = drawn.ok().and_then(|drawn| {
                    let mut values = drawn.to_vec::<f32>();
                    values[units..2 * units].fill(1.0);
                    Tensor::new(&values, [width]).ok()
                });
            }
            let rows: &[usize] = if cell == (Cell::Gru { reset_after: true }) { &[2] } else { &[] };
            bias = Some(settings.make(&mut scope, "bias", &[rows, &[width]].concat(), trainable));
        }
        let path = scope.path().into();
        Recurrent(Arc::new(Parts {
            path,
            settings: self,
            input_quantizer,
            state_quantizer,
            kernel,
            recurrent_kernel,
            bias,
        }))
    }

    pub(super) fn activations(&self) -> [Activation; 2] {
        [self.activation, self.recurrent_activation]
    }
}
