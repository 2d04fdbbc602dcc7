//! Activations: by name, as layers, and quantizers in their place.

use std::rc::Rc;

use bitgrad_autograd::{Role, Tensor};
use bitgrad_layers::Layer;
use bitgrad_layers::layers::{Activation, PRelu};

use super::quantizer;
use super::rules::Rules;
use crate::config::{Options, Part};
use crate::leaf::{Built, Kind, Leaf};

/// A layer's `activation`, which may be a function or a whole layer.
pub(super) fn under_key(options: &mut Options) -> Rc<Part> {
    let part = options.object("activation", |inner| match inner.class.as_str() {
        "linear" => Some(inner.chain([])),
        name => function(name).map(|leaf| inner.leaf(leaf)).or_else(|| inner.layer()),
    });
    options.chain(part)
}

/// One of the functions of `keras.activations`, `tf.nn`, Larq and Larq Zoo.
pub(crate) fn function(name: &str) -> Option<Leaf> {
    Some(Leaf::layer(match name {
        "softmax" | "softmax_v2" => return Some(softmax(-1)),
        "log_softmax" | "log_softmax_v2" => return Some(Leaf::unary(|_, x| x.log_softmax(-1))),
        "sigmoid" => return Some(Leaf::layer(Activation::Sigmoid).kind(Kind::Sigmoid)),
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

pub(crate) fn softmax(axis: i32) -> Leaf {
    Leaf::unary(move |_, x| x.softmax(axis)).kind(Kind::Softmax(axis))
}

pub(super) fn layer(options: &mut Options) -> Option<Leaf> {
    Some(match options.class.as_str() {
        "ReLU" => relu(options),
        "PReLU" => prelu(options),
        "LeakyReLU" => Leaf::layer(Activation::LeakyRelu(options.get("alpha").unwrap_or(0.3))),
        "ELU" => Leaf::layer(Activation::Elu(options.get("alpha").unwrap_or(1.0))),
        "ThresholdedReLU" => {
            let theta: f32 = options.get("theta").unwrap_or(1.0);
            Leaf::unary(move |_, x| x.greater(theta).select(x, 0.0))
        }
        "Softmax" => match options.list("axis").as_deref().unwrap_or(&[-1]) {
            &[axis] => softmax(axis),
            axes => {
                options.refuse_value("axis", &axes.into());
                softmax(-1)
            }
        },
        _ => return None,
    })
}

/// A quantizer that stands alone.
pub(super) fn quantizer(options: &mut Options) -> Option<Rc<Part>> {
    let quantizer::Saved { quantizer, flow } = quantizer::of_activations(options)?;
    let leaf = Leaf::unary(move |cx, x| quantizer.quantize(cx, x, &[]).values().cast(cx.dtype()));
    Some(options.leaf(leaf.flow(flow)))
}

/// Keras's special cases have other slopes at their corners than its general formula.
fn relu(options: &mut Options) -> Leaf {
    let limit: Option<f32> = options.get("max_value");
    let slope: f32 = options.get("negative_slope").unwrap_or(0.0);
    let threshold: f32 = options.get("threshold").unwrap_or(0.0);
    Leaf::unary(move |cx, x| {
        let clamped = |y: Tensor| limit.map_or(y.clone(), |limit| y.clamp(0.0, limit));
        let above = match (threshold, limit) {
            (0.0, None) if slope != 0.0 => return Activation::LeakyRelu(slope).forward(cx, x),
            (0.0, Some(6.0)) => Activation::Relu6.forward(cx, x),
            (0.0, _) => clamped(x.relu()),
            _ => clamped(x.greater(threshold).select(x, 0.0)),
        };
        if slope == 0.0 { above } else { above - (threshold - x).relu() * slope }
    })
}

fn prelu(options: &mut Options) -> Leaf {
    // The weight's shape says which axes are shared.
    options.take("shared_axes");
    let (rules, trainable) = (Rules::of(options, "alpha"), options.place.trainable);
    Leaf::new(vec![("alpha", Role::Param)], move |scope, site| {
        let Rules { regularizer, constraint } = rules.clone();
        let builder = PRelu::builder(scope, site.weights[0].shape()).trainable(trainable);
        Ok(Built::layer(
            builder.alpha_regularizer(regularizer).alpha_constraint(constraint).build(),
        ))
    })
}
