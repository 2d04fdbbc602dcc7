//! What the accumulator machine can do.

use crate::simd::LANES;

/// Binary ones compute `accumulator = f(accumulator, stream)`; swapped, `f(stream, accumulator)`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Opcode {
    Load,
    LoadF16,
    LoadBf16,
    LoadBytes,
    LoadBits,
    Store,
    StoreF16,
    StoreBf16,
    StoreBytes,
    StoreBits,
    /// Adds the accumulator to the stream.
    Accumulate,
    Add,
    Sub,
    SubSwapped,
    Mul,
    Div,
    DivSwapped,
    Max,
    MaxSwapped,
    Min,
    MinSwapped,
    Eq,
    Lt,
    LtSwapped,
    Le,
    LeSwapped,
    And,
    Or,
    Xor,
    /// `Lt` with zero.
    Negative,
    Square,
    Sqrt,
    RoundToF16,
    RoundToBf16,
    /// Comes twice: the first stream where the accumulator is set, and the second elsewhere.
    Select,
    /// Runs the step's [`Function`](super::functions::Function).
    Call,
    /// Moves on to the next strip.
    End,
    // These do the next step as well as their own, which saves a jump.
    LoadAdd,
    LoadSub,
    LoadMul,
    LoadMax,
    MulAdd,
    AddStore,
    SquareAccumulate,
    NegativeStoreBits,
}

impl Opcode {
    pub(super) fn joined_with(self, next: Self) -> Option<Self> {
        Some(match (self, next) {
            (Self::Load, Self::Add) => Self::LoadAdd,
            (Self::Load, Self::Sub) => Self::LoadSub,
            (Self::Load, Self::Mul) => Self::LoadMul,
            (Self::Load, Self::Max) => Self::LoadMax,
            (Self::Mul, Self::Add) => Self::MulAdd,
            (Self::Add, Self::Store) => Self::AddStore,
            (Self::Square, Self::Accumulate) => Self::SquareAccumulate,
            (Self::Negative, Self::StoreBits) => Self::NegativeStoreBits,
            _ => return None,
        })
    }
}

/// A program that is a selection from [`Chain::STATIONS`], in that order: a bit for each.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Chain(u16);

impl Chain {
    /// Enough for activations, BatchNorm and its statistics, residuals and signs.
    pub(super) const STATIONS: [Opcode; 14] = {
        use Opcode::*;
        [
            Load, Max, Accumulate, Sub, Square, Accumulate, Mul, Mul, Add, Add, Max, Store,
            Negative, StoreBits,
        ]
    };

    pub(super) const COPY: Self = Self::of(&[Opcode::Load, Opcode::Store]).unwrap();
    pub(super) const THRESHOLD: Self = {
        use Opcode::*;
        Self::of(&[Load, Sub, Negative, StoreBits]).unwrap()
    };
    pub(super) const RESIDUAL_BLOCK: Self = {
        use Opcode::*;
        Self::of(&[Load, Max, Mul, Add, Add, Store, Negative, StoreBits]).unwrap()
    };

    pub(super) const fn of(mut opcodes: &[Opcode]) -> Option<Self> {
        let (mut chain, mut station) = (0, 0);
        while station < Self::STATIONS.len() {
            if let [first, rest @ ..] = opcodes
                && *first as u8 == Self::STATIONS[station] as u8
            {
                (chain, opcodes) = (chain | 1 << station, rest);
            }
            station += 1;
        }
        if opcodes.is_empty() { Some(Self(chain)) } else { None }
    }

    /// The position of a station's step, or of the next step if it has none.
    #[inline(always)]
    pub(super) fn steps_before(self, station: usize) -> usize {
        (self.0 & ((1 << station) - 1)).count_ones() as usize
    }

    #[inline(always)]
    pub(super) fn has(self, station: usize) -> bool {
        self.0 >> station & 1 == 1
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Constant {
    Zero,
    Ones,
    Sign,
    Magnitude,
    One,
    IntegerOne,
}

impl Constant {
    /// A vector that is full of it.
    pub(super) fn address(self) -> *mut u8 {
        #[repr(align(64))]
        struct Table([[u32; LANES]; 6]);
        static TABLE: Table = Table([
            [0; LANES],
            [!0; LANES],
            [1 << 31; LANES],
            [!0 >> 1; LANES],
            [1f32.to_bits(); LANES],
            [1; LANES],
        ]);
        TABLE.0[self as usize].as_ptr().cast_mut().cast()
    }
}
