//! The microkernels and packing routines: written once over [`Vector`], and compiled for each
//! instruction set.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx2_loop;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod cache;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod signs;
mod tables;

use bitgrad_ir::WORD_BITS;

use crate::Cpu;
pub(super) use tables::{TableSweep, Tables};

/// The floats that one lookup adds: a cache line.
pub(super) const LANES: usize = 16;

/// The terms of one block along K: a bit of a `u64` for each.
pub(super) const KC: usize = 64;

/// One row of a register tile, or one entry of a table: NR floats.
pub(super) type Line = [f32; LANES];

/// A [`Line`] in registers.
///
/// # Safety
/// Every method requires the implementation's instruction set.
trait Vector: Copy {
    unsafe fn load(line: &Line) -> Self;
    unsafe fn store(self, line: &mut Line);
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn sub(self, other: Self) -> Self;

    /// Lane `j` of `target[i * step]` becomes lane `i` of `rows[j]`.
    unsafe fn transpose(rows: [&Line; LANES], target: &mut [Line], step: usize);

    /// Lets a loop of the port's own take the first rows of [`LutKernels::accumulate`], and returns
    /// how many it took.
    #[inline(always)]
    unsafe fn add_first_rows(_: &Tables, _: TableSweep, _signs: &[u64], _: &mut [Line]) -> usize {
        0
    }
}

/// One instruction set's loops.
struct Loops {
    name: &'static str,
    tabulate: unsafe fn(&[Line; KC], TableSweep, &mut Tables),
    accumulate: unsafe fn(&Tables, TableSweep, &[u64], &mut [Line]),
    rows_to_lanes: unsafe fn(&[&[Line]; LANES], &mut [Line]),
    lanes_to_rows: unsafe fn(&[Line], &mut [Line], usize),
    splice_signs: unsafe fn([&[u64]; 2], u32, u64, &mut [u64]),
    copy: unsafe fn(&[f32], usize, &mut [Line]),
    transpose_signs: unsafe fn(&[u32; KC], &mut [u64; WORD_BITS]),
}

/// Defines `LOOPS` for a [`Vector`]. Twice `rows` of them must fit the registers.
macro_rules! loops {
    ($name:literal, $vector:ty, rows = $rows:literal $(, $features:literal)?) => {
        pub(super) static LOOPS: super::Loops = {
            use super::{KC, TableSweep, Tables};

            $(#[target_feature(enable = $features)])?
            fn tabulate(terms: &[Line; KC], sweep: TableSweep, tables: &mut Tables) {
                // SAFETY: this function has the vector's instruction set.
                unsafe { super::tables::tabulate::<$vector>(terms, sweep, tables) }
            }

            $(#[target_feature(enable = $features)])?
            fn accumulate(tables: &Tables, sweep: TableSweep, signs: &[u64], sums: &mut [Line]) {
                // SAFETY: this function has the vector's instruction set.
                unsafe { super::tables::accumulate::<$vector, $rows>(tables, sweep, signs, sums) }
            }

            $(#[target_feature(enable = $features)])?
            fn rows_to_lanes(rows: &[&[Line]; super::LANES], lanes: &mut [Line]) {
                // SAFETY: this function has the vector's instruction set.
                unsafe { super::rows_to_lanes::<$vector>(rows, lanes) }
            }

            $(#[target_feature(enable = $features)])?
            fn lanes_to_rows(lanes: &[Line], rows: &mut [Line], step: usize) {
                // SAFETY: this function has the vector's instruction set.
                unsafe { super::lanes_to_rows::<$vector>(lanes, rows, step) }
            }

            $(#[target_feature(enable = $features)])?
            fn splice_signs(blocks: [&[u64]; 2], shift: u32, mask: u64, signs: &mut [u64]) {
                super::signs::splice(blocks, shift, mask, signs);
            }

            $(#[target_feature(enable = $features)])?
            fn transpose_signs(rows: &[u32; KC], columns: &mut [u64; bitgrad_ir::WORD_BITS]) {
                super::signs::transpose(rows, columns);
            }

            $(#[target_feature(enable = $features)])?
            fn copy(source: &[f32], step: usize, target: &mut [Line]) {
                // SAFETY: this function has the vector's instruction set.
                unsafe { super::copy::<$vector>(source, step, target) }
            }

            super::Loops {
                name: $name,
                tabulate,
                accumulate,
                rows_to_lanes,
                lanes_to_rows,
                splice_signs,
                copy,
                transpose_signs,
            }
        };
    };
}
use loops;

/// The loops of an instruction set that is present.
#[derive(Clone, Copy)]
pub(super) struct LutKernels {
    loops: &'static Loops,
    tables_fit_cache: bool,
}

impl LutKernels {
    pub fn new(cpu: Cpu) -> Self {
        #[cfg(target_arch = "x86_64")]
        let fit = || cache::first_level_bytes() > size_of::<Tables>();
        let (loops, tables_fit_cache) = match cpu.isa() {
            #[cfg(target_arch = "x86_64")]
            crate::Isa::Avx2 => (&avx2::LOOPS, fit()),
            #[cfg(target_arch = "x86_64")]
            crate::Isa::Avx512 => (&avx512::LOOPS, fit()),
            // All but the smallest cores have 64 KiB or more.
            #[cfg(target_arch = "aarch64")]
            crate::Isa::Neon => (&neon::LOOPS, true),
            _ => (&portable::LOOPS, false),
        };
        Self { loops, tables_fit_cache }
    }

    /// The sweeps that add up a K block of `depth` terms. The other terms must be zero.
    pub fn sweeps(self, depth: usize) -> impl Iterator<Item = TableSweep> {
        TableSweep::all(depth, self.tables_fit_cache).iter().copied()
    }

    pub fn name(self) -> &'static str {
        self.loops.name
    }

    /// Builds one sweep's tables.
    pub fn tabulate(self, terms: &[Line; KC], sweep: TableSweep, tables: &mut Tables) {
        // SAFETY: the `Cpu` given to `new` proves the instruction set.
        unsafe { (self.loops.tabulate)(terms, sweep, tables) }
    }

    /// Adds the tabulated terms to `sums[i]`, each negated where `signs[i]` has its bit.
    pub fn accumulate(self, tables: &Tables, sweep: TableSweep, signs: &[u64], sums: &mut [Line]) {
        // SAFETY: the `Cpu` given to `new` proves the instruction set.
        unsafe { (self.loops.accumulate)(tables, sweep, signs, sums) }
    }

    /// Lane `j` of `lanes[i]` becomes float `i` of `rows[j]`.
    pub fn rows_to_lanes(self, rows: &[&[Line]; LANES], lanes: &mut [Line]) {
        // SAFETY: the `Cpu` given to `new` proves the instruction set.
        unsafe { (self.loops.rows_to_lanes)(rows, lanes) }
    }

    /// Float `i` of the row that starts at `rows[j * step]` becomes lane `j` of `lanes[i]`.
    pub fn lanes_to_rows(self, lanes: &[Line], rows: &mut [Line], step: usize) {
        // SAFETY: the `Cpu` given to `new` proves the instruction set.
        unsafe { (self.loops.lanes_to_rows)(lanes, rows, step) }
    }

    /// Fills `target` with lines that start `step` floats apart.
    pub fn copy(self, source: &[f32], step: usize, target: &mut [Line]) {
        // SAFETY: the `Cpu` given to `new` proves the instruction set.
        unsafe { (self.loops.copy)(source, step, target) }
    }

    /// As [`LutKernels::copy`], where the last line may be partial.
    pub fn copy_row(self, source: &[f32], step: usize, target: &mut [f32]) {
        let (whole, rest) = target.as_chunks_mut();
        self.copy(source, step, whole);
        if !rest.is_empty() {
            rest.copy_from_slice(&source[whole.len() * step..][..rest.len()]);
        }
    }

    /// Joins word `i` of both blocks, low first, and sets in `signs[i]` the 64 bits from `shift` on,
    /// as far as `mask` has them.
    pub fn splice_signs(self, blocks: [&[u64]; 2], shift: u32, mask: u64, signs: &mut [u64]) {
        // SAFETY: the `Cpu` given to `new` proves the instruction set.
        unsafe { (self.loops.splice_signs)(blocks, shift, mask, signs) }
    }

    /// Bit `row` of `columns[column]` becomes bit `column` of `rows[row]`.
    pub fn transpose_signs(self, rows: &[u32; KC], columns: &mut [u64; WORD_BITS]) {
        // SAFETY: the `Cpu` given to `new` proves the instruction set.
        unsafe { (self.loops.transpose_signs)(rows, columns) }
    }
}

/// # Safety
/// Requires the instruction set of `V`.
#[inline(always)]
unsafe fn copy<V: Vector>(source: &[f32], step: usize, target: &mut [Line]) {
    for (index, line) in target.iter_mut().enumerate() {
        let floats = source[index * step..].first_chunk().expect("a whole line");
        // SAFETY: the caller's promise.
        unsafe { V::load(floats).store(line) };
    }
}

/// # Safety
/// Requires the instruction set of `V`.
#[inline(always)]
unsafe fn rows_to_lanes<V: Vector>(rows: &[&[Line]; LANES], lanes: &mut [Line]) {
    for (part, lanes) in lanes.chunks_exact_mut(LANES).enumerate() {
        // SAFETY: the caller's promise.
        unsafe { V::transpose(core::array::from_fn(|row| &rows[row][part]), lanes, 1) };
    }
}

/// # Safety
/// Requires the instruction set of `V`.
#[inline(always)]
unsafe fn lanes_to_rows<V: Vector>(lanes: &[Line], rows: &mut [Line], step: usize) {
    for (part, lanes) in lanes.as_chunks::<LANES>().0.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { V::transpose(core::array::from_fn(|row| &lanes[row]), &mut rows[part..], step) };
    }
}
