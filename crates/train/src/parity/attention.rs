//! How far rounding can take two devices apart on attention and its gradient.

use bitgrad_autograd::{DType, Tensor};
use bitgrad_ir::Attention;

/// A limit for each result. An error in a score is a relative one in its weight, and the weights
/// of a query add up to 1.
pub(super) fn rounding(dims: &Attention, operands: &[Tensor], results: usize) -> Vec<f64> {
    let epsilon =
        if operands[0].dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let longest = |operand: usize| {
        let (x, mut longest) = (&operands[operand], 0.0f64);
        for row in x.to_vec::<f64>().chunks(x.dim(-1).max(1)) {
            longest = longest.max(row.iter().map(|x| x * x).sum::<f64>().sqrt());
        }
        longest
    };
    let with_cache = |at: usize| dims.capacity.map_or(0.0, |_| longest(at + 2)).max(longest(at));
    let (q, k, v) = (longest(0), with_cache(1), with_cache(2));
    let keys = (dims.keys + dims.capacity.unwrap_or(0)) as f64;
    let of_weight = epsilon * (2.0 * (dims.key_width + 1) as f64 * q * k + keys + 4.0);
    if results == 2 {
        return vec![of_weight * v, of_weight * keys.max(1.0)];
    }
    let (dy, rows) = (longest(3), (dims.queries * dims.heads_per_group()) as f64);
    let of_term = of_weight + epsilon * (dims.value_width as f64 + rows);
    let of_score = of_term * (dy * v + longest(5));
    vec![of_score * k, of_score * q * rows, of_term * dy * rows]
}
