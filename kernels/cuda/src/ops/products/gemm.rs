//! Implicit GEMM for floats, and for a float by integer codes: `cu/gemm.cu`.

use bitgrad_ir::{DType, Product, ProductKind};

use super::pipeline::Pipeline;
use super::{BUSY_BLOCKS, IM2COL, STAGED, TENSOR_CORES, TILE, WINDOW, im2col, split_k_behind};
use crate::launch::RUN;
use crate::ops::program::Code;
use crate::ops::{Request, names};
use crate::{Launch, Routine, Slot, Source};

const FILES: &[&str] = &[WINDOW, TILE, IM2COL, STAGED, include_str!("../../../cu/gemm.cu")];

// As in `cu/gemm.cu`.
const TILE_THREADS: usize = 128;
pub(super) const STEP_DEPTH: usize = 32;
const SKEW: usize = 8;

/// Rows and columns. Any product can take this tile.
pub(super) const SMALL_TILE: [usize; 2] = [64, 32];

/// About so many large blocks run at once. A weight gradient splits K to fill one or two such waves.
const WAVE_BLOCKS: usize = 2 * BUSY_BLOCKS;
const LEAST_SPLIT_DEPTH: usize = 8 * STEP_DEPTH;

/// What multiplies a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Core {
    Float,
    Tensor,
}

impl Core {
    /// Two `F32` factors would take nine products of `BF16` limbs, which gains nothing.
    fn for_factors(architecture: u32, dtypes: [DType; 2]) -> Self {
        if dtypes == [DType::F32; 2] || architecture < TENSOR_CORES {
            Self::Float
        } else {
            Self::Tensor
        }
    }

    /// Those that fit the registers, best first. A factor that is cut into limbs gets the shorter
    /// side.
    fn large_tiles(self, dtypes: [DType; 2]) -> &'static [[usize; 2]] {
        match (self, dtypes) {
            (Self::Float, _) | (Self::Tensor, [_, DType::F32]) => &[[128, 64]],
            (Self::Tensor, [DType::F32, _]) => &[[64, 128], [128, 64]],
            (Self::Tensor, _) => &[[128, 128], [128, 64]],
        }
    }

    /// In shared memory, for one of the two factors.
    fn element_bytes(self, dtype: DType, other: DType) -> usize {
        match (self, dtype) {
            (Self::Float, _) => 4,
            (Self::Tensor, DType::F32) => 6,
            (Self::Tensor, DType::F16) if other == DType::F32 => 4,
            (Self::Tensor, _) => 2,
        }
    }
}

/// How a block brings its factors into shared memory.
pub(super) struct MainLoop {
    /// The kernel's.
    pub name: &'static str,
    pub files: &'static [&'static str],
    /// The C++ type.
    pub text: String,
    pub stage_depth: usize,
    pub stage_bytes: usize,
    pub stages: usize,
}

/// The shared memory through which a tile's sums leave.
pub(super) fn sums_bytes([rows, columns]: [usize; 2]) -> usize {
    size_of::<f32>() * rows * (columns + SKEW)
}

fn through_registers(product: &Product, core: Core, tile: [usize; 2]) -> MainLoop {
    let (dtypes, whole) = (product.dtypes(), im2col::has_whole_runs(product));
    let [left, right] = [0, 1].map(|side| {
        let (dtype, along_depth) = (names::dtype(dtypes[side]), im2col::along_depth(product)[side]);
        format!("Factor<{dtype}, {}, {along_depth}, {}>", whole[side], tile[side])
    });
    let (name, core_type) = match core {
        Core::Float => ("float_product", "FloatCore"),
        Core::Tensor => ("tensor_product", "TensorCore"),
    };
    let bytes = |side: usize| tile[side] * core.element_bytes(dtypes[side], dtypes[1 - side]);
    MainLoop {
        name,
        files: FILES,
        text: format!("ThroughRegisters<{core_type}, {left}, {right}>"),
        stage_depth: STEP_DEPTH,
        stage_bytes: STEP_DEPTH * (bytes(0) + bytes(1)),
        stages: 2,
    }
}

pub(super) fn plan(product: &Product, request: &Request) -> Option<Routine> {
    let ([_, n, depth], groups) = (product.gemm(), product.dims.groups);
    let [slices, m] = im2col::slices_and_rows(product);
    let blocks =
        |[rows, columns]: [usize; 2]| m.div_ceil(rows) * n.div_ceil(columns) * groups * slices;
    // A run of the result must not straddle groups.
    if groups > 1 && !n.is_multiple_of(RUN) {
        return None;
    }
    let dtypes = product.dtypes();
    let core = Core::for_factors(request.architecture, dtypes);
    let pipeline = Pipeline::new(product, request.architecture);
    let tiles = match &pipeline {
        Some(pipeline) => pipeline.tiles(),
        // Ragged runs are gathered element by element, which takes the registers of a large tile.
        None if im2col::has_whole_runs(product) != [true; 2] => vec![SMALL_TILE],
        None => [core.large_tiles(dtypes), &[SMALL_TILE]].concat(),
    };

    // Only a weight gradient may split K: any other row's sum must not depend on the batch size.
    // Neither the tile nor the main loop has a say in the order of additions.
    let can_split = product.kind == ProductKind::WeightGrad;
    let most_splits = if can_split { depth.div_ceil(LEAST_SPLIT_DEPTH) } else { 1 };
    let suits = |&&tile: &&[usize; 2]| {
        let is_mostly_used = 2 * m > tile[0] && 2 * n > tile[1];
        is_mostly_used && blocks(tile) * most_splits >= BUSY_BLOCKS
    };
    let tile @ [rows, columns] = *tiles.iter().find(suits).or(tiles.last())?;
    let mut routine = Routine::default();
    let (main_loop, right) = match &pipeline {
        Some(pipeline) => (pipeline.main_loop(tile), pipeline.expand_right(&mut routine)),
        None => (through_registers(product, core, tile), Slot::Operand(1)),
    };
    let MainLoop { name, files, text, stage_depth, stage_bytes, stages } = main_loop;
    // One wave leaves half as many partial results, and is as quick if it is nearly full.
    let is_full = tile != SMALL_TILE && WAVE_BLOCKS % blocks(tile) <= WAVE_BLOCKS / 8;
    let waves = if is_full { 1 } else { 2 };
    let splits = (waves * WAVE_BLOCKS / blocks(tile)).clamp(1, most_splits);
    let split_depth = depth.div_ceil(splits).next_multiple_of(stage_depth);
    let splits = depth.div_ceil(split_depth);

    let kernel = format!("Gemm<{}, {text}, Known, Program>", im2col::kind(product));
    let source = Source { threads: TILE_THREADS, ..Source::new(name, files, &kernel) };
    let ring_bytes = stages.min(split_depth / stage_depth) * stage_bytes;
    let all_stages: usize = im2col::depths(product).iter().map(|k| k.div_ceil(stage_depth)).sum();
    let fragments =
        blocks(tile) / slices * all_stages * stage_depth / 16 * (rows / 16) * (columns / 8);
    let limbs = [0, 1].map(|side| core.element_bytes(dtypes[side], dtypes[1 - side]) / 2);
    Some(split_k_behind(routine, product, splits, |target| {
        let mut code = Code::epilogue(product, request);
        code.outputs[0] = target;
        let launch = Launch::new(code.define_in(source), [blocks(tile) * splits, 1, 1])
            .multiplies(if core == Core::Tensor { fragments * limbs[0] * limbs[1] } else { 0 })
            .shared(ring_bytes.max(sums_bytes(tile)))
            .summing((slices == 1).then_some(tile))
            .reads(Slot::Operand(0))
            .reads(right)
            .numbers([m, n, depth, split_depth, if slices > 1 { 0 } else { split_depth }])
            .divisors([n.div_ceil(columns), m.div_ceil(rows), groups]);
        code.pass_to(im2col::pass_sizes(product, launch))
    }))
}
