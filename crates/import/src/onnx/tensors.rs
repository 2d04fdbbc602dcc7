//! Element types, and the tensors that a file stores.

use bitgrad_autograd::{Error, Result, Tensor};
use bitgrad_ir::MAX_RANK;
use bitgrad_onnx::{DataType, TensorProto};
use half::{bf16, f16};

use super::file::File;
use super::node::{MAX_SIZES, Operand};
use crate::layout::{Kind, Writer};
use crate::limits::{damaged, unsupported};

/// Floats of any precision are computed in `f32`, and integers of 64 bits in `i32`.
pub(super) fn kind(code: i64) -> Result<Kind> {
    Ok(match data_type(code)? {
        DataType::Float | DataType::Double | DataType::Float16 | DataType::Bfloat16 => Kind::Float,
        DataType::Bool => Kind::Bool,
        DataType::Int4 => Kind::Integer([-8, 7]),
        DataType::Uint4 => Kind::Integer([0, 15]),
        DataType::Int8 => Kind::Integer([-128, 127]),
        DataType::Uint8 => Kind::Integer([0, 255]),
        DataType::Int16 => Kind::Integer([-32_768, 32_767]),
        DataType::Uint16 => Kind::Integer([0, 65_535]),
        DataType::Int32 | DataType::Int64 => Kind::INDEX,
        DataType::Uint32 | DataType::Uint64 => Kind::Integer([0, i32::MAX]),
        DataType::Undefined | DataType::String => return Err(unknown_type(code)),
    })
}

pub(super) fn data_type(code: i64) -> Result<DataType> {
    let known = i32::try_from(code).ok().and_then(|code| DataType::try_from(code).ok());
    known.ok_or_else(|| unknown_type(code))
}

fn unknown_type(code: i64) -> Error {
    let name = match code {
        8 => "string",
        14 | 15 => "complex",
        17..=20 | 23 | 24 => "a float of 8 bits or fewer",
        _ => "unknown",
    };
    unsupported(format!("the element type {code} ({name}) is not supported"))
}

/// `name` is that of an initializer, which may become a variable.
pub(super) fn decode(
    file: &File,
    writer: &Writer,
    proto: &TensorProto,
    name: Option<&str>,
) -> Result<Operand> {
    let (kind, data_type) = (kind(proto.data_type.into())?, data_type(proto.data_type.into())?);
    let shape = proto.dims.iter().map(|&size| usize::try_from(i32::try_from(size).ok()?).ok());
    let shape = shape.collect::<Option<Vec<_>>>().filter(|shape| shape.len() <= MAX_RANK);
    let shape = shape.ok_or_else(|| damaged("its shape is not valid"))?;
    let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
    writer.spend(count)?;
    let bytes = bytes(file, proto, data_type, count)?;
    if kind == Kind::Float {
        let floats = match data_type {
            DataType::Double => elements(&bytes, |bytes| f64::from_le_bytes(bytes) as f32),
            DataType::Float16 => elements(&bytes, |bytes| f16::from_le_bytes(bytes).to_f32()),
            DataType::Bfloat16 => elements(&bytes, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            _ => elements(&bytes, f32::from_le_bytes),
        };
        return Ok(writer.constant(Tensor::from_vec(floats, shape)?, kind, name).into());
    }
    let nibbles = || bytes.iter().flat_map(|byte| [byte << 4, byte & 0xf0]).take(count);
    let integers: Vec<i64> = match data_type {
        DataType::Int4 => nibbles().map(|high| (high as i8 >> 4).into()).collect(),
        DataType::Uint4 => nibbles().map(|high| (high >> 4).into()).collect(),
        DataType::Int8 => elements(&bytes, |bytes| i8::from_le_bytes(bytes).into()),
        DataType::Int16 => elements(&bytes, |bytes| i16::from_le_bytes(bytes).into()),
        DataType::Uint16 => elements(&bytes, |bytes| u16::from_le_bytes(bytes).into()),
        DataType::Int32 => elements(&bytes, |bytes| i32::from_le_bytes(bytes).into()),
        DataType::Uint32 => elements(&bytes, |bytes| u32::from_le_bytes(bytes).into()),
        DataType::Int64 => elements(&bytes, i64::from_le_bytes),
        DataType::Uint64 => {
            elements(&bytes, |bytes| u64::from_le_bytes(bytes).try_into().unwrap_or(i64::MAX))
        }
        DataType::Bool => elements(&bytes, |[byte]| (byte != 0).into()),
        _ => elements(&bytes, |[byte]| byte.into()),
    };
    of_integers(writer, &integers, &shape, kind, name)
}

pub(super) fn of_integers(
    writer: &Writer,
    integers: &[i64],
    shape: &[usize],
    kind: Kind,
    name: Option<&str>,
) -> Result<Operand> {
    if kind == Kind::INDEX && shape.len() <= 1 && integers.len() <= MAX_SIZES {
        return Ok(Operand::integers(integers, shape.is_empty()));
    }
    let narrowed = |&integer: &i64| {
        i32::try_from(integer)
            .map_err(|_| unsupported(format!("the integer {integer} does not fit 32 bits")))
    };
    let integers = integers.iter().map(narrowed).collect::<Result<_>>()?;
    Ok(writer.constant(Tensor::from_vec(integers, shape)?.cast(kind.dtype()), kind, name).into())
}

/// As `raw_data` has them, wherever they are stored.
fn bytes(
    file: &File,
    proto: &TensorProto,
    data_type: DataType,
    count: usize,
) -> Result<bitgrad_onnx::Bytes> {
    let bits = match data_type {
        DataType::Int4 | DataType::Uint4 => 4,
        DataType::Int8 | DataType::Uint8 | DataType::Bool => 8,
        DataType::Int16 | DataType::Uint16 | DataType::Float16 | DataType::Bfloat16 => 16,
        DataType::Double | DataType::Int64 | DataType::Uint64 => 64,
        _ => 32,
    };
    let (len, width) = (count.saturating_mul(bits).div_ceil(8), bits.div_ceil(8));
    let low_bytes = |integer: u64| integer.to_le_bytes().into_iter().take(width);
    let bytes = match (&proto.raw_data, data_type) {
        _ if proto.data_location == 1 => file.external(proto, len as u64)?,
        (Some(raw), _) if !raw.is_empty() => raw.clone(),
        (_, DataType::Float) => proto.float_data.iter().flat_map(|x| x.to_le_bytes()).collect(),
        (_, DataType::Double) => proto.double_data.iter().flat_map(|x| x.to_le_bytes()).collect(),
        (_, DataType::Int64) => proto.int64_data.iter().flat_map(|x| x.to_le_bytes()).collect(),
        (_, DataType::Uint32 | DataType::Uint64) => {
            proto.uint64_data.iter().copied().flat_map(low_bytes).collect()
        }
        _ => proto.int32_data.iter().flat_map(|&integer| low_bytes(integer as u64)).collect(),
    };
    if bytes.len() != len {
        return Err(damaged(format!("it has {} bytes, but its shape needs {len}", bytes.len())));
    }
    Ok(bytes)
}

fn elements<const N: usize, T>(bytes: &[u8], decode: impl Fn([u8; N]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().copied().map(decode).collect()
}
