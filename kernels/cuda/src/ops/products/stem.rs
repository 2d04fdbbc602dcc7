//! Convolutions of floats with few channels, and their weight gradients: `cu/stem.cu`.

use bitgrad_ir::DType::F32;
use bitgrad_ir::{Product, ProductKind};

use super::{BUSY_BLOCKS, IM2COL, STAGED, TENSOR_CORES, TILE, WINDOW, im2col, split_k};
use crate::launch::RUN;
use crate::ops::program::Code;
use crate::ops::{MAX_ELEMENTS, Request, names};
use crate::{Launch, Routine, Slot, Source};

const FILES: &[&str] = &[WINDOW, TILE, IM2COL, STAGED, include_str!("../../../cu/stem.cu")];

/// Four warps. Each takes 32 positions at a time.
const BLOCK_THREADS: usize = 128;

/// The terms of one `mma.sync`.
const STEP_TERMS: usize = 16;

/// The rows of a weight gradient's tile.
const TILE_TERMS: usize = 32;

/// A `Reach` has a bit for each tap of each of the three axes.
const MAX_AXIS_TAPS: usize = 31;

/// A weight gradient splits K until it has about this many blocks.
const SPLIT_BLOCKS: usize = 8 * BUSY_BLOCKS;
const LEAST_SPLIT_POSITIONS: usize = 4 * BLOCK_THREADS;

/// The choice never depends on the batch size, and so neither does a row's result.
pub(super) fn plan(product: &Product, request: &Request) -> Option<Routine> {
    let (dims, [x, other]) = (&product.dims, product.dtypes());
    let suits = x.is_float()
        && dims.groups == 1
        && dims.in_channels < RUN
        && dims.axes.iter().map(|axis| axis.size).sum::<usize>() <= MAX_AXIS_TAPS;
    let is_whole = dims.out_channels.is_multiple_of(RUN);
    let on_tensor_cores = request.architecture >= TENSOR_CORES && x != F32 && other != F32;
    let [x_name, other_name] = [x, other].map(names::dtype);
    let core = if on_tensor_cores {
        format!("TensorStem<{x_name}>")
    } else {
        format!("FloatStem<{x_name}, {other_name}, {is_whole}>")
    };
    // Column sums need a lane to have four rows.
    let least =
        if request.follower.is_some_and(|(program, _)| program.has_sums()) { 32 } else { 16 };
    let columns = dims.out_channels.next_power_of_two().clamp(least, 64);
    let stem = Stem { product, request, on_tensor_cores, core, columns };
    match product.kind {
        ProductKind::Forward if suits => stem.forward(),
        ProductKind::WeightGrad if suits && other.is_float() && is_whole => {
            Some(stem.weight_grad())
        }
        _ => None,
    }
}

struct Stem<'a> {
    product: &'a Product<'a>,
    request: &'a Request<'a>,
    on_tensor_cores: bool,
    /// The C++ type that multiplies.
    core: String,
    /// Of a tile.
    columns: usize,
}

impl Stem<'_> {
    fn launch(&self, name: &'static str, kernel: &str, code: &Code, blocks: usize) -> Launch {
        let kernel = format!("{kernel}<{}, {}, Known, Program>", self.core, self.columns);
        let source = Source { threads: BLOCK_THREADS, ..Source::new(name, FILES, &kernel) };
        Launch::new(code.define_in(source), [blocks, 1, 1]).reads(Slot::Operand(0))
    }

    fn forward(&self) -> Option<Routine> {
        let Self { product, columns, .. } = *self;
        let [m, n, depth] = product.gemm();
        let (column_tiles, steps) = (n.div_ceil(columns), depth.div_ceil(STEP_TERMS));
        let blocks = m.div_ceil(BLOCK_THREADS) * column_tiles;
        let (mut routine, code) = (Routine::default(), Code::epilogue(product, self.request));
        let launch = if self.on_tensor_cores {
            let lines = columns.max(32);
            let words = column_tiles * steps * lines * STEP_TERMS / 2;
            if words > MAX_ELEMENTS {
                return None;
            }
            let [packed, terms] =
                [4 * words, 8 * steps * STEP_TERMS].map(|bytes| routine.temporary(bytes));
            let [half, weights] = product.dtypes().map(names::dtype);
            let kernel = format!("PackStem<{half}, {weights}, {columns}>");
            let pack = Launch::for_threads(Source::new("pack_stem", FILES, &kernel), words);
            let pack = pack.reads(Slot::Operand(1)).writes(packed).writes(terms);
            routine.push(im2col::conv_sizes(&product.dims, pack.numbers([words, steps])));
            self.launch("tensor_stem", "Stem", &code, blocks)
                .multiplies(blocks * BLOCK_THREADS / 16 * steps * lines / 8)
                .reads(packed)
                .reads(terms)
        } else {
            self.launch("float_stem", "Stem", &code, blocks).reads(Slot::Operand(1)).null()
        };
        let launch = launch.summing([BLOCK_THREADS, columns]).numbers([m]).divisors([column_tiles]);
        routine.push(code.pass_to(im2col::pass_sizes(product, launch)));
        Some(routine)
    }

    fn weight_grad(&self) -> Routine {
        let Self { product, columns, .. } = *self;
        let [m, n, positions] = product.gemm();
        let tiles @ [across, down] = [n.div_ceil(columns), m.div_ceil(TILE_TERMS)];
        let split_positions = positions
            .div_ceil(SPLIT_BLOCKS.div_ceil(across * down))
            .next_multiple_of(BLOCK_THREADS)
            .max(LEAST_SPLIT_POSITIONS);
        let splits = positions.div_ceil(split_positions);
        let steps = positions.next_multiple_of(BLOCK_THREADS) / STEP_TERMS;
        let fragments = across * columns / 8 * down * TILE_TERMS / 16 * steps;
        let name =
            if self.on_tensor_cores { "tensor_stem_weight_grad" } else { "float_stem_weight_grad" };
        split_k(product, splits, |target| {
            let mut code = Code::epilogue(product, self.request);
            code.outputs[0] = target;
            let launch = self
                .launch(name, "StemWeightGrad", &code, across * down * splits)
                .multiplies(if self.on_tensor_cores { fragments } else { 0 })
                .shared(BLOCK_THREADS * columns * size_of::<f32>())
                .reads(Slot::Operand(1))
                .numbers([positions, split_positions])
                .divisors(tiles);
            code.pass_to(im2col::pass_sizes(product, launch))
        })
    }
}
