use core::fmt;

/// Packed elements lie along the last axis in little-endian `u32` words, first element in the
/// lowest bit. Each row starts a new word, and its spare bits are 0.
pub const WORD_BITS: usize = 32;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DType {
    /// Single precision, the default.
    F32,
    /// IEEE half precision.
    F16,
    /// Brain float: the range of `F32` with 8 significant bits.
    BF16,
    /// Double precision. It runs on slow reference kernels, and is meant for checking gradients.
    F64,
    /// Labels, indices and counters. A result that does not fit is an error.
    I32,
    /// Raw pixels. Arithmetic widens them to `I32`, or to a float type.
    U8,
    /// True or false, one bit each. Casts to 1 or 0.
    Bool,
    /// +1 or -1, one bit each. A cast to it gives -1 where `x < 0`, so both zeros give +1.
    Bit,
}

impl DType {
    /// Whether this is one of the four floating-point types.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16 | Self::F64)
    }

    /// The storage that one element takes, in bits.
    pub const fn bits(self) -> usize {
        match self {
            Self::Bool | Self::Bit => 1,
            Self::U8 => 8,
            Self::F16 | Self::BF16 => 16,
            Self::F32 | Self::I32 => 32,
            Self::F64 => 64,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F64 => "f64",
            Self::I32 => "i32",
            Self::U8 => "u8",
            Self::Bool => "bool",
            Self::Bit => "bit",
        })
    }
}
