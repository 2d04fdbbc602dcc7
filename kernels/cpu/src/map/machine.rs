//! An accumulator machine that takes a strip of two vectors through a whole program.
//!
//! The accumulator stays in registers, so a chain of instructions touches memory only for its
//! operands, and all of a program's buffers advance together, as in a compiled loop. Where there
//! are registers enough, it holds a batch of strips, which share each dispatch.

use super::functions::{Call, Function};
use super::opcode::{Chain, Opcode};
use crate::Cpu;
use crate::prefetch::prefetch_near;
use crate::simd::{LANES, Lanes, Vectorized};

/// The strips of a batch: half of AVX-512's registers.
pub(super) const BATCH: usize = 4;

/// Strips on the stack, where no vector may straddle two cache lines.
#[repr(align(64))]
struct Aligned<const N: usize>([[[u32; LANES]; 2]; N]);

/// The address of each vector of some strips.
type Strips<const N: usize> = [[*mut u8; 2]; N];

/// How the machine runs a program.
#[derive(Clone, Copy)]
pub(super) enum Mode {
    Strips,
    /// It takes a batch where this module otherwise speaks of a strip.
    Batches,
    Chain(Chain),
}

/// An opcode, and the place that it has reached in its stream. Distances are in bytes, and wrap.
///
/// Finding operands costs as much as computing on them, so each opcode carries its own address.
#[derive(Clone, Copy)]
pub(super) struct BoundOpcode {
    pub opcode: Opcode,
    pub function: Function,
    /// The first vector of the next strip.
    pub next: *mut u8,
    /// From a strip's first vector to its second.
    pub gap: usize,
    /// Between the strips of a batch.
    pub stride: usize,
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
    mode: Mode,
    lines: usize,
    line_strips: usize,
) {
    match mode {
        Mode::Strips => cpu.vectorized(Sweep::<1> { cpu, opcodes, lines, line_strips }),
        Mode::Batches => cpu.vectorized(Sweep::<BATCH> { cpu, opcodes, lines, line_strips }),
        Mode::Chain(chain) => {
            cpu.vectorized(Chained(Sweep { cpu, opcodes, lines, line_strips }, chain))
        }
    }
}

/// Dispatches on each opcode.
struct Sweep<'a, const N: usize> {
    cpu: Cpu,
    opcodes: &'a mut [BoundOpcode],
    lines: usize,
    line_strips: usize,
}

impl<const N: usize> Vectorized for Sweep<'_, N> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self { cpu, opcodes, lines, line_strips } = self;
        if const { N > 1 && !V::HAS_MANY_REGISTERS } {
            unreachable!("batches need many registers");
        }
        if let [terms, sums, _] = opcodes
            && N > 1
            && terms.opcode == Opcode::LoadAccumulate
        {
            // SAFETY: only `run` makes a sweep, and its caller vouches for the opcodes.
            return unsafe { sum_lines::<V, N>([*terms, *sums], lines, line_strips) };
        }
        let mut value = [[V::splat(0); 2]; N];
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
                // With an arm for each opcode, there is one jump and not two.
                macro_rules! dispatch {
                    ([$($plain:ident)+] $($others:tt)+) => {
                        match opcode {
                            $(Opcode::$plain => value = execute(Opcode::$plain, value, strip),)+
                            $($others)+
                        }
                    };
                }
                dispatch! {
                    [
                        Load LoadF16 LoadBf16 LoadBytes LoadNibbles LoadPairs LoadBits Store
                        StoreF16 StoreBf16 StoreBytes StoreNibbles StorePairs StoreBits Accumulate
                        Add Sub SubSwapped Mul Div DivSwapped Max MaxSwapped Min MinSwapped Eq Lt
                        LtSwapped Le LeSwapped And Or Xor Round IntegerToFloat FloatToInteger
                        Prefetch Negative Square Sqrt RoundToF16 RoundToBf16
                        StoreFar
                    ]
                    Opcode::LoadAdd => both!(Load, Add),
                    Opcode::LoadSub => both!(Load, Sub),
                    Opcode::LoadMul => both!(Load, Mul),
                    Opcode::LoadAccumulate => both!(Load, Accumulate),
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
                            for [a, b] in &mut value {
                                (*a, *b) = (a.saturate(low, high), b.saturate(low, high));
                            }
                        }
                    }
                    Opcode::Select => {
                        let others: Strips<N> = take_strip(&mut next, ends_line);
                        for i in 0..N {
                            let ([a, b], [p, q], [r, s]) = (value[i], strip[i], others[i]);
                            value[i] = [a.select(lanes(p), lanes(r)), b.select(lanes(q), lanes(s))];
                        }
                    }
                    Opcode::Call => {
                        let function = (*next.sub(1)).function;
                        let mut values = Aligned([[[0; LANES]; 2]; N]);
                        let mut others = [[&[0; LANES]; 2]; N];
                        for i in 0..N {
                            values.0[i] = [value[i][0].to_array(), value[i][1].to_array()];
                            others[i] = [&*strip[i][0].cast(), &*strip[i][1].cast()];
                        }
                        cpu.vectorized(Call { function, values: &mut values.0, others: &others });
                        for (value, &[first, second]) in value.iter_mut().zip(&values.0) {
                            *value = [V::from_array(first), V::from_array(second)];
                        }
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
                }
            }
        }
    }
}

/// A plain column sum does so little that even a batch would not pay for its dispatches.
///
/// # Safety
/// As for [`run`], with a load and an accumulation.
#[inline(always)]
unsafe fn sum_lines<V: Lanes, const N: usize>(
    mut opcodes: [BoundOpcode; 2],
    lines: usize,
    line_strips: usize,
) {
    for _ in 0..lines {
        // SAFETY: the caller's promise.
        unsafe {
            macro_rules! strip {
                ($ends_line:literal) => {{
                    let (mut next, unused) = (opcodes.as_mut_ptr(), [[V::splat(0); 2]; N]);
                    let terms = execute(Opcode::Load, unused, take_strip(&mut next, $ends_line));
                    accumulate(terms, take_strip(&mut next, $ends_line));
                }};
            }
            for _ in 1..line_strips {
                strip!(false);
            }
            strip!(true);
        }
    }
}

/// Skips the slots that a chain does not have, which costs far less than a dispatch.
struct Chained<'a>(Sweep<'a, 1>, Chain);

impl Vectorized for Chained<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Self(sweep, chain) = self;
        // A chain that is known here has nothing to skip.
        match chain {
            _ if !V::IN_REGISTERS => sweep.cpu.vectorized(sweep),
            Chain::COPY => sweep.follow::<V>(Chain::COPY),
            _ => sweep.follow::<V>(chain),
        }
    }
}

impl Sweep<'_, 1> {
    #[inline(always)]
    fn follow<V: Lanes>(self, chain: Chain) {
        let Self { opcodes, lines, line_strips, .. } = self;
        for _ in 0..lines {
            for strips_left in (0..line_strips).rev() {
                let (mut next, mut value) = (opcodes.as_mut_ptr(), [[V::splat(0); 2]]);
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
unsafe fn take_strip<const N: usize>(pc: &mut *mut BoundOpcode, ends_line: bool) -> Strips<N> {
    // SAFETY: the caller's promise.
    let BoundOpcode { next, gap, stride, advances, .. } = unsafe { &mut **pc };
    let mut first = core::mem::replace(next, next.wrapping_add(advances[usize::from(ends_line)]));
    *pc = pc.wrapping_add(1);
    let mut strips = [[first; 2]; N];
    for strip in &mut strips {
        (*strip, first) = ([first, first.wrapping_add(*gap)], first.wrapping_add(*stride));
    }
    strips
}

/// The accumulator after an opcode that is no superinstruction.
///
/// # Safety
/// Each address holds a vector of the elements that the opcode moves.
#[inline(always)]
unsafe fn execute<V: Lanes, const N: usize>(
    opcode: Opcode,
    mut value: [[V; 2]; N],
    strips: Strips<N>,
) -> [[V; 2]; N] {
    // Replaces each vector `x`, whose operand is at `p`.
    macro_rules! each {
        (|$x:pat_param, $p:pat_param| $result:expr) => {
            for i in 0..N {
                let ([a, b], [p, q]) = (value[i], strips[i]);
                let ($x, $p) = (a, p);
                let first = $result;
                let ($x, $p) = (b, q);
                value[i] = [first, $result];
            }
        };
    }
    macro_rules! load {
        ($from:ident) => {
            each!(|_, p| V::$from(read(p)))
        };
    }
    macro_rules! store {
        ($to:ident) => {
            each!(|x, p| {
                write(p, x.$to());
                x
            })
        };
    }
    macro_rules! apply {
        ($f:ident) => {
            each!(|x, p| x.$f(lanes(p)))
        };
        (swapped $f:ident) => {
            each!(|x, p| V::$f(lanes(p), x))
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
            Opcode::StoreFar => each!(|x, p| {
                x.store_far(p.cast());
                x
            }),
            Opcode::StoreF16 => store!(to_f16),
            Opcode::StoreBf16 => store!(to_bf16),
            Opcode::StoreBytes => store!(to_bytes),
            Opcode::StoreNibbles => store!(to_nibbles),
            Opcode::StorePairs => store!(to_pairs),
            Opcode::StoreBits => store!(pack),
            Opcode::Accumulate => accumulate(value, strips),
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
            Opcode::Round => each!(|x, _| x.round()),
            Opcode::IntegerToFloat => each!(|x, _| x.integer_to_float()),
            Opcode::FloatToInteger => each!(|x, _| x.float_to_integer()),
            Opcode::Prefetch => each!(|x, p| {
                prefetch_near(p.cast::<f32>(), LANES);
                x
            }),
            Opcode::Negative => each!(|x, _| x.lt(V::splat(0))),
            Opcode::Square => each!(|x, _| x.mul(x)),
            Opcode::Sqrt => each!(|x, _| x.sqrt()),
            Opcode::RoundToF16 => each!(|x, _| x.round_to_f16()),
            Opcode::RoundToBf16 => each!(|x, _| x.round_to_bf16()),
            // The sweep runs the others itself.
            _ => {}
        }
    }
    value
}

/// Adds the strips to their sums, in order.
///
/// # Safety
/// Each address holds a vector.
#[inline(always)]
unsafe fn accumulate<V: Lanes, const N: usize>(value: [[V; 2]; N], sums: Strips<N>) {
    // Both sums are read first, so that a vector paired with itself counts once.
    macro_rules! add {
        ($sums:expr, $strips:expr) => {{
            let [p, q] = $sums;
            let (mut first, mut second) = (lanes::<V>(p), lanes::<V>(q));
            for [a, b] in $strips {
                (first, second) = (a.add(first), b.add(second));
            }
            write(p, first.to_array());
            write(q, second.to_array());
        }};
    }
    // SAFETY: the caller's promise.
    unsafe {
        if sums[0][0] == sums[N - 1][0] {
            return add!(sums[0], &value);
        }
        for i in 0..N {
            add!(sums[i], [value[i]]);
        }
    }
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
