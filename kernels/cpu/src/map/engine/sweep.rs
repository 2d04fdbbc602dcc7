//! Takes a block's vectors through the machine, in strips and batches.

use core::ops::Range;
use core::slice;

use super::{Engine, Panel, Stream};
use crate::map::functions::Function;
use crate::map::machine::{self, BATCH, BoundOpcode, Mode};
use crate::map::opcode::Opcode;
use crate::simd::LANES;

/// How far ahead far streams are prefetched.
const PREFETCH_BYTES: usize = 8192;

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

impl Engine {
    /// Pairs the block's vectors into strips, and runs the machine on them.
    ///
    /// # Safety
    /// The streams cover the block. The scratch is aligned and long enough.
    pub(super) unsafe fn sweep(
        &self,
        streams: &[Stream],
        block: &Panel,
        has_sums: bool,
        scratch: *mut u8,
    ) {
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
