//! The loops around the binary kernels: slabs of images, and then passes.

use alloc::boxed::Box;
use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use bitgrad_ir::{Axis, ConvDims, DType, Product, ProductKind, WORD_BITS};
use bytemuck::{cast_slice, cast_slice_mut};

use super::combine::{Strip, Sum, TileRow, Total, Word};
use super::decomposition::{Decomposition, Pass};
use super::stacks::{Factor, Stacks};
use super::terms;
use crate::map::BoundEpilogue;
use crate::parallel::Disjoint;
use crate::prefetch::RowsAhead;
use crate::product::Sums;
use crate::product::binary::{self, ConvKernel, NC, TileSink};
use crate::scratch::Carver;
use crate::{Buffer, Cpu, Fault};

/// For each thread, the sums that wait for a later pass stay near this size, unless one image is
/// larger.
const SLAB_BYTES: usize = 1 << 20;

/// The rows that go to the epilogue together.
const FINISHED_ROWS: usize = 64;

/// One matrix product or convolution, as binary ones.
pub(super) struct PlaneGemm {
    cpu: Cpu,
    /// The positions of a pointwise product count as images.
    images: usize,
    slab_images: usize,
    /// Of one slab.
    dims: ConvDims,
    factors: [Stacks; 2],
    /// Each with its place among the kernels. Passes that read the same weights share one.
    passes: Vec<(Pass, usize)>,
    kernels: Vec<Box<dyn ConvKernel>>,
    singles: [Vec<(usize, i32)>; 2],
    /// What a pixel of clear bits adds to a row term, beyond what one of padding does.
    pixel_start: i32,
    /// All that is the same for every sum.
    column_start: i32,
    /// Of one [`Total`].
    total_bytes: usize,
    /// The column terms, if the weights are constant.
    constant: Option<Vec<i32>>,
    /// Whether it is bits by bits, whose sums are final as they leave the kernel.
    is_binary: bool,
    epilogue_bytes: usize,
}

struct Scratch<'a> {
    stacks: [&'a mut [u32]; 2],
    pixel_terms: &'a mut [i32],
    row_terms: &'a mut [i32],
    column_terms: &'a mut [i32],
    totals: &'a mut [u8],
    kernel: &'a mut [u8],
}

/// What the tiles of a slab's passes meet.
struct Slab<'a> {
    /// The total of the passes so far: all rows of a word of columns, and then those of the next.
    totals: Disjoint<'a, u8>,
    /// Empty if all are zero.
    row_terms: &'a [i32],
    column_terms: &'a [Word],
    /// Its place among the rows of the result.
    first_row: usize,
    /// Its first rows may be the last of the slab before it.
    repeated_rows: usize,
    epilogue: &'a BoundEpilogue<'a>,
}

impl PlaneGemm {
    pub fn new(
        cpu: Cpu,
        product: &Product,
        constant: Option<&[u8]>,
        epilogue_bytes: usize,
    ) -> Result<Self, Fault> {
        let Decomposition { stacks: [left, right], passes, singles, constant: offset, padding } =
            Decomposition::new(product.dtypes(), product.dims.fill);
        let transposed = match product.kind {
            ProductKind::Matmul { transposed } => transposed,
            _ => [false; 2],
        };
        // A transposed factor cannot be cut between its rows.
        let slab_bytes = if transposed[0] { usize::MAX } else { SLAB_BYTES * cpu.threads() };
        let (images, slab_images, dims) = cut(&product.dims, slab_bytes);
        let (channels, [x, w]) = (dims.in_channels, product.dtypes());
        let weights = Factor::Right { taps: dims.taps(), columns: dims.out_channels };
        let clear: i32 = singles[0].iter().map(|&(_, coefficient)| coefficient).sum();
        let magnitude = |pass: &Pass| {
            u64::from(pass.coefficient.unsigned_abs()) * left[pass.stacks[0]].len() as u64
        };
        let reach: u64 = passes[..passes.len() - 1].iter().map(magnitude).sum();
        let mut gemm = Self {
            cpu,
            images,
            slab_images,
            dims,
            factors: [
                Stacks::new(
                    x,
                    Factor::Left { rows: dims.input_rows() },
                    channels,
                    transposed[0],
                    left,
                ),
                Stacks::new(w, weights, channels, transposed[1], right),
            ],
            passes: Vec::new(),
            kernels: Vec::new(),
            singles,
            pixel_start: (clear - padding) * channels as i32,
            column_start: (offset + padding) * dims.depth() as i32,
            total_bytes: if reach * dims.depth() as u64 <= i16::MAX as u64 { 2 } else { 4 },
            constant: None,
            is_binary: [x, w] == [DType::Bit; 2],
            epilogue_bytes,
        };

        let mut stacks =
            Buffer::zeroed(constant.map_or(0, |_| 4 * gemm.factors[1].buffer_words()))?;
        let stacks = cast_slice_mut(&mut stacks);
        if let Some(weights) = constant {
            let mut terms = vec![0; gemm.column_words() * WORD_BITS];
            gemm.split_weights(cpu.with_threads(1), weights, stacks, &mut terms);
            gemm.constant = Some(terms);
        }
        for pass in passes {
            let key = |pass: &Pass| (pass.stacks[1], pass.fill);
            let known = gemm.passes.iter().find(|(other, _)| key(other) == key(&pass));
            let place = known.map_or(gemm.kernels.len(), |&(_, place)| place);
            if place == gemm.kernels.len() {
                let (stack, fill) = key(&pass);
                let in_channels = channels * gemm.factors[1].planes(stack);
                let constant = constant.map(|weights| gemm.factors[1].get(stack, weights, stacks));
                let sink_bytes = Carver::measure(|carver| gemm.sink_scratch(carver));
                let dims = ConvDims { in_channels, fill, ..dims };
                gemm.kernels.push(binary::kernel(cpu, &dims, constant, sink_bytes)?);
            }
            gemm.passes.push((pass, place));
        }
        Ok(gemm)
    }

    pub fn scratch_bytes(&self) -> usize {
        Carver::measure(|carver| self.scratch(carver))
    }

    fn column_words(&self) -> usize {
        self.dims.out_channels.div_ceil(WORD_BITS)
    }

    fn scratch<'a>(&self, carver: &mut Carver<'a>) -> Scratch<'a> {
        let only_if = |is_needed: bool, len: usize| if is_needed { len } else { 0 };
        let (has_row_terms, is_variable) = (!self.singles[0].is_empty(), self.constant.is_none());
        let (rows, words) = (self.dims.output_rows(), self.column_words());
        let kernel_bytes = self.kernels.iter().map(|kernel| kernel.scratch_bytes()).max();
        Scratch {
            stacks: [
                carver.take(self.factors[0].buffer_words()),
                carver.take(only_if(is_variable, self.factors[1].buffer_words())),
            ],
            pixel_terms: carver.take(only_if(has_row_terms, self.dims.input_rows())),
            row_terms: carver.take(only_if(has_row_terms, rows)),
            column_terms: carver.take(only_if(is_variable, words * WORD_BITS)),
            totals: carver.take(only_if(
                self.passes.len() > 1,
                rows.saturating_mul(words * WORD_BITS * self.total_bytes),
            )),
            kernel: carver.take(kernel_bytes.unwrap_or(0)),
        }
    }

    fn sink_scratch<'a>(&self, carver: &mut Carver<'a>) -> (&'a mut [TileRow], &'a mut [u8]) {
        let rows = if self.is_binary { 0 } else { FINISHED_ROWS };
        (carver.take(rows), carver.take(self.epilogue_bytes))
    }

    fn split_weights(&self, cpu: Cpu, codes: &[u8], stacks: &mut [u32], column_terms: &mut [i32]) {
        self.factors[1].split(cpu, codes, stacks);
        column_terms.fill(self.column_start);
        for &(stack, coefficient) in &self.singles[1] {
            let bits = self.factors[1].get(stack, codes, stacks);
            terms::add_columns(cpu, bits, coefficient, column_terms);
        }
    }

    fn split_input(&self, codes: &[u8], stacks: &mut [u32], pixels: &mut [i32], rows: &mut [i32]) {
        self.factors[0].split(self.cpu, codes, stacks);
        pixels.fill(self.pixel_start);
        for &(stack, coefficient) in &self.singles[0] {
            let bits = self.factors[0].get(stack, codes, stacks);
            // A set bit takes 2 from the sum of the signs.
            terms::add_pixels(self.cpu, bits, -2 * coefficient, pixels);
        }
        terms::sum_windows(self.cpu, &self.dims, pixels, rows);
    }

    /// # Safety
    /// No other call hands the epilogue this product's rows, which start at `first_row`.
    pub unsafe fn run(
        &self,
        [x, w]: [&[u8]; 2],
        first_row: usize,
        epilogue: &BoundEpilogue,
        scratch: &mut [u8],
    ) {
        let Scratch { stacks: [left, right], pixel_terms, row_terms, column_terms, totals, kernel } =
            self.scratch(&mut Carver::new(scratch));
        let column_terms = self.constant.as_deref().unwrap_or_else(|| {
            self.split_weights(self.cpu, w, right, column_terms);
            column_terms
        });
        let image_rows = self.dims.output_rows() / self.slab_images;
        for done in (0..self.images).step_by(self.slab_images) {
            let first = done.min(self.images - self.slab_images);
            let image_bytes = x.len() / self.images;
            let is_whole = self.slab_images == self.images;
            let x = if is_whole {
                x
            } else {
                &x[first * image_bytes..][..self.slab_images * image_bytes]
            };
            self.split_input(x, left, pixel_terms, row_terms);
            let slab = Slab {
                totals: Disjoint::new(totals),
                row_terms,
                column_terms: cast_slice(column_terms),
                first_row: first_row + first * image_rows,
                repeated_rows: (done - first) * image_rows,
                epilogue,
            };
            for (turn, &(Pass { stacks, .. }, place)) in self.passes.iter().enumerate() {
                let x = self.factors[0].get(stacks[0], x, left);
                let is_constant = self.constant.is_some();
                let w = if is_constant { &[] } else { self.factors[1].get(stacks[1], w, right) };
                let sink: &TileSink = &|rows, columns, sums, scratch| {
                    // SAFETY: a pass hands out each tile once, and the caller vouches for the rows.
                    unsafe { self.take(&slab, turn, [rows, columns], sums, scratch) }
                };
                self.kernels[place].run(x, w, kernel, sink, self.ahead(&slab, turn));
            }
        }
    }

    /// The memory that the tiles of a pass will go to.
    fn ahead(&self, slab: &Slab, turn: usize) -> Option<RowsAhead> {
        let ahead = slab.epilogue.rows_ahead().filter(|_| turn + 1 == self.passes.len())?;
        Some(ahead.at(slab.first_row, 0))
    }

    /// # Safety
    /// The tiles of one pass are disjoint, and nothing else hands the epilogue these rows.
    unsafe fn take(
        &self,
        slab: &Slab,
        turn: usize,
        [rows, columns]: [Range<usize>; 2],
        sums: Sums,
        scratch: &mut [u8],
    ) {
        let repeated = slab.repeated_rows.saturating_sub(rows.start).min(rows.len());
        let (rows, skipped) = (rows.start + repeated..rows.end, repeated * NC);
        if rows.is_empty() {
            return;
        }
        let sums = match sums {
            Sums::F32(sums) => Sums::F32(&sums[skipped..]),
            Sums::I32(sums) => Sums::I32(&mut sums[skipped..]),
        };
        // SAFETY: the caller's promise.
        unsafe {
            match sums {
                _ if self.is_binary => {
                    let rows = slab.first_row + rows.start..slab.first_row + rows.end;
                    slab.epilogue.tile(rows, columns, sums, NC, scratch);
                }
                Sums::F32(sums) if self.total_bytes == 2 => {
                    self.combine::<_, i16>(slab, turn, [rows, columns], sums, scratch)
                }
                Sums::I32(sums) if self.total_bytes == 2 => {
                    self.combine::<_, i16>(slab, turn, [rows, columns], sums, scratch)
                }
                Sums::F32(sums) => {
                    self.combine::<_, i32>(slab, turn, [rows, columns], sums, scratch)
                }
                Sums::I32(sums) => {
                    self.combine::<_, i32>(slab, turn, [rows, columns], sums, scratch)
                }
            }
        }
    }

    /// # Safety
    /// As for [`Self::take`].
    unsafe fn combine<T: Sum, U: Total>(
        &self,
        slab: &Slab,
        turn: usize,
        [rows, columns]: [Range<usize>; 2],
        sums: &[T],
        scratch: &mut [u8],
    ) {
        let words = columns.start / WORD_BITS..columns.end.div_ceil(WORD_BITS);
        let strip = |first_row: usize, word: usize| Strip {
            cpu: self.cpu,
            sums: &sums[(first_row - rows.start) * NC + (word - words.start) * WORD_BITS..],
            coefficient: self.passes[turn].0.coefficient,
            is_first: turn == 0,
        };
        let totals = |rows: &Range<usize>, word: usize| {
            let start = |row| (word * self.dims.output_rows() + row) * size_of::<[U; WORD_BITS]>();
            // SAFETY: these rows and this word are part of the tile.
            let bytes = unsafe { slab.totals.part(start(rows.start)..start(rows.end)) };
            cast_slice_mut::<u8, U>(bytes).as_chunks_mut().0
        };
        if turn + 1 < self.passes.len() {
            return words
                .clone()
                .for_each(|word| strip(rows.start, word).accumulate(totals(&rows, word)));
        }
        let (finished, scratch) = self.sink_scratch(&mut Carver::new(scratch));
        for first in rows.clone().step_by(FINISHED_ROWS) {
            let rows = first..rows.end.min(first + FINISHED_ROWS);
            let finished = &mut finished[..rows.len()];
            for (place, word) in words.clone().enumerate() {
                let totals = if turn == 0 { &[][..] } else { totals(&rows, word) };
                let terms = (slab.row_terms.get(first..).unwrap_or(&[]), slab.column_terms[word]);
                strip(first, word).finish(totals, terms, (finished, place));
            }
            let rows = slab.first_row + rows.start..slab.first_row + rows.end;
            let sums = Sums::I32(cast_slice_mut(finished));
            // SAFETY: the caller's promise.
            unsafe { slab.epilogue.tile(rows, columns.clone(), sums, NC, scratch) };
        }
    }
}

/// The images of a product, those of each of its equal slabs, and a slab's sizes.
fn cut(dims: &ConvDims, slab_bytes: usize) -> (usize, usize, ConvDims) {
    let images = if dims.is_pointwise() { dims.output_rows() } else { dims.batch };
    let image_bytes = (dims.output_rows() / images * dims.out_channels).saturating_mul(4);
    let slab_images = images.div_ceil(images.div_ceil((slab_bytes / image_bytes).max(1)));
    let slab = if dims.is_pointwise() {
        // One long line is quicker to walk than many short ones.
        let line = [1, 1, slab_images];
        ConvDims { batch: 1, input: line, output: line, axes: [Axis::UNIT; 3], ..*dims }
    } else {
        ConvDims { batch: slab_images, ..*dims }
    };
    (images, slab_images, slab)
}
