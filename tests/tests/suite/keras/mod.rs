//! Importing Keras and Larq models. `tests/fixtures/larq/README.md` describes the cases.

mod cases;
mod configs;
mod containers;
mod custom;
mod damage;
mod masked_losses;
mod multi_bit;
mod new_heads;
pub mod recorded;
mod sequences;
mod zoo;

use std::fs;
use std::io::{Cursor, Read, Write};
use std::path::PathBuf;

use serde_json::Value;

use crate::importing::imported;

fn fixtures() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("fixtures/larq")
}

fn case(name: &str) -> PathBuf {
    fixtures().join("cases").join(name)
}

/// A file that is removed when it is dropped.
fn saved(bytes: &[u8]) -> tempfile::TempPath {
    let path = tempfile::Builder::new().prefix("model").tempfile().unwrap().into_temp_path();
    fs::write(&path, bytes).unwrap();
    path
}

/// A case's `.keras` file, with each member changed by `edit`.
fn repacked(name: &str, mut edit: impl FnMut(&str, Vec<u8>) -> Vec<u8>) -> tempfile::TempPath {
    let mut old =
        zip::ZipArchive::new(fs::File::open(case(name).join("model.keras")).unwrap()).unwrap();
    let mut new = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let stored =
        zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    for member in ["metadata.json", "config.json", "model.weights.h5"] {
        let mut bytes = Vec::new();
        old.by_name(member).unwrap().read_to_end(&mut bytes).unwrap();
        new.start_file(member, stored).unwrap();
        new.write_all(&edit(member, bytes)).unwrap();
    }
    saved(new.finish().unwrap().get_ref())
}

/// A case's `.keras` file, with its model's configuration changed.
fn edited(name: &str, mut edit: impl FnMut(&mut Value)) -> tempfile::TempPath {
    repacked(name, |member, bytes| {
        if member != "config.json" {
            return bytes;
        }
        let mut model = serde_json::from_slice(&bytes).unwrap();
        edit(&mut model);
        model.to_string().into_bytes()
    })
}

/// Calls `visit` on a value, and then on everything inside it.
fn each_value(value: &mut Value, visit: &mut impl FnMut(&mut Value)) {
    visit(value);
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| each_value(item, visit)),
        Value::Object(members) => members.values_mut().for_each(|member| each_value(member, visit)),
        _ => {}
    }
}
