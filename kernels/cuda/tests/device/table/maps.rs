//! Elementwise programs, reductions and random numbers.

use bitgrad_ir::DType::{self, BF16, Bit, Bool, F16, F32, F64, I32, U8};
use bitgrad_ir::{Binary, Enumeration, Instruction, Op, Output, Program, Reduction, Unary};

use super::{SUM_TOLERANCE, shape};
use fastrand::Rng;

use crate::support::{Case, Data};

/// Ties, limits of every type, and values that a second rounding would move.
const EDGES: [f64; 24] = [
    0.0,
    0.5,
    1.0,
    1.5,
    2.5,
    255.0,
    255.9,
    256.0,
    65_504.0,
    65_520.0,
    16_842_753.0,
    2_147_483_520.0,
    2_147_483_648.0,
    1.000_488_281_250_1,
    1.003_906_250_000_1,
    88.72,
    103.9,
    745.0,
    6e-8,
    1e-45,
    5e-324,
    f64::MAX,
    f64::INFINITY,
    f64::NAN,
];

/// Edge values, and others of any size.
fn wild(rng: &mut Rng, dtype: DType, dims: &[usize]) -> Data {
    Data::from_fn(dtype, dims, || {
        let unit = rng.f64();
        let magnitude = match rng.usize(..4) {
            0 | 1 => EDGES[rng.usize(..EDGES.len())],
            2 => unit * 20.0,
            _ => unit * 2f64.powi(rng.usize(..80) as i32 - 40),
        };
        if rng.bool() { magnitude } else { -magnitude }
    })
}

fn storing_all(inputs: usize, instructions: Vec<Instruction>) -> Program {
    let outputs = (inputs..inputs + instructions.len()).map(Output::Store).collect();
    Program { inputs, instructions, outputs }
}

pub fn instructions(rng: &mut Rng) -> Vec<Case> {
    use Binary::*;
    use Unary::*;
    let case = |dtype: DType| {
        let (unary, binary): (&[_], &[_]) = match dtype {
            U8 | Bool => (&[], &[Lt, Le, Eq, Ne, Max, Min]),
            I32 => (&[Neg, Abs], &[Lt, Le, Eq, Ne, Max, Min, Add, Sub, Div, Rem, Mul]),
            _ => (Unary::ALL, &[Lt, Le, Eq, Ne, Max, Min, Add, Sub, Div, Rem, Mul]),
        };
        let mut all: Vec<_> = binary.iter().map(|&f| Instruction::Binary(f, 0, 1)).collect();
        if binary.contains(&Mul) {
            // A fused multiply-add would round this once.
            all.push(Instruction::Binary(Add, all.len() + 1, 1));
        }
        all.push(Instruction::Select(2, 0, 1));
        all.extend(unary.iter().map(|&f| Instruction::Unary(f, 0)));
        let op = Op::Map { shape: shape(&[125, 64]), program: storing_all(2, all) };
        Case::exact(op, vec![wild(rng, dtype, &[125, 64]), wild(rng, dtype, &[125, 64])])
    };
    [F32, F16, BF16, F64, I32, U8, Bool].map(case).into()
}

pub fn casts(rng: &mut Rng) -> Vec<Case> {
    use DType::{I2, I4, I8, Ternary, U2, U4};
    const ALL: [DType; 14] = [F32, F16, BF16, F64, I32, U8, Bool, Bit, Ternary, I2, U2, I4, U4, I8];
    let case = |from: DType| {
        let program = storing_all(1, ALL.map(|to| Instruction::Cast(to, 0)).into());
        Case::exact(Op::Map { shape: shape(&[40, 37]), program }, vec![wild(rng, from, &[40, 37])])
    };
    ALL.map(case).into()
}

pub fn broadcasts(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    for columns in [1, 5, 33, 8, 40, 64] {
        let all = [2, 3, 4, 5, columns];
        let from: [(DType, &[usize]); 8] = [
            (F32, &[]),
            (F16, &[columns]),
            (Bit, &[2, 1, 1, 5, columns]),
            (U8, &[3, 1, 5, 1]),
            (Bool, &[2, 3, 1, 1, 1]),
            (F32, &[2, 1, 4, 1, columns]),
            (Bit, &[]),
            (I32, &all),
        ];
        let program = Program {
            inputs: 8,
            instructions: vec![],
            outputs: (0..8).map(Output::Store).collect(),
        };
        let operands = from.map(|(dtype, dims)| Data::random(rng, dtype, dims));
        cases.push(Case::exact(Op::Map { shape: shape(&all), program }, operands.into()));
    }
    for dims in [&[][..], &[0, 3], &[3, 0], &[7, 3], &[3, 32], &[2100]] {
        let program = Program::single(Instruction::Cast(Bit, 0));
        cases.push(Case::exact(
            Op::Map { shape: shape(dims), program },
            vec![Data::random(rng, F32, dims)],
        ));
    }
    cases
}

pub fn column_sums(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    let shapes: [&[usize]; 10] = [
        &[0, 3],
        &[3, 0],
        &[5],
        &[3000, 3],
        &[4, 70, 24],
        &[70, 264],
        &[1100, 257],
        &[9, 8],
        &[33, 300],
        &[600, 16],
    ];
    for (dims, wide) in shapes.into_iter().map(|dims| (dims, F32)).chain([(&[1100, 3][..], F64)]) {
        let instructions = vec![Instruction::Binary(Binary::Mul, 0, 0), Instruction::Cast(wide, 0)];
        let outputs = vec![Output::ColumnSum(1), Output::Store(1), Output::ColumnSum(2)];
        let op =
            Op::Map { shape: shape(dims), program: Program { inputs: 1, instructions, outputs } };
        // Sums of small integers are exact in any order.
        cases
            .push(Case::exact(op, vec![Data::from_fn(F32, dims, || rng.usize(..19) as f64 - 9.0)]));
    }
    cases
}

pub fn reductions(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    let shapes = [
        [3, 1, 2],
        [70, 10, 1],
        [2, 49, 37],
        [2, 1500, 1],
        [1, 17_000, 1],
        [2, 2100, 3],
        [0, 3, 2],
    ];
    for dims in shapes {
        for kind in [Reduction::Sum, Reduction::Max, Reduction::ArgMax] {
            let op = Op::Reduce { kind, start: 1, end: 2 };
            for dtype in [F32, F64, I32] {
                let tolerance = if kind == Reduction::Sum { SUM_TOLERANCE } else { 0.0 };
                cases.push(Case {
                    op: op.clone(),
                    operands: vec![Data::random(rng, dtype, &dims)],
                    tolerance,
                });
            }
            if kind != Reduction::Sum {
                let ties = Data::from_fn(F32, &dims, || [0.0, -0.0, -1.0][rng.usize(..3)]);
                cases.extend(
                    [ties, wild(rng, F32, &dims)].map(|x| Case::exact(op.clone(), vec![x])),
                );
            }
        }
    }
    for (dtype, dims) in [(F32, [300, 1]), (F32, [70, 10]), (F64, [5, 37]), (F32, [3, 2500])] {
        let operands = vec![Data::random(rng, dtype, &dims), Data::from_fn(dtype, &[], || 0.25)];
        cases.push(Case { op: Op::Moments, operands, tolerance: SUM_TOLERANCE });
    }
    let sum = Op::Reduce { kind: Reduction::Sum, start: 0, end: 1 };
    cases.push(Case::exact(sum.clone(), vec![Data::random(rng, F32, &[0, 3])]));
    cases.push(Case::exact(sum, vec![wild(rng, I32, &[100, 3])]));
    cases
}

pub fn sorts(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    for dims @ [_, length] in
        [[3usize, 1], [5, 2], [70, 3], [4, 8], [3, 37], [2, 300], [0, 4], [2, 0]]
    {
        for (descending, count) in [(false, length), (true, length), (true, length / 3)] {
            let op = Op::ArgSort { descending, count };
            let ties = Data::from_fn(F32, &dims, || [0.0, -0.0, f64::NAN][rng.usize(..3)]);
            let wild = [F32, F64, I32].map(|dtype| wild(rng, dtype, &dims));
            cases.extend(wild.into_iter().chain([ties]).map(|x| Case::exact(op.clone(), vec![x])));
        }
    }
    cases
}

pub fn random(rng: &mut Rng) -> Vec<Case> {
    let case = |elements: usize| {
        let key = Data::from_fn(I32, &[4], || f64::from(rng.i32(..)));
        Case::exact(Op::Random { shape: shape(&[elements]), stream: rng.u32(..) }, vec![key])
    };
    [0, 1, 4, 1027].map(case).into()
}
