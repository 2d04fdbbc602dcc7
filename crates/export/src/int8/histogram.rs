//! A histogram of a layer's input, and the range that quantizes it with the least squared error.
//!
//! One huge value outweighs all others in a sum of squares. So samples are sorted into classes by the
//! octave of their largest magnitude, and the few that lie far above the rest count as if they were
//! scaled down to it.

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

/// The sum of squares of an average sample.
fn mean_squares<'a>(classes: impl IntoIterator<Item = &'a Class>) -> f64 {
    let (mut squares, mut samples) = (0.0, 0);
    for class in classes {
        squares += class.sides.iter().flatten().map(Bin::squares).sum::<f64>();
        samples += class.samples;
    }
    squares / samples as f64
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

    /// The best range, which includes 0. `step` gives the distance between a range's levels. `None`
    /// if all values were 0.
    pub fn best_range(&self, step: impl Fn([f32; 2]) -> f64) -> Option<[f32; 2]> {
        let sides = self.weighted(self.last_ordinary()?);
        let [lows, highs] = sides.each_ref().map(|side| side.limits());
        let error = |[(low, below), (high, above)]: [(f32, f64); 2]| {
            let (range, clipping) = ([-low, high], below + above);
            (range, clipping + sides.iter().map(|side| side.rounding(step(range))).sum::<f64>())
        };
        let (whole, its_error) = error([lows[0], highs[0]]);
        let pairs = lows.iter().flat_map(|&low| highs.iter().map(move |&high| [low, high]));
        let hopeful =
            pairs.filter(|[low, high]| low.0 + high.0 > 0.0 && low.1 + high.1 < its_error);
        let best = hopeful.map(error).min_by(|a, b| a.1.total_cmp(&b.1));
        Some(best.filter(|best| best.1 * LEAST_GAIN < its_error).map_or(whole, |best| best.0))
    }

    /// The samples that lie far above the rest, and beyond a range.
    pub fn outliers(&self, [low, high]: [f32; 2]) -> usize {
        let last = self.last_ordinary().unwrap_or(0).max(octave(high.max(low.abs())));
        self.0.range(last + 1..).map(|(_, class)| class.samples).sum()
    }

    /// The highest class that counts in full: the one above all but the rarest samples.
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

    /// All classes as one.
    fn weighted(&self, last_ordinary: usize) -> [Side; 2] {
        let ordinary = mean_squares(self.0.range(..=last_ordinary).map(|(_, class)| class));
        // Neither the peak of an outlier nor its sum of squares may stand out.
        let weight = |octave: usize, class: &Class| match octave.saturating_sub(last_ordinary) {
            0 => 1.0,
            above => 0.25_f64.powi(above as i32).min(ordinary / mean_squares([class])),
        };
        [0, 1].map(|side| {
            let mut bins = BTreeMap::<usize, Bin>::new();
            for (&octave, class) in &self.0 {
                let weight = weight(octave, class);
                for bin in class.sides[side].iter().filter(|bin| bin.count > 0.0) {
                    bins.entry(place(bin.largest))
                        .or_default()
                        .add(weight * bin.count, bin.largest);
                }
            }
            Side::new(bins.into_values().collect())
        })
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
    fn new(bins: Vec<Bin>) -> Self {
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
