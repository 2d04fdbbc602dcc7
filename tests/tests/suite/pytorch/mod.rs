//! Against what `tests/fixtures/pytorch/record.py` has recorded of PyTorch and scikit-learn.

mod confusion;
mod group_norm;
mod losses;
mod weights;

use std::path::{Path, PathBuf};

use bitgrad::prelude::*;
use bitgrad_tests::support::assert_near;
use serde_json::Value;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/pytorch").join(name)
}

fn recorded(topic: &str) -> Value {
    let text = std::fs::read(fixture("recorded.json")).unwrap();
    serde_json::from_slice::<Value>(&text).unwrap()[topic].take()
}

fn floats(listed: &Value) -> Tensor {
    let values: Vec<f32> = serde_json::from_value(listed["values"].clone()).unwrap();
    let shape: Vec<usize> = serde_json::from_value(listed["shape"].clone()).unwrap();
    Tensor::new(&values, shape).unwrap()
}

fn integers(listed: &Value) -> Tensor {
    floats(listed).cast(DType::I32)
}

/// To one part in 100,000 of the largest value.
#[track_caller]
fn assert_recorded(name: &str, actual: &Tensor, listed: &Value) {
    assert_near(name, actual, &floats(listed), 1e-5);
}
