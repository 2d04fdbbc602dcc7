use bitgrad::data::Safetensors;
use bitgrad::{DType, Tensor};
use safetensors::SafeTensors;

use crate::support::{Folder, assert_agrees};

fn floats(file: &[u8], key: &str) -> Vec<f32> {
    let tensor = SafeTensors::deserialize(file).unwrap().tensor(key).unwrap();
    tensor.data().as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect()
}

#[test]
fn gives_larqs_keys_and_values_in_both_modes() {
    for case in ["dense", "mini_quicknet", "nested_sequential", "multi_bit_quantizers"] {
        let folder = Folder::with_case(case);
        folder.run("grad model.h5 input.npy labels.npy -o compiled");
        folder.run("grad model.h5 input.npy labels.npy -o eager --eager --threads 1");
        let (got, wanted) = (folder.read("compiled"), folder.read("train.safetensors"));
        assert_eq!(got, folder.read("eager"));
        let [ours, theirs] = [&got, &wanted].map(|bytes| SafeTensors::deserialize(bytes).unwrap());
        assert_eq!(ours.len(), theirs.len(), "{case}: {:?}", ours.names());
        for (key, tensor) in theirs.iter() {
            assert_eq!(ours.tensor(key).unwrap().shape(), tensor.shape(), "{case} {key}");
            assert_agrees(&floats(&got, key), &floats(&wanted, key), key);
        }
    }
}

#[test]
fn gives_the_moving_statistics_of_an_onnx_model() {
    let folder = Folder::with_files("../../tests/fixtures/onnx/gradients");
    let recorded = Safetensors::open(folder.path("qonnx.safetensors")).unwrap();
    folder.write_npy("input.npy", recorded.get("input").unwrap());
    folder.write_npy("labels.npy", recorded.get("labels").unwrap());
    folder.run("grad qonnx.onnx input.npy labels.npy -o out");
    let (got, wanted) = (folder.read("out"), folder.read("qonnx.safetensors"));
    for key in ["after/1.running_mean", "after/1.running_var"] {
        assert_agrees(&floats(&got, key), &floats(&wanted, key), key);
    }
}

#[test]
fn padding_that_keras_masks_does_not_count() {
    for case in ["tags", "tags_by_step", "flags", "flags_by_step", "whole_rows"] {
        let folder = Folder::with_files(&format!("../../tests/fixtures/larq/masked/{case}"));
        folder.run("grad model.h5 input.npy labels.npy -o out");
        let (got, wanted) = (folder.read("out"), folder.read("train.safetensors"));
        for key in SafeTensors::deserialize(&wanted).unwrap().names() {
            assert_agrees(&floats(&got, key), &floats(&wanted, key), &format!("{case} {key}"));
        }
    }
}

#[test]
fn a_label_out_of_range_writes_nothing() {
    let folder = Folder::with_case("dense");
    folder.write_npy("labels.npy", folder.npy("labels.npy").full_like(99));
    folder.assert_fails("grad model.h5 input.npy labels.npy -o out", &["label", "99"]);
    folder.write_npy("labels.npy", Tensor::from([0]));
    folder.assert_fails("grad model.h5 input.npy labels.npy -o out", &["[1]"]);
    assert!(!folder.path("out").exists());
}

#[test]
fn one_hot_labels_give_the_loss_of_their_classes() {
    let folder = Folder::with_case("dense");
    let wanted = folder.read("train.safetensors");
    let one_hot = folder.npy("labels.npy").one_hot(folder.npy("output.npy").dim(1));
    for rows in [one_hot.clone(), one_hot.cast(DType::I32)] {
        folder.write_npy("rows.npy", rows);
        folder.run("grad model.h5 input.npy rows.npy -o out");
        for key in ["loss", "grad/dense/kernel:0"] {
            assert_agrees(&floats(&folder.read("out"), key), &floats(&wanted, key), key);
        }
    }
    folder
        .assert_fails("grad model.h5 input.npy input.npy -o out", &["input.npy", "class numbers"]);
    folder.assert_fails("grad model.h5 labels.npy input.npy -o out", &["[None, 21]"]);
}

/// A `QuantDense` from 9 inputs to 2 sigmoids. `output.npy` is Larq's.
const SIGMOID_HEAD: &str = "tests/fixtures/sigmoid_head";

#[test]
fn a_sigmoid_gets_binary_cross_entropy() {
    let folder = Folder::with_files(SIGMOID_HEAD);
    let [x, p] = ["input.npy", "output.npy"].map(|name| folder.npy(name).to_vec::<f32>());
    let soft = [0.25, 1.0, 0.0, 0.0, 1.0, 1.0, 0.5, 0.0];
    folder.write_npy("soft.npy", Tensor::from(soft).reshape([4, 2]));
    let classes = [1.0, 0.0, 0.0, 1.0, 0.0, 1.0, 1.0, 0.0];
    for (labels, y) in [("labels.npy", classes), ("soft.npy", soft)] {
        folder.run(&format!("grad model.h5 input.npy {labels} -o out"));
        let each = p.iter().zip(y).map(|(p, y)| -y * p.ln() - (1.0 - y) * (1.0 - p).ln());
        let term = |row: usize, at: usize| {
            x[row * 9 + at / 2].signum() * (p[row * 2 + at % 2] - y[row * 2 + at % 2]) / 8.0
        };
        let gradient: Vec<f32> = (0..18).map(|at| (0..4).map(|row| term(row, at)).sum()).collect();
        let out = folder.read("out");
        assert_agrees(&floats(&out, "output"), &p, "output");
        assert_agrees(&floats(&out, "loss"), &[each.sum::<f32>() / 8.0], "loss");
        assert_agrees(&floats(&out, "grad/quant_dense/kernel:0"), &gradient, "gradient");
    }
    folder.write_npy("labels.npy", Tensor::from([0, 1, 2, 0]));
    folder.assert_fails("grad model.h5 input.npy labels.npy -o out", &["2"]);
}

#[test]
fn rows_that_are_no_probabilities_are_refused() {
    for folder in [Folder::with_case("dense"), Folder::with_files(SIGMOID_HEAD)] {
        folder.write_npy("rows.npy", folder.npy("output.npy").full_like(-1));
        folder.assert_fails("grad model.h5 input.npy rows.npy -o out", &["rows.npy", "0 to 1"]);
    }
}

#[test]
fn a_nan_among_binary_weights_is_refused() {
    let folder = Folder::with_case("dense");
    let mut vars = bitgrad::Vars::new(bitgrad::Device::cpu(), 0);
    let model = bitgrad::keras::import(folder.path("model.h5"), &mut vars).unwrap();
    let kernel = model.params().into_iter().find(bitgrad::Var::is_binary).unwrap();
    let stored = vars.get(&kernel).unwrap().to_vec::<f32>();
    let start: Vec<u8> = stored[..4].iter().flat_map(|value| value.to_le_bytes()).collect();
    let mut file = folder.read("model.h5");
    let at = file.windows(start.len()).position(|bytes| bytes == start).unwrap();
    file[at..][..4].copy_from_slice(&f32::NAN.to_le_bytes());
    folder.write("model.h5", file);
    for line in ["grad model.h5 input.npy labels.npy -o out", "run model.h5 input.npy"] {
        folder.assert_fails(line, &["model.h5", "kernel", "NaN"]);
    }
}
