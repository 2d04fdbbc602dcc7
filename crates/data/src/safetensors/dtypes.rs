//! The file's element types, and the tensors' that stand for them.

use bitgrad_autograd::{DType, Error, ErrorKind, Result, Tensor, internal, try_ops};
use bitgrad_cpu::Buffer;
use bitgrad_ir::Type;
use safetensors::Dtype;

/// The types whose bytes are the same in a tensor and in a file.
const SAME_BYTES: [(DType, Dtype); 7] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F64, Dtype::F64),
    (DType::I32, Dtype::I32),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
];

/// The type whose bytes a file holds, and what the file calls it.
pub(super) fn stored_as(tensor: &Tensor) -> (DType, Dtype) {
    match (tensor.dtype(), SAME_BYTES.iter().find(|(own, _)| *own == tensor.dtype())) {
        (_, Some(&same)) => same,
        (DType::Bool, _) => (DType::U8, Dtype::BOOL),
        (codes, _) if codes.is_signed() => (DType::I8, Dtype::I8),
        _ => (DType::U8, Dtype::U8),
    }
}

pub(super) fn decode(dtype: Dtype, shape: &[usize], bytes: Buffer) -> Result<Tensor> {
    let tensor =
        |dtype, bytes| Ok::<_, Error>(internal::from_buffer(Type::new(dtype, shape)?, bytes));
    if let Some(&(same, _)) = SAME_BYTES.iter().find(|(_, theirs)| *theirs == dtype) {
        return tensor(same, bytes);
    }
    let small_float: fn(u8) -> f32 = match dtype {
        Dtype::BOOL => {
            return tensor(DType::U8, bytes).and_then(|x| try_ops(|| x.cast(DType::Bool)));
        }
        Dtype::I16 => return integers(&bytes, shape, |it| i16::from_le_bytes(it).into()),
        Dtype::U16 => return integers(&bytes, shape, |it| u16::from_le_bytes(it).into()),
        Dtype::U32 => return integers(&bytes, shape, |it| u32::from_le_bytes(it).into()),
        Dtype::I64 => return integers(&bytes, shape, |it| i64::from_le_bytes(it).into()),
        Dtype::U64 => return integers(&bytes, shape, |it| u64::from_le_bytes(it).into()),
        Dtype::F8_E4M3 => |byte| if byte & 0x7F == 0x7F { f32::NAN } else { float(byte, 3, 7) },
        Dtype::F8_E5M2 => |byte| match byte & 0x7F {
            0x7C => float(byte, 2, 15) * f32::INFINITY,
            0x7D.. => f32::NAN,
            _ => float(byte, 2, 15),
        },
        Dtype::F8_E4M3FNUZ => |byte| if byte == 0x80 { f32::NAN } else { float(byte, 3, 8) },
        Dtype::F8_E5M2FNUZ => |byte| if byte == 0x80 { f32::NAN } else { float(byte, 2, 16) },
        Dtype::F8_E8M0 => {
            |byte| if byte == 0xFF { f32::NAN } else { two_to(i32::from(byte) - 127) }
        }
        _ => return Err(Error::new(ErrorKind::Unsupported, format!("no tensor can hold {dtype}"))),
    };
    let table: [f32; 256] = std::array::from_fn(|byte| small_float(byte as u8));
    Tensor::from_vec(bytes.iter().map(|&byte| table[usize::from(byte)]).collect(), shape)
}

/// A byte as a sign, an exponent and a mantissa.
fn float(byte: u8, mantissa_bits: i32, bias: i32) -> f32 {
    let one = 1 << mantissa_bits;
    let (exponent, mantissa) = (i32::from(byte & 0x7F) / one, i32::from(byte) % one);
    let units = if exponent == 0 { mantissa } else { one + mantissa };
    let size = units as f32 * two_to(exponent.max(1) - bias - mantissa_bits);
    if byte < 0x80 { size } else { -size }
}

fn two_to(exponent: i32) -> f32 {
    f64::from_bits(((exponent + 1023) as u64) << 52) as f32
}

fn integers<const N: usize>(
    bytes: &[u8],
    shape: &[usize],
    read: fn([u8; N]) -> i128,
) -> Result<Tensor> {
    let values = || bytes.as_chunks().0.iter().map(|&element| read(element));
    if values().all(|value| i32::try_from(value).is_ok()) {
        return Tensor::from_vec(values().map(|value| value as i32).collect(), shape);
    }
    match values().find(|&value| value as f64 as i128 != value) {
        None => Tensor::from_vec(values().map(|value| value as f64).collect(), shape),
        Some(value) => {
            Err(Error::new(ErrorKind::Unsupported, format!("no tensor can hold {value}")))
        }
    }
}
