//! Builds a K block's tables of sums, and adds their entries up.
//!
//! Every function here requires the instruction set of its `V`.

use core::array::from_fn;

use super::{KC, LANES, Line, Vector};

/// The signs that pick an entry of each table, from the lowest bit up.
pub(super) const WIDTHS: [usize; 11] = [6, 6, 6, 6, 6, 6, 6, 6, 6, 5, 5];

/// The tables of the front half.
pub(super) const FRONT: usize = 6;

/// Entry `e` of a table is the sum of its terms, with term `i` negated where `e` has bit `i`.
pub(in crate::product::float_binary) type Tables = [[Line; 32]; first_entry(WIDTHS.len()) / 32];

/// The tables that one visit of the sums uses. `Both` gives the same bits as `Front`, then `Back`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::product::float_binary) enum TableSweep {
    Front,
    Back,
    Both,
}

impl TableSweep {
    /// The sweeps of a K block of `depth` terms.
    pub(super) fn all(depth: usize, tables_fit_cache: bool) -> &'static [Self] {
        if depth <= const { first_term(FRONT) } {
            &[Self::Front]
        } else if tables_fit_cache {
            &[Self::Both]
        } else {
            &[Self::Front, Self::Back]
        }
    }
}

const fn first_term(table: usize) -> usize {
    if table == 0 { 0 } else { first_term(table - 1) + WIDTHS[table - 1] }
}

const fn first_entry(table: usize) -> usize {
    if table == 0 { 0 } else { first_entry(table - 1) + (1 << WIDTHS[table - 1]) }
}

const _: () = assert!(first_term(WIDTHS.len()) == KC);

#[inline(always)]
pub(super) unsafe fn tabulate<V: Vector>(
    terms: &[Line; KC],
    sweep: TableSweep,
    tables: &mut Tables,
) {
    let (mut terms, mut entries) = (&terms[..], tables.as_flattened_mut());
    for (index, width) in WIDTHS.into_iter().enumerate() {
        let (own, table);
        (own, terms) = terms.split_at(width);
        (table, entries) = entries.split_at_mut(1 << width);
        if sweep == if index < FRONT { TableSweep::Back } else { TableSweep::Front } {
            continue;
        }
        // SAFETY: the caller's promise.
        unsafe {
            let (low, middle) =
                (signed_sums::<V>(&own[0], &own[1]), signed_sums::<V>(&own[2], &own[3]));
            let high = signed_sums::<V>(&own[4], own.get(5).unwrap_or(&[0.0; LANES]));
            for (high, entries) in high.into_iter().zip(table.as_chunks_mut::<16>().0) {
                for (middle, entries) in middle.into_iter().zip(entries.as_chunks_mut::<4>().0) {
                    let upper = high.add(middle);
                    for (low, entry) in low.into_iter().zip(entries) {
                        upper.add(low).store(entry);
                    }
                }
            }
        }
    }
}

/// `a + b`, `-a + b`, `a - b` and `-a - b`.
#[inline(always)]
unsafe fn signed_sums<V: Vector>(a: &Line, b: &Line) -> [V; 4] {
    // SAFETY: the caller's promise.
    unsafe {
        let (a, b) = (V::load(a), V::load(b));
        [a.add(b), b.sub(a), a.sub(b), V::load(&[0.0; LANES]).sub(a.add(b))]
    }
}

#[inline(always)]
pub(super) unsafe fn accumulate<V: Vector, const ROWS: usize>(
    tables: &Tables,
    sweep: TableSweep,
    signs: &[u64],
    sums: &mut [Line],
) {
    // SAFETY: the caller's promise.
    let done = unsafe { V::add_first_rows(tables, sweep, signs, sums) };
    let (signs, sums) = (&signs[done..], &mut sums[done..]);
    let (sums, last_sums) = sums[..signs.len()].as_chunks_mut::<ROWS>();
    let (signs, last_signs) = signs.as_chunks::<ROWS>();
    // SAFETY: the caller's promise.
    unsafe {
        for (signs, sums) in signs.iter().zip(sums) {
            add_rows::<V, ROWS>(tables, sweep, *signs, sums);
        }
        for (&signs, sum) in last_signs.iter().zip(last_sums) {
            add_rows::<V, 1>(tables, sweep, [signs], core::array::from_mut(sum));
        }
    }
}

/// Each half is summed on its own before it meets the running sums, which keeps errors small.
#[inline(always)]
unsafe fn add_rows<V: Vector, const N: usize>(
    tables: &Tables,
    sweep: TableSweep,
    signs: [u64; N],
    sums: &mut [Line; N],
) {
    // SAFETY: the caller's promise.
    unsafe {
        let mut totals: [V; N] = from_fn(|row| V::load(&sums[row]));
        macro_rules! add_half {
            ($first:literal $($table:literal)*) => {{
                let mut half: [V; N] = from_fn(|row| V::load(entry::<$first>(tables, signs[row])));
                $(for (half, &signs) in half.iter_mut().zip(&signs) {
                    *half = half.add(V::load(entry::<$table>(tables, signs)));
                })*
                for (total, half) in totals.iter_mut().zip(half) {
                    *total = total.add(half);
                }
            }};
        }
        if sweep != TableSweep::Back {
            add_half!(0 1 2 3 4 5);
        }
        if sweep != TableSweep::Front {
            add_half!(6 7 8 9 10);
        }
        for (total, sum) in totals.into_iter().zip(sums) {
            total.store(sum);
        }
    }
}

/// The entry that the signs pick from a table.
#[inline(always)]
fn entry<const TABLE: usize>(tables: &Tables, signs: u64) -> &Line {
    let turn =
        const { (first_term(TABLE) as u32 + u64::BITS - size_of::<Line>().ilog2()) % u64::BITS };
    let offset = opaque(signs.rotate_right(turn)) as usize
        & const { ((1 << WIDTHS[TABLE]) - 1) * size_of::<Line>() };
    let table = &tables.as_flattened()[const { first_entry(TABLE) }..];
    // SAFETY: the mask leaves the offset of one of the table's entries.
    unsafe { &*table.as_ptr().byte_add(offset) }
}

/// Keeps the compiler from turning a rotation, one instruction with BMI2, into a copy and a shift.
#[inline(always)]
fn opaque(value: u64) -> u64 {
    #[cfg(target_arch = "x86_64")]
    let value = {
        let mut value = value;
        // SAFETY: there is no instruction.
        unsafe {
            core::arch::asm!("/* {} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags))
        };
        value
    };
    value
}
