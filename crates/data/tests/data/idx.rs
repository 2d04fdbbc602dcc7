use std::io::Write;

use bitgrad_autograd::{DType, ErrorKind};
use bitgrad_data::{Idx, mnist};
use flate2::write::GzEncoder;

use super::{Scratch, assert_refused, bit_flips};

fn idx(code: u8, dims: &[u32], values: &[u8]) -> Vec<u8> {
    let sizes: Vec<u8> = dims.iter().flat_map(|dim| dim.to_be_bytes()).collect();
    [&[0, 0, code, dims.len() as u8], &sizes[..], values].concat()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_type_is_read_gzipped_or_not() {
    let cases: [(u8, &[u8], DType, f64); 6] = [
        (0x08, &[0xfe], DType::U8, 254.0),
        (0x09, &[0xfe], DType::I32, -2.0),
        (0x0b, &[0xfe, 0], DType::I32, -512.0),
        (0x0c, &[0, 1, 0, 2], DType::I32, 65538.0),
        (0x0d, &[0x3f, 0xc0, 0, 0], DType::F32, 1.5),
        (0x0e, &[0xc0, 0x04, 0, 0, 0, 0, 0, 0], DType::F64, -2.5),
    ];
    let folder = Scratch::new();
    for (code, bytes, dtype, value) in cases {
        let plain = idx(code, &[1, 1], bytes);
        for content in [gzip(&plain), plain] {
            let tensor = Idx::new(folder.write("a", content)).read().unwrap();
            assert_eq!(
                (tensor.dtype(), tensor.shape(), tensor.item()),
                (dtype, &[1, 1][..], value)
            );
        }
    }
}

#[test]
fn damage_is_refused() {
    let folder = Scratch::new();
    let read = |content: &[u8]| Idx::new(folder.write("a.idx", content)).read();
    let plain = idx(8, &[2, 2], &[1, 2, 3, 4]);
    for file in [&plain, &gzip(&plain)] {
        for len in 0..file.len() {
            let cause = if len == 0 { "empty" } else { "truncated" };
            assert_refused(read(&file[..len]), ErrorKind::Format, &["a.idx", cause]);
        }
    }
    for flipped in bit_flips(&gzip(&plain)) {
        match read(&flipped) {
            Ok(tensor) => assert_eq!(tensor.to_vec::<u8>(), [1, 2, 3, 4]),
            error => assert_refused(error, ErrorKind::Format, &["a.idx"]),
        }
    }
    assert_refused(read(b"a,b\n1,2\n"), ErrorKind::Format, &["not an IDX file"]);
    assert_refused(read(&idx(8, &[1], &[1, 2])), ErrorKind::Format, &["more data"]);
    let terabyte = idx(8, &[1 << 20, 1 << 20], &[1]);
    assert_refused(read(&terabyte), ErrorKind::Format, &["max_bytes"]);
    let unlimited = Idx::new(folder.path("a.idx")).max_bytes(u64::MAX);
    assert_refused(unlimited.read(), ErrorKind::Format, &["truncated: 1 of"]);
}

#[test]
fn the_files_of_a_folder_must_agree() {
    let folder = Scratch::new();
    let read = || mnist(folder.path(""));
    assert_refused(read(), ErrorKind::Io, &["train-images-idx3-ubyte.gz"]);
    folder.write("train-images-idx3-ubyte", idx(8, &[2], &[1, 2]));
    assert_refused(read(), ErrorKind::Format, &["train-images", "expected images"]);
    folder.write("train-images-idx3-ubyte", idx(8, &[2, 1, 1], &[1, 2]));
    folder.write("train-labels.idx1-ubyte", idx(8, &[1], &[1]));
    assert_refused(read(), ErrorKind::Mismatch, &["2 images", "1 labels"]);
}

#[test]
fn the_bundled_sample_is_balanced() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../bitgrad/data/fashion-mnist");
    let (train, test) = mnist(folder).unwrap();
    for (data, per_class, first) in [(train, 750, [9, 0, 0, 3]), (test, 100, [9, 2, 1, 1])] {
        let tensors = data.tensors().unwrap();
        assert_eq!(tensors[0].shape(), [per_class * 10, 28, 28, 1]);
        let labels = tensors[1].to_vec::<i32>();
        assert_eq!(labels[..4], first);
        assert!((0..10).all(|class| labels.iter().filter(|&&y| y == class).count() == per_class));
    }
}
