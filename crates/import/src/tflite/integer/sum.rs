//! The sum of two tensors of codes.
//!
//! The reference brings both to a scale with 20 more bits, adds them, and rescales. In floats that
//! is `round(a * u + b * v)`, and the two differ only for the few pairs of codes that lie near a
//! tie. So `u` and `v` are chosen, among the floats nearest to them, to get those pairs right.

use super::multiplier::Multiplier;
use crate::graph::Rounding;
use crate::tflite::file::Affine;

/// The factors for the steps of the two terms, and how their sum is rounded. `sign` is -1 for a
/// difference.
pub(crate) fn weights_of_sum(
    [first, second]: [Affine; 2],
    sign: i64,
    result: Affine,
) -> ([f32; 2], Rounding) {
    let [a, b, out] = [first, second, result].map(|of| f64::from(of.scale));
    let common = 2.0 * a.max(b);
    let [of_a, of_b, of_sum] =
        [a / common, b / common, common / 20f64.exp2() / out].map(Multiplier::new);
    let (u, v) = (a / out, sign as f64 * b / out);

    let steps = |of: Affine| (of.limits[0] - of.zero_point)..=(of.limits[1] - of.zero_point);
    let mut near_ties = Vec::new();
    for (x, y) in steps(first).flat_map(|x| steps(second).map(move |y| (x, y))) {
        let sum = f64::from(x) * u + f64::from(y) * v;
        if sum.abs() < 256.0 && (sum.abs().fract() - 0.5).abs() < 1e-3 {
            let wide = of_a.times(i64::from(x) << 20) + sign * of_b.times(i64::from(y) << 20);
            near_ties.push((x as f32, y as f32, of_sum.times(wide) as f32));
        }
    }
    let misses = |([u, v], rounding): ([f32; 2], Rounding)| {
        let round = if rounding == Rounding::TiesAway { f32::round } else { f32::round_ties_even };
        near_ties.iter().filter(|&&(x, y, want)| round(x * u + y * v) != want).count()
    };
    let around = |x: f64| {
        let bits = (x as f32).to_bits();
        [0, 1, -1, 2, -2, 3, -3].map(|places| f32::from_bits(bits.wrapping_add_signed(places)))
    };
    let mut best = (usize::MAX, ([u as f32, v as f32], Rounding::TiesAway));
    for (u, v) in around(u).into_iter().flat_map(|u| around(v).map(|v| (u, v))) {
        for choice in [Rounding::TiesToEven, Rounding::TiesAway].map(|way| ([u, v], way)) {
            match misses(choice) {
                _ if !(u + v).is_finite() => {}
                0 => return choice,
                count if count < best.0 => best = (count, choice),
                _ => {}
            }
        }
    }
    best.1
}
