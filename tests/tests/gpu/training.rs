//! Whole training steps.

use bitgrad::prelude::*;
use bitgrad::{ErrorKind, Role};
use bitgrad_tests::training::{adam, batches, bits, bits_of, classifier};

use crate::{batch, gpu, residual_net, training_step};

#[test]
fn the_best_device_is_the_gpu() {
    assert_eq!(Device::best(), gpu());
    assert!(Device::all().any(|device| device == gpu()));
    assert_eq!(Device::cuda(1000).unwrap_err().kind(), ErrorKind::Device);
}

#[test]
fn ops_stay_on_the_gpu_whichever_operand_is_there() {
    let x = Tensor::from([1.0, 2.0]).to_device(gpu());
    let y = Tensor::from([10.0, 100.0]) * &x + 1.0;
    assert_eq!((y.device(), y.to_vec::<f32>()), (gpu(), vec![11.0, 201.0]));
    assert_eq!((y.to_device(Device::cpu()) + 1.0).to_vec::<i32>(), [12, 202]);
}

fn agrees_with_the_cpu_and_with_itself(precision: Precision) {
    let (mut vars, model) = residual_net(gpu());
    let step = training_step(&mut vars, model).precision(precision);
    step.check_devices_agree(&vars, &batch(3, 0), Device::cpu()).unwrap();
    step.check_graph_matches_eager_over(&vars, (0..4).map(|seed| batch(3, seed))).unwrap();
}

#[test]
fn an_f32_step_agrees_with_the_cpu_and_with_itself() {
    agrees_with_the_cpu_and_with_itself(Precision::F32);
}

#[test]
fn a_bf16_step_agrees_with_the_cpu_and_with_itself() {
    agrees_with_the_cpu_and_with_itself(Precision::BF16);
}

#[test]
fn fit_learns_and_repeats_bit_for_bit() {
    let train = || {
        let (mut vars, model) = classifier(1);
        assert_eq!(vars.device(), gpu());
        let adam = adam(&mut vars);
        let mut trainer = Trainer::new(&model, cross_entropy, &adam).metric("accuracy", accuracy);
        let history = trainer.fit(&mut vars, &batches(128, 32), 8).unwrap();
        assert!(history.last("accuracy").unwrap() > 0.6, "{history:?}");
        bits(&vars)
    };
    assert_eq!(train(), train());
}

#[test]
fn a_checkpoint_moves_between_devices() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint");
    let fresh = |device| {
        let (mut vars, model) = residual_net(device);
        (training_step(&mut vars, model), vars)
    };
    let [(mut step, mut vars), (_, mut on_cpu), (mut resumed_step, mut resumed)] =
        [gpu(), Device::cpu(), gpu()].map(fresh);
    step.run(&mut vars, &batch(3, 0)).unwrap();
    Checkpoint::new(&vars).unwrap().save(&path).unwrap();
    Checkpoint::load(&path).unwrap().restore(&mut on_cpu).unwrap();
    assert_eq!(bits(&on_cpu), bits(&vars));

    Checkpoint::new(&on_cpu).unwrap().restore(&mut resumed).unwrap();
    step.run(&mut vars, &batch(3, 1)).unwrap();
    resumed_step.run(&mut resumed, &batch(3, 1)).unwrap();
    assert_eq!(bits(&resumed), bits(&vars));
}

#[test]
fn later_steps_overwrite_neither_outputs_nor_snapshots() {
    let (mut vars, model) = residual_net(gpu());
    let mut step = training_step(&mut vars, model);
    let first = step.run(&mut vars, &batch(3, 0)).unwrap();
    let (snapshot, wanted) = (vars.clone(), bits(&vars));
    (1..4).for_each(|seed| drop(step.run(&mut vars, &batch(3, seed)).unwrap()));
    assert_eq!(Some(first[0].item::<f32>()), first.metrics().get("loss"));
    assert_eq!(bits(&snapshot), wanted);
    assert_ne!(bits(&vars), wanted);
}

#[test]
fn a_failed_step_says_why_and_changes_nothing() {
    let (mut vars, model) = residual_net(gpu());
    let mut step = training_step(&mut vars, model);
    let ([x, y], before) = (batch(3, 0), bits(&vars));
    let error = step.run(&mut vars, &[x.clone(), Tensor::from([0, 3, 1])]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfRange);
    assert!(error.to_string().contains("index 3 is out of the range 0..3"), "{error}");
    let error = step.run(&mut vars, &[&x * f32::NAN, y.clone()]).unwrap_err();
    assert!(error.to_string().contains("input 0 of the batch holds an infinity or NaN"), "{error}");
    assert_eq!(bits(&vars), before);
    step.run(&mut vars, &[x, y]).unwrap();
}

#[test]
fn an_integer_that_overflows_or_is_divided_by_zero_fails_the_step() {
    let (vars, step) = (Vars::new(gpu(), 0), Step::eval(|_, [a, b]| [a.floor_divide(b).sum(..)]));
    for mut step in [step.clone(), step.eager(true)] {
        let mut run = |b: [i32; 2]| step.run(&vars, &[[i32::MAX, 2].into(), b.into()]);
        assert!(run([1, 1]).unwrap_err().to_string().contains("overflows i32"));
        assert!(run([2, 0]).unwrap_err().to_string().contains("divided by 0"));
        assert_eq!(run([1, -1]).unwrap()[0].item::<i32>(), i32::MAX - 2);
    }
}

#[test]
fn an_overflow_skips_the_step_and_halves_the_scale() {
    let mut vars = Vars::new(gpu(), 0);
    let w = vars.scope("net").var("w", [2]).initializer(Initializer::Ones).param();
    let sgd = Sgd::new(&mut vars, std::slice::from_ref(&w), 0.25);
    let step = Step::new(|cx, [x]| {
        let loss = (x.cast(cx.dtype()) * cx.read(&w).cast(cx.dtype())).cast(DType::F32).sum(..);
        sgd.update(cx, &cx.gradients(&loss, std::slice::from_ref(&w)));
        []
    });
    // The first gradient, 2 * 32,768, is beyond f16.
    let (mut step, x) = (step.precision(Precision::F16), [Tensor::from([2.0, 1.0])]);
    let before = bits_of(&vars, |role| role != Role::Counter);
    let outcome = step.run(&mut vars, &x).unwrap();
    assert_eq!((outcome.skipped(), outcome.loss_scale()), (true, Some(16_384.0)));
    assert_eq!(bits_of(&vars, |role| role != Role::Counter), before);
    assert!(!step.run(&mut vars, &x).unwrap().skipped());
    assert_eq!(vars.get(&w).unwrap().to_vec::<f32>(), [0.5, 0.75]);
}
