//! Runs straight-line programs, which most epilogues are, with no dispatch and no staging.
//!
//! Such a program takes one value through some of the [`Slot`]s, in their order. The most common are
//! compiled by themselves, and run down a tile with operands such as BatchNorm's scale in registers.
//! Any other takes a *block* of rows at a time, which share each load of an operand, and each branch
//! around a slot that the program lacks.

use alloc::vec::Vec;
use core::ops::Range;

use super::code::Code;
use super::functions::Function;
use super::layout::Layout;
use super::machine::{lanes, write};
use super::opcode::Opcode;
use crate::Cpu;
use crate::elements::Shared;
use crate::simd::{LANES, Lanes, Vectorized};

/// How a slot's operand or result lies in the program's shape.
#[derive(Clone, Copy, PartialEq)]
enum Extent {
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
        enum Slot { $($(#[$doc])* $name,)+ }

        const TEMPLATE: &[(Slot, Opcode, Extent)] =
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

const SLOTS: usize = TEMPLATE.len();

/// A bit for each slot that a program has, and two for what its input holds.
#[derive(Clone, Copy, PartialEq)]
struct Form(u32);

impl Form {
    /// The input has no NaN, so a maximum need not look for one.
    const NUMBERS: u32 = 1 << SLOTS;
    /// The input is `i32`, and is converted first.
    const INTEGERS: u32 = 2 << SLOTS;

    #[inline(always)]
    fn has(self, slot: Slot) -> bool {
        self.0 >> slot as u32 & 1 == 1
    }
}

const fn bits(slots: &[Slot]) -> u32 {
    match slots {
        [] => 0,
        [first, rest @ ..] => 1 << *first as u32 | bits(rest),
    }
}

/// Defines the forms that are compiled by themselves, and `with_form!`, which runs its first body with
/// the one that it is given as a constant, or else its second.
macro_rules! compiled_forms {
    ($($name:ident: $flags:expr, [$($slot:ident)+];)+) => {
        $(const $name: Form = Form($flags | bits(&[$(Slot::$slot),+]));)+

        macro_rules! with_form {
            ($form:expr, |$known:ident| $compiled:expr, $other:expr) => {
                match $form {
                    $($name => {
                        let $known = $name;
                        $compiled
                    })+
                    _ => $other,
                }
            };
        }
    };
}

compiled_forms! {
    COPY: 0, [Store];
    HALVES: 0, [Halves];
    RELU: 0, [FirstFloor Store];
    SUM: 0, [Residual Store];
    SIGN: 0, [Negative Signs];
    THRESHOLD: 0, [Threshold Negative Signs];
    NORM: 0, [Scale Offset Store];
    NORM_RELU: 0, [Scale Offset Floor Store];
    NORM_SIGN: 0, [Scale Offset Store Negative Signs];
    RESIDUAL_BLOCK: Form::NUMBERS, [FirstFloor Scale Offset Residual Store Negative Signs];
    FLOAT_BLOCK: 0, [FirstFloor Scale Offset Residual Store Negative Signs];
    LAST_BLOCK: Form::NUMBERS, [FirstFloor Scale Offset Residual Floor Store];
}

/// A program that fits the template.
pub(super) struct Straight {
    cpu: Cpu,
    form: Form,
    columns: usize,
    ports: Vec<SlotPort>,
    /// Of the codes, if it makes any.
    limits: [f32; 2],
    /// Whether every vector takes the same operands, wherever it starts.
    ignores_rows: bool,
}

/// The input or output of a slot.
struct SlotPort {
    slot: Slot,
    index: usize,
    /// For an operand that is shorter than a vector: its elements, and the place in the scratch
    /// where they are repeated to fill one.
    repeated: Option<(usize, usize)>,
}

impl Straight {
    /// `None` if the code, which has no superinstructions yet, does not fit. `port` gives a stream's
    /// layout and its stage, unless it is a local.
    pub(super) fn new<'a>(
        cpu: Cpu,
        code: &Code,
        columns: usize,
        port: &dyn Fn(usize) -> Option<(&'a Layout, usize)>,
    ) -> Option<Self> {
        let is_short = columns < LANES;
        let starts = code.opcodes[0] == Opcode::Load && code.arguments[0].0 == 0;
        if !starts || !port(0)?.0.is_dense(columns) || is_short && !LANES.is_multiple_of(columns) {
            return None;
        }
        let (form, ports, limits) = (Form(0), Vec::new(), [0.0; 2]);
        let mut this = Self { cpu, form, columns, ports, limits, ignores_rows: true };
        let mut slots = TEMPLATE.iter();
        for (pair, &(index, function)) in code.opcodes.windows(2).zip(&code.arguments).skip(1) {
            let own = port(index).filter(|_| index > 0);
            let &(slot, _, extent) = slots.find(|&&(slot, opcode, extent)| {
                let lies = |layout: &Layout| match extent {
                    Extent::Nothing | Extent::Single => layout.is_single(),
                    Extent::Row => layout.is_single() || layout.is_row(),
                    Extent::Column => layout.is_column() && !is_short,
                    Extent::Full => layout.is_dense(columns),
                };
                let is_threshold = opcode == Opcode::Sub && pair[1] == Opcode::Negative;
                opcode == pair[0]
                    && is_threshold == (slot == Slot::Threshold)
                    && (extent == Extent::Nothing || own.is_some_and(|(layout, _)| lies(layout)))
            })?;
            this.form.0 |= 1 << slot as u32;
            if let Function::Clamp(limits) = function {
                this.limits = limits.map(f32::from);
            }
            let Some((layout, stage)) = own else { continue };
            let len = if layout.is_single() { 1 } else { columns };
            let repeated = (extent == Extent::Row && len < LANES).then_some((len, stage));
            this.ignores_rows &=
                extent != Extent::Column && (extent != Extent::Row || len <= LANES);
            this.ports.push(SlotPort { slot, index, repeated });
        }
        let has = |slot| this.form.has(slot);
        let stores_codes = has(Slot::Bytes) || has(Slot::Nibbles) || has(Slot::Pairs);
        let is_whole = has(Slot::Negative) == has(Slot::Signs)
            && has(Slot::Saturate) == stores_codes
            && (stores_codes || !has(Slot::Round));
        is_whole.then_some(this)
    }

    /// Promises that input 0 never holds a NaN.
    pub(super) fn assume_numbers(&mut self) {
        if self.form.has(Slot::FirstFloor) {
            self.form.0 |= Form::NUMBERS;
        }
    }

    /// The rows that cover `lines` lines of these columns, each line being `fold` rows of the shape.
    /// `None` if they are not whole strips. Input 0 starts at `origin`, and
    /// its rows lie `stride` elements apart.
    pub(super) fn cover(
        &self,
        (first_row, fold, lines): (usize, usize, usize),
        columns: &Range<usize>,
        (origin, stride): (*const u32, usize),
    ) -> Option<Rows> {
        let is_one_run = *columns == (0..fold * self.columns) && stride == self.columns;
        let (input, elements) =
            (origin.wrapping_add(first_row * stride + columns.start), lines * columns.len());
        let strip = strip_lanes(self.cpu);
        if self.ignores_rows && is_one_run && elements.is_multiple_of(strip) {
            let (count, start) = (elements / strip, first_row * stride);
            let (stride, pitch, columns) = (strip, strip, 0..strip);
            return Some(Rows { input, stride, first_row, count, start, pitch, columns });
        }
        let (start, pitch, columns) = (first_row * self.columns, self.columns, columns.clone());
        (fold == 1 && columns.len().is_multiple_of(strip)).then_some(Rows {
            input,
            stride,
            first_row,
            count: lines,
            start,
            pitch,
            columns,
        })
    }

    /// With `converts`, input 0 has `i32` where the program has `f32`.
    ///
    /// # Safety
    /// The buffers have the layouts given to [`Straight::new`], and the scratch has their stages. The
    /// rows lie in the buffers, and no other thread uses their results.
    #[inline]
    pub(super) unsafe fn run(
        &self,
        rows: &Rows,
        converts: bool,
        buffers: &[Shared],
        scratch: *mut u8,
    ) {
        let form = Form(self.form.0 | if converts { Form::INTEGERS } else { 0 });
        let (addresses, column_masks) = ([scratch; SLOTS], [usize::MAX; SLOTS]);
        let mut bound = BoundStraight { form, limits: self.limits, addresses, column_masks };
        for &SlotPort { slot, index, repeated } in &self.ports {
            let mut address = buffers[index].start();
            if let Some((len, stage)) = repeated {
                let (from, to) = (address.cast::<u32>(), scratch.wrapping_add(stage).cast::<u32>());
                // SAFETY: the operand has `len` elements, a power of two, and its stage a vector.
                unsafe {
                    match len {
                        1 => to.cast::<[u32; LANES]>().write([*from; LANES]),
                        _ => {
                            (0..LANES).for_each(|lane| *to.add(lane) = *from.add(lane & (len - 1)))
                        }
                    }
                }
                address = to.cast();
            }
            if repeated.is_some() || self.columns == LANES {
                bound.column_masks[slot as usize] = 0;
            }
            bound.addresses[slot as usize] = address;
        }
        self.cpu.vectorized(Strips(&bound, rows));
    }
}

/// The lanes of a row that go through the program together.
fn strip_lanes(cpu: Cpu) -> usize {
    if cpu.has_many_registers() { 2 * LANES } else { LANES }
}

/// Column `c` of row `r` is element `start + r * pitch + c` of a full buffer.
pub(super) struct Rows {
    /// Where input 0 has the first of the columns, and the elements from one row to the next there.
    input: *const u32,
    stride: usize,
    /// In the program's shape.
    first_row: usize,
    count: usize,
    start: usize,
    pitch: usize,
    /// Whole strips.
    columns: Range<usize>,
}

/// A [`Straight`] with the buffers of one run, and the scratch of one thread.
struct BoundStraight {
    form: Form,
    limits: [f32; 2],
    addresses: [*mut u8; SLOTS],
    /// 0 for an operand that is the same in every vector.
    column_masks: [usize; SLOTS],
}

struct Strips<'a>(&'a BoundStraight, &'a Rows);

impl Vectorized for Strips<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        // SAFETY: only `Straight::run` makes one, and its caller vouches for the rows.
        unsafe {
            // A block takes half of AVX-512's registers, and three quarters of AVX2's or NEON's.
            if const { !V::IN_REGISTERS } {
                unreachable!("strips need vector registers");
            } else if const { V::HAS_MANY_REGISTERS } {
                with_form!(self.0.form, |form| self.down::<V, 2>(form), self.blocks::<V, 4, 2>());
            } else {
                with_form!(self.0.form, |form| self.down::<V, 1>(form), self.blocks::<V, 3, 1>());
            }
        }
    }
}

impl Strips<'_> {
    /// Where a strip starts.
    #[inline(always)]
    fn place(&self, row: usize, column: usize) -> Place {
        let &Rows { input, stride, first_row, start, pitch, ref columns, .. } = self.1;
        let input = input.wrapping_add(row * stride + column - columns.start);
        let (element, row) = (start + row * pitch + column, first_row + row);
        Place { input, stride, element, pitch, row, row_step: 1, column }
    }

    /// For a form that is known when compiling, and strips of `W` vectors.
    ///
    /// # Safety
    /// As for [`Straight::run`].
    #[inline(always)]
    unsafe fn down<V: Lanes, const W: usize>(&self, form: Form) {
        let (bound, &Rows { count, ref columns, .. }) = (self.0, self.1);
        // Each row of a band is a stream of its own to the prefetchers, unless rows are short.
        let band = match columns.len() {
            len if len == W * LANES => count,
            len if len <= 2 * LANES => 32,
            _ => 8,
        };
        let addresses = bound.addresses;
        let (mut first, mut column) = (0, columns.start);
        while first < count {
            // SAFETY: the caller's promise.
            unsafe {
                let (held, mut place) =
                    (hold::<V, W>(bound, form, column), self.place(first, column));
                for _ in first..count.min(first + band) {
                    block::<V, 1, W>(bound, form, &addresses, Some(&held), place);
                    place.input = place.input.wrapping_add(place.stride);
                    place.element += place.pitch;
                    keep_rolled();
                }
            }
            column += W * LANES;
            if column == columns.end {
                (first, column) = (first + band, columns.start);
            }
        }
    }

    /// For any form.
    ///
    /// # Safety
    /// As for [`Straight::run`].
    #[inline(always)]
    unsafe fn blocks<V: Lanes, const ROWS: usize, const W: usize>(&self) {
        let (bound, &Rows { count, ref columns, .. }) = (self.0, self.1);
        let (mut row, mut column) = (0, columns.start);
        while row < count {
            let (mut place, is_whole) = (self.place(row, column), row + ROWS <= count);
            // A row that is left over fills a block with copies of itself. A slot goes through all
            // of them before the next one starts, so each reads a residual before any overwrites it.
            if !is_whole {
                (place.stride, place.pitch, place.row_step) = (0, 0, 0);
            }
            // SAFETY: the caller's promise.
            unsafe { block::<V, ROWS, W>(bound, bound.form, &bound.addresses, None, place) };
            column += W * LANES;
            if column == columns.end {
                (row, column) = (row + if is_whole { ROWS } else { 1 }, columns.start);
            }
        }
    }
}

/// Keeps the compiler from unrolling the loop around it, which would only add code.
#[inline(always)]
fn keep_rolled() {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction.
    unsafe {
        core::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}

/// A block's first lane in input 0, in a full buffer and among the rows, each with the step to the next
/// row of the block.
#[derive(Clone, Copy)]
struct Place {
    input: *const u32,
    stride: usize,
    element: usize,
    pitch: usize,
    row: usize,
    row_step: usize,
    column: usize,
}

/// The operand of a slot that is the same in every row.
///
/// # Safety
/// The program has the slot, and a strip at this column.
#[inline(always)]
unsafe fn operand<V: Lanes, const W: usize>(
    bound: &BoundStraight,
    slot: Slot,
    column: usize,
) -> [V; W] {
    let (address, mask) = (bound.addresses[slot as usize], bound.column_masks[slot as usize]);
    // SAFETY: the caller's promise.
    unsafe {
        if matches!(slot, Slot::FirstFloor | Slot::Floor | Slot::Ceiling) {
            return [V::splat(*address.cast()); W];
        }
        let mut strip = [V::splat(0); W];
        for (vector, place) in strip.iter_mut().enumerate() {
            *place = lanes(address.add(size_of::<f32>() * ((column + vector * LANES) & mask)));
        }
        strip
    }
}

/// # Safety
/// The program has this form, and a strip at this column.
#[inline(always)]
unsafe fn hold<V: Lanes, const W: usize>(
    bound: &BoundStraight,
    form: Form,
    column: usize,
) -> Held<V, W> {
    macro_rules! held {
        ($($slot:ident)+) => {[$(match form.has(Slot::$slot) {
            // SAFETY: the caller's promise.
            true => unsafe { operand(bound, Slot::$slot, column) },
            false => [V::splat(0); W],
        }),+]};
    }
    let [first_floor, scale, offset, floor, threshold] =
        held!(FirstFloor Scale Offset Floor Threshold);
    Held { first_floor, scale, offset, floor, threshold }
}

/// The operands that the compiled forms keep in registers.
struct Held<V, const W: usize> {
    first_floor: [V; W],
    scale: [V; W],
    offset: [V; W],
    floor: [V; W],
    threshold: [V; W],
}

/// Takes a strip of each of some rows through the program.
///
/// # Safety
/// As for [`Straight::run`]. The form and the addresses are the program's.
#[inline(always)]
unsafe fn block<V: Lanes, const ROWS: usize, const W: usize>(
    bound: &BoundStraight,
    form: Form,
    addresses: &[*mut u8; SLOTS],
    held: Option<&Held<V, W>>,
    place: Place,
) {
    let mut values = [[V::splat(0); W]; ROWS];
    // Replaces `x`, which is vector `v` of row `r`.
    macro_rules! each {
        (|$x:pat_param, $r:pat_param, $v:pat_param| $result:expr) => {
            for r in 0..ROWS {
                for v in 0..W {
                    let ($x, $r, $v) = (values[r][v], r, v);
                    values[r][v] = $result;
                }
            }
        };
    }
    macro_rules! operand {
        ($slot:ident $($field:ident)?) => {
            match held {
                $(Some(held) => held.$field,)?
                _ => operand::<V, W>(bound, Slot::$slot, place.column),
            }
        };
    }
    macro_rules! apply {
        ($($f:ident $slot:ident $($field:ident)?),+) => {$(
            if form.has(Slot::$slot) {
                let strip = operand!($slot $($field)?);
                each!(|x, _, v| x.$f(strip[v]));
            }
        )+};
    }
    // Runs the body with each vector's address in a full buffer, which has so many bytes for a vector.
    macro_rules! with_full {
        ($slot:ident, $bytes:literal, |$x:ident, $p:ident| $body:expr) => {
            if form.has(Slot::$slot) {
                let bytes = |elements: usize| match $bytes / LANES {
                    0 => elements / (LANES / $bytes).max(1),
                    each => elements * each,
                };
                let (first, pitch) =
                    (addresses[Slot::$slot as usize].add(bytes(place.element)), bytes(place.pitch));
                each!(|$x, r, v| {
                    let $p = first.add(r * pitch + v * $bytes);
                    $body
                });
            }
        };
    }
    macro_rules! store {
        ($slot:ident, $bytes:literal, $to:ident) => {
            with_full!($slot, $bytes, |x, p| {
                write(p, x.$to());
                x
            })
        };
    }
    // SAFETY: the caller's promise.
    unsafe {
        each!(|_, r, v| lanes(place.input.add(r * place.stride + v * LANES).cast_mut().cast()));
        if form.0 & Form::INTEGERS != 0 {
            each!(|x, _, _| x.integer_to_float());
        }
        if form.0 & Form::NUMBERS != 0 {
            apply!(max_of_number FirstFloor first_floor);
        } else {
            apply!(max FirstFloor first_floor);
        }
        apply!(sub Mean, mul Scale scale);
        // One branch passes each run of rare slots.
        if form.0 & const { bits(&[Slot::RowScale, Slot::SecondScale]) } != 0 {
            if form.has(Slot::RowScale) {
                let first = addresses[Slot::RowScale as usize].cast::<u32>().add(place.row);
                each!(|x, r, _| x.mul(V::splat(*first.add(r * place.row_step))));
            }
            apply!(mul SecondScale);
        }
        apply!(add Offset offset);
        if form.0 & const { bits(&[Slot::Bias, Slot::Slope, Slot::Intercept]) } != 0 {
            apply!(add Bias, mul Slope, add Intercept);
        }
        with_full!(Residual, 128, |x, p| x.add(lanes(p)));
        apply!(max Floor floor, min Ceiling);
        store!(Store, 128, to_array);
        if form.0
            & const { bits(&[Slot::LastScale, Slot::LastShift, Slot::LastStore, Slot::Halves]) }
            != 0
        {
            apply!(mul LastScale, add LastShift);
            store!(LastStore, 128, to_array);
            store!(Halves, 64, to_f16);
        }
        if form.has(Slot::Signs) {
            // A difference is never rounded to zero, so it is negative just where this holds.
            let threshold = match form.has(Slot::Threshold) {
                true => operand!(Threshold threshold),
                false => [V::splat(0); W],
            };
            each!(|x, _, v| x.lt(threshold[v]));
            store!(Signs, 4, pack);
        } else if form.has(Slot::Saturate) {
            if form.has(Slot::Round) {
                each!(|x, _, _| x.to_codes::<true>(bound.limits));
            } else {
                each!(|x, _, _| x.to_codes::<false>(bound.limits));
            }
            store!(Bytes, 32, to_bytes);
            store!(Nibbles, 16, to_nibbles);
            store!(Pairs, 8, to_pairs);
        }
    }
}
