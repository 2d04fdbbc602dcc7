//! AVX2's inner loop in assembly, where it keeps its order.
//!
//! It finishes one row before the next, and fetches each row's signs four rows early. As the compiler
//! arranges it, lookups fill the processor's queues while they wait for their addresses. AVX-512
//! gains nothing by it.

use core::arch::asm;

use super::Line;
use super::tables::{FRONT, TableSweep, Tables, WIDTHS};

/// The rows that go through the loop together.
pub(super) const GROUP: usize = 4;

/// As [`accumulate`](super::tables::accumulate), for whole groups of rows.
///
/// # Safety
/// The processor has AVX2 and BMI2.
#[inline]
#[target_feature(enable = "avx2,bmi2")]
pub(super) unsafe fn add_groups(
    tables: &Tables,
    sweep: TableSweep,
    signs: &[[u64; GROUP]],
    sums: &mut [[Line; GROUP]],
) {
    let (Some(last), sums) = (signs.last(), sums[..signs.len()].as_mut_ptr_range()) else { return };
    /// A hexadecimal digit for each table, since the assembler has no arrays.
    const DIGITS: u64 = {
        let (mut digits, mut table) = (0, 0);
        while table < WIDTHS.len() {
            (digits, table) = (digits | (WIDTHS[table] as u64) << (4 * table), table + 1);
        }
        digits
    };
    // Register 0 adds up a half and register 1 the total. 2 and 3 do so for lanes 8 to 15.
    macro_rules! add_tables {
        ($first:expr, $end:expr) => {
            asm!(
                ".p2align 6",
                "2:",
                "add {signs}, 32",
                "cmp {signs}, {last}",
                "cmova {signs}, {last}",
                ".set .Lrow, 0",
                ".irp held,{a},{b},{c},{d}",
                ".set .Ltable, 0",
                ".set .Lterm, 0",
                ".set .Lentry, 0",
                ".rept {end}",
                ".set .Lwidth, ({digits} >> (4 * .Ltable)) & 15",
                ".if .Ltable >= {first}",
                r"rorx rax, \held, (.Lterm + 58) % 64",
                "and eax, ((1 << .Lwidth) - 1) * 64",
                ".if .Ltable == 0 || .Ltable == {front}",
                "vmovups ymm0, [{tables} + rax + .Lentry]",
                "vmovups ymm2, [{tables} + rax + .Lentry + 32]",
                ".else",
                "vaddps ymm0, ymm0, [{tables} + rax + .Lentry]",
                "vaddps ymm2, ymm2, [{tables} + rax + .Lentry + 32]",
                ".endif",
                ".endif",
                ".set .Ltable, .Ltable + 1",
                ".set .Lterm, .Lterm + .Lwidth",
                ".set .Lentry, .Lentry + (64 << .Lwidth)",
                // The first half to end meets the sum in memory.
                ".if (.Ltable == {front} && {first} == 0) || (.Ltable == {end} && {first} > 0)",
                "vaddps ymm1, ymm0, [{sums} + 64 * .Lrow]",
                "vaddps ymm3, ymm2, [{sums} + 64 * .Lrow + 32]",
                ".elseif .Ltable == {end}",
                "vaddps ymm1, ymm1, ymm0",
                "vaddps ymm3, ymm3, ymm2",
                ".endif",
                ".endr",
                r"mov \held, [{signs} + 8 * .Lrow]",
                "vmovups [{sums} + 64 * .Lrow], ymm1",
                "vmovups [{sums} + 64 * .Lrow + 32], ymm3",
                ".set .Lrow, .Lrow + 1",
                ".endr",
                "add {sums}, 64 * .Lrow",
                "cmp {sums}, {sums_end}",
                "jne 2b",
                first = const $first,
                end = const $end,
                front = const FRONT,
                digits = const DIGITS,
                tables = in(reg) tables.as_ptr(),
                signs = inout(reg) signs.as_ptr() => _,
                last = in(reg) last.as_ptr(),
                sums = inout(reg) sums.start => _,
                sums_end = in(reg) sums.end,
                a = inout(reg) signs[0][0] => _,
                b = inout(reg) signs[0][1] => _,
                c = inout(reg) signs[0][2] => _,
                d = inout(reg) signs[0][3] => _,
                out("rax") _,
                out("ymm0") _, out("ymm1") _, out("ymm2") _, out("ymm3") _,
                options(nostack),
            )
        };
    }
    // SAFETY: the caller's promise. Each mask leaves the offset of an entry of its table, the signs
    // stop at their last group, and there is a sum for each.
    unsafe {
        match sweep {
            TableSweep::Front => add_tables!(0, FRONT),
            TableSweep::Back => add_tables!(FRONT, WIDTHS.len()),
            TableSweep::Both => add_tables!(0, WIDTHS.len()),
        }
    }
}
