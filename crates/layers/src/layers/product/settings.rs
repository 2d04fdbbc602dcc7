//! A plain description of a product layer, and how it becomes variables.

use std::sync::Arc;

use bitgrad_autograd::internal::with_trainable;
use bitgrad_autograd::{Initializer, Regularizer, Scope};

use super::ProductLayer;
use super::shape::{LayerKind, LayerShape};
use super::stage::Stage;
use crate::layers::Activation;
use crate::layers::weight::WeightSettings;
use crate::quantizers::{Attached, Quantizer};

/// All that describes a dense, convolutional or locally connected layer. A
/// [`LayerBuilder`](super::LayerBuilder) fills one in, and so does the importer.
#[derive(Clone, Debug)]
pub struct ProductSettings {
    /// In a separable layer, that of the depthwise stage.
    pub shape: LayerShape,
    /// What the input goes through first.
    pub input_quantizer: Option<Arc<dyn Quantizer>>,
    /// In a separable layer, the depthwise one.
    pub kernel: WeightSettings,
    /// The output channels of a separable layer. `None` in any other.
    pub pointwise_outputs: Option<usize>,
    /// Has a say only in a separable layer.
    pub pointwise: WeightSettings,
    /// Whether a bias is added.
    pub has_bias: bool,
    /// Has a say only with `has_bias`.
    pub bias: WeightSettings,
    /// What is applied to the result.
    pub activation: Activation,
    /// A penalty on the result.
    pub activity_regularizer: Option<Regularizer>,
    /// Whether the kernels, the bias and what the quantizers learn are parameters.
    pub trainable: bool,
}

impl ProductSettings {
    /// With Keras's defaults, and one quantizer for the input and the kernels.
    pub fn new(shape: LayerShape, quantizer: Option<Arc<dyn Quantizer>>) -> Self {
        let kernel = WeightSettings {
            quantizer: quantizer.clone(),
            ..WeightSettings::new(Initializer::GlorotUniform)
        };
        Self {
            shape,
            input_quantizer: quantizer,
            pointwise: kernel.clone(),
            kernel,
            pointwise_outputs: None,
            has_bias: true,
            bias: WeightSettings::new(Initializer::Zeros),
            activation: Activation::Linear,
            activity_regularizer: None,
            trainable: true,
        }
    }

    /// The weights that the layer has, in the order in which it makes them, each with the name of
    /// its variable.
    pub fn weights(&mut self) -> impl Iterator<Item = (&'static str, &mut WeightSettings)> {
        let names = self.weight_names();
        let all = names.into_iter().zip([&mut self.kernel, &mut self.pointwise, &mut self.bias]);
        all.filter_map(|(name, weight)| Some((name?, weight)))
    }

    /// The names of the variables for `kernel`, `pointwise` and `bias`, where the layer has them.
    pub fn weight_names(&self) -> [Option<&'static str>; 3] {
        let is_depthwise = self.shape.kind == LayerKind::Depthwise;
        [
            Some(if is_depthwise { "depthwise_kernel" } else { "kernel" }),
            self.pointwise_outputs.map(|_| "pointwise_kernel"),
            self.has_bias.then_some("bias"),
        ]
    }

    /// Makes the layer and its variables. A mistake in the settings goes to [`Scope::fail`].
    #[track_caller]
    pub fn build(self, mut scope: Scope<'_>) -> ProductLayer {
        let [kernel_name, pointwise_name, bias_name] = self.weight_names();
        let Self { shape, trainable, .. } = self;
        let own_scope = with_trainable(scope.scope("input_quantizer"), trainable);
        let input_quantizer = Attached::optional(own_scope, self.input_quantizer, shape.inputs);
        let name = kernel_name.expect("each layer has a kernel");
        let first = stage(&mut scope, name, shape, &self.kernel, trainable);
        let mut pointwise = None;
        if let Some((name, outputs)) = pointwise_name.zip(self.pointwise_outputs) {
            let LayerShape { rank, outputs: inputs, .. } = first.shape;
            let shape = LayerShape::new(LayerKind::Conv, rank, inputs, outputs, vec![1]);
            pointwise = Some(stage(&mut scope, name, shape, &self.pointwise, trainable));
        }
        let mut bias = None;
        if let Some(name) = bias_name {
            let shape = pointwise.as_ref().unwrap_or(&first).shape.bias_shape();
            bias = Some(self.bias.make(&mut scope, name, &shape, trainable));
        }
        ProductLayer {
            path: scope.path().into(),
            input_quantizer,
            first,
            pointwise,
            bias,
            activation: self.activation,
            activity_regularizer: self.activity_regularizer,
        }
    }
}

#[track_caller]
pub(crate) fn stage(
    scope: &mut Scope<'_>,
    name: &str,
    shape: LayerShape,
    weight: &WeightSettings,
    trainable: bool,
) -> Stage {
    let shape = match shape.checked() {
        Ok(shape) => shape,
        Err(error) => {
            // No step will run now, so any valid shape can stand in.
            scope.fail(error);
            LayerShape::new(LayerKind::Dense, 0, 1, 1, Vec::new())
        }
    };
    let sizes = shape.kernel_shape();
    let own_scope = scope.scope(format_args!("{}_quantizer", name.trim_end_matches("_kernel")));
    let own_scope = with_trainable(own_scope, trainable);
    let quantizer = weight.quantizer.clone().map(|quantizer| {
        Attached::to_kernel(own_scope, quantizer, &sizes, shape.output_channels())
    });
    let kernel = weight.make_quantized(scope, name, &sizes, trainable, quantizer.clone());
    Stage { shape, kernel, quantizer }
}
