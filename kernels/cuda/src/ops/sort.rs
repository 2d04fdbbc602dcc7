//! Merge sort, with a launch for each doubling of the sorted runs.

use bitgrad_ir::Type;

use super::names;
use crate::{Launch, Routine, Slot, Source};

pub(super) fn argsort(descending: bool, count: usize, x: Type) -> Routine {
    let (elements, length) = (x.shape.elements(), x.shape.columns());
    let passes = length.max(2).next_power_of_two().ilog2() as usize;
    let mut routine = Routine::default();
    let turns: Vec<Slot> =
        (1..passes.min(3)).map(|_| routine.temporary(elements * size_of::<u32>())).collect();
    let kernel = format!("Merge<{}>", names::dtype(x.dtype));
    let source = Source::new("merge_runs", &[include_str!("../../cu/sort.cu")], &kernel);
    for pass in 0..passes {
        let launch = Launch::for_threads(source.clone(), elements).reads(Slot::Operand(0));
        let launch = if pass == 0 { launch.null() } else { launch.reads(turns[(pass - 1) % 2]) };
        let (target, kept) =
            if pass + 1 == passes { (Slot::Result(0), count) } else { (turns[pass % 2], length) };
        let numbers = [elements, 1 << pass, kept, usize::from(descending)];
        routine.push(launch.writes(target).numbers(numbers).divisors([length]));
    }
    routine
}
