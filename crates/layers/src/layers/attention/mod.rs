//! Multi-head attention.

pub(crate) mod heads;

use std::sync::Arc;

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Cx, Error, ErrorKind, Scope, Tensor};

use self::heads::Heads;
use super::product::ProductLayer;
use super::product::settings::ProductSettings;
use super::product::shape::{LayerKind, LayerShape};
use super::weight::weight_options;
use super::{RmsNorm, Rotary};
use crate::Layer;
use crate::quantizers::OptionalQuantizer;

/// Attention over `[batch, length, width]`, between four dense layers: `query`, `key`, `value` and
/// `output`. As a [`Layer`], a sequence attends to itself.
///
/// Its memory grows with the length, and not with its square. See [`Tensor::attention`].
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::{*, layers::*, quantizers::*}};
/// let mut vars = Vars::new(Device::best(), 0);
/// let attention = MultiHeadAttention::builder(vars.scope("attention"), 64, 4, 16)
///     .key_value_heads(2)
///     .causal(true)
///     .rotary(Rotary::new(10_000.0))
///     .input_quantizer(AbsMax)
///     .kernel_quantizer(AbsMean)
///     .build();
/// let y = Step::eval(|cx, [x]| [attention.forward(cx, x)]).run(&vars, &[Tensor::ones([2, 9, 64])])?;
/// assert_eq!(y[0].shape(), [2, 9, 64]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct MultiHeadAttention(Arc<Parts>);

#[derive(Debug)]
struct Parts {
    path: String,
    inputs: [ProductLayer; 3],
    heads: Heads,
    norm: Option<RmsNorm>,
    output: ProductLayer,
}

impl MultiHeadAttention {
    /// In floats, with biases, and with every query seeing every key.
    #[track_caller]
    pub fn new(scope: Scope<'_>, width: usize, heads: usize, head_width: usize) -> Self {
        Self::builder(scope, width, heads, head_width).build()
    }

    /// As [`new`](Self::new), with settings to change.
    pub fn builder(
        scope: Scope<'_>,
        width: usize,
        heads: usize,
        head_width: usize,
    ) -> MultiHeadAttentionBuilder<'_> {
        let shape = LayerShape::new(LayerKind::Dense, 0, width, width, Vec::new());
        MultiHeadAttentionBuilder {
            scope,
            source_width: width,
            heads: Heads {
                heads,
                key_value_heads: heads,
                head_width,
                causal: false,
                rotary: None,
                cache_capacity: None,
                dropout: 0.0,
            },
            norm_epsilon: None,
            dense: ProductSettings::new(shape, None),
        }
    }

    /// Lets each position of `x` attend to `source`, which gives the keys and values.
    ///
    /// `mask` is true where a key may be seen: `[batch, source length]` for padding, or
    /// `[batch, length, source length]`, or `[batch, heads, length, source length]`. Any of those
    /// sizes may be 1.
    #[track_caller]
    pub fn call(&self, cx: &Cx, x: &Tensor, source: &Tensor, mask: Option<&Tensor>) -> Tensor {
        let Parts { path, inputs: [query, key, value], heads, norm, output } = &*self.0;
        let operands = [query.forward(cx, x), key.forward(cx, source), value.forward(cx, source)];
        let y = cx.named(path, || {
            let mask = mask.map(|mask| match *mask.dims() {
                [batch, keys] => mask.reshape([batch, 1, 1, keys]),
                [_, _, _] => mask.unsqueeze(1),
                _ => mask.clone(),
            });
            heads.attend(cx, operands.each_ref(), mask.as_ref())
        });
        output.forward(cx, &norm.iter().fold(y, |y, norm| norm.forward(cx, &y)))
    }
}

impl Layer for MultiHeadAttention {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        self.call(cx, x, x, None)
    }
}

/// The settings of a [`MultiHeadAttention`]. Those of kernels and biases hold for all four dense layers.
#[derive(Debug)]
#[must_use = "the layer is made by `build`"]
pub struct MultiHeadAttentionBuilder<'v> {
    scope: Scope<'v>,
    source_width: usize,
    heads: Heads,
    norm_epsilon: Option<f32>,
    dense: ProductSettings,
}

impl MultiHeadAttentionBuilder<'_> {
    /// Fewer heads for keys and values, each shared by neighbouring heads of queries.
    pub fn key_value_heads(mut self, heads: usize) -> Self {
        self.heads.key_value_heads = heads;
        self
    }

    /// The width of what [`call`](MultiHeadAttention::call) takes keys and values from, if it is
    /// not the layer's own.
    pub fn source_width(self, source_width: usize) -> Self {
        Self { source_width, ..self }
    }

    /// With true, a position sees only itself and those before it.
    pub fn causal(mut self, causal: bool) -> Self {
        self.heads.causal = causal;
        self
    }

    /// Turns queries and keys by their positions.
    pub fn rotary(mut self, rotary: Rotary) -> Self {
        self.heads.rotary = Some(rotary);
        self
    }

    /// How many positions the key-value cache holds when a causal layer is exported for streaming.
    /// It does not limit whole sequences.
    pub fn cache_capacity(mut self, positions: usize) -> Self {
        self.heads.cache_capacity = Some(positions);
        self
    }

    /// The share of the attention weights that training drops. Above 0, training holds all the
    /// weights, so its memory grows with the square of the length.
    pub fn dropout(mut self, rate: f32) -> Self {
        self.heads.dropout = rate;
        self
    }

    /// Puts an [`RmsNorm`] with this epsilon in front of the output layer, as BitNet does.
    pub fn output_norm(self, epsilon: f32) -> Self {
        Self { norm_epsilon: Some(epsilon), ..self }
    }

    /// Whether the dense layers add biases. The default is true.
    pub fn use_bias(mut self, use_bias: bool) -> Self {
        self.dense.has_bias = use_bias;
        self
    }

    /// What each dense layer's input goes through. The default is `None`.
    pub fn input_quantizer(mut self, quantizer: impl OptionalQuantizer) -> Self {
        self.dense.input_quantizer = quantizer.into_option();
        self
    }

    /// What each kernel goes through. The default is `None`.
    pub fn kernel_quantizer(mut self, quantizer: impl OptionalQuantizer) -> Self {
        self.dense.kernel.quantizer = quantizer.into_option();
        self
    }

    weight_options!(dense.kernel, "each kernel": kernel_initializer, kernel_regularizer, kernel_constraint);
    weight_options!(dense.bias, "each bias": bias_initializer, bias_regularizer, bias_constraint);

    /// With false, its variables are fixed, and are not among the parameters.
    pub fn trainable(mut self, trainable: bool) -> Self {
        self.dense.trainable = trainable;
        self
    }

    /// Makes the layer and its variables.
    #[track_caller]
    pub fn build(self) -> MultiHeadAttention {
        let Self { mut scope, source_width, heads, norm_epsilon, dense } = self;
        if let Some(mistake) = mistake(&heads) {
            scope.fail(Error::new(ErrorKind::Usage, mistake));
        }
        let width = dense.shape.inputs;
        let [wide, narrow] = [heads.heads, heads.key_value_heads]
            .map(|count| count.saturating_mul(heads.head_width));
        let build = |scope: Scope<'_>, inputs, outputs| {
            let shape = LayerShape::new(LayerKind::Dense, 0, inputs, outputs, Vec::new());
            ProductSettings { shape, ..dense.clone() }.build(scope)
        };
        let inputs = [
            build(scope.scope("query"), width, wide),
            build(scope.scope("key"), source_width, narrow),
            build(scope.scope("value"), source_width, narrow),
        ];
        let norm = norm_epsilon.map(|epsilon| {
            let norm = RmsNorm::builder(scope.scope("output_norm"), wide);
            norm.epsilon(epsilon).trainable(dense.trainable).build()
        });
        let output = build(scope.scope("output"), wide, width);
        MultiHeadAttention(Arc::new(Parts {
            path: scope.path().into(),
            inputs,
            heads,
            norm,
            output,
        }))
    }
}

fn mistake(
    &Heads { heads, key_value_heads, head_width, dropout, ref rotary, .. }: &Heads,
) -> Option<String> {
    if key_value_heads == 0 || !heads.is_multiple_of(key_value_heads) {
        Some(format!("{heads} heads cannot share {key_value_heads} heads of keys and values"))
    } else if rotary.is_some() && head_width % 2 == 1 {
        Some(format!("rotary positions need an even head width, not {head_width}"))
    } else if !(0.0..1.0).contains(&dropout) {
        Some(format!("the dropout rate must be at least 0 and less than 1, not {dropout}"))
    } else {
        None
    }
}
