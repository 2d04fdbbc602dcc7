//! Sorting rows. An element and its position make one integer, so no two tie, and any sort is stable.

use alloc::boxed::Box;

use bitgrad_ir::{DType, Op};
use bytemuck::{cast_slice, cast_slice_mut};

use crate::parallel::{Disjoint, TASK_ELEMENTS};
use crate::routine::{Choice, Request, Routine};
use crate::{Cpu, Fault};

/// About how many simple passes a sort takes as long as.
const PASSES: usize = 16;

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
    /// An integer that is less for an element that comes earlier.
    fn rank(&self, bits: i32) -> i32 {
        let magnitude = bits & i32::MAX;
        let rising = match self.is_float {
            false => bits,
            true if magnitude > f32::INFINITY.to_bits().cast_signed() => i32::MAX,
            true if bits < 0 => -magnitude,
            true => magnitude,
        };
        if self.descending { !rising } else { rising }
    }

    fn sort(&self, row: &[i32], keys: &mut [i64], positions: &mut [i32]) {
        for (position, (key, &bits)) in keys.iter_mut().zip(row).enumerate() {
            *key = i64::from(self.rank(bits)) << 32 | position as i64;
        }
        if self.count < keys.len() {
            keys.select_nth_unstable(self.count);
        }
        keys[..self.count].sort_unstable();
        positions.iter_mut().zip(keys).for_each(|(position, key)| *position = *key as i32);
    }
}

impl Routine for Sort {
    fn name(&self) -> &'static str {
        "portable sort"
    }

    fn scratch_bytes(&self) -> usize {
        self.cpu.scratch_for_threads(self.length * size_of::<i64>())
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
            let keys = &mut cast_slice_mut(scratch)[..length];
            for row in task * task_rows..rows.min((task + 1) * task_rows) {
                // SAFETY: each row belongs to one task.
                let positions = unsafe { result.part(row * count..(row + 1) * count) };
                self.sort(&x[row * length..][..length], keys, positions);
            }
        });
        Ok(())
    }
}
