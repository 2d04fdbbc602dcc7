//! Results that depend on how a few nodes meet, or on their types.

use bitgrad::prelude::*;
use bitgrad_onnx::DataType;
use bitgrad_tests::support::assert_error;

use crate::made::{Made, int};

fn cast(made: &mut Made, x: &str, to: DataType) -> String {
    made.node("Cast", &[x], &[int("to", to as i64)])
}

/// `x - log(sum(exp(x)))` over the last axis of a matrix.
fn spelled_out(keepdims: bool) -> Made {
    let mut made = Made::taking(&[2, 2]);
    let (powers, axes) = (made.node("Exp", &["x"], &[]), made.integers(&[1]));
    let sums = made.node("ReduceSum", &[&powers, &axes], &[int("keepdims", keepdims.into())]);
    let offsets = made.node("Log", &[&sums], &[]);
    made.node("Sub", &["x", &offsets], &[]);
    made
}

#[test]
fn a_log_softmax_that_is_spelled_out_keeps_its_small_logarithms() {
    let x = [[0.0, -20.0], [1.0, 2.0]];
    let offsets = [(-20.0f64).exp().ln_1p(), 2.0 + (-1.0f64).exp().ln_1p()];
    // Without its axis, a row's sum meets a column, and that is no log-softmax.
    for (keepdims, rows, absolute) in [(true, [0, 0, 1, 1], 0.0), (false, [0, 1, 0, 1], 1e-6)] {
        let got = spelled_out(keepdims).predict(&Tensor::from(x)).unwrap().to_vec::<f64>();
        for (at, got) in got.into_iter().enumerate() {
            let want = f64::from(x[at / 2][at % 2]) - offsets[rows[at]];
            assert!((got - want).abs() <= absolute + 1e-5 * want.abs(), "{got} is not {want}");
        }
    }
}

#[test]
fn a_cast_rounds_only_if_it_changes_the_type() {
    let mut made = Made::taking(&[2]);
    let x = Tensor::from([1.0, 1.0 + 1.0 / 4096.0]);
    let half = cast(&mut made, "x", DataType::Float16);
    assert_eq!(made.predict(&x).unwrap().to_vec::<f32>(), [1.0; 2]);
    made.node("CastLike", &["x", &half], &[]);
    assert_eq!(made.predict(&x).unwrap().to_vec::<f32>(), [1.0; 2]);

    let powers = made.node("Exp", &[&half], &[]);
    let before = made.predict(&x).unwrap().to_vec::<f32>();
    cast(&mut made, &powers, DataType::Float16);
    assert_eq!(made.predict(&x).unwrap().to_vec::<f32>(), before);
    cast(&mut made, &powers, DataType::Bfloat16);
    assert_eq!(made.predict(&x).unwrap().to_vec::<f32>(), [2.718_75; 2]);
}

#[test]
fn a_power_of_integers_is_exact_or_an_error() {
    let power = |exponent: i64, x: [f32; 2]| {
        let mut made = Made::taking(&[2]);
        let (base, exponent) = (cast(&mut made, "x", DataType::Int64), made.integers(&[exponent]));
        made.node("Pow", &[&base, &exponent], &[]);
        made.predict(&Tensor::from(x)).map(|y| y.to_vec::<i32>())
    };
    assert_eq!(power(19, [3.0, -2.0]).unwrap(), [1_162_261_467, -524_288]);
    assert_eq!(power(0, [3.0, 0.0]).unwrap(), [1, 1]);
    assert_error(power(20, [3.0, -2.0]), &["i32"]);
    assert_error(power(-1, [3.0, -2.0]), &["exponent"]);
}

#[test]
fn of_the_updates_that_the_data_sends_to_one_place_the_last_wins() {
    let mut made = Made::taking(&[5]);
    let positions = cast(&mut made, "x", DataType::Int64);
    let old = made.floats(&Tensor::from([-1.0, -2.0, -3.0, -4.0]));
    let new = made.floats(&Tensor::from([1.0, 2.0, 3.0, 4.0, 5.0]));
    made.node("ScatterElements", &[&old, &positions, &new], &[]);
    let scattered = |x: [f32; 5]| made.predict(&Tensor::from(x)).map(|y| y.to_vec::<f32>());
    assert_eq!(scattered([2.0, 0.0, 2.0, -1.0, 0.0]).unwrap(), [5.0, -2.0, 3.0, 4.0]);
    assert_error(scattered([2.0, 0.0, 4.0, -1.0, 0.0]), &["4"]);
}
