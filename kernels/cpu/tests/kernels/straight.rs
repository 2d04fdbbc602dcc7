//! Straight-line programs, as maps and as the epilogues of each family that hands over its own tiles.

use bitgrad_ir::Binary::{self, Add, Max, Min, Mul, Sub};
use bitgrad_ir::DType::{self, Bit, F16, F32, I2, I4, I8, Ternary, U2, U4, U8};
use bitgrad_ir::{Axis, Conv, Fill, Instruction, Op, Output, Program, Shape, Unary, Window};
use fastrand::Rng;

use crate::map::awkward;
use crate::support::{Data, Pick, check};

/// How an operand lies in the program's shape.
#[derive(Clone, Copy)]
enum Extent {
    Single,
    Row,
    Column,
    Full,
}

/// Every step that such a program can have, in its order. `None` stores the value so far.
const STEPS: [Option<(Binary, Extent)>; 17] = {
    use Extent::{Column, Full, Row, Single};
    [
        Some((Max, Single)),
        Some((Sub, Row)),
        Some((Mul, Row)),
        Some((Mul, Column)),
        Some((Mul, Single)),
        Some((Add, Row)),
        Some((Add, Single)),
        Some((Mul, Row)),
        Some((Add, Row)),
        Some((Add, Full)),
        Some((Max, Single)),
        Some((Min, Single)),
        None,
        Some((Mul, Single)),
        Some((Add, Row)),
        None,
        Some((Sub, Row)),
    ]
};

/// Numbers of all sizes with many ties, and now and then a limit or a NaN.
fn floats(rng: &mut Rng, dims: &[usize]) -> Data {
    let awkward = awkward();
    Data::from_fn(F32, dims, || match rng.usize(0..=19) {
        0 => rng.pick(&awkward),
        _ => (rng.usize(0..=16) as f64 - 8.0) * rng.pick(&[0.25, 0.5, 1.0, 0.3]),
    })
}

/// A program with some of the steps on input 0, and its other operands.
fn random_line(rng: &mut Rng, input: DType, shape: &Shape) -> (Program, Vec<Data>) {
    // The first ones are compiled by themselves.
    let (chosen, end): (Vec<usize>, _) = match rng.usize(0..=14) {
        0 => (vec![16], Bit),
        1 => (vec![0, 2, 5, 9, 12], Bit),
        2 => (vec![0, 2, 5, 9, 10], F32),
        3 => (vec![2, 5, 12], Bit),
        4 => (vec![2, 5, 10][..rng.usize(2..=3)].to_vec(), F32),
        5 | 6 => (vec![], rng.pick(&[F32, F16, Bit])),
        7 => (vec![rng.pick(&[0, 9])], F32),
        _ => (
            (0..STEPS.len()).filter(|_| rng.usize(0..=2) == 0).take(9).collect(),
            rng.pick(&[F32, F32, F16, Bit, Bit, U8, I8, U4, I4, U2, I2, Ternary]),
        ),
    };
    let inputs = 1 + chosen.iter().filter_map(|&step| STEPS[step]).count();
    let (mut program, mut operands) =
        (Program { inputs, instructions: vec![], outputs: vec![] }, vec![]);
    let mut value = 0;
    let push = |program: &mut Program, instruction| {
        program.instructions.push(instruction);
        inputs + program.instructions.len() - 1
    };
    if input != F32 {
        value = push(&mut program, Instruction::Cast(F32, 0));
    }
    for step in chosen {
        let Some((function, extent)) = STEPS[step] else {
            program.outputs.push(Output::Store(value));
            continue;
        };
        let dims = match extent {
            Extent::Single => vec![],
            Extent::Row => vec![shape.columns()],
            Extent::Column => [&shape[..shape.rank() - 1], &[1]].concat(),
            Extent::Full => shape.to_vec(),
        };
        operands.push(floats(rng, &dims));
        value = push(&mut program, Instruction::Binary(function, value, operands.len()));
    }
    if end.is_narrow_integer() && rng.bool() {
        value = push(&mut program, Instruction::Unary(Unary::Round, value));
    }
    value = push(&mut program, Instruction::Cast(end, value));
    program.outputs.push(Output::Store(value));
    (program, operands)
}

#[test]
fn maps_have_the_bits_of_the_reference() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..300 {
        let shape =
            Shape::new(&[rng.usize(1..=70), rng.pick(&[4, 16, 32, 64, 64, 96, 192])]).unwrap();
        let (program, mut operands) = random_line(rng, F32, &shape);
        operands.insert(0, floats(rng, &shape));
        check(&Op::Map { shape, program }, &operands, "map", 0.0);
    }
}

/// The floats are multiples of a quarter, so that their sums are exact too.
#[test]
fn epilogues_have_the_bits_of_the_reference() {
    let (rng, axis) = (&mut Rng::with_seed(2), Axis { size: 3, before: 1, after: 1, ..Axis::UNIT });
    let families = [([Bit, Bit], "packed", 33), ([F32, F32], "float", 2), ([U8, I8], "integer", 3)];
    for ([x, weights], family, channels) in families.repeat(30) {
        let conv = Conv { window: Window::new(&[axis; 2]).unwrap(), groups: 1, fill: Fill::Zero };
        let input = [rng.usize(1..=2), rng.usize(1..=7), rng.usize(5..=13), channels];
        let input = Shape::new(&input).unwrap();
        let kernel = conv.weights(channels, rng.pick(&[16, 32, 64, 64, 96, 100, 192])).unwrap();
        let shape = conv.output(&input, &kernel).unwrap();
        let (program, others) = random_line(rng, if x == U8 { DType::I32 } else { F32 }, &shape);
        let factors = [(x, input), (weights, kernel)].map(|(dtype, dims)| match dtype {
            F32 => Data::from_fn(F32, &dims, || rng.usize(1..=8) as f64 / 2.0 - 2.25),
            _ => Data::random(rng, dtype, &dims),
        });
        let operands: Vec<_> = factors.into_iter().chain(others).collect();
        check(&Op::Conv { conv, epilogue: Some(program) }, &operands, family, 0.0);
    }
}
