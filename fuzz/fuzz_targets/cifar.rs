#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    bitgrad_fuzz::file("train.bin", bytes);
    bitgrad_fuzz::file("test.bin", bytes);
    let _ = bitgrad_data::cifar100(bitgrad_fuzz::folder());
});
