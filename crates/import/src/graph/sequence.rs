//! Keras's recurrent and attention layers. An operand that is a mask holds 1 where a step counts,
//! and is a scalar for none.

use std::ops::RangeInclusive;

use bitgrad_layers::internal::RecurrentSettings;

use super::rules::Rules;

#[derive(Clone)]
pub(crate) enum Sequence {
    /// Takes the steps, the first states if there are any, and a mask. It gets its input's channels
    /// from its kernel. `with_states` makes the last states further steps of the result.
    Recurrent { settings: Box<RecurrentSettings>, with_states: bool },
    /// A dense layer over the last `axes` axes, which the kernel starts with. Its other axes take
    /// their place.
    Projection { axes: usize, kernel: Rules, bias: Option<Rules> },
    /// Takes queries, keys and values, each `[batch, .., heads, width]`. Then come three masks: of
    /// the queries, of the keys, and of their pairs.
    Attention(Attention),
}

#[derive(Clone)]
pub(crate) struct Attention {
    /// The axes to attend over; `None` for all between the batch and the heads.
    pub axes: Option<Vec<usize>>,
    pub causal: bool,
    /// Of the weights.
    pub dropout: f32,
    /// Whether a hidden score is replaced by a low one, and not lowered, so that it has no gradient.
    pub hides_by_selection: bool,
    /// Whether the result is the weights, and not the weighted values.
    pub gives_weights: bool,
}

impl Sequence {
    pub fn params(&self) -> Vec<Option<&'static str>> {
        match self {
            Self::Recurrent { settings, .. } => {
                vec![Some("kernel"), Some("recurrent_kernel"), settings.has_bias.then_some("bias")]
            }
            Self::Projection { bias, .. } => vec![Some("kernel"), bias.as_ref().map(|_| "bias")],
            Self::Attention(_) => Vec::new(),
        }
    }

    pub fn arity(&self) -> RangeInclusive<usize> {
        match self {
            Self::Recurrent { .. } => 2..=4,
            Self::Projection { .. } => 1..=1,
            Self::Attention(_) => 6..=6,
        }
    }
}
