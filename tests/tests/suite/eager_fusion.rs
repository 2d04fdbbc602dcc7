//! Eager maps that share a pass have the bits of those that run one by one.

use bitgrad::{grad, prelude::*};
use bitgrad_autograd::internal::fused;
use bitgrad_tests::support::assert_close;

fn bits(tensors: &[Tensor]) -> Vec<Vec<u64>> {
    tensors.iter().map(|x| x.to_vec::<f64>().into_iter().map(f64::to_bits).collect()).collect()
}

/// Values that are held and dropped, broadcast, reshaped and reduced, and more than a group holds.
fn composition(x: &Tensor, row: &Tensor) -> Vec<Tensor> {
    let held = (x * row + 1.0).tanh();
    let mask = held.less(0.5);
    let chosen = mask.select(&held, x).cast(DType::BF16).cast(x.dtype());
    let turned = chosen.reshape([x.dim(1), x.dim(0)]) - x.transpose(0, 1);
    let centred = &held - (&held * 2.0).mean(Keep(1));
    let long = (0..70).fold(centred.clone(), |sum, step| sum * 0.5 + step as f32);
    let spread = row.broadcast_to(x.shape());
    let wide = (long.cast(DType::F64) / 3.0).cast(DType::F32) + &spread;
    let (_, [slope]) = grad(|[x]| (x.sigmoid() * x).sum(..), [x]);
    vec![held, mask, turned, centred, long, spread, wide, slope]
}

#[test]
fn sharing_a_pass_changes_no_bit() {
    for dtype in [DType::F32, DType::F64] {
        let x = Tensor::random_normal([67, 129], 1).cast(dtype);
        let row = Tensor::random_normal([129], 2).cast(dtype);
        let pass = fused();
        let together = composition(&x, &row);
        drop(pass);
        assert_eq!(bits(&together), bits(&composition(&x, &row)));
    }
}

#[test]
fn another_thread_can_read_a_value_that_waits() {
    let (ones, _pass) = (Tensor::ones([10_000]), fused());
    let waiting = &ones * 3.0 + 1.0;
    let total = std::thread::scope(|scope| scope.spawn(|| waiting.sum(..)).join().unwrap());
    assert_eq!(total.item::<f32>(), 40_000.0);
    assert_eq!((waiting - ones).sum(..).item::<f32>(), 30_000.0);
}

#[test]
fn softmax_and_its_logarithm_have_second_derivatives() {
    // The probabilities are p = 1/4 and q = 3/4, so dp/dx is [pq, -pq], and d(log p)/dx is [q, -q].
    let x = Tensor::from([0.0, 3f32.ln()]);
    let second = |f: fn(&Tensor) -> Tensor| {
        grad(|[x]| grad(|[x]| f(x).at(0, 0), [x]).1[0].at(0, 0), [&x]).1[0].clone()
    };
    assert_close(&second(|x| x.softmax(0)), &[3.0 / 32.0, -3.0 / 32.0], 1e-6);
    assert_close(&second(|x| x.log_softmax(0)), &[-3.0 / 16.0, 3.0 / 16.0], 1e-6);
}

#[test]
fn summing_rows_in_their_maps_pass_changes_no_bit() {
    let sums = |x: &Tensor, column: &Tensor| {
        let held = (x - column).exp();
        let of_held = held.sum(-1);
        // Huge terms that cancel make the order of additions show.
        let of_dropped = (x.round() * 1e20 + &held).sum(Keep(-1));
        let signs = held.less(1.0);
        let shares = &held / held.sum(Keep(-1));
        vec![held, of_held, of_dropped, signs, shares]
    };
    for shape in
        [[2, 67, 64], [3, 23, 129], [1, 35, 512], [1, 3, 4133], [1, 1, 20_000], [9, 40, 33]]
    {
        let x = Tensor::random_normal(shape, 1);
        let column = Tensor::random_normal([shape[1], 1], 2);
        let pass = fused();
        let together = sums(&x, &column);
        drop(pass);
        assert_eq!(bits(&together), bits(&sums(&x, &column)), "{shape:?}");
    }
}

#[test]
fn layer_norm_has_the_derivatives_of_its_formula() {
    type Norm = fn(&Tensor, &Tensor) -> Tensor;
    let formula: Norm =
        |x, gamma| (x - x.mean(Keep(-1))) / (x.variance(Keep(-1)) + 0.25).sqrt() * gamma;
    let fast: Norm = |x, gamma| bitgrad_autograd::internal::layer_norm(x, 0.25, Some(gamma));
    let [x, gamma] =
        [&[130, 70][..], &[70]].map(|shape| Tensor::random_normal(shape, 1).cast(DType::F64));
    let derivatives = |norm: Norm| {
        let first = |x: &Tensor, gamma: &Tensor| {
            grad(|[x, gamma]| norm(x, gamma).sin().sum(..), [x, gamma]).1
        };
        let size = |[dx, d_gamma]: [Tensor; 2]| dx.square().sum(..) + d_gamma.square().sum(..);
        let second = grad(|[x, gamma]| size(first(x, gamma)), [&x, &gamma]).1;
        [first(&x, &gamma), second].concat()
    };
    for (got, want) in derivatives(fast).iter().zip(derivatives(formula)) {
        let error = (got - &want).abs().max(..) / want.abs().max(..);
        assert!(error.item::<f64>() < 1e-12, "{error:?}");
    }
}

#[test]
fn a_sigmoid_keeps_its_slope_in_both_tails() {
    let x = Tensor::from([-80.0, -20.0, 0.0, 20.0, 80.0]);
    let (_, [slopes]) = grad(|[x]| x.sigmoid().sum(..), [&x]);
    for (x, slope) in x.to_vec::<f64>().into_iter().zip(slopes.to_vec::<f64>()) {
        assert!((slope * (2.0 + 2.0 * x.cosh()) - 1.0).abs() < 4e-7, "{x}: {slope}");
    }
}
