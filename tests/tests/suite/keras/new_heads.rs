//! Cutting an imported model at a layer, and training a part of it.

use bitgrad::keras::Import;
use bitgrad::prelude::*;
use bitgrad_tests::support::{assert_close, assert_error};
use serde_json::json;

use super::{case, each_value, edited, imported};
use crate::importing::arrays;

fn recorded(name: &str, stem: &str) -> Tensor {
    arrays(&case(name), stem).unwrap().remove(0)
}

#[test]
fn a_cut_model_with_its_old_head_rebuilt_gives_larqs_outputs() -> Result<()> {
    let x = recorded("nested_sequential", "input");
    let expected = recorded("nested_sequential", "output").to_vec::<f32>();
    let whole = Import::new(case("nested_sequential/model.h5"));
    let (_, old) = imported(&whole)?;
    let (base, mut vars) = imported(&whole.clone().output_layer("flatten"))?;
    assert_eq!(base.network().outputs(), ["flatten"]);
    assert!(vars.find("dense/kernel").is_none());

    let value = |path| old.get(&old.find(path).unwrap()).unwrap();
    let head = Dense::builder(vars.scope("head"), 6, 5)
        .kernel_value(value("dense/kernel"))
        .bias_value(value("dense/bias"));
    let model = Sequential::new().then(base.network().clone()).then(head.build());
    assert_close(&predict(WithSoftmax::new(model), &vars, &x)?, &expected, 1e-5);
    Ok(())
}

#[test]
fn each_named_layer_is_an_output_and_nested_ones_count() -> Result<()> {
    let import = Import::new(case("nested_sequential/model.h5"));
    let (base, vars) = imported(&import.output_layer("sequential").output_layer("quant_conv2d"))?;
    let x = recorded("nested_sequential", "input");
    let outputs = bitgrad::Predictor::for_network(base.network()).run(&vars, &[x])?;
    assert_eq!([&outputs[0].shape()[1..], &outputs[1].shape()[1..]], [[4, 4, 6], [4, 4, 10]]);
    assert!(base.params().iter().all(|param| param.is_under("sequential")));
    Ok(())
}

#[test]
fn a_name_must_be_that_of_one_call() {
    let import = Import::new(case("shared_layers/model.h5"));
    assert_error(imported(&import.clone().output_layer("flat")), &["no layer `flat`", "flatten"]);
    assert_error(imported(&import.output_layer("quant_dense")), &["more than once"]);
}

#[test]
fn layers_in_a_model_that_keras_froze_need_no_optimizer() -> Result<()> {
    let file = edited("fine_tuning", |model| {
        each_value(model, &mut |value| {
            if value.get("trainable").is_some() {
                value["trainable"] = json!(true);
            }
            if value["name"] == "sequential_1" && value.get("layers").is_some() {
                value["trainable"] = json!(false);
            }
        })
    });
    let (model, mut vars) = imported(&Import::new(&file))?;
    assert!(model.params().len() < vars.params("").len());
    let data = Data::from_tensors(["input", "labels"].map(|x| recorded("fine_tuning", x)))?;
    let sgd = Sgd::new(&mut vars, &model.params(), 0.1);
    Trainer::new(model.network(), cross_entropy, sgd).fit(&mut vars, &data.batches(4), 1).map(drop)
}
