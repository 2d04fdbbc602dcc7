use core::fmt;

use crate::Enumeration;

/// Packed elements lie along the last axis in little-endian `u32` words, first element in the
/// lowest bit. Each row starts a new word, and its spare bits are 0.
pub const WORD_BITS: usize = 32;

/// Declares [`DType`] and [`Repr`] from one table, with a row for each type.
macro_rules! dtypes {
    ($($(#[$doc:meta])+ $variant:ident = $code:literal, $name:literal, bits: $bits:literal, is_float: $is_float:literal;)+) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])+ $variant,)+
        }

        crate::enumeration! {
            /// A [`DType`] that can be matched without a `_` arm, which `#[non_exhaustive]` forces on
            /// other crates. Code that a new type would make wrong matches on this, and so stops
            /// compiling until it has an answer.
            pub enum Repr {
                $($(#[$doc])+ $variant = $code, $name;)+
            }
        }

        impl DType {
            /// Whether this is one of the four floating-point types.
            pub const fn is_float(self) -> bool {
                match self {
                    $(Self::$variant => $is_float,)+
                }
            }

            /// The storage that one element takes, in bits.
            pub const fn bits(self) -> usize {
                match self {
                    $(Self::$variant => $bits,)+
                }
            }
        }

        impl Repr {
            /// The view of a dtype.
            #[inline]
            pub const fn of(dtype: DType) -> Self {
                match dtype {
                    $(DType::$variant => Self::$variant,)+
                }
            }

            /// The dtype that it is a view of.
            #[inline]
            pub const fn dtype(self) -> DType {
                match self {
                    $(Self::$variant => DType::$variant,)+
                }
            }
        }
    };
}

dtypes! {
    /// Single precision, the default.
    F32 = 0, "f32", bits: 32, is_float: true;
    /// IEEE half precision.
    F16 = 1, "f16", bits: 16, is_float: true;
    /// Brain float: the range of `F32` with 8 significant bits.
    BF16 = 2, "bf16", bits: 16, is_float: true;
    /// Double precision. It runs on slow reference kernels, and is meant for checking gradients.
    F64 = 3, "f64", bits: 64, is_float: true;
    /// Labels, indices and counters. A result that does not fit is an error.
    I32 = 4, "i32", bits: 32, is_float: false;
    /// Raw pixels. Arithmetic widens them to `I32`, or to a float type.
    U8 = 5, "u8", bits: 8, is_float: false;
    /// True or false, one bit each. Casts to 1 or 0.
    Bool = 6, "bool", bits: 1, is_float: false;
    /// +1 or -1, one bit each. A cast to it gives -1 where `x < 0`, so both zeros give +1.
    Bit = 7, "bit", bits: 1, is_float: false;
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Repr::of(*self).name())
    }
}
