//! What an instruction set supplies: a [`Vector`], and the shapes of tile that fit its registers.

use half::f16;

use super::matrix::{Matrix, Placement};
use super::tile::{Lanes, Strip};
use crate::Cpu;

/// Compiles the generic loops for one [`Vector`], as `KERNELS`. A tile that is `wide` vectors wide
/// has `TALL` or `SHORT` rows, and the `flat` one has a single row.
macro_rules! kernels {
    (
        $(#[$feature:meta])? $name:literal, $vector:ty,
        wide: [$($wide:literal),+], flat: $flat:literal
    ) => {
        use $crate::product::float::matrix::{self, Matrix, Placement};
        use $crate::product::float::tile::{self, Block, Lanes, NARROW, SHORT, Strip, TALL};

        $(#[$feature])?
        unsafe fn cover<const ROWS: usize, const VECTORS: usize, const LANES: u8>(
            block: &Block,
            rows: core::ops::Range<usize>,
            columns: core::ops::Range<usize>,
        ) {
            // SAFETY: the caller keeps the same contract.
            unsafe { tile::cover::<$vector, ROWS, VECTORS, LANES>(block, rows, columns) }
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

        const fn strip<const ROWS: usize, const VECTORS: usize, const LANES: u8>() -> Strip {
            let cover = cover::<ROWS, VECTORS, LANES>;
            Strip { vectors: VECTORS, max_rows: usize::MAX, cover, short: None }
        }

        const fn wide<const VECTORS: usize, const LANES: u8>() -> Strip {
            Strip { short: Some(cover::<SHORT, VECTORS, LANES>), ..strip::<TALL, VECTORS, LANES>() }
        }

        const COLUMNS: u8 = Lanes::Columns as u8;
        const GROUPS: u8 = Lanes::Groups as u8;
        const TERMS: u8 = Lanes::Terms as u8;

        pub(super) static KERNELS: super::Kernels = super::Kernels {
            names: [
                concat!($name, " float"),
                concat!($name, " float depthwise"),
                concat!($name, " float dot"),
            ],
            lanes: <$vector as Vector>::LANES,
            panel: <$vector as Vector>::LANES * <$vector as Vector>::PANEL,
            strips: [
                &[
                    Strip { max_rows: 2, ..strip::<1, $flat, COLUMNS>() },
                    $(wide::<$wide, COLUMNS>(),)+
                    strip::<NARROW, 1, COLUMNS>(),
                ],
                &[wide::<2, GROUPS>(), strip::<NARROW, 1, GROUPS>()],
                &[
                    Strip { max_rows: 1, ..strip::<1, 8, TERMS>() },
                    strip::<SHORT, 3, TERMS>(),
                    strip::<NARROW, 1, TERMS>(),
                ],
            ],
            widen,
            transpose,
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
    /// The vectors in one row of a packed panel: the width of the widest full-height tile.
    const PANEL: usize;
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
}

/// All that is compiled once per instruction set. The arrays are indexed by [`Lanes`].
struct Kernels {
    names: [&'static str; 3],
    lanes: usize,
    panel: usize,
    /// Widest first, down to a single vector.
    strips: [&'static [Strip]; 3],
    widen: unsafe fn(&Matrix, &mut [f32], Placement),
    transpose: unsafe fn(&[f32], usize, [usize; 2], &mut [f32]),
}

/// The kernels of an instruction set that this processor has.
#[derive(Clone, Copy)]
pub(super) struct Machine(&'static Kernels);

impl Machine {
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

    pub fn name(self, lanes: Lanes) -> &'static str {
        self.0.names[lanes as usize]
    }

    pub fn lanes(self) -> usize {
        self.0.lanes
    }

    /// The columns in a panel of the right factor.
    pub fn panel(self) -> usize {
        self.0.panel
    }

    pub fn strips(self, lanes: Lanes) -> &'static [Strip] {
        self.0.strips[lanes as usize]
    }

    /// See [`super::matrix::widen`].
    pub fn widen(self, from: &Matrix, to: &mut [f32], placement: Placement) {
        // SAFETY: a `Cpu` proves that its instruction set is present.
        unsafe { (self.0.widen)(from, to, placement) }
    }

    /// See [`super::matrix::transpose`].
    pub fn transpose(self, from: &[f32], step: usize, shape: [usize; 2], to: &mut [f32]) {
        // SAFETY: a `Cpu` proves that its instruction set is present.
        unsafe { (self.0.transpose)(from, step, shape, to) }
    }
}
