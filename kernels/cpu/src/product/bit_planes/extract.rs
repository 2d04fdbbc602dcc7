//! Takes one plane out of a matrix of codes.

use bitgrad_ir::{DType, WORD_BITS};

use super::decomposition::Plane;
use super::task_rows;
use crate::Cpu;
use crate::product::vectorized;

/// A matrix of codes, as a tensor holds it.
#[derive(Clone, Copy)]
pub(super) struct Codes<'a> {
    pub dtype: DType,
    pub columns: usize,
    pub row_bytes: usize,
    pub bytes: &'a [u8],
}

impl Codes<'_> {
    pub fn rows(&self) -> usize {
        self.bytes.len() / self.row_bytes
    }

    /// Of a row of one plane.
    pub fn row_words(&self) -> usize {
        self.columns.div_ceil(WORD_BITS)
    }

    /// Writes the plane as a matrix of `DType::Bit`.
    pub fn extract(&self, cpu: Cpu, plane: Plane, bits: &mut [u32]) {
        let (words, extract) = (self.row_words(), extractor(self.dtype));
        cpu.for_chunks(bits, task_rows(self.columns) * words, &|start, bits| {
            let (bytes, rows) = (&self.bytes[start / words * self.row_bytes..], bits.len() / words);
            // Rows that end on words are one long row.
            let joined = if self.columns.is_multiple_of(WORD_BITS) { rows } else { 1 };
            let rows = bytes.chunks(joined * self.row_bytes).zip(bits.chunks_mut(joined * words));
            for (bytes, bits) in rows {
                extract(cpu, bytes, plane, bits);
                bits[bits.len() - 1] &= u32::MAX >> (words * WORD_BITS - self.columns);
            }
        });
    }
}

fn extractor(dtype: DType) -> fn(Cpu, &[u8], Plane, &mut [u32]) {
    match dtype.bits() {
        1 => extract_row::<1, 4>,
        2 => extract_row::<2, 8>,
        4 => extract_row::<4, 16>,
        _ => extract_row::<8, 32>,
    }
}

/// A word's worth of codes has `BYTES`. The spare bits of the last word mean nothing.
fn extract_row<const BITS: usize, const BYTES: usize>(
    cpu: Cpu,
    bytes: &[u8],
    plane: Plane,
    bits: &mut [u32],
) {
    let (whole, rest) = bytes.as_chunks::<BYTES>();
    let (bits, last) = bits.split_at_mut(whole.len());
    let picker = Picker::new(plane);
    vectorized(
        cpu,
        #[inline(always)]
        move || {
            bits.iter_mut().zip(whole).for_each(|(word, codes)| *word = picker.word::<BITS>(codes))
        },
    );
    if let [word] = last {
        let mut codes = [0; BYTES];
        codes[..rest.len()].copy_from_slice(rest);
        *word = picker.word::<BITS>(&codes);
    }
}

/// `run` set bits in every `period`.
const fn stripes(run: usize, period: usize) -> u64 {
    let lowest = if period < 64 { u64::MAX / ((1 << period) - 1) } else { 1 };
    lowest * ((1 << run) - 1)
}

/// A plane, as what picks it from the fields.
#[derive(Clone, Copy)]
struct Picker {
    /// A plane is one bit of the field, or the parity of two.
    places: [u32; 2],
    /// All ones if they are two.
    second: u64,
    negation: u32,
}

impl Picker {
    fn new(Plane { field_bits, is_negated }: Plane) -> Self {
        Self {
            places: [field_bits.trailing_zeros(), field_bits.ilog2()],
            second: if field_bits.is_power_of_two() { 0 } else { u64::MAX },
            negation: if is_negated { u32::MAX } else { 0 },
        }
    }

    /// The plane's bits of 32 codes. Shifts do what `pext` would: they vectorize, and run anywhere.
    #[inline(always)]
    fn word<const BITS: usize>(self, codes: &[u8]) -> u32 {
        let mut word = if BITS == 1 { u32::from_le_bytes(codes.as_chunks().0[0]) } else { 0 };
        for (part, &fields) in codes.as_chunks().0.iter().enumerate() {
            let (fields, [low, high]) = (u64::from_le_bytes(fields), self.places);
            let mut bits = (fields >> low ^ fields >> high & self.second) & stripes(1, BITS);
            for run in [1, 2, 4, 8, 16] {
                if run * BITS < 64 {
                    bits = (bits | bits >> (run * (BITS - 1))) & stripes(2 * run, 2 * run * BITS);
                }
            }
            word |= (bits as u32) << (part * 64 / BITS);
        }
        word ^ self.negation
    }
}
