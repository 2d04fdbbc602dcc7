//! Sums and maxima along a run of axes.
//!
//! The operand is a stack of slabs of `length` rows by `inner` columns. Long slabs are cut into
//! bands, and short rows are laid end to end to fill the vectors. Neither depends on the stack.

mod combine;

use alloc::boxed::Box;
use core::ops::Range;

use bitgrad_ir::{DType, Op, Reduction};
use bytemuck::{bytes_of, cast_slice, cast_slice_mut};

#[cfg(feature = "std")]
use self::combine::Maximum;
use self::combine::{Combine, FirstMaximum, Sum};
use crate::parallel::{Disjoint, TASK_ELEMENTS};
use crate::routine::{Choice, Request, Routine};
use crate::simd::{Lanes, Vectorized, name_on};
use crate::{Cpu, Fault};

/// The most columns that are combined at once.
const PART: usize = 256;

/// Rows are laid end to end up to this length.
const LINE: usize = 64;

pub(crate) fn choose(request: &Request) -> Choice {
    let Op::Reduce { kind, start, end } = *request.op else { return Ok(None) };
    let x = request.operands[0];
    let (length, inner): (usize, usize) =
        (x.shape[start..end].iter().product(), x.shape[end..].iter().product());
    if x.dtype == DType::F64 && !cfg!(feature = "std") || u32::try_from(length * inner).is_err() {
        return Ok(None);
    }
    let slabs = x.shape[..start].iter().product();
    Ok(Some(Box::new(Reduce::new(request.cpu, kind, x.dtype, [slabs, length, inner]))))
}

/// Sums rows of `f32` as the op does, on the calling thread.
#[cfg(feature = "std")]
pub(crate) struct RowSum(Reduce);

#[cfg(feature = "std")]
impl RowSum {
    /// For rows that are not cut into bands.
    pub fn new(cpu: Cpu, length: usize) -> Self {
        let reduce = Reduce::new(cpu, Reduction::Sum, DType::F32, [1, length, 1]);
        assert_eq!(reduce.bands, 1);
        Self(reduce)
    }

    /// Fills `sums` from the first rows.
    pub fn run(&self, rows: &[f32], sums: &mut [f32]) {
        self.0.cpu.vectorized(Rows { reduce: &self.0, rows, sums });
    }
}

#[cfg(feature = "std")]
struct Rows<'a> {
    reduce: &'a Reduce,
    rows: &'a [f32],
    sums: &'a mut [f32],
}

#[cfg(feature = "std")]
impl Vectorized for Rows<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let (Self { reduce, rows, sums }, totals) = (self, &mut [0.0; PART]);
        for (sum, slab) in sums.iter_mut().zip(rows.chunks_exact(reduce.length)) {
            Band::<Sum<f32>> { reduce, slab, rows: 0..slab.len(), columns: 0..1, totals }
                .run::<V>();
            *sum = Sum::<f32>::value(totals[0], slab);
        }
    }
}

struct Reduce {
    cpu: Cpu,
    kind: Reduction,
    dtype: DType,
    slabs: usize,
    length: usize,
    inner: usize,
    fold: usize,
    band_rows: usize,
    bands: usize,
}

/// Combines some columns of some rows of a slab, and leaves the answers in the first `totals`.
struct Band<'a, C: Combine> {
    reduce: &'a Reduce,
    slab: &'a [C::Element],
    rows: Range<usize>,
    columns: Range<usize>,
    totals: &'a mut [C::Total; PART],
}

impl<C: Combine> Vectorized for Band<'_, C> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let (&Reduce { inner, fold, .. }, width) = (self.reduce, self.columns.len());
        if cfg!(feature = "std") && fold == LINE {
            self.totals[0] = C::of_line(&self.slab[self.rows.clone()], self.rows.start as u32);
            return;
        }
        let totals = &mut self.totals[..fold * width];
        totals.fill(C::START);
        let end = self.rows.end * inner;
        let mut start = self.rows.start * inner + self.columns.start;
        while start < end {
            for (lane, (total, &x)) in totals.iter_mut().zip(&self.slab[start..end]).enumerate() {
                *total = C::merge(*total, C::of(x, (start as u32).wrapping_add(lane as u32)));
            }
            start += fold * inner;
        }
        let mut rows = fold;
        while rows > 1 {
            let (kept, merged) = totals[..rows * width].split_at_mut(rows.div_ceil(2) * width);
            kept.iter_mut()
                .zip(merged)
                .for_each(|(total, other)| *total = C::merge(*total, *other));
            rows = rows.div_ceil(2);
        }
    }
}

impl Reduce {
    fn new(cpu: Cpu, kind: Reduction, dtype: DType, [slabs, length, inner]: [usize; 3]) -> Self {
        let band_rows = (4 * TASK_ELEMENTS / inner).max(256).max(length.div_ceil(64)).min(length);
        let (fold, bands) = ((LINE / inner).min(length / 4).max(1), length.div_ceil(band_rows));
        Self { cpu, kind, dtype, slabs, length, inner, fold, band_rows, bands }
    }

    fn run_as<C: Combine>(&self, x: &[u8], result: &mut [u8], scratch: &mut [u8]) {
        let Self { cpu, slabs, length, inner, band_rows, bands, .. } = *self;
        let x: &[C::Element] = cast_slice(x);
        let slab = |index: usize| &x[index * length * inner..][..length * inner];
        let is_position = self.kind == Reduction::ArgMax;
        let size = if is_position { size_of::<u32>() } else { size_of::<C::Element>() };
        let finish = |index: usize, total, answer: &mut [u8]| match is_position {
            true => answer.copy_from_slice(bytes_of(&(C::offset(total) / inner as u32))),
            false => answer.copy_from_slice(bytes_of(&C::value(total, slab(index)))),
        };
        let partials: &mut [C::Total] =
            if bands > 1 { &mut cast_slice_mut(scratch)[..slabs * bands * inner] } else { &mut [] };
        let (shared_partials, shared_result) = (Disjoint::new(partials), Disjoint::new(result));
        let parts = inner.div_ceil(PART);
        let task_slabs = TASK_ELEMENTS.div_ceil(band_rows * inner.min(PART));
        let tasks = slabs.div_ceil(task_slabs) * bands * parts;
        cpu.for_elements(x.len()).for_each(tasks, &mut [], &|task, _| {
            let (first, band, part) =
                (task / parts / bands * task_slabs, task / parts % bands, task % parts);
            let rows = band * band_rows..length.min((band + 1) * band_rows);
            let columns = part * PART..inner.min((part + 1) * PART);
            let totals = &mut [C::START; PART];
            for index in first..slabs.min(first + task_slabs) {
                let start = (index * bands + band) * inner;
                let own = start + columns.start..start + columns.end;
                let (slab, rows, columns) = (slab(index), rows.clone(), columns.clone());
                cpu.vectorized(Band::<C> { reduce: self, slab, rows, columns, totals });
                if bands > 1 {
                    // SAFETY: no other task has these columns of this band of this slab.
                    unsafe { shared_partials.part(own.clone()) }
                        .copy_from_slice(&totals[..own.len()]);
                } else {
                    // SAFETY: no other task has these columns of this slab.
                    let answers = unsafe { shared_result.part(own.start * size..own.end * size) };
                    for (answer, &total) in answers.chunks_exact_mut(size).zip(&*totals) {
                        finish(index, total, answer);
                    }
                }
            }
        });
        let stacks =
            partials.chunks_exact(bands * inner).zip(result.chunks_exact_mut(inner * size));
        for (index, (partials, answers)) in stacks.enumerate() {
            for (column, answer) in answers.chunks_exact_mut(size).enumerate() {
                let terms = partials[column..].iter().step_by(inner);
                finish(index, terms.copied().fold(C::START, C::merge), answer);
            }
        }
    }
}

impl Routine for Reduce {
    fn name(&self) -> &'static str {
        name_on!(self.cpu, "reduce")
    }

    fn scratch_bytes(&self) -> usize {
        let total = if self.dtype == DType::F64 { size_of::<i128>() } else { size_of::<f64>() };
        if self.bands > 1 { self.slabs * self.bands * self.inner * total } else { 0 }
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let run = match (self.kind, self.dtype) {
            #[cfg(feature = "std")]
            (Reduction::Max, DType::F32) if matches!(self.fold, 1 | LINE) => {
                Self::run_as::<Maximum<f32>>
            }
            #[cfg(feature = "std")]
            (Reduction::Max, DType::F64) if matches!(self.fold, 1 | LINE) => {
                Self::run_as::<Maximum<f64>>
            }
            #[cfg(feature = "std")]
            (Reduction::Sum, DType::F64) => Self::run_as::<Sum<f64>>,
            #[cfg(feature = "std")]
            (_, DType::F64) => Self::run_as::<FirstMaximum<f64>>,
            (Reduction::Sum, DType::F32) => Self::run_as::<Sum<f32>>,
            (Reduction::Sum, _) => Self::run_as::<Sum<i32>>,
            (_, DType::F32) => Self::run_as::<FirstMaximum<f32>>,
            _ => Self::run_as::<FirstMaximum<i32>>,
        };
        run(self, operands[0], results[0], scratch);
        Ok(())
    }
}
