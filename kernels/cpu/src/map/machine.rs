//! An accumulator machine that takes a strip of two vectors through a whole program.
//!
//! The accumulator stays in registers, so a chain of instructions touches memory only for its
//! operands, and all of a program's buffers advance together, as in a compiled loop.

use bytemuck::cast;

use super::functions::{Call, Function};
use super::opcode::{Chain, Opcode};
use crate::Cpu;
use crate::simd::{LANES, Lanes, Vectorized};

/// A strip on the stack, where no vector may straddle two cache lines.
#[repr(align(64))]
struct Aligned([u32; 2 * LANES]);

/// An opcode, and the place that it has reached in its stream. Distances are in bytes, and wrap.
///
/// Finding operands costs as much as computing on them, so each opcode carries its own address.
pub(super) struct BoundOpcode {
    pub opcode: Opcode,
    pub function: Function,
    /// The first vector of the next strip.
    pub next: *mut u8,
    /// From a strip's first vector to its second.
    pub gap: usize,
    /// To the next strip along a line, and from the end of a line to the start of the next.
    pub advances: [usize; 2],
}

/// Runs the opcodes on each strip of some lines.
///
/// # Safety
/// There is a line and a strip, and the opcodes end with [`Opcode::End`]. The chain, if any, is
/// theirs. At each strip, an opcode's stream holds two vectors of the elements that it moves.
/// No other thread uses those that are written.
pub(super) unsafe fn run(
    cpu: Cpu,
    opcodes: &mut [BoundOpcode],
    chain: Option<Chain>,
    lines: usize,
    line_strips: usize,
) {
    let sweep = Sweep { cpu, opcodes, lines, line_strips };
    match chain {
        Some(chain) => cpu.vectorized(Chained(sweep, chain)),
        None => cpu.vectorized(sweep),
    }
}

/// Dispatches on each opcode.
struct Sweep<'a> {
    cpu: Cpu,
    opcodes: &'a mut [BoundOpcode],
    lines: usize,
    line_strips: usize,
}

impl Vectorized for Sweep<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self { cpu, opcodes, lines, line_strips } = self;
        let mut value = [V::splat(0); 2];
        let first = opcodes.as_mut_ptr();
        let (mut next, mut lines_left, mut strips_left) = (first, lines, line_strips);
        let mut ends_line = line_strips == 1;
        // SAFETY: only `run` makes a sweep, and its caller vouches for the opcodes.
        unsafe {
            loop {
                let (opcode, strip) = ((*next).opcode, take_strip(&mut next, ends_line));
                macro_rules! both {
                    ($first:ident, $second:ident) => {{
                        value = execute(Opcode::$first, value, strip);
                        value = execute(Opcode::$second, value, take_strip(&mut next, ends_line));
                    }};
                }
                match opcode {
                    Opcode::LoadAdd => both!(Load, Add),
                    Opcode::LoadSub => both!(Load, Sub),
                    Opcode::LoadMul => both!(Load, Mul),
                    Opcode::LoadMax => both!(Load, Max),
                    Opcode::MulAdd => both!(Mul, Add),
                    Opcode::AddStore => both!(Add, Store),
                    Opcode::SquareAccumulate => both!(Square, Accumulate),
                    Opcode::NegativeStoreBits => both!(Negative, StoreBits),
                    Opcode::RoundSaturate | Opcode::Saturate => {
                        if opcode == Opcode::RoundSaturate {
                            value = execute(Opcode::Round, value, take_strip(&mut next, ends_line));
                        }
                        if let Function::Clamp([low, high]) = (*next.sub(1)).function {
                            let (low, high) = (low.into(), high.into());
                            value = [value[0].saturate(low, high), value[1].saturate(low, high)];
                        }
                    }
                    Opcode::Select => {
                        let ([p, q], [r, s]) = (strip, take_strip(&mut next, ends_line));
                        value = [
                            value[0].select(lanes(p), lanes(r)),
                            value[1].select(lanes(q), lanes(s)),
                        ];
                    }
                    Opcode::Call => {
                        let function = (*next.sub(1)).function;
                        let mut values = Aligned(cast([value[0].to_array(), value[1].to_array()]));
                        let others = [&*strip[0].cast(), &*strip[1].cast()];
                        cpu.vectorized(Call { function, values: &mut values.0, others });
                        let [first, second] = cast(values.0);
                        value = [V::from_array(first), V::from_array(second)];
                    }
                    Opcode::End => {
                        if ends_line {
                            lines_left -= 1;
                            if lines_left == 0 {
                                return;
                            }
                        }
                        (next, strips_left) =
                            (first, if ends_line { line_strips } else { strips_left - 1 });
                        ends_line = strips_left == 1;
                    }
                    _ => value = execute(opcode, value, strip),
                }
            }
        }
    }
}

/// Skips the slots that a chain does not have, which costs far less than a dispatch.
struct Chained<'a>(Sweep<'a>, Chain);

impl Vectorized for Chained<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self(sweep, chain) = self;
        // A chain that is known here has nothing to skip.
        match chain {
            _ if !V::IN_REGISTERS => sweep.cpu.vectorized(sweep),
            Chain::COPY => sweep.follow::<V>(Chain::COPY),
            Chain::THRESHOLD => sweep.follow::<V>(Chain::THRESHOLD),
            Chain::RESIDUAL_BLOCK => sweep.follow::<V>(Chain::RESIDUAL_BLOCK),
            Chain::LAST_BLOCK => sweep.follow::<V>(Chain::LAST_BLOCK),
            Chain::NORM_RELU => sweep.follow::<V>(Chain::NORM_RELU),
            Chain::NORM_SIGN => sweep.follow::<V>(Chain::NORM_SIGN),
            _ => sweep.follow::<V>(chain),
        }
    }
}

impl Sweep<'_> {
    #[inline(always)]
    fn follow<V: Lanes>(self, chain: Chain) {
        let Self { opcodes, lines, line_strips, .. } = self;
        // SAFETY: `run`'s caller vouches for the opcodes.
        if line_strips == 1 && unsafe { super::narrow::run::<V>(opcodes, chain, lines) } {
            return;
        }
        for _ in 0..lines {
            for strips_left in (0..line_strips).rev() {
                let (mut next, mut value) = (opcodes.as_mut_ptr(), [V::splat(0); 2]);
                macro_rules! slots {
                    ($($slot:literal)+) => {$(
                        if chain.has($slot) {
                            // SAFETY: `run`'s caller vouches for the opcodes, one for each slot.
                            value = unsafe {
                                let strip = take_strip(&mut next, strips_left == 0);
                                execute(const { Chain::TEMPLATE[$slot] }, value, strip)
                            };
                        }
                    )+
                    const { assert!([$($slot),+].len() == Chain::TEMPLATE.len()) };
                    };
                }
                slots!(0 1 2 3 4 5 6 7 8 9 10 11 12 13);
                _ = value;
            }
        }
    }
}

/// The strip that an opcode has reached, which it then leaves behind. `pc` moves to the next opcode.
///
/// # Safety
/// `pc` points into the opcodes.
#[inline(always)]
unsafe fn take_strip(pc: &mut *mut BoundOpcode, ends_line: bool) -> [*mut u8; 2] {
    // SAFETY: the caller's promise.
    let BoundOpcode { next, gap, advances, .. } = unsafe { &mut **pc };
    let first = core::mem::replace(next, next.wrapping_add(advances[usize::from(ends_line)]));
    *pc = pc.wrapping_add(1);
    [first, first.wrapping_add(*gap)]
}

/// The accumulator after an opcode that is no superinstruction.
///
/// # Safety
/// Each address holds a vector of the elements that the opcode moves.
#[inline(always)]
unsafe fn execute<V: Lanes>(
    opcode: Opcode,
    [mut a, mut b]: [V; 2],
    [p, q]: [*mut u8; 2],
) -> [V; 2] {
    macro_rules! load {
        ($from:ident) => {
            (a, b) = (V::$from(read(p)), V::$from(read(q)))
        };
    }
    macro_rules! store {
        ($to:ident) => {{
            write(p, a.$to());
            write(q, b.$to());
        }};
    }
    macro_rules! apply {
        ($f:ident) => {
            (a, b) = (a.$f(lanes(p)), b.$f(lanes(q)))
        };
        (swapped $f:ident) => {
            (a, b) = (V::$f(lanes(p), a), V::$f(lanes(q), b))
        };
    }
    // SAFETY: the caller's promise.
    unsafe {
        match opcode {
            Opcode::Load => load!(from_array),
            Opcode::LoadF16 => load!(from_f16),
            Opcode::LoadBf16 => load!(from_bf16),
            Opcode::LoadBytes => load!(from_bytes),
            Opcode::LoadNibbles => load!(from_nibbles),
            Opcode::LoadPairs => load!(from_pairs),
            Opcode::LoadBits => load!(unpack),
            Opcode::Store => store!(to_array),
            Opcode::StoreF16 => store!(to_f16),
            Opcode::StoreBf16 => store!(to_bf16),
            Opcode::StoreBytes => store!(to_bytes),
            Opcode::StoreNibbles => store!(to_nibbles),
            Opcode::StorePairs => store!(to_pairs),
            Opcode::StoreBits => store!(pack),
            Opcode::Accumulate => {
                // Both are read first, so that a vector paired with itself counts once.
                let sums = (a.add(lanes(p)), b.add(lanes(q)));
                write(p, sums.0.to_array());
                write(q, sums.1.to_array());
            }
            Opcode::Add => apply!(add),
            Opcode::Sub => apply!(sub),
            Opcode::SubSwapped => apply!(swapped sub),
            Opcode::Mul => apply!(mul),
            Opcode::Div => apply!(div),
            Opcode::DivSwapped => apply!(swapped div),
            Opcode::Max => apply!(max),
            Opcode::MaxSwapped => apply!(swapped max),
            Opcode::Min => apply!(min),
            Opcode::MinSwapped => apply!(swapped min),
            Opcode::Eq => apply!(eq),
            Opcode::Lt => apply!(lt),
            Opcode::LtSwapped => apply!(swapped lt),
            Opcode::Le => apply!(le),
            Opcode::LeSwapped => apply!(swapped le),
            Opcode::And => apply!(and),
            Opcode::Or => apply!(or),
            Opcode::Xor => apply!(xor),
            Opcode::Negative => (a, b) = (a.lt(V::splat(0)), b.lt(V::splat(0))),
            Opcode::Square => (a, b) = (a.mul(a), b.mul(b)),
            Opcode::Sqrt => (a, b) = (a.sqrt(), b.sqrt()),
            Opcode::Round => (a, b) = (a.round(), b.round()),
            Opcode::IntegerToFloat => (a, b) = (a.integer_to_float(), b.integer_to_float()),
            Opcode::RoundToF16 => (a, b) = (a.round_to_f16(), b.round_to_f16()),
            Opcode::RoundToBf16 => (a, b) = (a.round_to_bf16(), b.round_to_bf16()),
            // The sweep runs the others itself.
            _ => {}
        }
    }
    [a, b]
}

/// # Safety
/// A `T` can be read there.
#[inline(always)]
unsafe fn read<T>(address: *mut u8) -> T {
    // SAFETY: the caller's promise.
    unsafe { address.cast::<T>().read_unaligned() }
}

/// # Safety
/// A vector can be read there.
#[inline(always)]
pub(super) unsafe fn lanes<V: Lanes>(address: *mut u8) -> V {
    // SAFETY: the caller's promise.
    V::from_array(unsafe { read(address) })
}

/// # Safety
/// A `T` can be written there.
#[inline(always)]
pub(super) unsafe fn write<T>(address: *mut u8, value: T) {
    // SAFETY: the caller's promise.
    unsafe { address.cast::<T>().write_unaligned(value) }
}
