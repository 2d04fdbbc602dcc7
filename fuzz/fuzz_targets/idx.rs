#![no_main]

use bitgrad_data::Idx;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = Idx::new(bitgrad_fuzz::file("input", bytes)).read();
});
