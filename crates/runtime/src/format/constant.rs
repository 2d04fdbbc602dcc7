//! How a constant's values lie in the data.

use alloc::vec::Vec;
use core::ops::Range;

use bitgrad_cpu::{Buffer, Encoded};
use bitgrad_ir::{DType, Type};

use super::DATA_ALIGNMENT;
use super::wire::{Reader, Wire, record};
use crate::Error;
use crate::error::damaged;
use crate::limits::Budget;

record! {
    /// One constant.
    pub struct Constant {
        /// The type of its elements.
        pub dtype: DType,
        /// Its shape.
        pub shape: Vec<usize>,
        /// How its elements are stored.
        pub encoding: Encoding,
        /// Where they start in the data.
        pub offset: usize,
    }
}

/// How a constant's elements are stored. Fields of a few bits run on from row to row, lowest bit
/// first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// Each at the width of its dtype.
    Plain,
    /// This many values of the dtype, each in whole bytes, and then each element as a position among them.
    Palette(usize),
}

impl Wire for Encoding {
    fn put(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Plain => 0,
            Self::Palette(entries) => entries,
        }
        .put(out);
    }

    fn take(input: &mut Reader) -> Result<Self, Error> {
        usize::take(input)
            .map(|entries| if entries == 0 { Self::Plain } else { Self::Palette(entries) })
    }
}

impl Encoding {
    /// The most entries that a palette can have.
    pub const MAX_PALETTE: usize = 1 << 16;

    /// The bits that one element takes.
    pub fn bits(self, dtype: DType) -> usize {
        match self {
            Self::Plain => dtype.bits(),
            Self::Palette(entries) => (usize::BITS - (entries.max(2) - 1).leading_zeros()) as usize,
        }
    }

    /// The bytes that a value of this type takes.
    pub fn bytes(self, ty: Type) -> usize {
        let bits = ty.shape.elements() as u64 * self.bits(ty.dtype) as u64;
        self.palette_bytes(ty.dtype) + bits.div_ceil(8) as usize
    }

    fn palette_bytes(self, dtype: DType) -> usize {
        match self {
            Self::Plain => 0,
            Self::Palette(entries) => entries * dtype.bits().div_ceil(8),
        }
    }
}

impl Constant {
    /// Its type.
    pub fn ty(&self) -> Result<Type, Error> {
        Ok(Type::new(self.dtype, &self.shape)?)
    }

    /// Where it lies in data of this length.
    pub(crate) fn range(&self, data_len: usize) -> Result<Range<usize>, Error> {
        let ty = self.ty()?;
        if let Encoding::Palette(entries) = self.encoding {
            let fits = entries <= Encoding::MAX_PALETTE && ty.dtype.bits() > 1;
            require!(Format: fits, "the model is damaged: {ty} cannot have a palette of {entries}");
        }
        let end = self.offset.saturating_add(self.encoding.bytes(ty));
        let fits = end <= data_len && self.offset.is_multiple_of(DATA_ALIGNMENT);
        require!(Format: fits, "the model is damaged: a constant lies outside its data");
        Ok(self.offset..end)
    }

    /// The form of its stored bytes, unless they are laid out as those of any value of its type.
    pub(crate) fn encoded(&self, ty: Type) -> Option<Encoded> {
        (self.encoding != Encoding::Plain || ty.has_spare_bits()).then(|| Encoded {
            palette_bytes: self.encoding.palette_bytes(ty.dtype),
            field_bits: self.encoding.bits(ty.dtype),
        })
    }

    /// Refuses a field that stands for no value.
    pub(crate) fn check(&self, stored: &[u8]) -> Result<(), Error> {
        let (elements, bits) = (self.ty()?.shape.elements(), self.encoding.bits(self.dtype));
        let (palette, fields) = stored.split_at(self.encoding.palette_bytes(self.dtype));
        if let Encoding::Palette(entries) = self.encoding
            && entries < 1 << bits
            && (0..elements as u64)
                .any(|at| field(fields, at * bits as u64, bits) as usize >= entries)
        {
            return Err(damaged("a code is not in its palette"));
        }
        // Kernels may differ on the one pattern of two bits that is no ternary code.
        let (bytes, mask) = if palette.is_empty() { (fields, 0x55) } else { (palette, 1) };
        let all = || bytes.iter().fold(0, |all, byte| all | byte >> 1 & !byte);
        if self.dtype == DType::Ternary && all() & mask != 0 {
            return Err(damaged("a ternary constant holds -2"));
        }
        Ok(())
    }

    /// The constant as any kernel reads it, from bytes that have been [checked](Self::check).
    pub(crate) fn expand(&self, stored: &[u8], memory: &mut Budget) -> Result<Buffer, Error> {
        let ty = self.ty()?;
        let (palette, fields) = stored.split_at(self.encoding.palette_bytes(ty.dtype));
        let columns = ty.shape.columns();
        memory.spend(ty.bytes() as u64)?;
        if self.encoded(ty).is_none() {
            return Ok(Buffer::copy_of(stored)?);
        }
        let mut expanded = Buffer::zeroed(ty.bytes())?;
        let (bits, stored_bits) = (ty.dtype.bits(), self.encoding.bits(ty.dtype));
        let (width, mut next) = (bits.div_ceil(8), 0);
        let mut take = |count: usize| {
            next += count as u64;
            field(fields, next - count as u64, count)
        };
        for row in expanded.chunks_exact_mut(ty.row_bytes().max(1)) {
            if self.encoding == Encoding::Plain {
                for (start, word) in (0..columns * bits).step_by(32).zip(row.as_chunks_mut().0) {
                    *word = take((columns * bits - start).min(32)).to_le_bytes();
                }
                continue;
            }
            for bit in (0..columns).map(|column| column * bits) {
                let entry = &palette[take(stored_bits) as usize * width..][..width];
                match bits {
                    ..8 => row[bit / 8] |= (entry[0] & ((1 << bits) - 1)) << (bit % 8),
                    _ => row[bit / 8..][..width].copy_from_slice(entry),
                }
            }
        }
        Ok(expanded)
    }
}

/// Up to 32 bits, from this bit on.
fn field(bytes: &[u8], start: u64, bits: usize) -> u32 {
    let window = bytes[(start / 8) as usize..]
        .iter()
        .take(5)
        .rev()
        .fold(0, |window, &byte| window << 8 | u64::from(byte));
    (window >> (start % 8) & ((1 << bits) - 1)) as u32
}
