//! Chooses the sizes at which a network is traced.
//!
//! A first round of sizes gives each number's expression. Further traces then test what that leaves
//! in doubt: which multiples the model takes, rival expressions, its least sizes, and the [ranges] in
//! which it stays the same. In the end the program is the very graph of eval mode at every size that was tried.

mod ranges;
mod sweep;

use std::collections::HashSet;
use std::ops::RangeInclusive;

use bitgrad_autograd::{Error, ErrorKind, Result};
use bitgrad_runtime::internal::OpenAxis;

use self::ranges::Trial;
use crate::capture::{Capture, Subject};
use crate::lowered::{Lowered, gcd};

/// The batch sizes of a model with no other open axis: primes, so that no other size passes for a
/// multiple of both.
const BATCHES: [usize; 2] = [11, 13];
/// Those beside open axes, in turn.
const SMALL_BATCHES: [usize; 4] = [3, 5, 2, 7];

/// A size for each of three axes. Each round has sizes that stay even through several halvings, that
/// stay odd whether halves are rounded up or down, and that do neither.
type Round = &'static [[usize; 3]];
#[rustfmt::skip]
const USUAL: Round = &[[128; 3], [192, 256, 64], [320, 192, 192], [129, 193, 65], [191, 127, 63], [105, 134, 75], [150, 111, 70]];
#[rustfmt::skip]
const SMALL: Round = &[[32; 3], [48, 64, 16], [16, 48, 64], [33, 49, 17], [47, 31, 63], [21, 26, 15], [30, 19, 22]];
const TINY: Round = &[[8; 3], [12, 4, 6], [4, 6, 12], [9, 5, 7], [7, 11, 5], [10, 13, 9]];
const LARGE: Round =
    &[[512; 3], [768, 1024, 256], [1024, 768, 768], [513, 769, 257], [767, 511, 255]];
/// For sound, whose strides are in the hundreds.
const LONG: Round = &[[19_200; 3], [38_400; 3], [57_600; 3], [19_201; 3], [38_399; 3]];

/// For a stated range of a few sizes.
const FEW: Round = &[[4; 3], [2, 3, 4], [3, 4, 2], [1, 2, 3], [3, 1, 2], [2, 3, 1], [3, 2, 1]];

/// The sizes of each axis that a round must find.
const ENOUGH: usize = 3;
/// How many of an axis's least sizes are traced.
const LEAST_SIZES: usize = 3;
/// How far from a size that works rivals are compared, in multiples.
const RIVAL_REACH: usize = 2048;
/// The most traces that settle rivals.
const MAX_TIEBREAKS: usize = 32;

/// What a program demands of its open axes.
pub(crate) struct Ranges {
    pub axes: Vec<OpenAxis>,
    /// Each axis whose range ends where the traces do, and where the user's code reads its size.
    pub size_reads: Vec<(String, String)>,
}

/// Traces of a network that ran at enough sizes.
pub(crate) struct Probes<'a> {
    subject: Subject<'a>,
    captures: Vec<Capture>,
}

impl<'a> Probes<'a> {
    /// The error is that of the first size at which the network fails.
    pub fn new(subject: Subject<'a>) -> Result<Self> {
        let (axes, mut probes) = (subject.axes, Self { subject, captures: Vec::new() });
        let rounds: &[Round] = match axes.names.len() {
            0 => {
                for batch in axes.fixed_batch.map_or(BATCHES.to_vec(), |batch| vec![batch]) {
                    probes.captures.push(Capture::new(subject, batch, &[])?);
                }
                return Ok(probes);
            }
            1 => &[USUAL, SMALL, TINY, LARGE, LONG],
            2 => &[USUAL, SMALL, TINY, LARGE],
            _ => &[SMALL, TINY, USUAL],
        };
        let mut first_error = None;
        let is_stated = (0..axes.names.len()).any(|axis| axes.range(axis).is_some());
        for round in rounds.iter().chain(is_stated.then_some(&FEW)) {
            for row in 0..round.len() {
                let size = |axis: usize| {
                    round[(row + axis / 3) % round.len()][axis % 3]
                        + axes.range(axis).map_or(0, origin_in)
                };
                let sizes: Vec<_> = (0..axes.names.len()).map(size).collect();
                if let (true, Err(error)) = (axes.allow(&sizes), probes.add(&sizes)) {
                    first_error.get_or_insert(error);
                }
            }
            if (0..axes.names.len()).all(|axis| probes.varies(axis)) {
                return Ok(probes);
            }
        }
        Err(first_error.unwrap_or_else(undecided))
    }

    /// The program for all sizes, and what it demands of each open axis.
    pub fn lower(mut self) -> Result<(Lowered, Ranges)> {
        let names = &self.subject.axes.names;
        let mut axes = Vec::new();
        for (axis, name) in names.iter().enumerate() {
            let multiple = self.find_multiple(axis);
            let example = self.captures[0].sizes[axis];
            let start = self.subject.axes.range(axis).map_or(1, |range| *range.start());
            let least = start.next_multiple_of(multiple);
            axes.push(OpenAxis { name: name.clone(), least, most: 0, multiple, example });
        }
        let mut lowered = self.settle_rivals(Lowered::new(self.subject, &self.captures)?, &axes)?;
        for (axis, open) in axes.iter_mut().enumerate() {
            if self.subject.axes.range(axis).is_none() {
                lowered = self.try_least_sizes(lowered, axis, open);
            }
        }
        let lowered = self.settle_rivals(lowered, &axes)?;
        let (lowered, mut ranges) = Trial::run(&mut self, lowered, &axes)?;
        // A stream is best shown by one step.
        if let Some(time) = self.subject.axes.time {
            let of_time = self.captures.iter().filter(|it| self.differs_only_in(it, time - 1));
            let OpenAxis { least, example, .. } = &mut ranges.axes[time - 1];
            let traced = of_time.map(|it| it.sizes[time - 1]).chain(
                [*least].into_iter().filter(|&least| lowered.fits(&self.with(time - 1, least))),
            );
            *example = traced.filter(|size| size >= least).min().unwrap_or(*example);
        }
        Ok((lowered, ranges))
    }

    fn add(&mut self, sizes: &[usize]) -> Result<()> {
        if !self.subject.axes.allow(sizes) {
            return Err(undecided());
        }
        let free = SMALL_BATCHES[self.captures.len() % SMALL_BATCHES.len()];
        let batch = self.subject.axes.fixed_batch.unwrap_or(free);
        self.captures.push(Capture::new(self.subject, batch, sizes)?);
        Ok(())
    }

    /// The first sizes that worked, with another for one axis.
    fn with(&self, axis: usize, size: usize) -> Vec<usize> {
        let mut sizes = self.captures[0].sizes.clone();
        sizes[axis] = size;
        sizes
    }

    fn differs_only_in(&self, capture: &Capture, axis: usize) -> bool {
        capture.sizes == self.with(axis, capture.sizes[axis])
    }

    /// Whether an axis has had enough sizes, and not always those of another.
    fn varies(&self, axis: usize) -> bool {
        let sizes: HashSet<_> = self.captures.iter().map(|capture| capture.sizes[axis]).collect();
        let is_apart = |other| self.captures.iter().any(|it| it.sizes[other] != it.sizes[axis]);
        sizes.len() >= ENOUGH && (0..axis).all(is_apart)
    }

    /// What all sizes that work are multiples of. Nothing is known of others, so runners refuse them.
    fn find_multiple(&mut self, axis: usize) -> usize {
        let common =
            |all: &[Capture]| all.iter().map(|it| it.sizes[axis] as u64).fold(0, gcd) as usize;
        let (base, mut factor) = (self.captures[0].sizes[axis], 2);
        while factor <= common(&self.captures) {
            let multiple = common(&self.captures);
            let step = multiple / factor;
            let mut others = [base + step, base - step].into_iter();
            if !multiple.is_multiple_of(factor)
                || !others.any(|size| self.add(&self.with(axis, size)).is_ok())
            {
                factor += 1;
            }
        }
        common(&self.captures)
    }

    /// Traces where two expressions part that fit all traces so far.
    fn settle_rivals(&mut self, mut lowered: Lowered, axes: &[OpenAxis]) -> Result<Lowered> {
        let mut tried = Vec::new();
        while let Some(sizes) = self.where_rivals_part(&lowered, axes, &tried) {
            if tried.len() == MAX_TIEBREAKS {
                return Err(undecided());
            }
            if self.add(&sizes).is_ok() {
                lowered = Lowered::new(self.subject, &self.captures)?;
            } else if tried.len() >= MAX_TIEBREAKS / 4 {
                // The model itself does not run where they part.
                break;
            }
            tried.push(sizes);
        }
        Ok(lowered)
    }

    fn where_rivals_part(
        &self,
        lowered: &Lowered,
        axes: &[OpenAxis],
        tried: &[Vec<usize>],
    ) -> Option<Vec<usize>> {
        let (doubts, base) = (&lowered.symbols.doubts, &self.captures[0].sizes);
        let at = |axis: usize, steps| self.with(axis, base[axis] + steps * axes[axis].multiple);
        let part = |&(axis, steps): &(usize, usize)| {
            let sizes = at(axis, steps);
            let values = lowered.sizes_at(lowered.batch, &sizes);
            (self.subject.axes.allow(&sizes) && !tried.contains(&sizes))
                && doubts.iter().any(|&[chosen, rival]| values.value(chosen) != values.value(rival))
        };
        let steps = (1..RIVAL_REACH).filter(|_| !doubts.is_empty());
        let mut places = steps.flat_map(|steps| (0..axes.len()).map(move |axis| (axis, steps)));
        let (axis, first) = places.find(part)?;
        // The middle of the stretch rules out half of the expressions that lie between the two.
        let stretch = (first..RIVAL_REACH).map(|steps| (axis, steps)).take_while(part).count();
        Some(at(axis, first + stretch / 2))
    }

    /// A model is likeliest to change where a size is 1. Runners refuse the sizes at which it does.
    fn try_least_sizes(
        &mut self,
        mut lowered: Lowered,
        axis: usize,
        open: &mut OpenAxis,
    ) -> Lowered {
        let below = self.captures.iter().map(|capture| capture.sizes[axis]).min().unwrap_or(0);
        let fitting = (open.multiple..below).step_by(open.multiple);
        let fitting = fitting.filter(|&size| lowered.fits(&self.with(axis, size)));
        let (least, count) = (fitting.take(LEAST_SIZES).collect::<Vec<_>>(), self.captures.len());
        for first in 0..least.len() {
            let added =
                least[first..].iter().try_for_each(|&size| self.add(&self.with(axis, size)));
            match added.and_then(|()| Lowered::new(self.subject, &self.captures)) {
                Ok(with_them) => return with_them,
                Err(_) => open.least = least[first] + open.multiple,
            }
            self.captures.truncate(count);
        }
        // None of them agrees, so the others must be looked for.
        for size in (open.least..below).step_by(open.multiple).filter(|_| !least.is_empty()) {
            let added = self.add(&self.with(axis, size));
            if let Ok(with_it) = added.and_then(|()| Lowered::new(self.subject, &self.captures)) {
                lowered = with_it;
                break;
            }
            open.least = size + open.multiple;
            self.captures.truncate(count);
        }
        lowered
    }
}

/// What a round's sizes are counted from, so that they lie in a range and can still be halved.
fn origin_in(range: &RangeInclusive<usize>) -> usize {
    let unit = 1 << ((range.end() - range.start()) / 4).max(1).ilog2();
    (range.start() - 1).next_multiple_of(unit)
}

fn undecided() -> Error {
    Error::new(
        ErrorKind::Unsupported,
        "cannot tell how the model follows its open axes; give them sizes",
    )
}
