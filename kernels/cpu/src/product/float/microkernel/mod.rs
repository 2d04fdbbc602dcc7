//! The microkernel of each instruction set. A port supplies a [`Vector`] and the shapes of register
//! tile that fit, and `kernels!` compiles the generic loops for them.

use half::f16;

use super::few_rows::FewRows;
use super::macrokernel::{LaneAxis, TileShape};
use super::matrix::{Matrix, Placement};
use crate::Cpu;

/// Compiles the generic loops for one [`Vector`], as `KERNELS`. A tile that is `wide` vectors wide
/// has `MR` or `MR_EDGE` rows, and the `flat` one has a single row.
macro_rules! kernels {
    (
        $(#[$feature:meta])? $name:literal, $vector:ty,
        wide: [$($wide:literal),+], flat: $flat:literal
    ) => {
        use $crate::product::float::few_rows::{self, FewRows};
        use $crate::product::float::matrix::{self, Matrix, Placement};
        use $crate::product::float::macrokernel::{self, Macrokernel, LaneAxis, MR_NARROW, MR_EDGE, TileShape, MR};

        $(#[$feature])?
        unsafe fn microkernel<const ROWS: usize, const VECTORS: usize, const LANES: u8>(
            block: &Macrokernel,
            rows: core::ops::Range<usize>,
            columns: core::ops::Range<usize>,
        ) {
            // SAFETY: the caller keeps the same contract.
            unsafe { macrokernel::microkernel::<$vector, ROWS, VECTORS, LANES>(block, rows, columns) }
        }

        $(#[$feature])?
        unsafe fn widen(from: &Matrix, to: &mut [f32], placement: Placement) {
            // SAFETY: the caller keeps the same contract.
            unsafe { matrix::widen::<$vector>(from, to, placement) }
        }

        $(#[$feature])?
        unsafe fn transpose(from: &[f32], step: usize, shape: [usize; 2], to: &mut [f32]) {
            // SAFETY: the caller keeps the same contract.
            unsafe { matrix::transpose::<$vector>(from, step, shape, to) }
        }

        $(#[$feature])?
        unsafe fn few_rows(job: &FewRows) {
            if cfg!(feature = "integer") {
                // SAFETY: the caller keeps the same contract.
                unsafe { few_rows::multiply::<$vector, $flat>(job) }
            }
        }

        const fn shape<const ROWS: usize, const VECTORS: usize, const LANES: u8>() -> TileShape {
            let microkernel = microkernel::<ROWS, VECTORS, LANES>;
            TileShape { vectors: VECTORS, max_rows: usize::MAX, microkernel, short: None }
        }

        const fn wide<const VECTORS: usize, const LANES: u8>() -> TileShape {
            TileShape { short: Some(microkernel::<MR_EDGE, VECTORS, LANES>), ..shape::<MR, VECTORS, LANES>() }
        }

        const COLUMNS: u8 = LaneAxis::Columns as u8;
        const GROUPS: u8 = LaneAxis::Groups as u8;
        const TERMS: u8 = LaneAxis::Terms as u8;

        pub(super) static KERNELS: super::Port = super::Port {
            names: [
                concat!($name, " float"),
                concat!($name, " float depthwise"),
                concat!($name, " float dot"),
            ],
            lanes: <$vector as Vector>::LANES,
            nr: <$vector as Vector>::LANES * <$vector as Vector>::NR_VECTORS,
            shapes: [
                &[
                    TileShape { max_rows: 2, ..shape::<1, $flat, COLUMNS>() },
                    $(wide::<$wide, COLUMNS>(),)+
                    shape::<MR_NARROW, 1, COLUMNS>(),
                ],
                &[wide::<2, GROUPS>(), shape::<MR_NARROW, 1, GROUPS>()],
                &[
                    TileShape { max_rows: 1, ..shape::<1, 8, TERMS>() },
                    shape::<MR_EDGE, 3, TERMS>(),
                    shape::<MR_NARROW, 1, TERMS>(),
                ],
            ],
            widen,
            transpose,
            few_rows,
        };
    };
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
mod neon;
mod portable;
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
mod simd128;

/// No vector is longer.
pub(super) const MAX_LANES: usize = 16;

/// A register of `f32`.
///
/// Every method requires that the processor has the instruction set, and that the elements that it
/// names lie within one allocation. No pointer needs more than its element's alignment.
pub(super) trait Vector: Copy {
    const LANES: usize;
    /// NR, in vectors: one row of a packed panel, and the width of the widest tile of MR rows.
    const NR_VECTORS: usize;
    /// The side of the square that [`Vector::transpose`] moves.
    const SQUARE: usize;

    unsafe fn splat(x: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn add(self, other: Self) -> Self;
    /// `self * factor + sum`, fused where the instruction set can.
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self;

    /// The sum of the lanes.
    unsafe fn total(self) -> f32;

    /// Sets `to[j * to_step + i]` to `from[i * from_step + j]`, for `i` and `j` below `SQUARE`.
    unsafe fn transpose(from: *const f32, from_step: usize, to: *mut f32, to_step: usize);

    /// `count` elements, fewer than `LANES`, and then zeros.
    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the caller vouches for `count` elements, and the array holds a vector.
        unsafe {
            lanes.as_mut_ptr().copy_from_nonoverlapping(from, count);
            Self::load(lanes.as_ptr())
        }
    }

    /// The first `count` lanes, fewer than `LANES`.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the caller vouches for `count` elements, and the array holds a vector.
        unsafe {
            self.store(lanes.as_mut_ptr());
            to.copy_from_nonoverlapping(lanes.as_ptr(), count);
        }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the caller vouches for `LANES` elements, and the array holds a vector.
        unsafe {
            for (i, lane) in lanes[..Self::LANES].iter_mut().enumerate() {
                *lane = f16::from_bits(*from.add(i)).to_f32();
            }
            Self::load(lanes.as_ptr())
        }
    }

    /// Integers of 2, 4 or 8 `bits` each, lowest first, from bit `skip` on. That is 0 unless they
    /// end within the first 32. `sign` is a field's sign bit, or 0.
    #[inline(always)]
    unsafe fn from_fields(fields: u128, skip: usize, bits: usize, sign: u32) -> Self {
        let mut lanes = [0.0; MAX_LANES];
        for (i, lane) in lanes[..Self::LANES].iter_mut().enumerate() {
            let field = (fields >> (skip + i * bits)) as u32 & ((1 << bits) - 1);
            *lane = (field ^ sign).wrapping_sub(sign).cast_signed() as f32;
        }
        // SAFETY: the array holds a vector.
        unsafe { Self::load(lanes.as_ptr()) }
    }
}

/// All that is compiled once per instruction set. The arrays are indexed by [`LaneAxis`].
struct Port {
    names: [&'static str; 3],
    lanes: usize,
    nr: usize,
    /// Widest first, down to a single vector.
    shapes: [&'static [TileShape]; 3],
    widen: unsafe fn(&Matrix, &mut [f32], Placement),
    transpose: unsafe fn(&[f32], usize, [usize; 2], &mut [f32]),
    few_rows: unsafe fn(&FewRows),
}

/// The microkernels and packing routines of an instruction set that this processor has.
#[derive(Clone, Copy)]
pub(super) struct Microkernels(&'static Port);

impl Microkernels {
    pub fn new(cpu: Cpu) -> Self {
        Self(match cpu.isa() {
            #[cfg(target_arch = "x86_64")]
            crate::Isa::Avx2 => &avx2::KERNELS,
            #[cfg(target_arch = "x86_64")]
            crate::Isa::Avx512 => &avx512::KERNELS,
            #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
            crate::Isa::Neon => &neon::KERNELS,
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
            crate::Isa::Simd128 => &simd128::KERNELS,
            _ => &portable::KERNELS,
        })
    }

    pub fn name(self, lanes: LaneAxis) -> &'static str {
        self.0.names[lanes as usize]
    }

    pub fn lanes(self) -> usize {
        self.0.lanes
    }

    /// The columns in a panel of the right factor.
    pub fn nr(self) -> usize {
        self.0.nr
    }

    pub fn shapes(self, lanes: LaneAxis) -> &'static [TileShape] {
        self.0.shapes[lanes as usize]
    }

    /// See [`super::matrix::widen`].
    pub fn widen(self, from: &Matrix, to: &mut [f32], placement: Placement) {
        // SAFETY: a `Cpu` proves that its instruction set is present.
        unsafe { (self.0.widen)(from, to, placement) }
    }

    /// # Safety
    /// [`super::few_rows::applies`], and no other thread uses the same sums.
    pub unsafe fn few_rows(self, job: &FewRows) {
        // SAFETY: a `Cpu` proves that its instruction set is present.
        unsafe { (self.0.few_rows)(job) }
    }

    /// See [`super::matrix::transpose`].
    pub fn transpose(self, from: &[f32], step: usize, shape: [usize; 2], to: &mut [f32]) {
        // SAFETY: a `Cpu` proves that its instruction set is present.
        unsafe { (self.0.transpose)(from, step, shape, to) }
    }
}
