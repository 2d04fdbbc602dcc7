use bitgrad::grad;
use bitgrad_tests::support::{assert_close, assert_error, both_modes, state, test_device, values};

use super::*;

fn ignoring() -> Loss {
    Loss::cross_entropy().ignore_label(255)
}

fn weighted() -> Loss {
    ignoring().class_weights([0.5, 2.0, 3.0])
}

#[test]
fn values_and_gradients_are_pytorchs() -> Result<()> {
    type Case = (&'static str, fn(&Tensor, [&Tensor; 4]) -> Tensor);
    let cases: [Case; 10] = [
        ("ignored", |y, [labels, ..]| ignoring().mean(y, &labels.cast(DType::U8))),
        ("weighted", |y, [labels, ..]| weighted().mean(y, labels)),
        ("smoothed", |y, [labels, ..]| weighted().smoothing(0.2).mean(y, labels)),
        ("unreduced", |y, [labels, ..]| weighted().unreduced(y, labels)),
        ("per_sample", |y, [labels, ..]| ignoring().per_sample(y, labels)),
        ("copies", |y, [labels, .., copies]| weighted().weighted_mean(y, labels, copies)),
        ("soft", |y, [_, shares, ..]| {
            Loss::soft_cross_entropy().class_weights([0.5, 2.0, 3.0]).smoothing(0.2).mean(y, shares)
        }),
        ("binary", |y, [.., marks, _]| {
            Loss::binary_cross_entropy().class_weights([1.0, 4.0]).ignore_label(2).mean(y, marks)
        }),
        ("squared", |y, [_, shares, _, copies]| {
            Loss::mean_squared_error().weighted_mean(y, shares, copies)
        }),
        ("absolute", |y, [.., marks, _]| {
            Loss::mean_absolute_error().ignore_label(2).mean(y, marks)
        }),
    ];
    let (all, vars) = (recorded("losses"), Vars::new(test_device(), 0));
    let mut batch =
        ["logits", "labels", "shares", "marks", "sample_weights"].map(|name| floats(&all[name]));
    batch[1] = batch[1].cast(DType::I32);
    for (name, loss) in cases {
        let step = Step::eval(|_, [y, labels, shares, marks, copies]| {
            let loss = |y: &Tensor| loss(y, [labels, shares, marks, copies]);
            let (_, [gradient]) = grad(|[y]| loss(y).sum(..), [y]);
            [loss(y), gradient]
        });
        for mut step in both_modes(&step) {
            let outcome = step.run(&vars, &batch)?;
            assert_recorded(name, &outcome[0], &all[name]["value"]);
            assert_recorded(name, &outcome[1], &all[name]["gradient"]);
        }
    }
    Ok(())
}

/// Adds a parameter that starts at 0.
fn shifted(vars: &mut Vars) -> (impl Layer + use<>, Sgd) {
    let shift = vars.scope("net").var("shift", [3]).param();
    let sgd = Sgd::new(vars, std::slice::from_ref(&shift), 0.0);
    (Lambda::new(move |cx, x| x + cx.read(&shift)), sgd)
}

/// One sample has nothing but the ignored label.
#[test]
fn an_epochs_loss_is_that_of_all_its_samples_at_any_batch_size() -> Result<()> {
    let all = recorded("losses");
    let data = Data::from_tensors([floats(&all["logits"]), integers(&all["labels"])])?;
    for size in 1..=4 {
        let (mut vars, batches) = (Vars::new(test_device(), 0), data.batches(size));
        let (net, sgd) = shifted(&mut vars);
        let history = Trainer::new(net, |y, labels| weighted().mean(y, labels), sgd)
            .metric("plain", |y, labels| (ignoring().mean(y, labels) * 2.0 + 1.0 - 1.0) / 2.0)
            .validation(&batches)
            .fit(&mut vars, &batches, 1)?;
        for (metric, case) in [("loss", "weighted"), ("val_loss", "weighted"), ("plain", "ignored")]
        {
            assert_recorded(metric, &history.last(metric).unwrap().into(), &all[case]["value"]);
        }
    }
    Ok(())
}

#[test]
fn a_batch_in_which_nothing_counts_has_no_loss_and_no_gradient() -> Result<()> {
    let losses: [fn(&Tensor) -> Tensor; 4] = [
        |y| weighted().smoothing(0.1).mean(y, &Tensor::from([255, 255])),
        |y| ignoring().class_weights([0.0, 1.0, 1.0]).mean(y, &Tensor::from([255, 0])),
        |y| ignoring().weighted_mean(y, &Tensor::from([255, 0]), &Tensor::zeros([2])),
        |y| Loss::binary_cross_entropy().ignore_label(7).mean(y, &Tensor::full([2, 3], 7.0)),
    ];
    let masked = f32::NEG_INFINITY;
    let logits = Tensor::from([[masked, masked, masked], [masked, 1.0, 2.0]]);
    for loss in losses {
        let mut vars = Vars::new(test_device(), 0);
        let ((net, sgd), before) = (shifted(&mut vars), state(&vars));
        let step = Step::new(|cx, [x]| {
            let loss = loss(&net.forward(cx, x));
            cx.metric("loss", &loss);
            [cx.gradients(&loss, sgd.params()).global_norm(), loss]
        });
        for mut step in both_modes(&step) {
            let outcome = step.run(&mut vars, std::slice::from_ref(&logits))?;
            assert_eq!([values(&outcome[0]), values(&outcome[1])], [[0.0], [0.0]]);
            assert_eq!(outcome.metrics().get("loss"), None);
        }
        assert_eq!(state(&vars), before);
    }
    Ok(())
}

#[test]
fn a_value_for_each_sample_is_the_mean_of_its_elements() {
    let (y, targets) = (Tensor::from([[1.0, 3.0], [2.0, 0.0]]), Tensor::zeros([2, 2]));
    assert_close(&Loss::mean_squared_error().per_sample(&y, &targets), &[5.0, 2.0], 0.0);
    let weights = Tensor::from([[1.0, 0.0], [3.0, 4.0]]);
    assert_close(&Loss::mean_absolute_error().weighted_mean(&y, &targets, &weights), &[0.875], 0.0);
}

#[test]
fn misuse_is_refused() {
    let run = |loss: Loss, targets: Tensor, weights: &[f32]| {
        let weights = Tensor::new(weights, [weights.len()])?;
        let mut step =
            Step::eval(|_, [y, targets, weights]| [loss.weighted_mean(y, targets, weights)]);
        step.run(&Vars::new(test_device(), 0), &[Tensor::zeros([2, 3]), targets, weights])
    };
    let (labels, shares, ones) = (|| Tensor::from([0, 2]), || Tensor::ones([2, 3]), &[1.0; 2]);
    assert_error(run(ignoring(), Tensor::from([0, 254]), ones), &["254"]);
    assert_error(run(ignoring(), labels(), &[1.0, -1.0]), &["weight is negative"]);
    assert_error(run(ignoring(), labels(), &[1.0, f32::NAN]), &["NaN"]);
    assert_error(run(ignoring(), labels(), &[1.0; 3]), &["[2]", "[3]"]);
    assert_error(
        run(ignoring().class_weights([1.0; 2]), labels(), ones),
        &["3 classes", "2 weights"],
    );
    assert_error(run(ignoring().class_weights([1.0, -1.0, 1.0]), labels(), ones), &["not -1"]);
    assert_error(run(Loss::squared_hinge().class_weights([1.0; 3]), shares(), ones), &["no class"]);
    assert_error(run(Loss::mean_squared_error().smoothing(0.1), shares(), ones), &["no smoothing"]);
    assert_error(run(Loss::soft_cross_entropy().ignore_label(0), shares(), ones), &["no labels"]);
}
