//! Matrix products, and convolution with both gradients, in `f32`. Halves and bits are widened on
//! the way into a block, so this family takes every product but those of `F64`.
//!
//! `docs/kernels/float.md` describes the method.

mod blocking;
mod geometry;
mod isa;
mod matrix;
mod over_positions;
mod over_terms;
mod panels;
mod patches;
mod product;
mod tile;

use alloc::boxed::Box;

use bitgrad_ir::Product;

use self::over_positions::OverPositions;
use self::over_terms::OverTerms;
use self::product::Gemm;
use crate::Fault;
use crate::map::Epilogue;
use crate::routine::{Request, Routine};

pub(super) fn prepare(product: &Product, request: &Request) -> Result<Box<dyn Routine>, Fault> {
    let gemm = Gemm::new(request.cpu, product);
    if gemm.over_positions {
        return Ok(Box::new(OverPositions::new(gemm, request.cpu)));
    }
    let epilogue = product.epilogue.map(|_| Epilogue::new(product, request)).transpose()?;
    Ok(Box::new(OverTerms::new(gemm, request.cpu, request.constants[1], epilogue)?))
}
