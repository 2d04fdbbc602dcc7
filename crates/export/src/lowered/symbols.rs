//! Finds the expression behind a number, from the value that it has in each trace.
//!
//! The simplest that fits all traces wins, and one in the sizes of the op's own operands comes before
//! one in any others. Where the traces leave a choice, the rivals are noted, so that a further trace
//! can settle it.

use std::collections::HashMap;

use bitgrad_ir::Axis;
use bitgrad_runtime::internal::Operator::{Add, Divide, Maximum, Multiply, Subtract};
use bitgrad_runtime::internal::{Operator, Size, Term};

/// A number in each trace.
pub(crate) type Series = Vec<u64>;

/// The most sizes that one product has.
const MAX_FACTORS: usize = 4;

/// The symbols of a file: the batch size, the open axes, and the terms.
pub(crate) struct Symbols {
    pub terms: Vec<Term>,
    /// Each chosen size, with a rival that all traces fit as well.
    pub doubts: Vec<[Size; 2]>,
    series: Vec<Series>,
    /// For each symbol, a bit for each of the first symbols that it depends on.
    sources: Vec<u64>,
    numbers: HashMap<Term, Size>,
    /// The sizes that values have had so far, apart from those that follow the batch.
    seen: Vec<Size>,
    fitted: HashMap<(Series, Vec<Size>), Option<Size>>,
}

impl Symbols {
    /// From the batch size and each open axis.
    pub fn new(series: Vec<Series>) -> Self {
        let (terms, doubts, numbers, fitted) = Default::default();
        let sources = (0..series.len()).map(|symbol| 1 << symbol).collect();
        let seen = (1..series.len()).map(Size::Open).collect();
        Self { terms, doubts, series, sources, numbers, seen, fitted }
    }

    /// The batch size, which is fixed if all traces have the same.
    pub fn batch(&self) -> Size {
        constant(&self.series[0]).unwrap_or(Size::BATCH)
    }

    /// Whether a size depends on the batch size (0) or on an open axis.
    pub fn follows(&self, size: Size, symbol: usize) -> bool {
        self.sources_of(size) >> symbol & 1 == 1
    }

    pub fn follows_an_axis(&self, size: Size) -> bool {
        self.sources_of(size) > 1
    }

    pub fn series_of(&self, size: Size) -> Series {
        match size {
            Size::Fixed(size) => vec![size as u64; self.series[0].len()],
            Size::Open(symbol) => self.series[symbol].clone(),
        }
    }

    /// Notes that some value has this size, so that later ones may be made from it.
    pub fn see(&mut self, size: Size) {
        if self.is_candidate(size) && self.among(&self.seen, &self.series_of(size)).is_none() {
            self.seen.push(size);
        }
    }

    /// A constant, or one of `near` or of the sizes seen so far.
    pub fn known(&self, wanted: &[u64], near: &[Size]) -> Option<Size> {
        constant(wanted)
            .or_else(|| self.among(near, wanted))
            .or_else(|| self.among(&self.seen, wanted))
    }

    /// The expression that has these values. `near` are the sizes that it is likeliest to be made of.
    pub fn fit(&mut self, wanted: &[u64], near: &[Size]) -> Option<Size> {
        if let Some(size) = constant(wanted).or_else(|| self.among(near, wanted)) {
            return Some(size);
        }
        let mut own: Vec<_> = near.iter().copied().filter(|&it| self.is_candidate(it)).collect();
        own.dedup();
        let key = (wanted.to_vec(), own);
        if let Some(&size) = self.fitted.get(&key) {
            return size;
        }
        let size = self.search(wanted, &key.1);
        debug_assert!(size.is_none_or(|size| self.series_of(size) == wanted));
        self.fitted.insert(key, size);
        size
    }

    /// The padding of a window over `input` positions, if it is fixed or what `Padding::Same` gives.
    pub fn padding(&mut self, axis: Axis, input: Size, wanted: [&[u64]; 2]) -> Option<[Size; 2]> {
        let fixed = constant(wanted[0]).zip(constant(wanted[1])).map(<[Size; 2]>::from);
        if axis.stride == 1 || matches!(input, Size::Fixed(_)) {
            return fixed;
        }
        let same = self.same_padding(axis, input);
        let same = same.filter(|same| same.map(|side| self.series_of(side)) == wanted);
        if let Some((fixed, same)) = fixed.zip(same) {
            self.doubts.extend([[fixed[0], same[0]], [fixed[1], same[1]]]);
        }
        fixed.or(same)
    }

    /// The number of windows over `input` positions, with this [padding](Self::padding).
    pub fn windows(&mut self, axis: Axis, input: Size, padding: [Size; 2]) -> Option<Size> {
        let reach = match padding {
            [Size::Fixed(before), Size::Fixed(after)] => {
                (before + after) as i64 - axis.span() as i64
            }
            _ => -1,
        };
        self.quotient(input, reach + axis.stride as i64, axis.stride as u64)
    }

    /// `None` if it has no value in some trace.
    pub fn term(&mut self, operator: Operator, left: Size, right: Size) -> Option<Size> {
        match (operator, left, right) {
            (_, Size::Fixed(left), Size::Fixed(right)) => {
                return fixed(operator.apply(left as u64, right as u64)?);
            }
            (Add | Subtract, only, Size::Fixed(0))
            | (Multiply | Divide, only, Size::Fixed(1))
            | (Add, Size::Fixed(0), only)
            | (Multiply, Size::Fixed(1), only) => return Some(only),
            _ => {}
        }
        let term = Term { operator, left, right };
        if let Some(&size) = self.numbers.get(&term) {
            return Some(size);
        }
        let pairs = std::iter::zip(self.series_of(left), self.series_of(right));
        let series =
            pairs.map(|(left, right)| operator.apply(left, right)).collect::<Option<_>>()?;
        let size = Size::Open(self.series.len());
        self.sources.push(self.sources_of(left) | self.sources_of(right));
        self.series.push(series);
        self.terms.push(term);
        self.numbers.insert(term, size);
        Some(size)
    }

    /// A size follows the batch only as its multiple, which the proof in `rows` relies on.
    fn search(&mut self, wanted: &[u64], near: &[Size]) -> Option<Size> {
        if self.batch() == Size::BATCH
            && let Some(each) = divided(wanted, &self.series[0])
            && let Some(each) = self.fit(&each, near).filter(|&each| !self.follows(each, 0))
        {
            return self.term(Multiply, Size::BATCH, each);
        }
        let all = [near, &self.seen].concat();
        let found = self.made_of(wanted, near, near);
        let found =
            found.or_else(|| self.among(&all, wanted)).or_else(|| self.made_of(wanted, near, &all));
        found.or_else(|| {
            // Such as a size that is rounded up to a multiple.
            let unit = wanted.iter().copied().fold(0, gcd);
            let count = divided(wanted, &vec![unit; wanted.len()]).filter(|_| unit > 1)?;
            let count = self.fit(&count, near)?;
            self.term(Multiply, count, fixed(unit)?)
        })
    }

    fn made_of(&mut self, wanted: &[u64], near: &[Size], parts: &[Size]) -> Option<Size> {
        let pairs = || near.iter().flat_map(|&left| parts.iter().map(move |&right| [left, right]));
        let found = self.product(wanted, parts, MAX_FACTORS);
        let found = found.or_else(|| parts.iter().find_map(|&part| self.line(wanted, part)));
        let found = found.or_else(|| pairs().find_map(|pair| self.of_two(wanted, pair)));
        found.or_else(|| parts.iter().find_map(|&part| self.staircase(wanted, part)))
    }

    fn product(&mut self, wanted: &[u64], parts: &[Size], most: usize) -> Option<Size> {
        constant(wanted).or_else(|| {
            parts.iter().enumerate().filter(|_| most > 0).find_map(|(position, &part)| {
                let rest = divided(wanted, &self.series_of(part))?;
                let rest = self.product(&rest, &parts[position..], most - 1)?;
                self.term(Multiply, part, rest)
            })
        })
    }

    /// `slope * part + offset`.
    fn line(&mut self, wanted: &[u64], part: Size) -> Option<Size> {
        let points = self.points(part, wanted);
        let (x, y) = points[0];
        let &(other_x, other_y) = points.iter().find(|point| point.0 != x)?;
        let slope = (other_y - y) / (other_x - x);
        let offset = y.checked_sub(slope.checked_mul(x)?)?;
        points.iter().all(|&(x, y)| slope.checked_mul(x) == y.checked_sub(offset)).then_some(())?;
        let scaled = self.term(Multiply, part, fixed(slope.unsigned_abs())?)?;
        if slope < 0 {
            return self.term(Subtract, fixed(offset.try_into().ok()?)?, scaled);
        }
        self.quotient(scaled, offset, 1)
    }

    /// A line through a sum or a difference, or half a difference, as in a crop about the centre.
    fn of_two(&mut self, wanted: &[u64], [a, b]: [Size; 2]) -> Option<Size> {
        [(Subtract, a, b), (Subtract, b, a), (Add, a, b)].into_iter().find_map(
            |(operator, a, b)| {
                let both = self.term(operator, a, b)?;
                self.line(wanted, both).or_else(|| self.steps(wanted, both, 2..3))
            },
        )
    }

    /// `(part + offset) / divisor`, rounded down.
    fn staircase(&mut self, wanted: &[u64], part: Size) -> Option<Size> {
        let points = self.points(part, wanted);
        let (low, high) = (points.iter().min()?, points.iter().max()?);
        let (run, rise) = (high.0 - low.0, high.1 - low.1);
        // A single step could as well be a branch.
        (rise > 1).then_some(())?;
        self.steps(wanted, part, (run / (rise + 1)).max(2)..run / (rise - 1) + 2)
    }

    /// [`Self::staircase`], with one of these divisors.
    pub fn steps(
        &mut self,
        wanted: &[u64],
        part: Size,
        divisors: std::ops::Range<i64>,
    ) -> Option<Size> {
        let points = self.points(part, wanted);
        let offsets = |divisor: i64| {
            let least = || points.iter().map(|&(x, y)| y * divisor - x);
            Some((divisor, least().max()?..least().min()? + divisor)).filter(|it| !it.1.is_empty())
        };
        let fitting: Vec<_> = divisors.filter_map(offsets).collect();
        let usual = |offset: fn(i64) -> i64| {
            let found = fitting.iter().find(|(divisor, range)| range.contains(&offset(*divisor)));
            found.map(|&(divisor, _)| (divisor, offset(divisor)))
        };
        let (divisor, range) = fitting.get(fitting.len() / 2)?;
        let middle = (*divisor, range.start.midpoint(range.end - 1));
        let (divisor, offset) = usual(|_| 0).or(usual(|divisor| divisor - 1)).unwrap_or(middle);
        let chosen = self.quotient(part, offset, divisor as u64)?;
        for (divisor, range) in [fitting.first()?, fitting.last()?] {
            for offset in [range.start, range.end - 1] {
                let rival = self.quotient(part, offset, *divisor as u64);
                self.doubts.extend(rival.filter(|&it| it != chosen).map(|rival| [chosen, rival]));
            }
        }
        Some(chosen)
    }

    fn quotient(&mut self, size: Size, offset: i64, divisor: u64) -> Option<Size> {
        let operator = if offset < 0 { Subtract } else { Add };
        let shifted = self.term(operator, size, fixed(offset.unsigned_abs())?)?;
        self.term(Divide, shifted, fixed(divisor)?)
    }

    /// As [`Axis::padded_same`].
    fn same_padding(&mut self, axis: Axis, input: Size) -> Option<[Size; 2]> {
        let last = self.quotient(input, -1, axis.stride as u64)?;
        let start = self.term(Multiply, last, Size::Fixed(axis.stride))?;
        let end = self.term(Add, start, Size::Fixed(axis.span()))?;
        let padded = self.term(Maximum, end, input)?;
        let total = self.term(Subtract, padded, input)?;
        let before = self.quotient(total, 0, 2)?;
        Some([before, self.term(Subtract, total, before)?])
    }

    fn points(&self, part: Size, wanted: &[u64]) -> Vec<(i64, i64)> {
        self.series_of(part).into_iter().zip(wanted).map(|(x, &y)| (x as i64, y as i64)).collect()
    }

    fn among(&self, sizes: &[Size], wanted: &[u64]) -> Option<Size> {
        let is_it = |size: &Size| matches!(*size, Size::Open(it) if self.series[it] == wanted);
        sizes.iter().copied().find(is_it)
    }

    fn is_candidate(&self, size: Size) -> bool {
        self.follows_an_axis(size) && !self.follows(size, 0)
    }

    fn sources_of(&self, size: Size) -> u64 {
        match size {
            Size::Fixed(_) => 0,
            Size::Open(symbol) => self.sources[symbol],
        }
    }
}

pub(crate) fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

fn fixed(size: u64) -> Option<Size> {
    size.try_into().ok().map(Size::Fixed)
}

fn constant(series: &[u64]) -> Option<Size> {
    series.iter().all(|&it| it == series[0]).then(|| fixed(series[0]))?
}

fn divided(series: &[u64], divisors: &[u64]) -> Option<Series> {
    let exactly = |(&a, &b): (&u64, &u64)| a.checked_div(b).filter(|quotient| quotient * b == a);
    series.iter().zip(divisors).map(exactly).collect()
}
