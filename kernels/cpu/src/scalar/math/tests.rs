use core::f64::consts::FRAC_PI_2;

use bitgrad_ir::Enumeration;

use super::*;

const SPECIALS: [f64; 14] = [
    0.0,
    1.0,
    0.5,
    1.5,
    2.5,
    88.72,
    103.9,
    709.7,
    745.0,
    5e-324,
    1e-45,
    f64::MAX,
    f64::INFINITY,
    f64::NAN,
];

/// Specials, every binade, a dense sweep of where the functions bend, and the zeros of sines.
fn samples() -> impl Iterator<Item = f64> {
    let doubles = (0..100_000u64).map(|i| f64::from_bits(i.wrapping_mul(0x9E37_79B9_7F4A_7C15)));
    let singles = (0..1 << 31).step_by(20_011).map(|bits| f32::from_bits(bits).into());
    let sweep = (0..100_000).map(|i| f64::from(i) / 9_973.0);
    let quarter_turns = (0..20_000).map(|i| f64::from(i * i) * FRAC_PI_2);
    let all = SPECIALS.into_iter().chain(doubles).chain(singles).chain(sweep);
    all.chain(quarter_turns).flat_map(|x| [x, -x])
}

fn is_same(got: f64, want: f64) -> bool {
    got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan()
}

/// The standard library's version, and whether ours may differ from it at all.
fn oracle(f: Unary) -> (fn(f64) -> f64, bool) {
    match f {
        Unary::Neg => (|x| -x, false),
        Unary::Abs => (f64::abs, false),
        Unary::Sqrt => (f64::sqrt, false),
        Unary::Exp => (f64::exp, true),
        Unary::Log => (f64::ln, true),
        Unary::Tanh => (f64::tanh, true),
        Unary::Sigmoid => (|x| x.min(0.0).exp() / (1.0 + (-x.abs()).exp()), true),
        Unary::Floor => (f64::floor, false),
        Unary::Round => (f64::round_ties_even, false),
        Unary::Sin => (f64::sin, true),
        Unary::Cos => (f64::cos, true),
    }
}

#[test]
fn single_precision_is_within_its_bounds() {
    for (&f, x) in Unary::ALL.iter().flat_map(|f| samples().map(move |x| (f, x as f32))) {
        let ((oracle, is_series), mut got) = (oracle(f), [x]);
        of_singles(f, core::slice::from_mut(&mut got));
        let ([got], want) = (got, oracle(x.into()));
        let ulp = f64::from(got.abs().next_up() - got.abs());
        // The formula for the sigmoid, with an exact `exp` and `f32` arithmetic, is off by 2.36.
        let limit = if f == Unary::Sigmoid { 2.01 } else { 0.51 } * ulp;
        let is_close = is_series && got != 0.0 && (f64::from(got) - want).abs() <= limit;
        let is_nearest = is_same(got.into(), f64::from(want as f32));
        assert!(is_close || is_nearest, "{f:?}({x}): {got}, {want}");
    }
}

#[test]
fn interleaving_changes_no_bit() {
    for x in samples().map(|x| x as f32).chain([f32::from_bits(!0)]) {
        for f in [Unary::Exp, Unary::Sigmoid] {
            let (mut alone, mut together) = ([x], [0.0, 1.0, x, 2.0]);
            of_singles(f, core::slice::from_mut(&mut alone));
            of_singles(f, core::slice::from_mut(&mut together));
            assert!(is_same(together[2].into(), alone[0].into()), "{f:?}({x})");
        }
    }
}

#[test]
fn double_precision_is_within_four_ulps() {
    for (&f, x) in Unary::ALL.iter().flat_map(|f| samples().map(move |x| (f, x))) {
        let (oracle, is_series) = oracle(f);
        let (got, want) = (of_double(f, x), oracle(x));
        let is_close = is_series && got.to_bits().abs_diff(want.to_bits()) <= 4;
        assert!(is_close || is_same(got, want), "{f:?}({x}): {got}, {want}");
    }
}

/// The angle and its cosine are from Muller's "Elementary Functions".
#[test]
fn the_double_nearest_to_a_quarter_turn_keeps_its_digits() {
    let cosine = of_double(Unary::Cos, 6_381_956_970_095_103.0 * two_to(797.0));
    assert!((cosine / -4.687_165_924_254_628e-19 - 1.0).abs() < 1e-15, "{cosine}");
}

#[test]
fn roots_without_the_standard_library_are_exact() {
    for x in samples() {
        assert!(is_same(sqrt_by_integers(x), x.sqrt()), "sqrt({x})");
    }
}
