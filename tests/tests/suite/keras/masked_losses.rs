//! A loss of a masked output is Keras's, or an error.

use std::fs;
use std::path::PathBuf;

use bitgrad::layers::Gru;
use bitgrad::losses::binary_cross_entropy;
use bitgrad::metrics::binary_accuracy;
use bitgrad::prelude::*;
use bitgrad::{Import, Imported};
use bitgrad_tests::support::assert_error;
use serde_json::Value;

use super::recorded::{agree, safetensors};
use super::{fixtures, imported};
use crate::importing::arrays;

type Score = fn(&Tensor, &Tensor) -> Tensor;

fn folder(name: &str) -> PathBuf {
    fixtures().join("masked").join(name)
}

fn open(name: &str) -> (Imported, Vars, [Tensor; 2]) {
    let (model, vars) = imported(&Import::new(folder(name).join("model.h5"))).unwrap();
    (model, vars, ["input", "labels"].map(|stem| arrays(&folder(name), stem).unwrap().remove(0)))
}

fn one_batch(batch: [Tensor; 2]) -> Batches {
    let samples = batch[0].dim(0);
    Data::from_tensors(batch).unwrap().batches(samples)
}

#[test]
fn a_trainer_has_the_loss_the_accuracy_and_the_gradients_of_keras() {
    let classes: (Score, Score, _) = (cross_entropy, accuracy, Confusion::new());
    let binary: (Score, Score, _) = (binary_cross_entropy, binary_accuracy, Confusion::binary());
    for (name, (loss, metric, confusion)) in
        [("tags", classes), ("whole_rows", classes), ("flags", binary)]
    {
        let (model, mut vars, batch) = open(name);
        let (data, sgd) = (one_batch(batch), Sgd::new(&mut vars, &model.params(), 1.0));
        let mut trainer = Trainer::new(model.without_sigmoid(), loss, sgd)
            .metric("accuracy", metric)
            .confusion("counted", confusion)
            .progress_bar(false);
        let got = trainer.evaluate(&vars, &data).unwrap();
        let want: Value =
            serde_json::from_slice(&fs::read(folder(name).join("scores.json")).unwrap()).unwrap();
        for key in ["loss", "accuracy", "counted/accuracy"] {
            let want = want[key.trim_start_matches("counted/")].as_f64().unwrap() as f32;
            assert!((got.get(key).unwrap() - want).abs() < 1e-5, "{name} {key}: {got:?}");
        }

        let before = vars.clone();
        trainer.fit(&mut vars, &data, 1).unwrap();
        let want = safetensors(&folder(name).join("train.safetensors")).unwrap();
        for weight in model.weights() {
            let step = before.get(weight.var()).unwrap() - vars.get(weight.var()).unwrap();
            agree(weight.name(), &step, &want[&format!("grad/{}", weight.name())]).unwrap();
        }
    }
}

#[test]
fn a_mask_is_an_ignored_label_to_every_option_of_a_loss() {
    let (model, vars, [x, tags]) = open("tags");
    let loss = Loss::cross_entropy().class_weights([1.0, 2.0, 4.0]).ignore_label(1);
    let weights = Tensor::from([1.0, 2.0, 3.0, 4.0, 5.0]);
    let all = |y: &Tensor, tags: &Tensor| {
        let weighted = loss.weighted_mean(y, tags, &weights);
        [loss.mean(y, tags), weighted, loss.unreduced(y, tags), loss.per_sample(y, tags)]
    };
    let batch = [x.clone(), tags.clone()];
    let mut masked = Step::eval(|cx, [x, tags]| all(&model.network().forward(cx, x), tags));
    let logits = Step::eval(|cx, [x]| [model.network().forward(cx, x)]).run(&vars, &batch[..1]);
    let want = all(&logits.unwrap()[0], &x.equal(0.0).select(1, &tags));
    for (got, want) in masked.run(&vars, &batch).unwrap().outputs().iter().zip(&want) {
        agree("the loss", got, want).unwrap();
    }
}

#[test]
fn a_loss_that_would_count_the_padding_is_refused() {
    let (model, mut vars, batch) = open("tags");
    let (network, params) = (model.network(), model.params());
    let sgd = Sgd::new(&mut vars, &params, 1.0);
    let own: [Score; 2] = [|y, _| y.square().mean(..), |y, tags| cross_entropy(&(y * 2.0), tags)];
    for (loss, eager) in own.into_iter().zip([true, false]) {
        let step = Step::new(|cx, [x, tags]| {
            [cx.gradients(&loss(&network.forward(cx, x), tags), &params).global_norm()]
        });
        assert_error(step.eager(eager).run(&mut vars, &batch), &["padding", "call_with_masks"]);
    }
    let data = one_batch(batch);
    let trainer = Trainer::new(network, cross_entropy, &sgd).metric("own", own[0]);
    assert_error(trainer.evaluate(&vars, &data), &["`own`", "call_with_masks"]);

    let head = Gru::builder(vars.scope("head"), 3, 3).return_sequences(true).build();
    let longer = Sequential::new().then(Frozen::new(network.clone())).then(head);
    let params = vars.params("head");
    let sgd = Sgd::new(&mut vars, &params, 1.0);
    let mut trainer = Trainer::new(longer, cross_entropy, sgd).progress_bar(false);
    assert_error(trainer.fit(&mut vars, &data, 1), &["call_with_masks"]);
}

#[test]
fn a_loss_of_ones_own_takes_the_mask_apart() {
    let (model, mut vars, batch) = open("tags");
    let mut step = Step::new(|cx, [x, tags]| {
        let (y, mask) = model.call_with_masks(cx, std::slice::from_ref(x)).remove(0);
        let (terms, mask) = (Loss::cross_entropy().unreduced(&y, tags), mask.unwrap());
        let loss = (terms * &mask).sum(..) / mask.sum(..);
        [cx.gradients(&loss, &model.params()).global_norm(), loss]
    });
    let want = safetensors(&folder("tags").join("train.safetensors")).unwrap();
    agree("the loss", &step.run(&mut vars, &batch).unwrap()[1], &want["loss"]).unwrap();
}
