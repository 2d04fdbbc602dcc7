//! Sums the lookups of two positions, which are eight pixels, for 64 columns.
//!
//! Every bit of the answers has a counter of its own. The counters are bit-sliced: bit `j` of all
//! 512 is one register, plane `j`. Carry-save adders feed them, as in Harley and Seal's popcount.

use core::arch::asm;
use core::arch::x86_64::*;

use bytemuck::cast;

use super::lookup::Lookup;
use super::schedule::{RUN, Schedule};
use super::{FIELDS, NC, PerField, SumRow};
use crate::prefetch::{RowsAhead, prefetch};

/// Two chains of adders hide each other's latency, and share each load of the weights.
pub(super) const MR: usize = 2;

/// A 16-bit number for each of 64 columns. Each vector has 16 columns in its even lanes and the next
/// 16 in its odd lanes, so that widening moves nothing between lanes.
pub(super) type Counts = [__m512i; 2];

/// One vector for each position.
type Vectors = [__m512i; MR];

/// Where four pixels find their input, and leave their sums.
#[derive(Clone, Copy)]
pub(super) struct Position {
    /// The input position of the window's first tap, counted from the block's first.
    pub input: u32,
    /// The output row, counted from the tile's first in the block.
    pub output: u32,
    /// The first field's row of the sums.
    pub row: u32,
}

/// What one call of [`multiply`] reads and writes.
pub(super) struct Block<'a> {
    pub tables: &'a [u8],
    /// Those of one input position's tables.
    pub position_bytes: usize,
    pub positions: &'a [Position],
    /// By input position.
    pub row_terms: &'a [PerField],
    pub column_terms: &'a [Counts],
    /// By a position's row, which column terms each field takes. Empty if there is no choice.
    pub borders: &'a [[u16; FIELDS]],
    /// How far each field's row lies behind the first field's.
    pub field_rows: [usize; FIELDS],
    /// For each field, where its first output's row will go.
    pub ahead: Option<[RowsAhead; FIELDS]>,
    /// The sums so far, for each position, if there are several passes.
    pub partial: &'a mut [[Counts; FIELDS]],
    pub sums: &'a mut [SumRow],
}

/// Writes the sums of every position. `indices` has a vector of weights for each lookup.
///
/// # Safety
/// The processor has `L`'s instructions. From each position's first table, every distance of the
/// schedule leads to a table, or to a whole run of them, within `block.tables`. All else that
/// a position names is within its slice.
#[inline(always)]
pub(super) unsafe fn multiply<L: Lookup>(
    mut block: Block,
    schedule: &Schedule,
    indices: &[__m512i],
) {
    let (mut indices, last) = (indices, block.positions.len() - 1);
    for (number, pass) in schedule.passes.iter().enumerate() {
        let (singles, runs) =
            (&schedule.singles[pass.singles.clone()], &schedule.runs[pass.runs.clone()]);
        let own;
        (own, indices) = indices.split_at(singles.len() + runs.len() * RUN);
        let (is_first, is_last) = (number == 0, number + 1 == schedule.passes.len());
        // The next pass's weights, or the next panel's, follow these. They are seldom in a cache.
        let share = own.len().div_ceil(last / MR + 1);
        for first in (0..=last).step_by(MR) {
            prefetch(indices.as_ptr().wrapping_add(first / MR * share), share);
            for field in block.ahead.iter().flatten().filter(|_| is_first) {
                for position in block.positions[first..].iter().take(MR) {
                    prefetch(field.at(position.output as usize, 0).start, NC);
                }
            }
            // SAFETY: the caller's promise, and `own` has a vector for each lookup.
            unsafe {
                let tables = |place: usize| {
                    let input = block.positions.get_unchecked(place).input as usize;
                    block.tables.as_ptr().add(input * block.position_bytes)
                };
                let windows = [tables(first), tables(last.min(first + 1))];
                let planes = count::<L>(windows, own.as_ptr(), singles, runs);
                macro_rules! of {
                    ($position:literal: $($plane:literal)+) => { [$(planes[$plane][$position]),+] };
                }
                finish(&mut block, first, of!(0: 0 1 2 3 4 5 6 7), is_first, is_last);
                if first < last {
                    finish(&mut block, first + 1, of!(1: 0 1 2 3 4 5 6 7), is_first, is_last);
                }
            }
        }
    }
}

/// The bit planes of one pass.
///
/// # Safety
/// As for [`multiply`]. There are fewer than [`RUN`] singles, and at most 255 lookups.
#[inline(always)]
unsafe fn count<L: Lookup>(
    windows: [*const u8; MR],
    mut indices: *const __m512i,
    singles: &[u32],
    runs: &[u32],
) -> [Vectors; 8] {
    // SAFETY: the caller's promise. Each lookup takes the next vector of indices, and the
    // singles and the runs are each read once.
    unsafe {
        let mut planes = [[_mm512_setzero_si512(); MR]; 8];
        let (mut single, mut run) = (singles.as_ptr(), runs.as_ptr());
        let next_tables = |distances: &mut *const u32| {
            let distance = core::mem::replace(distances, distances.add(1)).read() as usize;
            [windows[0].add(distance), windows[1].add(distance)]
        };
        // Adds 2^n answers into the n planes that are listed, and gives the carries out of them.
        macro_rules! add {
            ($tables:expr;) => { look_up::<L>($tables, &mut indices) };
            ($tables:expr; $plane:literal $($lower:literal)*) => {{
                let (x, y) = (add!($tables; $($lower)*), add!($tables; $($lower)*));
                full_add(&mut planes[$plane], x, y)
            }};
        }
        macro_rules! add_singles {
            ($($plane:literal)*) => { add!(&mut next_tables(&mut single); $($plane)*) };
        }
        macro_rules! add_run {
            () => {{
                let tables = &mut next_tables(&mut run);
                add!(tables; 3 2 1 0)
            }};
        }
        // In rising powers of two, each carry finds its plane empty, and so need not ripple.
        if singles.len() & 1 != 0 {
            planes[0] = add_singles!();
        }
        if singles.len() & 2 != 0 {
            planes[1] = add_singles!(0);
        }
        if singles.len() & 4 != 0 {
            planes[2] = add_singles!(1 0);
        }
        if singles.len() & 8 != 0 {
            planes[3] = add_singles!(2 1 0);
        }
        if runs.len() & 1 != 0 {
            planes[4] = add_run!();
        }
        for _ in 0..runs.len() / 2 {
            let (x, y) = (add_run!(), add_run!());
            let carries = full_add(&mut planes[4], x, y);
            for (position, mut carry) in carries.into_iter().enumerate() {
                for plane in &mut planes[5..] {
                    let before = plane[position];
                    plane[position] = _mm512_xor_si512(before, carry);
                    carry = _mm512_and_si512(before, carry);
                }
            }
        }
        planes
    }
}

/// Looks up one table of each position, and moves on to the next tables and indices.
///
/// # Safety
/// The processor has `L`'s instructions, and the tables and the indices can be read.
#[inline(always)]
unsafe fn look_up<L: Lookup>(
    tables: &mut [*const u8; MR],
    indices: &mut *const __m512i,
) -> Vectors {
    // SAFETY: the caller's promise.
    unsafe {
        let ([a, b], weights, step) = (*tables, indices.read(), size_of::<L::Table>());
        (*tables, *indices) = ([a.add(step), b.add(step)], indices.add(1));
        [L::look_up(a, weights), L::look_up(b, weights)]
    }
}

/// A full adder in every bit: adds `x` and `y` to the plane, and returns the carries.
///
/// In assembly, because the compiler would reorder the adders and run out of registers.
#[inline]
#[target_feature(enable = "avx512f")]
fn full_add(plane: &mut Vectors, mut x: Vectors, y: Vectors) -> Vectors {
    for position in 0..MR {
        // SAFETY: it changes only the registers that it names.
        unsafe {
            asm!(
                "vpternlogd {plane}, {x}, {y}, 0x96",
                // Where the terms agree, they are the carry. Elsewhere the new sum was flipped.
                "vpternlogd {x}, {y}, {plane}, 0xd4",
                plane = inout(zmm_reg) plane[position],
                x = inout(zmm_reg) x[position],
                y = in(zmm_reg) y[position],
                options(nomem, nostack, preserves_flags),
            );
        }
    }
    x
}

/// Adds one position's planes to its sums. A sum is `terms - 4 * count`.
///
/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn finish(block: &mut Block, place: usize, p: [__m512i; 8], is_first: bool, is_last: bool) {
    // SAFETY: the caller's promise.
    unsafe {
        let Position { input, row, .. } = *block.positions.get_unchecked(place);
        let mut counts = [[_mm512_setzero_si512(); 2]; FIELDS];
        if is_first {
            let mut column_terms = [*block.column_terms.get_unchecked(0); FIELDS];
            if let Some(borders) = block.borders.get(row as usize) {
                for (terms, &border) in column_terms.iter_mut().zip(borders) {
                    *terms = *block.column_terms.get_unchecked(usize::from(border));
                }
            }
            for field in 0..FIELDS {
                let row = block.row_terms.get_unchecked(input as usize)[field];
                let (row, [low, high]) =
                    (_mm512_set1_epi32(row.cast_signed()), column_terms[field]);
                counts[field] = [_mm512_add_epi16(low, row), _mm512_add_epi16(high, row)];
            }
        } else {
            counts = *block.partial.get_unchecked(place);
        }
        // A field has two bits, so every second plane fits one byte without overlap.
        let (even, odd) = (by_field([p[0], p[2], p[4], p[6]]), by_field([p[1], p[3], p[5], p[7]]));
        let weights = _mm512_set1_epi16(cast([-4_i8, -8]));
        for (field, counts) in counts.iter_mut().enumerate() {
            let (a, b) = (even[field], odd[field]);
            for (count, pairs) in
                counts.iter_mut().zip([_mm512_unpacklo_epi8(a, b), _mm512_unpackhi_epi8(a, b)])
            {
                *count = _mm512_add_epi16(*count, _mm512_maddubs_epi16(pairs, weights));
            }
        }
        if is_last {
            for (counts, first) in counts.into_iter().zip(block.field_rows) {
                *block.sums.get_unchecked_mut(first + row as usize) = widen(counts);
            }
        } else {
            *block.partial.get_unchecked_mut(place) = counts;
        }
    }
}

/// Transposes the two-bit fields of each byte: field `f` of plane `j` becomes field `j` of `f`.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn by_field([a, b, c, d]: [__m512i; 4]) -> [__m512i; FIELDS] {
    macro_rules! swap {
        ($low:expr, $high:expr, $shift:literal, $kept:literal) => {{
            // The first operand where the third is clear, and the second where it is set.
            let kept = _mm512_set1_epi8($kept);
            let up =
                _mm512_ternarylogic_epi32::<0xd8>(_mm512_slli_epi16::<$shift>($high), $low, kept);
            let down =
                _mm512_ternarylogic_epi32::<0xd8>($high, _mm512_srli_epi16::<$shift>($low), kept);
            (up, down)
        }};
    }
    let ((a, b), (c, d)) = (swap!(a, b, 2, 0x33), swap!(c, d, 2, 0x33));
    let ((a, c), (b, d)) = (swap!(a, c, 4, 0x0f), swap!(b, d, 4, 0x0f));
    [a, b, c, d]
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn widen([low, high]: Counts) -> [f32; NC] {
    let even = |x| _mm512_cvtepi32_ps(_mm512_madd_epi16(x, _mm512_set1_epi32(1)));
    let odd = |x| _mm512_cvtepi32_ps(_mm512_srai_epi32::<16>(x));
    cast([even(low), odd(low), even(high), odd(high)])
}
