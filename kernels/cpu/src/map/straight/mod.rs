//! Runs straight-line programs, which most epilogues are, with no dispatch and no staging.
//!
//! Such a program takes one value through some of the [`Slot`]s, in their order.

mod strips;
mod template;

use alloc::vec::Vec;
use core::ops::Range;

use self::strips::Strips;
use self::template::{Extent, Form, SLOTS, Slot, TEMPLATE};
use super::code::Code;
use super::functions::Function;
use super::layout::Layout;
use super::opcode::Opcode;
use crate::Cpu;
use crate::elements::Shared;
use crate::simd::LANES;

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
