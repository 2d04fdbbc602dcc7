//! The plain definition of every op, against which all other kernels are tested.
//!
//! It decodes the operands to `f64`, which holds every type exactly, computes, and encodes the
//! results. Long sums are taken in `f64` and rounded once.

mod attention;
mod elementwise;
mod movement;
mod pool;
mod products;
mod sort;

use alloc::vec;
use alloc::vec::Vec;

use bitgrad_ir::{DType, MAX_RANK, Op, Shape, Type};

use crate::Fault;
use crate::routine::{Request, Routine};
use crate::scalar::{self, element};

pub(crate) struct Reference {
    op: Op,
    operands: Vec<Type>,
    results: Vec<Type>,
    in_place: Vec<Option<usize>>,
}

impl Reference {
    pub(crate) fn new(request: &Request) -> Self {
        Self {
            op: request.op.clone(),
            operands: request.operands.to_vec(),
            results: request.results.to_vec(),
            in_place: request.in_place.to_vec(),
        }
    }
}

impl Routine for Reference {
    fn name(&self) -> &'static str {
        "reference"
    }

    /// It widens all that it touches to `f64`.
    fn heap_bytes(&self) -> u64 {
        let widened = |ty: &Type| {
            let sizes = ty.shape.iter().map(|&size| size.max(1) as u64);
            sizes.fold(size_of::<f64>() as u64, u64::saturating_mul)
        };
        // A sort keeps a key and a position for each of its results.
        let copies = if matches!(self.op, Op::ArgSort { .. }) { 3 } else { 1 };
        let values = self
            .operands
            .iter()
            .chain(self.results.iter().cycle().take(copies * self.results.len()));
        values.map(widened).fold(0, u64::saturating_add)
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        _: &mut [u8],
    ) -> Result<(), Fault> {
        let buffers = operands.iter().zip(&self.in_place);
        let buffers = buffers.map(|(&own, result)| result.map_or(own, |result| results[result]));
        let operands =
            self.operands.iter().zip(buffers).map(|(&ty, bytes)| Array::decode(ty, bytes));
        let operands = operands.collect::<Result<Vec<_>, _>>()?;
        let mut arrays =
            self.results.iter().map(|&ty| Array::zeros(ty)).collect::<Result<Vec<_>, _>>()?;
        let accumulator = self.op.accumulator(&self.operands, self.results[0].dtype);
        compute(&self.op, accumulator, &operands, &mut arrays)?;
        arrays.iter().zip(results).for_each(|(array, bytes)| array.encode(bytes));
        Ok(())
    }
}

/// The results start as zeros.
fn compute(
    op: &Op,
    accumulator: DType,
    operands: &[Array],
    results: &mut [Array],
) -> Result<(), Fault> {
    let result = &mut results[0];
    match *op {
        Op::Map { shape, ref program } => {
            elementwise::map(shape, program, &operands.iter().collect::<Vec<_>>(), results)?;
        }
        Op::Reduce { kind, start, end } => {
            elementwise::reduce(kind, start..end, &operands[0], result)
        }
        Op::Moments => elementwise::moments(&operands[0], operands[1].values[0], result),
        Op::AllReduce(_) | Op::Assert(_) | Op::Scan(_) => {
            unreachable!("it has only one implementation")
        }
        Op::Random { stream, .. } => elementwise::random(stream, &operands[0], result),
        Op::ArgSort { descending, .. } => sort::argsort(descending, &operands[0], result)?,
        Op::Gather { axis, batch } => {
            movement::gather(axis, batch, &operands[0], &operands[1], result)?
        }
        Op::ScatterAdd { axis, batch, .. } => {
            movement::scatter_add(axis, batch, accumulator, &operands[0], &operands[1], result)?
        }
        Op::Reshape(_) => result.values.copy_from_slice(&operands[0].values),
        Op::Permute(ref order) => movement::permute(order, &operands[0], result),
        Op::Slice { axis, start, step, .. } => {
            movement::slice(axis, start, step, &operands[0], result)
        }
        Op::Pad { axis, start, step, .. } => {
            result.values.fill(operands[1].values[0]);
            movement::place(axis, start, step, &operands[0], result);
        }
        Op::Concat(axis) => {
            let mut start = 0;
            for part in operands {
                movement::place(axis, start, 1, part, result);
                start += part.ty.shape[axis];
            }
        }
        Op::Matmul { transposed } => {
            products::matmul(transposed, &operands[0], &operands[1], result)
        }
        Op::Conv { ref conv, epilogue: None } => {
            products::conv(conv, &operands[0], &operands[1], result)
        }
        Op::Conv { conv, epilogue: Some(ref program) } => {
            let (x, weights) = (&operands[0], &operands[1]);
            let mut sums =
                Array::zeros(Op::Conv { conv, epilogue: None }.infer(&[x.ty, weights.ty])?[0])?;
            products::conv(&conv, x, weights, &mut sums);
            sums.values.iter_mut().for_each(|sum| *sum = scalar::cast(sums.ty.dtype, *sum));
            let inputs: Vec<&Array> = [&sums].into_iter().chain(&operands[2..]).collect();
            elementwise::map(sums.ty.shape, program, &inputs, results)?;
        }
        Op::ConvInputGrad { ref conv, .. } => {
            products::input_grad(conv, &operands[0], &operands[1], result)
        }
        Op::ConvWeightGrad(ref conv) => {
            products::weight_grad(conv, &operands[0], &operands[1], result)
        }
        Op::Attention { .. } | Op::AttentionGrad { .. } => {
            attention::compute(op, operands, results)?
        }
        Op::Pool(kind, ref window) => pool::pool(kind, window, accumulator, &operands[0], results),
        Op::PoolGrad { ref window, .. } => {
            pool::pool_grad(window, accumulator, &operands[0], operands.get(1), result)
        }
    }
    Ok(())
}

/// A value with its elements decoded, in row-major order.
struct Array {
    ty: Type,
    values: Vec<f64>,
}

/// One coordinate per axis, and then zeros.
type Position = [usize; MAX_RANK];

impl Array {
    fn zeros(ty: Type) -> Result<Self, Fault> {
        let (mut values, len) = (vec![], ty.shape.elements());
        let bytes = Type { dtype: DType::F64, ..ty }.bytes();
        values.try_reserve_exact(len).map_err(|_| Fault::OutOfMemory { bytes })?;
        values.resize(len, 0.0);
        Ok(Self { ty, values })
    }

    fn decode(ty: Type, bytes: &[u8]) -> Result<Self, Fault> {
        let mut array = Self::zeros(ty)?;
        for (index, value) in array.values.iter_mut().enumerate() {
            *value = element::read(&ty, bytes, index);
        }
        Ok(array)
    }

    /// Rounds each value to the type.
    fn encode(&self, bytes: &mut [u8]) {
        bytes.fill(0);
        for (index, &value) in self.values.iter().enumerate() {
            element::write(&self.ty, bytes, index, scalar::cast(self.ty.dtype, value));
        }
    }

    /// An axis of size 1 takes any coordinate, which is how operands are broadcast.
    fn index(&self, position: &[usize]) -> usize {
        let axes = self.ty.shape.iter().zip(position);
        axes.fold(0, |index, (&size, &at)| if size == 1 { index } else { index * size + at })
    }
}

/// Every position of a shape, in row-major order.
fn positions(shape: Shape) -> impl Iterator<Item = Position> {
    let mut next = [0; MAX_RANK];
    (0..shape.elements()).map(move |_| {
        let position = next;
        for (at, &size) in next.iter_mut().zip(shape.iter()).rev() {
            *at += 1;
            if *at < size {
                break;
            }
            *at = 0;
        }
        position
    })
}

/// The position of the first maximum, or of the first NaN, and that value.
fn first_maximum(candidates: impl Iterator<Item = (usize, f64)>) -> (usize, f64) {
    let beats = |x: f64, best: f64| x > best || x.is_nan() && !best.is_nan();
    candidates
        .reduce(|best, next| if beats(next.1, best.1) { next } else { best })
        .unwrap_or_default()
}

/// Integers wrap, and floats keep all the precision there is.
fn accumulate(dtype: DType, sum: f64, x: f64) -> f64 {
    if dtype == DType::I32 { (sum as i32).wrapping_add(x as i32).into() } else { sum + x }
}
