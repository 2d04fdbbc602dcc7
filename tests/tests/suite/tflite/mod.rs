//! Importing TFLite files. `tests/fixtures/tflite/README.md` describes the cases.

mod cases;
mod damage;
mod recorded;

use std::path::{Path, PathBuf};

use bitgrad::prelude::*;
use bitgrad::{Import, Imported};
use bitgrad_tests::support::test_device;

fn cases() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/tflite/cases")
}

fn file(case: &str) -> PathBuf {
    cases().join(case).join("model.tflite")
}

fn imported(import: &Import) -> Result<(Imported, Vars)> {
    let mut vars = Vars::new(test_device(), 0);
    Ok((import.read(&mut vars)?, vars))
}
