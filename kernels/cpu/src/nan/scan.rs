//! Scans buffers for NaN and for large magnitudes.
//!
//! Without their signs, floats are ordered as their bits are, and NaNs follow infinity.

use bitgrad_ir::{DType, Type};

use crate::Cpu;
use crate::simd::{Lanes, Vectorized};

/// Below this, neither the product of two `f32` overflows, nor a layer's sum of them.
pub const MODERATE: f32 = (1u64 << 60) as f32;

/// Whether every magnitude is less than `limit`, which NaN is not.
pub fn is_within(cpu: Cpu, limit: f32, dtype: DType, bytes: &[u8]) -> bool {
    struct Largest<'a>(&'a [u8], &'a mut i32);
    impl Vectorized for Largest<'_> {
        #[inline(always)]
        fn run<V: Lanes>(self) {
            let mut largest = 0;
            for &bits in self.0.as_chunks().0 {
                largest = largest.max(i32::from_le_bytes(bits) & i32::MAX);
            }
            *self.1 = largest;
        }
    }
    match dtype {
        DType::F32 => {
            let mut largest = 0;
            cpu.vectorized(Largest(bytes, &mut largest));
            largest < limit.to_bits().cast_signed()
        }
        _ => !reaches(limit, 0, dtype, bytes),
    }
}

/// Whether a buffer of this dtype has neither NaN nor an infinity.
pub fn is_finite(dtype: DType, bytes: &[u8]) -> bool {
    !reaches(f32::INFINITY, 0, dtype, bytes)
}

/// Whether a buffer of this dtype has a NaN.
pub fn has_nan(dtype: DType, bytes: &[u8]) -> bool {
    reaches(f32::INFINITY, 1, dtype, bytes)
}

/// The first position along the first axis that holds NaN or an infinity.
pub fn first_non_finite_sample(ty: Type, bytes: &[u8]) -> Option<usize> {
    samples(ty, bytes).position(|sample| !is_finite(ty.dtype, sample))
}

/// A scalar has none.
pub(super) fn samples(ty: Type, bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let count = ty.shape.first().copied().unwrap_or(0);
    bytes.chunks((bytes.len() / count.max(1)).max(1)).take(count)
}

/// Whether any magnitude is at least `beyond` bit patterns past `limit`.
fn reaches(limit: f32, beyond: u64, dtype: DType, bytes: &[u8]) -> bool {
    fn any_from<const N: usize>(least: u64, bytes: &[u8]) -> bool {
        bytes.as_chunks::<N>().0.iter().fold(false, |any, element| {
            let mut bits = [0; 8];
            bits[..N].copy_from_slice(element);
            any | (u64::from_le_bytes(bits) & (u64::MAX >> (65 - 8 * N)) >= least)
        })
    }
    match dtype {
        // Whatever is finite there is moderate.
        DType::F16 => any_from::<2>(0x7c00 + beyond, bytes),
        DType::BF16 => any_from::<2>(u64::from(limit.to_bits() >> 16) + beyond, bytes),
        DType::F32 => any_from::<4>(u64::from(limit.to_bits()) + beyond, bytes),
        DType::F64 => any_from::<8>(f64::from(limit).to_bits() + beyond, bytes),
        _ => {
            debug_assert!(!dtype.is_float(), "each float type has its arm");
            false
        }
    }
}
