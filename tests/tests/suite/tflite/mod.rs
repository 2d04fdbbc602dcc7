//! Importing TFLite files. `tests/fixtures/tflite/README.md` describes the cases.

mod cases;
mod damage;
mod recorded;

use std::path::{Path, PathBuf};

use crate::importing::imported;

fn cases() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/tflite/cases")
}

fn file(case: &str) -> PathBuf {
    cases().join(case).join("model.tflite")
}
