//! Kernels for weights of two bits that lie as a file has them: a row of words for each column.

#![expect(clippy::needless_range_loop, reason = "each index serves several arrays")]

use super::generic::{fields, reload, widen};
use super::{Dot, Line, NR, Vector};
use crate::prefetch::{prefetch, prefetch_near};

/// The rows that are read side by side. Memory serves a few long streams best.
const STREAMS: usize = 4;
/// How far ahead each asks for its weights, in words.
const AHEAD: usize = 512;
/// The lines of a row that are summed at a time. On AVX2, a third would overflow a short sum.
pub(in super::super) const BLOCK: usize = 2;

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
    /// For each row of terms, each line of weights and each field: the terms that meet it. Lines fill
    /// whole blocks. Those that would pass the row's end lie further back, and meet zeros where they
    /// overlap the ones before.
    pub planes: &'a [Line],
    pub column_offsets: &'a [u32],
    pub row_offsets: &'a [i32],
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
    let (Rows { all, words, flips }, columns) = (job.weights, job.column_offsets.len());
    let (blocks, block_planes) = (words.div_ceil(BLOCK * NR), BLOCK * fields(D::TERMS, 2));
    assert!(words >= NR && all.len() == columns * words);
    assert!(job.planes.len() == job.row_offsets.len() * blocks * block_planes);
    let each = columns.div_ceil(STREAMS);
    for stream in 0..STREAMS {
        prefetch_near(all.as_ptr().wrapping_add(stream * each * words), AHEAD);
    }
    prefetch_near(job.column_offsets.as_ptr(), columns);

    for first in 0..each {
        let own: [_; STREAMS] = core::array::from_fn(|it| (first + it * each).min(columns - 1));
        let starts = own.map(|column| all.as_ptr().wrapping_add(column * words));
        let mut planes = job.planes.as_ptr();
        for (row, &row_offset) in job.row_offsets.iter().enumerate() {
            // SAFETY: the caller's promise, and the lengths that were asserted.
            unsafe {
                let mut totals = [D::Vector::splat(0); STREAMS];
                for block in 0..blocks {
                    let lines =
                        core::array::from_fn(|it| ((block * BLOCK + it) * NR).min(words - NR));
                    let pairs = starts.as_chunks().0.iter().zip(totals.as_chunks_mut().0);
                    for (&starts, totals) in pairs {
                        add_block::<D>(starts, lines, flips, planes.cast(), totals);
                    }
                    planes = planes.add(block_planes);
                }
                for stream in 0..STREAMS {
                    let mut lanes = [0; NR];
                    totals[stream].store(lanes.as_mut_ptr());
                    let offsets = job.column_offsets[own[stream]].wrapping_add_signed(row_offset);
                    sums[row * job.stride + own[stream]] =
                        lanes.into_iter().fold(offsets, u32::wrapping_add).cast_signed();
                }
            }
        }
    }
    for row in (0..job.row_offsets.len()).filter(|_| job.to_floats) {
        for sum in &mut sums[row * job.stride..][..columns] {
            *sum = (*sum as f32).to_bits().cast_signed();
        }
    }
}

/// Adds the products of one block of two rows, which share each load of terms. `lines` are the words
/// at which the block's lines start in a row.
///
/// # Safety
/// As for [`multiply`]. The rows have those lines, and there are planes for each of their fields.
#[inline(always)]
unsafe fn add_block<D: Dot>(
    starts: [*const u32; 2],
    lines: [usize; BLOCK],
    flips: u32,
    planes: *const u32,
    totals: &mut [D::Vector; 2],
) {
    let place = |vector: usize| (vector * D::Vector::LANES / NR, vector * D::Vector::LANES % NR);
    // SAFETY: the caller's promise.
    unsafe {
        let mut next = [D::Vector::splat(0); 2];
        for row in 0..2 {
            next[row] = D::Vector::load(starts[row].add(lines[0])).xor(D::Vector::splat(flips));
            for line in lines {
                prefetch_near(starts[row].wrapping_add(line + AHEAD), NR);
            }
        }
        // Odd fields have sums of their own, which halves the wait for each one's last addition.
        let mut sums = [[D::zero(); 2]; 2];
        unrolled!(vector < BLOCK * NR / D::Vector::LANES, [0 1 2 3 4 5 6 7], {
            reload();
            // Weights are loaded one vector early, so that no product waits for them.
            let (packed, (line, lane)) = (next, place(vector + 1));
            for row in 0..if line < BLOCK { 2 } else { 0 } {
                let from = starts[row].add(lines[line % BLOCK] + lane);
                next[row] = D::Vector::load(from).xor(D::Vector::splat(flips));
            }
            let (line, lane) = place(vector);
            unrolled!(field < fields(D::TERMS, 2), [0 1 2 3 4 5 6 7], {
                let plane = planes.add((line * fields(D::TERMS, 2) + field) * NR);
                let terms = D::Vector::load(plane.add(lane));
                for row in 0..2 {
                    // In a short sum they stay where they lie in their nibbles, which saves shifts.
                    let weights = match D::IS_SHORT && field % 2 == 1 {
                        true => packed[row].field(field as u32 / 2 * 4, 0x0C0C_0C0C),
                        false => widen(packed[row], D::TERMS, 2, field),
                    };
                    let sum = &mut sums[row][field % 2];
                    *sum = match vector == 0 && field < 2 {
                        true => D::begin_block(terms, weights),
                        false => D::add(*sum, terms, weights),
                    };
                }
            });
        });
        for row in 0..2 {
            totals[row] = totals[row].add(D::end_block(sums[row]));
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
