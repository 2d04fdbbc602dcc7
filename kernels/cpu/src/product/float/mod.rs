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

use self::over_positions::OverPositions;
use self::over_terms::OverTerms;
use self::product::Product;
use crate::routine::{Choice, Request};

pub(crate) fn choose(request: &Request) -> Choice {
    let Some(product) = Product::new(request) else { return Ok(None) };
    Ok(Some(if product.over_positions {
        Box::new(OverPositions::new(product, request.cpu))
    } else {
        Box::new(OverTerms::new(product, request)?)
    }))
}
