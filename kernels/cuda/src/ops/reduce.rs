//! Sums, maxima and moments along axes.

use std::ops::Range;

use bitgrad_ir::{DType, Reduction, Type};

use super::names;
use crate::launch::THREADS;
use crate::{Launch, Routine, Slot, Source};

/// The most terms that one thread takes before the work is split over blocks.
const THREAD_TERMS: usize = 64;

pub(super) fn reduce(kind: Reduction, axes: Range<usize>, x: Type) -> Routine {
    let parts = [&x.shape[..axes.start], &x.shape[axes.clone()], &x.shape[axes.end..]];
    let sizes = parts.map(|part| part.iter().product());
    let mut routine = Routine::default();
    push(&mut routine, kind, x.dtype, sizes, Slot::Operand(0), Slot::Result(0));
    routine
}

pub(super) fn moments(x: Type) -> Routine {
    let length = x.shape.columns();
    let rows: usize = x.shape[..x.shape.rank() - 1].iter().product();
    let lanes = length.div_ceil(4).next_power_of_two().min(THREADS);
    let kernel = format!("Moments<{}>", names::dtype(x.dtype));
    let source = Source::new("moments", &[include_str!("../../cu/moments.cu")], &kernel);
    let mut routine = Routine::default();
    routine.push(
        Launch::for_threads(source, rows * lanes)
            .shared(THREADS * size_of::<f64>())
            .reads(Slot::Operand(0))
            .reads(Slot::Operand(1))
            .writes(Slot::Result(0))
            .numbers([rows, length])
            .divisors([lanes, THREADS / lanes]),
    );
    routine
}

/// Adds up the partial results of a kernel that split its sums.
pub(super) fn sum_slabs(
    routine: &mut Routine,
    dtype: DType,
    [slabs, elements]: [usize; 2],
    from: Slot,
    to: Slot,
) {
    push(routine, Reduction::Sum, dtype, [1, slabs, elements], from, to);
}

/// `outer` has no say in how the terms are shared out, so it cannot change a sum.
fn push(
    routine: &mut Routine,
    kind: Reduction,
    dtype: DType,
    [outer, length, inner]: [usize; 3],
    from: Slot,
    to: Slot,
) {
    let most_lanes = if inner == 1 { THREADS } else { THREADS / 8 };
    let lanes = length.div_ceil(4).next_power_of_two().min(most_lanes);
    // Positions would not survive a second pass.
    let segment_length = if kind == Reduction::ArgMax { length } else { lanes * THREAD_TERMS };
    let segments = length.div_ceil(segment_length).max(1);
    let (results, element_bytes) = (outer * segments * inner, dtype.bits() / 8);
    let target = if segments == 1 { to } else { routine.temporary(results * element_bytes) };

    let kernel = format!("Reduce<{}, {}>", names::dtype(dtype), names::reduction(kind));
    let source = Source::new("reduce", &[include_str!("../../cu/reduce.cu")], &kernel);
    routine.push(
        Launch::for_threads(source, results * lanes)
            .shared(THREADS * 2 * element_bytes)
            .reads(from)
            .writes(target)
            .numbers([results, length, segment_length])
            .divisors([segments, inner, lanes, THREADS / lanes]),
    );
    if segments > 1 {
        push(routine, kind, dtype, [outer, segments, inner], target, to);
    }
}
