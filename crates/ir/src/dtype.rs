use core::fmt;
use core::ops::RangeInclusive;

use crate::Enumeration;

/// Elements of fewer than 8 bits are packed. They lie along the last axis in little-endian `u32`
/// words, first element in the lowest bits. Each row starts a new word, and its spare bits are 0.
pub const WORD_BITS: usize = 32;

/// Declares [`DType`] and [`Repr`] from one table, with a row for each type.
macro_rules! dtypes {
    ($($(#[$doc:meta])+ $variant:ident = $code:literal, $name:literal, bits: $bits:literal, is_float: $is_float:literal $(, codes: $codes:expr)?;)+) => {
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
            #[inline]
            pub const fn bits(self) -> usize {
                match self {
                    $(Self::$variant => $bits,)+
                }
            }

            /// The least and the greatest value, for a type of quantized codes: the integers of up
            /// to 8 bits, and [`Bit`](Self::Bit). Products take these as they are.
            #[inline]
            pub const fn codes(self) -> Option<RangeInclusive<i32>> {
                match self {
                    $($(Self::$variant => Some($codes),)?)+
                    _ => None,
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
    /// Raw pixels, and codes from 0 to 255. Arithmetic widens this and the other integers of up to
    /// 8 bits to `I32`, or to a float type. A cast to one of them truncates and saturates.
    U8 = 5, "u8", bits: 8, is_float: false, codes: 0..=255;
    /// True or false, one bit each. Casts to 1 or 0.
    Bool = 6, "bool", bits: 1, is_float: false;
    /// +1 or -1, one bit each. A cast to it gives -1 where `x < 0`, so both zeros give +1.
    Bit = 7, "bit", bits: 1, is_float: false, codes: -1..=1;
    /// -1, 0 or +1, two bits each.
    Ternary = 8, "ternary", bits: 2, is_float: false, codes: -1..=1;
    /// Codes from -2 to 1, two bits each.
    I2 = 9, "i2", bits: 2, is_float: false, codes: -2..=1;
    /// Codes from 0 to 3, two bits each.
    U2 = 10, "u2", bits: 2, is_float: false, codes: 0..=3;
    /// Codes from -8 to 7, four bits each.
    I4 = 11, "i4", bits: 4, is_float: false, codes: -8..=7;
    /// Codes from 0 to 15, four bits each.
    U4 = 12, "u4", bits: 4, is_float: false, codes: 0..=15;
    /// Codes from -128 to 127.
    I8 = 13, "i8", bits: 8, is_float: false, codes: -128..=127;
}

/// The pattern of every [`Repr`] that is an integer of up to 8 bits. Code that matches on it must
/// take all else from [`DType::bits`] and [`DType::codes`].
#[macro_export]
macro_rules! narrow_integers {
    () => {
        $crate::Repr::Ternary
            | $crate::Repr::I2
            | $crate::Repr::U2
            | $crate::Repr::I4
            | $crate::Repr::U4
            | $crate::Repr::I8
            | $crate::Repr::U8
    };
}

// What kernels need to know. It is no part of the stable API.
#[doc(hidden)]
impl DType {
    /// Whether it has [`codes`](Self::codes).
    #[inline]
    pub const fn is_code(self) -> bool {
        self.codes().is_some()
    }

    /// Whether it is an integer of up to 8 bits: any code but `Bit`.
    #[inline]
    pub const fn is_narrow_integer(self) -> bool {
        matches!(Repr::of(self), narrow_integers!())
    }

    /// Whether it has negative codes. Except in `Bit`, they are in two's complement.
    #[inline]
    pub const fn is_signed(self) -> bool {
        matches!(self.codes(), Some(codes) if *codes.start() < 0)
    }

    /// The code that the low [`bits`](Self::bits) of `field` hold.
    #[inline]
    pub const fn decode(self, field: u32) -> i32 {
        let spare = WORD_BITS - self.bits();
        match self {
            Self::Bit => 1 - 2 * (field & 1).cast_signed(),
            _ if self.is_signed() => (field << spare).cast_signed() >> spare,
            _ => (field << spare >> spare).cast_signed(),
        }
    }

    /// The field that holds a code, with zeros above it.
    #[inline]
    pub const fn encode(self, code: i32) -> u32 {
        match self {
            Self::Bit => (code < 0) as u32,
            _ => code.cast_unsigned() & u32::MAX >> (WORD_BITS - self.bits()),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Repr::of(*self).name())
    }
}
