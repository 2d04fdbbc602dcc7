//! Constraints and regularizers.

use std::rc::Rc;

use bitgrad_autograd::internal::fail;
use bitgrad_autograd::{Constraint, Error, ErrorKind, Keep, Regularizer, Tensor, custom_vjp};
use bitgrad_layers::internal::WeightSettings;

use crate::graph::{Op, Rules};
use crate::keras::options::Options;
use crate::keras::tree::Part;

/// Keras's `backend.epsilon()`.
const EPSILON: f32 = 1e-7;

/// What a layer says about one of its weights.
pub(super) fn rules(options: &mut Options, weight: &str) -> Rules {
    Rules {
        regularizer: regularizer_of(options, weight),
        constraint: options.for_training(&format!("{weight}_constraint"), constraint, |cause| {
            Constraint::new(move |w| fail(&[w], untrainable(&cause, "custom_constraint")))
        }),
    }
}

pub(super) fn read_rules(options: &mut Options, name: &str, weight: &mut WeightSettings) {
    let Rules { regularizer, constraint } = rules(options, name);
    (weight.regularizer, weight.constraint) = (regularizer, Some(constraint));
}

/// The piece of a layer that adds the penalty on its output, if it has one.
pub(super) fn activity_penalty(options: &mut Options) -> Option<Rc<Part>> {
    regularizer_of(options, "activity").map(|regularizer| options.leaf(Op::Penalty(regularizer)))
}

/// An unknown one is NaN, so that no loss passes for Keras's without it. It fails only the step that
/// needs its gradient.
fn regularizer_of(options: &mut Options, what: &str) -> Option<Regularizer> {
    options.for_training(&format!("{what}_regularizer"), regularizer, |cause| {
        Regularizer::new(move |x| {
            let (error, like) = (untrainable(&cause, "custom_regularizer"), x.detach());
            let backward = move |dy: &Tensor, _: &[Tensor; 0]| [fail(&[&like, dy], error.clone())];
            custom_vjp([x], |_| (Tensor::from(f32::NAN), []), backward)
        })
    })
}

fn untrainable(cause: &str, setting: &str) -> Error {
    let message = format!(
        "the model can predict, but not train: {cause}; supply it with `Import::{setting}`"
    );
    Error::new(ErrorKind::Unsupported, message)
}

fn regularizer(options: &mut Options) -> Option<Regularizer> {
    if let Some(supplied) = options.supplied(|custom| &custom.regularizers) {
        return supplied;
    }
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
    if let Some(supplied) = options.supplied(|custom| &custom.constraints) {
        return supplied;
    }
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
