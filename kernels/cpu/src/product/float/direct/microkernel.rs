//! Sums neighbouring windows of one line, which read the input where it lies.

use core::arch::x86_64::{__m256, __m512};
use core::ops::Range;

use super::super::microkernel::Vector;
use crate::prefetch::prefetch_near;

/// Neighbouring pixels whose windows have the same taps in the padding.
pub(super) struct Run<'a> {
    /// What each term reads for the first pixel. A spare one follows the last.
    pub terms: &'a [*const f32],
    /// The floats from what a term reads for one pixel to what it reads for the next.
    pub pixel_step: usize,
    pub pixels: usize,
    /// A multiple of the lanes. The weights have a row of them for each term, and the sums for each
    /// pixel.
    pub columns: usize,
    pub weights: *const f32,
    pub sums: *mut f32,
    /// Like the sums, the memory that their epilogue will touch. It need not exist.
    pub ahead: *const f32,
}

/// # Safety
/// The processor has the instruction set, and all that the run names can be read or written. A
/// depthwise term reads a float for each column, and any other a single one.
pub(super) type Microkernel = unsafe fn(&Run);

#[target_feature(enable = "avx2,fma")]
pub(super) unsafe fn avx2<const IS_DEPTHWISE: bool>(run: &Run) {
    // SAFETY: the caller keeps the same contract.
    unsafe { multiply::<__m256, 2, IS_DEPTHWISE>(run) }
}

#[target_feature(enable = "avx512f")]
pub(super) unsafe fn avx512<const IS_DEPTHWISE: bool>(run: &Run) {
    // SAFETY: the caller keeps the same contract.
    unsafe { multiply::<__m512, 4, IS_DEPTHWISE>(run) }
}

/// Wide tiles take what columns they can, and tiles of one vector the rest.
///
/// # Safety
/// As for a [`Microkernel`].
#[inline(always)]
unsafe fn multiply<V: Vector, const WIDEST: usize, const IS_DEPTHWISE: bool>(run: &Run) {
    let width = V::LANES * if IS_DEPTHWISE { 2 } else { WIDEST };
    let wide = run.columns / width * width;
    // SAFETY: the caller's promise.
    unsafe {
        if IS_DEPTHWISE {
            // Its sums are short, so the processor overlaps those of several tiles.
            cover::<V, 4, 2, true>(run, 0..wide);
            cover::<V, 4, 1, true>(run, wide..run.columns);
        } else {
            cover::<V, 6, WIDEST, false>(run, 0..wide);
            cover::<V, 8, 1, false>(run, wide..run.columns);
        }
    }
}

/// # Safety
/// As for a [`Microkernel`]. The columns are whole tiles.
#[inline(always)]
unsafe fn cover<V: Vector, const PIXELS: usize, const VECTORS: usize, const IS_DEPTHWISE: bool>(
    run: &Run,
    columns: Range<usize>,
) {
    if columns.is_empty() {
        return;
    }
    let mut pixel = 0;
    // SAFETY: the caller's promise.
    unsafe {
        // Where more than a third of a tile is left, the last one overlaps the one before.
        while run.pixels >= PIXELS && pixel + PIXELS / 3 < run.pixels {
            let first = pixel.min(run.pixels - PIXELS);
            tiles::<V, PIXELS, VECTORS, IS_DEPTHWISE>(run, first, &columns);
            pixel += PIXELS;
        }
        for pixel in pixel..run.pixels {
            tiles::<V, 1, VECTORS, IS_DEPTHWISE>(run, pixel, &columns);
        }
    }
}

/// Adds the terms in order, from zero, as a GEMM's microkernel does.
///
/// # Safety
/// As for [`cover`].
#[inline(always)]
unsafe fn tiles<V: Vector, const PIXELS: usize, const VECTORS: usize, const IS_DEPTHWISE: bool>(
    &Run { terms, pixel_step, columns: row_step, weights, sums, ahead, .. }: &Run,
    pixel: usize,
    columns: &Range<usize>,
) {
    let mut column = columns.start;
    // SAFETY: the caller's promise.
    unsafe {
        while column < columns.end {
            let start = pixel * row_step + column;
            let mut offsets = [0; PIXELS];
            for (p, offset) in offsets.iter_mut().enumerate() {
                *offset = (pixel + p) * pixel_step + if IS_DEPTHWISE { column } else { 0 };
                prefetch_near(ahead.wrapping_add(start + p * row_step), VECTORS * V::LANES);
            }
            let mut tile = [[V::splat(0.0); VECTORS]; PIXELS];
            let (mut term, mut weights) = (*terms.get_unchecked(0), weights.add(column));
            // An address is fetched a step early, so that no load waits for another.
            for &next in terms.get_unchecked(1..) {
                let mut b = [V::splat(0.0); VECTORS];
                for (v, b) in b.iter_mut().enumerate() {
                    *b = V::load(weights.add(v * V::LANES));
                }
                for p in 0..PIXELS {
                    let from = term.add(offsets[p]);
                    for v in 0..VECTORS {
                        let a = match IS_DEPTHWISE {
                            true => V::load(from.add(v * V::LANES)),
                            false => V::splat(*from),
                        };
                        tile[p][v] = a.mul_add(b[v], tile[p][v]);
                    }
                }
                (term, weights) = (next, weights.wrapping_add(row_step));
            }
            for (p, row) in tile.into_iter().enumerate() {
                for (v, sum) in row.into_iter().enumerate() {
                    sum.store(sums.add(start + p * row_step + v * V::LANES));
                }
            }
            column += VECTORS * V::LANES;
        }
    }
}
