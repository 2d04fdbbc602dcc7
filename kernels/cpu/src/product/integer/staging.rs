//! Copies the input under a region of outputs: once, padded, and as the microkernel wants its terms.

use alloc::vec::Vec;
use core::array::from_fn;
use core::ops::Range;

use bitgrad_ir::AxisMap;
use bytemuck::{cast_slice, cast_slice_mut};

use super::coding::Coding;
use super::microkernel::{MR, Terms};
use super::problem::Problem;
use crate::Cpu;
use crate::product::tasks::{block, unravel};
use crate::product::vectorized;

/// The most rows of a region.
pub(super) const REGION_ROWS: usize = 512;

/// A region shrinks until its cells stay in a second-level cache beside the weights.
const REGION_BYTES: usize = 256 << 10;

/// How far behind the last cell a microkernel may read. Zeros in the weights meet it.
const SLACK: usize = 64;

/// The bytes that are decoded at once, where they are then widened or repeated.
const CHUNK: usize = 1024;

/// A *region* is a box of outputs that is also a run of rows, and a *cell* is one staged position
/// with all its channels. All regions lay out their cells alike, so they share their tables.
pub(super) struct Staging {
    axes: [StagedAxis; 4],
    terms: Terms,
    pub coding: Coding,
    channels: usize,
    /// How often each channel comes in a cell: a depthwise product wants it for each of its outputs.
    repeats: usize,
    pub cell_bytes: usize,
    /// For each row of a region, the cell under its first tap.
    pub rows: Vec<usize>,
    /// For each tap, the distance of its cell from the first one's.
    pub taps: Vec<usize>,
}

#[derive(Clone, Copy)]
struct StagedAxis {
    map: AxisMap,
    /// The outputs of a region.
    count: usize,
    /// Whether neighbouring cells are neighbours in the input. If most of those would lie between
    /// the taps, each tap of each output has a cell of its own instead.
    is_dense: bool,
}

impl StagedAxis {
    fn new(map: AxisMap, count: usize) -> Self {
        Self { map, count, is_dense: map.span(count) <= count.saturating_mul(map.taps) }
    }

    fn cells(&self, outputs: usize) -> usize {
        if self.is_dense { self.map.span(outputs) } else { outputs * self.map.taps }
    }

    fn cell(&self, output: usize, tap: usize) -> usize {
        let AxisMap { stride, dilation, taps, .. } = self.map;
        if self.is_dense { output * stride + tap * dilation } else { output * taps + tap }
    }

    /// The input under a cell of the region that starts at `first`, unless that is padding.
    #[inline]
    fn source(&self, first: usize, cell: usize) -> Option<usize> {
        let position = match self.is_dense {
            true => self.map.position(first, 0) + cell.cast_signed(),
            false => self.map.position(first + cell / self.map.taps, cell % self.map.taps),
        };
        usize::try_from(position).ok().filter(|&position| position < self.map.input)
    }
}

/// Regions of at most about `rows` rows, and of nearly one size.
fn cut(maps: [AxisMap; 4], mut rows: usize) -> [StagedAxis; 4] {
    let mut counts = [1; 4];
    for (count, map) in counts.iter_mut().zip(maps).rev() {
        *count = map.output.div_ceil(map.output.div_ceil(rows.max(1)));
        if *count > MR {
            *count = count.next_multiple_of(MR).min(rows).min(map.output);
        }
        rows /= map.output;
    }
    from_fn(|axis| StagedAxis::new(maps[axis], counts[axis]))
}

fn cells(axes: &[StagedAxis; 4]) -> usize {
    axes.iter().fold(1, |cells, axis| cells.saturating_mul(axis.cells(axis.count)))
}

impl Staging {
    /// With regions of at most `rows` rows.
    pub fn new(problem: &Problem, terms: Terms, rows: usize) -> Self {
        let repeats = if problem.is_depthwise() { problem.outputs } else { 1 };
        let channels = problem.groups * problem.inputs;
        let cell_bytes = channels * repeats * terms.bytes();
        // Each matrix has weights of its own, so no region has rows of two.
        let mut rows = rows.min(REGION_ROWS).min(problem.rows() / problem.matrices);
        while rows > MR && cells(&cut(problem.axes, rows)) > REGION_BYTES / cell_bytes {
            rows = MR.max(rows * 3 / 4);
        }
        let axes = cut(problem.axes, rows);
        let table = |counts: [usize; 4], cell: fn(&StagedAxis, usize) -> usize| {
            let place = |index| {
                let along = axes.iter().zip(unravel(index, counts));
                along.fold(0, |place, (axis, at)| place * axis.cells(axis.count) + cell(axis, at))
            };
            (0..counts.iter().product()).map(place).collect()
        };
        let coding = problem.left.coding;
        Self {
            axes,
            terms,
            coding: if terms == Terms::I8 { coding.signed() } else { coding },
            channels,
            repeats,
            cell_bytes,
            rows: table(axes.map(|axis| axis.count), |axis, output| axis.cell(output, 0)),
            taps: table(axes.map(|axis| axis.map.taps), |axis, tap| axis.cell(0, tap)),
        }
    }

    fn grid(&self) -> [usize; 4] {
        self.axes.map(|axis| axis.map.output.div_ceil(axis.count))
    }

    pub fn regions(&self) -> usize {
        self.grid().iter().product()
    }

    /// Those of a region.
    pub fn cells(&self) -> usize {
        cells(&self.axes)
    }

    pub fn bytes(&self) -> usize {
        self.cells().saturating_mul(self.cell_bytes).saturating_add(SLACK)
    }

    /// Copies a region's cells, and returns its rows.
    pub fn stage(
        &self,
        cpu: Cpu,
        problem: &Problem,
        x: &[u8],
        region: usize,
        staged: &mut [u8],
    ) -> Range<usize> {
        let (axes, at) = (&self.axes, unravel(region, self.grid()));
        let outputs: [_; 4] = from_fn(|i| block(at[i], axes[i].count, axes[i].map.output));
        let first = (0..4).fold(0, |row, i| row * axes[i].map.output + outputs[i].start);
        let rows = first..first + outputs.iter().map(Range::len).product::<usize>();
        if problem.left.is_transposed {
            self.transpose(cpu, problem, x, (outputs[0].start, outputs[3].clone()), staged);
            return rows;
        }
        let [used, all] = [from_fn(|i| outputs[i].len()), axes.map(|axis| axis.count)]
            .map(|counts: [_; 4]| from_fn::<_, 4, _>(|i| axes[i].cells(counts[i])));
        for line in 0..used[0] * used[1] * used[2] {
            let cell = unravel(line, [used[0], used[1], used[2]]);
            let place = (0..3).fold(0, |place, i| place * all[i] + cell[i]) * all[3];
            let cells = &mut staged[place * self.cell_bytes..][..used[3] * self.cell_bytes];
            let source = (0..3).try_fold(0, |line, i| {
                Some(line * axes[i].map.input + axes[i].source(outputs[i].start, cell[i])?)
            });
            match source.map(|line| problem.left.row(x, line * axes[3].map.input)) {
                Some(line) => self.line(cpu, problem, line, outputs[3].start, cells),
                None => self.pad(problem, cells),
            }
        }
        rows
    }

    /// The cells along the last axis, for the outputs from `first` on.
    fn line(&self, cpu: Cpu, problem: &Problem, line: &[u8], first: usize, cells: &mut [u8]) {
        let axis = &self.axes[3];
        if !axis.is_dense {
            for (index, cell) in cells.chunks_exact_mut(self.cell_bytes).enumerate() {
                match axis.source(first, index) {
                    Some(source) => self.copy(cpu, problem, problem.left.row(line, source), cell),
                    None => self.pad(problem, cell),
                }
            }
            return;
        }
        let (start, len) = (axis.map.position(first, 0), cells.len() / self.cell_bytes);
        let [before, end] = [0, axis.map.input.cast_signed()]
            .map(|position| (position - start).clamp(0, len.cast_signed()).cast_unsigned());
        self.pad(problem, &mut cells[..before * self.cell_bytes]);
        self.pad(problem, &mut cells[end * self.cell_bytes..]);
        if before < end {
            let inside = &mut cells[before * self.cell_bytes..end * self.cell_bytes];
            self.copy(cpu, problem, problem.left.row(line, start.max(0).cast_unsigned()), inside);
        }
    }

    #[inline]
    fn pad(&self, problem: &Problem, cells: &mut [u8]) {
        let term = problem.fill - self.coding.offset;
        match self.terms {
            _ if cells.is_empty() => {}
            Terms::I16 => cast_slice_mut(cells).fill(term as i16),
            Terms::U8 | Terms::I8 => cells.fill(term as u8),
        }
    }

    /// Neighbouring positions, into neighbouring cells.
    fn copy(&self, cpu: Cpu, problem: &Problem, rows: &[u8], cells: &mut [u8]) {
        let has_spare_bits =
            self.channels * self.coding.bits as usize != problem.left.row_bytes * 8;
        let run = if has_spare_bits { self.cell_bytes } else { cells.len() };
        let runs = cells.chunks_exact_mut(run).zip((0..).map(|row| problem.left.row(rows, row)));
        let size = self.repeats * self.terms.bytes();
        if size == 1 {
            return runs.for_each(|(cells, row)| self.coding.decode(cpu, row, 0, cells));
        }
        let mut bytes = [0; CHUNK];
        for (cells, row) in runs {
            for (index, cells) in cells.chunks_mut(CHUNK * size).enumerate() {
                let bytes = &mut bytes[..cells.len() / size];
                self.coding.decode(cpu, row, index * CHUNK, bytes);
                vectorized(
                    cpu,
                    #[inline(always)]
                    || self.expand(bytes, cells),
                );
            }
        }
    }

    /// Widens or repeats each byte.
    #[inline(always)]
    fn expand(&self, bytes: &[u8], cells: &mut [u8]) {
        match (self.terms, self.repeats) {
            (Terms::I16, _) => spread(bytes, cells, |byte| i16::from(byte).to_ne_bytes()),
            (_, 2) => spread(bytes, cells, |byte| [byte; 2]),
            (_, 4) => spread(bytes, cells, |byte| [byte; 4]),
            (_, repeats) => {
                cells.chunks_exact_mut(repeats).zip(bytes).for_each(|(to, &byte)| to.fill(byte));
            }
        }
    }

    /// Some rows of a matrix that is stored transposed.
    fn transpose(
        &self,
        cpu: Cpu,
        problem: &Problem,
        x: &[u8],
        (matrix, rows): (usize, Range<usize>),
        staged: &mut [u8],
    ) {
        let bytes = &mut [0; REGION_ROWS][..rows.len()];
        for channel in 0..self.channels {
            let stored = problem.left.row(x, matrix * self.channels + channel);
            self.coding.decode(cpu, stored, rows.start, bytes);
            for (cell, &byte) in staged.chunks_exact_mut(self.cell_bytes).zip(&*bytes) {
                match self.terms {
                    Terms::I16 => cell.as_chunks_mut().0[channel] = i16::from(byte).to_ne_bytes(),
                    Terms::U8 | Terms::I8 => cell[channel] = byte,
                }
            }
        }
    }

    /// For each row, `factor` times the sum of the terms that these channels have in its window.
    pub fn window_sums(
        &self,
        cpu: Cpu,
        (staged, channels): (&[u8], Range<usize>),
        factor: i32,
        cell_sums: &mut [i32],
        sums: &mut [i32],
    ) {
        #[inline(always)]
        fn total<T: Copy + Into<i32>>(terms: &[T]) -> i32 {
            terms.iter().fold(0, |sum, &term| sum.wrapping_add(term.into()))
        }
        vectorized(
            cpu,
            #[inline(always)]
            || {
                for (sum, cell) in cell_sums.iter_mut().zip(staged.chunks_exact(self.cell_bytes)) {
                    *sum = match self.terms {
                        Terms::U8 => total(&cell[channels.clone()]),
                        Terms::I8 => total::<i8>(&cast_slice(cell)[channels.clone()]),
                        Terms::I16 => total::<i16>(&cast_slice(cell)[channels.clone()]),
                    };
                }
            },
        );
        for (sum, &row) in sums.iter_mut().zip(&self.rows) {
            let cells = self.taps.iter().map(|&tap| cell_sums[row + tap]);
            *sum = cells.fold(0, i32::wrapping_add).wrapping_mul(factor);
        }
    }
}

#[inline(always)]
fn spread<const SIZE: usize>(bytes: &[u8], cells: &mut [u8], terms: impl Fn(u8) -> [u8; SIZE]) {
    for (to, &byte) in cells.as_chunks_mut().0.iter_mut().zip(bytes) {
        *to = terms(byte);
    }
}
