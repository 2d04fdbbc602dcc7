//! The microkernel, written once for any [`Dot`], and the choice of an instruction set's.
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
        unsafe fn run<const BITS: u32, const ROWS: usize, const VECTORS: usize>(job: &super::Job) {
            // SAFETY: the caller's promise.
            unsafe { super::microkernel::<$dot, BITS, ROWS, VECTORS>(job) }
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
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
mod simd128;

use core::sync::atomic::{Ordering, compiler_fence};

use crate::Cpu;
use crate::prefetch::prefetch;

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
    /// # Safety
    /// The job has a multiple of `rows` rows, and its pointers are valid for them and for `panels`
    /// panels.
    pub run: unsafe fn(&Job),
}

/// What one processor has for one width of weights.
#[derive(Clone, Copy)]
pub(super) struct Microkernels {
    pub name: &'static str,
    pub terms: Terms,
    /// The best first. Each width ends with a tile of one row, and the list with one of one panel.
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
        let mut panel = 0;
        while panel < panels {
            let fits = |tile: &&Tile| tile.rows <= job.rows.len() && tile.panels <= panels - panel;
            let width = self.tiles.iter().find(fits).expect("a tile of one by one fits").panels;
            let mut row = 0;
            for tile in self.tiles.iter().filter(|tile| tile.panels == width) {
                let rows = row..job.rows.len() - (job.rows.len() - row) % tile.rows;
                row = rows.end;
                let part = Job {
                    panels: job.panels.wrapping_add(panel * (1 + job.words.len())),
                    sums: job.sums.wrapping_add(rows.start * job.stride + panel * NR),
                    row_offsets: &job.row_offsets[rows.clone()],
                    rows: &job.rows[rows],
                    ..*job
                };
                // SAFETY: it is a part of the caller's job, and `new` saw the instructions present.
                unsafe { (tile.run)(&part) };
            }
            panel += width;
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
}

/// Repeats the body for each index below a constant. A loop would not always be unrolled, and its
/// arrays would then leave the registers.
macro_rules! unrolled {
    ($index:ident < $count:expr, [$($value:literal)+], $body:block) => {
        const { assert!($count <= [$($value),+].len()) };
        $(if const { $value < $count } {
            let $index: usize = $value;
            $body
        })+
    };
}

/// # Safety
/// As for [`Tile::run`], on a processor that has the instructions of `D`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "each index serves several arrays")]
unsafe fn microkernel<D: Dot, const BITS: u32, const ROWS: usize, const VECTORS: usize>(job: &Job) {
    let lanes = D::Vector::LANES;
    let (panels, panel_lanes) = (VECTORS * lanes / NR, (1 + job.words.len()) * NR);
    let place = |vector: usize| vector * lanes / NR * panel_lanes + vector * lanes % NR;
    let first = job.panels.cast::<u32>();
    let tiles = job.rows.as_chunks::<ROWS>().0.iter().zip(job.row_offsets.as_chunks::<ROWS>().0);
    let mut tile_sums = job.sums.cast::<u32>();

    for (tile, (rows, row_offsets)) in tiles.enumerate() {
        let rows: [_; ROWS] = core::array::from_fn(|row| job.terms.wrapping_add(rows[row]));
        let mut line = first.wrapping_add(NR);
        // The tiles share the work of asking for the next panels. A single row does it all.
        let mut ahead = first.wrapping_add((panels + tile % panels) * panel_lanes);
        let asked = if ROWS == 1 { panels * NR } else { NR };

        /// Stores a value in each vector of the tile, given its place and its offsets.
        macro_rules! store {
            (|$row:ident, $vector:ident, $to:ident, $offsets:ident| $value:expr) => {
                let mut columns = [D::Vector::splat(0); VECTORS];
                for vector in 0..VECTORS {
                    columns[vector] = D::Vector::load(first.add(place(vector)));
                }
                unrolled!($row < ROWS, [0 1 2 3 4 5], {
                    let offset = D::Vector::splat(row_offsets[$row].cast_unsigned());
                    for $vector in 0..VECTORS {
                        let $to = tile_sums.add($row * job.stride + $vector * lanes);
                        let $offsets = columns[$vector].add(offset);
                        $value.store($to);
                    }
                });
            };
        }

        // SAFETY: the caller's promise.
        unsafe {
            if D::IS_SHORT {
                store!(|row, vector, to, offsets| offsets);
            }
            let mut rest = job.words;
            while !rest.is_empty() {
                let words;
                (words, rest) = rest.split_at(rest.len().min(if D::IS_SHORT {
                    job.short_words
                } else {
                    usize::MAX
                }));
                let mut sums = [[D::zero(); VECTORS]; ROWS];
                for &word in words {
                    prefetch(ahead, asked);
                    unrolled!(field < 8 * D::TERMS.bytes() / BITS as usize, [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15], {
                        if ROWS > 1 {
                            // Loads the line again, as there are no registers to keep it in.
                            compiler_fence(Ordering::SeqCst);
                        }
                        let mut weights = [D::Vector::splat(0); VECTORS];
                        for vector in 0..VECTORS {
                            let packed = D::Vector::load(line.add(place(vector)));
                            weights[vector] = widen(packed, D::TERMS, BITS, field);
                        }
                        for row in 0..ROWS {
                            let terms = rows[row].add(word).cast::<u32>().add(field);
                            let terms = D::Vector::splat(terms.read_unaligned());
                            for vector in 0..VECTORS {
                                sums[row][vector] = D::add(sums[row][vector], terms, weights[vector]);
                            }
                        }
                    });
                    (line, ahead) = (line.add(NR), ahead.wrapping_add(asked));
                }
                let to_floats = job.to_floats && rest.is_empty();
                store!(|row, vector, to, offsets| {
                    let total = D::total(sums[row][vector]);
                    let total = if BITS == 1 { total.add(total) } else { total };
                    let sum = total.add(if D::IS_SHORT { D::Vector::load(to) } else { offsets });
                    if to_floats { sum.to_floats() } else { sum }
                });
            }
        }
        tile_sums = tile_sums.wrapping_add(ROWS * job.stride);
    }
}

/// One field of each slot, as the whole slot.
///
/// # Safety
/// The processor has the instructions of `V`.
#[inline(always)]
unsafe fn widen<V: Vector>(packed: V, terms: Terms, bits: u32, field: usize) -> V {
    let ones = if terms.bytes() == 1 { 0x0101_0101 } else { 0x0001_0001 };
    // SAFETY: the caller's promise.
    unsafe {
        match (bits, terms.bytes()) {
            (8, 1) => packed,
            (8, _) => packed.signed_byte(field == 1),
            _ => packed.field(field as u32 * bits, ones * ((1 << bits) - 1)),
        }
    }
}
