//! Keras models that are not one file.

use std::fs;

use crate::support::{Folder, assert_agrees};

const MODELS: [&str; 3] =
    ["model", "model.json --weights weights.h5", "model.json --weights checkpoint/weights"];

#[test]
fn each_command_takes_a_folder_or_json_with_its_weights() {
    let folder = Folder::with_case("fine_tuning");
    folder.run("import model.h5 -o wanted.bnn");
    folder.run("grad model.h5 input.npy labels.npy -o wanted.safetensors");
    for model in MODELS {
        folder.run(&format!("import {model} -o got.bnn"));
        assert!(folder.read("got.bnn") == folder.read("wanted.bnn"), "{model}");
        folder.run(&format!("grad {model} input.npy labels.npy -o got.safetensors"));
        assert!(folder.read("got.safetensors") == folder.read("wanted.safetensors"), "{model}");
        folder.run(&format!("run {model} input.npy -o out.npy"));
        assert_agrees(&folder.npy("out.npy").to_vec(), &folder.npy("output.npy").to_vec(), model);
        assert_eq!(folder.run(&format!("summary {model}")), folder.run("summary wanted.bnn"));
    }
    assert!(folder.run(&format!("bench {} --json", MODELS[1])).contains("median_ms"));
}

#[test]
fn import_counts_all_the_files_that_it_read() {
    let folder = Folder::with_case("fine_tuning");
    let size = |name: &str| fs::metadata(folder.path(name)).unwrap().len();
    let checkpoint = |prefix: &str| {
        size(&format!("{prefix}.index")) + size(&format!("{prefix}.data-00000-of-00001"))
    };
    let parts = ["saved_model.pb", "keras_metadata.pb", "fingerprint.pb"];
    let parts: u64 = parts.iter().map(|name| size(&format!("model/{name}"))).sum();
    let sizes = [
        parts + checkpoint("model/variables/variables"),
        size("model.json") + size("weights.h5"),
        size("model.json") + checkpoint("checkpoint/weights"),
    ];
    for (model, size) in MODELS.into_iter().zip(sizes) {
        let printed = folder.run(&format!("import {model} -o got.bnn"));
        assert!(printed.contains(&format!(": {size} bytes\n")), "{size}: {printed}");
    }
}

#[test]
fn missing_or_needless_weights_are_named() {
    let folder = Folder::with_case("fine_tuning");
    folder.assert_fails("summary model.json", &["model.json", "--weights"]);
    folder.assert_fails("summary weights.h5", &["weights only", "--weights"]);
    folder.assert_fails("summary model.json --weights absent.h5", &["absent.h5"]);
    folder.run("import model -o model.bnn");
    folder.assert_fails("summary model.bnn --weights weights.h5", &["packed", "--weights"]);
    folder.write("saved", folder.read("weights.h5"));
    folder.assert_fails("import model.json --weights saved -o saved", &["also an input"]);
}
