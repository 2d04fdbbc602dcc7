//! Matrix products and convolutions, with a family of kernels for each pair of operand types.
//!
//! `docs/kernels/README.md` says what the families share, and where a new one goes.

pub(crate) mod binary;
#[cfg(feature = "std")]
mod double;
mod float;
mod float_binary;
mod sums;
mod tasks;

use bitgrad_ir::DType::{BF16, Bit, F16, F32};
use bitgrad_ir::Product;
use bitgrad_ir::ProductKind::{Forward, InputGrad, WeightGrad};

use crate::Cpu;
use crate::routine::{Choice, Request};
use crate::simd::{Lanes, Vectorized};
pub(crate) use sums::Sums;

pub(crate) fn choose(request: &Request) -> Choice {
    let Some(product) = &Product::new(request.op, request.operands, request.results[0].shape)
    else {
        return Ok(None);
    };
    let family = match (product.dtypes(), product.kind) {
        ([Bit, Bit], Forward | InputGrad) => binary::prepare,
        ([F32 | F16 | BF16, Bit], Forward | InputGrad) | ([Bit, F32 | F16 | BF16], WeightGrad)
            if float_binary::pays(request.cpu, product) =>
        {
            float_binary::prepare
        }
        ([F32 | F16 | BF16 | Bit, F32 | F16 | BF16 | Bit], _) => float::prepare,
        #[cfg(feature = "std")]
        ([bitgrad_ir::DType::F64, bitgrad_ir::DType::F64], _) if product.epilogue.is_none() => {
            double::prepare
        }
        _ => return Ok(None),
    };
    family(product, request).map(Some)
}

/// Runs `work`, which must be `#[inline(always)]`, compiled for the processor's vectors.
#[inline(always)]
fn vectorized(cpu: Cpu, work: impl FnOnce()) {
    struct Plain<F>(F);
    impl<F: FnOnce()> Vectorized for Plain<F> {
        #[inline(always)]
        fn run<V: Lanes>(self) {
            self.0();
        }
    }
    cpu.vectorized(Plain(work));
}
