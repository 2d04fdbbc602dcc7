//! What the accumulator machine can do.

use crate::simd::LANES;

/// Binary ones compute `accumulator = f(accumulator, stream)`; swapped, `f(stream, accumulator)`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Opcode {
    Load,
    LoadF16,
    LoadBf16,
    LoadBytes,
    /// Fields of 4 bits, and of 2. Like bytes, they are loaded without their sign.
    LoadNibbles,
    LoadPairs,
    LoadBits,
    Store,
    /// Past the caches.
    StoreFar,
    StoreF16,
    StoreBf16,
    StoreBytes,
    StoreNibbles,
    StorePairs,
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
    Round,
    IntegerToFloat,
    FloatToInteger,
    /// Casts floats to the integers within the limits of its `Function::Clamp`.
    Saturate,
    RoundToF16,
    RoundToBf16,
    /// Comes twice: the first stream where the accumulator is set, and the second elsewhere.
    Select,
    /// Runs its [`Function`](super::functions::Function).
    Call,
    /// Asks for its stream, which need not exist.
    Prefetch,
    /// Moves on to the next strip.
    End,
    // Superinstructions: each also runs the opcode behind it, which saves a dispatch.
    LoadAdd,
    LoadSub,
    LoadMul,
    LoadMax,
    LoadAccumulate,
    MulAdd,
    AddStore,
    SquareAccumulate,
    NegativeStoreBits,
    RoundSaturate,
}

impl Opcode {
    /// Whether it replaces the accumulator. No such opcode is the second of a pair.
    pub(super) fn is_load(self) -> bool {
        use Opcode::*;
        matches!(self, Load | LoadF16 | LoadBf16 | LoadBits | LoadAdd | LoadSub | LoadMul | LoadMax)
    }

    /// The one that runs this opcode and `next`.
    pub(super) fn superinstruction(self, next: Self) -> Option<Self> {
        Some(match (self, next) {
            (Self::Load, Self::Add) => Self::LoadAdd,
            (Self::Load, Self::Sub) => Self::LoadSub,
            (Self::Load, Self::Mul) => Self::LoadMul,
            (Self::Load, Self::Max) => Self::LoadMax,
            (Self::Load, Self::Accumulate) => Self::LoadAccumulate,
            (Self::Mul, Self::Add) => Self::MulAdd,
            (Self::Add, Self::Store) => Self::AddStore,
            (Self::Square, Self::Accumulate) => Self::SquareAccumulate,
            (Self::Negative, Self::StoreBits) => Self::NegativeStoreBits,
            (Self::Round, Self::Saturate) => Self::RoundSaturate,
            _ => return None,
        })
    }
}

/// A whole program as one superinstruction. It is [`Chain::TEMPLATE`] with some slots left out, and
/// has a bit for each slot.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Chain(u16);

impl Chain {
    /// Enough for activations, BatchNorm and its statistics, residuals and signs.
    pub(super) const TEMPLATE: [Opcode; 14] = {
        use Opcode::*;
        [
            Load, Max, Accumulate, Sub, Square, Accumulate, Mul, Mul, Add, Add, Max, Store,
            Negative, StoreBits,
        ]
    };

    pub(super) const COPY: Self = Self::of(&[Opcode::Load, Opcode::Store]).unwrap();

    pub(super) const fn of(mut opcodes: &[Opcode]) -> Option<Self> {
        let (mut chain, mut slot) = (0, 0);
        while slot < Self::TEMPLATE.len() {
            if let [first, rest @ ..] = opcodes
                && *first as u8 == Self::TEMPLATE[slot] as u8
            {
                (chain, opcodes) = (chain | 1 << slot, rest);
            }
            slot += 1;
        }
        if opcodes.is_empty() { Some(Self(chain)) } else { None }
    }

    #[inline(always)]
    pub(super) fn has(self, slot: usize) -> bool {
        self.0 >> slot & 1 == 1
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
