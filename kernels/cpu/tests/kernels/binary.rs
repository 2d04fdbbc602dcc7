//! Products of bits with bits.

use std::collections::BTreeSet;

use bitgrad_cpu::{Cpu, Extension, Isa, Kernel};
use bitgrad_ir::DType::{Bit, F32};
use bitgrad_ir::{Axis, Binary, Conv, Fill, Instruction, Op, Output, Program, Shape, Type, Window};
use fastrand::Rng;

use crate::codes::random_window;
use crate::support::{Data, Pick, check, cpus};

const CHANNELS: &[usize] = &[1, 3, 31, 32, 33, 48, 64, 65, 96, 129, 257];
const FILLS: &[Fill] = &[Fill::Zero, Fill::PlusOne, Fill::MinusOne];

/// A convolution, with the shapes of its input, its weights and its result.
#[derive(Clone, Copy)]
struct Case {
    conv: Conv,
    input: Shape,
    weights: Shape,
    output: Shape,
}

impl Case {
    fn new(conv: Conv, input: &[usize], outputs: usize) -> Self {
        let input = Shape::new(input).unwrap();
        let weights = conv.weights(input.columns(), outputs).unwrap();
        Self { conv, input, weights, output: conv.output(&input, &weights).unwrap() }
    }

    fn same_3x3(input: [usize; 4], outputs: usize, groups: usize, fill: Fill) -> Self {
        let axis = Axis { size: 3, before: 1, after: 1, ..Axis::UNIT };
        Self::new(Conv { window: Window::new(&[axis; 2]).unwrap(), groups, fill }, &input, outputs)
    }

    /// Any rank, stride, dilation, padding and fill, around these channels of each group.
    fn random(rng: &mut Rng, groups: usize, inputs: usize, outputs: usize) -> Self {
        loop {
            let (window, input) = random_window(rng, groups * inputs);
            let conv = Conv { window, groups, fill: rng.pick(FILLS) };
            let case = Self::new(conv, &input, groups * outputs);
            let macs = conv.dims(&case.input, &case.output).macs();
            if macs < 2_000_000 && case.input.elements().max(case.output.elements()) < 20_000 {
                return case;
            }
        }
    }

    fn kernel_name(&self, cpu: Cpu) -> &'static str {
        let operands = [self.input, self.weights].map(|shape| Type { dtype: Bit, shape });
        Kernel::new(cpu, &Op::Conv { conv: self.conv, epilogue: None }, &operands, &[])
            .unwrap()
            .name()
    }

    /// The shuffles with which the processor runs it bit-sliced, under any subset of extensions.
    fn bit_sliced_by(&self) -> BTreeSet<&'static str> {
        let names = cpus().into_iter().map(|cpu| self.kernel_name(cpu));
        names.filter_map(|name| name.strip_prefix("avx512 packed bit-sliced ")).collect()
    }

    fn forward(&self, x: Data, weights: Data) -> Vec<f64> {
        check(&Op::Conv { conv: self.conv, epilogue: None }, &[x, weights], "packed", 0.0)[0]
            .values()
    }

    fn check_forward(&self, rng: &mut Rng) {
        self.forward(Data::random(rng, Bit, &self.input), Data::random(rng, Bit, &self.weights));
    }

    fn check_transposed(&self, rng: &mut Rng) {
        let operands = [self.output, self.weights].map(|shape| Data::random(rng, Bit, &shape));
        check(&Op::ConvInputGrad { conv: self.conv, input: self.input }, &operands, "packed", 0.0);
    }

    /// `y = sums * scale + residual`, and the sign of `y`.
    fn check_with_epilogue(&self, rng: &mut Rng) {
        let program = Program {
            inputs: 3,
            instructions: vec![
                Instruction::Binary(Binary::Mul, 0, 1),
                Instruction::Binary(Binary::Add, 3, 2),
                Instruction::Cast(Bit, 4),
            ],
            outputs: vec![Output::Store(4), Output::Store(5)],
        };
        let operands = [
            Data::random(rng, Bit, &self.input),
            Data::random(rng, Bit, &self.weights),
            Data::random(rng, F32, &[self.output.columns()]),
            Data::random(rng, F32, &self.output),
        ];
        check(&Op::Conv { conv: self.conv, epilogue: Some(program) }, &operands, "packed", 0.0);
    }
}

fn full(dims: &[usize], value: f64) -> Data {
    Data::from_fn(Bit, dims, || value)
}

fn ungrouped(rng: &mut Rng) -> Case {
    let (inputs, outputs) = (rng.pick(CHANNELS), rng.pick(CHANNELS));
    Case::random(rng, 1, inputs, outputs)
}

fn grouped(rng: &mut Rng) -> Case {
    let (groups, sizes): (_, &[usize]) = match rng.usize(0..=2) {
        0 => (rng.usize(2..=5), &[1, 5, 9, 24, 32, 33, 64, 70]),
        1 => (rng.pick(&[2, 7, 20, 33]), &[1, 2, 3, 8, 9]),
        _ => (rng.pick(&CHANNELS[1..]), &[1]),
    };
    let (inputs, outputs) = (rng.pick(sizes), rng.pick(sizes));
    Case::random(rng, groups, inputs, outputs)
}

#[test]
fn every_geometry_matches_the_reference() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..100 {
        ungrouped(rng).check_forward(rng);
        grouped(rng).check_forward(rng);
    }
}

#[test]
fn every_transposed_geometry_matches_the_reference() {
    let rng = &mut Rng::with_seed(2);
    for _ in 0..80 {
        ungrouped(rng).check_transposed(rng);
        grouped(rng).check_transposed(rng);
    }
}

#[test]
fn epilogues_see_whole_words_of_columns() {
    let rng = &mut Rng::with_seed(3);
    for _ in 0..20 {
        ungrouped(rng).check_with_epilogue(rng);
        grouped(rng).check_with_epilogue(rng);
    }
}

#[test]
fn products_large_enough_for_threads_match_the_reference() {
    let rng = &mut Rng::with_seed(4);
    for case in [
        Case::same_3x3([1, 7, 7, 256], 257, 1, Fill::Zero),
        Case::same_3x3([3, 15, 15, 64], 64, 1, Fill::MinusOne),
        Case::same_3x3([1, 12, 12, 120], 330, 3, Fill::Zero),
        Case::same_3x3([1, 20, 20, 132], 132, 33, Fill::Zero),
        Case::new(Conv::DENSE, &[1, 3000], 1100),
    ] {
        case.check_with_epilogue(rng);
        case.check_transposed(rng);
    }
}

#[test]
fn windows_may_lie_far_outside_the_input() {
    let (rng, far) = (&mut Rng::with_seed(5), 1 << (usize::BITS / 2 - 2));
    for axis in [
        Axis { stride: far, before: far, after: far, ..Axis::UNIT },
        Axis { stride: far, before: far - 5, after: 9, ..Axis::UNIT },
        Axis { size: 3, dilation: far, before: far, after: far, ..Axis::UNIT },
    ] {
        for (&fill, channels) in FILLS.iter().zip([32, 5, 64]) {
            let conv = Conv { window: Window::new(&[axis; 3]).unwrap(), groups: 1, fill };
            let case = Case::new(conv, &[1, 2, 2, 2, channels], 3);
            case.check_forward(rng);
            case.check_transposed(rng);
        }
    }
}

/// Constant nibbles drive each counter to its limit, or leave it at zero, in every pairing.
#[test]
fn no_counter_overflows() {
    let sign = |nibble: usize, k: usize| if nibble >> (k % 4) & 1 == 1 { -1.0 } else { 1.0 };
    let nibbles = [0, 15, 15, 0, 15, 15, 1, 14, 7];
    for depth in [28, 32, 504, 532, 992, 1024, 1512] {
        let x = nibbles.iter().flat_map(|&nibble| (0..depth).map(move |k| sign(nibble, k)));
        let weights = (0..depth).flat_map(|k| (0..48).map(move |n| sign(n / 32 * n % 16, k)));
        let x = Data::new(Bit, &[9, depth], &x.collect::<Vec<_>>());
        let weights = Data::new(Bit, &[depth, 48], &weights.collect::<Vec<_>>());
        let sums = Case::new(Conv::DENSE, &[9, depth], 48).forward(x, weights);
        assert_eq!([sums[0], sums[48]], [depth as f64, -(depth as f64)]);
    }
}

#[test]
fn the_deepest_sums_are_exact() {
    for depth in [65_532, 65_600, 140_001] {
        let signs = [vec![-1.0; depth], vec![1.0; depth]].concat();
        let (x, weights) = (Data::new(Bit, &[2, depth], &signs), full(&[depth, 1], 1.0));
        let sums = Case::new(Conv::DENSE, &[2, depth], 1).forward(x, weights);
        assert_eq!(sums, [-(depth as f64), depth as f64]);
    }
    let window = Window::new(&[Axis { size: 600, ..Axis::UNIT }]).unwrap();
    let depthwise = Case::new(Conv { window, groups: 2, fill: Fill::Zero }, &[1, 600, 2], 2);
    let sums = depthwise.forward(full(&depthwise.input, -1.0), full(&depthwise.weights, 1.0));
    assert_eq!(sums, [-600.0; 2]);
}

#[test]
fn sums_worked_out_by_hand() {
    let weights = Data::new(Bit, &[48, 1], &[vec![1.0; 30], vec![-1.0; 18]].concat());
    assert_eq!(Case::new(Conv::DENSE, &[1, 48], 1).forward(full(&[1, 48], 1.0), weights), [12.0]);

    let ones = |case: Case| case.forward(full(&case.input, 1.0), full(&case.weights, 1.0));
    let square = |fill| ones(Case::same_3x3([1, 3, 3, 1], 1, 1, fill));
    assert_eq!(square(Fill::Zero), [4.0, 6.0, 4.0, 6.0, 9.0, 6.0, 4.0, 6.0, 4.0]);
    assert_eq!(square(Fill::PlusOne), [9.0; 9]);
    assert_eq!(square(Fill::MinusOne), [-1.0, 3.0, -1.0, 3.0, 9.0, 3.0, -1.0, 3.0, -1.0]);
    assert_eq!(ones(Case::new(Conv { groups: 2, ..Conv::DENSE }, &[1, 64], 2)), [32.0; 2]);

    let window = Window::new(&[Axis { size: 3, stride: 2, ..Axis::UNIT }]).unwrap();
    let Case { conv, input, .. } = Case::new(Conv { window, ..Conv::DENSE }, &[1, 5, 1], 1);
    let operands =
        [Data::new(Bit, &[1, 2, 1], &[1.0, -1.0]), Data::new(Bit, &[3, 1, 1], &[1.0, 1.0, -1.0])];
    let result = check(&Op::ConvInputGrad { conv, input }, &operands, "packed", 0.0);
    assert_eq!(result[0].values(), [1.0, 1.0, -2.0, -1.0, 1.0]);
}

/// The shuffles that this processor has for the bit-sliced convolution.
fn shuffles() -> BTreeSet<&'static str> {
    let own = |cpu: Cpu| {
        ["vpshufb", "vpermb"].into_iter().take(1 + usize::from(cpu.has(Extension::Vbmi)))
    };
    Cpu::new(Isa::Avx512).into_iter().flat_map(own).collect()
}

#[test]
fn bit_sliced_convolutions_match_the_reference() {
    let (rng, mut sliced) = (&mut Rng::with_seed(6), 0);
    for round in 0..60 {
        let mut axis = |sizes: &[usize]| Axis {
            size: rng.pick(sizes),
            stride: rng.pick(&[1, 1, 1, 2]),
            dilation: rng.pick(&[1, 1, 1, 2]),
            before: rng.usize(0..=3),
            after: rng.usize(0..=3),
        };
        let axes = [axis(&[1, 2, 3, 3, 5]), axis(&[2, 3, 3, 4])];
        let conv = Conv { window: Window::new(&axes).unwrap(), groups: 1, fill: rng.pick(FILLS) };
        // Lines that are long enough to be cut, or several images.
        let (batch, width) = if round % 6 == 0 {
            (1, rng.usize(60..=130))
        } else {
            (rng.usize(1..=3), rng.usize(7..=15))
        };
        let input = [
            batch,
            axes[0].span() + rng.usize(0..=600 / batch / width / 3),
            width,
            rng.pick(&CHANNELS[2..]),
        ];
        let case = Case::new(conv, &input, rng.pick(&[33, 64, 70, 129]));
        sliced += usize::from(case.bit_sliced_by() == shuffles());
        if round % 3 == 0 { case.check_with_epilogue(rng) } else { case.check_forward(rng) }
    }
    assert!(sliced >= 40, "only {sliced} cases reached the kernel");
}

/// Opposite signs make every table answer 3, or 2 with `vpshufb`.
#[test]
fn bit_sliced_counters_reach_their_limits() {
    // The first fills a pass with 255 lookups, and the last the 16 bits of a sum.
    for (taps, channels) in [(1, 1530), (1, 1020), (3, 8192), (7, 4681)] {
        let window = Window::new(&[Axis { size: taps, ..Axis::UNIT }]).unwrap();
        let case = Case::new(Conv { window, ..Conv::DENSE }, &[1, 15 + taps, channels], 128);
        assert_eq!(case.bit_sliced_by(), shuffles());
        for (x, weight) in [(1.0, -1.0), (-1.0, 1.0), (-1.0, -1.0)] {
            let sums = case.forward(full(&case.input, x), full(&case.weights, weight));
            assert_eq!(sums, [x * weight * (taps * channels) as f64; 16 * 128]);
        }
    }
}

/// Whether a processor with AVX2 runs it by the Method of Four Russians. True of any other.
fn is_for_four_russians(case: &Case) -> bool {
    Cpu::new(Isa::Avx2).is_none_or(|cpu| case.kernel_name(cpu) == "avx2 packed four Russians")
}

#[test]
fn products_of_many_rows_match_the_reference() {
    let (rng, mut reached) = (&mut Rng::with_seed(7), 0);
    for round in 0..40 {
        let mut axis = |sizes: &[usize]| Axis {
            size: rng.pick(sizes),
            stride: rng.pick(&[1, 1, 1, 2]),
            dilation: rng.pick(&[1, 1, 2]),
            before: rng.usize(0..=3),
            after: rng.usize(0..=3),
        };
        let axes = [axis(&[1, 2, 3, 3, 4]), axis(&[2, 3, 3, 3])];
        let conv = Conv { window: Window::new(&axes).unwrap(), groups: 1, fill: rng.pick(FILLS) };
        // Three taps of 32 or 64 channels are whole blocks, which windows share. Tasks then start
        // inside an image, or hold many.
        let (batch, side) = [(1, 41), (3, 15), (11, 7)][round % 3];
        let [height, width] = axes.map(|axis| axis.stride * side + axis.span() / 2);
        let input = [batch, height, width, rng.pick(&[32, 32, 64, 31, 48, 65])];
        let case = Case::new(conv, &input, rng.pick(&[33, 64, 64, 70, 128]));
        reached += usize::from(is_for_four_russians(&case));
        if round % 4 == 0 { case.check_with_epilogue(rng) } else { case.check_forward(rng) }
    }
    assert!(reached >= 28, "only {reached} cases reached the kernel");
}

#[test]
fn planes_of_a_volume_share_no_lines() {
    let (rng, axis) = (&mut Rng::with_seed(8), Axis { size: 3, before: 1, after: 1, ..Axis::UNIT });
    for size in [1, 2] {
        let window = Window::new(&[Axis { size, ..axis }, axis, axis]).unwrap();
        let case = Case::new(Conv { window, groups: 1, fill: Fill::Zero }, &[2, 3, 7, 9, 32], 64);
        assert!(is_for_four_russians(&case));
        case.check_forward(rng);
    }
}

/// Every step of a row or a column has the same six bits, so each pairing fills its counters as far
/// as it can.
#[test]
fn four_russians_counters_reach_their_limits() {
    let sign = |step: usize, k: usize| if step >> (k % 6) & 1 == 1 { -1.0 } else { 1.0 };
    for depth in [480, 576, 960] {
        let x = (0..512).flat_map(|row| (0..depth).map(move |k| sign(row, k)));
        let weights = (0..depth).flat_map(|k| (0..64).map(move |column| sign(column, k)));
        let x = Data::new(Bit, &[512, depth], &x.collect::<Vec<_>>());
        let weights = Data::new(Bit, &[depth, 64], &weights.collect::<Vec<_>>());
        let case = Case::new(Conv::DENSE, &[512, depth], 64);
        assert!(is_for_four_russians(&case));
        let sums = case.forward(x, weights);
        assert_eq!([sums[0], sums[63]], [depth as f64, -(depth as f64)]);
    }
}

#[test]
fn each_instruction_set_runs_its_own_kernels() {
    for cpu in cpus() {
        let has_popcount = cpu.isa() != Isa::Avx512 || cpu.has(Extension::Vpopcntdq);
        let method = match cpu.isa() {
            Isa::Reference => continue,
            Isa::Avx2 | Isa::Neon => "table",
            Isa::Avx512 if cpu.has(Extension::Vbmi) => "bit-sliced vpermb",
            Isa::Avx512 => "bit-sliced vpshufb",
            Isa::Portable | Isa::Simd128 => "popcount",
        };
        let (isa, input) = (cpu.isa().name(), [1, 7, 7, 512]);
        let name = |case: Case| case.kernel_name(cpu);
        assert_eq!(
            name(Case::same_3x3(input, 512, 1, Fill::Zero)),
            format!("{isa} packed {method}")
        );
        let isa = if has_popcount { isa } else { "avx2" };
        assert_eq!(name(Case::new(Conv::DENSE, &[1, 512], 1024)), format!("{isa} packed popcount"));
        assert!(name(Case::same_3x3(input, 512, 512, Fill::Zero)).ends_with("packed depthwise"));
    }
}

#[test]
fn a_name_withholds_extensions() {
    let skylake =
        Cpu::new(Isa::Avx512).map(|cpu| Extension::ALL.into_iter().fold(cpu, Cpu::without));
    assert_eq!(Cpu::named("avx512-vbmi-vpopcntdq-vnni-dotprod"), skylake);
    assert_eq!(Cpu::named("portable"), Cpu::new(Isa::Portable));
    assert_eq!(Cpu::named("portable-sse"), None);
}
