//! Implicit GEMM for floats, and for a float by integer codes: `cu/gemm.cu`.

use bitgrad_ir::{DType, Product, ProductKind};

use super::{BUSY_BLOCKS, IM2COL, STAGED, TENSOR_CORES, TILE, WINDOW, im2col, split_k};
use crate::launch::RUN;
use crate::ops::program::Code;
use crate::ops::{Request, names};
use crate::{Launch, Routine, Slot, Source};

const FILES: &[&str] = &[WINDOW, TILE, IM2COL, STAGED, include_str!("../../../cu/gemm.cu")];

// As in `cu/gemm.cu`.
const TILE_THREADS: usize = 128;
const STAGE_DEPTH: usize = 32;
const SKEW: usize = 8;

/// Rows and columns. Any product can take this tile.
const SMALL_TILE: [usize; 2] = [64, 32];

/// A weight gradient splits K until it has about this many blocks.
const SPLIT_BLOCKS: usize = 4 * BUSY_BLOCKS;
const LEAST_SPLIT_DEPTH: usize = 8 * STAGE_DEPTH;

/// What multiplies a stage.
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
    let whole = product.factors.map(|factor| (factor.shape.columns() / groups).is_multiple_of(RUN));

    // Only a weight gradient may split K: any other row's sum must not depend on the batch size.
    // The tile has no say in the order of additions.
    let can_split = product.kind == ProductKind::WeightGrad;
    let most_splits = if can_split { depth.div_ceil(LEAST_SPLIT_DEPTH) } else { 1 };
    let suits = |&tile: &[usize; 2]| {
        let is_mostly_used = 2 * m > tile[0] && 2 * n > tile[1];
        // Ragged runs are gathered element by element, which takes the registers of a large tile.
        whole == [true; 2] && is_mostly_used && blocks(tile) * most_splits >= BUSY_BLOCKS
    };
    let mut tiles = core.large_tiles(dtypes).iter().copied();
    let tile @ [rows, columns] = tiles.find(suits).unwrap_or(SMALL_TILE);
    let splits = (SPLIT_BLOCKS / blocks(tile)).clamp(1, most_splits);
    let split_depth = depth.div_ceil(splits).next_multiple_of(STAGE_DEPTH);
    let splits = depth.div_ceil(split_depth);

    let [left, right] =
        [0, 1].map(|side| format!("{}, {}", names::dtype(dtypes[side]), whole[side]));
    let kind = im2col::kind(product);
    let (name, core_type) = match core {
        Core::Float => ("float_product", "FloatCore"),
        Core::Tensor => ("tensor_product", "TensorCore"),
    };
    let kernel =
        format!("Gemm<{kind}, {core_type}, {rows}, {columns}, {left}, {right}, Known, Program>");
    let source = Source { threads: TILE_THREADS, ..Source::new(name, FILES, &kernel) };
    let stage_bytes = STAGE_DEPTH
        * (rows * core.element_bytes(dtypes[0], dtypes[1])
            + columns * core.element_bytes(dtypes[1], dtypes[0]));
    let stages: usize = im2col::depths(product).iter().map(|k| k.div_ceil(STAGE_DEPTH)).sum();
    let fragments = blocks(tile) / slices * stages * 2 * (rows / 16) * (columns / 8);
    let limbs = [0, 1].map(|side| core.element_bytes(dtypes[side], dtypes[1 - side]) / 2);
    Some(split_k(product, splits, |target| {
        let mut code = Code::epilogue(product, request);
        code.outputs[0] = target;
        let launch = Launch::new(code.define_in(source), [blocks(tile) * splits, 1, 1])
            .multiplies(if core == Core::Tensor { fragments * limbs[0] * limbs[1] } else { 0 })
            .shared((2 * stage_bytes).max(4 * rows * (columns + SKEW)))
            .reads(Slot::Operand(0))
            .reads(Slot::Operand(1))
            .numbers([m, n, depth, split_depth, if slices > 1 { 0 } else { split_depth }])
            .divisors([n.div_ceil(columns), m.div_ceil(rows), groups]);
        code.pass_to(im2col::pass_sizes(product, launch))
    }))
}
