//! Constraints and regularizers.

use bitgrad_autograd::{Constraint, Keep, Regularizer};

use crate::graph::Rules;
use crate::keras::options::Options;

/// Keras's `backend.epsilon()`.
const EPSILON: f32 = 1e-7;

/// What a layer says about one of its weights.
pub(super) fn rules(options: &mut Options, weight: &str) -> Rules {
    Rules {
        regularizer: options.object(&format!("{weight}_regularizer"), regularizer),
        constraint: options.object(&format!("{weight}_constraint"), constraint),
    }
}

pub(super) fn regularizer(options: &mut Options) -> Option<Regularizer> {
    Some(match options.class.as_str() {
        "L1" | "l1" => Regularizer::l1(options.get("l1").unwrap_or(0.01)),
        "L2" | "l2" => Regularizer::l2(options.get("l2").unwrap_or(0.01)),
        "l1_l2" => Regularizer::l1_l2(0.01, 0.01),
        "L1L2" => l1_l2(options),
        _ => return None,
    })
}

pub(super) fn l1_l2(options: &mut Options) -> Regularizer {
    Regularizer::l1_l2(options.get("l1").unwrap_or(0.0), options.get("l2").unwrap_or(0.0))
}

fn constraint(options: &mut Options) -> Option<Constraint> {
    let axes = |options: &mut Options| options.list::<i32>("axis").unwrap_or(vec![0]);
    // Gives each slice the norm `rate * clamp(norm, low, high) + (1 - rate) * norm`.
    let rescaled = |axes: Vec<i32>, low: f32, high: f32, rate: f32| {
        Constraint::new(move |w| {
            let norm = w.norm(Keep(&axes[..]));
            w * ((norm.clamp(low, high) * rate + &norm * (1.0 - rate)) / (norm + EPSILON))
        })
    };
    Some(match options.class.as_str() {
        "WeightClip" | "weight_clip" => Constraint::clip(options.get("clip_value").unwrap_or(1.0)),
        "NonNeg" | "non_neg" => Constraint::non_negative(),
        "MaxNorm" | "max_norm" => {
            rescaled(axes(options), 0.0, options.get("max_value").unwrap_or(2.0), 1.0)
        }
        "UnitNorm" | "unit_norm" => rescaled(axes(options), 1.0, 1.0, 1.0),
        "MinMaxNorm" | "min_max_norm" => {
            let (low, high) =
                (options.get("min_value").unwrap_or(0.0), options.get("max_value").unwrap_or(1.0));
            rescaled(axes(options), low, high, options.get("rate").unwrap_or(1.0))
        }
        _ => return None,
    })
}
