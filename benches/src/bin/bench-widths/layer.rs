//! A chain of quantized layers, each with weights of its own.

use bitgrad_benches::Result;
use bitgrad_cpu::{Buffer, Cpu, Kernel};
use bitgrad_ir::{Binary, Conv, DType, Instruction, Op, Output, Program, Shape, Type, Unary};

/// Rows of weights repeat after this many elements, so that a large matrix is quick to make.
const PERIOD: usize = 1 << 22;

pub struct Layers {
    layers: Vec<(Kernel, Buffer)>,
    /// For each channel.
    scale_and_bias: [Buffer; 2],
    input: Buffer,
    results: [Buffer; 2],
    scratch: Buffer,
}

impl Layers {
    /// Each layer scales its sums, adds a bias, and rounds to the result's type if that is no float.
    pub fn new(
        cpu: Cpu,
        conv: Conv,
        [x, w]: [DType; 2],
        input: &[usize],
        (result, outputs): (DType, usize),
        count: usize,
    ) -> Result<Self> {
        let input = Type::new(x, input)?;
        let weights = Type { dtype: w, shape: conv.weights(input.shape.columns(), outputs)? };
        let channels = Type::new(DType::F32, &[outputs])?;
        let mut instructions = vec![
            Instruction::Cast(DType::F32, 0),
            Instruction::Binary(Binary::Mul, 3, 1),
            Instruction::Binary(Binary::Add, 4, 2),
        ];
        if !result.is_float() {
            instructions
                .extend([Instruction::Unary(Unary::Round, 5), Instruction::Cast(result, 6)]);
        }
        let outputs = vec![Output::Store(2 + instructions.len())];
        let op = Op::Conv { conv, epilogue: Some(Program { inputs: 3, instructions, outputs }) };
        let types = [input, weights, channels, channels];

        let layer = |stream| -> Result<_> {
            let weights = random(weights, stream)?;
            Ok((Kernel::new(cpu, &op, &types, &[None, Some(&weights)])?, weights))
        };
        let layers = (3..).take(count).map(layer).collect::<Result<Vec<_>>>()?;
        let result_bytes = op.infer(&types)?[0].bytes();
        let mut chain = Self {
            scale_and_bias: [random(channels, 0)?, random(channels, 1)?],
            input: random(input, 2)?,
            results: [Buffer::zeroed(result_bytes)?, Buffer::zeroed(result_bytes)?],
            scratch: Buffer::zeroed(layers[0].0.scratch_bytes())?,
            layers,
        };
        chain.run(count)?;
        Ok(chain)
    }

    /// The first layer's, as they were given.
    pub fn weights(&self) -> &[u8] {
        &self.layers[0].1
    }

    /// Runs the first `count`.
    pub fn run(&mut self, count: usize) -> Result {
        let ([scale, bias], [result, last]) = (&self.scale_and_bias, &mut self.results);
        let (mut result, mut last) = (result, last);
        for (index, (kernel, weights)) in self.layers[..count].iter().enumerate() {
            let x = if index == 0 { &self.input } else { &*last };
            kernel.run(&[x, weights, scale, bias], &mut [result], &mut self.scratch)?;
            (result, last) = (last, result);
        }
        Ok(())
    }
}

/// Codes from all over the type's range, or floats from -1 to 1.
fn random(ty: Type, stream: u32) -> Result<Buffer> {
    let evaluate = |op: Op, ty: Type, operand: &[u8]| -> Result<Buffer> {
        Ok(Kernel::new(Cpu::best(), &op, &[ty], &[])?.evaluate(&[operand])?.remove(0))
    };
    let columns = ty.shape.columns();
    let shape = Shape::new(&[ty.shape.rows().min(PERIOD.div_ceil(columns)), columns])?;
    let key = Type::new(DType::I32, &[4])?;
    let mut floats = evaluate(Op::Random { shape, stream }, key, &Buffer::zeroed(16)?)?;
    let (low, high) = ty.dtype.codes().map_or((0, 0), |codes| codes.into_inner());
    for value in bytemuck::cast_slice_mut::<_, f32>(&mut floats) {
        *value = (low - 1) as f32 + *value * (high - low + 2) as f32;
    }
    let cast = Op::Map { shape, program: Program::single(Instruction::Cast(ty.dtype, 0)) };
    let period = evaluate(cast, Type { dtype: DType::F32, shape }, &floats)?;
    let mut values = Buffer::zeroed(ty.bytes())?;
    values.chunks_mut(period.len()).for_each(|part| part.copy_from_slice(&period[..part.len()]));
    Ok(values)
}
