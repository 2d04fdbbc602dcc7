//! BitNet b1.58 (Ma et al., 2024), a language model with ternary weights.

use bitgrad_autograd::{Cx, Initializer, Scope, Tensor};
use bitgrad_layers::Layer;
use bitgrad_layers::layers::{Embedding, MultiHeadAttention, QuantDense, RmsNorm, Rotary};
use bitgrad_layers::quantizers::{AbsMax, AbsMean};

const EPSILON: f32 = 1e-5;
const INITIALIZER: Initializer = Initializer::RandomNormal(0.0, 0.02);

/// BitNet b1.58, as transformers' `BitNetForCausalLM` computes it. It turns `[batch, length]` tokens
/// into `[batch, length, tokens]` logits for the token that follows each.
///
/// Its blocks multiply 8-bit activations by ternary weights. The embedding, the norms and the head
/// are floats. Exported for streaming, it keeps a key-value cache.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::Layer, bitgrad_zoo::BitNet};
/// let mut vars = Vars::new(Device::best(), 0);
/// let model = BitNet::builder(vars.scope("net"), 100, 64, 2).heads(4).key_value_heads(2).build();
/// let logits = Step::eval(|cx, [x]| [model.forward(cx, x)]).run(&vars, &[Tensor::from([[3, 1, 4]])])?;
/// assert_eq!(logits[0].shape(), [1, 3, 100]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct BitNet {
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
    /// A row for each token. Without it, the embedding's serve.
    head: Option<Embedding>,
}

#[derive(Clone, Debug)]
struct Block {
    path: String,
    attention_norm: RmsNorm,
    attention: MultiHeadAttention,
    mlp_norm: RmsNorm,
    gate: QuantDense,
    up: QuantDense,
    down_norm: RmsNorm,
    down: QuantDense,
}

impl BitNet {
    /// For a vocabulary of so many tokens, each `width` numbers between the blocks.
    pub fn builder(
        scope: Scope<'_>,
        tokens: usize,
        width: usize,
        blocks: usize,
    ) -> BitNetBuilder<'_> {
        BitNetBuilder {
            scope,
            tokens,
            width,
            blocks,
            heads: (width / 128).max(1),
            key_value_heads: None,
            hidden_width: width.saturating_mul(27) / 10,
            rotary: Rotary::new(500_000.0),
            cache_capacity: 4096,
            tie_embeddings: true,
        }
    }
}

impl Layer for BitNet {
    #[track_caller]
    fn forward(&self, cx: &Cx, tokens: &Tensor) -> Tensor {
        let x = self.blocks.iter().fold(self.embedding.forward(cx, tokens), |x, block| {
            cx.named(&block.path, || block.forward(cx, &x))
        });
        self.head.as_ref().unwrap_or(&self.embedding).logits(cx, &self.norm.forward(cx, &x))
    }
}

impl Layer for Block {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        let x = x + self.attention.forward(cx, &self.attention_norm.forward(cx, x));
        let normalized = self.mlp_norm.forward(cx, &x);
        let gate = self.gate.forward(cx, &normalized).relu().square();
        let hidden = gate * self.up.forward(cx, &normalized);
        (x + self.down.forward(cx, &self.down_norm.forward(cx, &hidden))).cast(cx.dtype())
    }
}

/// The settings of a [`BitNet`]. The defaults have the proportions of the published 2B model, which is
/// `BitNet::builder(scope, 128_256, 2560, 30).key_value_heads(5)`.
#[derive(Debug)]
#[must_use = "the network is made by `build`"]
pub struct BitNetBuilder<'v> {
    scope: Scope<'v>,
    tokens: usize,
    width: usize,
    blocks: usize,
    heads: usize,
    key_value_heads: Option<usize>,
    hidden_width: usize,
    rotary: Rotary,
    cache_capacity: usize,
    tie_embeddings: bool,
}

impl BitNetBuilder<'_> {
    /// The heads that share the width. The default is one for each 128 of it.
    pub fn heads(self, heads: usize) -> Self {
        Self { heads, ..self }
    }

    /// The heads of keys and values. The default is one for each head.
    pub fn key_value_heads(self, heads: usize) -> Self {
        Self { key_value_heads: Some(heads), ..self }
    }

    /// The width within each block's MLP. The default is 2.7 times the model's.
    pub fn hidden_width(self, hidden_width: usize) -> Self {
        Self { hidden_width, ..self }
    }

    /// The positions that attention turns by. The default has a `theta` of 500,000.
    pub fn rotary(self, rotary: Rotary) -> Self {
        Self { rotary, ..self }
    }

    /// The most tokens that a streaming model can take before it is reset. The default is 4,096.
    pub fn cache_capacity(self, cache_capacity: usize) -> Self {
        Self { cache_capacity, ..self }
    }

    /// Whether the head is the embedding's table. The default is true.
    pub fn tie_embeddings(self, tie_embeddings: bool) -> Self {
        Self { tie_embeddings, ..self }
    }

    /// Makes the network and its variables.
    #[track_caller]
    pub fn build(mut self) -> BitNet {
        let Self { tokens, width, .. } = self;
        let table = |scope: Scope<'_>| {
            Embedding::builder(scope, tokens, width).embeddings_initializer(INITIALIZER).build()
        };
        BitNet {
            embedding: table(self.scope.scope("embedding")),
            blocks: (0..self.blocks).map(|number| self.block(number)).collect(),
            norm: norm(self.scope.scope("norm"), width),
            head: (!self.tie_embeddings).then(|| table(self.scope.scope("head"))),
        }
    }

    fn block(&mut self, number: usize) -> Block {
        let Self { width, heads, hidden_width, .. } = *self;
        let mut scope = self.scope.scope(format_args!("block{number}"));
        let head_width = width.checked_div(heads).unwrap_or(0);
        Block {
            path: scope.path().into(),
            attention_norm: norm(scope.scope("attention_norm"), width),
            attention: MultiHeadAttention::builder(
                scope.scope("attention"),
                width,
                heads,
                head_width,
            )
            .key_value_heads(self.key_value_heads.unwrap_or(heads))
            .causal(true)
            .rotary(self.rotary.clone())
            .cache_capacity(self.cache_capacity)
            .output_norm(EPSILON)
            .use_bias(false)
            .input_quantizer(AbsMax)
            .kernel_quantizer(AbsMean)
            .kernel_initializer(INITIALIZER)
            .build(),
            mlp_norm: norm(scope.scope("mlp_norm"), width),
            gate: bit_linear(scope.scope("gate"), width, hidden_width),
            up: bit_linear(scope.scope("up"), width, hidden_width),
            down_norm: norm(scope.scope("down_norm"), hidden_width),
            down: bit_linear(scope.scope("down"), hidden_width, width),
        }
    }
}

fn norm(scope: Scope<'_>, channels: usize) -> RmsNorm {
    RmsNorm::builder(scope, channels).epsilon(EPSILON).build()
}

fn bit_linear(scope: Scope<'_>, inputs: usize, outputs: usize) -> QuantDense {
    let dense = QuantDense::builder(scope, inputs, outputs).use_bias(false);
    dense.input_quantizer(AbsMax).kernel_quantizer(AbsMean).kernel_initializer(INITIALIZER).build()
}
