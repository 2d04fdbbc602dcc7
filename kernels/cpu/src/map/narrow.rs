//! Runs a chain down a panel that is one strip wide, as a product's tiles are.
//!
//! Operands that are the same in every line, such as BatchNorm's scale, stay in registers, and so
//! do the addresses of the others. That halves the loads.

use super::machine::{BoundOpcode, lanes, write};
use super::opcode::Chain;
use crate::simd::Lanes;

// Positions in `Chain::TEMPLATE`.
const LOAD: usize = 0;
const FIRST_MAX: usize = 1;
const SUMS: [usize; 2] = [2, 5];
const SUB: usize = 3;
const SQUARE: usize = 4;
const MULS: [usize; 2] = [6, 7];
const ADDS: [usize; 2] = [8, 9];
const LAST_MAX: usize = 10;
const STORE: usize = 11;
const NEGATIVE: usize = 12;
const STORE_BITS: usize = 13;

/// An operand or a result that moves on with each line.
#[derive(Clone, Copy)]
struct Cursor {
    next: *mut u8,
    gap: usize,
    advance: usize,
}

impl Cursor {
    #[inline(always)]
    fn of(&BoundOpcode { next, gap, advances, .. }: &BoundOpcode) -> Self {
        Self { next, gap, advance: advances[1] }
    }

    #[inline(always)]
    fn take(&mut self) -> [*mut u8; 2] {
        let first = self.next;
        self.next = first.wrapping_add(self.advance);
        [first, first.wrapping_add(self.gap)]
    }
}

/// Does nothing and returns false, unless only the first operand and a residual vary by line.
///
/// # Safety
/// As for [`machine::run`](super::machine::run), with one strip in each line.
#[inline(always)]
pub(super) unsafe fn run<V: Lanes>(opcodes: &[BoundOpcode], chain: Chain, lines: usize) -> bool {
    // Nothing may borrow the chain: a constant one would then be tested in every line.
    let cursor = move |slot: usize| Cursor::of(&opcodes[chain.position_of(slot)]);
    macro_rules! are_fixed {
        ($($slot:expr),+) => { $((!chain.has($slot) || cursor($slot).advance == 0))&&+ };
    }
    let has_statistics = chain.has(SUMS[0]) || chain.has(SQUARE) || chain.has(SUMS[1]);
    let packs_signs = chain.has(NEGATIVE) == chain.has(STORE_BITS);
    let suits = chain.has(LOAD) && packs_signs && !has_statistics;
    if !(suits && are_fixed!(FIRST_MAX, SUB, MULS[0], MULS[1], ADDS[0], LAST_MAX)) {
        return false;
    }
    // SAFETY: the caller's promise.
    unsafe {
        macro_rules! hold {
            ($($slot:expr),+) => {[$(if chain.has($slot) {
                let [p, q] = cursor($slot).take();
                [lanes::<V>(p), lanes(q)]
            } else {
                [V::splat(0); 2]
            }),+]};
        }
        let [floor, mean, scale, second_scale, shift, last_floor] =
            hold!(FIRST_MAX, SUB, MULS[0], MULS[1], ADDS[0], LAST_MAX);
        let [mut input, mut residual, mut output, mut signs] =
            [cursor(LOAD), cursor(ADDS[1]), cursor(STORE), cursor(STORE_BITS)];
        for _ in 0..lines {
            let [p, q] = input.take();
            let (mut a, mut b) = (lanes::<V>(p), lanes::<V>(q));
            macro_rules! apply {
                ($($slot:expr => $f:ident $operand:expr;)+) => {$(
                    if chain.has($slot) {
                        let [x, y] = $operand;
                        (a, b) = (a.$f(x), b.$f(y));
                    }
                )+};
            }
            apply! {
                FIRST_MAX => max floor;
                SUB => sub mean;
                MULS[0] => mul scale;
                MULS[1] => mul second_scale;
                ADDS[0] => add shift;
                ADDS[1] => add { let [p, q] = residual.take(); [lanes(p), lanes(q)] };
                LAST_MAX => max last_floor;
            }
            if chain.has(STORE) {
                let [p, q] = output.take();
                write(p, a.to_array());
                write(q, b.to_array());
            }
            if chain.has(STORE_BITS) {
                let [p, q] = signs.take();
                write(p, a.lt(V::splat(0)).pack());
                write(q, b.lt(V::splat(0)).pack());
            }
        }
    }
    true
}
