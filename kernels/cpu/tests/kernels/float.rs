//! The float products.

use bitgrad_cpu::{Cpu, Kernel};
use bitgrad_ir::DType::{self, BF16, Bit, F16, F32, F64};
use bitgrad_ir::{Axis, Binary, Conv, Fill, Instruction, Op, Output, Program, Shape, Type, Window};
use fastrand::Rng;

use crate::support::{self, Data, Pick, assert_matches, run};

const TOLERANCE: f64 = 1e-5;
const CHANNELS: [usize; 14] = [1, 2, 3, 7, 8, 10, 16, 30, 31, 32, 33, 48, 64, 65];

/// [`support::check`], and the much smaller blocks of many threads.
#[track_caller]
fn check(op: &Op, operands: &[Data], family: &str, tolerance: f64) -> Vec<Data> {
    let [(name, alone), (_, many)] =
        [1, 32].map(|threads| run(Cpu::best().with_threads(threads), op, operands, false));
    assert_matches(&many, &alone, 0.0, &|| format!("{name}, 32 threads, {op:?}"));
    support::check(op, operands, family, tolerance)
}

/// A convolution with its sizes.
#[derive(Clone, Copy)]
struct Layer {
    conv: Conv,
    input: Shape,
    outputs: usize,
}

impl Layer {
    fn new(axes: &[Axis], input: &[usize], outputs: usize, groups: usize) -> Self {
        let conv = Conv { window: Window::new(axes).unwrap(), groups, fill: Fill::Zero };
        Self { conv, input: Shape::new(input).unwrap(), outputs }
    }

    /// A square window with `same` padding.
    fn same(size: usize, stride: usize, input: [usize; 4], outputs: usize, groups: usize) -> Self {
        let axis = |len| Axis { size, stride, ..Axis::UNIT }.padded_same(len);
        Self::new(&[axis(input[1]), axis(input[2])], &input, outputs, groups)
    }

    fn random(rng: &mut Rng, groups: usize, [inputs, outputs]: [usize; 2]) -> Self {
        let rank = rng.pick(&[0, 1, 2, 2, 2, 3]);
        let (mut axes, mut input) = (Vec::new(), vec![rng.usize(1..=[20, 4, 2, 2][rank])]);
        for _ in 0..rank {
            let axis = Axis {
                size: rng.usize(1..=if rank == 1 { 5 } else { 3 }),
                stride: rng.pick(&[1, 1, 2, 2, 3, 4]),
                dilation: rng.pick(&[1, 1, 1, 2, 3, 6]),
                before: rng.pick(&[0, 0, 1, 1, 2, 4]),
                after: rng.pick(&[0, 0, 1, 1, 2, 4]),
            };
            let least = axis.span().saturating_sub(axis.before + axis.after).max(1);
            input.push(least + rng.usize(0..=[0, 20, 6, 1][rank]));
            axes.push(axis);
        }
        input.push(groups * inputs);
        Self::new(&axes, &input, groups * outputs, groups)
    }

    /// The input, the weights and the output's gradient.
    fn operands(&self, rng: &mut Rng, dtypes: [DType; 3]) -> [Data; 3] {
        let weights = self.conv.weights(self.input.columns(), self.outputs).unwrap();
        let shapes = [self.input, weights, self.conv.output(&self.input, &weights).unwrap()];
        [0, 1, 2].map(|index| Data::random(rng, dtypes[index], &shapes[index]))
    }

    /// Checks the convolution and both its gradients.
    #[track_caller]
    fn check(&self, rng: &mut Rng, dtypes: [DType; 3], family: &str) {
        let Self { conv, input, .. } = *self;
        let [x, weights, dy] = self.operands(rng, dtypes);
        let forward = [x, weights];
        check(&Op::Conv { conv, epilogue: None }, &forward, family, TOLERANCE);
        let [x, weights] = forward;
        let backward = [dy, weights];
        check(&Op::ConvInputGrad { conv, input }, &backward, family, TOLERANCE);
        let [dy, _] = backward;
        check(&Op::ConvWeightGrad(conv), &[x, dy], family, TOLERANCE);
    }
}

fn random_layer(rng: &mut Rng) -> Layer {
    let (groups, choices) = match rng.usize(0..=3) {
        0 | 1 => (1, &CHANNELS[..]),
        2 => (rng.usize(2..=3), &[1, 2, 5, 8, 17, 20][..]),
        _ => (rng.pick(&CHANNELS), &[1, 1, 1, 1, 2, 3][..]),
    };
    let channels = [rng.pick(choices), rng.pick(choices)];
    Layer::random(rng, groups, channels)
}

fn check_matmul(rng: &mut Rng, dtype: DType, batch: &[usize], [m, k, n]: [usize; 3]) {
    for transposed in [[false, false], [false, true], [true, false], [true, true]] {
        let operands = [(transposed[0], [m, k]), (transposed[1], [k, n])].map(|(swap, [a, b])| {
            Data::random(rng, dtype, &[batch, &if swap { [b, a] } else { [a, b] }].concat())
        });
        check(&Op::Matmul { transposed }, &operands, "float", TOLERANCE);
    }
}

#[test]
fn matrices_of_any_size_and_layout_match_the_reference() {
    let rng = &mut Rng::with_seed(1);
    for rows in 1..=20 {
        for _ in 0..3 {
            let (dtype, batch) = (rng.pick(&[F32, F32, F16, BF16]), rng.pick(&[&[][..], &[2, 3]]));
            let sizes = [rows, rng.pick(&CHANNELS), rng.pick(&CHANNELS)];
            check_matmul(rng, dtype, batch, sizes);
        }
    }
}

#[test]
fn matrices_of_several_blocks_match_the_reference() {
    let rng = &mut Rng::with_seed(2);
    for sizes in [[1, 520, 600], [2, 390, 129], [400, 9, 257], [13, 1600, 33], [70, 128, 128]] {
        check_matmul(rng, F32, &[], sizes);
    }
    check_matmul(rng, F16, &[2], [9, 600, 70]);
}

#[test]
fn any_geometry_matches_the_reference() {
    let rng = &mut Rng::with_seed(3);
    for _ in 0..200 {
        random_layer(rng).check(rng, [F32; 3], "float");
    }
}

#[test]
fn halves_are_widened() {
    let rng = &mut Rng::with_seed(4);
    for _ in 0..60 {
        let half = rng.pick(&[F16, BF16]);
        let gradient = rng.pick(&[half, F32]);
        random_layer(rng).check(rng, [half, half, gradient], "float");
    }
}

/// Other families take some of these, so the kernel's name is left open.
#[test]
fn bits_are_widened_with_their_fill() {
    let rng = &mut Rng::with_seed(5);
    for _ in 0..90 {
        let dtypes =
            rng.pick(&[[Bit, F32, F32], [Bit, F16, F16], [BF16, Bit, BF16], [F32, F32, Bit]]);
        let mut layer = random_layer(rng);
        if dtypes[0] == Bit {
            layer.conv.fill = rng.pick(&[Fill::Zero, Fill::PlusOne, Fill::MinusOne]);
        }
        layer.check(rng, dtypes, "");
    }
}

#[test]
fn codes_are_widened_with_their_fill() {
    use DType::{I2, I4, I8, Ternary, U2, U4, U8};
    let rng = &mut Rng::with_seed(15);
    for code in [Ternary, I2, U2, I4, U4, I8, U8].repeat(12) {
        let mut layer = random_layer(rng);
        layer.check(rng, [F32, code, F32], "float");
        let codes = code.codes().unwrap();
        layer.conv.fill = Fill::of(rng.pick(&[*codes.start(), *codes.end()]) as i16);
        layer.check(rng, [code, F32, F32], "float");
    }
}

#[test]
fn a_few_rows_times_codes_have_the_bits_that_floats_give() {
    use DType::{I2, I4, I8, Ternary, U2, U4, U8};
    let rng = &mut Rng::with_seed(16);
    for code in [Ternary, I2, U2, I4, U4, I8, U8] {
        for layer in [
            Layer::new(&[], &[1, 600], 203, 1),
            Layer::new(&[], &[2, 37], 10, 1),
            Layer::same(3, 2, [1, 2, 3, 10], 2 * 71, 2),
        ] {
            let op = Op::Conv { conv: layer.conv, epilogue: None };
            let [x, codes, _] = layer.operands(rng, [F32, code, F32]);
            let floats = Data::new(F32, &codes.ty.shape, &codes.values());
            let [narrow, wide] =
                [codes, floats].map(|w| [Data::new(F32, &x.ty.shape, &x.values()), w]);
            for cpu in Cpu::all() {
                let [(name, got), (_, want)] = [&narrow, &wide].map(|it| run(cpu, &op, it, true));
                assert_matches(&got, &want, 0.0, &|| format!("{name}, {code}, {op:?}"));
            }
        }
    }
}

#[test]
fn layers_of_several_blocks_match_the_reference() {
    let rng = &mut Rng::with_seed(6);
    for layer in [
        Layer::same(3, 2, [2, 70, 66, 3], 16, 1),
        Layer::same(7, 2, [1, 30, 30, 3], 64, 1),
        Layer::same(3, 1, [5, 28, 28, 1], 32, 1),
        Layer::same(3, 1, [3, 14, 14, 48], 33, 1),
        Layer::same(3, 2, [1, 5, 5, 129], 257, 1),
        Layer::same(1, 2, [2, 9, 9, 400], 48, 1),
        Layer::same(3, 1, [1, 6, 6, 150], 300, 3),
        Layer::new(
            &[Axis { size: 3, before: 2, after: 1, ..Axis::UNIT }; 3],
            &[2, 5, 6, 7, 16],
            8,
            1,
        ),
        Layer::same(21, 1, [1, 21, 4, 2], 3, 1),
        Layer::new(&[Axis { size: 3, before: 2, ..Axis::UNIT }], &[2, 2500, 4], 8, 1),
    ] {
        layer.check(rng, [F32; 3], "float");
    }
    for layer in [
        Layer::same(3, 2, [2, 60, 60, 16], 16, 16),
        Layer::same(3, 1, [2, 40, 40, 32], 32, 32),
        Layer::same(3, 1, [2, 14, 14, 257], 257, 257),
        Layer::same(3, 2, [1, 12, 12, 129], 387, 129),
        Layer::same(15, 1, [1, 5, 6, 36], 24, 12),
        Layer::same(5, 1, [3, 20, 4, 64], 64, 64),
    ] {
        layer.check(rng, [F32; 3], "float depthwise");
    }
}

#[test]
fn few_columns_or_rows_take_dot_products() {
    let rng = &mut Rng::with_seed(12);
    for (layer, dtype) in [
        (Layer::new(&[], &[40, 30], 1, 1), F32),
        (Layer::new(&[], &[1, 2100], 2, 1), F32),
        (Layer::same(3, 1, [2, 20, 20, 32], 2, 1), F32),
        (Layer::same(3, 2, [1, 9, 9, 400], 2, 2), BF16),
        (Layer::same(11, 1, [1, 6, 6, 40], 1, 1), F16),
    ] {
        let [x, weights, _] = layer.operands(rng, [dtype; 3]);
        check(
            &Op::Conv { conv: layer.conv, epilogue: None },
            &[x, weights],
            "float dot",
            TOLERANCE,
        );
    }
    for layer in [
        Layer::same(3, 2, [1, 40, 41, 1], 32, 1),
        Layer::new(&[], &[3, 100], 1616, 1),
        Layer::new(&[], &[1, 77], 70, 1),
    ] {
        let ([_, weights, dy], Layer { conv, input, .. }) = (layer.operands(rng, [F32; 3]), layer);
        check(&Op::ConvInputGrad { conv, input }, &[dy, weights], "float dot", TOLERANCE);
    }
}

#[test]
fn huge_strides_and_dilations_take_little_scratch() {
    let far = 1 << 13;
    let axis = Axis { size: 3, stride: far, dilation: far, before: 2 * far, after: 2 * far };
    let layer = Layer::new(&[axis; 2], &[1, 3, 2, 4], 5, 1);
    layer.check(&mut Rng::with_seed(7), [F32; 3], "float");
    let types = [&layer.input[..], &[3, 3, 4, 5]].map(|dims| Type::new(F32, dims).unwrap());
    let op = Op::Conv { conv: layer.conv, epilogue: None };
    assert!(Kernel::new(Cpu::best(), &op, &types, &[]).unwrap().scratch_bytes() < 1 << 16);
}

#[test]
fn a_fused_epilogue_sees_the_same_sums() {
    let rng = &mut Rng::with_seed(8);
    let large =
        [Layer::same(3, 1, [2, 24, 24, 4], 300, 2), Layer::same(3, 1, [1, 30, 30, 70], 70, 70)];
    let layers: Vec<_> = (0..40).map(|_| random_layer(rng)).chain(large).collect();
    let instructions = vec![Instruction::Binary(Binary::Add, 0, 1), Instruction::Cast(Bit, 2)];
    let program =
        Program { inputs: 2, instructions, outputs: vec![Output::Store(2), Output::Store(3)] };
    for layer in layers {
        let [x, weights, residual] = layer.operands(rng, [F32; 3]);
        let (conv, shape, operands) = (layer.conv, residual.ty.shape, [x, weights, residual]);
        for cpu in Cpu::all() {
            let (_, mut sums) = run(cpu, &Op::Conv { conv, epilogue: None }, &operands[..2], false);
            sums.push(Data::new(F32, &shape, &operands[2].values()));
            let (_, want) = run(cpu, &Op::Map { shape, program: program.clone() }, &sums, false);
            let fused = Op::Conv { conv, epilogue: Some(program.clone()) };
            let (name, got) = run(cpu.with_threads(3), &fused, &operands, true);
            assert_matches(&got, &want, 0.0, &|| format!("{name}, {fused:?} {shape}"));
        }
    }
}

#[test]
fn a_row_does_not_depend_on_the_batch() {
    let rng = &mut Rng::with_seed(9);
    for layer in [
        Layer::new(&[], &[29, 700], 136, 1),
        Layer::same(3, 1, [9, 4, 4, 65], 33, 1),
        Layer::same(3, 2, [40, 9, 9, 32], 32, 32),
    ] {
        let [x, weights, _] = layer.operands(rng, [F32; 3]);
        let (op, one) =
            (Op::Conv { conv: layer.conv, epilogue: None }, layer.input.with(0, 1).unwrap());
        let first = Data::new(F32, &one, &x.values()[..one.elements()]);
        let alone = [first, Data::new(F32, &weights.ty.shape, &weights.values())];
        let batch = [x, weights];
        for cpu in Cpu::all() {
            let [alone, batch] = [&alone, &batch].map(|operands| run(cpu, &op, operands, false).1);
            assert!(batch[0].bytes.starts_with(&alone[0].bytes), "{cpu:?} {op:?}");
        }
    }
}

#[test]
fn a_nan_reaches_only_the_sums_that_hold_it() {
    let rng = &mut Rng::with_seed(10);
    for _ in 0..30 {
        let layer = random_layer(rng);
        let [mut x, weights, mut dy] = layer.operands(rng, [F32; 3]);
        for data in [&mut x, &mut dy] {
            let index = rng.usize(0..data.ty.shape.elements());
            data.bytes.as_chunks_mut().0[index] = f32::NAN.to_ne_bytes();
        }
        let Layer { conv, input, .. } = layer;
        let forward = [x, weights];
        check(&Op::Conv { conv, epilogue: None }, &forward, "float", TOLERANCE);
        let [_, weights] = forward;
        check(&Op::ConvInputGrad { conv, input }, &[dy, weights], "float", TOLERANCE);
    }
}

#[test]
fn long_sums_of_ones_are_exact() {
    let ones = |dims: &[usize]| Data::from_fn(F32, dims, || 1.0);
    let dense = Op::Conv { conv: Conv::DENSE, epilogue: None };
    let sums = check(&dense, &[ones(&[1, 65_600]), ones(&[65_600, 2])], "float", 0.0);
    assert_eq!(sums[0].values(), [65_600.0; 2]);
    let gradient = Op::ConvWeightGrad(Conv::DENSE);
    let sums = check(&gradient, &[ones(&[65_600, 3]), ones(&[65_600, 2])], "float", 0.0);
    assert_eq!(sums[0].values(), [65_600.0; 6]);
}

#[test]
fn doubles_match_the_reference_and_have_the_same_bits_on_every_instruction_set() {
    let rng = &mut Rng::with_seed(11);
    let large = [Layer::same(3, 2, [2, 21, 20, 34], 6, 2), Layer::new(&[], &[200, 260], 270, 1)];
    for layer in (0..80).map(|_| random_layer(rng)).chain(large).collect::<Vec<_>>() {
        let (Layer { conv, input, .. }, [x, weights, dy]) = (layer, layer.operands(rng, [F64; 3]));
        let forward = [x, weights];
        check(&Op::Conv { conv, epilogue: None }, &forward, "f64 product", 0.0);
        let [x, weights] = forward;
        // The reference adds each tap's terms apart.
        let (op, backward) = (Op::ConvInputGrad { conv, input }, [dy, weights]);
        check(&op, &backward, "f64 product", 1e-14);
        let [best, portable] = [Cpu::best(), Cpu::named("portable").unwrap()]
            .map(|cpu| run(cpu, &op, &backward, false));
        assert_matches(&best.1, &portable.1, 0.0, &|| format!("{op:?}"));
        let [dy, _] = backward;
        check(&Op::ConvWeightGrad(conv), &[x, dy], "f64 product", 0.0);
    }
    for transposed in [[false, false], [false, true], [true, false], [true, true]] {
        let operands =
            [(transposed[0], [197, 130]), (transposed[1], [130, 19])].map(|(swap, [a, b])| {
                Data::random(rng, F64, &if swap { [2, b, a] } else { [2, a, b] })
            });
        check(&Op::Matmul { transposed }, &operands, "f64 product", 0.0);
    }
}
