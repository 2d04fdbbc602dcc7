//! An input is a model's file. Its external data is a fixture's, which is long enough for every seed.

#![no_main]

use std::sync::Once;

use bitgrad_autograd::{Device, Vars};
use bitgrad_import::Import;

const DATA: &[u8] =
    include_bytes!("../../tests/fixtures/onnx/cases/gpt2_dynamo_open/model.onnx.data");

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    static WRITTEN: Once = Once::new();
    WRITTEN.call_once(|| drop(bitgrad_fuzz::file("model.onnx.data", DATA)));
    let import = Import::new(bitgrad_fuzz::file("input.onnx", bytes)).max_bytes(16 << 20);
    let _ = import.read(&mut Vars::new(Device::best(), 0));
});
