//! An input takes the place of one part of a fixture's SavedModel, which its first byte chooses. The
//! parts behind a checksum get a right one, or no change would reach their parsers.

#![no_main]

use std::fs;
use std::path::Path;

use bitgrad_autograd::{Device, Vars};
use bitgrad_import::Import;
use crc::{CRC_32_ISCSI, Crc};

const FIXTURE: &str = "tests/fixtures/larq/cases/shared_layers/model";
const METADATA: &str = "keras_metadata.pb";
const INDEX: &str = "variables/variables.index";
const DATA: &str = "variables/variables.data-00000-of-00001";

fn checksum(bytes: &[u8]) -> [u8; 4] {
    let crc = Crc::<u32>::new(&CRC_32_ISCSI).checksum(bytes);
    crc.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

fn varint(number: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encode_length_delimiter(number, &mut bytes).unwrap();
    bytes
}

fn block(entries: &[(&[u8], Vec<u8>)]) -> Vec<u8> {
    let entry = |(key, value): &(&[u8], Vec<u8>)| {
        [&[0], &varint(key.len())[..], &varint(value.len()), key, value].concat()
    };
    entries.iter().flat_map(entry).chain([0; 4]).collect()
}

fn table(blocks: &[&[u8]]) -> Vec<u8> {
    let mut file = Vec::new();
    let mut append = |block: &[u8]| {
        let (handle, plain) =
            ([varint(file.len()), varint(block.len())].concat(), [block, &[0]].concat());
        file.extend(plain.iter().chain(&checksum(&plain)));
        handle
    };
    let handles: Vec<_> = blocks.iter().map(|block| (&[][..], append(block))).collect();
    let mut footer = append(&block(&handles)).repeat(2);
    footer.resize(40, 0);
    [file, footer, 0xdb47_7524_8b80_fb57_u64.to_le_bytes().into()].concat()
}

/// The fixture's table has one block of data, which ends where the footer's first handle starts.
fn own_block(index: &[u8]) -> &[u8] {
    &index[..prost::decode_length_delimiter(&index[index.len() - 48..]).unwrap() - 5]
}

/// Appends another object graph to the data, and gives the block with the entry for it.
fn with_object_graph(data: &mut Vec<u8>, graph: &[u8]) -> Vec<u8> {
    let (offset, len) = (data.len(), (graph.len() as u32).to_le_bytes());
    let body = [&checksum(&len), graph].concat();
    data.extend(varint(graph.len()).iter().chain(&body));
    let (size, crc) = (varint(data.len() - offset), checksum(&[&len[..], &body].concat()));
    let entry = [&[0x08, 7, 0x20], &varint(offset)[..], &[0x28], &size, &[0x35], &crc].concat();
    block(&[(b"_CHECKPOINTABLE_OBJECT_GRAPH", entry)])
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((part, bytes)) = input.split_first() else { return };
    let [mut metadata, mut index, mut data] =
        [METADATA, INDEX, DATA].map(|name| fs::read(Path::new(FIXTURE).join(name)).unwrap());
    match part {
        b'm' | b's' => metadata = bytes.into(),
        b'i' => index = bytes.into(),
        b'b' => index = table(&[bytes]),
        b'g' => index = table(&[own_block(&index), &with_object_graph(&mut data, bytes)]),
        _ => return,
    }
    // Before TensorFlow 2.5, the metadata was in the graph's file.
    let (folder, name) = if *part == b's' { ("old", "saved_model.pb") } else { ("new", METADATA) };
    fs::create_dir_all(bitgrad_fuzz::folder().join(folder).join("variables")).unwrap();
    for (name, bytes) in [(name, metadata), (INDEX, index), (DATA, data)] {
        bitgrad_fuzz::file(&format!("{folder}/{name}"), &bytes);
    }
    let import = Import::new(bitgrad_fuzz::folder().join(folder)).max_bytes(64 << 20);
    let _ = import.read(&mut Vars::new(Device::best(), 0));
});
