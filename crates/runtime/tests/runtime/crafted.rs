//! Files that are damaged, and files with a valid checksum that ask for the impossible.

use std::fs;

use bitgrad_ir::DType;
use bitgrad_runtime::internal::{Description, Encoding, Product, Size, seal};
use bitgrad_runtime::{Error, ErrorKind, Limits, Model};

use crate::support::tag::*;
use crate::support::{BATCH, Draft, capped, fixture};

const SMALL: u64 = 1 << 20;

fn prepare(file: &[u8], limits: Limits) -> Result<(), Error> {
    let model = Model::from_bytes_within(file, limits)?;
    model.runner(model.fixed_batch_size().unwrap_or(1)).map(drop)
}

#[track_caller]
fn assert_says(result: Result<(), Error>, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == ErrorKind::Format && error.to_string().contains(cause), "{error}");
}

/// With the default limits, and in little memory.
#[track_caller]
fn assert_refused(file: Vec<u8>, cause: &str) {
    assert_says(capped(SMALL, move || prepare(&file, Limits::default())), cause);
}

fn edited(sample: &[usize], edit: impl FnOnce(&mut Draft) -> usize) -> Vec<u8> {
    let mut draft = Draft::new(sample);
    edit(&mut draft);
    draft.file()
}

#[test]
fn every_truncation_and_every_flipped_bit_is_refused() {
    let file = fixture("movement.bnn");
    for len in 1..file.len() {
        assert_says(prepare(&file[..len], Limits::default()), "truncated");
    }
    for bit in 0..file.len() * 8 {
        let mut flipped = file.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        let kind = Model::from_bytes(&flipped).unwrap_err().kind();
        assert!(matches!(kind, ErrorKind::Format | ErrorKind::Unsupported), "bit {bit}");
    }
}

#[test]
fn an_error_names_the_file_and_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let (path, whole) = (folder.path().join("given.bnn"), fixture("fixed.bnn"));
    let cases: [(&[u8], _); 7] = [
        (b"", "empty"),
        (b"age,height\n", "not a .bnn model"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (b"\x10\0\0\0\0\0\0\0{", "checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (&whole[..40], "truncated"),
        (&[&whole[..], b"!"].concat(), "goes on"),
    ];
    for (content, cause) in cases {
        fs::write(&path, content).unwrap();
        ["given.bnn", cause]
            .iter()
            .for_each(|word| assert_says(Model::load(&path).map(drop), word));
    }
    assert_eq!(Model::load(folder.path().join("absent")).unwrap_err().kind(), ErrorKind::Io);
    assert_eq!(Model::load(folder.path()).unwrap_err().kind(), ErrorKind::Io);
}

#[test]
fn what_a_header_claims_is_not_allocated() {
    let folder = tempfile::tempdir().unwrap();
    for (claim, cause) in [(1u64 << 40, "`max_file_bytes`"), (1 << 30, "truncated")] {
        let (path, mut file) = (folder.path().join("claim.bnn"), fixture("fixed.bnn"));
        file[16..24].copy_from_slice(&claim.to_le_bytes());
        fs::write(&path, file).unwrap();
        assert_says(capped(4096, || Model::load(path).map(drop)), cause);
    }
    let path = folder.path().join("video.bnn");
    fs::File::create(&path).unwrap().set_len(64 << 20).unwrap();
    assert_says(capped(4096, || Model::load(path).map(drop)), "not a .bnn model");

    let mut endless_list =
        [&fixture("fixed.bnn")[..24], &[0, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f]].concat();
    seal(&mut endless_list);
    assert_refused(endless_list, "ends early");
}

#[test]
fn cycles_and_impossible_shapes_are_refused() {
    assert_refused(edited(&[4], |m| m.op(UNARY, &[0], &[1])), "before it is defined");
    let two_in_a_ring = |m: &mut Draft| {
        let first = m.op(UNARY, &[0], &[2]);
        m.op(UNARY, &[0], &[first])
    };
    assert_refused(edited(&[4], two_in_a_ring), "before it is defined");
    assert_refused(edited(&[4], |m| m.op(RESHAPE, &[BATCH, 5], &[0])), "cannot reshape");
    assert_refused(edited(&[4], |m| m.op(RESHAPE, &[4], &[0])), "cannot be f32[4]");
    assert_refused(edited(&[4], |m| m.op(SLICE, &[1, 3, 1, 2], &[0])), "does not fit");
    assert_refused(edited(&[4], |m| m.op(SLICE, &[1, 0, 0, 2], &[0])), "at least 1");
    assert_refused(edited(&[4], |m| m.op(BINARY, &[0], &[0])), "takes 2 operands");
    assert_refused(Draft::new(&[1; 8]).file(), "more than 8 axes");
    assert_refused(Draft::new(&[1 << 32, 1 << 32]).file(), "too large");
    let picks_outside = |m: &mut Draft| {
        let (table, index) = (m.floats(&[1], &[0.0]), m.constant(DType::I32, &[1], &[1, 0, 0, 0]));
        m.op(GATHER, &[0, 0], &[table, index])
    };
    assert_refused(edited(&[4], picks_outside), "out of the range");
}

#[test]
fn constants_must_lie_apart_and_inside_the_data() {
    let with = |edit: fn(&mut Draft)| {
        let mut draft = Draft::new(&[4]);
        draft.floats(&[4], &[1.0; 4]);
        draft.constant(DType::U8, &[4], &[0xff; 8]);
        edit(&mut draft);
        draft.file()
    };
    prepare(&with(|_| ()), Limits::default()).unwrap();
    assert_refused(with(|m| m.description.constants[1].offset = 1 << 62), "outside its data");
    assert_refused(with(|m| m.description.constants[1].offset = 17), "outside its data");
    assert_refused(with(|m| m.description.constants[1].offset = 12), "overlap");
    assert_refused(with(|m| m.description.constants[1].shape = vec![1 << 40]), "outside its data");
    assert_refused(
        with(|m| m.description.constants[1].encoding = Encoding::Palette(3)),
        "not in its palette",
    );
    assert_refused(
        with(|m| m.description.constants[1].encoding = Encoding::Palette(1 << 61)),
        "palette of",
    );
    assert_refused(
        with(|m| m.description.layers[0].output = vec![Size::Fixed(1); 9]),
        "impossible shape",
    );
    let too_wide = |m: &mut Draft| {
        m.description.layers[0].products = vec![Product {
            input_bits: 65,
            weight_bits: 1,
            macs: 0,
            repeats: Size::BATCH,
            remark: String::new(),
        }];
    };
    assert_refused(with(too_wide), "or width");
}

#[test]
fn no_name_stands_twice() {
    let with = |edit: fn(&mut Description)| {
        let mut draft = Draft::new(&[4]);
        edit(&mut draft.description);
        draft.file()
    };
    assert_refused(with(|m| m.inputs.extend_from_within(..)), "two inputs are named \"x\"");
    assert_refused(with(|m| m.outputs.extend_from_within(..)), "two outputs are named \"y\"");
    let keys = |m: &mut Description| {
        m.metadata = ["b", "a", "c", "b"].map(|key| (key.into(), String::new())).into();
    };
    assert_refused(with(keys), "two keys are named \"b\"");
}

#[test]
fn a_small_file_cannot_ask_for_much_memory() {
    assert_refused(Draft::new(&[1 << 38]).file(), "`max_memory`");
    assert_refused(edited(&[1], |m| m.op(BROADCAST, &[BATCH, 1 << 38], &[0])), "`max_memory`");
    let folds_to_a_terabyte = |m: &mut Draft| {
        let one = m.floats(&[], &[1.0]);
        m.op(BROADCAST, &[1 << 38], &[one]);
        m.op(UNARY, &[0], &[0])
    };
    assert_refused(edited(&[1], folds_to_a_terabyte), "`max_memory`");
    let fixes_a_huge_batch = |m: &mut Draft| {
        m.description.fixed_batch = 1 << 38;
        0
    };
    assert_refused(edited(&[1], fixes_a_huge_batch), "`max_memory`");
    let keeps_many_values = |m: &mut Draft| {
        let picks: Vec<_> = (0..8).map(|_| m.op(BROADCAST, &[BATCH, 1 << 32], &[0])).collect();
        let sums: Vec<_> =
            picks.repeat(2).into_iter().map(|pick| m.op(SLICE, &[1, 0, 1, 1], &[pick])).collect();
        sums.into_iter().reduce(|a, b| m.op(BINARY, &[0], &[a, b])).unwrap()
    };
    assert_refused(edited(&[1], keeps_many_values), "`max_memory`");
    // Here and below, each op grows its image by one, so that no two are alike and can share a kernel.
    let tables_of_pools =
        |m: &mut Draft| (0..400).fold(0, |x, _| m.op(POOL, &[0, 1, 2001, 1, 1, 1000, 1001], &[x]));
    assert_refused(edited(&[4000, 1], tables_of_pools), "`max_memory`");
    let repacks_one_constant_often = |m: &mut Draft| {
        let weights = m.constant(DType::Bit, &[1, 1024, 1024], &vec![0; 1 << 17]);
        (0..100).fold(0, |x, _| m.op(CONV, &[1, 0, 1, 1, 1, 1, 0, 1], &[x, weights]))
    };
    let (file, limits) =
        (edited(&[1, 1024], repacks_one_constant_often), Limits::default().max_memory(4 * SMALL));
    assert_says(capped(SMALL, move || prepare(&file, limits)), "`max_memory`");
}

#[test]
fn a_small_file_cannot_ask_for_much_time() {
    let wide = 1 << 25;
    let convolves_a_broadcast = |m: &mut Draft| {
        let one = m.floats(&[], &[1.0]);
        let weights = m.op(BROADCAST, &[wide, 1, 1], &[one]);
        m.op(CONV, &[1, 0, 1, wide, 1, 1, wide, wide], &[0, weights])
    };
    assert_refused(edited(&[1, 1], convolves_a_broadcast), "`max_work`");
    let walks_empty_values = |m: &mut Draft| (0..200).fold(0, |x, _| m.op(UNARY, &[0], &[x]));
    assert_refused(edited(&[1 << 42, 0], walks_empty_values), "`max_work`");
    let long_list = edited(&[1], |m| m.op(UNARY, &vec![0; 1_000_001], &[0]));
    assert_says(capped(2 * SMALL, move || prepare(&long_list, Limits::default())), "`max_ops`");
}

#[test]
fn the_graphs_that_suit_the_passes_least_run_on_a_small_stack() {
    const OPS: usize = 10_000;
    let chain = |tag, attributes: &[usize]| {
        edited(&[1], |m| (0..OPS).fold(0, |x, _| m.op(tag, attributes, &[x])))
    };
    let total = |m: &mut Draft, parts: Vec<usize>| {
        parts.into_iter().reduce(|a, b| m.op(BINARY, &[0], &[a, b])).unwrap()
    };
    let lengths = || (0..OPS / 3).map(|at| 2 + at % 500);
    let of_many_shapes = edited(&[1], |m| {
        let wide: Vec<_> = lengths().map(|len| m.op(BROADCAST, &[BATCH, len], &[0])).collect();
        let sums = wide.into_iter().map(|x| m.op(REDUCE, &[0, 1, 2], &[x])).collect();
        total(m, sums)
    });
    let all_alive_at_once = edited(&[1], |m| {
        let parts = (0..OPS / 2).map(|_| m.op(SLICE, &[1, 0, 1, 1], &[0])).collect();
        total(m, parts)
    });
    let cases = [
        (chain(BROADCAST, &[BATCH, 1]), 1),
        (chain(RESHAPE, &[BATCH, 1]), 1),
        (chain(UNARY, &[0]), 1),
        (chain(SLICE, &[1, 0, 1, 1]), 1),
        (of_many_shapes, lengths().sum()),
        (all_alive_at_once, OPS / 2),
    ];
    for (file, wanted) in cases {
        let run = move || Model::from_bytes(&file)?.runner(1)?.run(&[1f32]).map(<[f32]>::to_vec);
        assert_eq!(capped(32 * SMALL, run).unwrap(), [wanted as f32]);
    }
}

#[test]
fn a_great_many_names_are_told_apart() {
    let mut draft = Draft::new(&[4]);
    let keys = (0..100_000).rev().map(|key| (format!("{key:06}"), String::new()));
    draft.description.metadata = keys.collect();
    assert_eq!(Model::from_bytes(&draft.file()).unwrap().metadata().count(), 100_000);
}

#[test]
fn each_limit_is_adjustable_and_a_batch_may_take_its_share() {
    let (file, limits) = (fixture("fashion.bnn"), Limits::default());
    assert_says(prepare(&file, limits.max_file_bytes(file.len() as u64 - 1)), "`max_file_bytes`");
    assert_says(prepare(&file, limits.max_ops(20)), "`max_ops`");
    assert_says(prepare(&file, limits.max_memory(100_000)), "`max_memory`");
    // Larq's summary counts 2.79 million multiply-accumulates.
    assert_says(prepare(&file, limits.max_work(2_790_000)), "`max_work`");
    let enough =
        limits.max_file_bytes(file.len() as u64).max_ops(50).max_memory(SMALL).max_work(3_500_000);
    Model::from_bytes_within(&file, enough).unwrap().runner(100).unwrap();
}
