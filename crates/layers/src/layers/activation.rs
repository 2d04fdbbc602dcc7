use bitgrad_autograd::internal::named_if_alone;
use bitgrad_autograd::{Cx, Tensor};

use crate::Layer;
use crate::final_activation::mark_probabilities;
use crate::floats::{floats, wide};

/// Keras's and Larq's activation functions. Each is a [`Layer`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `x`.
    #[default]
    Linear,
    /// `max(x, 0)`.
    Relu,
    /// `Relu`, limited to 6, with slope 0 at both corners.
    Relu6,
    /// `x` where it is positive, and this factor times `x` elsewhere.
    LeakyRelu(f32),
    /// `x` where it is positive, and this factor times `exp(x) - 1` elsewhere.
    Elu(f32),
    /// The scaled `Elu` of self-normalizing networks.
    Selu,
    /// `x` times the normal distribution function.
    Gelu,
    /// `x * sigmoid(x)`, also called SiLU.
    Swish,
    /// `x * tanh(softplus(x))`.
    Mish,
    /// `1 / (1 + exp(-x))`. Losses that take logits refuse its result.
    Sigmoid,
    /// Keras 2's: `0.2 x + 0.5`, clamped to `[0, 1]`. Losses that take logits refuse its result.
    HardSigmoid,
    /// Probabilities along the last axis. Losses that take logits refuse its result.
    Softmax,
    /// `log(1 + exp(x))`.
    Softplus,
    /// `x / (1 + |x|)`.
    Softsign,
    /// `exp(x)`.
    Exponential,
    /// The hyperbolic tangent.
    Tanh,
    /// `Clamp(-1.0, 1.0)`.
    HardTanh,
    /// Slope 1 within `[-1, 1]`, and this slope outside. At ±1 the two add up, as in Larq.
    LeakyTanh(f32),
    /// Limits `x` to a range, with slope 1 at both ends.
    Clamp(f32, f32),
}

impl Layer for Activation {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        named_if_alone(cx, &format!("{self:?}"), || self.of(&floats(cx, x)))
    }
}

impl Activation {
    fn of(self, x: &Tensor) -> Tensor {
        match self {
            Self::Linear => x.clone(),
            Self::Relu => x.relu(),
            Self::Relu6 => x.greater_equal(6.0).select(6.0, x.relu()),
            Self::LeakyRelu(slope) => x.greater(0.0).select(x, x * slope),
            Self::Elu(alpha) => x.greater(0.0).select(x, decay(x) * alpha),
            Self::Selu => x.less(0.0).select(decay(x) * 1.673_263_2, x) * 1.050_701,
            Self::Gelu => x * normal_distribution(&wide(x)).cast(x.dtype()),
            Self::Swish => x * x.sigmoid(),
            Self::Mish => x * x.softplus().tanh(),
            Self::Sigmoid => x.sigmoid(),
            Self::HardSigmoid => {
                mark_probabilities((x * 0.2 + 0.5).clamp(0.0, 1.0), Some("hard sigmoid"))
            }
            Self::Softmax => x.softmax(-1),
            Self::Softplus => x.softplus(),
            Self::Softsign => x / (x.abs() + 1.0),
            Self::Exponential => x.exp(),
            Self::Tanh => x.tanh(),
            Self::HardTanh => x.clamp(-1.0, 1.0),
            Self::LeakyTanh(slope) => {
                x.clamp(-1.0, 1.0) + (x.maximum(1.0) + x.minimum(-1.0)) * slope
            }
            Self::Clamp(low, high) => x.clamp(low, high),
        }
    }
}

/// `exp(x) - 1` for negative `x`. Elsewhere it must not overflow, or a zero gradient would turn into NaN.
fn decay(x: &Tensor) -> Tensor {
    x.minimum(0.0).exp() - 1.0
}

/// Formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8.
fn normal_distribution(x: &Tensor) -> Tensor {
    const TERMS: [f64; 4] = [-1.821_255_978, 1.781_477_937, -0.356_563_782, 0.319_381_530];
    let t = 1.0 / (x.abs() * 0.231_641_9 + 1.0);
    let series = TERMS.into_iter().fold(&t * 1.330_274_429, |sum, term| (sum + term) * &t);
    let tail = series * (x.square() * -0.5).exp() / std::f64::consts::TAU.sqrt();
    x.less(0.0).select(&tail, 1.0 - &tail)
}
