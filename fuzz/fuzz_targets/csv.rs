#![no_main]

use bitgrad_data::Csv;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let csv = Csv::new(bitgrad_fuzz::file("input", bytes));
    let csv = match bytes.len() % 5 {
        0 => csv.drop_incomplete(true),
        1 => csv.columns(["a", "b"]),
        2 => csv.headerless().decimal_comma(),
        _ => csv,
    };
    let _ = csv.read();
});
