//! Binary implicit GEMM, for forward convolutions of bits by bits: `cu/binary.cu`.

use bitgrad_ir::{AxisMap, Fill, Product, WORD_BITS};

use super::{BUSY_BLOCKS, TENSOR_CORES, TILE, WINDOW, is_specialized};
use crate::ops::program::Code;
use crate::ops::{MAX_ELEMENTS, Request};
use crate::{Launch, Routine, Slot, Source};

const FILES: &[&str] = &[WINDOW, TILE, include_str!("../../../cu/binary.cu")];

/// The words of each row and column in one stage.
const LINE_WORDS: usize = 16;

/// Beyond this, the terms of a sum are too large for `f32` to hold them exactly.
const MAX_DEPTH_WORDS: usize = (1 << 22) / WORD_BITS;

/// Unrolling makes every tap a constant. Beyond this, it would crowd the instruction cache.
const MAX_UNROLLED_STAGES: usize = 18;

/// `ON_BYTES` in `cu/binary.cu` holds from this architecture on. A stage is then too long to unroll.
const ON_BYTES: u32 = 100;

/// The tile of a thread block, and the depth of its pipeline.
struct BlockShape {
    warps: usize,
    warp_rows: usize,
    columns: usize,
    stages: usize,
}

/// Three or four of these blocks fit a multiprocessor: some multiply while others load or finish.
const LARGE: BlockShape = BlockShape { warps: 4, warp_rows: 32, columns: 64, stages: 4 };

/// With little to multiply, the time goes to waiting for memory, so many stages are in flight.
const SMALL: BlockShape = BlockShape { warps: 2, warp_rows: 16, columns: 32, stages: 8 };

impl BlockShape {
    fn rows(&self) -> usize {
        self.warps * self.warp_rows
    }
}

/// `Border` in `cu/binary.cu`.
struct Border {
    first: usize,
    merged: usize,
    kinds: usize,
}

impl Border {
    fn new(map: AxisMap, fill: Fill) -> Self {
        let output = map.output;
        // Padding is read as +1, so with that fill all windows are alike.
        let alike = if fill == Fill::PlusOne { 0..output } else { map.interior(0..output) };
        let (first, merged) = (alike.start, alike.len().saturating_sub(1));
        Self { first, merged, kinds: output - merged }
    }
}

pub(super) fn plan(product: &Product, request: &Request) -> Option<Routine> {
    let dims = &product.dims;
    let ([channels, columns], rows) = (dims.group_channels(), dims.output_rows());
    let whole_words = channels.is_multiple_of(WORD_BITS) && columns.is_multiple_of(WORD_BITS);
    let words = channels.div_ceil(WORD_BITS);
    let depth_words = dims.taps() * words;
    if (dims.groups > 1 && !whole_words) || depth_words > MAX_DEPTH_WORDS {
        return None;
    }

    let blocks = |tile: &BlockShape| {
        rows.div_ceil(tile.rows()) * dims.groups * columns.div_ceil(tile.columns)
    };
    let is_large = columns > SMALL.columns && rows > SMALL.rows() && blocks(&LARGE) >= BUSY_BLOCKS;
    let code = Code::epilogue(product, request);
    // Column sums need a warp to have 32 rows.
    let tile = if is_large || code.has_sums() { &LARGE } else { &SMALL };
    let padded_columns = columns.next_multiple_of(tile.columns);
    let (all_columns, stages) = (dims.groups * padded_columns, depth_words.div_ceil(LINE_WORDS));
    let borders = dims.maps().map(|map| Border::new(map, dims.fill));
    let terms = all_columns * borders.iter().map(|border| border.kinds).product::<usize>();
    let packed_words = stages * LINE_WORDS * all_columns;
    if packed_words.max(terms * 32) > MAX_ELEMENTS {
        return None;
    }
    let sizes = |launch: Launch| {
        let border = |launch: Launch, border: &Border| {
            launch.numbers([border.first, border.merged]).divisors([border.kinds])
        };
        borders
            .iter()
            .fold(launch.window_of(dims), border)
            .numbers([channels, columns])
            .divisors([words, padded_columns, dims.groups])
            .signed(dims.fill.value().into())
    };

    let mut routine = Routine::default();
    let [packed, term_table] = [packed_words, terms].map(|words| routine.temporary(4 * words));
    let pack = Source::new("pack_weights", FILES, "PackWeights");
    let pack = Launch::for_threads(pack, packed_words);
    routine.push(sizes(pack.reads(Slot::Operand(1)).writes(packed)));
    let count = Launch::for_threads(Source::new("column_terms", FILES, "ColumnTerms"), terms * 32);
    routine.push(sizes(count.reads(packed).writes(term_table)));

    // Lanes share a row only as far as its words are neighbours in memory.
    let piece = 1 << words.trailing_zeros().min(2);
    let neighbours = if piece == 4 { 1 << (words / 4).ilog2().min(2) } else { 1 };
    let row_lanes = (32 / tile.warp_rows).max(neighbours);
    let is_short = stages <= MAX_UNROLLED_STAGES && request.architecture < ON_BYTES;
    let unrolled = if is_specialized(product) && is_short { stages } else { 1 };
    let kernel = format!(
        "BinaryConv<{}, {}, {}, {}, {piece}, {row_lanes}, {unrolled}, Known, Program>",
        tile.warps, tile.warp_rows, tile.columns, tile.stages
    );
    let source = Source { threads: 32 * tile.warps, ..Source::new("packed_conv", FILES, &kernel) };
    // A fragment of bits is eight of bytes. Otherwise one more in each row counts the input's bits.
    let across = if request.architecture < ON_BYTES { tile.columns / 8 + 1 } else { tile.columns };
    let fragments = tile.rows() / 16 * across * depth_words.div_ceil(8);
    let launch = Launch::new(code.define_in(source), [blocks(tile), 1, 1])
        .multiplies(if request.architecture < TENSOR_CORES { 0 } else { blocks(tile) * fragments })
        .shared(stages.min(tile.stages) * (tile.rows() + tile.columns) * LINE_WORDS * 4)
        .summing([tile.rows(), tile.columns])
        .reads(Slot::Operand(0))
        .reads(packed)
        .reads(term_table)
        .numbers([rows])
        .sizes(is_specialized(product), sizes);
    routine.push(code.pass_to(launch));
    Some(routine)
}
