#![no_main]

use bitgrad_data::{Dataset, Npy};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(npy) = Npy::open(bitgrad_fuzz::file("input", bytes)) {
        let _ = (npy.read(), npy.sample(npy.len() / 2));
    }
});
