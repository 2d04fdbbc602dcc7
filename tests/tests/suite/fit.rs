//! `Trainer`, `evaluate` and `predict`.

use bitgrad::callbacks::each_batch;
use bitgrad::data::Batches;
use bitgrad::prelude::*;
use bitgrad::{ErrorKind, History, Predictor};
use bitgrad_tests::support::{assert_close, assert_error, test_device, values};
use bitgrad_tests::training::{adam, batches, bits, classifier};

fn pairs(x: impl Into<Tensor>, y: impl Into<Tensor>, batch_size: usize) -> Batches {
    Data::from_tensors([x.into(), y.into()]).unwrap().batches(batch_size)
}

/// `w x`, from `w = 1`, and SGD on `w`.
fn scale(rate: f32, penalty: Option<Regularizer>) -> (Vars, impl Layer + Clone, Sgd) {
    let mut vars = Vars::new(test_device(), 0);
    let w =
        vars.scope("net").var("w", []).initializer(Initializer::Ones).regularizer(penalty).param();
    let sgd = Sgd::new(&mut vars, std::slice::from_ref(&w), rate);
    (vars, Lambda::new(move |cx, x| x * cx.read(&w)), sgd)
}

#[test]
fn a_hand_written_loop_gives_the_weights_of_fit() -> Result<()> {
    let data = batches(37, 8);
    for precision in [Precision::F32, Precision::F16, Precision::BF16] {
        for eager in [false, true] {
            let (mut vars, model) = classifier(1);
            let adam = adam(&mut vars);
            let (start, mut by_hand) = (bits(&vars), vars.clone());
            let trainer = Trainer::new(&model, cross_entropy, &adam).metric("accuracy", accuracy);
            let mut trainer = trainer.validation(&data).flip_ratio(true).precision(precision);
            trainer = trainer.eager(eager);
            trainer.fit(&mut vars, &data, 2)?;

            let step = Step::new(|cx, [x, y]| {
                let loss = cross_entropy(&model.forward(cx, x), y);
                adam.update(cx, &cx.gradients(&loss, adam.params()));
                [loss]
            });
            let mut step = step.precision(precision);
            for batch in data.epoch(0).chain(data.epoch(1)) {
                step.run(&mut by_hand, &batch?)?;
            }
            assert_eq!(bits(&vars), bits(&by_hand), "{precision:?}, eager: {eager}");
            assert_ne!(bits(&vars)[3], start[3]);
        }
    }
    Ok(())
}

#[test]
fn an_epochs_loss_is_weighted_by_batch_size() -> Result<()> {
    let (mut vars, model, sgd) = scale(0.0, None);
    let data = pairs([1.0, 1.0, 1.0, 1.0, 6.0], [0.0; 5], 4);
    let mut trainer =
        Trainer::new(model, bitgrad::losses::mean_absolute_error, sgd).validation(&data);
    let history = trainer.fit(&mut vars, &data, 1)?;
    assert_eq!((history.last("loss"), history.last("val_loss")), (Some(2.0), Some(2.0)));
    Ok(())
}

#[test]
fn the_loss_includes_penalties_on_the_weights_before_the_update() -> Result<()> {
    let (mut vars, model, sgd) = scale(0.125, Some(Regularizer::l2(0.5)));
    let data = pairs([1.0], [0.0], 1);
    let mut trainer = Trainer::new(model, mean_squared_error, sgd);
    assert_eq!(trainer.evaluate(&vars, &data)?.get("loss"), Some(1.5));
    assert_eq!(trainer.fit(&mut vars, &data, 1)?.last("loss"), Some(1.5));
    // The slope of 1.5 w² is 3.
    assert_eq!(values(vars.get(&vars.params("")[0])?), [0.625]);
    Ok(())
}

#[test]
fn fit_learns_and_reports_each_metric() -> Result<()> {
    let (mut vars, model) = classifier(1);
    let (adam, data) = (adam(&mut vars), batches(256, 32));
    let trainer = Trainer::new(&model, cross_entropy, adam).metric("accuracy", accuracy);
    let history = trainer.validation(&data).flip_ratio(true).fit(&mut vars, &data, 10)?;
    let names = ["loss", "accuracy", "flip_ratio/net/binary/kernel", "val_loss", "val_accuracy"];
    assert_eq!(history.names(), names);
    assert!(history.last("val_accuracy").unwrap() > 0.8, "{history:?}");
    let samples = data.get(0, 0)?;
    assert!(accuracy(&predict(&model, &vars, &samples[0])?, &samples[1]).item::<f32>() > 0.7);
    Ok(())
}

#[test]
fn fit_runs_the_users_steps_and_reports_their_metrics() -> Result<()> {
    let (mut vars, model, sgd) = scale(0.25, None);
    let train = Step::new(|cx, [x, y]| {
        let loss = mean_squared_error(&model.forward(cx, x), y);
        sgd.update(cx, &cx.gradients(&loss, sgd.params()));
        cx.metric("twice", &(loss * 2.0));
        []
    });
    let test = Step::eval(|cx, [x, _]| {
        cx.metric("output", &model.forward(cx, x));
        []
    });
    let data = pairs([1.0], [0.0], 1);
    let mut trainer = Trainer::from_steps(train.clone(), test).validation(&data);
    let history = trainer.fit(&mut vars, &data, 2)?;
    assert_eq!(history.to_csv(), "epoch,twice,val_output\n1,2,0.5\n2,0.5,0.25\n");

    let own = || Trainer::from_steps(train.clone(), None);
    assert_error(own().validation(&data).fit(&mut vars, &data, 1), &["needs a test step"]);
    assert_error(own().metric("top", accuracy).fit(&mut vars, &data, 1), &["`top`", "cx.metric"]);
    Ok(())
}

#[test]
fn a_network_with_two_inputs_and_two_outputs_trains_and_predicts() -> Result<()> {
    let (mut vars, model, sgd) = scale(0.1, None);
    let input = |name| TensorSpec::batch_of(DType::F32, [2]).named(name);
    let network = Network::new([input("a"), input("b")], ["class", "sum"], |cx, [a, b]| {
        [a - b, model.forward(cx, &(a + b))]
    });
    let network = network.with_softmax("class");
    let (a, b) = (Tensor::from([[1.0, 0.0]; 3]), Tensor::from([[0.0, -1.0]; 3]));
    let (labels, sums) = (Tensor::from([0, 0, 1]), Tensor::from([[3.0, -3.0]; 3]));
    let data = Data::from_tensors([a.clone(), b.clone(), labels, sums])?.batches(2);
    let trainer = || {
        let loss = |cx: &Cx, [class, sum]: &[Tensor; 2], [label, target]: &[Tensor; 2]| {
            cx.metric("class_loss", &cross_entropy(class, label));
            cross_entropy(class, label) + mean_squared_error(sum, target)
        };
        Trainer::for_network(&network, loss, &sgd)
    };
    let history = trainer().fit(&mut vars, &data, 40)?;
    assert!((history.last("class_loss").unwrap() - 2f32.ln()).abs() < 1e-6);

    let mut predictor = Predictor::for_network(&network).batch_size(2);
    for outputs in [predictor.run(&vars, &[a.clone(), b])?, predictor.run_batches(&vars, &data)?] {
        assert_eq!(values(&outputs[0]), [0.5; 6]);
        assert_close(&outputs[1], &[3.0, -3.0, 3.0, -3.0, 3.0, -3.0], 1e-5);
    }
    assert_error(predictor.run(&vars, &[a.clone(), Tensor::ones([3, 5])]), &["`b`", file!()]);
    assert_error(predictor.run(&vars, &[a]), &["takes 2 input tensors, but got 1"]);
    let too_few = pairs([1.0], [1.0], 1);
    assert_error(trainer().fit(&mut vars, &too_few, 1), &["must have 4 tensors", file!()]);
    assert_error(trainer().metric("a", accuracy).fit(&mut vars, &data, 1), &["one output"]);
    Ok(())
}

#[test]
fn a_failing_batch_leaves_what_the_last_good_step_left() -> Result<()> {
    let bad = [
        (Tensor::ones([6, 6]), [0, 1, 2, 0, 3, 1], ErrorKind::OutOfRange),
        (Tensor::ones([4, 6]).pad(0, 0, 2, f32::NAN), [0; 6], ErrorKind::NonFinite),
    ];
    for (x, labels, kind) in bad {
        let (mut vars, model) = classifier(1);
        let adam = adam(&mut vars);
        let (mut expected, mut history) = (vars.clone(), History::default());
        let data = Data::from_tensors([x, labels.into()])?;
        let mut trainer = Trainer::new(&model, cross_entropy, adam);
        trainer.fit(&mut expected, &data.take(4).batches(2), 1)?;
        let error = trainer.resume(&mut vars, &data.batches(2), 1, &mut history).unwrap_err();
        assert_eq!((error.kind(), history.batches_done()), (kind, 2));
        assert_error(Err::<(), _>(error), &["epoch 1: batch 3: ", file!()]);
        assert_eq!(bits(&vars), bits(&expected));
    }
    Ok(())
}

#[test]
fn errors_name_the_line_that_called_fit() {
    let (mut vars, model) = classifier(1);
    vars.scope("net").var("stray", []).param();
    let adam = adam(&mut vars);
    let mistakes = [
        (pairs([[1.0; 5]], [0], 1), "`net/in`"),
        (pairs([[1.0; 6]], [0], 1), "`net/stray` has no gradient"),
        (pairs([[1.0; 6]], [[0, 1]], 1), "cross_entropy"),
        (Data::from_tensors([Tensor::ones([1, 6])]).unwrap().batches(1), "must have 2 tensors"),
    ];
    for (data, words) in mistakes {
        let mut trainer = Trainer::new(&model, cross_entropy, &adam);
        let (result, line) = (trainer.fit(&mut vars, &data, 1), line!());
        assert_error(result, &[words, &format!("{}:{line}:", file!())]);
    }
}

#[test]
fn errors_in_layers_without_a_name_point_at_the_users_code() {
    let pool = || MaxPool2d::new(2);
    let models: [&dyn Layer; 3] = [&pool(), &Frozen::new(pool()), &Sequential::new().then(pool())];
    for model in models {
        let (mut vars, _, sgd) = scale(0.1, None);
        let (mut trainer, data) =
            (Trainer::new(model, mean_squared_error, sgd), pairs([1.0], [1.0], 1));
        let (result, line) = (trainer.fit(&mut vars, &data, 1), line!());
        assert_error(result, &[&format!("{}:{line}:", file!())]);
        let (result, line) = (predict(model, &vars, &Tensor::ones([1])), line!());
        assert_error(result, &[&format!("{}:{line}:", file!())]);
    }
}

#[test]
fn a_loss_that_is_not_finite_names_the_first_op_behind_it() {
    let (mut vars, model, sgd) = scale(0.1, None);
    let (loss, line) = (|y: &Tensor, target: &Tensor| (y - target).log().mean(..), line!());
    let result = Trainer::new(model, loss, sgd).fit(&mut vars, &pairs([1.0], [2.0], 1), 1);
    assert_error(result, &["the loss is not finite", "`log`", &format!("{}:{line}:", file!())]);
}

#[test]
fn skipped_steps_are_reported_and_an_epoch_of_them_is_an_error() -> Result<()> {
    let (mut vars, model, sgd) = scale(0.0, None);
    let mut trainer = Trainer::new(model, mean_squared_error, sgd).loss_scale(LossScale::dynamic());
    let history = trainer.fit(&mut vars, &pairs([1.0, f32::NAN, 3.0, 1.0], [1.0; 4], 1), 1)?;
    assert_eq!((history.last("skipped"), history.last("loss")), (Some(0.25), Some(4.0 / 3.0)));
    let result = trainer.fit(&mut vars, &pairs([f32::NAN; 2], [0.0; 2], 1), 5);
    assert_error(result, &["epoch 5: every step was skipped"]);
    let result = trainer.fit(&mut vars, &pairs([f32::NAN; 2], [0.0; 2], 1), 100);
    assert_error(result, &["epoch 3: every step was skipped"]);
    Ok(())
}

#[test]
fn short_epochs_may_go_to_bringing_the_loss_scale_down() -> Result<()> {
    let (mut vars, model, sgd) = scale(0.0, None);
    let steep = |y: &Tensor, target: &Tensor| mean_squared_error(y, target) * 2f32.powi(125);
    let mut trainer =
        Trainer::new(model, steep, sgd).loss_scale(LossScale::dynamic_from(16.0, 100));
    let history = trainer.fit(&mut vars, &pairs([1.0], [0.0], 1), 4)?;
    let skipped: Vec<_> =
        history.epochs().iter().filter_map(|epoch| epoch.get("skipped")).collect();
    assert_eq!(skipped, [1.0, 1.0, 1.0, 0.0]);
    Ok(())
}

#[test]
fn accumulation_and_clipping_work_in_fit() -> Result<()> {
    let (mut vars, model, sgd) = scale(0.125, None);
    let sgd = sgd.clip_value(4.0).accumulate(&mut vars, 2);
    let w = sgd.params()[0].clone();
    let mut seen = Vec::new();
    let record = each_batch(|run, _| run.vars().get(&w).map(|w| seen.push(w.item::<f32>())));
    // The slopes are 2 and 8, whose mean is clipped to 4, and then 1 and 1.
    let data = pairs([1.0, 2.0, 1.0, 1.0], [0.0; 4], 1);
    Trainer::new(model, mean_squared_error, sgd).callback(record).fit(&mut vars, &data, 1)?;
    assert_eq!(seen, [1.0, 0.5, 0.5, 0.375]);
    Ok(())
}

#[test]
fn having_no_batches_is_an_error() {
    let (mut vars, model, sgd) = scale(0.1, None);
    let (some, none) = (pairs([1.0], [0.0], 1), pairs([1.0], [0.0], 2).drop_last(true));
    let mut trainer = Trainer::new(&model, mean_squared_error, sgd);
    assert_error(trainer.fit(&mut vars, &none, 1), &["not one batch to train on"]);
    assert_error(trainer.evaluate(&vars, &none), &["not one batch to evaluate on"]);
    assert_error(trainer.validation(&none).fit(&mut vars, &some, 1), &["to validate on"]);
    assert_error(predict(&model, &vars, &Tensor::zeros([0, 3])), &["not one sample"]);
}

#[test]
fn predictions_do_not_depend_on_the_batch_size() -> Result<()> {
    let (vars, model) = classifier(1);
    let x = [batches(100, 100).get(0, 0)?.swap_remove(0)];
    let whole = Step::eval(|cx, [x]| [model.forward(cx, x)]).run(&vars, &x)?;
    for rows in [1, 7, 100, 1000] {
        let logits = Predictor::new(&model).batch_size(rows).run(&vars, &x)?;
        assert_eq!(values(&logits[0]), values(&whole[0]));
    }
    let probabilities = Predictor::new(WithSoftmax::new(&model)).run(&vars, &x)?;
    assert_eq!(values(&probabilities[0]), values(&whole[0].softmax(-1)));
    let half = Predictor::new(&model).precision(Precision::F16).run(&vars, &x)?;
    assert_eq!(half[0].dtype(), DType::F32);
    Ok(())
}

#[test]
fn predict_refuses_outputs_that_are_not_one_row_a_sample() {
    let (vars, x) = (Vars::new(test_device(), 0), Tensor::ones([130, 3]));
    let total = Lambda::new(|_, x| x.sum(0));
    assert_error(predict(total, &vars, &x), &["a batch of 128 gave [3]"]);
    let gram = Lambda::new(|_, x| x.matmul(&x.transpose(0, 1)));
    assert_error(predict(gram, &vars, &x), &["f32[None, 128]", "f32[None, 2]"]);
}
