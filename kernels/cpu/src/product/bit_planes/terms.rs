//! The parts of a sum that depend only on its row, or only on its column.

use bitgrad_ir::{AxisMap, ConvDims, WORD_BITS};

use super::task_rows;
use crate::Cpu;
use crate::product::binary::sum_columns;
use crate::product::tasks::unravel;
use crate::product::vectorized;

/// Adds to each column's term the sum of its signs, times `coefficient`.
pub(super) fn add_columns(cpu: Cpu, bits: &[u32], coefficient: i32, terms: &mut [i32]) {
    let words = terms.len() / WORD_BITS;
    vectorized(
        cpu,
        #[inline(always)]
        || {
            for (word, terms) in terms.chunks_exact_mut(WORD_BITS).enumerate() {
                let sums = sum_columns(bits.len() / words, |row| bits[row * words + word]);
                for (term, sum) in terms.iter_mut().zip(sums) {
                    *term += coefficient * sum as i32;
                }
            }
        },
    );
}

/// Adds to each pixel's term the number of its set bits, times `coefficient`.
pub(super) fn add_pixels(cpu: Cpu, bits: &[u32], coefficient: i32, terms: &mut [i32]) {
    let words = bits.len() / terms.len();
    cpu.for_chunks(terms, task_rows(words * WORD_BITS), &|start, terms| {
        #[inline(always)]
        fn add(bits: &[u32], words: usize, coefficient: i32, terms: &mut [i32]) {
            for (term, pixel) in terms.iter_mut().zip(bits.chunks_exact(words)) {
                let count = pixel.iter().map(|word| word.count_ones()).sum::<u32>();
                *term += coefficient * count.cast_signed();
            }
        }
        let bits = &bits[start * words..];
        vectorized(
            cpu,
            #[inline(always)]
            // Short pixels are counted many to a vector, if their length is a constant.
            || match words {
                1 => add(bits, 1, coefficient, terms),
                2 => add(bits, 2, coefficient, terms),
                4 => add(bits, 4, coefficient, terms),
                _ => add(bits, words, coefficient, terms),
            },
        );
    });
}

/// Each output's term is the sum of those of the pixels in its window. Padding adds nothing.
pub(super) fn sum_windows(cpu: Cpu, dims: &ConvDims, pixels: &[i32], terms: &mut [i32]) {
    let [outer, middle, inner] = dims.maps();
    let lines = task_rows(inner.output * dims.taps());
    cpu.for_chunks(terms, lines * inner.output, &|start, terms| {
        terms.fill(0);
        for tap_x in 0..inner.taps {
            let along = AxisMap { taps: 1, origin: inner.position(0, tap_x), ..inner };
            let outputs = along.interior(0..inner.output);
            if outputs.is_empty() {
                continue;
            }
            let first = along.position(outputs.start, 0).cast_unsigned();
            for (line, terms) in (start / inner.output..).zip(terms.chunks_mut(inner.output)) {
                let [image, z, y] = unravel(line, [dims.batch, outer.output, middle.output]);
                for tap_z in outer.taps_inside(z).0 {
                    let plane = image * outer.input + outer.position(z, tap_z).cast_unsigned();
                    for tap_y in middle.taps_inside(y).0 {
                        let line = plane * middle.input + middle.position(y, tap_y).cast_unsigned();
                        let pixels = &pixels[line * inner.input + first..];
                        add_strided(pixels, inner.stride, &mut terms[outputs.clone()]);
                    }
                }
            }
        }
    });
}

#[inline]
fn add_strided(pixels: &[i32], stride: usize, terms: &mut [i32]) {
    if stride == 1 {
        terms.iter_mut().zip(pixels).for_each(|(term, pixel)| *term += pixel);
    } else {
        terms
            .iter_mut()
            .zip(pixels.iter().step_by(stride))
            .for_each(|(term, pixel)| *term += pixel);
    }
}
