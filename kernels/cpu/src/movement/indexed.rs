//! Gathering slices of a table by index, and adding slices into one.

use alloc::boxed::Box;

use bitgrad_ir::{DType, Op, Type};
use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::clear_spare_bits;
use super::transfer::View;
use crate::elements::{self, Run, Shared, row_pitch};
use crate::parallel::TASK_ELEMENTS;
use crate::routine::{Choice, Request, Routine};
use crate::{Cpu, Fault};

pub(super) fn choose(request: &Request) -> Choice {
    let (operand, result) = (request.operands[0], request.results[0]);
    let (axis, batch, table, adds) = match *request.op {
        Op::Gather { axis, batch } => (axis, batch, operand, false),
        Op::ScatterAdd { axis, batch, .. }
            if result.dtype != DType::F64 || cfg!(feature = "std") =>
        {
            (axis, batch, result, true)
        }
        _ => return Ok(None),
    };
    let (slice, size) = (View::of(&table).steps[axis], table.shape[axis]);
    let is_last = axis + 1 == table.shape.rank();
    Ok(Some(Box::new(Indexed {
        cpu: request.cpu,
        adds,
        adds_in_f64: result.dtype == DType::F32 && request.op.has_long_sums(request.operands),
        result,
        picks_bits: is_last && table.is_packed(),
        slabs: table.shape[..axis].iter().product(),
        slabs_per_batch: table.shape[batch..axis].iter().product(),
        slab: if is_last { row_pitch(&table) } else { size * slice },
        size,
        slice,
        picks: request.operands[1].shape[batch..].iter().product(),
    })))
}

/// The table is a stack of slabs of `size` slices. Lengths are in elements, spare bits included.
struct Indexed {
    cpu: Cpu,
    adds: bool,
    adds_in_f64: bool,
    result: Type,
    /// Whether a slice is one packed element, so that the result's rows are packed anew.
    picks_bits: bool,
    slabs: usize,
    slabs_per_batch: usize,
    slab: usize,
    size: usize,
    slice: usize,
    /// The indices for each slab.
    picks: usize,
}

impl Indexed {
    /// Where the table has the slice that the other value has at this position.
    fn locate(&self, indices: &[i32], position: usize) -> usize {
        let (slab, pick) = (position / self.picks, position % self.picks);
        let index = indices[slab / self.slabs_per_batch * self.picks + pick];
        slab * self.slab + index as usize * self.slice
    }

    /// # Safety
    /// The buffers fit their types, and every index is in range.
    unsafe fn gather(&self, table: &[u8], indices: &[i32], result: &mut [u8]) {
        clear_spare_bits(&self.result, result);
        let (source, target) = (Shared::reading(table), Shared::writing(result));
        let (columns, pitch) = (self.result.shape.columns(), row_pitch(&self.result));
        let (count, per_task) = (self.slabs * self.picks, TASK_ELEMENTS.div_ceil(self.slice));
        let cpu = if self.picks_bits { self.cpu.with_threads(1) } else { self.cpu };
        cpu.for_elements(count * self.slice).for_each(
            count.div_ceil(per_task),
            &mut [],
            &|task, _| {
                for position in task * per_task..count.min((task + 1) * per_task) {
                    let first = match self.picks_bits {
                        true => position / columns * pitch + position % columns,
                        false => position * self.slice,
                    };
                    let from = Run::dense(source.start(), self.locate(indices, position));
                    let to = Run::dense(target.start(), first);
                    // SAFETY: both slices exist, and on several threads packed ones are whole words.
                    unsafe { elements::copy(self.result.dtype.bits(), from, to, self.slice) };
                }
            },
        );
    }

    fn scatter<T: Pod>(
        &self,
        updates: &[u8],
        indices: &[i32],
        table: &mut [u8],
        add: impl Fn(T, T) -> T,
    ) {
        table.fill(0);
        let table: &mut [T] = cast_slice_mut(table);
        for (position, update) in cast_slice::<_, T>(updates).chunks_exact(self.slice).enumerate() {
            let sums = &mut table[self.locate(indices, position)..];
            sums.iter_mut().zip(update).for_each(|(sum, &term)| *sum = add(*sum, term));
        }
    }

    /// The bytes of `f64` sums for as many slices as one slab's indices can name.
    fn sum_bytes(&self) -> usize {
        self.size.min(self.picks).saturating_mul(self.slice).saturating_mul(size_of::<f64>())
    }

    /// Only the slices that are named get sums, so a large embedding table is not doubled.
    fn scatter_in_f64(
        &self,
        updates: &[f32],
        indices: &[i32],
        table: &mut [f32],
        scratch: &mut [u8],
    ) {
        const UNUSED: u32 = u32::MAX;
        let Self { slice, picks, .. } = *self;
        let (sums, places) = scratch.split_at_mut(self.sum_bytes());
        let (sums, places): (&mut [f64], &mut [u32]) =
            (cast_slice_mut(sums), cast_slice_mut(places));
        table.fill(0.0);
        for slab in 0..self.slabs {
            sums.fill(0.0);
            places.fill(UNUSED);
            let mut used = 0;
            let own = &indices[slab / self.slabs_per_batch * picks..][..picks];
            for (pick, &index) in own.iter().enumerate() {
                let place = &mut places[index as usize];
                if *place == UNUSED {
                    (*place, used) = (used, used + 1);
                }
                let update = &updates[(slab * picks + pick) * slice..][..slice];
                let sums = sums[*place as usize * slice..].iter_mut();
                sums.zip(update).for_each(|(sum, &term)| *sum += f64::from(term));
            }
            for (index, &place) in places.iter().enumerate().filter(|(_, place)| **place != UNUSED)
            {
                let totals = table[slab * self.slab + index * slice..][..slice].iter_mut();
                totals
                    .zip(&sums[place as usize * slice..])
                    .for_each(|(total, &sum)| *total = sum as f32);
            }
        }
    }
}

impl Routine for Indexed {
    fn name(&self) -> &'static str {
        "portable indexed"
    }

    fn scratch_bytes(&self) -> usize {
        if self.adds_in_f64 {
            self.sum_bytes().saturating_add(self.size * size_of::<u32>())
        } else {
            0
        }
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let (indices, size): (&[i32], _) = (cast_slice(operands[1]), self.size);
        let is_outside = |index: &&i32| !usize::try_from(**index).is_ok_and(|index| index < size);
        if let Some(&index) = indices.iter().find(is_outside) {
            return Err(Fault::IndexOutOfRange { index, size });
        }
        match (self.adds, self.result.dtype) {
            _ if self.adds_in_f64 => self.scatter_in_f64(
                cast_slice(operands[0]),
                indices,
                cast_slice_mut(results[0]),
                scratch,
            ),
            (true, DType::F32) => self.scatter(operands[0], indices, results[0], |a: f32, b| a + b),
            #[cfg(feature = "std")]
            (true, DType::F64) => self.scatter(operands[0], indices, results[0], |a: f64, b| a + b),
            (true, _) => self.scatter(operands[0], indices, results[0], i32::wrapping_add),
            // SAFETY: the caller checked the buffers, and the indices were checked above.
            (false, _) => unsafe { self.gather(operands[0], indices, results[0]) },
        }
        Ok(())
    }
}
