//! The vectors that every op but the products is written in.
//!
//! The implementations of [`Lanes`] are private, and [`Cpu::vectorized`] is the only place that
//! names one. So a method can only run on a processor that has its instructions.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[macro_use]
mod macros;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use bitgrad_ir::WORD_BITS;
use bytemuck::cast;
use half::{bf16, f16};

use crate::Cpu;

/// The lanes of a vector: as many as one packed word holds.
pub(crate) const LANES: usize = WORD_BITS;

/// The name of a routine that is written in [`Lanes`], behind that of its instruction set.
macro_rules! name_on {
    ($cpu:expr, $name:literal) => {
        match $cpu.isa() {
            $crate::Isa::Avx2 => concat!("avx2 ", $name),
            $crate::Isa::Avx512 => concat!("avx512 ", $name),
            $crate::Isa::Neon => concat!("neon ", $name),
            $crate::Isa::Simd128 => concat!("simd128 ", $name),
            $crate::Isa::Reference | $crate::Isa::Portable => concat!("portable ", $name),
        }
    };
}
pub(crate) use name_on;

/// Code that is compiled once for each instruction set.
pub(crate) trait Vectorized {
    /// It must be `#[inline(always)]`, as must all that it calls with a `V`. It must not use a `V`
    /// in a closure, which would be compiled without the instruction set.
    fn run<V: Lanes>(self);
}

impl Cpu {
    /// Whether its [`Lanes`] stay in registers. Where that is known when compiling, asking drops
    /// code that would gain nothing.
    #[inline]
    pub(crate) fn has_vector_registers(self) -> bool {
        matches!(self.isa(), crate::Isa::Avx2 | crate::Isa::Avx512 | crate::Isa::Neon)
    }

    /// Whether its registers hold sixteen [`Lanes`]. Small builds do without the code that needs so many.
    #[inline]
    pub(crate) fn has_many_registers(self) -> bool {
        cfg!(feature = "std") && self.isa() == crate::Isa::Avx512
    }

    /// Runs `work` with this instruction set's vectors. Its plain loops get them too.
    #[inline]
    pub(crate) fn vectorized(self, work: impl Vectorized) {
        match self.isa() {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a `Cpu` proves that its instruction set is present.
            crate::Isa::Avx2 => unsafe { avx2::run(work) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a `Cpu` proves that its instruction set is present.
            crate::Isa::Avx512 => unsafe { avx512::run(work) },
            #[cfg(target_arch = "aarch64")]
            crate::Isa::Neon => neon::run(work),
            _ => portable::run(work),
        }
    }
}

/// [`LANES`] values of 32 bits. A mask's lanes are all ones or all zeros.
pub(crate) trait Lanes: Copy {
    /// Whether it stays in registers. If not, specialised loops only make the program larger.
    const IN_REGISTERS: bool = true;
    /// As [`Cpu::has_many_registers`].
    const HAS_MANY_REGISTERS: bool = false;

    fn from_array(lanes: [u32; LANES]) -> Self;
    fn to_array(self) -> [u32; LANES];

    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn div(self, other: Self) -> Self;
    fn sqrt(self) -> Self;
    /// As `Binary::Max`.
    fn max(self, other: Self) -> Self;
    /// As `Binary::Min`.
    fn min(self, other: Self) -> Self;

    /// [`Lanes::max`], for lanes of which none is NaN. Those of `other` may be.
    #[inline(always)]
    fn max_of_number(self, other: Self) -> Self {
        self.max(other)
    }

    fn eq(self, other: Self) -> Self;
    fn lt(self, other: Self) -> Self;
    fn le(self, other: Self) -> Self;
    /// Compares integers.
    fn same_bits(self, other: Self) -> Self;

    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    /// `yes` where this mask is set, and `no` elsewhere.
    fn select(self, yes: Self, no: Self) -> Self;

    /// The mask with a lane for each bit.
    fn unpack(word: u32) -> Self;
    /// A bit for each lane of a mask.
    fn pack(self) -> u32;

    /// Stores it without first reading the memory into the caches, where the processor can.
    ///
    /// # Safety
    /// A vector can be written there, and nothing touches it before [`finish_stores_far`].
    #[inline(always)]
    unsafe fn store_far(self, address: *mut [u32; LANES]) {
        // SAFETY: the caller's promise.
        unsafe { address.write_unaligned(self.to_array()) }
    }

    #[inline(always)]
    fn splat(bits: u32) -> Self {
        Self::from_array([bits; LANES])
    }

    #[inline(always)]
    fn from_bytes(bytes: [u8; LANES]) -> Self {
        Self::from_array(each(bytes, u32::from))
    }

    /// The low byte of each lane.
    #[inline(always)]
    fn to_bytes(self) -> [u8; LANES] {
        each(self.to_array(), |x| x as u8)
    }

    #[inline(always)]
    fn from_nibbles(fields: [u8; LANES / 2]) -> Self {
        Self::from_bytes(cast(each(fields, |x| (u16::from(x) | u16::from(x) << 4) & 0x0F0F)))
    }

    /// The low 4 bits of each lane.
    #[inline(always)]
    fn to_nibbles(self) -> [u8; LANES / 2] {
        each(cast(self.to_bytes()), |x: u16| (x & 0x0F | x >> 4 & 0xF0) as u8)
    }

    #[inline(always)]
    fn from_pairs(fields: [u8; LANES / 4]) -> Self {
        let spread = |x: u32| (x | x << 6 | x << 12 | x << 18) & 0x0303_0303;
        Self::from_bytes(cast(each(fields, |x| spread(x.into()))))
    }

    /// The low 2 bits of each lane.
    #[inline(always)]
    fn to_pairs(self) -> [u8; LANES / 4] {
        // The product has the four fields side by side in its top byte.
        each(cast(self.to_bytes()), |x: u32| {
            ((x & 0x0303_0303).wrapping_mul(0x0104_1040) >> 24) as u8
        })
    }

    /// As `Unary::Round`.
    #[inline(always)]
    fn round(self) -> Self {
        const WHOLE: f32 = (1 << 23) as f32;
        let round =
            |x: f32| if x.abs() < WHOLE { (x.abs() + WHOLE - WHOLE).copysign(x) } else { x };
        Self::from_array(each(self.to_array(), |x| round(f32::from_bits(x)).to_bits()))
    }

    #[inline(always)]
    fn integer_to_float(self) -> Self {
        Self::from_array(each(self.to_array(), |x| (x.cast_signed() as f32).to_bits()))
    }

    /// Truncates and saturates. NaN gives 0.
    #[inline(always)]
    fn float_to_integer(self) -> Self {
        Self::from_array(each(self.to_array(), |x| (f32::from_bits(x) as i32).cast_unsigned()))
    }

    /// Truncates floats to integers within limits, which have 0 between them. NaN gives 0.
    #[inline(always)]
    fn saturate(self, low: f32, high: f32) -> Self {
        Self::from_array(each(self.to_array(), |x| {
            let x = f32::from_bits(x);
            let inside = if x.is_nan() {
                0.0
            } else if x < low {
                low
            } else if x > high {
                high
            } else {
                x
            };
            (inside as i32).cast_unsigned()
        }))
    }

    /// Rounds if asked to, and then [saturates](Lanes::saturate). Only each lane's low byte is defined.
    #[inline(always)]
    fn to_codes<const ROUNDS: bool>(self, [low, high]: [f32; 2]) -> Self {
        if ROUNDS { self.round() } else { self }.saturate(low, high)
    }

    #[inline(never)]
    fn from_f16(halves: [u16; LANES]) -> Self {
        Self::from_array(each(halves, |x| f16::from_bits(x).to_f32().to_bits()))
    }

    /// Rounds to nearest even.
    #[inline(never)]
    fn to_f16(self) -> [u16; LANES] {
        each(self.to_array(), |x| f16::from_f32(f32::from_bits(x)).to_bits())
    }

    #[inline(always)]
    fn from_bf16(halves: [u16; LANES]) -> Self {
        Self::from_array(each(halves, |x| u32::from(x) << 16))
    }

    /// For lanes that [`Lanes::round_to_bf16`] would not change.
    #[inline(always)]
    fn to_bf16(self) -> [u16; LANES] {
        each(self.to_array(), |x| (x >> 16) as u16)
    }

    #[inline(always)]
    fn round_to_f16(self) -> Self {
        Self::from_f16(self.to_f16())
    }

    #[inline(never)]
    fn round_to_bf16(self) -> Self {
        Self::from_bf16(each(self.to_array(), |x| bf16::from_f32(f32::from_bits(x)).to_bits()))
    }
}

/// Puts this thread's [`Lanes::store_far`] in order with all its later stores.
#[inline]
pub(crate) fn finish_stores_far() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of the target.
    unsafe {
        core::arch::x86_64::_mm_sfence();
    }
}

/// `array::map`, but sure to be inlined.
#[inline(always)]
fn each<T: Copy, U: Copy + Default, const N: usize>(lanes: [T; N], f: impl Fn(T) -> U) -> [U; N] {
    let mut results = [U::default(); N];
    for (result, &lane) in results.iter_mut().zip(&lanes) {
        *result = f(lane);
    }
    results
}
