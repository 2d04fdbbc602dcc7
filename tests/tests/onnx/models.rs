//! What an imported model takes, holds and refuses.

use std::fs;

use bitgrad::prelude::*;
use bitgrad::{ErrorKind, Import, export_network};
use bitgrad_ir::Op;
use bitgrad_onnx::{DataType, StringStringEntryProto, TensorProto};
use bitgrad_tests::support::assert_error;

use crate::made::{Made, int, ints, text};
use crate::recorded::{Recorded, case, imported};

fn import(name: &str) -> Import {
    Import::new(case(name).join("model.onnx"))
}

#[test]
fn inputs_and_weights_keep_their_names_and_the_files_layout() {
    let (model, _) = imported(&import("lenet_script_old")).unwrap();
    assert_eq!(
        model.network().inputs(),
        [TensorSpec::batch_of(DType::F32, [1, 11, 11]).named("x0")]
    );
    let trained = model.weights().iter().filter(|weight| model.params().contains(weight.var()));
    let layers = ["features.0", "features.3", "head.0", "head.2", "head.4"];
    let names = layers.map(|layer| ["weight", "bias"].map(|name| format!("parts.{layer}.{name}")));
    assert_eq!(trained.map(|weight| weight.name()).collect::<Vec<_>>(), names.concat());

    let (model, _) = imported(&import("gpt_script_open")).unwrap();
    assert_eq!(model.network().inputs(), [TensorSpec::new(DType::I32, [None, None]).named("x0")]);
    assert_error(
        imported(&import("lenet_script_old").input_shape([11, 11, 1])),
        &["x0", "11, 11, 1"],
    );
}

#[test]
fn channels_move_to_the_end_once() {
    let names = [
        "lenet_script_old",
        "lenet_script_open",
        "resnet_qdq",
        "brevitas_binary_qonnx",
        "binary_dynamo_one",
    ];
    for name in names {
        let (model, vars) = imported(&import(name)).unwrap();
        let packed = export_network(model.network(), &vars).unwrap().to_model().unwrap();
        let (graph, _) = bitgrad_runtime::internal::plain_graph(&packed, 2).unwrap();
        let moves = graph
            .nodes()
            .iter()
            .filter(|node| matches!(node.op, Op::Permute(_) | Op::Gather { .. }));
        // A single channel is last already.
        assert_eq!(moves.count(), usize::from(!name.starts_with("lenet")), "{name}");
    }
}

#[test]
fn latent_weights_train_further() {
    for name in [
        "brevitas_binary_qonnx",
        "brevitas_widths_qonnx",
        "brevitas_binary_finn",
        "binary_script_open",
        "resnet_qdq",
    ] {
        let (model, mut vars) = imported(&import(name)).unwrap();
        let x = Tensor::random_normal(
            [&[12], &Recorded::read(&case(name)).inputs[0].shape()[1..]].concat(),
            0,
        );
        let (batch, params) = ([x, Tensor::arange(12).remainder(4)], model.params());
        let first = vars.get(&params[0]).unwrap().clone();
        let adam = Adam::new(&mut vars, &params, 0.01);
        let mut step = Step::new(|cx, [x, y]| {
            let loss = cross_entropy(&model.network().forward(cx, x), y);
            adam.update(cx, &cx.gradients(&loss, &params));
            [loss]
        });
        let losses: Vec<f32> =
            (0..60).map(|_| step.run(&mut vars, &batch).unwrap()[0].item()).collect();
        assert!(losses[59] < losses[0] * 0.9, "{name}: {losses:?}");
        // The gradient has passed every quantizer.
        assert_ne!(vars.get(&params[0]).unwrap().to_vec::<f32>(), first.to_vec::<f32>(), "{name}");
    }
}

#[test]
fn a_batch_that_the_ops_depend_on_stays_as_it_is() {
    let mut made = Made::taking(&[1, 3]);
    made.node("Transpose", &["x"], &[]);
    assert_eq!(made.predict(&Tensor::ones([1, 3])).unwrap().shape(), [3, 1]);
    assert_error(made.predict(&Tensor::ones([2, 3])), &["x"]);

    let mut made = Made::taking(&[2, 3]);
    let shape = made.integers(&[2, -1]);
    made.node("Reshape", &["x", &shape], &[]);
    assert_error(made.predict(&Tensor::ones([4, 3])), &["x"]);
}

#[test]
fn the_samples_of_a_file_for_one_never_meet() {
    let mut made = Made::taking(&[1, 2]);
    let peak = made.node("ReduceMax", &["x"], &[]);
    made.node("Div", &["x", &peak], &[]);
    let x = Tensor::new(&[1.0f32, 2.0, 8.0, 2.0], [2, 2]).unwrap();
    assert_eq!(made.predict(&x).unwrap().to_vec::<f32>(), [0.5, 1.0, 1.0, 0.25]);
}

#[test]
fn one_error_names_all_that_is_refused_and_the_model_can_end_before_it() {
    let mut made = Made::taking(&[1, 1, 4, 4]);
    let mut last = made.node("Relu", &["x"], &[]);
    for (op, attributes) in [
        ("QLinearConv", vec![]),
        ("MaxPool", vec![ints("kernel_shape", &[2, 2]), text("auto_pad", "ALL")]),
        ("my.ops/Magic", vec![]),
        ("Resize", vec![text("mode", "lanczos\n"), int("future", 1)]),
        ("QLinearConv", vec![]),
    ] {
        last = made.node(op, &[&last], &attributes);
    }
    assert_eq!(made.imported().unwrap_err().kind(), ErrorKind::Unsupported);
    let words = [
        "`QLinearConv1`, `QLinearConv5`",
        "QDQ",
        "`auto_pad` = ALL",
        "my.ops",
        "lanczos\\n",
        "`future`",
        "output_layer",
    ];
    assert_error(made.imported(), &words);

    let file = crate::made::saved(&made.bytes());
    let (model, vars) = imported(&Import::new(file.path()).output_layer("Relu0")).unwrap();
    let y = predict(model.network(), &vars, &Tensor::full([2, 1, 4, 4], -1.0)).unwrap();
    assert_eq!((y.shape(), y.to_vec::<f32>()), (&[2, 1, 4, 4][..], vec![0.0; 32]));
    assert_error(imported(&Import::new(file.path()).output_layer("absent")), &["absent", "Relu0"]);
}

#[test]
fn external_data_comes_from_the_models_own_folder() {
    let outer = tempfile::tempdir().unwrap();
    let (folder, secret) = (outer.path().join("model"), outer.path().join("outside.bin"));
    fs::create_dir_all(folder.join("below")).unwrap();
    let bytes = [1.0f32, 2.0, 3.0].map(f32::to_le_bytes).concat();
    [&folder.join("below/data.bin"), &secret]
        .iter()
        .for_each(|path| fs::write(path, &bytes).unwrap());
    let read = |location: &str, offset: &str| {
        let entries = [("location", location), ("offset", offset)];
        let external_data = entries
            .map(|(key, value)| StringStringEntryProto { key: key.into(), value: value.into() })
            .into();
        let (mut made, data_type) = (Made::taking(&[1, 2]), DataType::Float.into());
        let term = made.stored(TensorProto {
            dims: vec![2],
            data_type,
            data_location: 1,
            external_data,
            ..TensorProto::default()
        });
        made.node("Add", &["x", &term], &[]);
        fs::write(folder.join("model.onnx"), made.bytes()).unwrap();
        let (model, vars) = imported(&Import::new(folder.join("model.onnx")))?;
        predict(model.network(), &vars, &Tensor::zeros([1, 2]))
    };
    assert_eq!(read("below/data.bin", "4").unwrap().to_vec::<f32>(), [2.0, 3.0]);
    assert_error(read("below/data.bin", "8"), &["truncated"]);
    assert_error(read("absent.bin", "0"), &["absent.bin", "beside the model"]);
    let mut outside = vec!["../outside.bin", secret.to_str().unwrap(), "below", ""];
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&secret, folder.join("link.bin")).unwrap();
        outside.push("link.bin");
    }
    outside.iter().for_each(|location| assert_error(read(location, "0"), &["the model's folder"]));
}
