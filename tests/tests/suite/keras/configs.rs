//! Configurations as other versions save them, and those that must be refused.

use bitgrad::keras::Import;
use bitgrad::prelude::*;
use bitgrad_tests::support::assert_error;
use serde_json::{Value, json};

use super::recorded::check;
use super::{case, each_value, edited, imported, repacked};
use crate::importing::arrays;

/// The first layer of a class in the outermost model.
pub fn layer<'a>(model: &'a mut Value, class: &str) -> &'a mut Value {
    let mut layers = model["config"]["layers"].as_array_mut().unwrap().iter_mut();
    layers.find(|layer| layer["class_name"] == class).unwrap()
}

#[track_caller]
fn assert_still_agrees(name: &str, mut edit: impl FnMut(&mut Value)) {
    check(&case(name), &edited(name, |model| each_value(model, &mut edit))).unwrap();
}

#[test]
fn quantizers_may_be_names_and_defaults_may_be_missing() {
    let is_newer = |key: &str| {
        [
            "groups",
            "pad_values",
            "dilation_rate",
            "data_format",
            "axis",
            "trainable",
            "module",
            "ragged",
        ]
        .contains(&key)
    };
    assert_still_agrees("lone_quantizers", |value| {
        let Some(object) = value.as_object_mut() else { return };
        object.retain(|key, value| !value.is_null() && !is_newer(key));
        if object.contains_key("kernel_quantizer") {
            object["kernel_quantizer"] = json!("ste_sign");
            object["kernel_constraint"] =
                json!({"class_name": "function", "config": "weight_clip"});
            object.insert("metrics".into(), json!([]));
        }
    });
}

#[test]
fn models_from_before_keras_2_4_are_read() {
    assert_still_agrees("fine_tuning", |value| {
        if value["class_name"] == "Sequential" {
            let layers = value["config"]["layers"].as_array_mut().unwrap();
            layers[0]["config"]["batch_input_shape"] =
                layers.remove(0)["config"]["batch_input_shape"].take();
        }
    });
    assert_still_agrees("tensorflow_ops", |value| {
        let (op, constants) = match value.pointer("/config/function").and_then(Value::as_str) {
            Some("math.reduce_sum") => ("Sum", json!({"1": 1})),
            Some("math.truediv") => ("RealDiv", json!({"1": 4.0})),
            Some("math.subtract") => ("Sub", json!({"0": 1.0})),
            _ => return,
        };
        let call = &value["inbound_nodes"][0];
        let input = if op == "Sub" { &call[3]["y"] } else { call };
        let nodes = json!([[[input[0], input[1], input[2], {}]]]);
        let config =
            json!({"node_def": {"op": op, "attr": {"keep_dims": {}}}, "constants": constants});
        *value = json!({"class_name": "TensorFlowOpLayer", "name": value["name"], "config": config, "inbound_nodes": nodes});
    });
}

#[test]
fn python_may_write_infinity() {
    let file = repacked("tensorflow_ops", |member, bytes| match member {
        "config.json" => String::from_utf8(bytes)
            .unwrap()
            .replace("_max\": 2.0", "_max\": Infinity")
            .replace("dense", "NaN\\\"")
            .into(),
        _ => bytes,
    });
    let (model, _) = imported(&Import::new(&file)).unwrap();
    assert!(model.weights().iter().any(|weight| weight.layer() == "NaN\""));
}

#[test]
fn all_that_is_unknown_is_refused_at_once() {
    let file = edited("fine_tuning", |model| {
        layer(model, "Flatten")["class_name"] = json!("Lambda");
        layer(model, "Softmax")["class_name"] = json!("QActivation");
        layer(model, "Dense")["config"]["kernel_quantizer"] = json!("my_sign");
        layer(model, "BatchNormalization")["config"]["renorm"] = json!(true);
        let inner = layer(layer(model, "Sequential"), "Conv2D");
        inner["config"]["data_format"] = json!("channels_first");
        inner["config"]["sparkle"] = json!(3);
    });
    let causes = [
        "`flatten` (Lambda)",
        "`softmax` (QActivation): this is QKeras",
        "ONNX",
        "`dense` (Dense): kernel_quantizer `my_sign`",
        "`renorm` = true",
        "`sequential_1/conv2d` (Conv2D): `data_format` = \"channels_first\"",
        "`sparkle`",
    ];
    assert_error(imported(&Import::new(&file)), &causes);
}

#[test]
fn what_would_compute_something_else_is_refused() {
    type Edit = fn(&mut Value);
    let cases: [(Edit, &[&str]); 7] = [
        (
            |model| *model = json!({"class_name": "MyModel", "config": {}}),
            &["MyModel", "neither Sequential nor functional"],
        ),
        (
            |model| layer(model, "Dense")["config"]["use_bias"] = json!(false),
            &["dense", "kernel:0", "has 2"],
        ),
        (
            |model| layer(model, "Dense")["config"]["units"] = json!(1u64 << 33),
            &["dense/kernel", "[64, 6]"],
        ),
        (
            |model| layer(model, "InputLayer")["config"]["batch_input_shape"][1] = json!(5),
            &["dense", "80"],
        ),
        (
            |model| layer(model, "Sequential")["inbound_nodes"][0][0][3]["training"] = json!(true),
            &["training=True"],
        ),
        (|model| layer(model, "Flatten")["inbound_nodes"][0][0][0] = json!("softmax"), &["cycle"]),
        (
            |model| layer(model, "Flatten")["inbound_nodes"][0][0][0] = json!("nowhere"),
            &["nowhere"],
        ),
    ];
    for (edit, words) in cases {
        let file = edited("fine_tuning", edit);
        assert_error(imported(&Import::new(&file)), words);
    }
}

#[test]
fn sizes_come_from_shapes_alone_and_stay_short() {
    let with = |function: &str, edit: fn(&mut Value)| {
        let file = edited("fitted_shapes", |model| {
            let mut layers = model["config"]["layers"].as_array_mut().unwrap().iter_mut();
            edit(layers.find(|layer| layer["config"]["function"] == function).unwrap());
        });
        imported(&Import::new(&file))
    };
    let from_data =
        with("reshape", |op| op["inbound_nodes"][0][3]["shape"][0][0] = json!("input_1"));
    assert_error(from_data, &["tf.reshape", "follow from the data"]);
    let root = with("stack", |op| op["config"]["function"] = json!("math.sqrt"));
    assert_error(root, &["`sqrt` cannot take sizes"]);
    let long = with("stack", |op| op["inbound_nodes"][0][1][2] = json!(vec![1; 100]));
    assert_error(long, &["tf.stack", "at most"]);
}

#[test]
fn open_sizes_stay_open_until_they_are_given() {
    let file = edited("lone_quantizers", |model| {
        layer(model, "InputLayer")["config"]["batch_input_shape"] = json!([null, null, null, 3]);
    });
    let shape = |import: Import| {
        imported(&import).map(|(model, _)| model.network().inputs()[0].to_string())
    };
    assert_eq!(shape(Import::new(&file)).unwrap(), "f32[None, None, None, 3]");
    assert_eq!(shape(Import::new(&file).input_shape([6, 6, 3])).unwrap(), "f32[None, 6, 6, 3]");
    assert_error(shape(Import::new(&file).input_shape([6, 6, 1])), &["[None, 6, 6, 1]"]);
}

#[test]
fn a_final_sigmoid_can_be_left_off() {
    let file = edited("other_layers", |model| {
        layer(model, "Dense")["config"]["activation"] = json!("sigmoid")
    });
    let (model, vars) = imported(&Import::new(&file)).unwrap();
    let plain = imported(&Import::new(case("other_layers/model.h5"))).unwrap().0;
    assert!(
        model.has_sigmoid("dense") && !model.has_sigmoid("other") && !plain.has_sigmoid("dense")
    );
    let [inputs, logits] =
        ["input", "output"].map(|stem| arrays(&case("other_layers"), stem).unwrap());
    for (network, want) in
        [(model.network(), logits[0].sigmoid()), (model.without_sigmoid(), logits[0].clone())]
    {
        let got = Step::eval_variadic(|cx, x| network.call(cx, x)).run(&vars, &inputs).unwrap();
        bitgrad_tests::support::assert_close(&got[0], &want.to_vec(), 1e-5);
    }
}
