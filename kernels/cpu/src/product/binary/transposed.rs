//! The transposed convolution, as one ordinary convolution for each phase of its stride.
//!
//! Result positions that are equal modulo the stride are reached by the same taps, from
//! neighbouring positions of the operand. So no product with an inserted zero is ever taken.

use alloc::vec::Vec;
use core::array::from_fn;

use bitgrad_ir::{Axis, ConvDims, Fill, WORD_BITS};
use bytemuck::{cast_slice, cast_slice_mut};

use super::bits::{merge, read, transpose, vectorized, words_of};
use super::geometry::{Geometry, Line, Reach};
use super::product::Product;
use crate::parallel::Disjoint;
use crate::routine::Routine;
use crate::scratch::Carver;
use crate::{Buffer, Cpu, Fault};

pub(super) struct Transposed {
    cpu: Cpu,
    /// Of the forward convolution, whose input has the shape of this op's result.
    dims: ConvDims,
    phases: Vec<([Phase; 3], Product)>,
    is_constant: bool,
}

/// Along one axis, the result positions `first + i * stride`.
#[derive(Clone, Copy)]
struct Phase {
    first: usize,
    /// The phase's tap `t` is the forward tap `last_tap - t * tap_step`.
    last_tap: usize,
    tap_step: usize,
    reach: Reach,
}

impl Phase {
    /// The phases that any tap reaches, for these lengths of the result and of the operand.
    fn all(axis: Axis, result: usize, operand: usize) -> Vec<Self> {
        let Axis { size, stride, dilation, before, .. } = axis;
        let common = axis.common_step();
        let tap_step = stride / common;
        let phase = |first_tap: usize| {
            let taps = (size - first_tap).div_ceil(tap_step);
            let last_tap = first_tap + (taps - 1) * tap_step;
            let offset = (last_tap * dilation).cast_signed() - before.cast_signed();
            let first = offset.rem_euclid(stride.cast_signed()).cast_unsigned();
            let reach = Reach {
                input: operand,
                output: result.saturating_sub(first).div_ceil(stride),
                taps,
                stride: 1,
                dilation: dilation / common,
                origin: -offset.div_euclid(stride.cast_signed()),
            };
            Self { first, last_tap, tap_step, reach }
        };
        (0..size.min(tap_step)).map(phase).filter(|phase| phase.reach.output > 0).collect()
    }
}

impl Transposed {
    pub(super) fn new(cpu: Cpu, dims: ConvDims, constant: Option<&[u32]>) -> Result<Self, Fault> {
        let mut routine = Self { cpu, dims, phases: Vec::new(), is_constant: constant.is_some() };
        let [outer, middle, inner] =
            from_fn(|axis| Phase::all(dims.axes[axis], dims.input[axis], dims.output[axis]));
        for &z in &outer {
            for &y in &middle {
                for &x in &inner {
                    let product = routine.product([z, y, x], constant)?;
                    routine.phases.push(([z, y, x], product));
                }
            }
        }
        Ok(routine)
    }

    fn product(&self, phase: [Phase; 3], constant: Option<&[u32]>) -> Result<Product, Fault> {
        let ConvDims { batch, in_channels, out_channels, groups, .. } = self.dims;
        let geometry = Geometry {
            batch,
            axes: phase.map(|phase| phase.reach),
            groups,
            group_inputs: out_channels / groups,
            columns: in_channels,
            fill: Fill::Zero,
        };
        let Some(weights) = constant else { return Product::new(self.cpu, geometry, None, 0) };
        let mut turned = Buffer::zeroed(weight_bytes(&geometry))?;
        self.turn(&phase, weights, cast_slice_mut(&mut turned));
        Product::new(self.cpu, geometry, Some(cast_slice(&turned)), 0)
    }

    /// A phase's own weights, and its product's scratch.
    fn carve<'a>(
        &self,
        product: &Product,
        carver: &mut Carver<'a>,
    ) -> (&'a mut [u32], &'a mut [u8]) {
        let turned = if self.is_constant { 0 } else { weight_bytes(product.geometry()) };
        (carver.take(turned / size_of::<u32>()), carver.take(product.scratch_bytes()))
    }

    /// Picks a phase's taps, and swaps the inputs of each group with its outputs.
    fn turn(&self, phase: &[Phase; 3], weights: &[u32], turned: &mut [u32]) {
        let ConvDims { axes, in_channels, out_channels, groups, .. } = self.dims;
        let (inputs, outputs) = (in_channels / groups, out_channels / groups);
        let [from_words, to_words] = [out_channels, in_channels].map(|n| n.div_ceil(WORD_BITS));
        turned.fill(0);
        for (tap, to) in turned.chunks_exact_mut(outputs * to_words).enumerate() {
            let [_, height, width] = phase.map(|phase| phase.reach.taps);
            let own = [tap / width / height, tap / width % height, tap % width];
            let forward = (0..3).fold(0, |forward, axis| {
                forward * axes[axis].size + phase[axis].last_tap - own[axis] * phase[axis].tap_step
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
    fn result_row(&self, phase: &[Phase; 3], line: &Line) -> usize {
        (0..3).fold(line.image, |row, axis| {
            let position = phase[axis].first + line.start[axis] * self.dims.axes[axis].stride;
            row * self.dims.input[axis] + position
        })
    }
}

fn weight_bytes(geometry: &Geometry) -> usize {
    geometry.depth() * geometry.columns.div_ceil(WORD_BITS) * size_of::<u32>()
}

impl Routine for Transposed {
    fn name(&self) -> &'static str {
        self.phases.first().map_or("portable packed zeros", |(_, product)| product.name())
    }

    fn scratch_bytes(&self) -> usize {
        let bytes = |product| Carver::measure(|carver| self.carve(product, carver));
        self.phases.iter().map(|(_, product)| bytes(product)).max().unwrap_or(0)
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let result: &mut [f32] = cast_slice_mut(results[0]);
        let reached = self.phases.iter().map(|(_, product)| product.geometry().rows());
        if reached.sum::<usize>() < self.dims.input_rows() {
            result.fill(0.0);
        }
        let (result, channels) = (Disjoint::new(result), self.dims.in_channels);
        for (phase, product) in &self.phases {
            let (turned, scratch) = self.carve(product, &mut Carver::new(scratch));
            if !self.is_constant {
                self.turn(phase, cast_slice(operands[1]), turned);
            }
            product.run(cast_slice(operands[0]), turned, scratch, &|rows, columns, sums, _| {
                for line in product.geometry().lines(rows) {
                    let rows = (self.result_row(phase, &line)..).step_by(self.dims.axes[2].stride);
                    for (sums, row) in sums[line.row..][..line.len].iter().zip(rows) {
                        let start = row * channels + columns.start;
                        // SAFETY: a product hands out each tile once, and its rows map to
                        // different rows of the result.
                        let part = unsafe { result.part(start..start + columns.len()) };
                        part.copy_from_slice(&sums[..columns.len()]);
                    }
                }
            });
        }
        Ok(())
    }
}
