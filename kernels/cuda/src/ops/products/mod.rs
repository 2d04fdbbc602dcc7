//! Matrix products and convolutions. `docs/kernels/cuda.md` has the method.

mod binary;
mod depthwise;
mod direct;
mod gemm;
mod im2col;
mod integer;
mod pipeline;
mod stem;

use bitgrad_ir::DType::{Bit, F64};
use bitgrad_ir::Product;
use bitgrad_ir::ProductKind::{Forward, InputGrad, Matmul};

use super::Request;
use super::reduce::sum_slabs;
use crate::{Launch, Routine, Slot};

const WINDOW: &str = include_str!("../../../cu/window.cu");
const TILE: &str = include_str!("../../../cu/tile.cu");
const IM2COL: &str = include_str!("../../../cu/im2col.cu");
const STAGED: &str = include_str!("../../../cu/staged.cu");

/// The first architecture with the `mma.sync` shapes that the kernels use.
const TENSOR_CORES: u32 = 80;

/// About one for each multiprocessor of a large card. A product that would have fewer blocks than
/// this takes smaller tiles.
const BUSY_BLOCKS: usize = 128;

/// From this many multiply-accumulates on, a product is worth kernels compiled for its sizes.
const SPECIALIZED_MACS: u64 = 1 << 22;

/// A fast kernel's launches, unless it declines the shape.
type FastPlan = fn(&Product, &Request) -> Option<Routine>;

/// The launches of a product op. The direct kernel takes what the fast ones decline.
pub(super) fn plan(request: &Request) -> Routine {
    let product = &Product::new(request.op, request.operands, request.results[0].shape)
        .expect("only products are sent here");
    let has_empty = request.operands.iter().chain(request.results).any(|ty| ty.bytes() == 0);
    let plans: &[FastPlan] = match (product.dtypes(), product.kind) {
        _ if has_empty => &[],
        ([F64, _] | [_, F64], _) => &[],
        ([Bit, Bit], Forward) => &[binary::plan, depthwise::plan, integer::plan],
        ([a, b], Forward | InputGrad | Matmul { .. }) if a.is_code() && b.is_code() => {
            &[depthwise::plan, integer::plan]
        }
        _ => &[depthwise::plan, stem::plan, gemm::plan],
    };
    let fast = plans.iter().find_map(|plan| plan(product, request));
    fast.unwrap_or_else(|| direct::plan(product, request))
}

fn is_specialized(product: &Product) -> bool {
    product.macs() >= SPECIALIZED_MACS
}

/// A kernel that leaves a partial result for each split of K, in the slot that it is given, and
/// then their sum.
fn split_k(product: &Product, splits: usize, launch: impl FnOnce(Slot) -> Launch) -> Routine {
    split_k_behind(Routine::default(), product, splits, launch)
}

/// The same, behind the launches of `routine`.
fn split_k_behind(
    mut routine: Routine,
    product: &Product,
    splits: usize,
    launch: impl FnOnce(Slot) -> Launch,
) -> Routine {
    if splits == 1 {
        routine.push(launch(Slot::Result(0)));
        return routine;
    }
    let sums = product.sums;
    let partials = routine.temporary(splits * sums.bytes());
    routine.push(launch(partials));
    sum_slabs(&mut routine, sums.dtype, [splits, sums.shape.elements()], partials, Slot::Result(0));
    routine
}
