//! Attention and language models, against what `tests/fixtures/transformers/record.py` has taken from
//! PyTorch and transformers.

mod attention;
mod damage;
mod embedding;
mod folders;
mod streaming;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use bitgrad::Import;
use bitgrad::data::{Safetensors, write_safetensors};
use bitgrad::prelude::*;
use serde_json::Value;
use tempfile::TempDir;

use crate::importing::imported;

type Tensors = BTreeMap<String, Tensor>;

const CASES: [&str; 7] =
    ["tied", "sharded", "unpacked", "online", "llama", "llama_online", "unquantized"];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/transformers").join(name)
}

fn recorded(name: &str) -> Tensors {
    Safetensors::open(fixture(name)).and_then(|file| file.tensors()).unwrap()
}

fn expected(case: &str) -> Tensors {
    recorded(&format!("{case}/expected.safetensors"))
}

fn import(case: &str) -> Import {
    Import::new(fixture(case).join("model"))
}

fn logits(import: &Import, tokens: &Tensor) -> Result<Tensor> {
    let (model, vars) = imported(import)?;
    let mut step = Step::eval(|cx, [x]| [model.network().forward(cx, x)]);
    Ok(step.run(&vars, std::slice::from_ref(tokens))?[0].clone())
}

/// A copy of a case that has one file of tensors, with changes.
fn edited(case: &str, edit: impl FnOnce(&mut Value, &mut Tensors)) -> TempDir {
    let text = fs::read(fixture(case).join("model/config.json")).unwrap();
    let mut config = serde_json::from_slice(&text).unwrap();
    let (folder, mut tensors) =
        (TempDir::new().unwrap(), recorded(&format!("{case}/model/model.safetensors")));
    edit(&mut config, &mut tensors);
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    write_safetensors(folder.path().join("model.safetensors"), &tensors).unwrap();
    folder
}

/// Within 1e-4 of the largest magnitude wanted.
#[track_caller]
fn assert_agrees(got: &Tensor, want: &Tensor, what: &str) {
    assert_eq!(got.shape(), want.shape(), "{what}");
    let [error, size] = [got - want, want.clone()].map(|x| x.abs().max(..).item::<f32>());
    assert!(error <= 1e-4 * size.max(0.01), "{what} is off by {error}, of {size}");
}
