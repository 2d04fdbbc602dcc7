//! An input that starts with `{` is a model's configuration, and is zipped with a fixture's weights:
//! no change within an archive would get past its checksum. Any other is a whole file.

#![no_main]

use std::fs::File;
use std::io::{Cursor, Write};

use bitgrad_autograd::{Device, Vars};
use bitgrad_import::Import;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

const FIXTURE: &str = "tests/fixtures/larq/cases/shared_layers/model.keras";

fn zipped(config: &[u8]) -> zip::result::ZipResult<Vec<u8>> {
    let mut fixture = ZipArchive::new(File::open(FIXTURE)?)?;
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
    let file = if bytes.starts_with(b"{") { zipped(bytes).unwrap() } else { bytes.to_vec() };
    let import = Import::new(bitgrad_fuzz::file("input", &file)).max_bytes(16 << 20);
    let _ = import.read(&mut Vars::new(Device::best(), 0));
});
