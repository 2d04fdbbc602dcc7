//! How one axis is resampled.

use super::length::Length;

#[derive(Clone, Copy)]
pub(crate) struct Resize {
    pub axis: usize,
    pub target: Target,
    pub coordinates: Coordinates,
    pub filter: Filter,
}

#[derive(Clone, Copy)]
pub(crate) enum Target {
    /// The old length times this, rounded down. The factor itself maps the coordinates.
    Factor(f32),
    Length(Length),
}

/// Where a new cell lies among the old ones.
#[derive(Clone, Copy)]
pub(crate) enum Coordinates {
    /// The outer edges of the two axes meet.
    HalfPixel,
    /// The same, but a lone new cell lies on the first old one.
    PytorchHalfPixel,
    /// The same, but the middles meet where a factor gives no whole length.
    HalfPixelSymmetric,
    /// The centres of the first cells meet, and those of the last.
    AlignCorners,
    /// The centres of the first cells meet.
    Asymmetric,
    /// `(at + 0.5) / factor`, which TensorFlow rounds down.
    Centres,
    /// `start + at * step`.
    Line { start: f64, step: f64 },
}

#[derive(Clone, Copy)]
pub(crate) enum Filter {
    Nearest(Nearest),
    Linear,
    /// Keys's, with this coefficient. Cells past an end repeat it, unless they are excluded.
    Cubic {
        a: f32,
        excludes_outside: bool,
    },
    /// The linear one, or the cubic with this coefficient, as much wider as the axis shrinks.
    Antialiased {
        a: Option<f32>,
        excludes_outside: bool,
    },
}

/// How a coordinate is rounded.
#[derive(Clone, Copy)]
pub(crate) enum Nearest {
    Floor,
    Ceil,
    TiesDown,
    TiesUp,
}
