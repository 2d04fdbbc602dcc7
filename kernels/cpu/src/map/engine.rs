//! Runs a program on any rectangle of its shape.
//!
//! The machine needs whole vectors at even distances. A buffer that has them is used in place.
//! Any other goes through a stage in the scratch, a block at a time.

use alloc::vec::Vec;
use core::ops::Range;
use core::slice;

use bitgrad_ir::{ALIGNMENT, DType, MAX_OPERANDS, Output, Program, WORD_BITS};

use super::code::{self, Code, Local};
use super::functions::Function;
use super::layout::Layout;
use super::machine::{self, BATCH, BoundOpcode, Mode};
use super::opcode::Opcode;
use super::straight::Straight;
use crate::Cpu;
use crate::elements::{self, Run, Shared};
use crate::simd::LANES;

/// The most elements in a stage, and the most columns that are swept at once.
pub(super) const BLOCK: usize = 2048;

/// A compact runner's, where no sum depends on it.
const COMPACT_BLOCK: usize = 128;

/// Operands of this many elements have outgrown the second-level cache. Prefetching smaller ones
/// costs more than it saves.
const FAR_ELEMENTS: usize = 512 * 1024;

/// How far ahead they are prefetched.
const PREFETCH_BYTES: usize = 8192;

/// The lanes of the machine's accumulator.
pub(super) const STRIP: usize = 2 * LANES;

/// How many rows to lay end to end, so that they make whole strips; 1 if that is too many.
pub(super) fn fold_for(columns: usize) -> usize {
    let fold = STRIP >> columns.trailing_zeros().min(STRIP.trailing_zeros());
    if columns.saturating_mul(fold) <= BLOCK { fold } else { 1 }
}

/// Whether its results would only push each other out of the caches, as an optimizer's do. A single
/// result is most often the next op's operand.
fn writes_far(program: &Program, dtypes: &[DType], elements: usize) -> bool {
    let is_wide =
        |output: &&Output| matches!(**output, Output::Store(it) if dtypes[it].bits() == 32);
    let results = program.outputs.iter().filter(is_wide).count();
    results > 1 && results.saturating_mul(elements) >= 4 * FAR_ELEMENTS
}

fn spill_bytes(cpu: Cpu) -> usize {
    size_of::<[f32; STRIP]>() * if cpu.has_many_registers() { BATCH } else { 1 }
}

/// Which of an engine's large buffers pass straight through from memory, or to it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Traffic {
    /// None: a product's tiles are short, and it prefetches for itself.
    Tiles,
    /// Some results are read again at once.
    #[cfg(feature = "std")]
    Reads,
    ReadsAndWrites,
}

/// Some columns of some lines, where a line is `fold` rows laid end to end.
#[derive(Clone)]
pub(super) struct Panel {
    pub first_row: usize,
    pub fold: usize,
    pub lines: usize,
    /// They start on a multiple of [`LANES`].
    pub columns: Range<usize>,
}

/// A compiled program, and the layout of each of its inputs and outputs.
pub(super) struct Engine {
    cpu: Cpu,
    code: Code,
    /// It runs in the place of the machine wherever it can.
    straight: Option<Straight>,
    columns: usize,
    /// [`BLOCK`], or less.
    block: usize,
    ports: Vec<Port>,
    /// For each input, the output in whose buffer it arrives.
    in_place: Vec<Option<usize>>,
    /// A thread's scratch has the streams, the opcodes, the spills, and then the stages.
    opcodes: usize,
    spills: usize,
    scratch_bytes: usize,
}

struct Port {
    role: Role,
    layout: Layout,
    /// Its bytes in a thread's scratch.
    stage: Range<usize>,
    /// Whether batches prefetch it.
    is_far: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Read,
    Write,
    /// Its stage has a running sum for each column of a block.
    Sum,
}

/// Where a block's vectors lie. Distances are in bytes.
struct Stream {
    start: *mut u8,
    line_step: usize,
    vector_step: usize,
    /// A spill stays in place, but holds every vector of a strip or a batch.
    gap: usize,
    /// Whether it is likely to come from beyond the second-level cache.
    is_far: bool,
}

/// The start of the buffer of each input, and then of each output.
#[derive(Clone)]
pub(super) struct Buffers<'a>([Shared<'a>; 2 * MAX_OPERANDS]);

/// How a block's vectors go through the machine together. Each distance is in lines and in vectors.
#[derive(Clone, Copy)]
struct Grouping {
    /// From a strip's first vector to its second.
    gap: [usize; 2],
    /// Between the strips of a batch, if there are batches.
    stride: Option<[usize; 2]>,
    /// What a strip, or a batch, covers.
    size: [usize; 2],
}

impl Grouping {
    const BATCH_ALONG: Self = Self { gap: [0, 1], stride: Some([0, 2]), size: [1, 2 * BATCH] };
    const BATCH_DOWN: Self = Self { gap: [0, 1], stride: Some([1, 0]), size: [BATCH, 2] };
    const ALONG: Self = Self { gap: [0, 1], stride: None, size: [1, 2] };
    const DOWN: Self = Self { gap: [1, 0], stride: None, size: [2, 1] };
    /// A vector is paired with itself.
    const ALONE: Self = Self { gap: [0, 0], stride: None, size: [1, 1] };
}

/// What stands in for input 0 in one call: a buffer and its layout.
pub(super) type Substitute<'a> = Option<(*mut u8, &'a Layout)>;

impl Engine {
    /// For `elements` positions in rows of `columns`, of which the last may be short.
    pub(super) fn new(
        cpu: Cpu,
        program: &Program,
        dtypes: &[DType],
        inputs: impl Iterator<Item = Layout>,
        in_place: &[Option<usize>],
        [columns, elements]: [usize; 2],
        traffic: Traffic,
    ) -> Self {
        let has_tails = !(columns.is_multiple_of(LANES) && elements.is_multiple_of(LANES));
        let is_plain = !has_tails && in_place.iter().all(Option::is_none);
        let bypasses_caches = traffic == Traffic::ReadsAndWrites
            && cpu.has_many_registers()
            && is_plain
            && writes_far(program, dtypes, elements);
        let mut code = code::compile(program, dtypes, bypasses_caches);
        let streams = program.inputs + program.outputs.len() + code.locals.len();
        let opcodes = streams * size_of::<Stream>();
        let ports = program.inputs + program.outputs.len();
        let prefetches = if cpu.has_many_registers() { ports } else { 0 };
        let spills = (opcodes + (prefetches + code.opcodes.len()) * size_of::<BoundOpcode>())
            .next_multiple_of(ALIGNMENT);
        let mut scratch_bytes = spills + code.locals.len() * spill_bytes(cpu);

        let block = if cpu.is_compact() && !program.has_sums() { COMPACT_BLOCK } else { BLOCK };
        let lanes = elements.div_ceil(columns).saturating_mul(columns.next_multiple_of(LANES));
        let outputs = program.outputs.iter().map(|output| {
            let role = if matches!(output, Output::Store(_)) { Role::Write } else { Role::Sum };
            (role, Layout::full(dtypes[output.register()].bits(), columns))
        });
        let ports = inputs.map(|layout| (Role::Read, layout)).chain(outputs).enumerate();
        let ports = ports.map(|(index, (role, layout))| {
            let lanes = match role {
                Role::Read if layout.is_single() => LANES,
                Role::Read | Role::Write if layout.is_dense(columns) && !has_tails => 0,
                _ => lanes.min(block),
            };
            let start = scratch_bytes;
            scratch_bytes += (lanes * layout.bits / 8).next_multiple_of(ALIGNMENT);
            let is_whole = layout.bits >= 16 && layout.is_dense(columns);
            // A store first fetches its line, unless it goes past the caches or over an operand.
            let is_fetched = match role {
                Role::Read => traffic != Traffic::Tiles,
                Role::Write => {
                    traffic == Traffic::ReadsAndWrites
                        && !bypasses_caches
                        && !in_place.contains(&Some(index - program.inputs))
                }
                Role::Sum => false,
            };
            let is_far = is_fetched && is_whole && elements >= FAR_ELEMENTS;
            Port { role, layout, stage: start..scratch_bytes, is_far }
        });
        let ports: Vec<_> = ports.collect();
        // Across long rows that come from memory, its blocks would follow too many streams at once.
        let is_near =
            traffic == Traffic::Tiles || elements < FAR_ELEMENTS || STRIP.is_multiple_of(columns);
        let port = |index: usize| ports.get(index).map(|port| (&port.layout, port.stage.start));
        let straight = (cpu.has_vector_registers() && is_near)
            .then(|| Straight::new(cpu, &code, columns, &port))
            .flatten();
        code.join_pairs();
        Self {
            cpu,
            code,
            straight,
            columns,
            block,
            ports,
            in_place: in_place.into(),
            opcodes,
            spills,
            scratch_bytes,
        }
    }

    /// Promises that input 0 never holds a NaN.
    pub(super) fn assume_numbers(&mut self) {
        self.straight.iter_mut().for_each(Straight::assume_numbers);
    }

    /// Does nothing and returns false, unless the program is a straight line that can take the whole
    /// panel. With `converts`, input 0 has `i32` where the program has `f32`.
    ///
    /// # Safety
    /// As for `run`.
    #[inline(never)]
    pub(super) unsafe fn run_straight(
        &self,
        buffers: &Buffers,
        (substitute, converts): (Substitute, bool),
        panel: &Panel,
        scratch: &mut [u8],
    ) -> bool {
        let Some(straight) = self.straight.as_ref().filter(|_| self.cpu.has_vector_registers())
        else {
            return false;
        };
        let (input, layout) = substitute.unwrap_or((buffers.0[0].start(), &self.ports[0].layout));
        let (lines, input) =
            ((panel.first_row, panel.fold, panel.lines), input.cast_const().cast());
        let Some(rows) = straight.cover(lines, &panel.columns, (input, layout.row_step)) else {
            return false;
        };
        let scratch = scratch[..self.scratch_bytes].as_mut_ptr();
        assert!(scratch.cast::<u32>().is_aligned());
        // SAFETY: the caller's promise, and the scratch was checked.
        unsafe { straight.run(&rows, converts, &buffers.0, scratch) };
        true
    }

    pub(super) fn buffers<'a>(
        &self,
        inputs: &'a [&[u8]],
        outputs: &'a mut [&mut [u8]],
    ) -> Buffers<'a> {
        let mut all = [Shared::reading(&[]); 2 * MAX_OPERANDS];
        let (read, written) = all.split_at_mut(inputs.len());
        for (place, output) in written.iter_mut().zip(outputs) {
            *place = Shared::writing(output);
        }
        for ((place, input), result) in read.iter_mut().zip(inputs).zip(&self.in_place) {
            *place = result.map_or(Shared::reading(input), |output| written[output]);
        }
        Buffers(all)
    }

    /// Sends an `f32` output's rows, from `first_row` on, to `rows`.
    #[cfg(feature = "std")]
    pub(super) fn redirect(
        &self,
        buffers: &mut Buffers,
        output: usize,
        first_row: usize,
        rows: *mut f32,
    ) {
        let origin = rows.wrapping_sub(first_row * self.columns);
        buffers.0[self.in_place.len() + output] = Shared::at(origin.cast());
    }

    /// The first operand behind input 0, or else result, that has a 32-bit element for each position.
    pub(super) fn first_full_buffer(&self, buffers: &Buffers) -> Option<*const u8> {
        let is_full = |port: &Port| port.layout.bits == 32 && port.layout.is_dense(self.columns);
        let position = self.ports.iter().skip(1).position(is_full)?;
        Some(buffers.0[1 + position].start())
    }

    /// What each thread needs.
    pub(super) fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    /// For each sum, its bytes in the scratch. Column `c` is added to the `f32` at `c % BLOCK`, line
    /// by line; those beyond a panel's columns get garbage.
    pub(super) fn sums(&self) -> impl Iterator<Item = Range<usize>> {
        self.ports.iter().filter(|port| port.role == Role::Sum).map(|port| port.stage.clone())
    }

    /// # Safety
    /// The buffers have the layouts given, and the panel lies within them. While this runs, no
    /// other thread uses the panel's results, or the words that hold them if they are packed.
    pub(super) unsafe fn run(
        &self,
        buffers: &Buffers,
        substitute: Substitute,
        panel: &Panel,
        scratch: &mut [u8],
    ) {
        // SAFETY: the caller's promise.
        if unsafe { self.run_straight(buffers, (substitute, false), panel, scratch) } {
            return;
        }
        let scratch = scratch[..self.scratch_bytes].as_mut_ptr();
        assert!(scratch.cast::<Stream>().is_aligned());
        let mut start = panel.columns.start;
        while start < panel.columns.end {
            // Whole vectors go first, and the columns left over make a block of their own.
            let left = panel.columns.end - start;
            let width = if left < LANES { left } else { left.min(self.block) / LANES * LANES };
            let mut done = 0;
            while done < panel.lines {
                let first_row = panel.first_row + done * panel.fold;
                let (lines, columns) = (panel.lines - done, start..start + width);
                let block = Panel { first_row, fold: panel.fold, lines, columns };
                // SAFETY: the block is part of the panel, and the scratch was checked.
                done += unsafe { self.run_block(buffers, substitute, block, scratch) };
            }
            start += width;
        }
        if self.code.bypasses_caches {
            crate::simd::finish_stores_far();
        }
    }

    /// Does as many lines as suit every buffer, and returns their number.
    ///
    /// # Safety
    /// As for `run`. The scratch is aligned and long enough.
    unsafe fn run_block(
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

    /// Pairs the block's vectors into strips, and runs the machine on them.
    ///
    /// # Safety
    /// The streams cover the block. The scratch is aligned and long enough.
    unsafe fn sweep(&self, streams: &[Stream], block: &Panel, has_sums: bool, scratch: *mut u8) {
        let opcodes = scratch.wrapping_add(self.opcodes).cast::<BoundOpcode>();
        let run = |lines: Range<usize>, vectors: Range<usize>, grouping: Grouping| {
            if lines.is_empty() || vectors.is_empty() {
                return;
            }
            let (strip_lines, line_strips) =
                (lines.len() / grouping.size[0], vectors.len() / grouping.size[1]);
            // A batch is too long for the processor to start on the next one's loads by itself.
            let prefetched =
                if grouping.stride.is_some() { &streams[..self.ports.len()] } else { &[] };
            let mut prefetches = prefetched.iter().filter(|stream| stream.is_far);
            let mut code = self.code.opcodes.iter().zip(&self.code.arguments).peekable();
            let (mut count, mut has_asked) = (0, false);
            while let Some(&(&opcode, &(stream, function))) = code.peek() {
                // All at once they would wait for each other, so one goes before each load.
                let is_due = opcode == Opcode::End || opcode.is_load() && !has_asked;
                let prefetch = is_due.then(|| prefetches.next()).flatten();
                has_asked = prefetch.is_some();
                let (opcode, stream, function) = match prefetch {
                    Some(stream) => (Opcode::Prefetch, stream, Function::default()),
                    None => (opcode, &streams[stream], function),
                };
                code.next_if(|_| !has_asked);
                let Stream { start, line_step, vector_step, gap, .. } = *stream;
                let bytes =
                    |[lines, vectors]: [usize; 2]| lines * line_step + vectors * vector_step;
                let (down, along) = (bytes([grouping.size[0], 0]), bytes([0, grouping.size[1]]));
                let ahead = if opcode == Opcode::Prefetch {
                    PREFETCH_BYTES.max(if grouping.size[0] > 1 { down } else { 0 })
                } else {
                    0
                };
                let bound = BoundOpcode {
                    opcode,
                    function,
                    next: start.wrapping_add(bytes([lines.start, vectors.start]) + ahead),
                    gap: gap + bytes(grouping.gap),
                    stride: 2 * gap + grouping.stride.map_or(0, bytes),
                    advances: [along, down.wrapping_sub((line_strips - 1) * along)],
                };
                // SAFETY: the scratch has a place for every opcode, and for a prefetch of each port.
                unsafe { opcodes.add(count).write(bound) };
                count += 1;
            }
            let mode = match grouping.stride {
                Some(_) => Mode::Batches,
                None => self.code.chain.map_or(Mode::Strips, Mode::Chain),
            };
            // SAFETY: the opcodes were written above, and the strips lie in the block.
            unsafe {
                let opcodes = slice::from_raw_parts_mut(opcodes, count);
                machine::run(self.cpu, opcodes, mode, strip_lines, line_strips);
            }
        };
        let (lines, vectors) = (block.lines, block.columns.len().div_ceil(LANES));
        let odd = vectors / 2 * 2..vectors;
        let (mut first_line, mut first_vector) = (0, 0);
        if self.cpu.has_many_registers() && (self.code.chain.is_none() || has_sums) {
            // Going down, a batch adds its strips to their sums in registers.
            let along = if has_sums { 0 } else { vectors / (2 * BATCH) * 2 * BATCH };
            (first_line, first_vector) = (lines / BATCH * BATCH, along);
            run(0..lines, 0..first_vector, Grouping::BATCH_ALONG);
            run(0..first_line, first_vector..odd.start, Grouping::BATCH_DOWN);
        }
        run(first_line..lines, first_vector..odd.start, Grouping::ALONG);
        // An odd vector goes with the one below it, unless they share a sum, or else with itself.
        let paired = if has_sums { 0 } else { lines / 2 * 2 };
        run(0..paired, odd.clone(), Grouping::DOWN);
        run(paired..lines, odd, Grouping::ALONE);
    }
}
