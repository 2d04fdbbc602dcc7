//! Scaled dot-product attention: the op, its backward rule, and the composed twin of both.

use bitgrad_ir::{Op, Type};

use crate::accumulate::Share;
use crate::apply::{apply, apply_all, fail};
use crate::tape::Pullback;
use crate::{DType, Error, ErrorKind, Keep, Result, Tensor};

/// Which keys each query of [`Tensor::attention`] sees, and how the scores are scaled.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    causal: bool,
    mask: Option<Tensor>,
    scale: Option<f64>,
    past: Option<[Tensor; 3]>,
}

impl AttentionOptions {
    /// With true, the query at position `t` sees only the keys up to position `t`.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Bools that broadcast to `[batch, heads, queries, keys]`, true where a query may see a key. A
    /// padding mask is `[batch, 1, 1, keys]`.
    pub fn mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// What the scores are multiplied by. The default is 1 over the root of a key's length.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// A key-value cache. Every query also sees the first `length` positions of these keys and
    /// values, and the rest are never read. There is then no mask, and no gradient.
    pub fn past(self, keys: &Tensor, values: &Tensor, length: &Tensor) -> Self {
        Self { past: Some([keys, values, length].map(Tensor::clone)), ..self }
    }

    /// The operands of the op, with the scale in the queries.
    #[track_caller]
    fn operands(&self, tensors: [&Tensor; 3]) -> Result<Vec<Tensor>> {
        let is_double = tensors.iter().any(|tensor| tensor.dtype() == DType::F64);
        let [q, k, v] = tensors.map(|it| it.cast(if is_double { DType::F64 } else { DType::F32 }));
        let scale = self.scale.unwrap_or(1.0 / (q.ty.shape.columns().max(1) as f64).sqrt());
        let keys = k.dims().get(1).copied().unwrap_or(1);
        let mut operands = vec![if scale == 1.0 { q } else { q * scale }, k, v];
        match (&self.mask, &self.past) {
            (None, None) => {}
            (None, Some(past)) => operands.extend_from_slice(past),
            (Some(mask), None) => {
                let mut shape =
                    [&vec![1; 4usize.saturating_sub(mask.rank())], mask.dims()].concat();
                let mask = mask.reshape(&shape);
                if shape[3] == 1 {
                    shape[3] = keys;
                }
                operands.push(mask.broadcast_to(shape));
            }
            (Some(_), Some(_)) => {
                return Err(Error::new(ErrorKind::Usage, "a mask cannot be used with a cache"));
            }
        }
        Ok(operands)
    }
}

impl Tensor {
    /// `softmax(scale * q k) v` for each head, where this tensor holds the queries.
    ///
    /// Queries are `[batch, T, heads, D]`, keys `[batch, S, groups, D]`, values
    /// `[batch, S, groups, E]`, and the result `[batch, T, heads, E]`. With fewer groups than heads,
    /// neighbouring heads share their keys and values. A query that sees no key gives zeros.
    ///
    /// Its memory grows with `T + S`, and so does that of its gradient. Only a second derivative
    /// holds all `T * S` scores. It computes in `f32`, or in `f64` if an operand is.
    ///
    /// ```
    /// # use bitgrad_autograd::*;
    /// let (zeros, values) = (Tensor::zeros([1, 3, 1, 4]), Tensor::from([3.0, 5.0, 1.0]));
    /// let options = AttentionOptions::default().causal(true);
    /// let means = zeros.attention(&zeros, &values.reshape([1, 3, 1, 1]), &options);
    /// assert_eq!(means.to_vec::<f32>(), [3.0, 4.0, 3.0]);
    /// ```
    #[must_use]
    #[track_caller]
    pub fn attention(&self, keys: &Self, values: &Self, options: &AttentionOptions) -> Self {
        let operands = or_fail!(self, "attention", options.operands([self, keys, values]));
        let op = Op::Attention { causal: options.causal };
        self.narrowed(apply(op, &operands.iter().collect::<Vec<_>>()))
    }

    /// The weights of [`attention`](Self::attention), all at once: `[batch, heads, T, S]`.
    #[must_use]
    #[track_caller]
    pub fn attention_weights(&self, keys: &Self, options: &AttentionOptions) -> Self {
        let checked = options.operands([self, keys, keys]).and_then(|operands| {
            if options.past.is_some() {
                return Err(Error::new(ErrorKind::Usage, "it takes no cache"));
            }
            let types: Vec<Type> = operands.iter().map(|operand| operand.ty).collect();
            Op::Attention { causal: options.causal }.infer(&types)?;
            Ok(operands)
        });
        let operands = or_fail!(self, "attention_weights", checked);
        self.narrowed(weights(&operands[0], &operands[1], options.causal, operands.get(3)))
    }
}

/// What [`Tensor::attention`] gives, from its [weights](Tensor::attention_weights).
#[track_caller]
pub fn weigh_values(weights: &Tensor, values: &Tensor) -> Tensor {
    let (&[batch, heads, queries, keys], &[_, _, groups @ (1..), width]) =
        (weights.dims(), values.dims())
    else {
        let message = format!("{} are no weights for the values {}", weights.ty, values.ty);
        return fail(&[weights, values], Error::new(ErrorKind::Shape, message));
    };
    let weights = weights.reshape([batch, groups, heads / groups * queries, keys]);
    let sums = weights.matmul(&values.cast(weights.dtype()).transpose(1, 2));
    sums.reshape([batch, heads, queries, width]).transpose(1, 2)
}

/// `[batch, heads, T, S]`: the product of each query and each key of its group.
#[track_caller]
fn scores(q: &Tensor, k: &Tensor) -> Tensor {
    let products = by_group(q, k.extent(2)).matmul(&k.permute([0, 2, 3, 1]));
    products.reshape([q.extent(0), q.extent(2), q.extent(1), k.extent(1)])
}

/// `[batch, groups, heads / groups * T, width]`.
#[track_caller]
fn by_group(x: &Tensor, groups: usize) -> Tensor {
    x.transpose(1, 2).reshape([
        x.extent(0),
        groups,
        x.extent(2) / groups * x.extent(1),
        x.extent(3),
    ])
}

#[track_caller]
fn weights(q: &Tensor, k: &Tensor, causal: bool, mask: Option<&Tensor>) -> Tensor {
    let scores = scores(q, k);
    let positions = |x: &Tensor| Tensor::arange(x.extent(1)).in_session(q.live_session().cloned());
    let order = causal.then(|| {
        positions(k).broadcast_to([q.extent(1), k.extent(1)]).less_equal(positions(q).unsqueeze(1))
    });
    let seen = match (order, mask) {
        _ if scores.elements() == 0 => return scores,
        (Some(order), Some(mask)) => mask.broadcast_with(&order).select(&order, mask),
        (Some(order), None) => order,
        (None, Some(mask)) => mask.clone(),
        (None, None) => return scores.softmax(-1),
    };
    let sees_any = seen.sum(Keep(-1)).greater(0);
    let hidden = sees_any.select(scores.scalar_like(f64::NEG_INFINITY), 0.0);
    sees_any.select(seen.select(scores, hidden).softmax(-1), 0.0)
}

/// How the gradient of `results[0]` reaches the queries, keys and values, all in one pass.
pub(crate) fn pullback(causal: bool, operands: &[&Tensor], results: &[Tensor]) -> Pullback {
    let targets = operands[..3].iter().map(|operand| operand.live_slot()).collect();
    let saved = results.iter().chain(operands.iter().copied()).cloned().collect();
    let backward = move |dy: &Tensor, saved: &[Tensor]| {
        let (y, statistics, q, k, v, mask) = match saved {
            [y, statistics, q, k, v] => (y, statistics, q, k, v, None),
            [y, statistics, q, k, v, mask] => (y, statistics, q, k, v, Some(mask)),
            _ => {
                let message = "attention over a cache has no gradient";
                return vec![fail(&[dy], Error::new(ErrorKind::NoGradient, message)).into()];
            }
        };
        let dy = &dy.cast(y.dtype());
        let expected = &(dy * y).sum(Keep(-1));
        // A backward pass that is on the tape will be differentiated in turn.
        let gradients = if [dy, q, k, v].iter().any(|tensor| tensor.live_slot().is_some()) {
            composed_gradients(&weights(q, k, causal, mask), [q, k, v, dy, expected]).into()
        } else {
            let operands: Vec<_> =
                [q, k, v, dy, statistics, expected].into_iter().chain(mask).collect();
            apply_all(&Op::AttentionGrad { causal }, &operands)
                .unwrap_or_else(|error| vec![fail(&operands, error.context("attention"))])
        };
        gradients.into_iter().map(Share::Dense).collect()
    };
    Pullback { targets, saved, backward: Box::new(backward), is_custom: false }
}

fn composed_gradients(weights: &Tensor, [q, k, v, dy, expected]: [&Tensor; 5]) -> [Tensor; 3] {
    let d_scores = weights * (scores(dy, v) - expected.transpose(1, 2));
    let to_keys = |factors: &Tensor, rows: &Tensor| {
        let rows = by_group(rows, k.extent(2));
        let factors =
            factors.reshape([rows.extent(0), rows.extent(1), rows.extent(2), k.extent(1)]);
        factors.transpose(2, 3).matmul(&rows).transpose(1, 2)
    };
    [weigh_values(&d_scores, k), to_keys(&d_scores, q), to_keys(weights, dy)]
}
