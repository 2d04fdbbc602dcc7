//! Runs a program on any rectangle of its shape.

mod streams;
mod sweep;

use alloc::vec::Vec;
use core::ops::Range;

use bitgrad_ir::{ALIGNMENT, DType, MAX_OPERANDS, Output, Program};

use super::code::{self, Code};
use super::layout::Layout;
use super::machine::{BATCH, BoundOpcode};
use super::straight::Straight;
use crate::Cpu;
use crate::elements::Shared;
use crate::simd::LANES;

/// The most elements in a stage, and the most columns that are swept at once.
pub(super) const BLOCK: usize = 2048;

/// A compact runner's, where no sum depends on it.
const COMPACT_BLOCK: usize = 128;

/// Operands of this many elements have outgrown the second-level cache. Prefetching smaller ones
/// costs more than it saves.
const FAR_ELEMENTS: usize = 512 * 1024;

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
}
