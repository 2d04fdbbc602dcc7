//! Operands of different dtypes. The values are NumPy's and PyTorch's.

use bitgrad::DType::{BF16, Bool, F16, F32, F64, I32, U8};
use bitgrad::{grad, prelude::*};
use bitgrad_tests::support::{assert_close, values};

#[track_caller]
fn assert_is(tensor: Tensor, dtype: DType, expected: &[f32]) {
    assert_eq!((tensor.dtype(), values(&tensor)), (dtype, expected.to_vec()));
}

#[test]
fn division_is_true_division() {
    for dtype in [I32, U8] {
        let pixels = Tensor::from([0, 128, 255]).cast(dtype);
        assert_is(&pixels / 255.0, F32, &[0.0, 128.0 / 255.0, 1.0]);
        assert_is(&pixels / 255, F32, &[0.0, 128.0 / 255.0, 1.0]);
        let counts = Tensor::from([2, 4, 0]).cast(dtype);
        assert_is(1.0 / &counts, F32, &[0.5, 0.25, f32::INFINITY]);
        assert_is(1 / &counts, F32, &[0.5, 0.25, f32::INFINITY]);
        assert_is(counts.pow(-1.0), F32, &[0.5, 0.25, f32::INFINITY]);
        assert_is(&counts / counts.max(..), F32, &[0.5, 1.0, 0.0]);
    }
    let hits = Tensor::from([1, 2, 3, 4]).equal(Tensor::from([1, 2, 3, 0]));
    assert_is(hits.sum(..) / 4.0f32, F32, &[0.75]);
}

#[test]
fn floor_divide_rounds_down() {
    let (a, b) = (Tensor::from([7, -7, 7, -7, -6, i32::MIN]), Tensor::from([2, 2, -2, -2, 3, 3]));
    assert_eq!(a.floor_divide(b).to_vec::<i32>(), [3, -4, -4, 3, -2, -715_827_883]);
    assert_is(Tensor::from([255, 15]).cast(U8).floor_divide(16), I32, &[15.0, 0.0]);
}

#[test]
fn a_float_makes_floats_of_the_integers_beside_it() {
    let (n, x) = (Tensor::from([1, 3]), Tensor::from([0.5, 2.5]));
    assert_is(&n * 2.0, F32, &[2.0, 6.0]);
    assert_is(&n * 0.5, F32, &[0.5, 1.5]);
    assert_is(&n + &x, F32, &[1.5, 5.5]);
    assert_is(&n + x.cast(F64), F64, &[1.5, 5.5]);
    assert_is(n.clamp(1.5, 2.5), F32, &[1.5, 2.5]);
    assert_is(n.less(1.5), Bool, &[1.0, 0.0]);
    assert_is(n.equal(1).select(&n, 0.5), F32, &[1.0, 0.5]);
    assert_is(Tensor::concat(&[&n, &x], 0), F32, &[1.0, 3.0, 0.5, 2.5]);
    assert_is(n.matmul(&x), F32, &[8.0]);
    assert_is(x.cast(F16) * n.equal(3), F16, &[0.0, 2.5]);
    assert_is(x.cast(F16) * (&n * 100_000), F32, &[5e4, 7.5e5]);
    assert_is(grad(|[x]| (x * &n).sum(..), [&x]).1[0].clone(), F32, &[1.0, 3.0]);
}

#[test]
fn integers_stay_exact_and_narrow_ones_widen() {
    let bytes = Tensor::from([0, 200]).cast(U8);
    assert_is(&bytes + &bytes, I32, &[0.0, 400.0]);
    assert_is(bytes.square(), I32, &[0.0, 40_000.0]);
    assert_is(&bytes - 1, I32, &[-1.0, 199.0]);
    assert_is(1 - &bytes, I32, &[1.0, -199.0]);
    assert_is(bytes.less(300), Bool, &[1.0, 1.0]);
    assert_is(bytes.minimum(100), U8, &[0.0, 100.0]);
    assert_is(bytes.equal(0) + bytes.less(255), I32, &[2.0, 1.0]);
    assert_is(Tensor::from([16_777_216, 16_777_217]).equal(16_777_216.0), Bool, &[1.0, 0.0]);
}

#[test]
fn a_number_is_not_rounded_to_half_precision() {
    let half = |value: f32| Tensor::from([value]).cast(F16);
    let nearest = |value: f32| values(&half(value));
    assert_is(half(1000.0) / 100_000.0, F16, &nearest(0.01));
    assert_is(100_000.0 / half(1000.0), F16, &[100.0]);
    assert_is(half(60_000.0) * 1e-8, F16, &nearest(6e-4));
    assert_is(half(60_000.0) - 70_000, F16, &[-10_000.0]);
    assert_is(half(0.0) * 1e5, F16, &[0.0]);
    assert_is(Tensor::from([256.0]).cast(BF16) - 257.0, BF16, &[-1.0]);
    assert_is(half(300.0).pow(-2.0), F16, &nearest(1.0 / 90_000.0));

    let (_, [slope]) = grad(|[x]| (x / 100_000.0 * 1000.0).sum(..), [&half(1000.0)]);
    assert_close(&slope, &nearest(0.01), 0.0);
}

#[test]
fn a_number_beyond_f16_is_not_taken_for_zero_or_infinity() {
    let x = Tensor::from([0.0, f32::INFINITY]).cast(F16);
    assert_is(x.less(1e-10), Bool, &[1.0, 0.0]);
    assert_is(x.greater(1e5), Bool, &[0.0, 1.0]);
    assert_is(x.maximum(1e-10), F32, &[1e-10, f32::INFINITY]);
    assert_is(x.is_finite().select(&x, -1e9), F32, &[0.0, -1e9]);
    assert_is(x.clamp(0.1, 6.0).equal(0.1), Bool, &[1.0, 0.0]);
}

#[test]
fn bytes_and_booleans_negate_to_integers() {
    let bytes = Tensor::new(&[0u8, 255], [2]).unwrap();
    for (negated, wanted) in [(-&bytes, [0, -255]), (-bytes.greater(0), [0, -1])] {
        assert_eq!((negated.dtype(), negated.to_vec::<i32>()), (DType::I32, wanted.to_vec()));
    }
}
