//! Seeded operands, and the checks that every kernel must pass.

use std::sync::LazyLock;

use bitgrad_cpu::{Buffer, Cpu, Extension, Isa, Kernel};
use bitgrad_ir::{ALIGNMENT, DType, Op, Type, WORD_BITS};
use fastrand::Rng;
use half::{bf16, f16};
use rayon::{ThreadPool, ThreadPoolBuilder};

pub trait Pick {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T;
}

impl Pick for Rng {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *self.choice(choices).unwrap()
    }
}

/// An operand or a result. Its encoding is written here a second time, to check the kernels' own.
#[derive(Debug)]
pub struct Data {
    pub ty: Type,
    pub bytes: Buffer,
}

impl Data {
    /// The values are in row-major order, and are rounded to the type.
    pub fn new(dtype: DType, dims: &[usize], values: &[f64]) -> Self {
        let ty = Type::new(dtype, dims).unwrap();
        assert_eq!(values.len(), ty.shape.elements());
        let mut bytes = Vec::new();
        for row in values.chunks(ty.shape.columns().max(1)) {
            for chunk in row.chunks(if ty.is_packed() { WORD_BITS / dtype.bits() } else { 1 }) {
                let x = chunk[0];
                let word = |is_set: fn(f64) -> bool| {
                    chunk.iter().rfold(0, |word, &x| word << 1 | u32::from(is_set(x)))
                };
                match dtype {
                    DType::F32 => bytes.extend((x as f32).to_le_bytes()),
                    DType::F16 => bytes.extend(f16::from_f64(x).to_le_bytes()),
                    DType::BF16 => bytes.extend(bf16::from_f64(x).to_le_bytes()),
                    DType::F64 => bytes.extend(x.to_le_bytes()),
                    DType::I32 => bytes.extend((x as i32).to_le_bytes()),
                    DType::U8 => bytes.push(x as u8),
                    DType::I8 => bytes.push((x as i8).cast_unsigned()),
                    DType::Ternary | DType::I2 | DType::U2 | DType::I4 | DType::U4 => {
                        let ((low, high), count) =
                            (dtype.codes().unwrap().into_inner(), 1 << dtype.bits());
                        let field =
                            |x: f64| (x as i32).clamp(low, high).rem_euclid(count).cast_unsigned();
                        let word =
                            chunk.iter().rfold(0, |word, &x| word << dtype.bits() | field(x));
                        bytes.extend(word.to_le_bytes());
                    }
                    DType::Bool => bytes.extend(word(|x| x != 0.0).to_le_bytes()),
                    DType::Bit => bytes.extend(word(|x| x < 0.0).to_le_bytes()),
                    other => unreachable!("{other}"),
                }
            }
        }
        Self { ty, bytes: Buffer::copy_of(&bytes).unwrap() }
    }

    pub fn from_fn(dtype: DType, dims: &[usize], value: impl FnMut() -> f64) -> Self {
        let values = std::iter::repeat_with(value).take(dims.iter().product());
        Self::new(dtype, dims, &values.collect::<Vec<_>>())
    }

    /// Floats from -1 to 1, small integers, any code, or fair bits.
    pub fn random(rng: &mut Rng, dtype: DType, dims: &[usize]) -> Self {
        Self::from_fn(dtype, dims, || match dtype {
            DType::I32 => rng.i32(-9..=9).into(),
            _ if dtype.is_narrow_integer() => rng.i32(dtype.codes().unwrap()).into(),
            DType::Bool => rng.bool().into(),
            _ => 2.0 * rng.f64() - 1.0,
        })
    }

    pub fn values(&self) -> Vec<f64> {
        let decode = |row: &[u8], at: usize| match self.ty.dtype {
            DType::F32 => f32::from_le_bytes(row.as_chunks().0[at]).into(),
            DType::F16 => f16::from_le_bytes(row.as_chunks().0[at]).into(),
            DType::BF16 => bf16::from_le_bytes(row.as_chunks().0[at]).into(),
            DType::F64 => f64::from_le_bytes(row.as_chunks().0[at]),
            DType::I32 => i32::from_le_bytes(row.as_chunks().0[at]).into(),
            DType::U8 => row[at].into(),
            DType::I8 => row[at].cast_signed().into(),
            DType::U4 => (row[at / 2] >> (at % 2 * 4) & 15).into(),
            DType::I4 => ((row[at / 2] << (4 - at % 2 * 4)).cast_signed() >> 4).into(),
            DType::U2 => (row[at / 4] >> (at % 4 * 2) & 3).into(),
            DType::I2 | DType::Ternary => {
                ((row[at / 4] << (6 - at % 4 * 2)).cast_signed() >> 6).into()
            }
            DType::Bool => f64::from(row[at / 8] >> (at % 8) & 1),
            DType::Bit => 1.0 - 2.0 * f64::from(row[at / 8] >> (at % 8) & 1),
            other => unreachable!("{other}"),
        };
        let rows = self.bytes.chunks(self.ty.row_bytes().max(1));
        rows.flat_map(|row| (0..self.ty.shape.columns()).map(move |at| decode(row, at))).collect()
    }
}

/// Runs `work` in a pool of three threads, however many cores there are.
pub fn in_pool<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    static POOL: LazyLock<ThreadPool> =
        LazyLock::new(|| ThreadPoolBuilder::new().num_threads(3).build().unwrap());
    POOL.install(work)
}

/// Reads as NaN in every float type, and sets every spare bit.
const GARBAGE: u8 = 0xFF;

/// Garbage, with more of it on both sides.
struct Guarded {
    buffer: Buffer,
    start: usize,
    len: usize,
}

impl Guarded {
    /// It starts on a multiple of `alignment`, and of nothing larger.
    fn new(len: usize, alignment: usize) -> Self {
        let start = 2 * ALIGNMENT + alignment;
        let mut buffer = Buffer::zeroed(2 * start + len).unwrap();
        buffer.fill(GARBAGE);
        Self { buffer, start, len }
    }

    fn for_type(ty: &Type) -> Self {
        Self::new(ty.bytes(), if ty.is_packed() { WORD_BITS } else { ty.dtype.bits() } / 8)
    }

    fn inside(&mut self) -> &mut [u8] {
        &mut self.buffer[self.start..][..self.len]
    }

    fn is_intact(&self) -> bool {
        let mut guards =
            self.buffer[..self.start].iter().chain(&self.buffer[self.start + self.len..]);
        guards.all(|&byte| byte == GARBAGE)
    }
}

/// The kernel's name and its results, from barely aligned buffers between guards.
pub fn run(cpu: Cpu, op: &Op, operands: &[Data], constant: bool) -> (&'static str, Vec<Data>) {
    let types: Vec<Type> = operands.iter().map(|operand| operand.ty).collect();
    let mut copies: Vec<Guarded> = types.iter().map(Guarded::for_type).collect();
    copies
        .iter_mut()
        .zip(operands)
        .for_each(|(copy, data)| copy.inside().copy_from_slice(&data.bytes));
    let inputs: Vec<&[u8]> = copies.iter_mut().map(|copy| &*copy.inside()).collect();
    let constants: Vec<_> = inputs.iter().map(|&bytes| constant.then_some(bytes)).collect();
    let kernel = Kernel::new(cpu, op, &types, &constants)
        .unwrap_or_else(|e| panic!("{op:?} {types:?}: {e}"));

    let result_types = op.infer(&types).unwrap();
    let mut results: Vec<Guarded> = result_types.iter().map(Guarded::for_type).collect();
    let mut scratch = Guarded::new(kernel.scratch_bytes(), ALIGNMENT);
    let mut outputs: Vec<&mut [u8]> = results.iter_mut().map(Guarded::inside).collect();
    let mut work = || kernel.run(&inputs, &mut outputs, scratch.inside()).unwrap();
    if cpu.threads() > 1 {
        in_pool(work)
    } else {
        work()
    }
    let is_intact = results.iter().chain([&scratch]).all(Guarded::is_intact);
    assert!(is_intact, "{kernel:?} wrote out of bounds in {op:?} {types:?}");

    let data = |(ty, result): (Type, &mut Guarded)| Data {
        ty,
        bytes: Buffer::copy_of(result.inside()).unwrap(),
    };
    (kernel.name(), result_types.into_iter().zip(&mut results).map(data).collect())
}

/// Demands the same bits, but takes all NaNs as one. With a tolerance, floats may also differ by
/// that share of the largest magnitude wanted.
#[track_caller]
pub fn assert_matches(got: &[Data], want: &[Data], tolerance: f64, context: &dyn Fn() -> String) {
    assert!(got.iter().map(|data| data.ty).eq(want.iter().map(|data| data.ty)), "{}", context());
    for (result, (got, want)) in got.iter().zip(want).enumerate() {
        if *got.bytes == *want.bytes {
            continue;
        }
        let (is_float, wanted) = (want.ty.dtype.is_float(), want.values());
        let largest =
            wanted.iter().filter(|x| x.is_finite()).fold(0.0, |largest, x| x.abs().max(largest));
        for (index, (got, want)) in got.values().into_iter().zip(wanted).enumerate() {
            let is_close = is_float && tolerance > 0.0 && (got - want).abs() <= tolerance * largest;
            let is_same = got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan();
            assert!(
                is_same || is_close,
                "result {result}[{index}] is {got:?}, not {want:?}: {}",
                context()
            );
        }
        assert!(is_float, "result {result} has spare bits set: {}", context());
    }
}

/// Every instruction set present, with each subset of the extensions that products of bits ask for.
pub fn cpus() -> Vec<Cpu> {
    cpus_without(&[Extension::Vbmi, Extension::Vpopcntdq])
}

/// Every instruction set present, with each subset of these extensions withheld.
pub fn cpus_without(extensions: &[Extension]) -> Vec<Cpu> {
    extensions.iter().fold(Cpu::all().collect(), |mut cpus: Vec<Cpu>, &extension| {
        let having: Vec<_> = cpus.iter().filter(|cpu| cpu.has(extension)).copied().collect();
        cpus.extend(having.into_iter().map(|cpu| cpu.without(extension)));
        cpus
    })
}

/// Runs the op on every instruction set, and returns the reference's results.
///
/// Each kernel's name must contain `family`, and its results must match the reference's as in
/// [`assert_matches`]. Neither threads nor constant operands may change a bit.
#[track_caller]
pub fn check(op: &Op, operands: &[Data], family: &str, tolerance: f64) -> Vec<Data> {
    let types: Vec<Type> = operands.iter().map(|operand| operand.ty).collect();
    let (_, want) = run(Cpu::new(Isa::Reference).unwrap(), op, operands, false);
    // Only products of bits ask for an extension.
    let cpus = if family == "packed" { cpus() } else { Cpu::all().collect() };
    for cpu in cpus.into_iter().filter(|cpu| cpu.isa() != Isa::Reference) {
        let (name, alone) = run(cpu, op, operands, false);
        assert!(name.contains(family), "{name} took {op:?} {types:?} on {cpu:?}");
        assert_matches(&alone, &want, tolerance, &|| format!("{name}, {op:?} {types:?}"));
        for (threads, constant) in [(3, false), (3, true)] {
            let (name, got) = run(cpu.with_threads(threads), op, operands, constant);
            let context =
                || format!("{name}, {threads} threads, constant: {constant}, {op:?} {types:?}");
            assert_matches(&got, &alone, 0.0, &context);
        }
        let (name, compact) = run(cpu.compact(), op, operands, true);
        assert_matches(&compact, &want, tolerance, &|| format!("compact {name}, {op:?} {types:?}"));
    }
    want
}
