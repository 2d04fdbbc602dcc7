//! An input that starts with `{` is a fixture's `config.json`, or its index of shards if it has a
//! `weight_map`. Any other is its tensors. A model that is read is also run.

#![no_main]

use std::fs;
use std::path::Path;

use bitgrad_autograd::{Device, Step, Tensor, Vars};
use bitgrad_import::Import;

const FIXTURE: &str = "tests/fixtures/transformers/llama/model";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let original = |name| fs::read(Path::new(FIXTURE).join(name)).unwrap();
    let (mut config, mut tensors) = (original("config.json"), original("model.safetensors"));
    let is_index = bytes.starts_with(b"{") && bytes.windows(10).any(|word| word == b"weight_map");
    match bytes {
        _ if is_index => drop(bitgrad_fuzz::file("model.safetensors.index.json", bytes)),
        [b'{', ..] => config = bytes.into(),
        _ => tensors = bytes.into(),
    }
    bitgrad_fuzz::file("config.json", &config);
    let whole = bitgrad_fuzz::file("model.safetensors", &tensors);
    if is_index {
        fs::rename(&whole, whole.with_file_name("shard")).unwrap();
    }

    let import = Import::new(bitgrad_fuzz::folder()).max_bytes(16 << 20);
    let mut vars = Vars::new(Device::cpu().threads(1), 0);
    if let Ok(model) = import.latent_weights(bytes.len().is_multiple_of(2)).read(&mut vars) {
        let step = Step::eval_variadic(|cx, tokens| model.network().call(cx, tokens));
        let _ = step.eager(true).run(&vars, &[Tensor::from([[0, 1]])]);
    }
});
