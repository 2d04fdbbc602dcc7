//! Matrix products and convolutions, with a family of kernels for each pair of operand types.
//!
//! `docs/kernels/README.md` says what the families share, and where a new one goes.

pub(crate) mod binary;
#[cfg(feature = "bit-planes")]
mod bit_planes;
mod compact;
#[cfg(feature = "std")]
mod double;
mod float;
mod float_binary;
#[cfg(feature = "integer")]
mod integer;
mod sums;
mod tasks;
mod tiled;

use core::hash::{Hash, Hasher};

use bitgrad_ir::DType::{BF16, Bit, F16, F32, F64};
use bitgrad_ir::ProductKind::{Forward, InputGrad, WeightGrad};
use bitgrad_ir::{Op, Product};

use crate::Cpu;
use crate::routine::{Choice, Request};
use crate::simd::{Lanes, Vectorized};
pub(crate) use sums::Sums;

/// The kernels that a [`Cpu`] multiplies with. It holds them by address, so that a program links
/// only those that it asks for.
#[derive(Debug)]
pub(crate) struct Families {
    pub is_compact: bool,
    prepare: fn(&Product, &Request) -> Choice,
}

pub(crate) static FAST: Families = Families { is_compact: false, prepare: fast };
pub(crate) static COMPACT: Families = Families { is_compact: true, prepare: compact::prepare };

impl PartialEq for Families {
    fn eq(&self, other: &Self) -> bool {
        self.is_compact == other.is_compact
    }
}

impl Eq for Families {}

impl Hash for Families {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.is_compact.hash(state);
    }
}

pub(crate) fn choose(request: &Request) -> Choice {
    if let Op::Attention { .. } | Op::AttentionGrad { .. } = request.op {
        #[cfg(feature = "attention")]
        return float::attention::choose(request);
        #[cfg(not(feature = "attention"))]
        return Err(crate::Fault::MissingFeature("attention"));
    }
    let Some(product) = &Product::new(request.op, request.operands, request.results[0].shape)
    else {
        return Ok(None);
    };
    match product.dtypes() {
        #[cfg(feature = "std")]
        [F64, F64] if product.epilogue.is_none() => double::prepare(product, request).map(Some),
        dtypes if dtypes.contains(&F64) => Ok(None),
        _ => (request.cpu.families().prepare)(product, request),
    }
}

fn fast(product: &Product, request: &Request) -> Choice {
    let family = match (product.dtypes(), product.kind) {
        ([Bit, Bit], Forward | InputGrad) => binary::prepare,
        ([F32 | F16 | BF16, Bit], Forward | InputGrad) | ([Bit, F32 | F16 | BF16], WeightGrad)
            if float_binary::pays(product) =>
        {
            float_binary::prepare
        }
        #[cfg(feature = "bit-planes")]
        _ if bit_planes::pays(product, request) => bit_planes::prepare,
        #[cfg(not(feature = "bit-planes"))]
        ([Bit, Bit], bitgrad_ir::ProductKind::Matmul { .. }) => {
            return Err(crate::Fault::MissingFeature("bit-planes"));
        }
        #[cfg(feature = "integer")]
        _ if product.is_integer() => integer::prepare,
        _ if product.sums.dtype == F32 => float::prepare,
        #[cfg(not(feature = "integer"))]
        _ if product.is_integer() => return Err(crate::Fault::MissingFeature("integer")),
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
