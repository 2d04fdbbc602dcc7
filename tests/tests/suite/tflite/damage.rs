//! Damaged files give an error that names them, and never a panic.

use std::fs;

use bitgrad::Import;
use bitgrad_tests::support::{assert_error, mutation_seeds};
use fastrand::Rng;

use super::{cases, file, imported};

const MUTATIONS: u64 = 600;

fn is_refused(bytes: &[u8]) -> bool {
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    fs::write(&file, bytes).unwrap();
    let error = imported(&Import::new(&file).max_bytes(16 << 20)).err();
    let names_file = |error: &_| format!("{error}").starts_with(file.to_str().unwrap());
    error.inspect(|error| assert!(names_file(error), "{error}")).is_some()
}

#[test]
fn a_truncated_file_is_refused() {
    let bytes = fs::read(file("residual-lce")).unwrap();
    // The last bytes only pad it.
    assert!((8..bytes.len() - 8).step_by(61).all(|len| is_refused(&bytes[..len])));
}

#[test]
fn limits_stop_what_would_blow_up() {
    let path = file("grouped-lce");
    let len = fs::metadata(&path).unwrap().len();
    assert_error(imported(&Import::new(&path).max_bytes(len - 1)), &["the file", "max_bytes"]);
    // Each bit of a weight becomes a float.
    assert_error(imported(&Import::new(&path).max_bytes(len)), &["weights", "max_bytes"]);
    assert_error(imported(&Import::new(&path).max_layers(4)), &["5 ops", "max_layers"]);
}

#[test]
fn a_huge_mirrored_border_is_refused_before_its_positions_are_listed() {
    let mut bytes = fs::read(file("shapes-float")).unwrap();
    let borders = [0i32, 0, 2, 1, 0, 3, 0, 0].map(i32::to_le_bytes).concat();
    let at = bytes.windows(borders.len()).position(|own| own == borders).unwrap();
    bytes[at + 8..][..4].copy_from_slice(&(1i32 << 29).to_le_bytes());
    let used = allocation_counter::measure(|| assert!(is_refused(&bytes)));
    assert!(used.bytes_max < 32 << 20, "{used:?}");
}

#[test]
fn what_fuzzing_has_found_is_refused() {
    let found = fs::read_dir(cases().with_file_name("damaged")).unwrap();
    let refused =
        found.filter(|entry| is_refused(&fs::read(entry.as_ref().unwrap().path()).unwrap()));
    assert_eq!(refused.count(), 2);
}

#[test]
fn changed_bytes_cause_no_panic() {
    let mut folders: Vec<_> = fs::read_dir(cases()).unwrap().map(|at| at.unwrap().path()).collect();
    folders.sort();
    let files: Vec<_> =
        folders.iter().map(|at| fs::read(at.join("model.tflite")).unwrap()).collect();
    let refused = mutation_seeds(MUTATIONS).filter(|&seed| {
        let rng = &mut Rng::with_seed(seed);
        let mut bytes = files[rng.usize(..files.len())].clone();
        let words = bytes[8..].as_chunks_mut::<4>().0;
        for _ in 0..rng.usize(1..4) {
            // Sizes, indices and offsets are small numbers, unlike weights and names.
            let is_small = |at: &usize| i32::from_le_bytes(words[*at]).unsigned_abs() < 1 << 12;
            let at = (rng.usize(..words.len())..words.len()).find(is_small).unwrap_or(0);
            let old = i32::from_le_bytes(words[at]);
            let flipped = old ^ 1 << rng.u8(..32);
            let news =
                [0, -1, 1, old.wrapping_add(1), rng.i32(-2..162), flipped, i32::MAX, i32::MIN];
            words[at] = news[rng.usize(..news.len())].to_le_bytes();
        }
        is_refused(&bytes)
    });
    assert!(refused.count() > mutation_seeds(MUTATIONS).count() / 4);
}
