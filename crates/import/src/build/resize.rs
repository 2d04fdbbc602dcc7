//! Resamples an axis as a weighted sum of a few gathers.

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Cx, Error, ErrorKind, Interpolation, Result, Tensor};

use super::lengths::length;
use crate::graph::{Coordinates, Filter, Nearest, Resize, Target};

/// The tables are made on the host, whatever the limits on running a model are.
pub(super) const MAX_LENGTH: usize = 1 << 20;

/// How many cells a filter may reach on each side. Each is a gather.
const MAX_REACH: usize = 128;

pub(super) fn apply(cx: &Cx, resize: &Resize, operands: &[Tensor]) -> Tensor {
    resized(resize, operands).unwrap_or_else(|error| cx.fail(error))
}

fn resized(resize: &Resize, operands: &[Tensor]) -> Result<Tensor> {
    let (x, axis) = (&operands[0], resize.axis);
    // After an earlier error, it may be a stand-in of any rank.
    let old = x.dims().get(axis).copied().unwrap_or(0);
    let (new, factor) = match resize.target {
        Target::Factor(factor) => ((old as f32 * factor) as usize, f64::from(factor)),
        Target::Length(new) => {
            let new = length(new, operands).max(0) as usize;
            (new, new as f64 / old as f64)
        }
    };
    if old == 0 || !(1..=MAX_LENGTH).contains(&new) {
        let message = format!("cannot resize {old} cells to {new}; choose from 1 to {MAX_LENGTH}");
        return Err(Error::new(ErrorKind::Shape, message));
    }
    if let Some(interpolation) =
        as_interpolation(resize, new).filter(|_| (1..x.rank() - 1).contains(&axis))
    {
        let mut sizes = x.dims()[1..x.rank() - 1].to_vec();
        sizes[axis - 1] = new;
        return Ok(x.resize(&sizes[..], interpolation));
    }
    let sources: Vec<f64> =
        (0..new).map(|at| source(resize, at as f64, [old as f64, new as f64], factor)).collect();
    let inside = |cell: f64| cell.clamp(0.0, old as f64 - 1.0);
    let gathered = |cell: &dyn Fn(f64) -> f64| -> Result<Tensor> {
        let cells: Vec<i32> = sources.iter().map(|&source| inside(cell(source)) as i32).collect();
        let repeats = |(at, &cell): (usize, &i32)| cell as usize == at / (new / old);
        if new.is_multiple_of(old) && cells.iter().enumerate().all(repeats) {
            return Ok(x.repeat(axis, new / old));
        }
        Ok(x.gather(axis, &Tensor::from_vec(cells, [new])?))
    };
    let (a, excludes_outside, narrowing) = match resize.filter {
        Filter::Nearest(nearest) => return gathered(&|source| rounded(nearest, source)),
        Filter::Linear => (None, false, 1.0),
        Filter::Cubic { a, excludes_outside } => (Some(a), excludes_outside, 1.0),
        Filter::Antialiased { a, excludes_outside } => (a, excludes_outside, factor.min(1.0)),
    };
    let support = if a.is_some() { 2.0 } else { 1.0 };
    let reach = (support / narrowing).ceil() as usize;
    if reach > MAX_REACH || reach * new > 2 * MAX_LENGTH {
        let message = format!("antialiasing cannot shrink {old} cells to {new} at once");
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let taps: Vec<f64> = (1..=2 * reach).map(|tap| tap as f64 - reach as f64).collect();
    let weight = |source: f64, tap: f64| {
        let cell = source.floor() + tap;
        if excludes_outside && cell != inside(cell) {
            0.0
        } else {
            kernel(a.map(f64::from), ((source - cell).abs() * narrowing).min(support))
        }
    };
    let total = |&source: &f64| taps.iter().map(|&tap| weight(source, tap)).sum();
    let totals: Vec<f64> = sources.iter().map(total).collect();
    let shape = [vec![new], vec![1; x.rank().saturating_sub(axis + 1)]].concat();
    let term = |&tap: &f64| -> Result<Tensor> {
        let share = |(&source, total): (&f64, &f64)| (weight(source, tap) / total) as f32;
        let weights = Tensor::from_vec(sources.iter().zip(&totals).map(share).collect(), &shape)?;
        Ok(gathered(&|source| source.floor() + tap)? * weights)
    };
    taps[1..].iter().try_fold(term(&taps[0])?, |sum, tap| Ok(sum + term(tap)?))
}

/// The method of [`Tensor::resize`] that does the same. An export can leave its sizes open.
fn as_interpolation(resize: &Resize, new: usize) -> Option<Interpolation> {
    // It maps the coordinates by the lengths, which only a whole factor always agrees with.
    if matches!(resize.target, Target::Factor(factor) if factor.fract() != 0.0) {
        return None;
    }
    match (resize.filter, resize.coordinates) {
        (Filter::Linear, Coordinates::PytorchHalfPixel) if new == 1 => None,
        (Filter::Linear, Coordinates::HalfPixel | Coordinates::PytorchHalfPixel) => {
            Some(Interpolation::Bilinear)
        }
        (Filter::Linear, Coordinates::AlignCorners) => Some(Interpolation::BilinearAlignCorners),
        (Filter::Nearest(Nearest::Floor), Coordinates::Asymmetric)
            if matches!(resize.target, Target::Length(_)) =>
        {
            Some(Interpolation::NearestFloor)
        }
        _ => None,
    }
}

fn source(resize: &Resize, at: f64, [old, new]: [f64; 2], factor: f64) -> f64 {
    // Whole numbers are divided last, so that a source on a cell or on a tie is exact.
    let shrunk = |at: f64| match resize.target {
        Target::Factor(_) => at / factor,
        Target::Length(_) => at * old / new,
    };
    match resize.coordinates {
        Coordinates::PytorchHalfPixel | Coordinates::AlignCorners if new == 1.0 => 0.0,
        Coordinates::HalfPixel | Coordinates::PytorchHalfPixel => shrunk(at + 0.5) - 0.5,
        Coordinates::HalfPixelSymmetric => shrunk(at + 0.5) - 0.5 + (old - shrunk(new)) / 2.0,
        Coordinates::AlignCorners => at * (old - 1.0) / (new - 1.0),
        Coordinates::Asymmetric => shrunk(at),
        Coordinates::Centres => shrunk(at + 0.5),
        Coordinates::Line { start, step } => start + at * step,
    }
}

fn rounded(nearest: Nearest, source: f64) -> f64 {
    match nearest {
        Nearest::Floor => source.floor(),
        Nearest::Ceil => source.ceil(),
        Nearest::TiesDown => (source - 0.5).ceil(),
        Nearest::TiesUp => (source + 0.5).floor(),
    }
}

/// The triangle, or the cubic with the coefficient `a`, at a distance within its support.
fn kernel(a: Option<f64>, distance: f64) -> f64 {
    match a {
        None => 1.0 - distance,
        Some(a) if distance <= 1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance.powi(2) + 1.0,
        Some(a) => a * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
    }
}
