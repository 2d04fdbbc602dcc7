//! Uses at the edges of the API, each of which could train wrong without a word.

use bitgrad::losses::binary_cross_entropy;
use bitgrad::optimizers::{Matched, OptimizerState};
use bitgrad::prelude::*;
use bitgrad::quantizers::Quantized;
use bitgrad::{Gradients, History, Predictor, callbacks::each_batch};
use bitgrad_tests::support::{assert_error, test_device};

fn one_weight(regularizer: Option<Regularizer>) -> (Vars, [Var; 1]) {
    let mut vars = Vars::new(test_device(), 0);
    let w = vars
        .scope("net")
        .var("w", [])
        .initializer(Initializer::Ones)
        .regularizer(regularizer)
        .param();
    (vars, [w])
}

fn only(gradients: &Gradients) -> Tensor {
    gradients.iter().next().unwrap().1.clone()
}

#[test]
fn a_scalar_in_front_of_the_batch_does_not_weigh_its_metrics() -> Result<()> {
    let mut step = Step::eval(|cx, [_temperature, x]| {
        cx.metric("mean", x);
        []
    });
    let vars = Vars::new(test_device(), 0);
    let mut metrics = step.run(&vars, &[1.0.into(), Tensor::ones([4])])?.metrics().clone();
    metrics.merge(step.run(&vars, &[1.0.into(), [6.0].into()])?.metrics());
    assert_eq!(metrics.get("mean"), Some(2.0));
    Ok(())
}

#[test]
fn a_second_pass_in_one_step_has_only_its_own_penalties() -> Result<()> {
    let (mut vars, params) = one_weight(None);
    let mut step = Step::new(|cx, []| {
        [0, 1].map(|_| {
            let w = cx.read(&params[0]);
            cx.add_penalty(&(&w * 10.0));
            let gradient = only(&cx.gradients(&w, &params));
            cx.write(&params[0], &(w - 1.0));
            gradient
        })
    });
    let outcome = step.run(&mut vars, &[])?;
    assert_eq!([outcome[0].item::<f32>(), outcome[1].item()], [11.0, 11.0]);
    Ok(())
}

#[test]
fn a_regularizer_sees_the_value_that_the_loss_saw() -> Result<()> {
    let (mut vars, params) = one_weight(Some(Regularizer::l2(2.0)));
    let mut step = Step::new(|cx, []| {
        let loss = cx.read(&params[0]);
        cx.write(&params[0], &7.0.into());
        [only(&cx.gradients(&loss, &params)), cx.penalties()]
    });
    let outcome = step.run(&mut vars, &[])?;
    assert_eq!([outcome[0].item::<f32>(), outcome[1].item()], [5.0, 2.0]);
    Ok(())
}

#[test]
fn a_schedule_that_turns_negative_stops_the_step() -> Result<()> {
    let (mut vars, params) = one_weight(None);
    let sgd = Sgd::new(&mut vars, &params, |step: u64| 0.5 - step as f32);
    let mut step = Step::new(|cx, []| {
        sgd.update(cx, &cx.gradients(&cx.read(&params[0]), &params));
        []
    });
    step.run(&mut vars, &[])?;
    assert_error(step.run(&mut vars, &[]), &["not finite", "sgd"]);
    Ok(())
}

#[test]
fn an_optimizers_own_update_is_called_behind_a_pointer_and_a_clip() -> Result<()> {
    struct Resets(OptimizerState);
    impl Optimizer for Resets {
        fn state(&self) -> &OptimizerState {
            &self.0
        }
        fn apply(&self, _: &Cx, _: &Matched) {}
        fn update(&self, cx: &Cx, gradients: &Gradients) {
            cx.write(&self.params()[0], &only(gradients));
        }
    }
    let (mut vars, params) = one_weight(None);
    let optimizer: Box<dyn Optimizer> =
        Box::new(Resets(OptimizerState::new(&mut vars, "resets", &params)).clip_value(0.25));
    let mut step = Step::new(|cx, []| {
        optimizer.update(cx, &cx.gradients(&cx.read(&params[0]), &params));
        []
    });
    step.run(&mut vars, &[])?;
    assert_eq!(vars.get(&params[0])?.item::<f32>(), 0.25);
    Ok(())
}

#[test]
fn a_parity_check_does_not_pass_on_skipped_steps_alone() {
    let (vars, params) = one_weight(None);
    let step = Step::new(|cx, [x]| [only(&cx.gradients(&(cx.read(&params[0]) * x), &params))]);
    let step = step.loss_scale(LossScale::dynamic());
    step.check_graph_matches_eager(&vars, &[1e37.into()]).unwrap();
    assert_error(
        step.check_graph_matches_eager(&vars, &[f32::INFINITY.into()]),
        &["no update to check"],
    );
}

#[test]
fn a_run_does_not_resume_inside_an_epoch_of_other_batches() -> Result<()> {
    let (mut vars, params) = one_weight(None);
    let sgd = Sgd::new(&mut vars, &params, 0.1);
    let data = Data::from_tensors([Tensor::ones([10]), Tensor::ones([10])])?;
    let model = Lambda::new(|cx, x| x * cx.read(&params[0]));
    let stop = each_batch(|run, _| {
        run.stop();
        Ok(())
    });
    let mut trainer = Trainer::new(model, mean_squared_error, sgd).callback(stop);
    let mut history = History::default();
    trainer.resume(&mut vars, &data.shuffled(0).batches(5), 1, &mut history)?;
    for other in [data.shuffled(0).batches(6), data.shuffled(1).batches(5)] {
        assert_error(
            trainer.resume(&mut vars, &other, 1, &mut history),
            &["another batch size or shuffle"],
        );
    }
    Ok(())
}

#[test]
fn every_way_to_predict_applies_a_final_softmax_and_no_loss_sees_it() -> Result<()> {
    let (vars, x) = (Vars::new(Device::cpu(), 0), Tensor::from([[3.0, 3.0]]));
    let input = TensorSpec::batch_of(DType::F32, [2]);
    let network = Network::from_layer(Activation::Relu, input.clone()).with_softmax("output");
    let last = Sequential::new().then(Flatten::new()).then(Frozen::new(network.clone()));
    let not_last = last.clone().then(Flatten::new());
    let models: [(&dyn Layer, f32); 4] =
        [(&network, 0.5), (&WithSoftmax::new(Flatten::new()), 0.5), (&last, 0.5), (&not_last, 3.0)];
    for (model, expected) in models {
        assert_eq!(predict(model, &vars, &x)?.to_vec::<f32>(), [expected; 2]);
        let mut predictor = Predictor::for_network(&Network::from_layer(model, input.clone()));
        assert_eq!(
            predictor.run(&vars, std::slice::from_ref(&x))?[0].to_vec::<f32>(),
            [expected; 2]
        );
        let packed = export(model, &vars, [2])?.to_model()?;
        assert_eq!(packed.runner(1)?.run(&[3.0f32; 2])?, [expected; 2]);
        let mut step = Step::eval(|cx, [x]| [model.forward(cx, x)]);
        assert_eq!(step.run(&vars, std::slice::from_ref(&x))?[0].to_vec::<f32>(), [3.0; 2]);
    }
    Ok(())
}

#[test]
fn a_layer_that_the_optimizer_lacks_must_be_frozen_or_declared() -> Result<()> {
    let mut vars = Vars::new(Device::cpu(), 0);
    let (base, head) = (Dense::new(vars.scope("net"), 2, 2), Dense::new(vars.scope("head"), 2, 2));
    let (params, others) = (vars.params("net"), vars.params("head"));
    let sgd = Sgd::new(&mut vars, &params, 0.1);
    let batches = Data::from_tensors([Tensor::ones([4, 2]), Tensor::ones([4, 2])])?.batches(4);
    let model = Sequential::new().then(base.clone()).then(head.clone());
    for eager in [false, true] {
        let trainer = || Trainer::new(&model, mean_squared_error, &sgd).eager(eager);
        assert_error(
            trainer().fit(&mut vars, &batches, 1),
            &["`head/kernel`", "`Frozen`", file!()],
        );
        assert_error(
            trainer().untrained(&others[..1]).fit(&mut vars, &batches, 1),
            &["`head/bias`"],
        );
        trainer().untrained(&others).fit(&mut vars, &batches, 1)?;
    }
    let frozen = Sequential::new().then(base).then(Frozen::new(head));
    Trainer::new(frozen, mean_squared_error, &sgd).fit(&mut vars, &batches, 1).map(drop)
}

#[test]
fn a_failed_export_names_its_trial_batch_and_the_users_line() {
    struct Wrong;
    impl Layer for Wrong {
        fn forward(&self, _: &Cx, x: &Tensor) -> Tensor {
            x * Tensor::ones([3])
        }
    }
    let exported = export(&Wrong, &Vars::new(Device::cpu(), 0), [2]);
    assert_error(exported, &["tried on a batch of 11", "[11, 2]", file!()]);
}

#[test]
fn a_surrogate_of_another_shape_is_refused() {
    let mut step = Step::eval(|_, [x]| [Quantized::signs(x, &x.sum(..)).values()]);
    let outcome = step.run(&Vars::new(Device::cpu(), 0), &[Tensor::ones([3])]);
    assert_error(outcome, &["the surrogate is [], but the codes are [3]"]);
}

#[test]
fn an_overflow_never_raises_a_small_loss_scale() -> Result<()> {
    let (mut vars, params) = one_weight(None);
    let step = Step::new(|cx, [x]| {
        drop(cx.gradients(&(cx.read(&params[0]) * x).sum(..), &params));
        []
    });
    let mut step = step.loss_scale(LossScale::dynamic_from(0.5, 10));
    let outcome = step.run(&mut vars, &[f32::INFINITY.into()])?;
    assert_eq!((outcome.skipped(), outcome.loss_scale()), (true, Some(0.5)));
    Ok(())
}

#[test]
fn whole_numbers_are_finite() {
    for dtype in [DType::I32, DType::U8, DType::Bool, DType::Bit] {
        assert_eq!(Tensor::from([0, i32::MAX]).cast(dtype).is_finite().to_vec::<u8>(), [1, 1]);
    }
}

#[test]
fn a_second_softmax_is_refused() {
    let vars = Vars::new(test_device(), 0);
    let twice =
        Predictor::new(WithSoftmax::new(Activation::Softmax)).run(&vars, &[Tensor::ones([1, 2])]);
    assert_error(twice, &["output of a softmax"]);
}

#[test]
fn binary_targets_outside_zero_to_one_are_refused() {
    let vars = Vars::new(test_device(), 0);
    let mut step = Step::eval(|_, [targets]| [binary_cross_entropy(&Tensor::zeros([3]), targets)]);
    assert!(step.run(&vars, &[[0.0, 0.5, 1.0].into()]).is_ok());
    assert_error(
        step.run(&vars, &[[1.0, -1.0, 1.0].into()]),
        &["out of the range 0 to 1", "binary_cross_entropy"],
    );
    assert_error(step.run(&vars, &[[1.0, 1.5, 1.0].into()]), &["out of the range"]);
}
