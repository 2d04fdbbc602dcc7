//! Im2col for one block of rows: gathers the bits under each window into one row, its *patch*.

use core::hint::black_box;
use core::ops::Range;

use bitgrad_ir::WORD_BITS;

use super::bits::{merge, read, words_of};
use super::problem::{ConvProblem, TapRun};
use crate::Cpu;
use crate::product::vectorized;

/// A set of the rows of a block, the first in the lowest bit.
pub(super) type RowSet = u64;

/// The most rows in a block, and so in a task.
pub(super) const MC: usize = RowSet::BITS as usize;

/// The channels that one group reads.
pub(super) struct GroupInput<'a> {
    pub words: &'a [u32],
    pub row_words: usize,
    pub first_bit: usize,
    pub bits: usize,
}

/// Fills a patch of `stride` words for each of `rows`: tap after tap, with no gaps. Padding and
/// all that is left over become zeros. `padded` is empty, or gets for each tap the rows where it
/// is padding.
pub(super) fn gather(
    cpu: Cpu,
    problem: &ConvProblem,
    source: &GroupInput,
    rows: Range<usize>,
    (patches, stride): (&mut [u32], usize),
    padded: &mut [RowSet],
) {
    patches.fill(0);
    padded.fill(first_rows(rows.len()));
    let &GroupInput { words, row_words, first_bit, bits } = source;
    let [_, middle, inner] = &problem.axes;
    let [row_step, line_step, tap_step] =
        [inner.stride, middle.dilation.saturating_mul(inner.input), inner.dilation]
            .map(|rows| rows.saturating_mul(row_words));
    let line_taps = inner.taps;
    problem.for_each_run(rows, |run| {
        if !padded.is_empty() {
            mark_inside(&run, line_taps, padded);
        }
        let TapRun { row, len, tap, height, width, source } = run;
        let (from, to) = (&words[source * row_words..], &mut patches[row * stride..]);
        let rows = Repeat { count: len, from: row_step, to: stride };
        if !bits.is_multiple_of(WORD_BITS) {
            for line in 0..height {
                for index in 0..width {
                    let from = &from[line * line_step + index * tap_step..];
                    let start = (tap + line * line_taps + index) * bits;
                    merge_bits((from, first_bit), (to, start), bits, rows);
                }
            }
            return;
        }
        let tap_words = bits / WORD_BITS;
        let lines = Repeat { count: height, from: line_step, to: line_taps * tap_words };
        // Taps that are neighbours in the input are copied as one.
        let (parts, len) =
            if tap_step == tap_words { (1, width * tap_words) } else { (width, tap_words) };
        for part in 0..parts {
            let from = &from[part * tap_step + first_bit / WORD_BITS..];
            copy_words(cpu, from, &mut to[(tap + part) * tap_words..], len, [lines, rows]);
        }
    });
}

/// Writes `padded` alone, as [`gather`] does.
#[cfg(target_arch = "x86_64")]
pub(super) fn find_padding(problem: &ConvProblem, rows: Range<usize>, padded: &mut [RowSet]) {
    padded.fill(first_rows(rows.len()));
    problem.for_each_run(rows, |run| mark_inside(&run, problem.axes[2].taps, padded));
}

#[inline]
fn mark_inside(run: &TapRun, line_taps: usize, padded: &mut [RowSet]) {
    for first in (0..run.height).map(|line| run.tap + line * line_taps) {
        for rows in &mut padded[first..][..run.width] {
            *rows &= !(first_rows(run.len) << run.row);
        }
    }
}

fn first_rows(len: usize) -> RowSet {
    RowSet::MAX >> (MC - len)
}

/// How often something is moved, and the words from one source and one target to the next.
#[derive(Clone, Copy)]
struct Repeat {
    count: usize,
    from: usize,
    to: usize,
}

/// Each slice comes with the bit at which to start.
#[inline(never)]
fn merge_bits(from: (&[u32], usize), to: (&mut [u32], usize), bits: usize, rows: Repeat) {
    for (start, len) in words_of(bits) {
        for row in 0..rows.count {
            let value = read(&from.0[row * rows.from..], from.1 + start, len);
            merge(&mut to.0[row * rows.to..], to.1 + start, len, value);
        }
    }
}

#[inline(never)]
fn copy_words(cpu: Cpu, from: &[u32], to: &mut [u32], len: usize, repeats: [Repeat; 2]) {
    match len {
        ..2 => copy_pieces::<1>(from, to, len, repeats),
        2..4 => copy_pieces::<2>(from, to, len, repeats),
        4..8 => copy_pieces::<4>(from, to, len, repeats),
        8.. => vectorized(
            cpu,
            #[inline(always)]
            || copy_pieces::<LARGEST_PIECE>(from, to, len, repeats),
        ),
    }
}

const LARGEST_PIECE: usize = 8;

/// Copies pieces of a size known to the compiler, of which the last may overlap another. The loops
/// are short, so `black_box` keeps the compiler from unrolling them or turning them into calls.
#[inline(always)]
fn copy_pieces<const PIECE: usize>(
    from: &[u32],
    to: &mut [u32],
    len: usize,
    [lines, rows]: [Repeat; 2],
) {
    let from = from[..(lines.count - 1) * lines.from + (rows.count - 1) * rows.from + len].as_ptr();
    let to = to[..(lines.count - 1) * lines.to + (rows.count - 1) * rows.to + len].as_mut_ptr();
    let last = len.checked_sub(PIECE).expect("a piece is no longer than the whole");
    for line in 0..lines.count {
        for row in 0..rows.count {
            let from = from.wrapping_add(line * lines.from + row * rows.from);
            let to = to.wrapping_add(line * lines.to + row * rows.to);
            // SAFETY: both slices hold `len` words at each repeat, and no piece starts after `last`.
            let copy =
                |start| unsafe { to.add(start).copy_from_nonoverlapping(from.add(start), PIECE) };
            copy(0);
            let mut start = PIECE;
            while PIECE == LARGEST_PIECE && start < last {
                copy(start);
                start += PIECE;
                black_box(());
            }
            copy(last);
            black_box(());
        }
    }
}
