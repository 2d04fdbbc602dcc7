//! Floats times ±1, by lookup tables.

use bitgrad_cpu::{Cpu, Isa};
use bitgrad_ir::{
    Axis, Binary, Conv, DType, Fill, Instruction, Op, Output, Program, Shape, Window,
};
use fastrand::Rng;

use crate::support::{Data, Pick, assert_matches, check, run};

const FAMILY: &str = "float-binary table";
const TOLERANCE: f64 = 2e-6;
const FILLS: [Fill; 3] = [Fill::Zero, Fill::PlusOne, Fill::MinusOne];

struct Layer {
    conv: Conv,
    input: Shape,
    weights: Shape,
    output: Shape,
}

impl Layer {
    fn new(conv: Conv, input: &[usize], outputs: usize) -> Self {
        let input = Shape::new(input).unwrap();
        let weights = conv.weights(input.columns(), outputs).unwrap();
        Self { conv, input, weights, output: conv.output(&input, &weights).unwrap() }
    }

    fn same(size: usize, stride: usize, input: &[usize], outputs: usize) -> Self {
        let axis = |&len| Axis { size, stride, ..Axis::UNIT }.padded_same(len);
        let axes: Vec<Axis> = input[1..input.len() - 1].iter().map(axis).collect();
        Self::new(Conv { window: Window::new(&axes).unwrap(), ..Conv::DENSE }, input, outputs)
    }

    fn random(rng: &mut Rng) -> Self {
        loop {
            let rank = rng.usize(0..=3);
            let mut input = vec![rng.pick(&[1, 1, 2, 3, 16, 17, 35, 70])];
            let mut axes = Vec::new();
            for _ in 0..rank {
                let axis = Axis {
                    size: rng.usize(1..=4),
                    stride: rng.pick(&[1, 1, 2, 3]),
                    dilation: rng.pick(&[1, 1, 2, 3]),
                    before: rng.usize(0..=3),
                    after: rng.usize(0..=3),
                };
                let least = axis.span().saturating_sub(axis.before + axis.after).max(1);
                input.push(least + rng.usize(0..=[0, 80, 12, 4][rank]));
                axes.push(axis);
            }
            let groups = rng.pick(&[1, 1, 1, 2, 3]);
            let channels: &[usize] = if groups == 1 {
                &[16, 31, 32, 33, 35, 36, 48, 64, 65, 129, 257]
            } else {
                &[32, 64, 96]
            };
            input.push(groups * rng.pick(channels));
            let conv = Conv { window: Window::new(&axes).unwrap(), groups, fill: Fill::Zero };
            let layer = Self::new(conv, &input, groups * rng.pick(channels));
            let dims = conv.dims(&layer.input, &layer.output);
            let lines = dims.taps() * dims.in_channels.min(dims.out_channels) / groups;
            if lines >= 48 && dims.macs() < 6_000_000 {
                return layer;
            }
        }
    }

    fn forward(&self, rng: &mut Rng, dtype: DType) -> (Op, [Data; 2]) {
        let operands =
            [Data::random(rng, dtype, &self.input), Data::random(rng, DType::Bit, &self.weights)];
        (Op::Conv { conv: self.conv, epilogue: None }, operands)
    }

    fn input_grad(&self, rng: &mut Rng, dtype: DType) -> (Op, [Data; 2]) {
        let operands =
            [Data::random(rng, dtype, &self.output), Data::random(rng, DType::Bit, &self.weights)];
        (Op::ConvInputGrad { conv: self.conv, input: self.input }, operands)
    }

    fn weight_grad(&self, rng: &mut Rng, dtype: DType) -> (Op, [Data; 2]) {
        let operands =
            [Data::random(rng, DType::Bit, &self.input), Data::random(rng, dtype, &self.output)];
        (Op::ConvWeightGrad(Conv { fill: rng.pick(&FILLS), ..self.conv }), operands)
    }
}

type MakeCase = fn(&Layer, &mut Rng, DType) -> (Op, [Data; 2]);
const PRODUCTS: [MakeCase; 3] = [Layer::forward, Layer::input_grad, Layer::weight_grad];

fn fast_cpus() -> impl Iterator<Item = Cpu> {
    Cpu::all().filter(|cpu| cpu.isa() != Isa::Reference)
}

#[test]
fn any_geometry_matches_the_reference() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..80 {
        let layer = Layer::random(rng);
        for product in PRODUCTS {
            let dtype = rng.pick(&[DType::F32, DType::F32, DType::F16, DType::BF16]);
            let (op, operands) = product(&layer, rng, dtype);
            check(&op, &operands, FAMILY, TOLERANCE);
        }
    }
}

#[test]
fn layers_of_many_blocks_match_the_reference() {
    let rng = &mut Rng::with_seed(2);
    for layer in [
        Layer::same(3, 1, &[3, 41, 39, 16], 17),
        Layer::same(3, 2, &[16, 33, 31, 16], 16),
        Layer::same(2, 15, &[1, 40, 40, 16], 16),
        Layer::same(3, 1, &[1, 3, 3, 300], 530),
        Layer::new(Conv::DENSE, &[18, 7000], 50),
        Layer::new(Conv::DENSE, &[18, 50], 7000),
    ] {
        for product in PRODUCTS {
            let (op, operands) = product(&layer, rng, DType::F32);
            check(&op, &operands, FAMILY, TOLERANCE);
        }
    }
}

/// With a whole image in each lane, rows of sums are reused as the sources move on.
#[test]
fn tall_tiles_match_the_reference() {
    let rng = &mut Rng::with_seed(7);
    let axis = |size, stride, dilation| Axis { size, stride, dilation, before: 1, after: 2 };
    let cases: [(&[Axis], &[usize]); 5] = [
        (&[axis(3, 1, 2), axis(2, 1, 1)], &[16, 13, 3, 16]),
        (&[axis(4, 3, 1), axis(2, 2, 1)], &[16, 23, 5, 16]),
        (&[axis(2, 3, 1), axis(2, 1, 1)], &[32, 14, 2, 16]),
        (&[axis(3, 2, 1), axis(2, 1, 1), Axis::UNIT], &[16, 11, 4, 2, 16]),
        (&[axis(1, 2, 1), axis(3, 1, 1), Axis::UNIT], &[16, 5, 7, 2, 16]),
    ];
    for (axes, input) in cases {
        let layer =
            Layer::new(Conv { window: Window::new(axes).unwrap(), ..Conv::DENSE }, input, 16);
        for product in PRODUCTS {
            let (op, operands) = product(&layer, rng, DType::F32);
            check(&op, &operands, FAMILY, TOLERANCE);
        }
    }
}

#[test]
fn a_row_does_not_depend_on_the_batch() {
    let rng = &mut Rng::with_seed(3);
    let (op, [x, weights]) = Layer::same(3, 1, &[19, 9, 11, 70], 40).forward(rng, DType::F32);
    let first = Data::new(DType::F32, &[1, 9, 11, 70], &x.values()[..9 * 11 * 70]);
    let same_weights = Data::new(DType::Bit, &weights.ty.shape, &weights.values());
    let (batch, alone) = ([x, weights], [first, same_weights]);
    for cpu in fast_cpus() {
        let (batch, alone) = (run(cpu, &op, &batch, false).1, run(cpu, &op, &alone, false).1);
        assert!(batch[0].bytes.starts_with(&alone[0].bytes), "{cpu:?}");
    }
}

#[test]
fn a_fused_epilogue_equals_a_separate_map() {
    let rng = &mut Rng::with_seed(4);
    let program = Program {
        inputs: 2,
        instructions: vec![
            Instruction::Binary(Binary::Add, 0, 1),
            Instruction::Cast(DType::Bit, 2),
        ],
        outputs: vec![Output::Store(2), Output::Store(3)],
    };
    for layer in [Layer::same(3, 1, &[2, 9, 7, 20], 70), Layer::new(Conv::DENSE, &[21, 40], 300)] {
        let (bare, [x, weights]) = layer.forward(rng, DType::F32);
        let operands = [x, weights, Data::random(rng, DType::F32, &layer.output)];
        let fused = Op::Conv { conv: layer.conv, epilogue: Some(program.clone()) };
        let map = Op::Map { shape: layer.output, program: program.clone() };
        for cpu in fast_cpus() {
            let (_, mut inputs) = run(cpu, &bare, &operands[..2], false);
            inputs.push(Data::new(DType::F32, &layer.output, &operands[2].values()));
            let (name, got) = run(cpu, &fused, &operands, true);
            assert!(name.contains(FAMILY), "{name}");
            assert_matches(&got, &run(cpu, &map, &inputs, false).1, 0.0, &|| name.into());
        }
    }
}

#[test]
fn overflow_reaches_the_results_that_it_would_in_a_plain_product() {
    let rng = &mut Rng::with_seed(5);
    let layer = Layer::same(3, 1, &[2, 5, 6, 33], 65);
    for poison in [f64::INFINITY, f64::NEG_INFINITY, f64::NAN].repeat(4) {
        for product in PRODUCTS {
            let (op, mut operands) = product(&layer, rng, DType::F32);
            let floats = operands.iter_mut().find(|data| data.ty.dtype == DType::F32).unwrap();
            let mut values = floats.values();
            let index = rng.usize(0..values.len());
            values[index] = poison;
            *floats = Data::new(DType::F32, &floats.ty.shape, &values);
            let want = check(&op, &operands, FAMILY, TOLERANCE);
            assert!(want[0].values().iter().any(|value| !value.is_finite()));
        }
    }
}

#[test]
fn sums_of_ones_count_the_taps_inside() {
    let ones = |dtype, shape: &Shape| Data::from_fn(dtype, shape, || 1.0);
    let Layer { conv, input, weights, output } = Layer::same(3, 1, &[1, 3, 3, 48], 48);
    let expect = |op: Op, operands: [Data; 2], want: [f64; 9]| {
        let got = check(&op, &operands, FAMILY, 0.0)[0].values();
        for (got, want) in got.chunks(got.len() / 9).zip(want) {
            assert!(got.iter().all(|&got| got == want), "{op:?}: {got:?} is not {want}");
        }
    };
    let inside = [4.0, 6.0, 4.0, 6.0, 9.0, 6.0, 4.0, 6.0, 4.0];
    for op in [Op::Conv { conv, epilogue: None }, Op::ConvInputGrad { conv, input }] {
        expect(
            op,
            [ones(DType::F32, &input), ones(DType::Bit, &weights)],
            inside.map(|n| n * 48.0),
        );
    }
    for fill in FILLS {
        let operands = [ones(DType::Bit, &input), ones(DType::F32, &output)];
        let want = inside.map(|n| n + (9.0 - n) * f64::from(fill.value()));
        expect(Op::ConvWeightGrad(Conv { fill, ..conv }), operands, want);
    }
}

#[test]
fn a_transposed_convolution_overlaps_its_windows() {
    let window = Window::new(&[Axis { size: 3, stride: 2, ..Axis::UNIT }]).unwrap();
    let Layer { conv, input, weights, output } =
        Layer::new(Conv { window, ..Conv::DENSE }, &[1, 5, 16], 16);
    let repeat =
        |values: &[f64], times| values.iter().flat_map(|&x| vec![x; times]).collect::<Vec<_>>();
    let operands = [
        Data::new(DType::F32, &output, &repeat(&[1.0, -1.0], 16)),
        Data::new(DType::Bit, &weights, &repeat(&[1.0, 1.0, -1.0], 256)),
    ];
    let got = check(&Op::ConvInputGrad { conv, input }, &operands, FAMILY, 0.0);
    assert_eq!(got[0].values(), repeat(&[16.0, 16.0, -32.0, -16.0, 16.0], 16));
}

/// Portable always adds a K block in two sweeps, and the others in one where the cache allows.
#[test]
fn neither_instruction_set_nor_cache_changes_a_bit() {
    let rng = &mut Rng::with_seed(6);
    for product in PRODUCTS {
        let (op, operands) = product(&Layer::same(3, 1, &[3, 7, 9, 101], 119), rng, DType::F32);
        let (_, want) = run(Cpu::new(Isa::Portable).unwrap(), &op, &operands, false);
        for cpu in fast_cpus() {
            let (name, got) = run(cpu, &op, &operands, false);
            assert_matches(&got, &want, 0.0, &|| format!("{name}, {op:?}"));
        }
    }
}

/// As behind a pool whose windows leave the last row out.
#[test]
fn positions_that_are_zero_in_every_image_match_the_reference() {
    let rng = &mut Rng::with_seed(8);
    let layer = Layer::same(3, 1, &[16, 3, 3, 32], 128);
    let (op, [dy, weights]) = layer.input_grad(rng, DType::F32);
    let mut values = dy.values();
    values.chunks_mut(9 * 128).for_each(|image| image[6 * 128 - 64..].fill(0.0));
    // One lane of one term keeps its K block.
    *values.last_mut().unwrap() = 1.0;
    check(&op, &[Data::new(DType::F32, &layer.output, &values), weights], FAMILY, TOLERANCE);
}
