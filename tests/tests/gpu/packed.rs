//! Packed models.

use bitgrad::prelude::*;
use bitgrad::runtime::{DeviceRunner, Model};
use bitgrad_cuda::Gpu;
use bitgrad_tests::support::assert_close;

use crate::{batch, gpu, residual_net};

#[test]
fn a_packed_model_agrees_with_the_runtime() {
    let (vars, model) = residual_net(gpu());
    let packed = export(&model, &vars, [8, 8, 3]).unwrap().to_model().unwrap();
    for (precision, tolerance) in [(Precision::F32, 1e-4), (Precision::F16, 2e-2)] {
        let mut runner = DeviceRunner::new(&packed, gpu()).precision(precision);
        let mut on_cpu = DeviceRunner::new(&packed, Device::cpu()).precision(precision);
        for rows in [1, 5] {
            let x = &batch(rows, 0)[..1];
            let got = runner.run(x).unwrap().remove(0);
            assert_eq!(got.device(), gpu());
            assert_close(&got, &on_cpu.run(x).unwrap()[0].to_vec(), tolerance);
        }
    }
}

#[test]
fn a_model_of_bits_alone_equals_the_runtime_exactly() {
    let mut vars = Vars::new(gpu(), 3);
    let mut net = vars.scope("net");
    let model = Sequential::new()
        .then(QuantConv2d::builder(net.scope("first"), 3, 40, 3).use_bias(false).build())
        .then(MaxPool2d::new(2))
        .then(BatchNorm::builder(net.scope("norm"), 40).build())
        .then(Flatten::new())
        .then(QuantDense::builder(net.scope("last"), 360, 10).use_bias(false).build());
    let packed = export(&model, &vars, [8, 8, 3]).unwrap().to_model().unwrap();
    let [x, _] = batch(4, 1);
    let want = packed.runner(4).unwrap().run(&x.to_vec::<f32>()).unwrap().to_vec();
    for precision in [Precision::F32, Precision::F16] {
        let mut runner = DeviceRunner::new(&packed, gpu()).precision(precision);
        assert_eq!(runner.run(std::slice::from_ref(&x)).unwrap()[0].to_vec::<f32>(), want);
    }
    assert_eq!(predict(&model, &vars, &x).unwrap().to_vec::<f32>(), want);
}

#[test]
fn names_from_a_file_never_reach_a_kernel() {
    const NAME: &str = "planted\n#error planted \"; }";
    let mut vars = Vars::new(Device::cpu(), 3);
    let model = QuantDense::new(vars.scope(NAME), 40, 3);
    let exported = export(&model, &vars, [40]).unwrap().with_metadata("classes", NAME);
    let file = exported.to_bytes();
    assert!(file.windows(NAME.len()).filter(|&bytes| bytes == NAME.as_bytes()).count() >= 2);

    let (packed, x) = (Model::from_bytes(&file).unwrap(), [Tensor::random_normal([2, 40], 0)]);
    let got = DeviceRunner::new(&packed, gpu()).run(&x).unwrap().remove(0);
    assert_eq!(got.to_vec::<f32>(), packed.runner(2).unwrap().run(&x[0].to_vec::<f32>()).unwrap());
    predict(&model, &vars.to_device(gpu()), &x[0]).unwrap();

    let sources = Gpu::open(0).unwrap().sources();
    assert!(sources.iter().any(|source| source.name == "packed_conv"));
    assert!(sources.iter().all(|source| !source.text().contains("planted")));
}

#[test]
fn calls_of_one_layer_share_its_prepared_weights_and_other_layers_keep_their_own() {
    let mut vars = Vars::new(Device::cpu(), 0);
    let [a, b] = ["a", "b"].map(|name| {
        QuantConv2d::builder(vars.scope(name), 64, 64, 3).padding(Padding::Same).build()
    });
    let net =
        Lambda::new(|cx, x| [&a, &b, &a, &a].iter().fold(x.clone(), |x, it| it.forward(cx, &x)));
    let packed = export(&net, &vars, [4, 4, 64]).unwrap().to_model().unwrap();
    let x = [Tensor::random_normal([2, 4, 4, 64], 1)];
    let [want, got] = [Device::cpu(), gpu()]
        .map(|device| DeviceRunner::new(&packed, device).run(&x).unwrap()[0].to_vec::<f32>());
    assert_eq!(got, want);
}
