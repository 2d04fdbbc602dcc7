//! What a file says of one tensor.

use bitgrad_autograd::{DType, Result};
use bitgrad_ir::MAX_RANK;

use super::table::Table;
use crate::limits::damaged;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Element {
    Float16,
    BFloat16,
    Float32,
    Float64,
    Int4,
    Int8,
    UInt8,
    Int32,
    Int64,
    Bool,
    /// One that cannot be imported, by its name.
    Other(&'static str),
}

pub(crate) struct TensorInfo<'a> {
    pub name: &'a [u8],
    pub element: Element,
    /// `None` where a size is open.
    pub shape: Vec<Option<usize>>,
    /// A constant's bytes, and otherwise none.
    pub data: &'a [u8],
    /// One, or one for each cell of `quantized_axis`. None if it is not quantized.
    pub scales: Vec<f32>,
    /// As many as there are scales.
    pub zero_points: Vec<i32>,
    pub quantized_axis: usize,
    /// Present if `data` has only the blocks that are not zero.
    pub sparsity: Table<'a>,
}

/// A code stands for `(code - zero_point) * scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Affine {
    pub scale: f32,
    pub zero_point: i32,
    /// The least and the greatest code.
    pub limits: [i32; 2],
}

impl Element {
    fn of(code: i8) -> Self {
        match code {
            0 => Self::Float32,
            1 => Self::Float16,
            2 => Self::Int32,
            3 => Self::UInt8,
            4 => Self::Int64,
            5 => Self::Other("string"),
            6 => Self::Bool,
            7 => Self::Other("int16"),
            8 | 11 => Self::Other("complex"),
            9 => Self::Int8,
            10 => Self::Float64,
            12 => Self::Other("uint64"),
            13 => Self::Other("resource"),
            14 => Self::Other("variant"),
            15 => Self::Other("uint32"),
            16 => Self::Other("uint16"),
            17 => Self::Int4,
            18 => Self::BFloat16,
            _ => Self::Other("unknown"),
        }
    }

    /// What an input or an output has.
    pub fn dtype(self) -> DType {
        match self {
            Self::Int4 | Self::Int8 => DType::I8,
            Self::UInt8 => DType::U8,
            Self::Int32 | Self::Int64 => DType::I32,
            Self::Bool => DType::Bool,
            Self::Float16 | Self::BFloat16 | Self::Float32 | Self::Float64 | Self::Other(_) => {
                DType::F32
            }
        }
    }

    /// The least and the greatest code, if it is a type of codes.
    pub fn limits(self) -> Option<[i32; 2]> {
        match self {
            Self::Int4 => Some([-8, 7]),
            Self::Int8 => Some([-128, 127]),
            Self::UInt8 => Some([0, 255]),
            _ => None,
        }
    }
}

impl<'a> TensorInfo<'a> {
    pub(super) fn parse(tensor: Table<'a>, buffers: &[&'a [u8]]) -> Result<Self> {
        let (element, quantization) = (Element::of(tensor.field(1)?), tensor.table(4)?);
        let data = match tensor.field::<u32>(2)? {
            0 => &[],
            at => *buffers.get(at as usize).ok_or_else(|| damaged("a tensor has no buffer"))?,
        };
        let (sizes, signature) = (tensor.list::<i32>(0)?, tensor.list::<i32>(7)?);
        let sizes = if signature.is_empty() || !data.is_empty() { sizes } else { signature };
        if sizes.len() > MAX_RANK {
            return Err(damaged(format!("a tensor has more than {MAX_RANK} axes")));
        }
        // Converters leave ranges on float tensors, and bits carry those of what they were packed from.
        let is_quantized = element.limits().is_some() || element.dtype() == DType::I32;
        let scales = if is_quantized { quantization.list::<f32>(2)? } else { Vec::new() };
        let given = if scales.is_empty() { Vec::new() } else { quantization.list::<i64>(3)? };
        let [low, high] = element.limits().unwrap_or([-255, 255]);
        let is_code = |&zero: &i64| (i64::from(low)..=i64::from(high)).contains(&zero);
        if !scales.iter().all(|scale| (0.0..f32::INFINITY).contains(scale))
            || !given.iter().all(is_code)
            || (given.len() > 1 && given.len() != scales.len())
        {
            return Err(damaged("a tensor has scales or zero points that cannot be"));
        }
        let zero_point = |at| given.get(at).or(given.first()).map_or(0, |&zero| zero as i32);
        Ok(Self {
            name: tensor.field(3)?,
            element,
            shape: sizes.iter().map(|&size| size.try_into().ok()).collect(),
            data,
            zero_points: (0..scales.len()).map(zero_point).collect(),
            scales,
            quantized_axis: quantization.field::<i32>(6)?.try_into().unwrap_or(usize::MAX),
            sparsity: tensor.table(6)?,
        })
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// Of a tensor of codes with one scale. Those without any stand for themselves.
    pub fn affine(&self) -> Option<Affine> {
        Some(Affine {
            scale: self.scales.first().copied().filter(|&scale| scale > 0.0).unwrap_or(1.0),
            zero_point: self.zero_points.first().copied().unwrap_or(0),
            limits: self.element.limits()?,
        })
    }

    /// The shape, if no size is open.
    pub fn sizes(&self) -> Option<Vec<usize>> {
        self.shape.iter().copied().collect()
    }
}
