//! Bit planes: products of narrow codes as a few products of bits, on the binary kernels.
//! `docs/kernels/bit-planes.md` has the method.

mod choice;
mod combine;
mod decomposition;
mod extract;
mod gemm;
mod stacks;
mod terms;

use alloc::boxed::Box;

use bitgrad_ir::Product;

use crate::map::{BoundEpilogue, Epilogue};
use crate::product::tiled::{self, Tiled};
use crate::routine::{Request, Routine};
use crate::simd::name_on;
use crate::{Cpu, Fault};
pub(super) use choice::pays;
use gemm::PlaneGemm;

/// The multiply-accumulates that are worth another thread: a few microseconds.
const THREAD_MACS: u64 = 4 << 20;

/// How many rows of this length a task of a plain pass over a factor takes.
fn task_rows(len: usize) -> usize {
    ((128 << 10) / len).max(1)
}

pub(super) fn prepare(product: &Product, request: &Request) -> Result<Box<dyn Routine>, Fault> {
    let (cpu, matrices) = (request.cpu, product.matrices);
    let worth = (product.macs() / THREAD_MACS).min(cpu.threads() as u64) as usize;
    // Threads take whole matrices if each gets a few, or if none is worth sharing.
    let is_by_matrix = matrices >= 4 * worth || product.dims.macs() < 2 * THREAD_MACS;
    let (all, one) = (cpu.with_threads(worth), cpu.with_threads(1));
    let (outer, inner) = if is_by_matrix { (all.for_tasks(matrices), one) } else { (one, all) };
    let epilogue = Epilogue::new(product, request)?;
    let constant = request.constants[1].filter(|_| matrices == 1);
    let gemm = PlaneGemm::new(inner, product, constant, epilogue.scratch_bytes())?;
    Ok(tiled::routine(BitPlanes { all, outer, matrices, rows: product.gemm()[0], gemm }, epilogue))
}

struct BitPlanes {
    all: Cpu,
    /// The threads that take different matrices.
    outer: Cpu,
    matrices: usize,
    /// Of one matrix of the result.
    rows: usize,
    gemm: PlaneGemm,
}

impl Tiled for BitPlanes {
    fn name(&self) -> &'static str {
        name_on!(self.all, "packed bit planes")
    }

    fn scratch_bytes(&self) -> usize {
        self.outer.scratch_for_threads(self.gemm.scratch_bytes())
    }

    fn run(&self, factors: [&[u8]; 2], epilogue: BoundEpilogue, scratch: &mut [u8]) {
        self.all.in_pool(|| {
            self.outer.for_each(self.matrices, scratch, &|matrix, scratch| {
                let factors = factors.map(|all| {
                    let bytes = all.len() / self.matrices;
                    &all[matrix * bytes..][..bytes]
                });
                // SAFETY: each matrix comes once.
                unsafe { self.gemm.run(factors, matrix * self.rows, &epilogue, scratch) }
            });
        });
    }
}
