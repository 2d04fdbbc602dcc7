//! Finds the sizes at which the program is the network, so that runners can refuse all others.
//!
//! The library's ops change with a size only at thresholds, and tracing both ends of a range finds
//! every threshold within it. Where the user's code reads a size, a [sweep](super::sweep) follows.

use std::collections::HashSet;

use bitgrad_autograd::{Error, Result};
use bitgrad_runtime::internal::OpenAxis;

use super::{Probes, Ranges, undecided};
use crate::capture::Capture;
use crate::lowered::Lowered;

/// How far an axis without a stated range is traced: with one open axis, two, and more.
const GREATEST: [usize; 3] = [1 << 24, 1 << 14, 1 << 10];
/// That ends sooner once a trace has made so many bytes of constants that follow the sizes.
const CONSTANT_BYTES: usize = 2 << 20;
/// Batch sizes beside those of the first traces. Each is a prime, about 16 times the one before.
const GREAT_BATCHES: [usize; 3] = [67, 1031, 16_411];

/// How many multiples from a size one is looked for at which the ops fit each other.
const FIT_REACH: usize = 32;
/// One step in a size could be a branch. A trace so many times as far up shows if it is a staircase.
const STEPS_AHEAD: usize = 4;
/// How often a trace may change the program.
const MAX_REFITS: usize = 16;

/// A program on trial.
pub(super) struct Trial<'p, 'a> {
    pub probes: &'p mut Probes<'a>,
    pub lowered: Lowered,
    pub axes: Vec<OpenAxis>,
    pub size_reads: Vec<(String, String)>,
    /// The sizes of the first trace. One axis at a time departs from them.
    pub base: Vec<usize>,
    pub refits: usize,
    /// The bytes of constants that the last trace had, beyond those of the first.
    constant_bytes: usize,
}

impl<'p, 'a> Trial<'p, 'a> {
    /// The program, and its axes with their ranges.
    pub fn run(
        probes: &'p mut Probes<'a>,
        lowered: Lowered,
        axes: &[OpenAxis],
    ) -> Result<(Lowered, Ranges)> {
        let mut trial = Self {
            base: probes.captures[0].sizes.clone(),
            probes,
            lowered,
            axes: vec![],
            size_reads: vec![],
            refits: 0,
            constant_bytes: 0,
        };
        // What a trace has shown of one program says nothing of the next.
        loop {
            let refits = trial.refits;
            (trial.axes, trial.size_reads) = (axes.to_vec(), vec![]);
            trial.try_batches()?;
            trial.find_ranges()?;
            if trial.refits == refits {
                let Self { lowered, axes, size_reads, .. } = trial;
                return Ok((lowered, Ranges { axes, size_reads }));
            }
        }
    }

    /// A file has no range for the batch size.
    fn try_batches(&mut self) -> Result<()> {
        let (subject, base) = (self.probes.subject, self.base.clone());
        if subject.axes.fixed_batch.is_some() {
            return Ok(());
        }
        for batch in [1].into_iter().chain(GREAT_BATCHES) {
            let Ok(capture) = Capture::new(subject, batch, &base) else { continue };
            // Many an op leaves out what an axis of size 1 does not need, and still gives the same.
            let is_alike = batch == 1
                && (self.lowered.describes(&capture, subject.vars)
                    || !self.lowered.contradicts(&capture, subject.vars));
            let is_last = 8 * self.grown_bytes(&capture) > CONSTANT_BYTES;
            if !is_alike {
                self.admit(capture)?;
            }
            if is_last {
                break;
            }
        }
        Ok(())
    }

    fn find_ranges(&mut self) -> Result<()> {
        let (count @ 1.., mut is_cut) = (self.axes.len(), false) else { return Ok(()) };
        let ends: Vec<_> = (0..count).map(|axis| self.probes.subject.axes.range(axis)).collect();
        let ends: Vec<_> = ends.into_iter().map(|range| range.map(|it| *it.end())).collect();
        for (axis, end) in ends.iter().enumerate() {
            self.axes[axis].most = end.unwrap_or(GREATEST[count.min(3) - 1]);
            if end.is_none() {
                is_cut |= !self.climb(&[axis]);
            }
        }
        let free: Vec<_> = (0..count).filter(|&axis| ends[axis].is_none()).collect();
        if free.len() > 1 {
            is_cut |= !self.climb(&free);
        }
        self.try_corners(&free)?;
        let mut reads = Vec::new();
        for axis in 0..count {
            match self.read_of(axis)? {
                Some(read) => reads.push((axis, read)),
                None if !is_cut && free.contains(&axis) => self.axes[axis].most = 0,
                None => {}
            }
        }
        if reads.is_empty() { Ok(()) } else { self.sweep(&reads, is_cut) }
    }

    /// Doubles these axes together, and ends their ranges at the last size that agrees. False if
    /// the network is another behind it.
    fn climb(&mut self, axes: &[usize]) -> bool {
        let top = axes.iter().map(|&axis| self.axes[axis].most).max().unwrap_or(0);
        let (mut good, mut bad) = (axes.iter().map(|&it| self.base[it]).min().unwrap_or(0), None);
        let (mut reached, mut is_cut) = (self.base.clone(), false);
        while good < top {
            let size = match bad {
                None => (good + 1).next_power_of_two().min(top),
                Some(bad) if bad - good > 1 => good.midpoint(bad),
                Some(_) => break,
            };
            let along = |size: usize| {
                let mut sizes = self.base.clone();
                for &axis in axes {
                    let OpenAxis { multiple, most, .. } = self.axes[axis];
                    sizes[axis] = (size.min(most) / multiple * multiple).max(sizes[axis]);
                }
                sizes
            };
            let step = axes.iter().map(|&axis| self.axes[axis].multiple).min().unwrap_or(1);
            let mut below = (1..=size).rev().step_by(step).take(FIT_REACH).map(along);
            let (found, far) =
                (below.find(|sizes| self.lowered.fits(sizes)), along(size * STEPS_AHEAD));
            match found {
                Some(sizes) if sizes == reached => good = size,
                Some(sizes) if self.check(&sizes).is_ok() => {
                    (good, reached) = (size, sizes);
                    if self.constant_bytes > CONSTANT_BYTES && bad.is_none() {
                        break;
                    }
                }
                found => {
                    if bad.is_some() || !self.learns_from(&far) {
                        (bad, is_cut) = (Some(size), is_cut || found.is_some());
                    }
                }
            }
        }
        axes.iter().for_each(|&axis| self.axes[axis].most = reached[axis]);
        !is_cut
    }

    /// Whether a trace at these sizes changes the program.
    fn learns_from(&mut self, sizes: &[usize]) -> bool {
        let refits = self.refits;
        self.check(sizes).is_ok() && self.refits > refits
    }

    /// Each axis at either end, beside the others at theirs. Where the network is another, the
    /// `free` axes that are at their least sizes begin further up.
    fn try_corners(&mut self, free: &[usize]) -> Result<()> {
        let count = self.axes.len();
        let mut corners = HashSet::new();
        for (axis, is_high) in (0..count).flat_map(|axis| [(axis, false), (axis, true)]) {
            let mixed: Vec<_> = (0..count).map(|other| (other == axis) == is_high).collect();
            for corner in [vec![is_high; count], mixed] {
                if corners.insert(corner.clone()) {
                    self.try_corner(&corner, free)?;
                }
            }
        }
        Ok(())
    }

    fn try_corner(&mut self, is_high: &[bool], free: &[usize]) -> Result<()> {
        loop {
            let sizes: Vec<_> = (0..is_high.len()).map(|it| self.end(it, is_high[it])).collect();
            let Err(error) = self.check(&sizes) else { return Ok(()) };
            let can_rise = |&&axis: &&usize| !is_high[axis] && sizes[axis] < self.base[axis];
            let rising: Vec<_> = free.iter().filter(can_rise).collect();
            if rising.is_empty() {
                return Err(error);
            }
            for &axis in rising {
                self.axes[axis].least = (2 * sizes[axis]).min(self.base[axis]);
            }
        }
    }

    /// The least or the greatest size of an axis at which the ops fit each other.
    pub(super) fn end(&self, axis: usize, is_high: bool) -> usize {
        let OpenAxis { least, most, multiple, .. } = self.axes[axis];
        let (base, fits) =
            (self.base[axis], |&size: &usize| self.lowered.fits(&self.probes.with(axis, size)));
        if !is_high {
            return (least..base).step_by(multiple).find(fits).unwrap_or(base);
        }
        // Ops that refuse one size, as a slice of a table does, refuse all that are far above it.
        let near = |size: usize| {
            (1..=size / multiple).rev().take(FIT_REACH).map(|it| it * multiple).find(fits)
        };
        near(most).unwrap_or_else(|| {
            let (mut good, mut bad) = (base, most);
            while bad - good > 1 {
                let middle = good.midpoint(bad);
                *(if near(middle).is_some() { &mut good } else { &mut bad }) = middle;
            }
            near(good).unwrap_or(base)
        })
    }

    pub(super) fn trace(&self, sizes: &[usize]) -> Result<Capture> {
        Capture::new(self.probes.subject, self.probes.captures[0].batch, sizes)
    }

    /// Whether a runner for these sizes is the network, if one can be made.
    pub(super) fn check(&mut self, sizes: &[usize]) -> Result<()> {
        match self.trace(sizes) {
            Ok(capture) => self.admit(capture).or_else(|error| self.unless_refused(sizes, error)),
            Err(error) => self.unless_refused(sizes, error),
        }
    }

    fn unless_refused(&self, sizes: &[usize], error: Error) -> Result<()> {
        if self.lowered.fits(sizes) { Err(error) } else { Ok(()) }
    }

    /// A trace that the program does not describe may yet show what its expressions should be.
    pub(super) fn admit(&mut self, capture: Capture) -> Result<()> {
        let subject = self.probes.subject;
        self.constant_bytes = self.grown_bytes(&capture);
        if self.lowered.describes(&capture, subject.vars) {
            return Ok(());
        }
        if self.refits == MAX_REFITS {
            return Err(undecided());
        }
        let (count, place) =
            (self.probes.captures.len(), subject.axes.place(capture.batch, &capture.sizes));
        self.probes.captures.push(capture);
        let refitted = Lowered::new(subject, &self.probes.captures)
            .and_then(|lowered| self.probes.settle_rivals(lowered, &self.axes));
        self.lowered = refitted.map_err(|error| {
            self.probes.captures.truncate(count);
            error.context(place)
        })?;
        self.refits += 1;
        Ok(())
    }

    pub(super) fn grown_bytes(&self, capture: &Capture) -> usize {
        capture.constant_bytes().saturating_sub(self.probes.captures[0].constant_bytes())
    }
}
