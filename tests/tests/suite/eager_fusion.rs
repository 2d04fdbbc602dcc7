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
