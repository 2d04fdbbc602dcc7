//! A compact runner reads weights of every width in the file, and takes next to no heap for them.

use bitgrad_ir::{
    Axis, Conv, DType, Enumeration, Fill, Instruction, Op, Program, Repr, Shape, Window,
};
use bitgrad_runtime::internal::{Encoding, encode};
use bitgrad_runtime::{ErrorKind, Limits, Model};

use crate::support::{Draft, tag};

/// What a model of one layer may hold beside its activations: its description, its plan, scratch.
const OVERHEAD: usize = 12 << 10;

const CODES: [DType; 8] = {
    use DType::*;
    [Bit, Ternary, I2, U2, I4, U4, I8, U8]
};

/// A dtype, and the values of its palette if it has one.
type Form = (DType, &'static [i32]);

fn forms() -> impl Iterator<Item = Form> {
    let palettes: [Form; 3] = [
        (DType::F32, &[1, -1, 0]),
        (DType::F32, &[-7, -5, -3, -1, 1, 3, 5]),
        (DType::I4, &[-4, -3, -2, -1, 0, 1, 2, 3]),
    ];
    CODES.into_iter().chain([DType::F32]).map(|dtype| (dtype, &[][..])).chain(palettes)
}

/// Small enough that sums of floats are exact too.
fn draw(dtype: DType, rng: &mut fastrand::Rng) -> i32 {
    match dtype.codes() {
        _ if dtype == DType::Bit => 1 - 2 * rng.i32(0..2),
        Some(codes) => rng.i32(codes),
        None => rng.i32(-9..=9),
    }
}

/// Stores random weights as `docs/formats.md` says, and returns their values.
fn store(draft: &mut Draft, (dtype, palette): Form, shape: &[usize]) -> Vec<i32> {
    let mut rng = fastrand::Rng::with_seed(1);
    let raw = |x: i32| if dtype.is_float() { (x as f32).to_bits() } else { dtype.encode(x) };
    let encoding =
        if palette.is_empty() { Encoding::Plain } else { Encoding::Palette(palette.len()) };
    let entry = |&x: &i32| raw(x).to_le_bytes().into_iter().take(dtype.bits().div_ceil(8));
    let mut bytes: Vec<u8> = palette.iter().flat_map(entry).collect();
    let (mut values, mut pending, mut count) = (Vec::new(), 0u64, 0);
    for _ in 0..shape.iter().product() {
        let position = rng.usize(..palette.len().max(1));
        let value = palette.get(position).copied().unwrap_or_else(|| draw(dtype, &mut rng));
        let field = if palette.is_empty() { raw(value) } else { position as u32 };
        values.push(value);
        (pending, count) = (pending | u64::from(field) << count, count + encoding.bits(dtype));
        while count >= 8 {
            bytes.push(pending as u8);
            (pending, count) = (pending >> 8, count - 8);
        }
    }
    bytes.extend((count > 0).then_some(pending as u8));
    draft.constant(dtype, shape, &bytes);
    draft.description.constants.last_mut().unwrap().encoding = encoding;
    values
}

fn push(draft: &mut Draft, op: &Op, operands: &[usize]) -> usize {
    let (tag, attributes) = encode(op).unwrap();
    draft.op(tag, &attributes, operands)
}

fn cast(draft: &mut Draft, x: usize, dtype: DType) -> usize {
    draft.op(tag::CAST, &[Repr::of(dtype).code()], &[x])
}

/// The outputs of a compact runner, and the most heap that loading and running it took.
fn run(draft: &Draft, input: &[f32]) -> (Vec<f32>, usize) {
    let file = draft.file();
    let aligned: &mut [u8] = bytemuck::cast_slice_mut(vec![0u32; file.len().div_ceil(4)].leak());
    aligned[..file.len()].copy_from_slice(&file);
    let file: &'static [u8] = &aligned[..file.len()];
    let mut outputs = vec![0.0; Model::from_static(file).unwrap().outputs()[0].size()];
    let heap = allocation_counter::measure(|| {
        let mut runner = Model::from_static(file).unwrap().compact_runner(1).unwrap();
        outputs.copy_from_slice(runner.run(input).unwrap());
    });
    (outputs, heap.bytes_max as usize)
}

fn dense(input: DType, form: Form, [inputs, outputs]: [usize; 2]) -> (Draft, Vec<i32>) {
    let mut draft = Draft::new(&[inputs]);
    let weights = store(&mut draft, form, &[inputs, outputs]);
    let x = cast(&mut draft, 0, input);
    let sums = push(&mut draft, &Op::Conv { conv: Conv::DENSE, epilogue: None }, &[x, 1]);
    cast(&mut draft, sums, DType::F32);
    (draft, weights)
}

fn check_dense(input: DType, form: Form, sizes @ [inputs, outputs]: [usize; 2]) {
    let (draft, weights) = dense(input, form, sizes);
    let mut rng = fastrand::Rng::with_seed(2);
    let x: Vec<i32> = (0..inputs).map(|_| draw(input, &mut rng)).collect();
    let (got, heap) = run(&draft, &x.iter().map(|&x| x as f32).collect::<Vec<_>>());
    let sum =
        |column: usize| (0..inputs).map(|k| x[k] * weights[k * outputs + column]).sum::<i32>();
    let wanted: Vec<f32> = (0..outputs).map(|column| sum(column) as f32).collect();
    assert_eq!(got, wanted, "{input} by {form:?}, {sizes:?}");
    assert!(heap <= OVERHEAD + 4 * (inputs + outputs), "{input} by {form:?}, {sizes:?}: {heap}");
}

#[test]
fn every_pair_of_widths_gives_its_sums_at_any_channel_count() {
    for input in CODES.into_iter().chain([DType::F32]) {
        for form in forms() {
            for sizes in [[1, 1], [7, 3], [33, 10], [64, 32], [19, 33], [9, 70]] {
                check_dense(input, form, sizes);
            }
        }
    }
}

#[test]
fn the_heap_does_not_follow_the_weights() {
    check_dense(DType::F32, (DType::Bit, &[]), [128, 32]);
    check_dense(DType::Ternary, (DType::Ternary, &[]), [784, 256]);
    for form in forms() {
        check_dense(DType::F32, form, [784, 250]);
    }
    check_dense(DType::Bit, (DType::Bit, &[]), [784, 250]);
}

#[test]
fn convolutions_of_every_kind_read_encoded_weights_as_a_runner_reads_them_expanded() {
    let axis = Axis { size: 3, stride: 2, before: 1, after: 1, ..Axis::UNIT };
    let window = Window::new(&[axis; 2]).unwrap();
    let kinds = [(1, 35, false), (3, 39, false), (6, 6, false), (6, 42, false), (2, 14, true)];
    for (form, input) in forms().zip([DType::Bit, DType::F32, DType::U2].into_iter().cycle()) {
        for (groups, outputs, is_transposed) in kinds {
            let fill = if input.is_float() || is_transposed { Fill::Zero } else { Fill::PlusOne };
            let conv = Conv { window, groups, fill };
            let sample = if is_transposed { [5, 4, outputs] } else { [9, 7, 6] };
            let mut draft = Draft::new(&sample);
            store(&mut draft, form, &[3, 3, 6 / groups, outputs]);
            let x = cast(&mut draft, 0, input);
            let op = match is_transposed {
                true => Op::ConvInputGrad { conv, input: Shape::new(&[1, 9, 7, 6]).unwrap() },
                false => Op::Conv { conv, epilogue: None },
            };
            let sums = push(&mut draft, &op, &[x, 1]);
            cast(&mut draft, sums, DType::F32);
            let mut rng = fastrand::Rng::with_seed(3);
            let x: Vec<f32> =
                (0..sample.iter().product()).map(|_| draw(input, &mut rng) as f32).collect();
            let (got, heap) = run(&draft, &x);
            let mut runner = Model::from_bytes(&draft.file()).unwrap().runner(1).unwrap();
            assert_eq!(got, runner.run(&x).unwrap(), "{input} by {form:?}, {op:?}");
            assert!(heap <= OVERHEAD + 4 * (x.len() + 2 * got.len()), "{form:?}, {op:?}: {heap}");
        }
    }
}

#[test]
fn weights_that_another_op_reads_too_are_expanded() {
    let mut draft = Draft::new(&[5]);
    let weights = store(&mut draft, (DType::F32, &[1, -1, 0]), &[5, 5]);
    let conv = Op::Conv { conv: Conv::DENSE, epilogue: None };
    let program = Program::single(Instruction::Unary(bitgrad_ir::Unary::Abs, 0));
    let magnitudes =
        push(&mut draft, &Op::Map { shape: Shape::new(&[5, 5]).unwrap(), program }, &[1]);
    let hidden = push(&mut draft, &conv, &[0, 1]);
    push(&mut draft, &conv, &[hidden, magnitudes]);
    let sum =
        |column: usize| (0..5).map(|k| weights[k] * weights[5 * k + column].abs()).sum::<i32>();
    let wanted: Vec<f32> = (0..5).map(|column| sum(column) as f32).collect();
    assert_eq!(run(&draft, &[1.0, 0.0, 0.0, 0.0, 0.0]).0, wanted);
}

#[test]
fn a_nan_is_followed_through_encoded_weights() {
    let (mut draft, _) = dense(DType::F32, (DType::F32, &[1, -1, 0]), [3, 5]);
    let sums = draft.description.outputs[0].1;
    let signs = cast(&mut draft, sums, DType::Bit);
    cast(&mut draft, signs, DType::F32);
    let mut runner = Model::from_bytes(&draft.file()).unwrap().compact_runner(1).unwrap();
    assert_eq!(runner.run(&[1.0, f32::NAN, 2.0]).unwrap_err().kind(), ErrorKind::NonFinite);
    assert!(runner.run(&[1.0, 1e30, 2.0]).is_ok());
}

#[test]
fn a_memory_limit_counts_no_weights_that_stay_in_the_file() {
    let (draft, _) = dense(DType::F32, (DType::F32, &[1, -1, 0]), [784, 250]);
    let model = Model::from_bytes_within(&draft.file(), Limits::default().max_memory(16 << 10));
    let model = model.unwrap();
    assert!(model.compact_runner(1).is_ok());
    assert!(model.runner(1).unwrap_err().to_string().contains("max_memory"));
}

/// `.ci/steps/22-features.sh` runs this.
#[cfg(not(feature = "integer"))]
#[test]
fn without_the_integer_feature_only_a_compact_runner_multiplies_integers() {
    let (draft, _) = dense(DType::U8, (DType::I8, &[]), [8, 8]);
    let error = Model::from_bytes(&draft.file()).unwrap().runner(1).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("the `integer` feature"), "{error}");
    check_dense(DType::U8, (DType::I8, &[]), [8, 8]);
}
