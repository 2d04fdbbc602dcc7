//! Sorting rows. An element and its position make one integer, so no two tie, and any sort is stable.
//!
//! A heap picks a few elements or sorts a short row, and a radix sort takes the rest. The standard
//! library's sort and select would add about 10 KB to every program that runs a model.

use alloc::boxed::Box;

use bitgrad_ir::{DType, Op};
use bytemuck::{cast_slice, cast_slice_mut};

use crate::parallel::{Disjoint, TASK_ELEMENTS};
use crate::routine::{Choice, Request, Routine};
use crate::{Cpu, Fault};

/// About how many simple passes a sort takes as long as.
const PASSES: usize = 16;

/// A radix sort pays for its tables from this length on, if at least this part of a row is kept.
const RADIX_LENGTH: usize = 64;
const RADIX_PART: usize = 32;

pub(crate) fn choose(request: &Request) -> Choice {
    let (&Op::ArgSort { descending, count }, x) = (request.op, request.operands[0]) else {
        return Ok(None);
    };
    if x.dtype == DType::F64 {
        return Ok(None);
    }
    let (rows, length) = (x.shape.rows(), x.shape.columns());
    let task_rows = (TASK_ELEMENTS / PASSES).div_ceil(length);
    let cpu = request.cpu.for_elements(x.shape.elements().saturating_mul(PASSES));
    let (cpu, is_float) = (cpu.for_tasks(rows.div_ceil(task_rows)), x.dtype.is_float());
    Ok(Some(Box::new(Sort { cpu, is_float, descending, rows, task_rows, length, count })))
}

struct Sort {
    cpu: Cpu,
    is_float: bool,
    descending: bool,
    rows: usize,
    task_rows: usize,
    length: usize,
    count: usize,
}

impl Sort {
    /// An integer that is less for an element that comes earlier. Its low half is the position.
    fn key(&self, position: usize, bits: i32) -> u64 {
        let magnitude = bits & i32::MAX;
        let rising = match self.is_float {
            false => bits,
            true if magnitude > f32::INFINITY.to_bits().cast_signed() => i32::MAX,
            true if bits < 0 => -magnitude,
            true => magnitude,
        };
        let rank = if self.descending { !rising } else { rising };
        u64::from(rank.abs_diff(i32::MIN)) << 32 | position as u64
    }

    fn uses_radix(&self) -> bool {
        self.length >= RADIX_LENGTH && self.count >= self.length / RADIX_PART
    }

    fn scratch_keys(&self) -> usize {
        if self.uses_radix() { 2 * self.length } else { self.count }
    }

    fn sort(&self, row: &[i32], scratch: &mut [u64], positions: &mut [i32]) {
        let mut keys = row.iter().enumerate().map(|(position, &bits)| self.key(position, bits));
        let (kept, spare) = scratch.split_at_mut(scratch.len().min(self.length));
        kept.iter_mut().zip(&mut keys).for_each(|(slot, key)| *slot = key);
        if self.uses_radix() {
            radix_sort(kept, spare);
        } else {
            heap_select(kept, keys);
        }
        positions.iter_mut().zip(kept).for_each(|(position, key)| *position = *key as i32);
    }
}

/// Sorts by the high half, a byte at a time. The keys change sides an even number of times.
fn radix_sort<'a>(mut keys: &'a mut [u64], mut spare: &'a mut [u64]) {
    for shift in [32, 40, 48, 56] {
        let digit = |key: u64| usize::from((key >> shift) as u8);
        let mut starts = [0u32; 256];
        keys.iter().for_each(|&key| starts[digit(key)] += 1);
        starts.iter_mut().fold(0, |start, count| start + core::mem::replace(count, start));
        for &key in &*keys {
            spare[starts[digit(key)] as usize] = key;
            starts[digit(key)] += 1;
        }
        core::mem::swap(&mut keys, &mut spare);
    }
}

/// Leaves the least of `heap` and `others` in `heap`, in order.
fn heap_select(heap: &mut [u64], others: impl Iterator<Item = u64>) {
    (0..heap.len() / 2).rev().for_each(|parent| sift_down(heap, parent));
    for key in others {
        if key < heap[0] {
            heap[0] = key;
            sift_down(heap, 0);
        }
    }
    for last in (1..heap.len()).rev() {
        heap.swap(0, last);
        sift_down(&mut heap[..last], 0);
    }
}

#[inline(never)]
fn sift_down(heap: &mut [u64], mut parent: usize) {
    while let Some(&left) = heap.get(2 * parent + 1) {
        let is_right = heap.get(2 * parent + 2).is_some_and(|&right| right > left);
        let child = 2 * parent + 1 + usize::from(is_right);
        if heap[parent] > heap[child] {
            return;
        }
        heap.swap(parent, child);
        parent = child;
    }
}

impl Routine for Sort {
    fn name(&self) -> &'static str {
        "portable sort"
    }

    fn scratch_bytes(&self) -> usize {
        self.cpu.scratch_for_threads(self.scratch_keys() * size_of::<u64>())
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let Self { rows, task_rows, length, count, .. } = *self;
        let (x, result) = (cast_slice(operands[0]), Disjoint::new(cast_slice_mut(results[0])));
        self.cpu.for_each(rows.div_ceil(task_rows), scratch, &|task, scratch| {
            let keys = &mut cast_slice_mut(scratch)[..self.scratch_keys()];
            for row in task * task_rows..rows.min((task + 1) * task_rows) {
                // SAFETY: each row belongs to one task.
                let positions = unsafe { result.part(row * count..(row + 1) * count) };
                self.sort(&x[row * length..][..length], keys, positions);
            }
        });
        Ok(())
    }
}
