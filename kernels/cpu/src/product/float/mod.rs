//! Float GEMM: matmul, and convolution with both gradients, in `f32`. Halves and codes are widened on
//! the way into a block, so this family takes every product but those of `F64`.
//!
//! `docs/kernels/float.md` describes the method.

#[cfg(feature = "attention")]
pub(super) mod attention;
mod blocking;
#[cfg(target_arch = "x86_64")]
mod direct;
mod few_rows;
mod gemm_nn;
mod gemm_tn;
#[cfg(feature = "attention")]
mod half_rows;
mod im2col;
mod macrokernel;
mod matrix;
mod microkernel;
mod packing;
mod problem;
mod windows;

use alloc::boxed::Box;

use bitgrad_ir::Product;

use self::gemm_nn::GemmNn;
use self::gemm_tn::GemmTn;
use self::problem::GemmProblem;
use crate::Fault;
use crate::map::Epilogue;
use crate::routine::{Request, Routine};

pub(super) fn prepare(product: &Product, request: &Request) -> Result<Box<dyn Routine>, Fault> {
    #[cfg(feature = "attention")]
    if let Some(routine) = half_rows::choose(request.cpu, product) {
        return Ok(routine);
    }
    let gemm = GemmProblem::new(request.cpu, product);
    if gemm.left_transposed {
        return Ok(Box::new(GemmTn::new(gemm, request.cpu)));
    }
    let epilogue = product.epilogue.map(|_| Epilogue::new(product, request)).transpose()?;
    #[cfg(target_arch = "x86_64")]
    if direct::Direct::suits(request.cpu, &gemm, product) {
        return Ok(Box::new(direct::Direct::new(request.cpu, &gemm, product, epilogue)));
    }
    Ok(Box::new(GemmNn::new(gemm, request.cpu, request.constants[1], epilogue)?))
}
