//! Float GEMM: matmul, and convolution with both gradients, in `f32`. Halves and codes are widened on
//! the way into a block, so this family takes every product but those of `F64`.
//!
//! `docs/kernels/float.md` describes the method.

#[cfg(feature = "attention")]
pub(super) mod attention;
mod blocking;
mod few_rows;
mod gemm_nn;
mod gemm_tn;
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
    let gemm = GemmProblem::new(request.cpu, product);
    if gemm.left_transposed {
        return Ok(Box::new(GemmTn::new(gemm, request.cpu)));
    }
    let epilogue = product.epilogue.map(|_| Epilogue::new(product, request)).transpose()?;
    Ok(Box::new(GemmNn::new(gemm, request.cpu, request.constants[1], epilogue)?))
}
