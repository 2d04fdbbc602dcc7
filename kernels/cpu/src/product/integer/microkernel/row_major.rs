//! Kernels for weights of two bits that lie as a file has them: a row of words for each column.

#![expect(clippy::needless_range_loop, reason = "each index serves several arrays")]

use super::generic::{fields, reload, widen};
use super::{Dot, Line, NR, Vector};
use crate::prefetch::{prefetch, prefetch_near};

/// The rows that are read side by side. Memory serves a few long streams best.
const STREAMS: usize = 4;
/// How far ahead each asks for its weights, in words.
const AHEAD: usize = 512;

/// Some neighbouring columns. A word's terms are in order, from its lowest bits up.
#[derive(Clone, Copy)]
pub(in super::super) struct Rows<'a> {
    pub all: &'a [u32],
    /// Those of one row: at least a line's.
    pub words: usize,
    /// What turns a word of codes into one of fields.
    pub flips: u32,
}

/// As a [`Job`](super::Job), for [`Rows`].
pub(in super::super) struct RowJob<'a> {
    pub weights: Rows<'a>,
    /// For each row of terms, each line of weights and each field: the terms that meet it. The last
    /// line ends with the row, and meets zeros where it overlaps the one before.
    pub planes: &'a [Line],
    pub column_offsets: &'a [u32],
    pub row_offsets: &'a [i32],
    pub short_words: usize,
    pub to_floats: bool,
    pub stride: usize,
}

/// What one [`Dot`] has for them. Both need its instructions.
#[derive(Clone, Copy)]
pub(in super::super) struct RowKernels {
    pub multiply: unsafe fn(&RowJob, &mut [i32]),
    pub transpose: unsafe fn(Rows, &mut [Line]),
}

/// Terms lie in the lanes here, so each sum ends by adding up a vector.
///
/// # Safety
/// The processor has the instructions of `D`.
#[inline(always)]
pub(super) unsafe fn multiply<D: Dot>(job: &RowJob, sums: &mut [i32]) {
    let (Rows { all, words, flips }, fields) = (job.weights, fields(D::TERMS, 2));
    let (lines, columns) = (words.div_ceil(NR), job.column_offsets.len());
    assert!(words >= NR && all.len() == columns * words);
    assert!(job.planes.len() == job.row_offsets.len() * lines * fields);
    // Odd fields have sums of their own. A long sum would otherwise wait for its last addition. For a
    // short one they stay where they lie in their nibbles, and so fill it in half the lines.
    let half = if D::IS_SHORT { job.short_words * D::Vector::LANES / NR / 2 } else { lines };
    let each = columns.div_ceil(STREAMS);

    for first in 0..each {
        let own: [_; STREAMS] = core::array::from_fn(|it| (first + it * each).min(columns - 1));
        let starts = own.map(|column| all.as_ptr().wrapping_add(column * words));
        for (row, &row_offset) in job.row_offsets.iter().enumerate() {
            let mut planes = job.planes.as_ptr().wrapping_add(row * lines * fields).cast::<u32>();
            // SAFETY: the caller's promise, and the lengths that were asserted.
            unsafe {
                let (mut totals, mut start) = ([D::Vector::splat(0); STREAMS], 0);
                while start < words {
                    let (mut even, end) = ([D::zero(); STREAMS], words.min(start + 2 * half * NR));
                    while start < end {
                        let mut odd = [D::quadrupled_zero(); STREAMS];
                        let end = end.min(start + half * NR);
                        while start < end {
                            let word = start.min(words - NR);
                            unrolled!(stream < STREAMS, [0 1 2 3], {
                                let line = starts[stream].add(word);
                                prefetch_near(line.wrapping_add(AHEAD), NR);
                                let sums = [&mut even[stream], &mut odd[stream]];
                                add_line::<D>(line, flips, planes, sums);
                            });
                            (start, planes) = (start + NR, planes.add(fields * NR));
                        }
                        for stream in 0..STREAMS {
                            match D::IS_SHORT {
                                true => even[stream] = D::add_quarter(even[stream], odd[stream]),
                                false => totals[stream] = totals[stream].add(D::total(odd[stream])),
                            }
                        }
                    }
                    for stream in 0..STREAMS {
                        totals[stream] = totals[stream].add(D::total(even[stream]));
                    }
                }
                for stream in 0..STREAMS {
                    let mut lanes = [0; NR];
                    totals[stream].store(lanes.as_mut_ptr());
                    let offsets = job.column_offsets[own[stream]].wrapping_add_signed(row_offset);
                    let sum = lanes.into_iter().fold(offsets, u32::wrapping_add).cast_signed();
                    sums[row * job.stride + own[stream]] =
                        if job.to_floats { (sum as f32).to_bits().cast_signed() } else { sum };
                }
            }
        }
    }
}

/// Adds the products of a line's even and odd fields to two sums.
///
/// # Safety
/// As for [`multiply`]. The pointers are valid for a line, and for one for each field.
#[inline(always)]
unsafe fn add_line<D: Dot>(
    line: *const u32,
    flips: u32,
    planes: *const u32,
    sums: [&mut D::Sum; 2],
) {
    for vector in 0..NR / D::Vector::LANES {
        let lane = vector * D::Vector::LANES;
        if D::Vector::LANES < NR {
            reload();
        }
        // SAFETY: the caller's promise.
        unsafe {
            let packed = D::Vector::load(line.add(lane)).xor(D::Vector::splat(flips));
            for field in 0..fields(D::TERMS, 2) {
                let weights = match D::IS_SHORT && field % 2 == 1 {
                    true => packed.field(2 * (field as u32 - 1), 0x0C0C_0C0C),
                    false => widen(packed, D::TERMS, 2, field),
                };
                let terms = D::Vector::load(planes.add(field * NR + lane));
                *sums[field % 2] = D::add(*sums[field % 2], terms, weights);
            }
        }
    }
}

/// Makes a line of each word of up to a panel's rows, and asks for the rows behind them. The last
/// row stands in for those that are missing.
///
/// # Safety
/// The processor has the instructions of `V`.
#[inline(always)]
pub(super) unsafe fn transpose<V: Vector>(Rows { all, words, flips }: Rows, to: &mut [Line]) {
    assert!(words >= NR && all.len() >= words && to.len() == words);
    let (last, to) = (all.len() / words - 1, to.as_mut_ptr().cast::<u32>());
    for start in (0..words).step_by(V::LANES) {
        prefetch(all.as_ptr().wrapping_add((words + start) * NR), V::LANES * NR);
        let word = start.min(words - V::LANES);
        for column in (0..NR).step_by(V::LANES) {
            // SAFETY: the caller's promise, and the lengths that were asserted.
            unsafe {
                let mut square = [V::splat(0); NR];
                for row in 0..V::LANES {
                    let from = all.as_ptr().add((column + row).min(last) * words + word);
                    square[row] = V::load(from).xor(V::splat(flips));
                }
                // So many perfect shuffles are a transposition.
                for _ in 0..V::LANES.ilog2() {
                    let before = square;
                    for row in 0..V::LANES / 2 {
                        [square[2 * row], square[2 * row + 1]] =
                            before[row].interleave(before[row + V::LANES / 2]);
                    }
                }
                for row in 0..V::LANES {
                    square[row].store(to.add((word + row) * NR + column));
                }
            }
        }
    }
}
