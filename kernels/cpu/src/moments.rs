//! The mean and the deviation of each row, in one pass.
//!
//! Sums and squares are taken around the row's first element, in `f64`. No element lies more than
//! `sqrt(n)` deviations from the mean, so at most `log2(n)` of the 29 spare bits cancel. Rows of `f64`
//! have none to spare, and go through a second time, around the mean.

use alloc::boxed::Box;

use bitgrad_ir::{DType, Op};
use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::parallel::TASK_ELEMENTS;
use crate::routine::{Choice, Request, Routine};
use crate::scalar::math::sqrt;
use crate::simd::{LANES, Lanes, Vectorized, name_on};
use crate::{Cpu, Fault};

pub(crate) fn choose(request: &Request) -> Choice {
    let Op::Moments = request.op else { return Ok(None) };
    let (cpu, x) = (request.cpu, request.operands[0]);
    let length = x.shape.columns();
    Ok(match x.dtype {
        DType::F32 => Some(Box::new(Moments { cpu, length, passes: 1, narrow: |x| x as f32 })),
        #[cfg(feature = "std")]
        DType::F64 => Some(Box::new(Moments { cpu, length, passes: 2, narrow: |x| x })),
        _ => None,
    })
}

struct Moments<N> {
    cpu: Cpu,
    length: usize,
    passes: usize,
    /// From `f64` to the type of the elements.
    narrow: N,
}

impl<T: Pod + Send + Sync + Into<f64>, N: Fn(f64) -> T + Send + Sync> Routine for Moments<N> {
    fn name(&self) -> &'static str {
        name_on!(self.cpu, "moments")
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        _: &mut [u8],
    ) -> Result<(), Fault> {
        let [x, epsilon]: [&[T]; 2] = [cast_slice(operands[0]), cast_slice(operands[1])];
        let (cpu, task_rows) =
            (self.cpu.for_elements(x.len()), TASK_ELEMENTS.div_ceil(self.length));
        cpu.for_chunks(cast_slice_mut(results[0]), task_rows, &|first, results| {
            let (rows, epsilon) = (&x[first * self.length..], epsilon[0].into());
            cpu.vectorized(Rows { moments: self, rows, epsilon, results });
        });
        Ok(())
    }
}

struct Rows<'a, T, N> {
    moments: &'a Moments<N>,
    rows: &'a [T],
    epsilon: f64,
    results: &'a mut [[T; 2]],
}

impl<T: Pod + Into<f64>, N: Fn(f64) -> T> Vectorized for Rows<'_, T, N> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Moments { length, passes, narrow, .. } = self.moments;
        for (result, row) in self.results.iter_mut().zip(self.rows.chunks_exact(*length)) {
            let (mut mean, mut variance): (f64, f64) = (row[0].into(), 0.0);
            for _ in 0..*passes {
                // Taking an infinity from itself would hide the mean.
                let centre = if mean.is_finite() { mean } else { 0.0 };
                let [sum, squares] = sums_around(centre, row);
                let offset = sum / *length as f64;
                (mean, variance) = (centre + offset, squares / *length as f64 - offset * offset);
            }
            let variance = if variance < 0.0 { 0.0 } else { variance };
            *result = [narrow(mean), narrow(sqrt(variance + self.epsilon))];
        }
    }
}

/// The sum of the distances from `centre`, and that of their squares.
#[inline(always)]
fn sums_around<T: Pod + Into<f64>>(centre: f64, row: &[T]) -> [f64; 2] {
    let (lines, rest) = row.as_chunks::<LANES>();
    let [mut sums, mut squares] = [[0.0; LANES]; 2];
    for line in lines {
        let line = *line;
        for lane in 0..LANES {
            let distance = line[lane].into() - centre;
            sums[lane] += distance;
            squares[lane] += distance * distance;
        }
    }
    let [mut sum, mut square] = [total(sums), total(squares)];
    for &x in rest {
        let distance = x.into() - centre;
        (sum, square) = (sum + distance, square + distance * distance);
    }
    [sum, square]
}

#[inline(always)]
fn total(lanes: [f64; LANES]) -> f64 {
    let mut eight = [0.0; 8];
    for lane in 0..8 {
        eight[lane] = (lanes[lane] + lanes[lane + 8]) + (lanes[lane + 16] + lanes[lane + 24]);
    }
    let [a, b, c, d, e, f, g, h] = eight;
    ((a + e) + (c + g)) + ((b + f) + (d + h))
}
