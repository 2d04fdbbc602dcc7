//! SavedModel folders, checkpoints, and JSON with its weights apart.

use std::fs;
use std::path::{Path, PathBuf};

use bitgrad::keras::Import;
use bitgrad_tests::support::{assert_error, mutation_seeds};
use fastrand::Rng;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::damage::{MUTATIONS, changed};
use super::recorded::check_outputs;
use super::{case, each_value, fixtures, imported, saved};

const INDEX: &str = "variables/variables.index";
const DATA: &str = "variables/variables.data-00000-of-00001";

fn shared(name: &str) -> PathBuf {
    case("shared_layers").join(name)
}

/// A copy of a SavedModel, with one of its files changed or removed.
fn with_part(folder: &Path, part: &str, edit: impl FnOnce(Vec<u8>) -> Option<Vec<u8>>) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    fs::create_dir(copy.path().join("variables")).unwrap();
    for name in ["keras_metadata.pb", "saved_model.pb", INDEX, DATA] {
        if let Ok(bytes) = fs::read(folder.join(name)) {
            fs::write(copy.path().join(name), bytes).unwrap();
        }
    }
    let path = copy.path().join(part);
    match edit(fs::read(&path).unwrap()) {
        Some(bytes) => fs::write(path, bytes).unwrap(),
        None => fs::remove_file(path).unwrap(),
    }
    copy
}

fn json_of(name: &str) -> Value {
    serde_json::from_slice(&fs::read(case(name).join("model.json")).unwrap()).unwrap()
}

#[test]
fn any_saved_weights_go_with_any_saved_model() {
    for (model, weights) in [
        ("model.json", "checkpoint/weights.index"),
        ("model.json", "model.keras"),
        ("model.json", "model"),
        ("model", "weights.h5"),
    ] {
        let import = Import::new(shared(model)).weights(shared(weights));
        check_outputs(&case("shared_layers"), &import).unwrap();
    }
}

#[test]
fn weights_of_another_instance_are_paired_in_order() {
    let mut model = json_of("shared_layers");
    // As if Keras had numbered these on.
    each_value(&mut model, &mut |value| {
        if let Some(name) = value.as_str().filter(|name| name.starts_with("quant_dense")) {
            *value = json!(format!("{name}_7"));
        }
    });
    let file = saved(model.to_string().as_bytes());
    let (renamed, vars) = imported(&Import::new(&file).weights(shared("weights.h5"))).unwrap();
    let (own, own_vars) =
        imported(&Import::new(shared("model.json")).weights(shared("weights.h5"))).unwrap();
    assert_eq!(renamed.weights().len(), own.weights().len());
    for (got, want) in renamed.weights().iter().zip(own.weights()) {
        let values = [vars.get(got.var()), own_vars.get(want.var())];
        let [got, want] = values.map(|value| value.unwrap().to_vec::<f32>());
        assert_eq!(got, want);
    }
}

#[test]
fn json_may_be_quoted_but_needs_its_own_weights() {
    let text = fs::read_to_string(shared("model.json")).unwrap();
    let quoted = saved(format!("\u{feff}{}\n", json!(text)).as_bytes());
    let import = Import::new(&quoted).weights(shared("weights.h5"));
    check_outputs(&case("shared_layers"), &import).unwrap();

    let json = Import::new(shared("model.json"));
    assert_error(imported(&json), &["model.json", "no weights", "`weights`"]);
    assert_error(imported(&json.clone().weights("absent.h5")), &["model.json", "absent.h5"]);
    assert_error(imported(&json.clone().weights(shared("model.json"))), &["no weights"]);
    for other in ["weights.h5", "model.keras", "model"] {
        let import = json.clone().weights(case("fine_tuning").join(other));
        assert_error(imported(&import), &["fine_tuning", "layer"]);
    }
    assert_error(imported(&Import::new(shared("checkpoint/weights.index"))), &["weights only"]);
    let other = saved(b"{\"a\": 1}");
    assert_error(imported(&Import::new(&other)), &["not a model", "to_json"]);
    let mut newer = json_of("shared_layers");
    newer.as_object_mut().unwrap().remove("keras_version");
    newer["config"]["layers"][0]["config"]["batch_shape"] = json!([null, 5]);
    let newer = saved(newer.to_string().as_bytes());
    assert_error(imported(&Import::new(&newer)), &["Keras 3", "ONNX"]);
}

#[test]
fn a_saved_model_says_which_part_is_wrong() {
    let read = |part, edit: &dyn Fn(Vec<u8>) -> Option<Vec<u8>>| {
        imported(&Import::new(with_part(&shared("model"), part, edit).path()))
    };
    // What `tf.saved_model.save` writes.
    assert_error(read("keras_metadata.pb", &|_| None), &["no Keras layers", "model.save", "ONNX"]);
    for part in [INDEX, DATA] {
        assert_error(read(part, &|_| None), &[&part["variables/".len()..]]);
    }
    for part in ["keras_metadata.pb", INDEX, DATA] {
        let name = part.trim_start_matches("variables/");
        assert_error(
            read(part, &|bytes| Some(bytes[..bytes.len() - 1].into())),
            &[name, "truncated"],
        );
    }
    for part in [INDEX, DATA] {
        let flipped = |mut bytes: Vec<u8>| {
            bytes[0] ^= 1;
            Some(bytes)
        };
        assert_error(read(part, &flipped), &[&part["variables/".len()..], "checksum"]);
    }
    let limited = Import::new(shared("model")).max_bytes(100_000);
    assert_error(imported(&limited), &["keras_metadata.pb", "max_bytes"]);
}

/// Gives each block of a table its right checksum again, so that a change in it reaches the parser.
fn resealed(original: &[u8], mut bytes: Vec<u8>) -> Vec<u8> {
    let step = |crc: u32, &byte: &u8| {
        (0..8)
            .fold(crc ^ u32::from(byte), |crc, _| crc >> 1 ^ 0x82f6_3b78 & (crc & 1).wrapping_neg())
    };
    let sealed = |crc: u32| (!crc).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let (mut end, mut old, mut new, mut blocks) = (0, !0, !0, 0);
    while end + 4 < original.len() {
        (old, new, end) = (step(old, &original[end]), step(new, &bytes[end]), end + 1);
        if original[end..end + 4] == sealed(old) {
            bytes[end..end + 4].copy_from_slice(&sealed(new));
            (old, new, end, blocks) = (!0, !0, end + 4, blocks + 1);
        }
    }
    assert_eq!(blocks, 3, "the data, the filters and the index");
    bytes
}

#[test]
fn changed_folders_cause_no_panic() {
    let old = fixtures().join("versions/2.3/model");
    let parts = [(shared("model"), "keras_metadata.pb"), (old, "saved_model.pb")];
    let parts = [&parts[..], &[INDEX, INDEX, DATA].map(|part| (shared("model"), part))].concat();
    let refused = mutation_seeds(MUTATIONS).filter(|&seed| {
        let rng = &mut Rng::with_seed(seed);
        let (folder, part) = rng.choice(&parts).unwrap();
        let copy = with_part(folder, part, |original| {
            let bytes = changed(original.clone(), rng);
            Some(if *part == INDEX { resealed(&original, bytes) } else { bytes })
        });
        let error = imported(&Import::new(copy.path())).err().map(|error| error.to_string());
        error
            .inspect(|text| assert!(text.starts_with(copy.path().to_str().unwrap()), "{text}"))
            .is_some()
    });
    assert!(refused.count() > mutation_seeds(MUTATIONS).count() / 4);
}
