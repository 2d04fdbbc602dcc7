//! The first byte says what an input is:
//! - `{`: a model's configuration. It is zipped with a fixture's weights, since no change within an
//!   archive would get past its checksum.
//! - A digit: behind it is a model's JSON, which is given that one of [`WEIGHTS`].
//! - `w`: behind it are the weights for a fixture's JSON.
//! - Any other: a whole file.

#![no_main]

use std::fs::File;
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};

use bitgrad_autograd::{Device, Vars};
use bitgrad_import::Import;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

/// The order is also that of the seeds in `fuzz/run`.
const WEIGHTS: [&str; 7] = [
    "shared_layers/weights.h5",
    "shared_layers/checkpoint/weights",
    "fine_tuning/weights.h5",
    "masked_tokens/model.keras",
    "recurrent_cells/model.keras",
    "recurrent_states/model.keras",
    "tensorflow_ops/model.keras",
];

fn fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures/larq/cases").join(name)
}

fn zipped(config: &[u8]) -> zip::result::ZipResult<Vec<u8>> {
    let mut fixture = ZipArchive::new(File::open(fixture("shared_layers/model.keras"))?)?;
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for name in ["metadata.json", "model.weights.h5"] {
        archive.raw_copy_file(fixture.by_name(name)?)?;
    }
    archive.start_file(
        "config.json",
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored),
    )?;
    archive.write_all(config)?;
    Ok(archive.finish()?.into_inner())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = |bytes: &[u8]| bitgrad_fuzz::file("input", bytes);
    let import = match bytes {
        [b'{', ..] => Import::new(file(&zipped(bytes).unwrap())),
        [digit @ b'0'..=b'9', json @ ..] => {
            let weights = WEIGHTS[usize::from(digit - b'0') % WEIGHTS.len()];
            Import::new(file(json)).weights(fixture(weights))
        }
        [b'w', weights @ ..] => {
            Import::new(fixture("shared_layers/model.json")).weights(file(weights))
        }
        _ => Import::new(file(bytes)),
    };
    let _ = import.max_bytes(16 << 20).read(&mut Vars::new(Device::best(), 0));
});
