//! From a constant's bytes to a tensor.

use bitgrad_autograd::{DType, Result, Tensor};
use half::{bf16, f16};

use super::file::{Element, TensorInfo};
use super::sparse;
use crate::limits::{Budget, damaged};

/// Floats come as `f32`, integers as `i32`, and codes as floats that count steps from the zero point.
pub(super) fn decode(info: &TensorInfo, budget: &Budget) -> Result<Tensor> {
    let (shape, count) = shape_of(info)?;
    let (data, floats) = (info.data, |values: Vec<f32>| dense(values, info, &shape));
    let is_sparse = info.sparsity.is_present();
    let expect = |bits: usize| match count.checked_mul(bits).map(|bits| bits.div_ceil(8)) {
        bytes if is_sparse || bytes == Some(data.len()) => {
            budget.spend((count.max(data.len() / bits * 8) as u64).saturating_mul(4), "a constant")
        }
        _ => Err(damaged(format!("{} bytes do not fill a constant of {shape:?}", data.len()))),
    };
    let codes = |codes: Vec<f32>| Ok(floats(codes)? - along_axis(info, zero_points(info))?);
    macro_rules! each {
        ($number:ty, $convert:expr) => {{
            expect(8 * size_of::<$number>())?;
            let numbers = data.as_chunks().0.iter().map(|bytes| <$number>::from_le_bytes(*bytes));
            numbers.map($convert).collect::<Vec<_>>()
        }};
    }
    match info.element {
        Element::Float16 => floats(each!(f16, f32::from)),
        Element::BFloat16 => floats(each!(bf16, f32::from)),
        Element::Float32 => floats(each!(f32, f32::from)),
        Element::Float64 => floats(each!(f64, |x| x as f32)),
        Element::Int8 => codes(each!(i8, f32::from)),
        Element::UInt8 => codes(each!(u8, f32::from)),
        Element::Int4 => {
            expect(4)?;
            let pair = |&byte: &u8| [byte << 4, byte].map(|high| f32::from(high as i8 >> 4));
            codes(data.iter().flat_map(pair).take(count).collect())
        }
        Element::Int32 => Tensor::from_vec(each!(i32, i32::from), &shape),
        Element::Int64 => {
            let narrowed = |x: i64| x.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
            Tensor::from_vec(each!(i64, narrowed), &shape)
        }
        Element::Bool => Ok(floats(each!(u8, f32::from))?.cast(DType::Bool)),
        Element::Other(name) => Err(damaged(format!("a constant has the type {name}"))),
    }
}

/// What a decoded constant stands for.
pub(super) fn dequantized(info: &TensorInfo, steps: &Tensor) -> Result<Tensor> {
    if info.scales.iter().all(|&scale| scale == 0.0) {
        return Ok(steps.clone());
    }
    Ok(steps.cast(DType::F32) * along_axis(info, info.scales.clone())?)
}

/// The shape, and the number of elements.
fn shape_of(info: &TensorInfo) -> Result<(Vec<usize>, usize)> {
    let shape = info.sizes().ok_or_else(|| damaged("a constant has an open size"))?;
    let count = shape.iter().try_fold(1, |count: usize, &size| count.checked_mul(size));
    Ok((shape, count.ok_or_else(|| damaged("a constant has too many elements"))?))
}

fn dense(values: Vec<f32>, info: &TensorInfo, shape: &[usize]) -> Result<Tensor> {
    match info.sparsity.is_present() {
        true => Tensor::from_vec(sparse::expand(&values, info.sparsity, shape)?, shape),
        false => Tensor::from_vec(values, shape),
    }
}

fn zero_points(info: &TensorInfo) -> Vec<f32> {
    match info.zero_points.iter().all(|&zero| zero == 0) {
        true => vec![0.0],
        false => info.zero_points.iter().map(|&zero| zero as f32).collect(),
    }
}

/// One number, or one for each cell of the quantized axis, in a shape that broadcasts.
fn along_axis(info: &TensorInfo, numbers: Vec<f32>) -> Result<Tensor> {
    if let [number] = numbers[..] {
        return Ok(Tensor::from(number));
    }
    // Old converters gave a bias the axis of its kernel.
    let axis = if info.rank() == 1 { 0 } else { info.quantized_axis };
    if info.shape.get(axis) != Some(&Some(numbers.len())) {
        return Err(damaged("a constant has not one scale for each channel"));
    }
    let shape = [vec![numbers.len()], vec![1; info.rank() - axis - 1]].concat();
    Tensor::from_vec(numbers, shape)
}
