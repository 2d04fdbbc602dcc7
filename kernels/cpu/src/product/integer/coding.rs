//! Reads the elements of any code type as bytes without a sign, which differ from them by a constant.

use bitgrad_ir::DType;

use crate::Cpu;
use crate::product::vectorized;

/// An element is `offset + byte`, where the byte is `(field ^ flip) << doubles`.
#[derive(Clone, Copy)]
pub(super) struct Coding {
    pub bits: u32,
    flip: u8,
    pub doubles: bool,
    pub offset: i32,
}

impl Coding {
    pub fn of(dtype: DType) -> Self {
        let bits = dtype.bits() as u32;
        let sign = if dtype.is_signed() { 1 << (bits - 1) } else { 0 };
        match dtype {
            DType::Bit => Self { bits, flip: 1, doubles: true, offset: -1 },
            _ => Self { bits, flip: sign, doubles: false, offset: -i32::from(sign) },
        }
    }

    /// For whoever takes the bytes as `i8`. Those of a narrow type fit as they are.
    pub fn signed(self) -> Self {
        match self.bits {
            8 => Self { flip: self.flip ^ 0x80, offset: self.offset + 0x80, ..self },
            _ => self,
        }
    }

    /// For whoever doubles the bytes later.
    pub fn undoubled(self) -> Self {
        Self { doubles: false, ..self }
    }

    /// What turns each element of a word into its byte, apart from doubling it.
    pub fn flips(self) -> u32 {
        u32::from(self.flip) * (u32::MAX / ((1 << self.bits) - 1))
    }

    /// No byte is larger.
    pub fn largest(self) -> usize {
        ((1 << self.bits) - 1) << u32::from(self.doubles)
    }

    /// The byte of an element of a row.
    #[inline]
    pub fn byte(self, row: &[u8], column: usize) -> u8 {
        let bit = column * self.bits as usize;
        let field = row[bit / 8] >> (bit % 8) & u8::MAX >> (8 - self.bits);
        (field ^ self.flip) << u32::from(self.doubles)
    }

    /// The bytes of a row's elements, from column `first` on.
    #[inline]
    pub fn decode(self, cpu: Cpu, row: &[u8], first: usize, bytes: &mut [u8]) {
        if bytes.len() > 4 {
            return self.decode_many(cpu, row, first, bytes);
        }
        bytes.iter_mut().zip(first..).for_each(|(byte, column)| *byte = self.byte(row, column));
    }

    fn decode_many(self, cpu: Cpu, row: &[u8], first: usize, bytes: &mut [u8]) {
        vectorized(
            cpu,
            #[inline(always)]
            || match self.bits {
                1 => self.unpack(row, first, bytes, |byte| {
                    let nibbles = (u64::from(byte) | u64::from(byte) << 28) & 0xF_0000_000F;
                    let pairs = (nibbles | nibbles << 14) & 0x0003_0003_0003_0003;
                    let bits = (pairs | pairs << 7) & 0x0101_0101_0101_0101;
                    (bits << u32::from(self.doubles)).to_le_bytes()
                }),
                2 => self.unpack(row, first, bytes, |byte| {
                    let nibbles = (u32::from(byte) | u32::from(byte) << 12) & 0x000F_000F;
                    ((nibbles | nibbles << 6) & 0x0303_0303).to_le_bytes()
                }),
                4 => self.unpack(row, first, bytes, |byte| {
                    ((u16::from(byte) | u16::from(byte) << 4) & 0x0F0F).to_le_bytes()
                }),
                _ => self.unpack(row, first, bytes, |byte| [byte]),
            },
        );
    }

    /// `spread` gives each of a byte's fields a byte of its own.
    #[inline(always)]
    fn unpack<const FIELDS: usize>(
        self,
        row: &[u8],
        first: usize,
        bytes: &mut [u8],
        spread: impl Fn(u8) -> [u8; FIELDS],
    ) {
        let flips = self.flip * (u8::MAX / (u8::MAX >> (8 - 8 / FIELDS)));
        let (head, rest) = bytes.split_at_mut(bytes.len().min(first.wrapping_neg() % FIELDS));
        let (whole, tail) = rest.as_chunks_mut::<FIELDS>();
        let packed = &row[(first + head.len()) / FIELDS..][..whole.len()];
        for (bytes, &packed) in whole.iter_mut().zip(packed) {
            *bytes = spread(packed ^ flips);
        }
        let last = first + head.len() + whole.len() * FIELDS;
        for (byte, column) in head.iter_mut().zip(first..).chain(tail.iter_mut().zip(last..)) {
            *byte = self.byte(row, column);
        }
    }
}
