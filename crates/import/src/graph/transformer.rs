//! The layers of a language model. Their weights have PyTorch's layouts.

use bitgrad_autograd::Tensor;
use bitgrad_layers::internal::Heads;

#[derive(Clone)]
pub(crate) enum Transformer {
    /// Gives its one weight, so that a lookup and a head can share it. Its operand is unused.
    Table,
    /// `(table, tokens)`. The row of the `padding` token gets no gradient.
    LookUp {
        padding: Option<usize>,
    },
    /// `(x, table)`: the product of `x` with each row.
    Logits,
    RmsNorm {
        epsilon: f32,
    },
    Linear(Box<Linear>),
    /// `(queries, keys, values)`.
    Attention(Box<Heads>),
}

/// A dense layer.
#[derive(Clone)]
pub(crate) struct Linear {
    pub kernel: Kernel,
    pub has_bias: bool,
}

#[derive(Clone)]
#[allow(clippy::large_enum_variant, reason = "a layer has only a few")]
pub(crate) enum Kernel {
    /// A weight, `[outputs, inputs]`.
    Float,
    /// The same, but it and the input go through BitNet's quantizers.
    Latent,
    /// No weight: `[outputs, inputs]` ternary codes and their scale. The input is quantized.
    Packed { codes: Tensor, scale: f32 },
}

impl Transformer {
    /// The names of its parameters.
    pub fn params(&self) -> [Option<&'static str>; 2] {
        match self {
            Self::Table => [Some("weight"), None],
            Self::RmsNorm { .. } => [Some("gamma"), None],
            Self::Linear(linear) => {
                let is_packed = matches!(linear.kernel, Kernel::Packed { .. });
                [(!is_packed).then_some("weight"), linear.has_bias.then_some("bias")]
            }
            Self::LookUp { .. } | Self::Logits | Self::Attention(_) => [None; 2],
        }
    }

    /// How many operands it takes.
    pub fn arity(&self) -> usize {
        match self {
            Self::Table | Self::RmsNorm { .. } | Self::Linear(_) => 1,
            Self::LookUp { .. } | Self::Logits => 2,
            Self::Attention(_) => 3,
        }
    }
}
