//! Matrix products and convolutions. `docs/kernels/cuda.md` has the method.

mod binary;
mod depthwise;
mod direct;
mod gemm;
mod im2col;

use bitgrad_ir::DType::{Bit, F64};
use bitgrad_ir::{Product, ProductKind};

use super::Request;
use super::reduce::sum_slabs;
use crate::{Launch, Routine, Slot};

const WINDOW: &str = include_str!("../../../cu/window.cu");
const TILE: &str = include_str!("../../../cu/tile.cu");
const IM2COL: &str = include_str!("../../../cu/im2col.cu");

/// The first architecture with the `mma.sync` shapes that the kernels use.
const TENSOR_CORES: u32 = 80;

/// About one for each multiprocessor of a large card. A product that would have fewer blocks than
/// this takes smaller tiles.
const BUSY_BLOCKS: usize = 128;

/// From this many multiply-accumulates on, a product is worth kernels compiled for its sizes.
const SPECIALIZED_MACS: u64 = 1 << 22;

/// The launches of a product op. A fast kernel may decline a shape; the direct one takes any.
pub(super) fn plan(request: &Request) -> Routine {
    let product = &Product::new(request.op, request.operands, request.results[0].shape)
        .expect("only products are sent here");
    let has_empty = request.operands.iter().chain(request.results).any(|ty| ty.bytes() == 0);
    let as_floats = || depthwise::plan(product, request).or_else(|| gemm::plan(product, request));
    let fast = match (product.dtypes(), product.kind) {
        _ if has_empty => None,
        ([F64, _] | [_, F64], _) => None,
        ([Bit, Bit], ProductKind::Forward) => binary::plan(product, request).or_else(as_floats),
        _ => as_floats(),
    };
    fast.unwrap_or_else(|| direct::plan(product, request))
}

fn is_specialized(product: &Product) -> bool {
    product.macs() >= SPECIALIZED_MACS
}

/// The value of the padding, plus one.
fn fill_code(product: &Product) -> usize {
    usize::from((product.dims.fill.value() + 1).cast_unsigned())
}

/// A kernel that leaves a partial result for each split of K, in the slot that it is given, and
/// then their sum.
fn split_k(product: &Product, splits: usize, launch: impl FnOnce(Slot) -> Launch) -> Routine {
    if splits == 1 {
        return launch(Slot::Result(0)).into();
    }
    let (mut routine, sums) = (Routine::default(), product.sums);
    let partials = routine.temporary(splits * sums.bytes());
    routine.push(launch(partials));
    sum_slabs(&mut routine, sums.dtype, [splits, sums.shape.elements()], partials, Slot::Result(0));
    routine
}
