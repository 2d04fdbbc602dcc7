//! Floats times binary weights: a convolution, or the gradient of its input.
//!
//! Each source position is tabulated once, and added to every target that one of its taps reaches.

mod output;
mod packing;
mod task;
mod tiling;

use alloc::vec::Vec;

use bitgrad_ir::{DType, Product, ProductKind};
use bytemuck::{cast_slice, cast_slice_mut};

use super::floats::Floats;
use super::microkernel::LutKernels;
use crate::map::Epilogue;
use crate::routine::{Request, Routine};
use crate::scratch::Carver;
use crate::{Buffer, Cpu, Fault, SharedBuffer};
use output::Destination;
use packing::SignPacking;
use task::{ConvScratch, ConvTask};
use tiling::{Direction, Link, Tiling};

pub(super) struct LutConv {
    cpu: Cpu,
    kernels: LutKernels,
    dtype: DType,
    groups: usize,
    weights: SignPacking,
    constant_signs: Option<SharedBuffer>,
    tiling: Tiling,
    links: [Vec<Link>; 3],
    epilogue: Option<Epilogue>,
}

impl LutConv {
    pub fn new(cpu: Cpu, product: &Product, request: &Request) -> Result<Self, Fault> {
        let is_forward = product.kind == ProductKind::Forward;
        let direction = if is_forward { Direction::Forward } else { Direction::Backward };
        let (dims, weights) = (&product.dims, SignPacking::new(&product.dims, direction));
        let pack = |bytes| {
            let mut signs = Buffer::zeroed(weights.len() * size_of::<u64>())?;
            weights.pack(cpu.with_threads(1), bytes, cast_slice_mut(&mut signs));
            Ok::<_, Fault>(signs.shared())
        };
        let tiling = Tiling::new(product, direction, cpu.threads());
        Ok(Self {
            cpu,
            kernels: LutKernels::new(cpu),
            dtype: product.factors[0].dtype,
            groups: dims.groups,
            constant_signs: request.constants[1].map(pack).transpose()?,
            weights,
            links: tiling.links(),
            tiling,
            epilogue: product.epilogue.map(|_| Epilogue::new(product, request)).transpose()?,
        })
    }

    fn carve_signs<'a>(&self, carver: &mut Carver<'a>) -> &'a mut [u64] {
        carver.take(if self.constant_signs.is_some() { 0 } else { self.weights.len() })
    }

    fn task_counts(&self) -> [usize; 3] {
        [
            self.tiling.lane_groups(),
            self.groups,
            self.weights.targets.div_ceil(self.tiling.channels),
        ]
    }
}

impl Routine for LutConv {
    fn name(&self) -> &'static str {
        self.kernels.name()
    }

    fn scratch_bytes(&self) -> usize {
        let own = Carver::measure(|carver| ConvScratch::new(self, carver));
        Carver::measure(|carver| self.carve_signs(carver))
            .saturating_add(self.cpu.scratch_for_threads(own))
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let floats = Floats::new(self.cpu, self.dtype, operands[0]);
        let targets = self.weights.targets;
        let destination =
            &Destination::new(self.epilogue.as_ref(), self.groups * targets, operands, results);
        let mut carver = Carver::new(scratch);
        let (signs, scratch) = (self.carve_signs(&mut carver), carver.rest());
        self.cpu.in_pool(|| {
            let signs: &[u64] = match &self.constant_signs {
                Some(signs) => cast_slice(signs),
                None => {
                    self.weights.pack(self.cpu, operands[1], signs);
                    signs
                }
            };
            self.cpu.for_each(self.task_counts().iter().product(), scratch, &|index, scratch| {
                // SAFETY: each index comes once.
                unsafe { ConvTask::run(self, index, floats, signs, destination, scratch) };
            });
        });
        Ok(())
    }
}
