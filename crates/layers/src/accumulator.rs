//! The type in which a product of codes is corrected for their zero points, so that it stays exact.

use bitgrad_autograd::{DType, Tensor};

use crate::floats::wide;

/// Up to here `f32` has every integer.
const EXACT_IN_F32: f64 = (1 << f32::MANTISSA_DIGITS) as f64;

/// Holds `sum (x + a)(w + b)` while it is put together from sums of the codes `x` and `w` alone.
///
/// An offset may be half an integer, as where an even number of levels lies around 0. An `i32`
/// then counts halves.
#[derive(Clone, Copy)]
pub(crate) struct Accumulator {
    /// `None` where no factor is a narrow integer, and the sums are what the product gives.
    pub dtype: Option<DType>,
    /// What [`finish`](Self::finish) gives.
    float: DType,
    /// What each factor is multiplied by, to make its offsets whole.
    multipliers: [f64; 2],
}

/// One side of a product.
#[derive(Clone, Copy)]
pub(crate) struct Factor {
    pub dtype: DType,
    /// What is added to its codes.
    pub offset: f64,
    /// What its padding is, before the offset is added.
    pub pad: f64,
}

impl Accumulator {
    /// For sums of `depth` terms, which end as `float`: `F32` or `F64`.
    pub fn new(factors: [Factor; 2], depth: usize, float: DType) -> Self {
        let is_wide = factors.iter().any(|factor| factor.dtype == DType::F64);
        let in_floats = Self {
            dtype: Some(if is_wide { DType::F64 } else { float }),
            float,
            multipliers: [1.0; 2],
        };
        if !factors.iter().any(|factor| factor.dtype.is_narrow_integer()) {
            return Self { dtype: None, ..in_floats };
        }
        let [Some((a, first)), Some((b, second))] = factors.map(Factor::reach) else {
            return in_floats;
        };
        let largest = depth as f64 * a * first * b * second;
        let is_corrected = factors.iter().any(|factor| factor.offset != 0.0 || factor.pad != 0.0);
        if largest > i32::MAX.into() {
            Self { dtype: Some(DType::F64), ..in_floats }
        } else if largest > EXACT_IN_F32 && is_corrected {
            Self { dtype: Some(DType::I32), multipliers: [first, second], float }
        } else {
            in_floats
        }
    }

    /// Codes, in a type in which their totals are exact.
    pub fn widened(&self, codes: &Tensor) -> Tensor {
        self.dtype.map_or_else(|| wide(codes), |dtype| codes.cast(dtype))
    }

    /// `sums` plus each tensor times its number. The numbers are offsets of the factor on `side`.
    /// Every sum must pass here once for each side.
    pub fn corrected(&self, side: usize, sums: Tensor, terms: Vec<(Tensor, f64)>) -> Tensor {
        let multiplier = self.multipliers[side];
        let mut sums = if multiplier == 1.0 { sums } else { sums * multiplier as i32 };
        for (totals, offset) in terms {
            sums = sums
                + match self.dtype {
                    Some(DType::I32) => totals * (offset * multiplier) as i32,
                    _ => totals * offset,
                };
        }
        sums
    }

    /// The corrected sums as floats, rounded once.
    pub fn finish(&self, sums: Tensor) -> Tensor {
        let unit = 1.0 / (self.multipliers[0] * self.multipliers[1]);
        let sums = if self.dtype.is_some() { sums.cast(self.float) } else { sums };
        if unit == 1.0 { sums } else { sums * unit }
    }
}

impl Factor {
    /// One without padding.
    pub fn new(codes: &Tensor, offset: f64) -> Self {
        Self { dtype: codes.dtype(), offset, pad: 0.0 }
    }

    /// Whether the product itself can pad with [`pad`](Self::pad).
    pub fn holds_pad(self) -> bool {
        let is_inside = |codes: std::ops::RangeInclusive<i32>| codes.contains(&(self.pad as i32));
        self.pad.fract() == 0.0 && self.dtype.codes().is_some_and(is_inside)
    }

    /// A limit on what one element adds to the magnitude of any term, and the multiplier that makes
    /// all whole. `None` for floats, and for offsets that no multiplier suits.
    fn reach(self) -> Option<(f64, f64)> {
        let (codes, Self { offset, pad, .. }) = (self.dtype.codes()?, self);
        let makes_whole = |by: &f64| (offset * by).fract() == 0.0 && (pad * by).fract() == 0.0;
        let largest = f64::from((-codes.start()).max(*codes.end()));
        let apart = if self.holds_pad() { 0.0 } else { pad.abs() };
        Some((largest + apart + offset.abs(), [1.0, 2.0].into_iter().find(makes_whole)?))
    }
}
