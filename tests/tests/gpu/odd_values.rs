//! NaN, infinities, empty batches and sizes of 1 do on a GPU what docs/deployment.md says.

use bitgrad::prelude::*;
use bitgrad::runtime::DeviceRunner;
use bitgrad::{ConvOptions, ErrorKind};
use bitgrad_tests::support::{both_modes, values};
use bitgrad_tests::training::bits;

use crate::{batch, gpu, residual_net, training_step};

const NAN: f32 = f32::NAN;
const INF: f32 = f32::INFINITY;

#[track_caller]
fn assert_gives(function: impl Fn(&Tensor) -> Tensor + Send + Sync, x: Tensor, wanted: &[f32]) {
    for mut step in both_modes(&Step::eval(|_, [x]| [function(x)])) {
        let outcome = step.run(&Vars::new(gpu(), 0), std::slice::from_ref(&x)).unwrap();
        assert_eq!(outcome[0].device(), gpu());
        assert_eq!(format!("{:?}", values(&outcome[0])), format!("{wanted:?}"));
    }
}

#[test]
fn signs_and_integers_refuse_nan() {
    let x = Tensor::from([NAN, -NAN, INF, -INF, -0.0]);
    assert_gives(|x| x.cast(DType::Bit), x.slice(0, 2..5), &[1.0, -1.0, 1.0]);
    for dtype in [DType::Bit, DType::U8, DType::I32] {
        for mut step in both_modes(&Step::eval(|_, [x]| [x.sqrt().cast(dtype)])) {
            for (x, culprit) in [(x.slice(0, 1..3), "input 0"), ([-1.0, 4.0].into(), "`sqrt`")] {
                let error = step.run(&Vars::new(gpu(), 0), &[x.to_device(gpu())]).unwrap_err();
                assert!(
                    error.to_string().contains(culprit) && error.sample() == Some(0),
                    "{error}"
                );
            }
        }
    }
    let x = x.slice(0, 2..5);
    assert_gives(|x| x.cast(DType::U8), x.clone(), &[255.0, 0.0, 0.0]);
    assert_gives(|x| x.cast(DType::I32), x, &[i32::MAX as f32, i32::MIN as f32, 0.0]);
}

#[test]
fn a_product_spreads_nan_within_its_sample_alone() {
    let x = Tensor::from([[NAN, 1.0], [INF, 1.0], [1.0, 1.0]]);
    let weights = Tensor::from([[1.0, 0.0], [2.0, 3.0]]);
    let signs = Tensor::from([[1.0, -1.0], [1.0, 1.0]]).cast(DType::Bit);
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let (x, weights) = (x.cast(dtype), weights.cast(dtype));
        assert_gives(|x| x.matmul(&weights), x.clone(), &[NAN, NAN, INF, NAN, 3.0, 3.0]);
        assert_gives(|x| x.matmul(&signs), x, &[NAN, NAN, INF, -INF, 2.0, 0.0]);
    }
}

#[test]
fn nan_wins_a_maximum() {
    let x = Tensor::from([[1.0, NAN, INF, NAN], [-INF; 4]]);
    assert_gives(|x| x.max(1), x.clone(), &[NAN, -INF]);
    assert_gives(|x| x.argmax(1), x.clone(), &[1.0, 0.0]);
    assert_gives(|x| x.unsqueeze(2).max_pool(4, 1, Padding::Valid), x, &[NAN, -INF]);
}

#[test]
fn sizes_of_one_are_kept() {
    let minus_one = (-Tensor::ones([1; 4])).cast(DType::Bit);
    let network = |x: &Tensor| {
        let sums = x.cast(DType::Bit).conv(&minus_one, &ConvOptions::default());
        let pooled = sums.average_pool(1, 1, Padding::Valid);
        assert_eq!(pooled.shape(), [1; 4]);
        pooled
    };
    assert_gives(network, -Tensor::ones([1; 4]) / 2.0, &[1.0]);
}

#[test]
fn an_empty_batch_is_an_error_in_training_and_gives_empty_outputs_otherwise() {
    let (mut vars, model) = residual_net(gpu());
    let (empty, training) = (batch(0, 0), training_step(&mut vars, model.clone()));
    let before = bits(&vars);
    for mut step in both_modes(&training) {
        assert_eq!(step.run(&mut vars, &empty).unwrap_err().kind(), ErrorKind::Shape);
    }
    assert_eq!(bits(&vars), before);
    for mut step in both_modes(&Step::eval(|cx, [x]| [model.forward(cx, x)])) {
        let logits = &step.run(&vars, &empty[..1]).unwrap()[0];
        assert_eq!((logits.shape(), values(logits)), (&[0, 3][..], vec![]));
    }
    let packed = export(&model, &vars, [8, 8, 3]).unwrap().to_model().unwrap();
    let error = DeviceRunner::new(&packed, gpu()).run(&empty[..1]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Shape);
}

#[test]
fn an_f32_below_the_range_of_tensor_cores_is_within_the_bound_between_devices() {
    let step = Step::eval(|_, [x, signs]| [x.matmul(signs)]);
    let tiny = Tensor::from([[0x1_FFFF, 0x80_FFFF].map(f32::from_bits)]);
    let batch = [tiny, Tensor::ones([2, 2]).cast(DType::Bit)];
    step.check_devices_agree(&Vars::new(gpu(), 0), &batch, Device::cpu()).unwrap();
}
