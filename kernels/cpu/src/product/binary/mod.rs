//! Binary GEMM: bits times bits. `docs/kernels/binary.md` describes the methods and the layouts.

mod bits;
mod depthwise;
mod gemm;
mod im2col;
mod in_place;
mod method;
mod packing;
mod partition;
mod popcount;
mod problem;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod table;
mod transposed;

use alloc::boxed::Box;

use bitgrad_ir::{Product, ProductKind};
use bytemuck::cast_slice;

use crate::Fault;
use crate::map::Epilogue;
use crate::routine::{Request, Routine};
pub(crate) use bits::transpose;
use gemm::BinaryGemm;
use problem::ConvProblem;
use transposed::TransposedConv;

pub(super) fn prepare(product: &Product, request: &Request) -> Result<Box<dyn Routine>, Fault> {
    let (product, constant) = (&product.flattened(), request.constants[1].map(cast_slice));
    if product.kind == ProductKind::InputGrad {
        return Ok(Box::new(TransposedConv::new(request.cpu, product, constant)?));
    }
    let (problem, epilogue) =
        (ConvProblem::forward(&product.dims), Epilogue::new(product, request)?);
    let gemm = BinaryGemm::new(request.cpu, problem, constant, epilogue.scratch_bytes())?;
    Ok(Box::new(BinaryConv { gemm, epilogue }))
}

struct BinaryConv {
    gemm: BinaryGemm,
    epilogue: Epilogue,
}

impl Routine for BinaryConv {
    fn name(&self) -> &'static str {
        self.gemm.name()
    }

    fn scratch_bytes(&self) -> usize {
        self.gemm.scratch_bytes()
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let epilogue = self.epilogue.bind(operands, results);
        let (x, weights) = (cast_slice(operands[0]), cast_slice(operands[1]));
        self.gemm.run(x, weights, scratch, &|rows, columns, sums, scratch| {
            // SAFETY: the GEMM hands out each tile once.
            unsafe { epilogue.tile(rows, columns, sums, method::NC, scratch) }
        });
        Ok(())
    }
}
