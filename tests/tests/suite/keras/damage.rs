//! Damaged files give an error that names them, and never a panic.

use std::fs;
use std::path::Path;

use bitgrad::keras::Import;
use bitgrad_tests::support::{assert_error, mutation_seeds};
use fastrand::Rng;
use serde_json::{Value, json};

use super::{case, each_value, edited, imported, repacked, saved};

pub const MUTATIONS: u64 = 200;

pub fn changed(mut bytes: Vec<u8>, rng: &mut Rng) -> Vec<u8> {
    for _ in 0..rng.usize(1..8) {
        // Most of an HDF5 file is zeros that nothing reads.
        let start = rng.usize(..bytes.len());
        let used =
            bytes[start..].iter().position(|&byte| byte != 0).map_or(0, |offset| start + offset);
        let at = (used + rng.usize(..8)) % bytes.len();
        bytes[at] = [bytes[at] ^ 1 << rng.u8(..8), 0, 0xff][rng.usize(..3)];
    }
    bytes
}

fn is_refused(file: &Path) -> bool {
    let error = imported(&Import::new(file)).err();
    error
        .inspect(|error| assert!(error.to_string().starts_with(file.to_str().unwrap()), "{error}"))
        .is_some()
}

#[test]
fn files_that_are_no_models_say_what_they_are() {
    let read = |bytes: &[u8]| {
        let file = saved(bytes);
        imported(&Import::new(&file))
    };
    assert_error(imported(&Import::new(case("absent.h5"))), &["absent.h5"]);
    assert_error(imported(&Import::new(case("dense"))), &["folder"]);
    assert_error(imported(&Import::new(case("dense/input.npy"))), &["not an .h5 or .keras file"]);
    assert_error(read(b""), &["empty"]);
    assert_error(read(b"version https://git-lfs.github.com/spec/v1\n"), &["git lfs pull"]);
    assert_error(read(include_bytes!("../../../fixtures/models/fixed.bnn")), &["Model::load"]);
    let checkpoint = include_bytes!("../../../fixtures/checkpoints/version_1.safetensors");
    assert_error(read(checkpoint), &["looks like a checkpoint"]);
    // How the two kinds of file from `torch.save` start.
    let zipped = [b"PK\x03\x04".as_slice(), &[0; 22], b"\x0a\0\0\0m/data.pkl"].concat();
    for start in [&zipped[..], b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8"] {
        assert_error(read(start), &["`torch.save`", "torch.onnx.export"]);
    }
    for name in ["model.h5", "model.keras"] {
        let bytes = fs::read(case("fine_tuning").join(name)).unwrap();
        for len in (2..bytes.len()).step_by(997).chain([bytes.len() - 1]) {
            assert_error(read(&bytes[..len]), &["truncated"]);
        }
    }
    let newer = repacked("fine_tuning", |member, bytes| match member {
        "metadata.json" => br#"{"keras_version": "3.1.0"}"#.into(),
        _ => bytes,
    });
    assert_error(imported(&Import::new(&newer)), &["Keras 3.1.0", "ONNX"]);
}

#[test]
fn limits_stop_what_would_blow_up() {
    let path = case("fine_tuning/model.keras");
    assert_error(imported(&Import::new(&path).max_bytes(1000)), &["the file", "max_bytes"]);
    assert_error(imported(&Import::new(&path).max_bytes(100_000)), &["unpacked", "max_bytes"]);

    let nested = |levels: usize, wrap: fn(Value) -> Value| {
        let file = edited("fine_tuning", |model| {
            *model = (0..levels).fold(json!({"class_name": "Flatten"}), |inner, _| wrap(inner))
        });
        imported(&Import::new(&file))
    };
    assert_error(
        nested(100, |inner| json!({"class_name": "Sequential", "config": {"layers": [inner]}})),
        &["recursion limit"],
    );
    // Each level calls the one inside it twice.
    let doubling = |mut inner: Value| {
        inner["name"] = json!("inner");
        inner["inbound_nodes"] = json!([[["in", 0, 0, {}]], [["inner", 0, 0, {}]]]);
        let input = json!({"class_name": "InputLayer", "name": "in", "config": {"batch_input_shape": [null, 1]}});
        let config = json!({"layers": [input, inner], "input_layers": [["in", 0, 0]], "output_layers": [["inner", 1, 0]]});
        json!({"class_name": "Functional", "config": config})
    };
    assert_error(nested(35, doubling), &["max_layers"]);
}

#[test]
fn changed_bytes_cause_no_panic() {
    let files =
        ["model.h5", "model.keras"].map(|name| fs::read(case("fine_tuning").join(name)).unwrap());
    let refused = mutation_seeds(MUTATIONS).filter(|&seed| {
        let rng = &mut Rng::with_seed(seed);
        is_refused(&match files.get(rng.usize(..3)) {
            Some(bytes) => saved(&changed(bytes.clone(), rng)),
            None => repacked("fine_tuning", |member, bytes| {
                if member.ends_with(".h5") { changed(bytes, rng) } else { bytes }
            }),
        })
    });
    assert!(refused.count() > mutation_seeds(MUTATIONS).count() / 4);
}

#[test]
fn changed_configurations_cause_no_panic() {
    let oddities = json!([
        null,
        true,
        -1,
        0,
        1,
        2,
        7,
        0.5,
        1e30,
        2_000_000_000,
        u64::MAX,
        "",
        "same",
        [],
        [0],
        [-9, 9],
        [[]],
        {}
    ]);
    let refused = mutation_seeds(MUTATIONS).filter(|&seed| {
        let rng = &mut Rng::with_seed(seed);
        let name = rng
            .choice([
                "shared_layers",
                "fine_tuning",
                "lone_quantizers",
                "tensorflow_ops",
                "other_layers",
                "fitted_shapes",
                "recurrent_states",
                "masked_steps",
                "masked_tokens",
                "attention",
                "masked_attention",
            ])
            .unwrap();
        is_refused(&edited(name, |model| {
            let is_candidate =
                |value: &Value| value.is_number() || value.is_array() || seed % 4 == 0;
            let mut count = 0;
            each_value(model, &mut |value| count += usize::from(is_candidate(value)));
            let mut left = Some(rng.usize(..count));
            each_value(model, &mut |value| {
                if is_candidate(value) {
                    if left == Some(0) {
                        *value = rng.choice(oddities.as_array().unwrap()).unwrap().clone();
                    }
                    left = left.and_then(|left| left.checked_sub(1));
                }
            });
        }))
    });
    assert!(refused.count() > mutation_seeds(MUTATIONS).count() / 4);
}
