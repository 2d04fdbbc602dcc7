//! The contract of the microkernels, and the choice of an instruction set's.
//!
//! Columns lie in the 32-bit lanes, so nothing is summed across a vector. A lane has four *slots* of
//! a byte or two of 16 bits, as the multiplying instruction wants them, and a slot has as many
//! *fields* of weights as fit. Field `f` of slot `s` is term `f * slots + s` of the lane's word.

/// The [`Tile`]s of a [`Dot`] for weights of `$bits`, compiled with the target features given.
macro_rules! tiles {
    ($($features:literal,)? $dot:ty, $bits:expr, $shapes:tt) => {
        tiles!(@ [$(#[target_feature(enable = $features)])?] $dot, $bits, $shapes)
    };
    (@ [$($attribute:tt)*] $dot:ty, $bits:expr, [$(($rows:literal, $panels:literal)),+]) => {{
        $($attribute)*
        unsafe fn run<const BITS: u32, const ROWS: usize, const VECTORS: usize>(job: &super::Job, step: usize) {
            // SAFETY: the caller's promise.
            unsafe { super::generic::microkernel::<$dot, BITS, ROWS, VECTORS>(job, step) }
        }
        const PANEL_VECTORS: usize =
            super::NR / <<$dot as super::Dot>::Vector as super::Vector>::LANES;
        const {
            &[$(super::Tile {
                rows: $rows,
                panels: $panels,
                run: run::<{ $bits }, $rows, { $panels * PANEL_VECTORS }>,
            }),+]
        }
    }};
}

/// The [`RowKernels`] of a [`Dot`], compiled with the target features given.
macro_rules! row_kernels {
    ($($features:literal,)? $dot:ty) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn multiply(job: &super::RowJob, sums: &mut [i32]) {
            // SAFETY: the caller's promise.
            unsafe { super::row_major::multiply::<$dot>(job, sums) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn transpose(rows: super::Rows, to: &mut [super::Line]) {
            // SAFETY: the caller's promise.
            unsafe { super::row_major::transpose::<<$dot as super::Dot>::Vector>(rows, to) }
        }
        super::RowKernels { multiply, transpose }
    }};
}

/// The [`Microkernels`] of a [`Dot`], for whichever of the listed widths `$bits` is.
macro_rules! microkernels {
    ($name:literal, $($features:literal,)? $dot:ty, $bits:ident in $widths:tt, $shapes:tt) => {
        microkernels!(@ $name, ($($features,)? $dot), $dot, $bits in $widths, $shapes)
    };
    (@ $name:literal, $head:tt, $dot:ty, $bits:ident in [$($width:literal),+], $shapes:tt) => {
        super::Microkernels {
            name: $name,
            terms: <$dot as super::Dot>::TERMS,
            tiles: match $bits {
                $($width => microkernels!(@ $head, $width, $shapes),)+
                _ => unreachable!("no weights are packed at that width"),
            },
            widening: None,
            row_major: row_kernels! $head,
        }
    };
    (@ ($($head:tt)+), $width:literal, $shapes:tt) => { tiles!($($head)+, $width, $shapes) };
}

#[cfg(target_arch = "x86_64")]
#[macro_use]
mod x86;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[macro_use]
mod generic;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod row_major;
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
mod simd128;

pub(super) use self::row_major::{BLOCK, RowJob, RowKernels, Rows};
use crate::Cpu;

/// The columns of a panel.
pub(super) const NR: usize = 16;

/// The rows of the tallest tile.
pub(super) const MR: usize = 6;

/// A word for each column of a panel, which is a cache line.
pub(super) type Line = [u32; NR];

/// How an instruction wants the elements of the left factor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Terms {
    U8,
    I8,
    /// From 0 to 255.
    I16,
}

impl Terms {
    pub const fn bytes(self) -> usize {
        if matches!(self, Self::I16) { 2 } else { 1 }
    }

    /// How many a lane holds.
    pub const fn slots(self) -> usize {
        size_of::<u32>() / self.bytes()
    }
}

/// Some rows times some neighbouring panels. Each sum is the dot product of terms and fields, plus an
/// offset of its column and one of its row, modulo 2^32. Fields of one bit count twice.
pub(super) struct Job<'a> {
    /// The terms of row `r` that meet word `w` start `rows[r] + words[w]` bytes from here.
    pub terms: *const u8,
    pub rows: &'a [usize],
    pub words: &'a [usize],
    /// A panel is a line with its columns' offsets, and then a line for each word.
    pub panels: *const Line,
    pub row_offsets: &'a [i32],
    /// The most words whose products fit 16 bits without a sign, taken two slots at a time.
    pub short_words: usize,
    pub sums: *mut i32,
    /// Whether to store the bits of the nearest `f32` instead.
    pub to_floats: bool,
    pub stride: usize,
}

pub(super) struct Tile {
    pub rows: usize,
    pub panels: usize,
    /// Takes every `step`th panel, which is every one unless it has a single row.
    ///
    /// # Safety
    /// The job has a multiple of `rows` rows, and its pointers are valid for them and those panels.
    pub run: unsafe fn(job: &Job, step: usize),
}

/// What one processor has for one width of weights.
#[derive(Clone, Copy)]
pub(super) struct Microkernels {
    pub name: &'static str,
    pub terms: Terms,
    /// The best first. Each width has ever fewer rows, down to one, and the last has one panel.
    pub tiles: &'static [Tile],
    /// Where many rows gain by it.
    pub widening: Option<Widening>,
    /// They serve only if the width is two bits.
    pub row_major: RowKernels,
}

/// A way to give each field of a panel a byte beforehand.
#[derive(Clone, Copy)]
pub(super) struct Widening {
    /// Writes a line for each field of these words. Fields of one bit are doubled.
    ///
    /// # Safety
    /// It comes from [`Microkernels::new`].
    pub widen: unsafe fn(words: &[Line], to: &mut [Line]),
    /// For the panel that this makes.
    pub tiles: &'static [Tile],
}

impl Microkernels {
    /// Fields of 8 bits are signed, and narrower ones are not.
    pub fn new(cpu: Cpu, bits: u32) -> Self {
        match cpu.isa() {
            #[cfg(target_arch = "x86_64")]
            crate::Isa::Avx2 => avx2::microkernels(cpu.has(crate::Extension::Vnni), bits),
            #[cfg(target_arch = "x86_64")]
            crate::Isa::Avx512 => avx512::microkernels(cpu.has(crate::Extension::Vnni), bits),
            #[cfg(target_arch = "aarch64")]
            crate::Isa::Neon => neon::microkernels(cpu.has(crate::Extension::Dotprod), bits),
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
            crate::Isa::Simd128 => simd128::microkernels(bits),
            _ => portable::microkernels(bits),
        }
    }

    /// The macrokernel: covers a job of any size with tiles.
    ///
    /// # Safety
    /// The job's pointers are valid for its rows and for this many panels.
    pub unsafe fn multiply(&self, job: &Job, panels: usize) {
        let mut first = 0;
        while first < panels {
            let fits = |tile: &&Tile| tile.rows <= job.rows.len() && tile.panels <= panels - first;
            let best = self.tiles.iter().find(fits).expect("a tile of one by one fits");
            let (width, count) = (best.panels, (panels - first) / best.panels);
            // A single row waits for memory, which serves a few long streams best.
            let [advance, step] = if best.rows == 1 { [1, count] } else { [width, 1] };
            for panel in (first..).step_by(advance).take(count) {
                let mut row = 0;
                for tile in self.tiles.iter().filter(|tile| tile.panels == width) {
                    if job.rows.len() - row < tile.rows {
                        continue;
                    }
                    let rows = row..job.rows.len() - (job.rows.len() - row) % tile.rows;
                    row = rows.end;
                    let part = Job {
                        panels: job.panels.wrapping_add(panel * (1 + job.words.len())),
                        sums: job.sums.wrapping_add(rows.start * job.stride + panel * NR),
                        row_offsets: &job.row_offsets[rows.clone()],
                        rows: &job.rows[rows],
                        ..*job
                    };
                    // SAFETY: it is part of the caller's job, and `new` saw the instructions present.
                    unsafe { (tile.run)(&part, step) };
                }
            }
            first += width * count;
        }
    }
}

/// A register of 32-bit lanes.
///
/// # Safety
/// Every method needs the type's instruction set. Pointers are valid for `LANES` lanes, and need
/// not be aligned.
trait Vector: Copy {
    const LANES: usize;

    unsafe fn splat(lane: u32) -> Self;
    unsafe fn load(from: *const u32) -> Self;
    unsafe fn store(self, to: *mut u32);
    /// Wraps.
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn xor(self, other: Self) -> Self;
    /// The lanes of the two in turn.
    unsafe fn interleave(self, other: Self) -> [Self; 2];
    /// `lane >> shift & mask`.
    unsafe fn field(self, shift: u32, mask: u32) -> Self;
    /// The low or the high byte of each 16 bits, with its sign extended.
    unsafe fn signed_byte(self, is_high: bool) -> Self;
    /// The bits of the nearest `f32`.
    unsafe fn to_floats(self) -> Self;
}

/// A way to add the products of a lane's slots to its sum.
///
/// # Safety
/// Every method needs the type's instruction set.
trait Dot {
    type Vector: Vector;
    type Sum: Copy;
    const TERMS: Terms;
    /// Whether a sum has room for only [`Job::short_words`].
    const IS_SHORT: bool = false;

    unsafe fn zero() -> Self::Sum;
    unsafe fn add(sum: Self::Sum, terms: Self::Vector, weights: Self::Vector) -> Self::Sum;
    unsafe fn total(sum: Self::Sum) -> Self::Vector;

    /// Starts one of the two sums of a [`BLOCK`] with its first products.
    #[inline(always)]
    unsafe fn begin_block(terms: Self::Vector, weights: Self::Vector) -> Self::Sum {
        // SAFETY: the trait's contract.
        unsafe { Self::add(Self::zero(), terms, weights) }
    }

    /// The total of its even and its odd fields. A short sum of the odd ones is four times too large.
    #[inline(always)]
    unsafe fn end_block([even, odd]: [Self::Sum; 2]) -> Self::Vector {
        // SAFETY: the trait's contract.
        unsafe { Self::total(even).add(Self::total(odd)) }
    }

    /// Starts a sum of products that are four times too large. Only a short sum has such a one.
    #[inline(always)]
    unsafe fn quadrupled_zero() -> Self::Sum {
        // SAFETY: the trait's contract.
        unsafe { Self::zero() }
    }

    /// Adds a quarter of such a sum.
    #[inline(always)]
    unsafe fn add_quarter(_sum: Self::Sum, _quadrupled: Self::Sum) -> Self::Sum {
        unreachable!("only a short sum has a quadrupled one")
    }
}
