//! A folder that is damaged, or asks too much, gives an error that says why, and never a panic.

use std::fs;

use bitgrad::Import;
use bitgrad::prelude::*;
use bitgrad_tests::support::{assert_error, mutation_seeds};
use fastrand::Rng;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Tensors, edited, fixture, import, imported, logits};

const MUTATIONS: u64 = 150;

const KERNEL: &str = "model.layers.1.mlp.up_proj.weight";

fn read(folder: &TempDir) -> Result<()> {
    imported(&Import::new(folder.path())).map(drop)
}

fn copy(case: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    for file in fs::read_dir(fixture(case).join("model")).unwrap().map(Result::unwrap) {
        fs::write(folder.path().join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
    folder
}

#[test]
fn a_config_that_cannot_be_followed_is_refused() {
    let quantized = |key: &str, value: Value| json!({"quant_method": "bitnet", key: value});
    for (key, value, words) in [
        ("model_type", json!("gpt2"), "\"gpt2\""),
        ("architectures", json!(["BitNetForSequenceClassification"]), "ForSequenceClassification"),
        ("hidden_act", json!("mish"), "\"mish\""),
        ("hidden_size", json!("32"), "`hidden_size` must be a whole number"),
        ("vocab_size", json!(25), "`model.embed_tokens.weight` is f32[24, 32]"),
        ("num_key_value_heads", json!(3), "3 heads of keys"),
        ("num_hidden_layers", json!(1), "no place for the tensor \"model.layers.1."),
        (
            "num_hidden_layers",
            json!(i32::MAX),
            "`model.layers.2.input_layernorm.weight` is missing",
        ),
        ("head_dim", json!(1 << 30), "q_proj.weight` is u8[8, 32]"),
        ("tie_word_embeddings", json!(false), "`lm_head.weight` is missing"),
        ("rope_parameters", json!({"rope_type": "yarn"}), "\"yarn\""),
        ("rope_parameters", json!({"rope_type": "linear"}), "`factor` must be given"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("quantization_config", Value::Null, "config.json makes it floats"),
        ("quantization_config", json!({"quant_method": "gptq"}), "\"gptq\""),
        ("quantization_config", quantized("linear_class", json!("other")), "\"other\""),
        (
            "quantization_config",
            quantized("modules_to_not_convert", json!([".*gate"])),
            "plain names",
        ),
    ] {
        assert_error(read(&edited("tied", |config, _| config[key] = value)), &[words]);
    }
}

#[test]
fn a_tensor_that_makes_no_sense_is_named() {
    let set = |name: &str, change: fn(&Tensor) -> Tensor| {
        let edit = |_: &mut Value, tensors: &mut Tensors| {
            drop(tensors.insert(name.into(), change(&tensors[name])))
        };
        read(&edited("tied", edit))
    };
    assert_error(set(KERNEL, |x| x.full_like(0b0111)), &[KERNEL, "not -1, 0 or 1"]);
    assert_error(set(KERNEL, |_| Tensor::full([44, 32], 0.5)), &[KERNEL, "not -1, 0 or 1"]);
    assert_error(set(KERNEL, |x| x.transpose(0, 1)), &[KERNEL, "packed in fours"]);
    assert_error(set(&format!("{KERNEL}_scale"), |x| x * 0.0), &[KERNEL, "scales to infinity"]);
    assert_error(set(&format!("{KERNEL}_scale"), |_| Tensor::ones([2])), &[KERNEL, "f32[2]"]);
    assert_error(set("model.norm.weight", |x| x / 0.0), &["model.norm.weight", "infinity or NaN"]);
}

#[test]
fn missing_and_stray_files_are_named() {
    let (folder, index) = (copy("sharded"), "model.safetensors.index.json");
    let names: Value =
        serde_json::from_slice(&fs::read(folder.path().join(index)).unwrap()).unwrap();
    let shard = names["weight_map"][KERNEL].as_str().unwrap();
    let listing = |file: &str| {
        let mut names = names.clone();
        names["weight_map"]["more"] = json!(file);
        fs::write(folder.path().join(index), names.to_string()).unwrap();
        read(&folder)
    };
    let outside = copy("tied");
    assert_error(
        listing(outside.path().join("model.safetensors").to_str().unwrap()),
        &["no file in the folder"],
    );
    assert_error(listing("../model.safetensors"), &["no file in the folder"]);
    assert_error(listing("absent.safetensors"), &["absent.safetensors"]);
    fs::copy(folder.path().join(shard), folder.path().join("twin")).unwrap();
    assert_error(listing("twin"), &["two of its files have the tensor"]);
    fs::write(folder.path().join(shard), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_error(listing(shard), &[shard, "not a safetensors file"]);
    fs::remove_file(folder.path().join(index)).unwrap();
    assert_error(read(&folder), &["neither model.safetensors nor"]);
}

#[test]
fn limits_hold() {
    assert_error(imported(&import("sharded").max_bytes(10_000)), &["the file", "max_bytes"]);
    assert!(imported(&import("tied").max_bytes(20_000)).is_ok());
    assert_error(
        imported(&import("tied").max_bytes(20_000).latent_weights(true)),
        &["the tensor", "max_bytes"],
    );
    assert_error(imported(&import("tied").max_layers(20)), &["max_layers"]);
    let folder = copy("tied");
    fs::File::create(folder.path().join("config.json")).unwrap().set_len(1 << 30).unwrap();
    assert_error(read(&folder), &["config.json has 1073741824 bytes"]);
}

fn runs(folder: &TempDir) -> bool {
    logits(&Import::new(folder.path()), &Tensor::from([[1, 2]])).is_ok()
}

#[test]
fn changed_fields_never_panic() {
    let odd = json!([
        null,
        true,
        -1,
        0,
        1,
        2,
        3,
        64,
        2_147_483_647,
        1e-40,
        1e30,
        "",
        "llama3",
        [],
        [0],
        {}
    ]);
    let outcomes = mutation_seeds(MUTATIONS).map(|seed| {
        let rng = &mut Rng::with_seed(seed);
        runs(&edited("llama", |config, _| {
            let mut part = config;
            while let Some(key) =
                part.as_object().and_then(|fields| rng.choice(fields.keys()).cloned())
            {
                part = &mut part[key];
            }
            *part = odd[rng.usize(..16)].clone();
        }))
    });
    let outcomes: Vec<bool> = outcomes.collect();
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
}

#[test]
fn changed_bytes_never_panic() {
    let folder = copy("sharded");
    let mut files: Vec<_> =
        fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().path()).collect();
    files.sort();
    let outcomes = mutation_seeds(MUTATIONS).map(|seed| {
        let rng = &mut Rng::with_seed(seed);
        let file = &files[rng.usize(..files.len())];
        let whole = fs::read(file).unwrap();
        let (mut bytes, at) = (whole.clone(), rng.usize(..whole.len()));
        match rng.u8(..8) {
            0 => bytes.truncate(at),
            1..4 => bytes[at] = rng.digit(10) as u8,
            _ => bytes[at] ^= 1 << rng.u8(..8),
        }
        fs::write(file, bytes).unwrap();
        let ran = runs(&folder);
        fs::write(file, whole).unwrap();
        ran
    });
    let outcomes: Vec<bool> = outcomes.collect();
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
}
