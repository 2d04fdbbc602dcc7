//! Constraints and regularizers.

use bitgrad_autograd::{Constraint, Keep, Regularizer};

use crate::config::Options;
use crate::leaf::{Kind, Leaf};

/// Keras's `backend.epsilon()`.
const EPSILON: f32 = 1e-7;

/// What a layer says about one of its weights.
#[derive(Clone, Default)]
pub(super) struct Rules {
    pub regularizer: Option<Regularizer>,
    pub constraint: Option<Constraint>,
}

impl Rules {
    pub fn of(options: &mut Options, weight: &str) -> Self {
        Self {
            regularizer: options.object(&format!("{weight}_regularizer"), regularizer),
            constraint: options.object(&format!("{weight}_constraint"), constraint),
        }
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

/// An activity regularizer.
pub(super) fn penalty(regularizer: Regularizer) -> Leaf {
    let leaf = Leaf::unary(move |cx, x| {
        cx.add_penalty(&(regularizer.apply(x) / x.dim(0).max(1) as f64));
        x.clone()
    });
    leaf.kind(Kind::Penalty)
}

fn constraint(options: &mut Options) -> Option<Constraint> {
    let axes = |options: &mut Options| options.list::<i32>("axis").unwrap_or(vec![0]);
    // Gives each slice the norm `rate * clamp(norm, low, high) + (1 - rate) * norm`.
    let rescaled = |axes: Vec<i32>, low: f32, high: f32, rate: f32| {
        Constraint::new(move |w| {
            let norm = w.square().sum(Keep(&axes[..])).sqrt();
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
