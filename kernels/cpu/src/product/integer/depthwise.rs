//! Depthwise convolutions. They have no channels to sum over, so a lane multiplies one term at a time.
//!
//! A panel has sixteen channels, and its line for each tap has their weights as they are. The staged
//! input has a byte for each column.

use super::microkernel::{Job, Line, NR};
use super::problem::Problem;
use crate::Cpu;
use crate::product::vectorized;

/// The rows that share a load of the weights.
const ROWS: usize = 6;

pub(super) fn lines(problem: &Problem) -> usize {
    problem.columns().div_ceil(NR) * (1 + problem.taps.len())
}

pub(super) fn pack(problem: &Problem, weights: &[u8], packed: &mut [Line]) {
    let Problem { left, right, outputs, taps, .. } = problem;
    packed.fill([0; NR]);
    for column in 0..problem.columns() {
        let panel = &mut packed[column / NR * (1 + taps.len())..];
        let (first_row, rows, place) = match right.is_transposed {
            true => (column % outputs, *outputs, column / outputs),
            false => (0, 1, column),
        };
        let mut sum = 0_i32;
        for (line, &tap) in panel[1..].iter_mut().zip(taps) {
            let byte = right.coding.byte(right.row(weights, first_row + tap * rows), place);
            let weight = right.coding.offset + i32::from(byte);
            (line[column % NR], sum) = (weight.cast_unsigned(), sum.wrapping_add(weight));
        }
        panel[0][column % NR] = sum.wrapping_mul(left.coding.offset).cast_unsigned();
    }
}

/// The job has a word for each tap, and each panel meets the next sixteen terms.
///
/// # Safety
/// The job's pointers are valid for its rows and for this many panels.
pub(super) unsafe fn multiply(cpu: Cpu, job: &Job, panels: usize) {
    vectorized(
        cpu,
        #[inline(always)]
        || {
            let (whole, rest) = job.rows.as_chunks::<ROWS>();
            for panel in 0..panels {
                for (index, rows) in whole.iter().enumerate() {
                    // SAFETY: the caller's promise.
                    unsafe { tile(job, panel, index * ROWS, rows) };
                }
                for (index, &row) in rest.iter().enumerate() {
                    // SAFETY: the caller's promise.
                    unsafe { tile(job, panel, whole.len() * ROWS + index, &[row]) };
                }
            }
        },
    );
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn tile<const ROWS: usize>(job: &Job, panel: usize, first: usize, rows: &[usize; ROWS]) {
    // SAFETY: the caller's promise.
    unsafe {
        let lines = job.panels.add(panel * (1 + job.words.len()));
        let mut sums = [*lines; ROWS];
        for (tap, &word) in job.words.iter().enumerate() {
            let (weights, terms) = (&*lines.add(1 + tap), job.terms.add(panel * NR + word));
            for (sums, &row) in sums.iter_mut().zip(rows) {
                let terms = &*terms.add(row).cast::<[u8; NR]>();
                for column in 0..NR {
                    // Both fit 16 bits, and x86 multiplies those faster.
                    let product = i32::from(terms[column]) * i32::from(weights[column] as i16);
                    sums[column] = sums[column].wrapping_add_signed(product);
                }
            }
        }
        for (row, mut sums) in (first..).zip(sums) {
            if job.to_floats {
                sums.iter_mut().for_each(|sum| *sum = (sum.cast_signed() as f32).to_bits());
            }
            job.sums.add(row * job.stride + panel * NR).cast::<Line>().write(sums);
        }
    }
}
