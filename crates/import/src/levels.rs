//! How a stand-alone quantizer reaches the products that consume it.
//!
//! Its result is followed through pools, reshapes and concatenations. A product that it reaches gets
//! [`Levels`] as its input quantizer, which turns the values back into codes and passes the gradient
//! on untouched. Moving the quantizer itself past a max pool would change which of the tied cells
//! gets the gradient.

use bitgrad_autograd::{Cx, Tensor};
use bitgrad_layers::quantizers::{Quantized, Quantizer};

/// The values that a tensor is known to hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Levels {
    grid: Grid,
    /// Dropout or noise lies between, so they are known only outside training.
    disturbed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Grid {
    Signs,
    ZeroOrOne,
    /// Whole multiples of `1 / steps`.
    Steps {
        bits: u32,
        steps: f64,
    },
}

/// What a leaf does to the levels of its inputs.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Flow {
    Mixes,
    Quantizes(Grid),
    Selects,
    Pads(f32),
    DisturbsTraining,
}

impl Flow {
    pub fn output(self, inputs: &[Option<Levels>]) -> Option<Levels> {
        match (self, Levels::common(inputs)) {
            (Self::Quantizes(grid), _) => Some(Levels { grid, disturbed: false }),
            (Self::Mixes, _) | (_, None) => None,
            (Self::Selects, levels) => levels,
            (Self::Pads(value), Some(levels)) => levels.grid.has(value).then_some(levels),
            (Self::DisturbsTraining, Some(levels)) => Some(Levels { disturbed: true, ..levels }),
        }
    }
}

impl Grid {
    fn has(self, value: f32) -> bool {
        match self {
            Self::Signs => value.abs() == 1.0,
            Self::ZeroOrOne => value == 0.0 || value == 1.0,
            Self::Steps { steps, .. } => value == 1.0 || value == 0.0 && steps == 1.0,
        }
    }
}

impl Levels {
    /// What holds for all of them.
    pub fn common(all: &[Option<Self>]) -> Option<Self> {
        all.iter().try_fold((*all.first()?)?, |common, other| {
            let other = other.filter(|other| other.grid == common.grid)?;
            Some(Self { disturbed: common.disturbed || other.disturbed, ..common })
        })
    }
}

impl Quantizer for Levels {
    fn bits(&self) -> u32 {
        match self.grid {
            Grid::Signs | Grid::ZeroOrOne => 1,
            Grid::Steps { bits, .. } => bits,
        }
    }

    fn quantize(&self, cx: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        match self.grid {
            _ if self.disturbed && cx.is_training() => Quantized::floats(self.bits(), x),
            Grid::Signs => Quantized::signs(x, x),
            Grid::ZeroOrOne => {
                let signs = x * 2.0 - 1.0;
                Quantized::signs(&signs, &signs).with_offset(1.0).scaled(0.5)
            }
            Grid::Steps { bits, steps } => {
                let codes = x * steps;
                Quantized::integers(bits, &codes.round(), &codes).scaled(1.0 / steps)
            }
        }
    }
}
