use bitgrad::callbacks::each_batch;
use bitgrad::{Metrics, evaluate};
use bitgrad_tests::support::{assert_error, test_device};

use super::*;

#[track_caller]
fn assert_scores(metrics: &Metrics, name: &str, expected: &Value) {
    for score in ["accuracy", "iou", "precision", "recall"] {
        let actual = metrics.get(&format!("{name}/{score}")).unwrap();
        let error = f64::from(actual) - expected[score].as_f64().unwrap();
        assert!(error.abs() < 1e-7, "{name}/{score} is {actual}, in {expected}");
    }
}

/// Its model changes nothing.
fn trainer(vars: &mut Vars) -> Trainer<'static> {
    let shift = vars.scope("net").var("shift", [6]).param();
    let sgd = Sgd::new(vars, std::slice::from_ref(&shift), 0.0);
    let loss =
        |y: &Tensor, labels: &Tensor| Loss::cross_entropy().ignore_label(255).mean(y, labels);
    Trainer::new(Lambda::new(move |cx, x| x + cx.read(&shift)), loss, sgd)
        .confusion("pixels", Confusion::new().ignore_label(255))
}

fn data(case: &Value) -> Result<Data> {
    Data::from_tensors([floats(&case["logits"]), integers(&case["labels"])])
}

fn measured(confusion: Confusion, batches: &Batches) -> Result<Metrics> {
    let mut step = Step::eval(|cx, [y, labels]| {
        confusion.report(cx, "all", y, labels);
        []
    });
    evaluate(&mut step, &Vars::new(test_device(), 0), batches)
}

#[test]
fn scores_are_scikit_learns_at_any_batch_size() -> Result<()> {
    let case = recorded("confusion");
    let counts: Vec<Vec<u64>> = serde_json::from_value(case["matrix"].clone()).unwrap();
    for (size, eager) in [(1, false), (3, true), (7, false)] {
        let (mut vars, batches) = (Vars::new(test_device(), 0), data(&case)?.batches(size));
        let mut trainer = trainer(&mut vars).validation(&batches).eager(eager);
        let history = trainer.fit(&mut vars, &batches, 2)?;
        assert_scores(&history.epochs()[1], "pixels", &case["macro"]);
        assert_scores(&history.epochs()[1], "val_pixels", &case["macro"]);

        let metrics = trainer.evaluate(&vars, &batches)?;
        let matrix = metrics.confusion_matrix("pixels").unwrap();
        assert_eq!(matrix.rows().collect::<Vec<_>>(), counts);
        assert_eq!(matrix.iou()[3..], [Some(0.0), Some(0.0), None]);
        assert_eq!(matrix.precision()[3..], [None, Some(0.0), None]);
        assert_eq!(matrix.recall()[3..], [Some(0.0), None, None]);
    }
    Ok(())
}

#[test]
fn binary_scores_are_those_of_class_1() -> Result<()> {
    let case = recorded("confusion");
    let batches = data(&case)?.batches(2).map(|[y, labels]| {
        [y.at(-1, 0), labels.equal(255).select(255, labels - labels.floor_divide(2) * 2)]
    });
    let metrics = measured(Confusion::binary().ignore_label(255), &batches)?;
    assert_scores(&metrics, "all", &case["binary"]);
    Ok(())
}

#[test]
fn a_run_that_is_resumed_inside_an_epoch_keeps_its_counts() -> Result<()> {
    let (case, folder) = (recorded("confusion"), tempfile::tempdir()?);
    let (batches, path) = (data(&case)?.batches(2), folder.path().join("run.safetensors"));
    let stop = each_batch(|run, _| {
        if run.history().batches_done() == 2 {
            run.stop();
        }
        Ok(())
    });
    let mut vars = Vars::new(test_device(), 0);
    let mut stopping = trainer(&mut vars).callback(stop).callback(ModelCheckpoint::latest(&path));
    let stopped = stopping.fit(&mut vars, &batches, 1)?;

    let (mut vars, mut history) =
        (Vars::new(test_device(), 0), Checkpoint::load(path)?.history().clone());
    assert_eq!(history, stopped);
    trainer(&mut vars).resume(&mut vars, &batches, 1, &mut history)?;
    assert_scores(&history.epochs()[0], "pixels", &case["macro"]);
    Ok(())
}

#[test]
fn a_nan_is_wrong_and_nothing_counted_has_no_score() -> Result<()> {
    let of = |confusion, y: Tensor, labels: Tensor| {
        measured(confusion, &Data::from_tensors([y, labels])?.batches(2))
    };
    let (nan, labels) = (f32::NAN, Tensor::from([0, 1, 1]));
    let rows = Tensor::from([[nan, 0.0], [nan, 1.0], [0.0, 1.0]]);
    for (confusion, y, labels) in [
        (Confusion::new(), rows.clone(), labels.clone()),
        (Confusion::new(), rows.clone(), labels.one_hot(2)),
        (Confusion::binary(), Tensor::from([nan, nan, 1.0]), labels),
    ] {
        assert_eq!(of(confusion, y, labels)?.get("all/accuracy"), Some(1.0 / 3.0));
    }
    let ignored = of(Confusion::new().ignore_label(9), rows.clone(), Tensor::from([9; 3]))?;
    assert_eq!(ignored.iter().len(), 0);

    for label in [-1, 2, i32::MAX] {
        let labels = Tensor::from([0, 1, label]);
        assert_error(of(Confusion::new(), rows.clone(), labels), &[&label.to_string(), "range"]);
    }
    assert_error(of(Confusion::binary(), Tensor::ones([1]), Tensor::from([255])), &["range"]);
    assert_error(of(Confusion::new(), Tensor::ones([1, 5000]), Tensor::from([0])), &["4096"]);
    Ok(())
}
