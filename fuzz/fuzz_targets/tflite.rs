#![no_main]

use bitgrad_autograd::{Device, Vars};
use bitgrad_import::Import;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let import = Import::new(bitgrad_fuzz::file("input", bytes)).max_bytes(16 << 20);
    let _ = import.read(&mut Vars::new(Device::best(), 0));
});
