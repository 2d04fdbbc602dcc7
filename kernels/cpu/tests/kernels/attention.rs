//! Attention and its gradient, and the head of a language model.

use bitgrad_cpu::{Cpu, Fault, Kernel};
use bitgrad_ir::DType::{BF16, Bool, F16, F32, I32};
use bitgrad_ir::{Conv, Op, Shape};
use fastrand::Rng;

use crate::support::{Data, assert_matches, check, run};

/// The batch, queries, keys, heads, groups, and the widths of keys and values.
const SIZES: [[usize; 7]; 7] = [
    [1, 1, 1, 1, 1, 1, 1],
    [2, 5, 9, 3, 3, 7, 5],
    [1, 70, 70, 4, 2, 16, 32],
    [2, 131, 64, 1, 1, 24, 80],
    [1, 9, 200, 6, 1, 64, 17],
    [1, 2, 65, 50, 1, 8, 8],
    [3, 49, 129, 2, 2, 33, 16],
];

fn operands(rng: &mut Rng, [batch, queries, keys, heads, groups, d, e]: [usize; 7]) -> Vec<Data> {
    let shapes = [[batch, queries, heads, d], [batch, keys, groups, d], [batch, keys, groups, e]];
    shapes.iter().map(|dims| Data::random(rng, F32, dims)).collect()
}

fn copy(data: &Data) -> Data {
    Data::new(data.ty.dtype, &data.ty.shape, &data.values())
}

#[test]
fn both_passes_match_the_reference() {
    let rng = &mut Rng::with_seed(1);
    for sizes @ [batch, queries, keys, heads, _, _, width] in SIZES {
        let masks = [None, Some([batch, 1, 1, keys]), Some([1, heads, queries, keys])];
        for (mask, causal) in masks.into_iter().flat_map(|mask| [(mask, false), (mask, true)]) {
            let mut given = operands(rng, sizes);
            given.extend(mask.map(|dims| Data::random(rng, Bool, &dims)));
            let results = check(&Op::Attention { causal }, &given, "attention", 1e-5);

            let dy = Data::random(rng, F32, &[batch, queries, heads, width]);
            let terms: Vec<_> =
                dy.values().iter().zip(results[0].values()).map(|(a, b)| a * b).collect();
            let mut sums: Vec<f64> = terms.chunks(width).map(|row| row.iter().sum()).collect();
            // If no query sees two keys, the gradients of the scores are nothing but rounding.
            let sees_one = results[1].values().chunks(2).all(|row| row[1] <= 1.0);
            sums.iter_mut().for_each(|sum| *sum += f64::from(sees_one));
            let expected = Data::new(F32, &[batch, queries, heads, 1], &sums);
            given.splice(3..3, [dy, copy(&results[1]), expected]);
            check(&Op::AttentionGrad { causal }, &given, "attention gradient", 2e-5);
        }
    }
}

#[test]
fn the_reference_weighs_values_by_the_softmax_and_gives_zeros_for_no_key() {
    let q = Data::new(F32, &[1, 3, 1, 1], &[1.0; 3]);
    let k = Data::new(F32, &[1, 2, 1, 1], &[1000.0, 1001.0]);
    let v = Data::new(F32, &[1, 2, 1, 1], &[4.0, 8.0]);
    let mask = Data::new(Bool, &[1, 1, 3, 2], &[1.0, 1.0, 1.0, 1.0, 0.0, 0.0]);
    let got = check(&Op::Attention { causal: true }, &[q, k, v, mask], "attention", 1e-6);
    let (e, total) = (1f64.exp(), 1.0 + (-1f64).exp());
    let want = [
        Data::new(F32, &[1, 3, 1, 1], &[4.0, (4.0 + 8.0 * e) / (1.0 + e), 0.0]),
        Data::new(F32, &[1, 3, 1, 2], &[1000.0, 1.0, 1001.0, total, 0.0, 0.0]),
    ];
    assert_matches(&got, &want, 1e-7, &String::new);
}

/// The positions in `range` of a `[batch, length, ..]` array, and then NaN up to `length`.
fn positions(data: &Data, range: std::ops::Range<usize>, length: usize) -> Data {
    let (shape, values) = (data.ty.shape, data.values());
    let row = shape[2] * shape[3];
    let own = values.chunks(shape[1] * row).flat_map(|sequence| {
        let own = sequence[range.start * row..range.end * row].iter().copied();
        own.chain(std::iter::repeat(f64::NAN)).take(length * row)
    });
    Data::new(F32, &shape.with(1, length).unwrap(), &own.collect::<Vec<_>>())
}

#[test]
fn a_cache_gives_the_bits_of_the_whole_sequence_and_only_its_filled_part_is_read() {
    let (rng, op) = (&mut Rng::with_seed(2), Op::Attention { causal: true });
    for sizes in [[2, 150, 150, 4, 2, 32, 32], [1, 150, 150, 3, 3, 10, 21]] {
        let whole = operands(rng, sizes);
        for range in [0..1, 1..3, 63..65, 64..65, 30..140, 149..150] {
            let new = |data: &Data| positions(data, range.clone(), range.len());
            let mut given: Vec<_> = whole.iter().map(new).collect();
            given.extend(whole[1..].iter().map(|data| positions(data, 0..range.start, 160)));
            given.push(Data::new(I32, &[], &[range.start as f64]));
            check(&op, &given, "attention", 1e-5);
            for cpu in Cpu::all() {
                let want: Vec<_> = run(cpu, &op, &whole, false).1.iter().map(new).collect();
                let context = || format!("{cpu:?}, {sizes:?}, {range:?}");
                assert_matches(&run(cpu, &op, &given, false).1, &want, 0.0, &context);
            }
        }
    }
}

#[test]
fn a_length_past_the_capacity_is_a_fault() {
    let mut given = operands(&mut Rng::with_seed(3), [1, 2, 2, 1, 1, 4, 4]);
    given.extend([copy(&given[1]), copy(&given[2])]);
    for (cpu, index) in Cpu::all().flat_map(|cpu| [(cpu, 3), (cpu, -1)]) {
        let length = Data::new(I32, &[], &[index.into()]);
        let (types, bytes): (Vec<_>, Vec<_>) =
            given.iter().chain([&length]).map(|data| (data.ty, &*data.bytes)).unzip();
        let kernel = Kernel::new(cpu, &Op::Attention { causal: true }, &types, &[]).unwrap();
        assert_eq!(kernel.evaluate(&bytes).unwrap_err(), Fault::IndexOutOfRange { index, size: 3 });
    }
}

#[test]
fn a_head_of_halves_matches_the_reference() {
    let rng = &mut Rng::with_seed(4);
    for (dtype, [rows, tokens, width]) in
        [(F16, [1, 5, 32]), (BF16, [4, 6000, 96]), (F16, [3, 70, 64])]
    {
        let op =
            Op::ConvInputGrad { conv: Conv::DENSE, input: Shape::new(&[rows, tokens]).unwrap() };
        let operands =
            [Data::random(rng, F32, &[rows, width]), Data::random(rng, dtype, &[tokens, width])];
        check(&op, &operands, "float dot", 1e-6);
    }
}

#[test]
fn scratch_does_not_follow_the_length() {
    let scratch = |length: usize| {
        let ty = |width| bitgrad_ir::Type::new(F32, &[1, length, 2, width]).unwrap();
        let types = [16, 16, 16, 16, 2, 1].map(ty);
        [(Op::Attention { causal: true }, 3), (Op::AttentionGrad { causal: true }, 6)].map(
            |(op, count)| {
                Kernel::new(Cpu::best(), &op, &types[..count], &[]).unwrap().scratch_bytes()
            },
        )
    };
    assert_eq!(scratch(100), scratch(1_000_000));
}
