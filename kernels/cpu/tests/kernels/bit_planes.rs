//! Products of narrow codes as bit planes, and `matmul` of bits.

use bitgrad_cpu::{Cpu, Isa, Kernel};
use bitgrad_ir::DType::{self, Bit, I2, I4, I8, Ternary, U2, U4, U8};
use bitgrad_ir::{Conv, Fill, Op};
use fastrand::Rng;

use crate::codes::Family;
use crate::integer::{CHANNELS, CODES, Case, limits, square};
use crate::support::{Data, Pick, cpus};

/// Every pair of up to eight binary products, but for bits by bits.
fn pairs() -> Vec<[DType; 2]> {
    let all = CODES.into_iter().flat_map(|x| CODES.map(|w| [x, w]));
    all.filter(|[x, w]| (2..=8).contains(&(x.bits() * w.bits()))).collect()
}

const PLANES: Family = Family {
    name: "bit planes",
    cpus: || cpus().into_iter().map(|cpu| cpu.with_bit_planes(true)).collect(),
};

#[track_caller]
fn check_forward(rng: &mut Rng, case: Case) {
    PLANES.check(&Op::Conv { conv: case.conv, epilogue: None }, &case.operands(rng));
}

#[track_caller]
fn check_with_epilogue(rng: &mut Rng, case: Case) {
    let (op, operands) = case.with_epilogue(rng);
    PLANES.check(&op, &operands);
}

#[track_caller]
fn check_matmul(rng: &mut Rng, pair: [DType; 2], transposed: [bool; 2], sizes: [usize; 4]) {
    let [batch, m, k, n] = sizes;
    let operands = [(0, [m, k]), (1, [k, n])].map(|(side, [rows, columns])| {
        let dims = if transposed[side] { [batch, columns, rows] } else { [batch, rows, columns] };
        Data::random(rng, pair[side], &dims)
    });
    PLANES.check(&Op::Matmul { transposed }, &operands);
}

const TRANSPOSITIONS: [[bool; 2]; 4] = [[false; 2], [false, true], [true, false], [true; 2]];

#[test]
fn every_pair_of_types_on_any_window_and_fill() {
    let rng = &mut Rng::with_seed(1);
    for pair in pairs() {
        for check in [check_forward, check_forward, check_with_epilogue] {
            let channels = [rng.pick(CHANNELS), rng.pick(CHANNELS)];
            let case = Case::random(rng, pair, 1, channels);
            check(rng, case);
        }
    }
}

#[test]
fn channels_around_each_block_size() {
    let rng = &mut Rng::with_seed(2);
    let sizes = [1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 96, 127, 128, 129, 160];
    for pair in [[Ternary; 2], [U2, I2], [Bit, Ternary], [I4, Bit], [Bit, U8]] {
        for (index, inputs) in sizes.into_iter().enumerate() {
            let outputs = sizes[(4 * index + 3) % sizes.len()];
            check_forward(rng, Case::new(Conv::DENSE, pair, &[1 + index, inputs], outputs));
        }
    }
}

/// Wide enough for the bit-sliced kernels, which put in the padding in a way of their own.
#[test]
fn layers_are_padded_with_each_code() {
    let rng = &mut Rng::with_seed(3);
    for pair in [[U2, Bit], [Ternary; 2], [I2, U2], [Bit, I2]] {
        let [low, high] = limits(pair[0]);
        for code in low..=high {
            let conv = Conv { fill: Fill::of(code as i16), ..square(3, 1, 1) };
            check_with_epilogue(rng, Case::new(conv, pair, &[1, 8, 10, 32], 64));
        }
    }
}

#[test]
fn large_batches_run_in_slabs_of_which_the_last_overlaps() {
    let rng = &mut Rng::with_seed(4);
    check_with_epilogue(rng, Case::new(square(3, 1, 1), [Ternary; 2], &[5, 23, 23, 2], 130));
    check_forward(rng, Case::new(Conv::DENSE, [U2, I2], &[1031, 5], 260));
    check_matmul(rng, [Bit; 2], [false, true], [1, 1031, 9, 260]);
}

#[test]
fn threads_share_the_splitting_of_large_factors() {
    let rng = &mut Rng::with_seed(5);
    check_forward(rng, Case::new(square(3, 1, 1), [Ternary; 2], &[1, 131, 127, 17], 5));
    check_forward(rng, Case::new(Conv::DENSE, [U2, Ternary], &[50, 1100], 160));
}

#[test]
fn matmul_of_bits_in_any_transposition() {
    let rng = &mut Rng::with_seed(6);
    for transposed in TRANSPOSITIONS {
        for _ in 0..12 {
            let [m, k, n] = [(); 3].map(|()| rng.pick(CHANNELS));
            let batch = rng.usize(1..=3);
            check_matmul(rng, [Bit; 2], transposed, [batch, m, k, n]);
        }
    }
    // Threads take whole matrices of the first, and share that of the second.
    check_matmul(rng, [Bit; 2], [false, true], [13, 70, 130, 72]);
    check_matmul(rng, [Bit; 2], [true, false], [1, 130, 500, 131]);
}

#[test]
fn matmul_of_every_pair_of_types() {
    let rng = &mut Rng::with_seed(7);
    for pair in pairs() {
        for transposed in TRANSPOSITIONS {
            let [m, k, n] = [(); 3].map(|()| rng.pick(&CHANNELS[..18]));
            check_matmul(rng, pair, transposed, [2, m, k, n]);
        }
    }
}

/// Each row of the left factor is one extreme code, and so is each column of the right one.
fn check_extremes(pair: [DType; 2], depth: usize) {
    let [x, w] = pair.map(|dtype| limits(dtype).map(f64::from));
    let sums = [x[0] * w[0], x[0] * w[1], x[1] * w[0], x[1] * w[1]].map(|one| one * depth as f64);
    let operands = [
        Data::new(pair[0], &[2, depth], &x.map(|code| vec![code; depth]).concat()),
        Data::new(pair[1], &[depth, 2], &w.repeat(depth)),
    ];
    let op = Op::Matmul { transposed: [false; 2] };
    let dtype = op.infer(&operands.each_ref().map(|factor| factor.ty)).unwrap()[0].dtype;
    PLANES.check_against(&op, &operands, &[Data::new(dtype, &[2, 2], &sums)]);
}

#[test]
fn extreme_codes() {
    pairs().into_iter().for_each(|pair| check_extremes(pair, 1100));
}

/// Between passes, totals wait in 16 bits up to a depth of 16,383 for the first pair, and of 32,767
/// for the second.
#[test]
fn totals_around_the_limit_of_16_bits() {
    for (pair, limit) in [([U2, Bit], 16_383), ([Ternary; 2], 32_767)] {
        (limit..limit + 3).for_each(|depth| check_extremes(pair, depth));
    }
}

#[test]
fn sums_past_16_bits_of_depth_are_exact() {
    for pair in [[Bit; 2], [U2, Bit], [Ternary; 2], [U4, I2], [Bit, I8]] {
        check_extremes(pair, (1 << 16) + 33);
    }
}

#[test]
fn wide_layers_of_narrow_codes_take_bit_planes_unasked() {
    let takes_planes = |cpu: Cpu, case: Case| {
        let weights = Data::from_fn(case.factors[1].dtype, &case.factors[1].shape, || 1.0);
        let op = Op::Conv { conv: case.conv, epilogue: None };
        let kernel = Kernel::new(cpu, &op, &case.factors, &[None, Some(&weights.bytes)]);
        kernel.unwrap().name().contains("bit planes")
    };
    let layer = |pair, groups| Case::new(square(3, 1, groups), pair, &[1, 14, 14, 128], 128);
    for cpu in Cpu::all().filter(|cpu| cpu.isa() != Isa::Reference) {
        assert!(
            takes_planes(cpu, layer([U2, Bit], 1)) && takes_planes(cpu, layer([Ternary; 2], 1))
        );
        assert!(!takes_planes(cpu, layer([U4, I4], 1)) && !takes_planes(cpu, layer([U2, Bit], 2)));
        assert!(!takes_planes(cpu, Case::new(Conv::DENSE, [U2, Bit], &[100, 16], 64)));
    }
}
