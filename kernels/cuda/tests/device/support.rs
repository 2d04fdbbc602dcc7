//! Seeded operands, and the comparison of a GPU with the CPU's reference.

use bitgrad_cpu::{Buffer, Cpu, Isa, Kernel};
use bitgrad_cuda::{Gpu, Input, Output};
use bitgrad_ir::{DType, Instruction, Op, Program, Result, Type};
use fastrand::Rng;

pub fn gpu() -> &'static Gpu {
    Gpu::open(0).unwrap()
}

/// An operand or a result.
pub struct Data {
    pub ty: Type,
    pub bytes: Buffer,
}

impl Data {
    /// The values, in row-major order, are cast to the type.
    pub fn from_fn(dtype: DType, dims: &[usize], mut value: impl FnMut() -> f64) -> Self {
        let ty = Type::new(DType::F64, dims).unwrap();
        let mut bytes = Buffer::zeroed(ty.bytes()).unwrap();
        for element in bytemuck::cast_slice_mut(&mut bytes) {
            *element = value();
        }
        Self { ty, bytes }.cast(dtype)
    }

    /// Floats from -1 to 1, small integers, any code, or fair bits.
    pub fn random(rng: &mut Rng, dtype: DType, dims: &[usize]) -> Self {
        Self::from_fn(dtype, dims, || match dtype {
            DType::I32 => rng.usize(..19) as f64 - 9.0,
            _ if dtype.is_narrow_integer() => {
                let codes = dtype.codes().unwrap();
                f64::from(*codes.start()) + rng.usize(..codes.count()) as f64
            }
            DType::Bool => rng.usize(..2) as f64,
            _ => 2.0 * rng.f64() - 1.0,
        })
    }

    fn cast(&self, dtype: DType) -> Self {
        let program = Program::single(Instruction::Cast(dtype, 0));
        let op = Op::Map { shape: self.ty.shape, program };
        on_reference(&op, std::slice::from_ref(self)).unwrap().remove(0)
    }

    pub fn values(&self) -> Vec<f64> {
        self.cast(DType::F64).bytes.as_chunks().0.iter().copied().map(f64::from_le_bytes).collect()
    }
}

pub fn types(operands: &[Data]) -> Vec<Type> {
    operands.iter().map(|operand| operand.ty).collect()
}

pub fn on_reference(op: &Op, operands: &[Data]) -> Result<Vec<Data>> {
    let kernel = Kernel::new(Cpu::new(Isa::Reference).unwrap(), op, &types(operands), &[])?;
    let results =
        kernel.evaluate(&operands.iter().map(|operand| &*operand.bytes).collect::<Vec<_>>())?;
    Ok(op
        .infer(&types(operands))?
        .into_iter()
        .zip(results)
        .map(|(ty, bytes)| Data { ty, bytes })
        .collect())
}

/// Runs a routine of the op into results that hold garbage, so that a byte left unwritten shows.
pub fn run(
    gpu: &'static Gpu,
    routine: &bitgrad_cuda::Routine,
    op: &Op,
    operands: &[Data],
) -> Result<Vec<Data>> {
    let result_types = op.infer(&types(operands))?;
    let mut results = result_types
        .iter()
        .map(|ty| gpu.upload(&vec![0xFF; ty.bytes()]))
        .collect::<Result<Vec<_>>>()?;
    let sizes: Vec<_> = types(operands).iter().chain(&result_types).map(Type::bytes).collect();
    let inputs: Vec<_> = operands.iter().map(|operand| Input::Host(&operand.bytes)).collect();
    let mut outputs: Vec<_> = results.iter_mut().map(Output::Device).collect();
    // SAFETY: the routine is this op's. Only an emulated GPU is given one that was tampered with.
    unsafe { gpu.run(routine, &sizes, &inputs, &mut outputs)? };
    let download = |(ty, memory): (Type, bitgrad_cuda::Memory)| {
        let mut bytes = Buffer::zeroed(ty.bytes())?;
        memory.read(&mut bytes).map(|()| Data { ty, bytes })
    };
    result_types.into_iter().zip(results).map(download).collect()
}

pub fn on_gpu(gpu: &'static Gpu, op: &Op, operands: &[Data]) -> Result<Vec<Data>> {
    run(gpu, &bitgrad_cuda::plan(gpu.architecture(), op, &types(operands))?, op, operands)
}

/// One row of the op table.
pub struct Case {
    pub op: Op,
    pub operands: Vec<Data>,
    /// The share of the largest magnitude wanted by which a float may differ. With 0 it has the
    /// reference's bits, all NaNs being one.
    pub tolerance: f64,
}

impl Case {
    pub fn exact(op: Op, operands: Vec<Data>) -> Self {
        Self { op, operands, tolerance: 0.0 }
    }

    pub fn check(&self, gpu: &'static Gpu) {
        let context = || format!("{:?} of {:?} on {gpu}", self.op, types(&self.operands));
        let want = on_reference(&self.op, &self.operands)
            .unwrap_or_else(|error| panic!("{error}: {}", context()));
        let got = on_gpu(gpu, &self.op, &self.operands)
            .unwrap_or_else(|error| panic!("{error}: {}", context()));
        for (result, (got, want)) in
            got.iter().zip(&want).enumerate().filter(|(_, (got, want))| *got.bytes != *want.bytes)
        {
            let (is_float, wanted) = (want.ty.dtype.is_float(), want.values());
            let largest = wanted
                .iter()
                .filter(|x| x.is_finite())
                .fold(0.0, |largest, x| x.abs().max(largest));
            for (index, (got, want)) in got.values().into_iter().zip(wanted).enumerate() {
                let is_close = is_float
                    && self.tolerance > 0.0
                    && (got - want).abs() <= self.tolerance * largest;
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
}
