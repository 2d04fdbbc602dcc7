//! Products of `f64`, as one blocked GEMM over implicit im2col.
//!
//! Each sum takes its terms in order, with a separate multiply and add. So neither the instruction
//! set, the tile nor the threads change a bit.

use alloc::boxed::Box;
use core::ops::Range;

use bitgrad_ir::{ConvDims, Product, ProductKind};
use bytemuck::{cast_slice, cast_slice_mut};

use crate::parallel::Disjoint;
use crate::routine::{Request, Routine};
use crate::simd::{Lanes, Vectorized, name_on};
use crate::{Cpu, Fault, Isa};

const MC: usize = 192;
const NC: usize = 256;
const KC: usize = 128;

/// Every tile's rows and columns divide these.
const MOST_MR: usize = 12;
const MOST_NR: usize = 16;

pub(super) fn prepare(product: &Product, request: &Request) -> Result<Box<dyn Routine>, Fault> {
    let (sizes @ [m, n, _], dims) = (product.gemm(), product.flattened().dims);
    let tasks = product.matrices * dims.groups * m.div_ceil(MC) * n.div_ceil(NC);
    let cpu = request.cpu.for_tasks(tasks);
    Ok(Box::new(DoubleProduct { cpu, kind: product.kind, dims, sizes, tasks }))
}

struct DoubleProduct {
    cpu: Cpu,
    kind: ProductKind,
    dims: ConvDims,
    /// `[m, n, k]` of each group of each matrix.
    sizes: [usize; 3],
    tasks: usize,
}

impl DoubleProduct {
    /// The lengths of a packed block of `A`, and of one of `B`.
    fn blocks(&self) -> [usize; 2] {
        let [m, n, k] = self.sizes;
        [m.min(MC).next_multiple_of(MOST_MR), n.min(NC).next_multiple_of(MOST_NR)]
            .map(|side| side * k.min(KC))
    }

    /// Whether the left operand's rows run along K, and not along M.
    fn is_left_transposed(&self) -> bool {
        matches!(self.kind, ProductKind::WeightGrad | ProductKind::Matmul { transposed: [true, _] })
    }

    /// The row of the left operand that a tap brings to a row of its im2col, unless it is padding.
    fn source(&self, mut position: usize, mut tap: usize) -> Option<usize> {
        let ConvDims { input, output, axes, .. } = &self.dims;
        let is_backward = self.kind == ProductKind::InputGrad;
        let (own, other) = if is_backward { (input, output) } else { (output, input) };
        let (mut row, mut step) = (0, 1);
        for (index, axis) in axes.iter().enumerate().rev() {
            let (at, own_tap) = (position % own[index], tap % axis.size);
            let found = if is_backward {
                let reach = (at + axis.before).checked_sub(own_tap * axis.dilation)?;
                Some(reach / axis.stride)
                    .filter(|&found| found * axis.stride == reach && found < other[index])
            } else {
                axis.source(at, own_tap, other[index])
            };
            (row, step) = (row + found? * step, step * other[index]);
            (position, tap) = (position / own[index], tap / axis.size);
        }
        Some(row + position * step)
    }

    /// Copies some columns of one row of the left operand's im2col. A `part` is a group or a matrix.
    #[inline(always)]
    fn read_left(&self, left: &[f64], part: usize, row: usize, first: usize, mut to: &mut [f64]) {
        let [m, _, k] = self.sizes;
        let [inputs, outputs] = self.dims.group_channels();
        let channels = match self.kind {
            ProductKind::Matmul { transposed } => {
                let start = part * m * k + row * if transposed[0] { m } else { k };
                return to.copy_from_slice(&left[start + first..][..to.len()]);
            }
            ProductKind::InputGrad => outputs,
            ProductKind::Forward | ProductKind::WeightGrad => inputs,
        };
        let (mut tap, mut channel) = (first / channels, first % channels);
        while !to.is_empty() {
            let run;
            (run, to) = to.split_at_mut(to.len().min(channels - channel));
            match self.source(row, tap) {
                Some(source) => {
                    let start = (source * self.dims.groups + part) * channels + channel;
                    run.copy_from_slice(&left[start..][..run.len()]);
                }
                None => run.fill(self.dims.fill.value().into()),
            }
            (tap, channel) = (tap + 1, 0);
        }
    }

    /// Where a row of `B` starts in the right operand, and the distance between its elements.
    #[inline(always)]
    fn right_row(&self, part: usize, term: usize) -> (usize, usize) {
        let ([_, n, k], all) = (self.sizes, self.dims.out_channels);
        match self.kind {
            ProductKind::Matmul { transposed: [_, true] } => (part * n * k + term, k),
            ProductKind::Matmul { .. } => ((part * k + term) * n, 1),
            ProductKind::Forward | ProductKind::WeightGrad => (term * all + part * n, 1),
            ProductKind::InputGrad => {
                let outputs = all / self.dims.groups;
                (term / outputs * n * all + part * outputs + term % outputs, all)
            }
        }
    }

    /// Where a row of `C` starts in the result.
    #[inline(always)]
    fn result_row(&self, part: usize, row: usize) -> usize {
        let [m, n, _] = self.sizes;
        match self.kind {
            ProductKind::Matmul { .. } => (part * m + row) * n,
            _ => (row * self.dims.groups + part) * n,
        }
    }
}

impl Routine for DoubleProduct {
    fn name(&self) -> &'static str {
        name_on!(self.cpu, "f64 product")
    }

    fn scratch_bytes(&self) -> usize {
        self.cpu.scratch_for_threads(self.blocks().iter().sum::<usize>() * size_of::<f64>())
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let ([m, n, k], result) = (self.sizes, Disjoint::new(cast_slice_mut(results[0])));
        let (down, across) = (m.div_ceil(MC), n.div_ceil(NC));
        let cpu = self.cpu.for_elements(result.len().saturating_mul(k) / 4);
        cpu.for_each(self.tasks, scratch, &|task, scratch| {
            let (row, column) = (task / across % down * MC, task % across * NC);
            let task = Task {
                product: self,
                factors: [cast_slice(operands[0]), cast_slice(operands[1])],
                result,
                part: task / across / down,
                rows: row..m.min(row + MC),
                columns: column..n.min(column + NC),
                scratch: cast_slice_mut(scratch),
            };
            match cpu.isa() {
                Isa::Avx512 => cpu.vectorized(Tiled::<6, 16>(task)),
                _ => cpu.vectorized(Tiled::<4, 8>(task)),
            }
        });
        Ok(())
    }
}

/// A block of the result, which no other task has.
struct Task<'a> {
    product: &'a DoubleProduct,
    factors: [&'a [f64]; 2],
    result: Disjoint<'a, f64>,
    part: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    scratch: &'a mut [f64],
}

struct Tiled<'a, const MR: usize, const NR: usize>(Task<'a>);

impl<const MR: usize, const NR: usize> Vectorized for Tiled<'_, MR, NR> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Task { product, factors: [left, right], result, part, rows, columns, scratch } = self.0;
        let (b, a) = scratch.split_at_mut(product.blocks()[1]);
        let (b, k) = (b.as_chunks_mut::<NR>().0, product.sizes[2]);
        let height = rows.len().next_multiple_of(MR);
        for first in (0..k).step_by(KC) {
            let depth = KC.min(k - first);
            // Rows and columns beyond the block are zeros, since garbage may be slow to multiply.
            let a = &mut a[..height * depth];
            let steps = if product.is_left_transposed() {
                for (term, line) in (first..).zip(a.chunks_exact_mut(height)) {
                    let (line, rest) = line.split_at_mut(rows.len());
                    product.read_left(left, part, term, rows.start, line);
                    rest.fill(0.0);
                }
                [1, height]
            } else {
                let (lines, rest) = a.split_at_mut(rows.len() * depth);
                for (row, line) in rows.clone().zip(lines.chunks_exact_mut(depth)) {
                    product.read_left(left, part, row, first, line);
                }
                rest.fill(0.0);
                [depth, 1]
            };
            for (panel, column) in b.chunks_exact_mut(depth).zip(columns.clone().step_by(NR)) {
                let width = NR.min(columns.end - column);
                for (term, line) in (first..).zip(&mut *panel) {
                    let (start, step) = product.right_row(part, term);
                    let values = &right[start + column * step..];
                    if step == 1 && width == NR {
                        line.copy_from_slice(&values[..NR]);
                    } else {
                        *line = [0.0; NR];
                        (0..width).for_each(|at| line[at] = values[at * step]);
                    }
                }
                for row in rows.clone().step_by(MR) {
                    let own = |line: usize| {
                        let start = product.result_row(part, row + line) + column;
                        // SAFETY: these columns of this row are the task's own.
                        unsafe { result.part(start..start + width) }
                    };
                    let (mut tile, lines) = ([[0.0; NR]; MR], MR.min(rows.end - row));
                    for (line, sums) in tile[..lines].iter_mut().enumerate().filter(|_| first > 0) {
                        copy_line::<NR>(own(line), &mut sums[..width]);
                    }
                    let tile = multiply(tile, &a[(row - rows.start) * steps[0]..], steps, panel);
                    for (line, sums) in tile[..lines].iter().enumerate() {
                        copy_line::<NR>(&sums[..width], own(line));
                    }
                }
            }
        }
    }
}

/// A whole line of a tile needs no call.
#[inline(always)]
fn copy_line<const NR: usize>(from: &[f64], to: &mut [f64]) {
    match (from.first_chunk::<NR>(), to.first_chunk_mut::<NR>()) {
        (Some(from), Some(to)) => *to = *from,
        _ => to.copy_from_slice(from),
    }
}

/// The microkernel. `steps` are the distances in `a` between rows, and between terms.
#[inline(always)]
fn multiply<const MR: usize, const NR: usize>(
    mut tile: [[f64; NR]; MR],
    a: &[f64],
    steps: [usize; 2],
    panel: &[[f64; NR]],
) -> [[f64; NR]; MR] {
    assert!((MR - 1) * steps[0] + (panel.len() - 1) * steps[1] < a.len());
    for (term, line) in panel.iter().enumerate() {
        for (row, sums) in tile.iter_mut().enumerate() {
            // SAFETY: the last element was checked above.
            let factor = unsafe { *a.get_unchecked(row * steps[0] + term * steps[1]) };
            for (sum, other) in sums.iter_mut().zip(line) {
                *sum += factor * other;
            }
        }
    }
    tile
}
