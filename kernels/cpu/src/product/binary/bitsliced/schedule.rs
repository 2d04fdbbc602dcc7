//! The order of one sum's lookups.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use super::ConvProblem;
use super::lookup::Lookup;

/// The lookups of a *run*, whose tables lie one behind another and need only one address.
pub(super) const RUN: usize = 16;

/// With up to `RUN - 1` single lookups, a pass makes at most 255, which eight bit planes can count.
const PASS_RUNS: usize = 15;

/// Distances are in bytes, from the first table of a window.
pub(super) struct Schedule {
    pub passes: Vec<Pass>,
    pub singles: Vec<u32>,
    pub runs: Vec<u32>,
    /// How many input positions each tap lies behind the first, in rising order.
    pub taps: Vec<u32>,
    /// By tap and then by group, how many lookups come before this one.
    pub places: Vec<u32>,
}

/// The lookups whose count stays in registers: first the singles, then the runs.
pub(super) struct Pass {
    pub singles: Range<usize>,
    pub runs: Range<usize>,
}

/// How a window's tables fall into stretches that lie one behind another.
pub(super) struct Stretches {
    count: usize,
    len: usize,
}

impl Stretches {
    pub fn of<L: Lookup>(problem: &ConvProblem) -> Self {
        let horizontal = &problem.axes[2];
        let taps = if horizontal.dilation == 1 { horizontal.taps } else { 1 };
        Self { count: problem.taps() / taps, len: taps * L::groups(problem) }
    }

    pub fn singles(&self) -> usize {
        self.count * (self.len % RUN)
    }

    pub fn passes(&self) -> usize {
        (self.count * (self.len / RUN)).div_ceil(PASS_RUNS).max(self.singles().div_ceil(RUN - 1))
    }
}

impl Schedule {
    /// For tables that have `input_width` positions in each line.
    pub fn new<L: Lookup>(problem: &ConvProblem, input_width: usize) -> Self {
        let (stretches, groups) = (Stretches::of::<L>(problem), L::groups(problem));
        let [_, vertical, horizontal] = &problem.axes;
        let position = |tap: usize| {
            let (y, x) = (tap / horizontal.taps, tap % horizontal.taps);
            (y * vertical.dilation * input_width + x * horizontal.dilation) as u32
        };
        let taps: Vec<u32> = (0..problem.taps()).map(position).collect();
        // A lookup is numbered by its tap, and then by its group.
        let distance = |&lookup: &usize| {
            let table = taps[lookup / groups] as usize * groups + lookup % groups;
            (table * size_of::<L::Table>()) as u32
        };
        let (len, in_runs) = (stretches.len, stretches.len / RUN * RUN);
        let singles: Vec<_> =
            (0..taps.len() * groups).filter(|lookup| lookup % len >= in_runs).collect();
        // By group, a pass has the same groups of every tap, so that neighbouring windows share its tables.
        let by_group = (0..groups).flat_map(|group| (group..taps.len() * groups).step_by(groups));
        let starts_run =
            |lookup: &usize| lookup % len < in_runs && (lookup % len).is_multiple_of(RUN);
        let runs: Vec<_> = by_group.filter(starts_run).collect();
        let count = stretches.passes();
        let share = |len: usize, pass: usize| pass * len / count..(pass + 1) * len / count;
        let pass =
            |pass| Pass { singles: share(singles.len(), pass), runs: share(runs.len(), pass) };
        let passes: Vec<_> = (0..count).map(pass).collect();
        let lookups = passes.iter().flat_map(|pass| {
            let in_runs = runs[pass.runs.clone()].iter().flat_map(|&first| first..first + RUN);
            singles[pass.singles.clone()].iter().copied().chain(in_runs)
        });
        let mut places = vec![0; taps.len() * groups];
        (0..).zip(lookups).for_each(|(place, lookup)| places[lookup] = place);
        Self {
            places,
            singles: singles.iter().map(distance).collect(),
            runs: runs.iter().map(distance).collect(),
            passes,
            taps,
        }
    }
}
