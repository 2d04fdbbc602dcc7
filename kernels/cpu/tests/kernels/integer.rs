//! Products of integer codes, on int8 dot products.

use bitgrad_cpu::{Cpu, Extension, Isa, Kernel};
use bitgrad_ir::DType::{self, Bit, F32, I2, I4, I8, Ternary, U2, U4, U8};
use bitgrad_ir::{
    Axis, Binary, Conv, Fill, Instruction, Op, Output, Program, Shape, Type, Unary, Window,
};
use fastrand::Rng;

use crate::codes::{Family, random_window};
use crate::support::{Data, Pick, cpus_without};

pub const CODES: [DType; 8] = [Bit, Ternary, I2, U2, I4, U4, I8, U8];

/// Around a lane, a word of each width, a panel, the widest tile and a task of packing.
pub const CHANNELS: &[usize] =
    &[1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 129];

const INTEGER: Family = Family { name: "integer", cpus: || cpus().collect() };

fn cpus() -> impl Iterator<Item = Cpu> {
    let all = cpus_without(&[Extension::Vnni, Extension::Dotprod]);
    all.into_iter().filter(|cpu| cpu.isa() != Isa::Reference).map(|cpu| cpu.with_bit_planes(false))
}

/// Bits by bits have a family of their own.
fn pairs() -> impl Iterator<Item = [DType; 2]> {
    CODES.into_iter().flat_map(|x| CODES.map(|w| [x, w])).filter(|&pair| pair != [Bit, Bit])
}

fn any_pair(rng: &mut Rng) -> [DType; 2] {
    rng.pick(&pairs().collect::<Vec<_>>())
}

pub fn limits(dtype: DType) -> [i32; 2] {
    dtype.codes().unwrap().into_inner().into()
}

/// A convolution, with the types of its input and its weights.
pub struct Case {
    pub conv: Conv,
    pub factors: [Type; 2],
    pub output: Shape,
}

impl Case {
    pub fn new(conv: Conv, [x, w]: [DType; 2], input: &[usize], outputs: usize) -> Self {
        let input = Type::new(x, input).unwrap();
        let weights = conv.weights(input.shape.columns(), outputs).unwrap();
        let output = conv.output(&input.shape, &weights).unwrap();
        Self { conv, factors: [input, Type { dtype: w, shape: weights }], output }
    }

    /// Any rank, stride, dilation, padding and fill, around these channels of each group.
    pub fn random(
        rng: &mut Rng,
        pair: [DType; 2],
        groups: usize,
        [inputs, outputs]: [usize; 2],
    ) -> Self {
        loop {
            let (window, input) = random_window(rng, groups * inputs);
            let [low, high] = limits(pair[0]);
            let fill = Fill::of(rng.pick(&[0, low, high, high / 3]) as i16);
            let conv = Conv { window, groups, fill };
            let case = Self::new(conv, pair, &input, groups * outputs);
            let input = case.factors[0].shape;
            let macs = conv.dims(&input, &case.output).macs();
            if macs < 500_000 && input.elements().max(case.output.elements()) < 10_000 {
                return case;
            }
        }
    }

    pub fn operands(&self, rng: &mut Rng) -> [Data; 2] {
        self.factors.map(|ty| Data::random(rng, ty.dtype, &ty.shape))
    }

    fn check_forward(&self, rng: &mut Rng) {
        INTEGER.check(&Op::Conv { conv: self.conv, epilogue: None }, &self.operands(rng));
    }

    fn check_transposed(&self, rng: &mut Rng) {
        let ([x, w], conv) = (self.factors, Conv { fill: Fill::Zero, ..self.conv });
        let operands =
            [Data::random(rng, x.dtype, &self.output), Data::random(rng, w.dtype, &w.shape)];
        INTEGER.check(&Op::ConvInputGrad { conv, input: x.shape }, &operands);
    }

    fn check_with_epilogue(&self, rng: &mut Rng) {
        let (op, operands) = self.with_epilogue(rng);
        INTEGER.check(&op, &operands);
    }

    /// `y = sums * scale + residual`, and `y` rounded to codes.
    pub fn with_epilogue(&self, rng: &mut Rng) -> (Op, [Data; 4]) {
        let program = Program {
            inputs: 3,
            instructions: vec![
                Instruction::Cast(F32, 0),
                Instruction::Binary(Binary::Mul, 3, 1),
                Instruction::Binary(Binary::Add, 4, 2),
                Instruction::Unary(Unary::Round, 5),
                Instruction::Cast(rng.pick(&CODES), 6),
            ],
            outputs: vec![Output::Store(5), Output::Store(7)],
        };
        let [x, weights] = self.operands(rng);
        let scale = Data::random(rng, F32, &[self.output.columns()]);
        let operands = [x, weights, scale, Data::random(rng, F32, &self.output)];
        (Op::Conv { conv: self.conv, epilogue: Some(program) }, operands)
    }
}

pub fn square(size: usize, stride: usize, groups: usize) -> Conv {
    let axis = Axis { size, stride, before: size / 2, after: size / 2, ..Axis::UNIT };
    Conv { window: Window::new(&[axis; 2]).unwrap(), groups, fill: Fill::Zero }
}

#[test]
fn every_pair_of_types_on_any_window() {
    let rng = &mut Rng::with_seed(1);
    for pair in pairs() {
        let channels = [rng.pick(CHANNELS), rng.pick(CHANNELS)];
        Case::random(rng, pair, 1, channels).check_forward(rng);
        Case::random(rng, pair, 1, channels).check_transposed(rng);
        Case::random(rng, pair, 1, channels).check_with_epilogue(rng);
    }
}

#[test]
fn rows_and_channels_around_each_block_size() {
    let rng = &mut Rng::with_seed(2);
    for weights in [Bit, Ternary, I4, I8] {
        for (index, &outputs) in CHANNELS.iter().enumerate() {
            // Weights stay narrow from 16 inputs on.
            let (rows, inputs) = (1 + index % 14, 16 + CHANNELS[(7 * index + 3) % CHANNELS.len()]);
            Case::new(Conv::DENSE, [I8, weights], &[rows, inputs], outputs).check_forward(rng);
        }
        Case::new(Conv::DENSE, [I8, weights], &[1, 70], 245).check_with_epilogue(rng);
        for rows in 1..=13 {
            Case::new(Conv::DENSE, [U8, weights], &[rows, 35], 111).check_forward(rng);
        }
    }
}

#[test]
fn groups_share_tiles_and_packed_words() {
    let rng = &mut Rng::with_seed(3);
    for _ in 0..40 {
        let (pair, groups) = (any_pair(rng), rng.pick(&[2, 3, 5, 9]));
        let channels = [rng.pick(&[1, 2, 3, 8, 16, 17, 21]), rng.pick(&[1, 3, 8, 16, 23, 70])];
        Case::random(rng, pair, groups, channels).check_with_epilogue(rng);
        Case::random(rng, pair, groups, channels).check_transposed(rng);
    }
    for pair in [[I8, I4], [U8, I8], [I8, U8]] {
        Case::new(square(3, 1, 7), pair, &[2, 6, 7, 7 * 17], 7 * 23).check_with_epilogue(rng);
    }
}

#[test]
fn depthwise_with_any_multiplier() {
    let rng = &mut Rng::with_seed(4);
    for &groups in &CHANNELS[1..] {
        for multiplier in [1, rng.usize(2..=7)] {
            let pair = any_pair(rng);
            Case::random(rng, pair, groups, [1, multiplier]).check_with_epilogue(rng);
            Case::random(rng, pair, groups, [multiplier, 1]).check_transposed(rng);
        }
    }
    Case::new(square(3, 2, 100), [U8, I8], &[1, 31, 41, 100], 100).check_forward(rng);
}

#[test]
fn products_of_many_regions_tiles_and_tasks() {
    let rng = &mut Rng::with_seed(5);
    Case::new(square(3, 2, 1), [U8, I8], &[2, 67, 61, 3], 16).check_with_epilogue(rng);
    Case::new(square(3, 1, 1), [I8, U4], &[23, 5, 5, 16], 70).check_forward(rng);
    Case::new(square(3, 2, 1), [I8, U8], &[1, 51, 55, 40], 24).check_transposed(rng);
    Case::new(square(1, 1, 1), [U4, I8], &[1, 25, 41, 8], 300).check_with_epilogue(rng);
    Case::new(Conv::DENSE, [I8, Ternary], &[1, 100], 4200).check_with_epilogue(rng);
    // Its rows fill a region's bytes before they reach its most rows.
    Case::new(Conv::DENSE, [I8, I2], &[70, 5000], 3).check_forward(rng);
}

#[test]
fn a_huge_dilation_stages_only_its_taps() {
    let axis = Axis { size: 3, dilation: 1 << 13, before: 1 << 13, after: 1 << 13, stride: 1 };
    let conv = Conv { window: Window::new(&[axis; 2]).unwrap(), groups: 1, fill: Fill::of(7) };
    let case = Case::new(conv, [U8, I4], &[1, 4, 4, 5], 3);
    for cpu in cpus() {
        let kernel = Kernel::new(cpu, &Op::Conv { conv, epilogue: None }, &case.factors, &[]);
        assert!(kernel.unwrap().scratch_bytes() < 1 << 16);
    }
    case.check_forward(&mut Rng::with_seed(6));
}

#[test]
fn matmul_with_either_factor_transposed() {
    let rng = &mut Rng::with_seed(7);
    for (index, [left, right]) in pairs().enumerate() {
        let transposed = [index % 2 == 1, index / 2 % 3 == 1];
        let [m, k, n] = [(); 3].map(|()| rng.pick(&CHANNELS[..18]));
        let m = if index % 16 == 1 { 520 + m } else { m };
        let batch = &[2, 3][..if m > 500 { 1 } else { rng.usize(0..=2) }];
        let mut factor = |dtype, [rows, columns]: [usize; 2], is_transposed| {
            let matrix = if is_transposed { [columns, rows] } else { [rows, columns] };
            Data::random(rng, dtype, &[batch, &matrix].concat())
        };
        let operands = [factor(left, [m, k], transposed[0]), factor(right, [k, n], transposed[1])];
        INTEGER.check(&Op::Matmul { transposed }, &operands);
    }
}

/// Weights of two bits with a row for each output, large enough to be read in place.
#[test]
fn large_weights_with_a_row_for_each_output() {
    let rng = &mut Rng::with_seed(8);
    for (pair, [rows, depth, columns]) in [
        ([I8, Ternary], [1, 256, 1027]),
        ([U8, I2], [2, 4368, 61]),
        ([I4, U2], [6, 304, 870]),
        ([I8, Ternary], [3, 560, 471]),
        ([I8, Ternary], [7, 528, 499]),
        ([U8, U2], [19, 272, 965]),
    ] {
        let operands = [(pair[0], rows), (pair[1], columns)]
            .map(|(dtype, rows)| Data::random(rng, dtype, &[rows, depth]));
        let input = Shape::new(&[rows, columns]).unwrap();
        let op = match rows % 2 {
            0 => Op::Matmul { transposed: [false, true] },
            _ => Op::ConvInputGrad { conv: Conv::DENSE, input },
        };
        INTEGER.check(&op, &operands);
    }
    // The greatest codes fill sums of 16 bits soonest.
    let greatest =
        |dtype, code, rows: usize| Data::new(dtype, &[rows, 4096], &vec![code; rows * 4096]);
    let sums = Data::new(DType::I32, &[1, 64], &[4096.0 * 255.0 * 3.0; 64]);
    let op = Op::Matmul { transposed: [false, true] };
    INTEGER.check_against(&op, &[greatest(U8, 255.0, 1), greatest(U2, 3.0, 64)], &[sums]);
}

/// Each row of the left factor is one extreme code, and so is each column of the right one. Pairs of
/// such products saturate `vpmaddubsw`, and a few dozen overflow 16 bits.
fn check_extremes(pair: [DType; 2], [rows, depth, columns]: [usize; 3]) {
    let [x, w] = pair.map(|dtype| limits(dtype).map(f64::from));
    let table = |dtype, [rows, columns]: [usize; 2], value: &dyn Fn(usize, usize) -> f64| {
        let values: Vec<_> = (0..rows * columns).map(|i| value(i / columns, i % columns)).collect();
        Data::new(dtype, &[rows, columns], &values)
    };
    let operands = [
        table(pair[0], [rows, depth], &|row, _| x[row % 2]),
        table(pair[1], [depth, columns], &|_, column| w[column % 2]),
    ];
    let sum = |row: usize, column: usize| depth as f64 * x[row % 2] * w[column % 2];
    let op = Op::Conv { conv: Conv::DENSE, epilogue: None };
    INTEGER.check_against(&op, &operands, &[table(DType::I32, [rows, columns], &sum)]);
}

#[test]
fn extreme_codes_never_saturate() {
    pairs().for_each(|pair| check_extremes(pair, [11, 1100, 4]));
    // The wide tiles of a single row keep their sums in 16 bits for longest.
    for weights in [Bit, U2, U4] {
        check_extremes([U8, weights], [2, 1100, 150]);
        // Many rows may have their panels widened beforehand.
        check_extremes([U8, weights], [21, 1100, 20]);
    }
}

#[test]
fn the_deepest_sums_are_exact() {
    // The first three are the deepest that their types allow.
    for (pair, depth) in [
        ([U8, I8], 65_793),
        ([I8, I8], 131_071),
        ([U8, U8], 33_025),
        ([I8, U4], 70_001),
        ([U8, Ternary], 70_001),
        ([I8, Bit], 70_001),
    ] {
        check_extremes(pair, [2, depth, 2]);
    }
}

#[test]
fn each_instruction_set_runs_its_own_kernels() {
    for cpu in cpus() {
        let name = |case: Case| {
            let op = Op::Conv { conv: case.conv, epilogue: None };
            Kernel::new(cpu, &op, &case.factors, &[]).unwrap().name()
        };
        let [wide, narrow] = match cpu.isa() {
            _ if cpu.has(Extension::Vnni) => [" vnni"; 2],
            _ if cpu.has(Extension::Dotprod) => [" sdot"; 2],
            Isa::Avx2 | Isa::Avx512 => [" vpmaddwd", " vpmaddubsw"],
            Isa::Neon => [" smull"; 2],
            Isa::Reference | Isa::Portable | Isa::Simd128 => [""; 2],
        };
        let (isa, input) = (cpu.isa().name(), [1, 7, 7, 32]);
        let conv =
            |weights, groups| name(Case::new(square(3, 1, groups), [I8, weights], &input, 32));
        assert_eq!(conv(I8, 1), format!("{isa} integer{wide}"));
        assert_eq!(conv(I4, 1), format!("{isa} integer{narrow}"));
        assert_eq!(conv(I8, 32), format!("{isa} integer depthwise"));
    }
}

#[test]
fn weights_are_packed_at_their_own_width() {
    for (cpu, dtype) in cpus().flat_map(|cpu| [Bit, Ternary, I4, I8].map(|dtype| (cpu, dtype))) {
        let case = Case::new(Conv::DENSE, [I8, dtype], &[1, 4096], 4096);
        let op = Op::Conv { conv: case.conv, epilogue: None };
        // Weights that are not constant are packed into the scratch.
        let scratch = Kernel::new(cpu, &op, &case.factors, &[]).unwrap().scratch_bytes();
        assert!(scratch < case.factors[1].bytes() * 21 / 20, "{scratch} bytes for {dtype}");
    }
}
