//! Activations: by name, as layers, and quantizers in their place.

use std::rc::Rc;

use bitgrad_layers::layers::Activation;

use super::rules::rules;
use crate::graph::{Math, Op};
use crate::keras::options::Options;
use crate::keras::tree::Part;

/// A layer's `activation`, which may be a function or a whole layer.
pub(super) fn under_key(options: &mut Options) -> Rc<Part> {
    let part = options.object("activation", |inner| match inner.class.as_str() {
        "linear" => Some(inner.chain([])),
        _ => inner.layer().or_else(|| function(&inner.class).map(|math| inner.leaf(math))),
    });
    options.chain(part)
}

/// One of the functions of `keras.activations`, `tf.nn`, Larq and Larq Zoo.
pub(crate) fn function(name: &str) -> Option<Math> {
    Some(Math::Activation(match name {
        "softmax" | "softmax_v2" => return Some(Math::Softmax(-1)),
        "log_softmax" | "log_softmax_v2" => return Some(Math::LogSoftmax(-1)),
        "sigmoid" => Activation::Sigmoid,
        "relu" => Activation::Relu,
        "relu6" => Activation::Relu6,
        "leaky_relu" => Activation::LeakyRelu(0.2),
        "elu" => Activation::Elu(1.0),
        "selu" => Activation::Selu,
        "gelu" => Activation::Gelu,
        "swish" | "silu" => Activation::Swish,
        "mish" => Activation::Mish,
        "hard_sigmoid" => Activation::HardSigmoid,
        "softplus" => Activation::Softplus,
        "softsign" => Activation::Softsign,
        "exponential" | "exp" => Activation::Exponential,
        "tanh" => Activation::Tanh,
        "hard_tanh" => Activation::HardTanh,
        "leaky_tanh" => Activation::LeakyTanh(0.2),
        "clip_by_value_activation" => Activation::Clamp(0.0, 1.0),
        _ => return None,
    }))
}

pub(super) fn layer(options: &mut Options) -> Option<Op> {
    Some(Op::Math(match options.class.as_str() {
        "ReLU" => Math::Relu {
            limit: options.get("max_value"),
            slope: options.get("negative_slope").unwrap_or(0.0),
            threshold: options.get("threshold").unwrap_or(0.0),
        },
        "PReLU" => {
            // The weight's shape says which axes are shared.
            options.take("shared_axes");
            return Some(Op::PRelu(rules(options, "alpha")));
        }
        "LeakyReLU" => Math::Activation(Activation::LeakyRelu(options.get("alpha").unwrap_or(0.3))),
        "ELU" => Math::Activation(Activation::Elu(options.get("alpha").unwrap_or(1.0))),
        "ThresholdedReLU" => Math::Threshold(options.get("theta").unwrap_or(1.0)),
        "Softmax" => {
            let axes = options.list("axis").unwrap_or(vec![-1]);
            Math::Softmax(options.only_axis(&axes))
        }
        _ => return None,
    }))
}
