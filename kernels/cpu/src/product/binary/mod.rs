//! Binary GEMM: bits times bits. `docs/kernels/binary.md` describes the methods and the layouts.

mod bits;
#[cfg(target_arch = "x86_64")]
mod bitsliced;
mod depthwise;
#[cfg(target_arch = "x86_64")]
mod four_russians;
mod gemm;
mod im2col;
mod method;
mod packing;
mod partition;
mod popcount;
mod problem;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod table;
mod transposed;
mod weights;

use alloc::boxed::Box;
use core::ops::Range;

use bitgrad_ir::{ConvDims, Product, ProductKind};
use bytemuck::cast_slice;

use crate::map::{BoundEpilogue, Epilogue};
use crate::prefetch::RowsAhead;
use crate::product::Sums;
use crate::product::tiled;
use crate::routine::{Request, Routine};
use crate::{Cpu, Fault};
pub(crate) use bits::transpose;
#[cfg(feature = "bit-planes")]
pub(super) use bits::{merge, sum_columns, words_of};
use gemm::BinaryGemm;
pub(super) use method::NC;
use problem::ConvProblem;
use transposed::TransposedConv;

pub(super) fn prepare(product: &Product, request: &Request) -> Result<Box<dyn Routine>, Fault> {
    let (product, constant) = (&product.flattened(), request.constants[1].map(cast_slice));
    if product.kind == ProductKind::InputGrad {
        return Ok(Box::new(TransposedConv::new(request.cpu, product, constant)?));
    }
    let epilogue = Epilogue::new(product, request)?;
    let kernel = kernel(request.cpu, &product.dims, constant, epilogue.scratch_bytes())?;
    Ok(tiled::routine(kernel, epilogue))
}

/// The fastest kernel for a forward convolution. Its sink gets `sink_bytes` of scratch.
pub(super) fn kernel(
    cpu: Cpu,
    dims: &ConvDims,
    constant: Option<&[u32]>,
    sink_bytes: usize,
) -> Result<Box<dyn ConvKernel>, Fault> {
    let problem = ConvProblem::forward(dims);
    #[cfg(target_arch = "x86_64")]
    for prepare in [bitsliced::prepare, four_russians::prepare] {
        if let Some(kernel) = prepare(cpu, &problem, constant, sink_bytes)? {
            return Ok(kernel);
        }
    }
    Ok(Box::new(BinaryGemm::new(cpu, problem, constant, sink_bytes)?))
}

/// Takes the rows, the columns and the sums of a finished tile, and scratch. The columns start on
/// a word, and end on one or at the last column. The rows of the sums lie [`NC`] apart.
pub(super) type TileSink<'a> = dyn Fn(Range<usize>, Range<usize>, Sums, &mut [u8]) + Sync + 'a;

/// A convolution of bits with bits, whose sums go to a [`TileSink`].
pub(super) trait ConvKernel: Send + Sync {
    fn name(&self) -> &'static str;

    fn scratch_bytes(&self) -> usize;

    /// Hands every sum to `sink` once. Constant `weights` are not read. `ahead` is memory that
    /// the sink will touch.
    fn run(
        &self,
        x: &[u32],
        weights: &[u32],
        scratch: &mut [u8],
        sink: &TileSink,
        ahead: Option<RowsAhead>,
    );
}

impl tiled::Tiled for Box<dyn ConvKernel> {
    fn name(&self) -> &'static str {
        (**self).name()
    }

    fn scratch_bytes(&self) -> usize {
        (**self).scratch_bytes()
    }

    fn run(&self, [x, weights]: [&[u8]; 2], epilogue: BoundEpilogue, scratch: &mut [u8]) {
        let sink: &TileSink = &|rows, columns, sums, scratch| {
            // SAFETY: the kernel hands out each tile once.
            unsafe { epilogue.tile(rows, columns, sums, NC, scratch) }
        };
        (**self).run(cast_slice(x), cast_slice(weights), scratch, sink, epilogue.rows_ahead());
    }
}
