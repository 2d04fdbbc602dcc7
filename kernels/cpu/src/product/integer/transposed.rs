//! The transposed convolution, as one ordinary convolution for each phase of its stride.

use alloc::vec::Vec;

use bitgrad_ir::{ConvDims, Phase, Product};
use bytemuck::cast_slice_mut;

use super::gemm::{IntegerGemm, SinkNeeds};
use super::problem::Problem;
use crate::parallel::Disjoint;
use crate::product::tasks::unravel;
use crate::product::tiled::Tiled;
use crate::routine::Routine;
use crate::{Cpu, Fault};

pub(super) struct TransposedConv {
    /// Of the forward convolution, whose input has the shape of this op's result.
    dims: ConvDims,
    /// Those that any tap reaches.
    phases: Vec<([Phase; 3], IntegerGemm)>,
}

impl TransposedConv {
    pub fn new(cpu: Cpu, product: &Product, constant: Option<&[u8]>) -> Result<Self, Fault> {
        let along = product.phases().map(|phases| {
            let all = (0..phases.count()).map(|first| phases.get(first));
            all.filter(|phase| phase.map.taps > 0).collect::<Vec<_>>()
        });
        let counts = along.each_ref().map(Vec::len);
        let phases = (0..counts.iter().product()).map(|index| {
            let at = unravel(index, counts);
            let phase = core::array::from_fn(|axis| along[axis][at[axis]]);
            Ok((
                phase,
                IntegerGemm::new(
                    cpu,
                    Problem::new(product, phase),
                    constant,
                    SinkNeeds::default(),
                )?,
            ))
        });
        Ok(Self { dims: product.dims, phases: phases.collect::<Result<_, Fault>>()? })
    }

    /// The result's row for a row of a phase.
    fn result_row(&self, phase: &[Phase; 3], row: usize) -> usize {
        let [depth, height, width] = phase.map(|phase| phase.map.output);
        let [image, at @ ..] = unravel(row, [self.dims.batch, depth, height, width]);
        (0..3).fold(image, |row, axis| {
            row * self.dims.input[axis] + phase[axis].first + at[axis] * phase[axis].period
        })
    }
}

impl Routine for TransposedConv {
    fn name(&self) -> &'static str {
        self.phases.first().map_or("portable integer zeros", |(_, gemm)| gemm.name())
    }

    fn scratch_bytes(&self) -> usize {
        self.phases.iter().map(|(_, gemm)| gemm.scratch_bytes()).max().unwrap_or(0)
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let result: &mut [i32] = cast_slice_mut(results[0]);
        if self.phases.iter().map(|(_, gemm)| gemm.rows()).sum::<usize>() < self.dims.input_rows() {
            result.fill(0);
        }
        let result = Disjoint::new(result);
        for (phase, gemm) in &self.phases {
            gemm.for_each_tile(
                operands[0],
                operands[1],
                scratch,
                &|rows, columns, sums, stride, _| {
                    for (row, sums) in rows.zip(sums.chunks(stride)) {
                        let start =
                            self.result_row(phase, row) * self.dims.in_channels + columns.start;
                        // SAFETY: a GEMM hands out each tile once, and its rows map to different rows
                        // of the result.
                        let part = unsafe { result.part(start..start + columns.len()) };
                        part.copy_from_slice(&sums[..columns.len()]);
                    }
                },
            );
        }
        Ok(())
    }
}
