//! Gives each operand and result of a block its addresses.
//!
//! The machine needs whole vectors at even distances. A buffer that has them is used in place.
//! Any other goes through a stage in the scratch, a block at a time.

use core::slice;

use bitgrad_ir::WORD_BITS;

use super::{BLOCK, Buffers, Engine, Panel, Port, Role, Stream, Substitute, spill_bytes};
use crate::elements::{self, Run};
use crate::map::code::Local;
use crate::map::layout::Layout;
use crate::simd::LANES;

impl Engine {
    /// Does as many lines as suit every buffer, and returns their number.
    ///
    /// # Safety
    /// As for `run`. The scratch is aligned and long enough.
    pub(super) unsafe fn run_block(
        &self,
        buffers: &Buffers,
        substitute: Substitute,
        mut block: Panel,
        scratch: *mut u8,
    ) -> usize {
        let streams = scratch.cast::<Stream>();
        let mut has_sums = false;
        for (index, (port, &buffer)) in self.ports.iter().zip(&buffers.0).enumerate() {
            let (buffer, layout) =
                substitute.filter(|_| index == 0).unwrap_or((buffer.start(), &port.layout));
            has_sums |= port.role == Role::Sum;
            // SAFETY: the caller's promise; the scratch starts with a place for every stream.
            unsafe {
                streams.add(index).write(self.open(port, buffer, layout, &mut block, scratch))
            };
        }
        for (index, &local) in self.code.locals.iter().enumerate() {
            let spill = scratch.wrapping_add(self.spills + index * spill_bytes(self.cpu));
            let (start, gap) = match local {
                Local::Constant(constant) => (constant.address(), 0),
                Local::Spill { .. } => (spill, size_of::<[f32; LANES]>()),
            };
            let stream = Stream { start, line_step: 0, vector_step: 0, gap, is_far: false };
            // SAFETY: the scratch starts with a place for every stream.
            unsafe { streams.add(self.ports.len() + index).write(stream) };
        }
        let count = self.ports.len() + self.code.locals.len();
        // SAFETY: they were all written above, and nothing else uses that part of the scratch.
        let streams = unsafe { slice::from_raw_parts(streams, count) };
        // SAFETY: `open` made each stream cover the block.
        unsafe { self.sweep(streams, &block, has_sums, scratch) };

        for ((port, &buffer), stream) in self.ports.iter().zip(&buffers.0).zip(streams) {
            if port.role == Role::Write
                && stream.start == scratch.wrapping_add(port.stage.start)
                && !port.stage.is_empty()
            {
                // SAFETY: the caller's promise; `open` checked that the stage holds the block.
                unsafe {
                    self.transfer(Role::Write, buffer.start(), &port.layout, &block, stream.start)
                };
            }
        }
        block.lines
    }

    /// A stream that covers the block, which this may cut short. Operands are staged if need be.
    ///
    /// # Safety
    /// As for `run_block`.
    #[inline]
    unsafe fn open(
        &self,
        port: &Port,
        buffer: *mut u8,
        layout: &Layout,
        block: &mut Panel,
        scratch: *mut u8,
    ) -> Stream {
        let (bits, stage) = (layout.bits, scratch.wrapping_add(port.stage.start));
        let stream = |start, line_step, vector_step| Stream {
            start,
            line_step,
            vector_step,
            gap: 0,
            is_far: false,
        };
        let vector_bytes = LANES / 8 * bits;
        if port.role == Role::Sum {
            let start = stage.wrapping_add(block.columns.start % BLOCK * size_of::<f32>());
            return stream(start, 0, vector_bytes);
        }
        if layout.is_single() {
            let element = Run { buffer, first: 0, step: 0 };
            // SAFETY: the stage of a single element holds a vector.
            unsafe { elements::copy(bits, element, Run::dense(stage, 0), LANES) };
            return stream(stage, 0, 0);
        }
        let (first, stretch) = layout.locate(block.first_row);
        let is_even = stretch >= block.fold;
        if is_even && stretch < block.lines * block.fold {
            block.lines = stretch / block.fold;
        }
        let has_whole_lines = block.fold == 1 || layout.row_step == self.columns;
        let has_vectors = layout.column_step == 1 && block.columns.len().is_multiple_of(LANES);
        if is_even && has_whole_lines && has_vectors {
            let start = buffer.wrapping_add((first + block.columns.start) * bits / 8);
            let own = stream(start, layout.row_step * block.fold * bits / 8, vector_bytes);
            return Stream { is_far: port.is_far, ..own };
        }

        // A row that repeats one element needs only one vector of it.
        let is_column = layout.column_step == 0 && block.fold == 1;
        let width = if is_column { block.columns.len().min(LANES) } else { block.columns.len() };
        let (vectors, columns) =
            (width.div_ceil(LANES), block.columns.start..block.columns.start + width);
        let repeats = is_even && layout.row_step == 0;
        if !repeats {
            block.lines = block.lines.min(self.block / LANES / vectors);
        }
        let staged = Panel { lines: if repeats { 1 } else { block.lines }, columns, ..*block };
        assert!(staged.lines * vectors * vector_bytes <= port.stage.len());
        if port.role == Role::Read {
            // SAFETY: the caller's promise, and the stage is large enough.
            unsafe { self.transfer(Role::Read, buffer, layout, &staged, stage) };
        }
        let line_step = if repeats { 0 } else { vectors * vector_bytes };
        stream(stage, line_step, if is_column { 0 } else { vector_bytes })
    }

    /// Copies a block from a buffer to its stage, or back.
    ///
    /// # Safety
    /// As for `run`. The stage holds the block, with each line rounded up to whole vectors.
    unsafe fn transfer(
        &self,
        role: Role,
        buffer: *mut u8,
        layout: &Layout,
        block: &Panel,
        stage: *mut u8,
    ) {
        let (columns, width) = (self.columns, block.columns.len());
        let has_short_bit_rows =
            layout.bits == 1 && columns < WORD_BITS && layout.is_dense(WORD_BITS);
        if has_short_bit_rows && width == block.fold * columns && width.is_multiple_of(LANES) {
            let (rows, count) =
                (buffer.cast::<u32>().wrapping_add(block.first_row), block.lines * block.fold);
            // SAFETY: the block is these whole rows, which fill these words of the stage.
            unsafe {
                let joined =
                    slice::from_raw_parts_mut(stage.cast(), block.lines * width / WORD_BITS);
                return match role {
                    Role::Read => {
                        elements::join_rows(slice::from_raw_parts(rows, count), columns, joined)
                    }
                    _ => elements::split_rows(
                        joined,
                        columns,
                        slice::from_raw_parts_mut(rows, count),
                    ),
                };
            }
        }
        // A column, as in `x - mean(x)`, has too little in each line to pay for the loops below.
        if layout.column_step == 0 && layout.bits == 32 && block.fold == 1 && role == Role::Read {
            for line in 0..block.lines {
                // SAFETY: the row is part of the block, and its stage has one vector for each line.
                unsafe {
                    let element = buffer.cast::<u32>().add(layout.locate(block.first_row + line).0);
                    stage.cast::<[u32; LANES]>().add(line).write([*element; LANES]);
                }
            }
            return;
        }
        let (rows_skipped, first_column) =
            (block.columns.start / columns, block.columns.start % columns);
        for line in 0..block.lines {
            let (mut row, mut column) =
                (block.first_row + line * block.fold + rows_skipped, first_column);
            let mut done = 0;
            while done < width {
                let len = (columns - column).min(width - done);
                let (start, step) = (layout.locate(row).0, layout.column_step);
                let own = Run { buffer, first: start + column * step, step };
                let staged = Run::dense(stage, line * width.next_multiple_of(LANES) + done);
                let (from, to) = if role == Role::Read { (own, staged) } else { (staged, own) };
                // SAFETY: the run is part of the block; spare bits share a word with a row's end.
                unsafe {
                    elements::copy(layout.bits, from, to, len);
                    if role == Role::Write && layout.bits < 8 && column + len == columns {
                        elements::clear_spare_bits(layout.bits, buffer, start + columns);
                    }
                }
                (row, column, done) = (row + 1, 0, done + len);
            }
        }
    }
}
