//! Keras's attention. It hides a score by lowering it, so a query that sees no key gives the mean of
//! all values, and its scores still have a gradient.

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{AttentionOptions, Cx, DType, Error, ErrorKind, Keep, Tensor, internal};
use bitgrad_layers::Layer;
use bitgrad_layers::layers::Dropout;

use super::custom::mask;
use crate::graph::{Attention, HIDDEN_SCORE};

pub(super) fn apply(cx: &Cx, op: &Attention, operands: &[Tensor]) -> Tensor {
    let (q, k, v) = (&operands[0], &operands[1], &operands[2]);
    let [of_queries, of_keys, of_pairs] = [3, 4, 5].map(|at| mask(&operands[at]));
    let inner = 1..q.rank().saturating_sub(2);
    let axes = op.axes.clone().unwrap_or_else(|| inner.clone().collect());
    let is_valid = !axes.is_empty() && axes.iter().all(|axis| inner.contains(axis));
    if !is_valid || k.rank() != q.rank() || v.rank() != q.rank() {
        let shapes = [q, k, v].map(Tensor::dims);
        return cx.fail(Error::new(
            ErrorKind::Shape,
            format!("cannot attend over {axes:?} of {shapes:?}"),
        ));
    }
    let drops = cx.is_training() && op.dropout > 0.0;
    if q.rank() == 4 && of_pairs.is_none() && !drops && !op.gives_weights {
        return fused(cx, op, [q, k, v], of_queries, of_keys);
    }
    let positions = |x: &Tensor| internal::constant(cx, &Tensor::arange(x.extent(1)));
    let order = op.causal.then(|| {
        let keys = positions(v).broadcast_to([1, q.extent(1), v.extent(1)]);
        keys.less_equal(positions(q).unsqueeze(1))
    });
    let masks =
        [of_queries.map(|it| it.unsqueeze(2)), of_keys.map(|it| it.unsqueeze(1)), order, of_pairs];
    let seen = masks.into_iter().flatten().reduce(|all, mask| all.broadcast_with(&mask) & mask);
    composed(cx, op, &axes, [q, k, v], seen)
}

/// Over one axis, in memory that grows with its length.
fn fused(
    cx: &Cx,
    op: &Attention,
    [q, k, v]: [&Tensor; 3],
    of_queries: Option<Tensor>,
    of_keys: Option<Tensor>,
) -> Tensor {
    let options = AttentionOptions::default().causal(op.causal);
    let (y, sees_a_key) = match of_keys {
        None => (q.attention(k, v, &options), None),
        Some(mask) => {
            // A further channel of ones sums the weights, which are all 0 where no key is seen.
            let options = options.mask(&mask.unsqueeze(1).unsqueeze(1));
            let (y, width) = (q.attention(k, &v.pad(3, 0, 1, 1.0), &options), v.extent(3));
            (y.slice(3, ..width), Some(y.slice(3, width..).greater(0.5)))
        }
    };
    let counts = of_queries.map(|mask| mask.unsqueeze(2).unsqueeze(3));
    let Some(sees) = sees_a_key.into_iter().chain(counts).reduce(|a, b| a & b) else { return y };
    let mut blind = v.mean(Keep(1)).broadcast_to(y.dims());
    if cx.is_training() && !op.hides_by_selection {
        // The slope of the result by the scores, where all weights are equal. Its value is taken off.
        let by_head = |x: &Tensor| x.transpose(1, 2);
        let keys = by_head(&(k - k.mean(Keep(1)))).transpose(2, 3);
        let scale = 1.0 / (k.extent(1) as f64 * (k.extent(3) as f64).sqrt());
        let slope = by_head(&by_head(q).matmul(&keys.matmul(&by_head(&v.detach())))) * scale;
        blind = blind + (&slope - slope.detach());
    }
    sees.broadcast_to(y.dims()).select(&y, blind)
}

/// Over any axes, with all the scores at once.
fn composed(
    cx: &Cx,
    op: &Attention,
    axes: &[usize],
    [q, k, v]: [&Tensor; 3],
    seen: Option<Tensor>,
) -> Tensor {
    let rank = q.rank();
    let batch: Vec<_> = (0..rank - 1).filter(|axis| !axes.contains(axis)).collect();
    let order = [&batch, axes, &[rank - 1]].concat();
    let sizes =
        |x: &Tensor, axes: &[usize]| axes.iter().map(|&axis| x.extent(axis)).collect::<Vec<_>>();
    // `[the other axes and the heads, positions, width]`.
    let rows = |x: &Tensor| {
        let positions = sizes(x, axes).iter().product();
        x.permute(&order[..]).reshape([sizes(x, &batch), vec![positions, x.extent(-1)]].concat())
    };
    let scaled = rows(q) * (1.0 / (q.extent(-1) as f64).sqrt());
    let mut scores = scaled.matmul(&rows(k).transpose(-1, -2));
    if scores.dtype() != DType::F64 {
        scores = scores.cast(DType::F32);
    }
    let (flat, spread) =
        (scores.dims().to_vec(), [sizes(q, &batch), sizes(q, axes), sizes(k, axes)].concat());
    if let Some(mut seen) = seen {
        for _ in seen.rank()..spread.len() {
            seen = seen.unsqueeze(seen.rank().saturating_sub(2 * axes.len()));
        }
        let low = if op.hides_by_selection {
            scores.full_like(HIDDEN_SCORE)
        } else {
            &scores + HIDDEN_SCORE
        };
        scores = seen.broadcast_to(&spread).reshape(flat).select(&scores, low);
    }
    let weights = scores.softmax(-1).cast(cx.dtype());
    if op.gives_weights {
        return weights.reshape(spread);
    }
    let y = Dropout::new(op.dropout).forward(cx, &weights).matmul(&rows(v));
    let mut back: Vec<_> = (0..rank).collect();
    back.sort_by_key(|&at| order.get(at));
    y.reshape([sizes(q, &batch), sizes(q, axes), vec![v.extent(-1)]].concat()).permute(back)
}
