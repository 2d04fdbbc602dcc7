//! Sums and maxima, as ways to combine elements.

use core::marker::PhantomData;
use core::ops::Add;

use bytemuck::{Pod, Zeroable};

use super::LINE;

/// A way to combine elements.
pub(super) trait Combine {
    type Element: Pod + Send + Sync;
    type Total: Pod + Send;
    const START: Self::Total;
    /// The total of one element, which lies at this offset in its slab.
    fn of(element: Self::Element, offset: u32) -> Self::Total;
    fn merge(a: Self::Total, b: Self::Total) -> Self::Total;
    /// The sum, or the maximum, of a slab with this total.
    fn value(total: Self::Total, slab: &[Self::Element]) -> Self::Element;

    /// The offset of the maximum.
    #[inline]
    fn offset(_: Self::Total) -> u32 {
        unreachable!("a sum has no position")
    }

    /// What a [`Band`](super::Band) makes of one column that is folded [`LINE`] times, but quicker. The first
    /// of the values lies at this offset.
    fn of_line(values: &[Self::Element], offset: u32) -> Self::Total;
}

/// A sum whose totals stay in registers. Zeros fill the last line, and change no total.
#[inline(always)]
fn sum_line<C: Combine>(values: &[C::Element]) -> C::Total {
    let (mut totals, (lines, rest)) = ([C::START; LINE], values.as_chunks::<LINE>());
    macro_rules! lanes {
        ($count:expr, |$lane:ident| $term:expr) => {
            for $lane in 0..$count {
                totals[$lane] = C::merge(totals[$lane], $term);
            }
        };
    }
    for line in lines {
        let line = *line;
        lanes!(LINE, |lane| C::of(line[lane], 0));
    }
    if !rest.is_empty() {
        let mut line = [C::Element::zeroed(); LINE];
        line[..rest.len()].copy_from_slice(rest);
        lanes!(LINE, |lane| C::of(line[lane], 0));
    }
    lanes!(LINE / 2, |lane| totals[lane + LINE / 2]);
    lanes!(LINE / 4, |lane| totals[lane + LINE / 4]);
    lanes!(LINE / 8, |lane| totals[lane + LINE / 8]);
    let [a, b, c, d, e, f, g, h, ..] = totals;
    let four = |a, b, c, d| C::merge(C::merge(a, b), C::merge(c, d));
    C::merge(four(a, e, c, g), four(b, f, d, h))
}

pub(super) struct Sum<T>(PhantomData<T>);

macro_rules! sums {
    ($($element:ty => $total:ty, $add:expr;)+) => {$(
        impl Combine for Sum<$element> {
            type Element = $element;
            type Total = $total;
            const START: $total = 0 as $total;

            #[inline(always)]
            fn of(element: $element, _: u32) -> $total {
                element.into()
            }

            #[inline(always)]
            fn merge(a: $total, b: $total) -> $total {
                $add(a, b)
            }

            fn value(total: $total, _: &[$element]) -> $element {
                total as $element
            }

            #[inline(always)]
            fn of_line(values: &[$element], _: u32) -> $total {
                sum_line::<Self>(values)
            }
        }
    )+};
}

sums! {
    f32 => f64, f64::add;
    f64 => f64, f64::add;
    i32 => i32, i32::wrapping_add;
}

/// An element's rank and then its earliness make one integer, so the order of merges is free.
pub(super) struct FirstMaximum<T>(PhantomData<T>);

/// An integer that sorts as a float does, with the zeros equal and NaN above all.
macro_rules! float_rank {
    ($x:ident, $rank:ty) => {{
        let (signed, magnitude) = ($x.to_bits().cast_signed(), $x.abs().to_bits().cast_signed());
        let rank = if signed < 0 { -magnitude } else { signed };
        if $x.is_nan() { <$rank>::MAX } else { rank }
    }};
}

macro_rules! maxima {
    ($($element:ty => $total:ty, |$x:ident| -> $rank:ty $body:block)+) => {$(
        impl FirstMaximum<$element> {
            #[inline(always)]
            fn rank($x: $element) -> $rank $body
        }

        impl Combine for FirstMaximum<$element> {
            type Element = $element;
            type Total = $total;
            const START: $total = <$total>::MIN;

            #[inline(always)]
            fn of(element: $element, offset: u32) -> $total {
                <$total>::from(Self::rank(element)) << 32 | <$total>::from(!offset)
            }

            #[inline(always)]
            fn merge(a: $total, b: $total) -> $total {
                a.max(b)
            }

            fn value(total: $total, slab: &[$element]) -> $element {
                slab[Self::offset(total) as usize]
            }

            fn offset(total: $total) -> u32 {
                !(total as u32)
            }

            /// Two passes in lanes as wide as the elements cost less than one in wider lanes.
            #[inline(always)]
            fn of_line(values: &[$element], first: u32) -> $total {
                let (mut highest, mut earliest) = (<$rank>::MIN, u32::MAX);
                for &x in values {
                    highest = highest.max(Self::rank(x));
                }
                for (at, &x) in values.iter().enumerate() {
                    let is_lower = u32::from(Self::rank(x) != highest);
                    earliest = earliest.min(at as u32 | is_lower.wrapping_neg());
                }
                Self::of(values[earliest as usize], first + earliest)
            }
        }
    )+};
}

maxima! {
    f32 => i64, |x| -> i32 { float_rank!(x, i32) }
    f64 => i128, |x| -> i64 { float_rank!(x, i64) }
    i32 => i64, |x| -> i32 { x }
}

/// The first maximum without its position. So it must meet the elements in order, or as a line.
#[cfg(feature = "std")]
pub(super) struct Maximum<T>(PhantomData<T>);

macro_rules! plain_maxima {
    ($($float:ty, $signed:ty, $unsigned:ty;)+) => {$(
        #[cfg(feature = "std")]
        impl Combine for Maximum<$float> {
            type Element = $float;
            type Total = $float;
            const START: $float = <$float>::NEG_INFINITY;

            #[inline(always)]
            fn of(element: $float, _: u32) -> $float {
                element
            }

            #[inline(always)]
            fn merge(a: $float, b: $float) -> $float {
                if (b <= a) | a.is_nan() { a } else { b }
            }

            fn value(total: $float, _: &[$float]) -> $float {
                total
            }

            /// Compares bits, and looks for the first only if zeros or NaNs may tie.
            #[inline(always)]
            fn of_line(values: &[$float], _: u32) -> $float {
                let (mut positive, mut least, mut most) = (<$signed>::MIN, <$unsigned>::MAX, 0);
                for x in values {
                    positive = positive.max(x.to_bits().cast_signed());
                    (least, most) = (least.min(x.to_bits()), x.to_bits().max(most));
                }
                let bits = if positive >= 0 { positive.cast_unsigned() } else { least };
                let peak = <$float>::from_bits(bits);
                if peak.abs() > 0.0 && !<$float>::from_bits(most).is_nan() {
                    return peak;
                }
                FirstMaximum::<$float>::value(FirstMaximum::<$float>::of_line(values, 0), values)
            }
        }
    )+};
}

plain_maxima! {
    f32, i32, u32;
    f64, i64, u64;
}
