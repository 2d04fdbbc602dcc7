//! Maps, reductions and random numbers.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use bitgrad_ir::{Output, Program, Reduction, Shape};

use super::{Array, accumulate, first_maximum, positions};
use crate::Fault;
use crate::scalar::{self, philox};

pub(super) fn map(
    shape: Shape,
    program: &Program,
    inputs: &[&Array],
    results: &mut [Array],
) -> Result<(), Fault> {
    let dtypes =
        program.register_dtypes(&inputs.iter().map(|input| input.ty).collect::<Vec<_>>())?;
    let mut registers = vec![0.0; dtypes.len()];
    for (index, position) in positions(shape).enumerate() {
        for (register, input) in registers.iter_mut().zip(inputs) {
            *register =
                input.values[input.index(&position[shape.rank() - input.ty.shape.rank()..])];
        }
        for (target, &instruction) in (program.inputs..).zip(&program.instructions) {
            registers[target] = scalar::evaluate(instruction, dtypes[target], |r| registers[r]);
        }
        for (output, result) in program.outputs.iter().zip(&mut *results) {
            match *output {
                Output::Store(register) => result.values[index] = registers[register],
                Output::ColumnSum(register) => {
                    result.values[index % shape.columns()] += registers[register]
                }
            }
        }
    }
    Ok(())
}

pub(super) fn reduce(kind: Reduction, axes: Range<usize>, x: &Array, result: &mut Array) {
    let inner: usize = x.ty.shape[axes.end..].iter().product();
    let length: usize = x.ty.shape[axes].iter().product();
    for (index, value) in result.values.iter_mut().enumerate() {
        let first = index / inner * length * inner + index % inner;
        let terms = (0..length).map(|term| x.values[first + term * inner]);
        *value = match kind {
            Reduction::Sum => terms.fold(0.0, |sum, term| accumulate(x.ty.dtype, sum, term)),
            Reduction::Max => first_maximum(terms.enumerate()).1,
            Reduction::ArgMax => first_maximum(terms.enumerate()).0 as f64,
        };
    }
}

pub(super) fn moments(x: &Array, epsilon: f64, result: &mut Array) {
    let length = x.ty.shape.columns();
    for (index, moments) in result.values.chunks_exact_mut(2).enumerate() {
        let row = &x.values[index * length..][..length];
        let mean = row.iter().sum::<f64>() / length as f64;
        let squares: f64 = row.iter().map(|x| (x - mean) * (x - mean)).sum();
        moments.copy_from_slice(&[mean, scalar::math::sqrt(squares / length as f64 + epsilon)]);
    }
}

pub(super) fn random(stream: u32, key: &Array, result: &mut Array) {
    let key = core::array::from_fn(|word| (key.values[word] as i32).cast_unsigned());
    for (index, value) in result.values.iter_mut().enumerate() {
        *value = philox::uniform(key, stream, (index / 4) as u32)[index % 4].into();
    }
}
