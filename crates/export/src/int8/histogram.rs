//! A histogram of a layer's input, and the range that quantizes it with the least error.
//!
//! One huge value outweighs all others in a sum of squares. So samples are sorted into classes by the
//! octave of their largest magnitude, and the few that lie far above the rest are weighed apart.

use std::collections::BTreeMap;

/// Bins grow with the magnitude, so that none need be known beforehand. Each octave has this many.
const OCTAVE_BINS: usize = 16;

/// The bins of a class, down from its octave. Smaller values round to 0 in any range that suits it.
const BINS: usize = 16 * OCTAVE_BINS;

/// Up to one sample in this many may be an outlier, and always one among [`LEAST_SAMPLES`].
const OUTLIER_RARITY: usize = 50;
const LEAST_SAMPLES: usize = 4;

/// A range that clips must have this many times less error than the whole one. The estimate cannot
/// see that the whole range is often exact, as for pixels.
const LEAST_GAIN: f64 = 2.0;

#[derive(Clone, Copy, Default)]
struct Bin {
    count: f64,
    /// It stands for all the bin's magnitudes.
    largest: f32,
}

impl Bin {
    fn squares(&self) -> f64 {
        self.count * f64::from(self.largest).powi(2)
    }

    fn add(&mut self, count: f64, magnitude: f32) {
        *self = Self { count: self.count + count, largest: self.largest.max(magnitude) };
    }
}

struct Class {
    samples: usize,
    /// Negative and positive values, the largest magnitudes first.
    sides: [Vec<Bin>; 2],
}

impl Class {
    /// The least range that holds both this one and the class.
    fn widen(&self, [low, high]: [f32; 2]) -> [f32; 2] {
        let largest = |bins: &Vec<Bin>| bins.iter().fold(0.0, |most, bin| bin.largest.max(most));
        let [below, above] = self.sides.each_ref().map(largest);
        [low.min(-below), high.max(above)]
    }
}

/// By octave. `f32` has 255 of them, which bounds the memory.
#[derive(Default)]
pub(super) struct Histogram(BTreeMap<usize, Class>);

/// The bin of a magnitude, counted from 0.
fn place(magnitude: f32) -> usize {
    (magnitude.to_bits() >> (f32::MANTISSA_DIGITS - 1 - OCTAVE_BINS.ilog2())) as usize
}

fn octave(magnitude: f32) -> usize {
    place(magnitude) / OCTAVE_BINS
}

impl Histogram {
    /// The values are finite.
    pub fn add(&mut self, sample: &[f32]) {
        let peak = sample.iter().fold(0.0, |peak, value| value.abs().max(peak));
        if peak == 0.0 {
            return;
        }
        let empty = || Class { samples: 0, sides: [(); 2].map(|()| vec![Bin::default(); BINS]) };
        let class = self.0.entry(octave(peak)).or_insert_with(empty);
        class.samples += 1;
        let top = (octave(peak) + 1) * OCTAVE_BINS - 1;
        for &value in sample.iter().filter(|&&value| value != 0.0) {
            let side = &mut class.sides[usize::from(value > 0.0)];
            side[(top - place(value.abs())).min(BINS - 1)].add(1.0, value.abs());
        }
    }

    /// The best range, which includes 0, and the outliers that it leaves out. `step` gives the
    /// distance between a range's levels. `None` if all values were 0.
    pub fn best_range(&self, step: impl Fn([f32; 2]) -> f64) -> Option<([f32; 2], usize)> {
        let last = self.last_ordinary()?;
        let (ordinary, outliers) = (self.0.range(..=last), self.0.range(last + 1..));
        let sides = [0, 1].map(|side| Side::new(ordinary.clone().flat_map(|it| &it.1.sides[side])));
        let rounding = |range| sides.iter().map(|side| side.rounding(step(range))).sum::<f64>();

        let [lows, highs] = sides.each_ref().map(Side::limits);
        let error = |[(low, below), (high, above)]: [(f32, f64); 2]| {
            ([-low, high], below + above + rounding([-low, high]))
        };
        let whole = error([lows[0], highs[0]]);
        let pairs = lows.iter().flat_map(|&low| highs.iter().map(move |&high| [low, high]));
        let clipping = pairs.filter(|[low, high]| low.0 + high.0 > 0.0).map(error);
        let least = clipping.min_by(|a, b| a.1.total_cmp(&b.1));
        let least = least.filter(|least| least.1 * LEAST_GAIN < whole.1).unwrap_or(whole);

        // The sum of the samples' relative errors, in which an outlier that saturates counts as 1.
        let signal: f64 = sides.iter().flat_map(|side| &side.bins).map(Bin::squares).sum();
        let samples: usize = ordinary.map(|(_, class)| class.samples).sum();
        let cost = |error: f64, lost: usize| samples as f64 * (error / signal).sqrt() + lost as f64;
        let (mut range, mut lost) = (whole.0, outliers.clone().map(|it| it.1.samples).sum());
        let mut best = (cost(least.1, lost), least.0, lost);
        for (_, class) in outliers {
            (range, lost) = (class.widen(range), lost - class.samples);
            let wider = (cost(rounding(range), lost), range, lost);
            best = if wider.0 <= best.0 { wider } else { best };
        }
        Some((best.1, best.2))
    }

    /// The highest class that has no outliers: the one above all but the rarest samples.
    fn last_ordinary(&self) -> Option<usize> {
        let all: usize = self.0.values().map(|class| class.samples).sum();
        let rare = if all < LEAST_SAMPLES { 0 } else { all.div_ceil(OUTLIER_RARITY) };
        let mut above = 0;
        let (octave, _) = self.0.iter().rfind(|(_, class)| {
            above += class.samples;
            above > rare
        })?;
        Some(octave + 1)
    }
}

/// The values of one sign.
struct Side {
    /// The smallest magnitudes first.
    bins: Vec<Bin>,
    /// For each place among the bins, the sum of the squares in front of it.
    squares_before: Vec<f64>,
    /// And the count from it on.
    counts_from: Vec<f64>,
}

impl Side {
    fn new<'a>(of_classes: impl Iterator<Item = &'a Bin>) -> Self {
        let mut merged = BTreeMap::<usize, Bin>::new();
        for bin in of_classes.filter(|bin| bin.count > 0.0) {
            merged.entry(place(bin.largest)).or_default().add(bin.count, bin.largest);
        }
        let bins: Vec<Bin> = merged.into_values().collect();
        let (mut squares_before, mut counts_from) =
            (vec![0.0; bins.len() + 1], vec![0.0; bins.len() + 1]);
        for (index, bin) in bins.iter().enumerate() {
            squares_before[index + 1] = squares_before[index] + bin.squares();
        }
        for (index, bin) in bins.iter().enumerate().rev() {
            counts_from[index] = counts_from[index + 1] + bin.count;
        }
        Self { bins, squares_before, counts_from }
    }

    /// Each magnitude at which to clip, from the largest down to 0, with the error of doing so.
    fn limits(&self) -> Vec<(f32, f64)> {
        let clipping = |limit: f32| {
            let beyond = self.bins.iter().rev().take_while(|bin| bin.largest > limit);
            let error = |bin: &Bin| bin.count * (f64::from(bin.largest) - f64::from(limit)).powi(2);
            (limit, beyond.map(error).sum())
        };
        self.bins.iter().rev().map(|bin| bin.largest).chain([0.0]).map(clipping).collect()
    }

    /// A value loses a twelfth of the step's square on average, but no more than all of its own.
    fn rounding(&self, step: f64) -> f64 {
        let noise = step * step / 12.0;
        let lost = self.bins.partition_point(|bin| f64::from(bin.largest).powi(2) < noise);
        self.squares_before[lost] + noise * self.counts_from[lost]
    }
}
