//! The transposed convolution, as one ordinary convolution for each phase of its stride.

use alloc::vec::Vec;

use bitgrad_ir::{ConvDims, Fill, Phase, Product, WORD_BITS};
use bytemuck::{cast_slice, cast_slice_mut};

use super::ConvKernel;
use super::bits::{merge, read, transpose, words_of};
use super::gemm::BinaryGemm;
use super::method::NC;
use super::problem::{ConvProblem, OutputLine};
use crate::parallel::Disjoint;
use crate::product::vectorized;
use crate::routine::Routine;
use crate::scratch::Carver;
use crate::{Buffer, Cpu, Fault};

pub(super) struct TransposedConv {
    cpu: Cpu,
    /// Of the forward convolution, whose input has the shape of this op's result.
    dims: ConvDims,
    /// Those that any tap reaches.
    phases: Vec<([Phase; 3], BinaryGemm)>,
    is_constant: bool,
}

impl TransposedConv {
    pub(super) fn new(
        cpu: Cpu,
        product: &Product,
        constant: Option<&[u32]>,
    ) -> Result<Self, Fault> {
        let (dims, is_constant) = (product.dims, constant.is_some());
        let mut routine = Self { cpu, dims, phases: Vec::new(), is_constant };
        let [outer, middle, inner] = product.phases().map(|phases| {
            let all = (0..phases.count()).map(|first| phases.get(first));
            all.filter(|phase| phase.map.taps > 0).collect::<Vec<_>>()
        });
        for &z in &outer {
            for &y in &middle {
                for &x in &inner {
                    let gemm = routine.gemm([z, y, x], constant)?;
                    routine.phases.push(([z, y, x], gemm));
                }
            }
        }
        Ok(routine)
    }

    fn gemm(&self, phase: [Phase; 3], constant: Option<&[u32]>) -> Result<BinaryGemm, Fault> {
        let ConvDims { batch, in_channels, out_channels, groups, .. } = self.dims;
        let problem = ConvProblem {
            batch,
            axes: phase.map(|phase| phase.map),
            groups,
            group_inputs: out_channels / groups,
            columns: in_channels,
            fill: Fill::Zero,
        };
        let Some(weights) = constant else { return BinaryGemm::new(self.cpu, problem, None, 0) };
        let mut own = Buffer::zeroed(weight_bytes(&problem))?;
        self.phase_weights(&phase, weights, cast_slice_mut(&mut own));
        BinaryGemm::new(self.cpu, problem, Some(cast_slice(&own)), 0)
    }

    /// A phase's own weights, and its GEMM's scratch.
    fn carve<'a>(
        &self,
        gemm: &BinaryGemm,
        carver: &mut Carver<'a>,
    ) -> (&'a mut [u32], &'a mut [u8]) {
        let own = if self.is_constant { 0 } else { weight_bytes(gemm.problem()) };
        (carver.take(own / size_of::<u32>()), carver.take(gemm.scratch_bytes()))
    }

    /// Picks a phase's taps, and swaps the inputs of each group with its outputs.
    fn phase_weights(&self, phase: &[Phase; 3], weights: &[u32], own: &mut [u32]) {
        let ConvDims { axes, in_channels, out_channels, groups, .. } = self.dims;
        let (inputs, outputs) = (in_channels / groups, out_channels / groups);
        let [from_words, to_words] = [out_channels, in_channels].map(|n| n.div_ceil(WORD_BITS));
        own.fill(0);
        for (tap, to) in own.chunks_exact_mut(outputs * to_words).enumerate() {
            let [_, height, width] = phase.map(|phase| phase.map.taps);
            let at = [tap / width / height, tap / width % height, tap % width];
            let forward = (0..3).fold(0, |forward, axis| {
                forward * axes[axis].size + phase[axis].weight_tap(at[axis])
            });
            let from = &weights[forward * inputs * from_words..];
            for group in 0..groups {
                for (input, rows) in words_of(inputs) {
                    for (output, columns) in words_of(outputs) {
                        let mut block = [0; WORD_BITS];
                        for (row, word) in (input..).zip(&mut block[..rows]) {
                            let start = group * outputs + output;
                            *word = read(&from[row * from_words..], start, columns);
                        }
                        vectorized(
                            self.cpu,
                            #[inline(always)]
                            || block = transpose(block),
                        );
                        for (row, &word) in (output..).zip(&block[..columns]) {
                            merge(&mut to[row * to_words..], group * inputs + input, rows, word);
                        }
                    }
                }
            }
        }
    }

    /// The result's row for the first output of a phase's line.
    fn result_row(&self, phase: &[Phase; 3], line: &OutputLine) -> usize {
        (0..3).fold(line.image, |row, axis| {
            let position = phase[axis].first + line.start[axis] * phase[axis].period;
            row * self.dims.input[axis] + position
        })
    }
}

fn weight_bytes(problem: &ConvProblem) -> usize {
    problem.depth() * problem.columns.div_ceil(WORD_BITS) * size_of::<u32>()
}

impl Routine for TransposedConv {
    fn name(&self) -> &'static str {
        self.phases.first().map_or("portable packed zeros", |(_, gemm)| gemm.name())
    }

    fn scratch_bytes(&self) -> usize {
        let bytes = |gemm| Carver::measure(|carver| self.carve(gemm, carver));
        self.phases.iter().map(|(_, gemm)| bytes(gemm)).max().unwrap_or(0)
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let result: &mut [f32] = cast_slice_mut(results[0]);
        let reached = self.phases.iter().map(|(_, gemm)| gemm.problem().rows());
        if reached.sum::<usize>() < self.dims.input_rows() {
            result.fill(0.0);
        }
        let (result, channels) = (Disjoint::new(result), self.dims.in_channels);
        for (phase, gemm) in &self.phases {
            let (own, scratch) = self.carve(gemm, &mut Carver::new(scratch));
            if !self.is_constant {
                self.phase_weights(phase, cast_slice(operands[1]), own);
            }
            gemm.run(
                cast_slice(operands[0]),
                own,
                scratch,
                &|rows, columns, sums, _| {
                    let sums = sums.into_floats(self.cpu).as_chunks::<NC>().0;
                    for line in gemm.problem().lines(rows) {
                        let rows = (self.result_row(phase, &line)..).step_by(phase[2].period);
                        for (sums, row) in sums[line.row..][..line.len].iter().zip(rows) {
                            let start = row * channels + columns.start;
                            // SAFETY: a GEMM hands out each tile once, and its rows map to
                            // different rows of the result.
                            let part = unsafe { result.part(start..start + columns.len()) };
                            part.copy_from_slice(&sums[..columns.len()]);
                        }
                    }
                },
                None,
            );
        }
        Ok(())
    }
}
