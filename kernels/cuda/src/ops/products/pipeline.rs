//! The main loop that copies a GEMM's factors asynchronously: `cu/pipeline.cu`.

use bitgrad_ir::DType::{self, BF16, Bit, F16};
use bitgrad_ir::{Instruction, Op, Product, ProductKind, Program, WORD_BITS};

use super::gemm::{MainLoop, SMALL_TILE, STEP_DEPTH, sums_bytes};
use super::{IM2COL, STAGED, TENSOR_CORES, TILE, WINDOW, im2col};
use crate::ops::names;
use crate::{Routine, Slot};

const FILES: &[&str] = &[
    WINDOW,
    TILE,
    IM2COL,
    STAGED,
    include_str!("../../../cu/gemm.cu"),
    include_str!("../../../cu/pipeline.cu"),
];

/// Weights of codes are expanded to halves for an input gradient with this many rows. With fewer,
/// reading the weights is much of the work, so they stay packed.
const LEAST_EXPANDED_ROWS: usize = 1024;

/// A ring has as many stages as fit this, within the bounds.
const RING_BYTES: usize = 48 << 10;
const LEAST_STAGES: usize = 3;
const MOST_STAGES: usize = 6;

/// The rows of a tile of `Signs`.
const SIGN_ROWS: usize = 128;

pub(super) struct Pipeline<'a> {
    product: &'a Product<'a>,
    architecture: u32,
    half: DType,
}

impl<'a> Pipeline<'a> {
    /// `None` if a factor has to pass through registers.
    pub fn new(product: &'a Product<'a>, architecture: u32) -> Option<Self> {
        let [inputs, _] = product.dims.group_channels();
        let rows = product.dims.output_rows();
        let half = match (product.dtypes(), product.kind) {
            ([a, b], _) if a == b => a,
            ([dy, _], ProductKind::InputGrad) if rows >= LEAST_EXPANDED_ROWS => dy,
            ([Bit, dy], ProductKind::WeightGrad) if inputs.is_multiple_of(WORD_BITS) => dy,
            _ => return None,
        };
        let suits = architecture >= TENSOR_CORES
            && matches!(half, F16 | BF16)
            && im2col::has_whole_runs(product) == [true; 2];
        suits.then_some(Self { product, architecture, half })
    }

    /// The shared memory of a block if two are to fit a multiprocessor, which keeps 1 KiB for each.
    fn most_shared_bytes(&self) -> usize {
        let kib = match self.architecture {
            80 | 87 => 164,
            90..=110 => 228,
            _ => 100,
        };
        (kib / 2 - 1) << 10
    }

    fn has_signs(&self) -> bool {
        self.product.dtypes()[0] == Bit
    }

    /// Best first. The last is for any product.
    pub fn tiles(&self) -> Vec<[usize; 2]> {
        let small = if self.has_signs() { [SIGN_ROWS, 32] } else { SMALL_TILE };
        let fits = |&tile: &[usize; 2]| sums_bytes(tile) <= self.most_shared_bytes();
        [[128, 128], [128, 64], small].into_iter().filter(fits).collect()
    }

    pub fn main_loop(&self, tile @ [rows, columns]: [usize; 2]) -> MainLoop {
        let product = self.product;
        // A term of signs takes two chunks of 16 bytes.
        let step_bytes = STEP_DEPTH * (if self.has_signs() { 32 } else { 2 * rows } + 2 * columns);
        let along_depth = im2col::along_depth(product);
        let tap_terms = match product.kind {
            ProductKind::Forward | ProductKind::Matmul { .. } => product.dims.group_channels()[0],
            ProductKind::InputGrad => product.dims.group_channels()[1],
            // Its splits are cut to whole stages.
            ProductKind::WeightGrad => 2 * STEP_DEPTH,
        };
        // The tile has a say in the stage's depth, so a deeper stage may add no terms, even zeros.
        let is_deep = tap_terms.is_multiple_of(2 * STEP_DEPTH)
            && LEAST_STAGES * 2 * step_bytes <= self.most_shared_bytes();
        let steps = if is_deep { 2 } else { 1 };
        let stages = (RING_BYTES / (steps * step_bytes)).clamp(LEAST_STAGES, MOST_STAGES);

        let half = names::dtype(self.half);
        let halves = |side: usize| {
            let in_tap = along_depth[side] && tap_terms.is_multiple_of(STEP_DEPTH);
            format!("Halves<{half}, {}, {}, {in_tap}>", along_depth[side], tile[side])
        };
        let left = if self.has_signs() { format!("Signs<{half}>") } else { halves(0) };
        MainLoop {
            name: "pipelined_product",
            files: FILES,
            text: format!("Pipeline<{left}, {}, {steps}, {stages}>", halves(1)),
            stage_depth: steps * STEP_DEPTH,
            stage_bytes: steps * step_bytes,
            stages,
        }
    }

    /// Where the right factor lies as halves, once `routine` has run. Both kinds of half hold every
    /// code exactly.
    pub fn expand_right(&self, routine: &mut Routine) -> Slot {
        let right = self.product.factors[1];
        if right.dtype == self.half {
            return Slot::Operand(1);
        }
        let expanded = routine.temporary(2 * right.shape.elements());
        let program = Program::single(Instruction::Cast(self.half, 0));
        let cast =
            crate::plan(self.architecture, &Op::Map { shape: right.shape, program }, &[right]);
        for launch in cast.expect("codes can be cast to halves").launches {
            let name = |slot| if slot == Slot::Result(0) { expanded } else { Slot::Operand(1) };
            routine.push(launch.renamed(name));
        }
        expanded
    }
}
