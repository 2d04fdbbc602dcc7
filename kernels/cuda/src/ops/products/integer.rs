//! Implicit GEMM for integer codes of any widths, on 8-bit dot products: `cu/integer.cu`.

use bitgrad_ir::Product;

use super::{BUSY_BLOCKS, IM2COL, STAGED, TENSOR_CORES, TILE, WINDOW, im2col};
use crate::launch::RUN;
use crate::ops::program::Code;
use crate::ops::{MAX_ELEMENTS, Request, names};
use crate::{Launch, Routine, Slot, Source};

const FILES: &[&str] = &[WINDOW, TILE, IM2COL, STAGED, include_str!("../../../cu/integer.cu")];

// As in `cu/integer.cu`.
const CHUNK_CODES: usize = 16;
const STAGE_CODES: usize = 64;

/// The tile of a thread block.
struct BlockShape {
    warps: usize,
    warp_rows: usize,
    columns: usize,
}

const LARGE: BlockShape = BlockShape { warps: 4, warp_rows: 32, columns: 64 };
const SMALL: BlockShape = BlockShape { warps: 2, warp_rows: 16, columns: 32 };

impl BlockShape {
    fn rows(&self) -> usize {
        self.warps * self.warp_rows
    }
}

/// How many codes of each factor one instruction loads. They are neighbours both in memory and
/// along the depth.
fn pieces(product: &Product) -> [usize; 2] {
    let along_depth = im2col::along_depth(product);
    [0, 1].map(|side| {
        let channels = product.factors[side].shape.columns() / product.dims.groups;
        let fits = |&piece: &usize| along_depth[side] && channels.is_multiple_of(piece);
        [CHUNK_CODES, 4].into_iter().find(fits).unwrap_or(1)
    })
}

pub(super) fn plan(product: &Product, request: &Request) -> Option<Routine> {
    let (n, groups, depth) = (product.gemm()[1], product.dims.groups, im2col::most_depth(product));
    // A run of the result must not straddle groups.
    if groups > 1 && !n.is_multiple_of(RUN) {
        return None;
    }
    let ([slices, m], [left_piece, right_piece]) =
        (im2col::slices_and_rows(product), pieces(product));
    let tiles = |tile: &BlockShape| [n.div_ceil(tile.columns), m.div_ceil(tile.rows())];
    let blocks = |tile: &BlockShape| tiles(tile).iter().product::<usize>() * groups * slices;
    // Gathering code by code takes the registers of a large tile.
    let is_large =
        left_piece > 1 && n > SMALL.columns && m > SMALL.rows() && blocks(&LARGE) >= BUSY_BLOCKS;
    let code = Code::epilogue(product, request);
    // Column sums need a warp to have 32 rows.
    let is_summing = code.has_sums() && left_piece > 1 && slices == 1;
    let tile = if is_large || is_summing { &LARGE } else { &SMALL };

    let (lines, stages) = (n.next_multiple_of(tile.columns), depth.div_ceil(STAGE_CODES));
    let packed_codes = slices * groups * stages * lines * STAGE_CODES;
    if packed_codes > MAX_ELEMENTS {
        return None;
    }
    let sizes = |launch: Launch| {
        im2col::pass_sizes(product, launch.numbers([n, depth]).divisors([lines, stages, groups]))
    };
    let (kind, [left, right]) = (im2col::kind(product), product.dtypes().map(names::dtype));

    let mut routine = Routine::default();
    let packed = routine.temporary(packed_codes / 8 * product.dtypes()[1].bits());
    let kernel = format!("PackCodes<{kind}, {right}, {right_piece}, Known>");
    let chunks = packed_codes / CHUNK_CODES;
    let pack = Launch::for_threads(Source::new("pack_codes", FILES, &kernel), chunks);
    routine.push(sizes(pack.reads(Slot::Operand(1)).writes(packed).numbers([chunks])));

    let BlockShape { warps, warp_rows, columns } = tile;
    let sum = names::dtype(product.sums.dtype);
    let kernel = format!(
        "IntegerGemm<{kind}, {warps}, {warp_rows}, {columns}, {left}, {left_piece}, {right}, {sum}, \
         Known, Program>"
    );
    let source = Source { threads: 32 * warps, ..Source::new("integer_product", FILES, &kernel) };
    let all_stages: usize = im2col::depths(product).iter().map(|k| k.div_ceil(STAGE_CODES)).sum();
    let fragments = blocks(tile) / slices * all_stages * 2 * (tile.rows() / 16) * (columns / 8);
    let launch = Launch::new(code.define_in(source), [blocks(tile), 1, 1])
        .multiplies(if request.architecture < TENSOR_CORES { 0 } else { fragments })
        .shared(2 * (tile.rows() + columns) * STAGE_CODES)
        .summing(is_summing.then_some([tile.rows(), *columns]))
        .reads(Slot::Operand(0))
        .reads(packed)
        .numbers([m])
        .divisors(tiles(tile));
    routine.push(code.pass_to(sizes(launch)));
    Some(routine)
}
