//! Integer GEMM: codes of up to 8 bits, on int8 dot products. `docs/kernels/integer.md` has the method.

mod coding;
mod depthwise;
mod gemm;
mod in_place;
mod microkernel;
mod packing;
mod problem;
mod staging;
mod transposed;
mod widened;

use alloc::boxed::Box;

use bitgrad_ir::{Product, ProductKind};

use crate::Fault;
use crate::map::Epilogue;
use crate::product::tiled;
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
    Ok(tiled::routine(IntegerGemm::new(request.cpu, problem, constant, sink)?, epilogue))
}
