//! What lies between attention's projections: heads, positions, the cache and the op.

use bitgrad_autograd::internal::{Extents, weigh_values};
use bitgrad_autograd::{AttentionOptions, Cx, Error, ErrorKind, Tensor};

use crate::Layer;
use crate::floats::wide;
use crate::layers::{Dropout, Rotary};

/// Attention on queries, keys and values that are projected already. It has no variables.
#[derive(Clone, Debug)]
pub struct Heads {
    /// The heads of the queries.
    pub heads: usize,
    /// The heads of the keys and values, which divide those.
    pub key_value_heads: usize,
    /// The width of each.
    pub head_width: usize,
    /// Whether a query sees no later key.
    pub causal: bool,
    /// What turns the queries and keys.
    pub rotary: Option<Rotary>,
    /// The positions that a streaming model's cache holds.
    pub cache_capacity: Option<usize>,
    /// The share of the weights that training drops.
    pub dropout: f32,
}

impl Heads {
    /// Each operand, and the result, is `[batch, length, heads * head_width]`.
    #[track_caller]
    pub fn attend(&self, cx: &Cx, operands: [&Tensor; 3], mask: Option<&Tensor>) -> Tensor {
        if let Some(misfit) = operands.iter().find(|x| x.rank() != 3) {
            let message = format!("expected [batch, length, width], but got {:?}", misfit.dims());
            return cx.fail(Error::new(ErrorKind::Shape, message));
        }
        let split =
            |x: &Tensor, heads| wide(x).reshape([x.extent(0), x.extent(1), heads, self.head_width]);
        let mut q = split(operands[0], self.heads);
        let [mut k, v] = [1, 2].map(|at| split(operands[at], self.key_value_heads));

        let mut options = AttentionOptions::default().causal(self.causal);
        options = mask.into_iter().fold(options, AttentionOptions::mask);
        let mut caches = None;
        if self.causal && cx.is_streaming() {
            let Some(capacity) = self.cache_capacity else {
                let message = "to stream, attention needs a `cache_capacity`";
                return cx.fail(Error::new(ErrorKind::Usage, message));
            };
            if k.extent(1) != q.extent(1) {
                let message = "to stream, causal attention needs a key for each query";
                return cx.fail(Error::new(ErrorKind::Unsupported, message));
            }
            let shape = [k.extent(0), capacity, self.key_value_heads, self.head_width];
            caches =
                cx.cache("keys", k.dtype(), shape, 1).zip(cx.cache("values", v.dtype(), shape, 1));
        }
        let mut start = Tensor::from(0);
        if let Some((keys, values)) = &caches {
            options = options.past(keys.past(), values.past(), keys.length());
            start = keys.length().clone();
        }
        if let Some(rotary) = &self.rotary {
            [q, k] = rotary.rotate_all(cx, [&q, &k], &start);
        }

        let y = if cx.is_training() && self.dropout != 0.0 {
            let weights = q.attention_weights(&k, &options);
            weigh_values(&Dropout::new(self.dropout).forward(cx, &weights), &v)
        } else {
            q.attention(&k, &v, &options)
        };
        if let Some((keys, values)) = caches {
            cx.append(keys, &k);
            cx.append(values, &v);
        }
        y.reshape([q.extent(0), q.extent(1), self.heads * self.head_width]).cast(cx.dtype())
    }
}
