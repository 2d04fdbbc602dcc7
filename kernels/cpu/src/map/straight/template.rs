//! The steps that a straight-line program may have, in their order.

use crate::map::opcode::Opcode;

/// How a slot's operand or result lies in the program's shape.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Extent {
    /// The slot has none.
    Nothing,
    Single,
    /// An element for each column, or a single one.
    Row,
    /// An element for each row.
    Column,
    Full,
}

macro_rules! slots {
    ($($(#[$doc:meta])* $name:ident: $opcode:ident $extent:ident,)+) => {
        #[derive(Clone, Copy, PartialEq)]
        pub(super) enum Slot { $($(#[$doc])* $name,)+ }

        pub(super) const TEMPLATE: &[(Slot, Opcode, Extent)] =
            &[$((Slot::$name, Opcode::$opcode, Extent::$extent),)+];
    };
}

slots! {
    FirstFloor: Max Single,
    Mean: Sub Row,
    Scale: Mul Row,
    RowScale: Mul Column,
    SecondScale: Mul Row,
    Offset: Add Row,
    Bias: Add Row,
    Slope: Mul Row,
    Intercept: Add Row,
    Residual: Add Full,
    Floor: Max Single,
    Ceiling: Min Single,
    Store: Store Full,
    LastScale: Mul Row,
    LastShift: Add Row,
    LastStore: Store Full,
    Halves: StoreF16 Full,
    /// Only in front of a sign, where it is one comparison.
    Threshold: Sub Row,
    Negative: Negative Nothing,
    Signs: StoreBits Full,
    Round: Round Nothing,
    Saturate: Saturate Nothing,
    Bytes: StoreBytes Full,
    Nibbles: StoreNibbles Full,
    Pairs: StorePairs Full,
}

pub(super) const SLOTS: usize = TEMPLATE.len();

/// A bit for each slot that a program has, and two for what its input holds.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Form(pub u32);

impl Form {
    /// The input has no NaN, so a maximum need not look for one.
    pub(super) const NUMBERS: u32 = 1 << SLOTS;
    /// The input is `i32`, and is converted first.
    pub(super) const INTEGERS: u32 = 2 << SLOTS;

    #[inline(always)]
    pub(super) fn has(self, slot: Slot) -> bool {
        self.0 >> slot as u32 & 1 == 1
    }
}

pub(super) const fn bits(slots: &[Slot]) -> u32 {
    match slots {
        [] => 0,
        [first, rest @ ..] => 1 << *first as u32 | bits(rest),
    }
}
