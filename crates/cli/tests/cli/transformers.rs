//! A Hugging Face folder as the model of every command.

use std::collections::BTreeMap;

use bitgrad::Tensor;
use bitgrad::data::Safetensors;
use serde_json::Value;

use crate::support::{Folder, assert_agrees};

type Tensors = BTreeMap<String, Tensor>;

/// A folder that is itself the model, with its tokens, and what transformers gave for them.
fn case(name: &str) -> (Folder, Tensors) {
    let case = format!("../../tests/fixtures/transformers/{name}");
    let folder = Folder::with_files(&format!("{case}/model"));
    let expected = format!("{}/{case}/expected.safetensors", env!("CARGO_MANIFEST_DIR"));
    let expected = Safetensors::open(expected).unwrap().tensors().unwrap();
    folder.write_npy("tokens.npy", expected["tokens"].clone());
    (folder, expected)
}

#[test]
fn run_gives_logits_for_each_position_before_and_after_import() {
    let (folder, want) = case("sharded");
    folder.run("import . -o packed.bnn");
    // One sample at a time shows that each batch starts with an empty cache.
    for (number, model) in [".", "packed.bnn", "packed.bnn --batch 1"].into_iter().enumerate() {
        folder.run(&format!("run {model} tokens.npy -o {number}.npy"));
        let got = folder.npy(&format!("{number}.npy"));
        assert_eq!(got.shape(), [2, 9, 24]);
        assert_agrees(&got.to_vec(), &want["logits"].to_vec(), model);
    }
    assert!(folder.run("summary .").contains("model/layers/1/mlp/down_proj"));
    folder.run("bench packed.bnn --prompt 2");
    folder.write_npy("bad.npy", Tensor::from([[1, 24]]));
    folder.assert_fails("run . bad.npy", &["24", "0..24"]);
    folder.assert_fails("run . tokens.npy --max-bytes 1000", &["--max-bytes"]);
}

#[test]
fn grad_has_the_names_and_gradients_of_transformers() {
    let (folder, want) = case("online");
    folder.write_npy("labels.npy", want["labels"].clone());
    folder.assert_fails("grad . tokens.npy labels.npy -o model.safetensors", &["also an input"]);
    folder.run("grad . tokens.npy labels.npy -o pass.safetensors");
    let got = Safetensors::open(folder.path("pass.safetensors")).unwrap().tensors().unwrap();
    for (name, want) in want.iter().filter(|(name, _)| name.starts_with("grad/") || *name == "loss")
    {
        assert_agrees(&got[name].to_vec(), &want.to_vec(), name);
    }
}

#[test]
fn bench_counts_tokens() {
    let (folder, _) = case("tied");
    let json: Value =
        serde_json::from_str(&folder.run("bench . --prompt 12 --generate 4 --json")).unwrap();
    for rate in ["prompt_tokens_per_second", "generated_tokens_per_second"] {
        assert!(json[rate].as_f64().is_some_and(|rate| rate > 0.0), "{json}");
    }
    folder.assert_fails("bench . --prompt 12 --generate 5", &["keys", "full", "16"]);
    folder.run("import . -o fixed.bnn --input-shape 4");
    folder.assert_fails("bench fixed.bnn --generate 1", &["take a language model"]);
}
