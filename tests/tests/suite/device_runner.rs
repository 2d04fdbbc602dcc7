//! Packed models on a `Device`, against the runtime and against arithmetic.

use bitgrad::ErrorKind;
use bitgrad::prelude::*;
use bitgrad::runtime::{DeviceRunner, Model};
use bitgrad::zoo::Architecture;
use bitgrad_export::Predict;
use bitgrad_tests::support::{test_device, values};

fn packed(function: fn(&Cx, &Tensor) -> Tensor, shape: &[usize]) -> Model {
    export(Lambda::new(function), &Vars::new(Device::cpu(), 0), shape).unwrap().to_model().unwrap()
}

fn in_half(model: &Model, x: Tensor) -> Vec<f32> {
    values(&DeviceRunner::new(model, test_device()).precision(Precision::F16).run(&[x]).unwrap()[0])
}

#[test]
fn on_the_cpu_it_has_the_bits_of_the_runtime() {
    let mut vars = Vars::new(Device::cpu(), 0);
    let net = Architecture::QuickNetSmall.build(vars.scope("net"), [32, 32, 3], 10);
    let model = export(&net, &vars, [32, 32, 3]).unwrap().to_model().unwrap();
    let mut runner = DeviceRunner::new(&model, Device::cpu());
    for rows in [1, 3] {
        let x = Tensor::random_normal([rows, 32, 32, 3], 1);
        let want = model.runner(rows).unwrap().run(&values(&x)).unwrap().to_vec();
        assert_eq!(values(&runner.run(&[x]).unwrap()[0]), want);
    }
}

#[test]
fn half_precision_rounds_float_factors_and_residuals_and_nothing_else() {
    // 2,049 is the first integer that f16 lacks.
    let x = || Tensor::from([[2049.0, 0.0]]);
    assert_eq!(in_half(&packed(|_, x| x.matmul(&Tensor::ones([2, 1])), &[2]), x()), [2048.0]);
    assert_eq!(in_half(&packed(|_, x| x * 3.0 + x * -2.0, &[2]), x()), [2048.0, 0.0]);
    assert_eq!(in_half(&packed(|_, x| x * 3.0 + 2.0, &[2]), x()), [6149.0, 2.0]);
    let signs =
        |_: &Cx, x: &Tensor| x.cast(DType::Bit).matmul(&Tensor::ones([2049, 1]).cast(DType::Bit));
    assert_eq!(in_half(&packed(signs, &[2049]), Tensor::ones([1, 2049])), [2049.0]);
}

#[test]
fn half_precision_rounds_the_factors_in_a_scan_and_not_its_state() {
    let totals = |_: &Cx, x: &Tensor| {
        let (start, weights) = (Tensor::zeros([x.dim(0), 1]), Tensor::from([[2049.0], [1.0]]));
        let ([total], []) =
            bitgrad::scan(1, [&start], [x], |[total], [x]| ([total + x.matmul(&weights)], []));
        total
    };
    let x = Tensor::from([[1.0, 0.0], [0.0, 2049.0], [0.0, 1.0]]).unsqueeze(0);
    assert_eq!(in_half(&packed(totals, &[3, 2]), x), [2048.0 + 2048.0 + 1.0]);
}

#[test]
fn half_precision_takes_no_zero_points_correction_for_a_residual() {
    use bitgrad::quantizers::Quantized;
    let square = |_: &Cx, x: &Tensor| {
        let codes = Quantized::integers(8, &x.unsqueeze(1).cast(DType::U8), &x.unsqueeze(1));
        let values = codes.with_offset(1.0).scaled(1.0 / 256.0);
        values.matmul(&values.transpose(1, 2)).squeeze(1)
    };
    // Before their scale, the sums are past the range of f16.
    assert_eq!(in_half(&packed(square, &[2]), Tensor::full([1, 2], 255.0)), [2.0]);
}

#[test]
fn inputs_that_do_not_fit_are_errors() {
    let model = packed(|_, x| x * 2.0, &[2]);
    let runners: [Box<dyn Predict>; 2] =
        [Box::new(model.runner(1).unwrap()), Box::new(DeviceRunner::new(&model, test_device()))];
    for mut runner in runners {
        let mut kind = |inputs: &[Tensor]| runner.predict(inputs).unwrap_err().kind();
        assert_eq!(kind(&[]), ErrorKind::Shape);
        assert_eq!(kind(&[Tensor::ones([1, 3])]), ErrorKind::Shape);
        assert_eq!(kind(&[Tensor::ones([0, 2])]), ErrorKind::Shape);
        assert_eq!(kind(&[Tensor::from([[1, 2]])]), ErrorKind::DType);
        assert_eq!(values(&runner.predict(&[Tensor::from([[1.0, 4.0]])]).unwrap()[0]), [2.0, 8.0]);
    }
}

#[test]
fn the_best_device_is_the_cpu_exactly_when_the_gpu_has_an_error_to_tell() {
    match Device::cuda(0) {
        Ok(gpu) => assert_eq!(Device::best(), gpu),
        Err(why) => assert_eq!((Device::best(), why.kind()), (Device::cpu(), ErrorKind::Device)),
    }
}
