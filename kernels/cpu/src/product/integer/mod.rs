//! Integer GEMM: codes of up to 8 bits, on int8 dot products. `docs/kernels/integer.md` has the method.

mod coding;
mod depthwise;
mod gemm;
mod microkernel;
mod packing;
mod problem;
mod staging;
mod transposed;

use alloc::boxed::Box;

use bitgrad_ir::{Product, ProductKind};
use bytemuck::cast_slice;

use crate::Fault;
use crate::map::Epilogue;
use crate::product::Sums;
use crate::routine::{Request, Routine};
use gemm::{IntegerGemm, SinkNeeds};
use problem::Problem;
use transposed::TransposedConv;

pub(super) fn prepare(product: &Product, request: &Request) -> Result<Box<dyn Routine>, Fault> {
    let (product, constant) = (&product.flattened(), request.constants[1]);
    if product.kind == ProductKind::InputGrad {
        return Ok(Box::new(TransposedConv::new(request.cpu, product, constant)?));
    }
    let problem = Problem::new(product, product.phases().map(|phases| phases.get(0)));
    let epilogue = Epilogue::new(product, request)?;
    let sink = SinkNeeds {
        scratch_bytes: epilogue.scratch_bytes(),
        takes_floats: !epilogue.takes_integers(),
    };
    let gemm = IntegerGemm::new(request.cpu, problem, constant, sink)?;
    Ok(Box::new(IntegerProduct { gemm, epilogue }))
}

/// A convolution or a matmul.
struct IntegerProduct {
    gemm: IntegerGemm,
    epilogue: Epilogue,
}

impl Routine for IntegerProduct {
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
        self.gemm.run(
            operands[0],
            operands[1],
            scratch,
            &|rows, columns, sums, stride, scratch| {
                let sums = match self.epilogue.takes_integers() {
                    true => Sums::I32(sums),
                    false => Sums::F32(cast_slice(sums)),
                };
                // SAFETY: the GEMM hands out each tile once.
                unsafe { epilogue.tile(rows, columns, sums, stride, scratch) }
            },
        );
        Ok(())
    }
}
