//! The microkernel, written once for any [`Dot`].

#![expect(clippy::needless_range_loop, reason = "each index serves several arrays")]

use core::sync::atomic::{Ordering, compiler_fence};

use super::{Dot, Job, NR, Terms, Vector};
use crate::prefetch::{prefetch, prefetch_near};

/// How far ahead a single row asks for its weights, in words. Its streams share this, as more would
/// crowd the first-level cache.
const AHEAD: usize = 2048;

/// Repeats the body for each index below a constant. A loop would not always be unrolled, and its
/// arrays would then leave the registers.
macro_rules! unrolled {
    ($index:ident < $count:expr, $body:block) => {
        unrolled!($index < $count, [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15], $body)
    };
    ($index:ident < $count:expr, [$($value:literal)+], $body:block) => {
        const { assert!($count <= [$($value),+].len()) };
        $(if const { $value < $count } {
            let $index: usize = $value;
            $body
        })+
    };
}

/// # Safety
/// As for [`Tile::run`](super::Tile::run), on a processor that has the instructions of `D`.
#[inline(always)]
pub(super) unsafe fn microkernel<
    D: Dot,
    const BITS: u32,
    const ROWS: usize,
    const VECTORS: usize,
>(
    job: &Job,
    step: usize,
) {
    let (first, panel_lanes) = (job.panels.cast::<u32>(), (1 + job.words.len()) * NR);
    let (panels, step) = (VECTORS * D::Vector::LANES / NR, if ROWS == 1 { step } else { 1 });
    // From the first panel's line to the next one's, and likewise among the sums.
    let (line_gap, sum_gap) = (step * panel_lanes, step * NR);
    let lead = AHEAD / panels.max(2);
    // With so few sums, each would wait for its last addition. So odd fields get sums of their own.
    let has_odd_sums = ROWS == 1 && VECTORS <= 4 && D::Vector::LANES > 4 && BITS < 8;
    // Those can then stay where they lie in their nibbles, which saves two shifts in three.
    let quadruples = has_odd_sums && D::IS_SHORT && BITS == 2;
    let burst = match D::IS_SHORT {
        true => job.short_words << u32::from(has_odd_sums && !quadruples),
        false => usize::MAX,
    };
    // Short sums of whole bytes are those of a widened panel, which has no next one.
    let prefetches = !(D::IS_SHORT && BITS == 8);

    let tiles = job.rows.as_chunks::<ROWS>().0.iter().zip(job.row_offsets.as_chunks::<ROWS>().0);
    for (tile, (rows, row_offsets)) in tiles.enumerate() {
        let rows: [_; ROWS] = core::array::from_fn(|row| job.terms.wrapping_add(rows[row]));
        let tile_sums = job.sums.cast::<u32>().wrapping_add(tile * ROWS * job.stride);
        let mut line = first.wrapping_add(NR);
        // The tiles share the work of asking for the next panels.
        let mut ahead = first.wrapping_add((panels + tile % panels) * panel_lanes);

        /// Stores a value in each vector of the tile, given its address and its offsets.
        macro_rules! store {
            (|$row:ident, $vector:ident, $to:ident, $offsets:ident| $value:expr) => {
                let mut columns = [D::Vector::splat(0); VECTORS];
                for vector in 0..VECTORS {
                    columns[vector] = D::Vector::load(first.add(place::<D>(vector, line_gap)));
                }
                unrolled!($row < ROWS, {
                    let offset = D::Vector::splat(row_offsets[$row].cast_unsigned());
                    for $vector in 0..VECTORS {
                        let $to = tile_sums.add($row * job.stride + place::<D>($vector, sum_gap));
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
                (words, rest) = rest.split_at(rest.len().min(burst));
                let mut sums = [[D::zero(); VECTORS]; ROWS];
                let mut odd_sums = [D::zero(); VECTORS];
                if ROWS == 1 {
                    // Half the fields, four times as large, fill a sum in half the words.
                    for words in words.chunks(if quadruples { burst / 2 } else { usize::MAX }) {
                        if quadruples {
                            odd_sums = [D::quadrupled_zero(); VECTORS];
                        }
                        for &word in words {
                            for panel in 0..panels {
                                prefetch_near(line.wrapping_add(panel * line_gap + lead), NR);
                            }
                            let (terms, sums) = (rows[0].add(word), [&mut sums[0], &mut odd_sums]);
                            if quadruples {
                                add_nibbles::<D, VECTORS>(terms, line, line_gap, sums);
                            } else {
                                add_to_row::<D, BITS, VECTORS>(
                                    terms,
                                    line,
                                    line_gap,
                                    sums,
                                    has_odd_sums,
                                );
                            }
                            line = line.add(NR);
                        }
                        for vector in 0..if quadruples { VECTORS } else { 0 } {
                            sums[0][vector] = D::add_quarter(sums[0][vector], odd_sums[vector]);
                        }
                    }
                } else {
                    for &word in words {
                        if prefetches {
                            prefetch(ahead, NR);
                        }
                        add_to_rows::<D, BITS, ROWS, VECTORS>(
                            rows, word, line, line_gap, &mut sums,
                        );
                        (line, ahead) = (line.add(NR), ahead.wrapping_add(NR));
                    }
                }
                let to_floats = job.to_floats && rest.is_empty();
                store!(|row, vector, to, offsets| {
                    let mut total = D::total(sums[row][vector]);
                    if has_odd_sums && !quadruples {
                        total = total.add(D::total(odd_sums[vector]));
                    }
                    let total = if BITS == 1 { total.add(total) } else { total };
                    let sum = total.add(if D::IS_SHORT { D::Vector::load(to) } else { offsets });
                    if to_floats { sum.to_floats() } else { sum }
                });
            }
        }
    }
}

/// The lanes from a tile's first vector to another, if its panels lie `gap` apart.
#[inline(always)]
fn place<D: Dot>(vector: usize, gap: usize) -> usize {
    let column = vector * D::Vector::LANES;
    column / NR * gap + column % NR
}

/// One word for several rows, which share the work of widening each field.
///
/// # Safety
/// As for [`microkernel`].
#[inline(always)]
unsafe fn add_to_rows<D: Dot, const BITS: u32, const ROWS: usize, const VECTORS: usize>(
    rows: [*const u8; ROWS],
    word: usize,
    line: *const u32,
    gap: usize,
    sums: &mut [[D::Sum; VECTORS]; ROWS],
) {
    // SAFETY: the caller's promise.
    unsafe {
        unrolled!(field < fields(D::TERMS, BITS), {
            reload();
            let mut weights = [D::Vector::splat(0); VECTORS];
            for vector in 0..VECTORS {
                let packed = D::Vector::load(line.add(place::<D>(vector, gap)));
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
    }
}

/// One word for a single row, which loads each vector of weights once.
///
/// # Safety
/// As for [`microkernel`].
#[inline(always)]
unsafe fn add_to_row<D: Dot, const BITS: u32, const VECTORS: usize>(
    terms: *const u8,
    line: *const u32,
    gap: usize,
    sums: [&mut [D::Sum; VECTORS]; 2],
    has_odd_sums: bool,
) {
    // SAFETY: the caller's promise.
    unsafe {
        unrolled!(vector < VECTORS, [0 1 2 3 4 5 6 7], {
            if fields(D::TERMS, BITS) > 4 {
                reload();
            }
            let packed = D::Vector::load(line.add(place::<D>(vector, gap)));
            unrolled!(field < fields(D::TERMS, BITS), {
                let terms = D::Vector::splat(terms.cast::<u32>().add(field).read_unaligned());
                let sum = &mut sums[usize::from(has_odd_sums) & field][vector];
                *sum = D::add(*sum, terms, widen(packed, D::TERMS, BITS, field));
            });
        });
    }
}

/// [`add_to_row`] for fields of two bits, of which the odd ones count four times.
///
/// # Safety
/// As for [`microkernel`].
#[inline(always)]
unsafe fn add_nibbles<D: Dot, const VECTORS: usize>(
    terms: *const u8,
    line: *const u32,
    gap: usize,
    sums: [&mut [D::Sum; VECTORS]; 2],
) {
    // SAFETY: the caller's promise.
    unsafe {
        let terms = [0, 1, 2, 3].map(|field| terms.cast::<u32>().add(field).read_unaligned());
        unrolled!(vector < VECTORS, [0 1 2 3 4 5 6 7], {
            let packed = D::Vector::load(line.add(place::<D>(vector, gap)));
            unrolled!(field < 4, [0 1 2 3], {
                let weights = packed.field(field as u32 / 2 * 4, 0x0303_0303 << (field % 2 * 2));
                let sum = &mut sums[field % 2][vector];
                *sum = D::add(*sum, D::Vector::splat(terms[field]), weights);
            });
        });
    }
}

/// Gives each field of these words a line of its own, and asks for the panel behind them.
///
/// # Safety
/// The processor has the instructions of `V`.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) unsafe fn widen_words<V: Vector, const BITS: u32>(
    words: &[super::Line],
    to: &mut [super::Line],
) {
    for (line, to) in words.iter().zip(to.chunks_exact_mut(fields(Terms::U8, BITS))) {
        prefetch(line.as_ptr().wrapping_add((1 + words.len()) * NR), NR);
        for column in (0..NR).step_by(V::LANES) {
            // SAFETY: the caller's promise, and a line has whole vectors.
            unsafe {
                let packed = V::load(line.as_ptr().add(column));
                for (field, to) in to.iter_mut().enumerate() {
                    let bytes = widen(packed, Terms::U8, BITS, field);
                    if BITS == 1 { bytes.add(bytes) } else { bytes }
                        .store(to.as_mut_ptr().add(column));
                }
            }
        }
    }
}

/// Has the compiler load again what it has loaded before, as there are no registers to keep it in.
#[inline(always)]
pub(super) fn reload() {
    compiler_fence(Ordering::SeqCst);
}

/// Those of a slot.
pub(super) const fn fields(terms: Terms, bits: u32) -> usize {
    8 * terms.bytes() / bits as usize
}

/// One field of each slot, as the whole slot.
///
/// # Safety
/// The processor has the instructions of `V`.
#[inline(always)]
pub(super) unsafe fn widen<V: Vector>(packed: V, terms: Terms, bits: u32, field: usize) -> V {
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
