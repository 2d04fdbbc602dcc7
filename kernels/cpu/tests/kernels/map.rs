//! Elementwise programs: every instruction on awkward values, and random programs on awkward shapes.

use bitgrad_cpu::{Cpu, Isa};
use bitgrad_ir::DType::{
    self, BF16, Bit, Bool, F16, F32, F64, I2, I4, I8, I32, Ternary, U2, U4, U8,
};
use bitgrad_ir::{Binary, Enumeration, Instruction, Op, Output, Program, Shape, Type, Unary};
use fastrand::Rng;

use crate::support::{Data, Pick, assert_matches, check, run};

const DTYPES: [DType; 13] = [F32, F16, BF16, I32, U8, Bool, Bit, Ternary, I2, U2, I4, U4, I8];

/// Zeros, subnormals, ties and limits of each type, with both signs.
pub fn awkward() -> Vec<f64> {
    let small = [0.0, 1e-45, 1e-39, 2.98e-8, 6e-8, 0.3, 0.5, 1.0, 1.00390625, 1.01171875, 1.5, 2.5];
    let large = [7.0, 88.8, 255.0, 256.0, 2049.0, 65504.0, 65520.0, 16842753.0, 2147483648.0];
    let limits = [f32::MAX.into(), f64::INFINITY, f64::NAN];
    small.into_iter().chain(large).chain(limits).flat_map(|x| [x, -x]).collect()
}

fn map(dims: &[usize], program: Program) -> Op {
    Op::Map { shape: Shape::new(dims).unwrap(), program }
}

/// A valid program over these inputs, which stores a few of its registers.
pub fn random_program(rng: &mut Rng, inputs: &[Type], length: usize) -> Program {
    let mut program = Program { inputs: inputs.len(), instructions: vec![], outputs: vec![] };
    while program.instructions.len() < length {
        let last = inputs.len() + program.instructions.len() - 1;
        let [a, b, c] = [(); 3].map(|()| rng.usize(0..=last + last / 2).min(last));
        program.instructions.push(match rng.usize(0..=9) {
            0 => Instruction::Unary(rng.pick(Unary::ALL), a),
            1 => Instruction::Cast(rng.pick(&DTYPES), a),
            2 => Instruction::Cast(F32, a),
            3 | 4 => Instruction::Select(a, b, c),
            _ => Instruction::Binary(rng.pick(Binary::ALL), a, b),
        });
        if program.register_dtypes(inputs).is_err() {
            program.instructions.pop();
        }
    }
    let last = inputs.len() + length - 1;
    program.outputs.push(Output::Store(last));
    program.outputs.extend((0..rng.usize(0..=5)).map(|_| Output::Store(rng.usize(0..=last))));
    program
}

/// An operand that is whole, a single element, a row, or broadcast along any axes.
fn random_operand(rng: &mut Rng, dims: &[usize]) -> Data {
    let own: Vec<usize> = match rng.usize(0..=4) {
        0 | 1 => dims.to_vec(),
        2 => dims[dims.len() - rng.usize(0..=dims.len().min(1))..].to_vec(),
        _ => dims.iter().map(|&size| rng.pick(&[1, size])).collect(),
    };
    let dtype = if rng.usize(0..=2) == 0 { rng.pick(&DTYPES) } else { F32 };
    Data::random(rng, dtype, &own)
}

const COLUMNS: [usize; 15] = [1, 2, 3, 10, 16, 31, 32, 33, 48, 64, 65, 96, 128, 129, 257];

#[test]
fn every_instruction_matches_the_reference_on_awkward_values() {
    let values = awkward();
    let n = values.len();
    for dtype in DTYPES.into_iter().chain([F64]) {
        let operands = [Data::new(dtype, &[n, 1], &values), Data::new(dtype, &[n], &values)];
        let unaries = Unary::ALL.iter().map(|&f| Instruction::Unary(f, 1));
        let casts = DTYPES.into_iter().chain([F64]).map(|to| Instruction::Cast(to, 1));
        // Register 2 is in the accumulator when the instruction starts.
        let binaries = Binary::ALL.iter().flat_map(|&f| {
            [(0, 1), (0, 2), (2, 0), (2, 2)].map(|(a, b)| Instruction::Binary(f, a, b))
        });
        for instruction in binaries.chain(unaries).chain(casts) {
            let instructions = vec![Instruction::Cast(dtype, 1), instruction];
            let program = Program { inputs: 2, instructions, outputs: vec![Output::Store(3)] };
            if program.register_dtypes(&[operands[0].ty, operands[1].ty]).is_ok() {
                check(&map(&[n, n], program), &operands, "map", 0.0);
            }
        }
    }
}

#[test]
fn random_programs_match_the_reference() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..400 {
        let mut dims: Vec<_> = (0..rng.usize(0..=3)).map(|_| rng.usize(1..=6)).collect();
        dims.extend((rng.usize(0..=19) > 0).then(|| rng.pick(&COLUMNS)));
        let operands: Vec<_> = (0..rng.usize(1..=6)).map(|_| random_operand(rng, &dims)).collect();
        let types: Vec<_> = operands.iter().map(|operand| operand.ty).collect();
        let length = rng.usize(0..=24);
        check(&map(&dims, random_program(rng, &types, length)), &operands, "map", 0.0);
    }
}

#[test]
fn shapes_of_many_blocks_and_tasks_match_the_reference() {
    let rng = &mut Rng::with_seed(2);
    let tall = COLUMNS.map(|columns| vec![3, 12_000 / columns + 1, columns]);
    for dims in tall.into_iter().chain([vec![40_001], vec![9, 4_128], vec![70, 2, 2, 100]]) {
        let mut operands: Vec<_> = (0..4).map(|_| random_operand(rng, &dims)).collect();
        operands.push(Data::random(rng, Bool, &dims));
        let types: Vec<_> = operands.iter().map(|operand| operand.ty).collect();
        let mut program = random_program(rng, &types, 2);
        program.instructions.push(Instruction::Cast(Bit, 0));
        program.outputs.extend((0..5).chain([7]).map(Output::Store));
        check(&map(&dims, program), &operands, "map", 0.0);
    }
}

/// Such programs have loops of their own.
#[test]
fn every_selection_from_a_normalized_residual_block_matches_the_reference() {
    use Binary::{Add, Max, Mul, Sub};
    let rng = &mut Rng::with_seed(4);
    for selection in 0..1 << 10 {
        let dims = [rng.usize(1..=5), rng.pick(&COLUMNS)];
        let shapes: [&[usize]; 7] = [&dims, &[], &dims[1..], &dims[1..], &[], &dims[1..], &dims];
        let mut program = Program { inputs: shapes.len(), instructions: vec![], outputs: vec![] };
        let steps =
            [(Max, 1), (Sub, 2), (Mul, 0), (Mul, 3), (Mul, 4), (Add, 5), (Add, 6), (Max, 4)];
        let mut value = 0;
        for (_, &(f, other)) in steps.iter().enumerate().filter(|(at, _)| selection >> at & 1 == 1)
        {
            let other = if other == 0 { value } else { other };
            program.instructions.push(Instruction::Binary(f, value, other));
            value = program.inputs + program.instructions.len() - 1;
        }
        let (stores, signs) =
            (Output::Store(value), Output::Store(program.inputs + program.instructions.len()));
        program.outputs = match selection >> 8 {
            0 => vec![stores],
            1 => vec![Output::ColumnSum(0), Output::ColumnSum(value)],
            2 => vec![signs],
            _ => vec![stores, signs],
        };
        program.instructions.extend((selection >> 9 == 1).then_some(Instruction::Cast(Bit, value)));
        let tolerance = if program.has_sums() { 1e-5 } else { 0.0 };
        let operands = shapes.map(|dims| Data::random(rng, F32, dims));
        check(&map(&dims, program), &operands, "map", tolerance);
    }
}

#[test]
fn column_sums_keep_their_bits_in_any_program_and_on_any_instruction_set() {
    let rng = &mut Rng::with_seed(3);
    let tall = COLUMNS.map(|columns| vec![2, 20_000 / columns + 1, columns]);
    let short = COLUMNS.map(|columns| vec![1 + columns % 7, columns]);
    for dims in tall.into_iter().chain(short).chain([vec![], vec![5], vec![130, 2_100]]) {
        let x = [Data::random(rng, F32, &dims)];
        let alone = map(&dims, Program::column_sum());
        check(&alone, &x, "map", 1e-6);
        let (_, want) = run(Cpu::new(Isa::Portable).unwrap(), &alone, &x, false);

        let [x] = x;
        let operands = [x, random_operand(rng, &dims), random_operand(rng, &dims)];
        let mut program = random_program(rng, &operands.each_ref().map(|data| data.ty), 4);
        program.instructions.push(Instruction::Cast(F32, 1));
        program.outputs.splice(0..0, [Output::ColumnSum(0), Output::ColumnSum(7)]);
        let fused = map(&dims, program);
        check(&fused, &operands, "map", 1e-5);
        let (_, got) = run(Cpu::best().with_threads(3), &fused, &operands, false);
        assert_matches(&got[..1], &want, 0.0, &|| format!("{dims:?}"));
    }
}

#[test]
fn a_column_sum_of_millions_of_terms_stays_accurate() {
    let (rows, term) = (3 << 20, 0.1f32);
    let x = Data::new(F32, &[], &[term.into()]);
    let (_, sums) = run(Cpu::best(), &map(&[rows, 2], Program::column_sum()), &[x], false);
    let want = rows as f64 * f64::from(term);
    assert!(sums[0].values().iter().all(|sum| (sum / want - 1.0).abs() < 2e-6), "{sums:?}");
}

#[test]
fn a_program_may_pass_through_f64() {
    let instructions = vec![Instruction::Cast(F64, 0), Instruction::Cast(F32, 1)];
    let program = Program { inputs: 1, instructions, outputs: vec![Output::Store(2)] };
    let results = check(&map(&[2], program), &[Data::new(F32, &[2], &[0.5, -3.0])], "f64 map", 0.0);
    assert_eq!(results[0].values(), [0.5, -3.0]);
}

#[test]
fn programs_and_column_sums_in_f64_have_the_bits_of_the_reference() {
    let rng = &mut Rng::with_seed(5);
    let large = [vec![], vec![40_001], vec![9, 2_100], vec![70, 2, 2, 100], vec![9_000, 3]];
    let small = (0..150).map(|at| vec![1 + at % 3, 1 + at % 11, COLUMNS[at % COLUMNS.len()]]);
    for dims in large.into_iter().chain(small) {
        let mut operands: Vec<_> = (0..3).map(|_| random_operand(rng, &dims)).collect();
        operands.extend([F64, Bool, F64].map(|dtype| Data::random(rng, dtype, &dims)));
        let types: Vec<_> = operands.iter().map(|operand| operand.ty).collect();
        let mut program = random_program(rng, &types, 6);
        program.outputs.extend((0..5).map(Output::Store));
        check(&map(&dims, program.clone()), &operands, "f64 map", 0.0);
        program.outputs.push(Output::ColumnSum(3));
        check(&map(&dims, program), &operands, "f64 map", 0.0);
    }
}

/// Such a map prefetches its operands, and writes past the caches results that it also reads.
#[test]
fn a_map_that_outgrows_the_caches_matches_the_reference() {
    let rng = &mut Rng::with_seed(9);
    let dims = [2051, 352];
    let operands = [Data::random(rng, F32, &dims), Data::random(rng, F32, &dims[1..])];
    let instructions = vec![
        Instruction::Binary(Binary::Add, 0, 1),
        Instruction::Binary(Binary::Mul, 0, 1),
        Instruction::Binary(Binary::Sub, 2, 3),
    ];
    let outputs = (2..5).map(Output::Store).collect();
    check(&map(&dims, Program { inputs: 2, instructions, outputs }), &operands, "map", 0.0);
}
