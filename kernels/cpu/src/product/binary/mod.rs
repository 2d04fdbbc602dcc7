//! Products of bits with bits. `docs/kernels/binary.md` describes the methods and the layouts.

mod bits;
mod geometry;
mod in_place;
mod lanes;
mod method;
mod patches;
mod popcount;
mod product;
mod split;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod table;
mod transposed;
mod weights;

use alloc::boxed::Box;

use bitgrad_ir::{DType, Op};
use bytemuck::cast_slice;

use crate::Fault;
use crate::map::Epilogue;
use crate::routine::{Choice, Request, Routine};
pub(crate) use bits::transpose;
use geometry::Geometry;
use product::Product;
use transposed::Transposed;

pub(crate) fn choose(request: &Request) -> Choice {
    let [x, weights, ..] = request.operands else { return Ok(None) };
    if x.dtype != DType::Bit || weights.dtype != DType::Bit {
        return Ok(None);
    }
    let constant = request.constants[1].map(cast_slice);
    Ok(match request.op {
        Op::Conv { conv, .. } => {
            let geometry = Geometry::of(&conv.dims(&x.shape, &request.results[0].shape));
            let epilogue = Epilogue::new(request)?;
            let product = Product::new(request.cpu, geometry, constant, epilogue.scratch_bytes())?;
            Some(Box::new(Convolution { product, epilogue }))
        }
        Op::ConvInputGrad { conv, input } => {
            Some(Box::new(Transposed::new(request.cpu, conv.dims(input, &x.shape), constant)?))
        }
        _ => None,
    })
}

struct Convolution {
    product: Product,
    epilogue: Epilogue,
}

impl Routine for Convolution {
    fn name(&self) -> &'static str {
        self.product.name()
    }

    fn scratch_bytes(&self) -> usize {
        self.product.scratch_bytes()
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let epilogue = self.epilogue.bind(operands, results);
        let (x, weights) = (cast_slice(operands[0]), cast_slice(operands[1]));
        self.product.run(x, weights, scratch, &|rows, columns, sums, scratch| {
            // SAFETY: a product hands out each tile once.
            unsafe { epilogue.tile(rows, columns, sums.as_flattened(), method::STRIP, scratch) }
        });
        Ok(())
    }
}
