//! Learned step size quantization (Esser et al., 2020).

use bitgrad_autograd::internal::{Extents, Requirement, refuse};
use bitgrad_autograd::{Constraint, Cx, Error, ErrorKind, Initializer, Scope, Tensor, Var};

use super::{Quantized, Quantizer};
use crate::floats::wide;

/// Keeps a step that passes through 0 from dividing by it.
const LEAST_STEP: f64 = 1e-12;

/// Evenly spaced levels of 1 to 8 bits, whose distance is learned: LSQ.
///
/// The values are `clamp(round(x / step), low, high) * step`, with slope 1 where `x / step` lies
/// within the limits. Signed codes run from `-2^(bits - 1)` to `2^(bits - 1) - 1`, and unsigned ones
/// from 0 to `2^bits - 1`. One signed bit is ±1.
///
/// The parameter `step` counts by its magnitude. Its gradient is scaled by `1 / sqrt(n * high)`, for
/// the `n` weights, or features of a sample, that share it. While it is 0, it stands for
/// `2 mean|x| / sqrt(high)`, which the first training step stores. Activations have no step before
/// that, so to evaluate, freeze or export them is an error, unless they have an
/// [`initial_step`](Self::initial_step).
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::{layers::*, quantizers::*}};
/// let mut vars = Vars::new(Device::best(), 0);
/// let int8 = QuantDense::builder(vars.scope("dense"), 8, 4)
///     .input_quantizer(Lsq::activations(8).signed(true))
///     .kernel_quantizer(Lsq::weights(8).per_channel())
///     .build();
/// assert_eq!(vars.find("dense/kernel_quantizer/step").unwrap().shape(), [4]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lsq {
    bits: u32,
    for_weights: bool,
    signed: bool,
    per_channel: bool,
    initial_step: f32,
}

impl Lsq {
    /// Unsigned, as suits the result of a ReLU, with one step for the tensor.
    pub fn activations(bits: u32) -> Self {
        Self { bits, for_weights: false, signed: false, per_channel: false, initial_step: 0.0 }
    }

    /// Signed, with one step for the tensor.
    pub fn weights(bits: u32) -> Self {
        Self { for_weights: true, signed: true, ..Self::activations(bits) }
    }

    /// Whether there are negative levels.
    #[must_use]
    pub fn signed(self, signed: bool) -> Self {
        Self { signed, ..self }
    }

    /// With a step for each output channel of a kernel, or for each channel of activations. Only a
    /// depthwise layer can multiply such activations as codes.
    #[must_use]
    pub fn per_channel(self) -> Self {
        Self { per_channel: true, ..self }
    }

    /// The step to start with, in place of the one that the data suggests.
    #[must_use]
    pub fn initial_step(self, step: f32) -> Self {
        Self { initial_step: step, ..self }
    }

    /// The least and the greatest code.
    fn limits(&self) -> [f64; 2] {
        let levels = f64::from(self.bits).exp2();
        match self.signed {
            true if self.bits == 1 => [-1.0, 1.0],
            true => [-levels / 2.0, levels / 2.0 - 1.0],
            false => [0.0, levels - 1.0],
        }
    }

    /// `step`, with what `x` suggests where that is 0.
    fn step_or_first(&self, step: &Tensor, x: &Tensor) -> Tensor {
        let shared = 0..x.rank().saturating_sub(self.per_channel.into());
        let magnitude = wide(x).abs().mean(shared.collect::<Vec<_>>());
        step.equal(0.0).select(magnitude * (2.0 / self.limits()[1].sqrt()), step)
    }
}

/// A sample's result must not depend on the rest of its batch, so activations take no step from `x`.
/// Where training has seen only zeros, they have the largest step of any channel.
fn step_or_largest(cx: &Cx, step: &Tensor) -> Tensor {
    let largest = step.detach().abs().max(..);
    let is_unknown = largest.equal(0.0);
    if !cx.is_training() {
        refuse(step, is_unknown.clone(), Requirement::KnownStep);
    }
    step.equal(0.0).select(is_unknown.select(1.0, largest), step)
}

impl Quantizer for Lsq {
    fn bits(&self) -> u32 {
        self.bits
    }

    fn variables(&self, mut scope: Scope<'_>, channels: usize) -> Vec<Var> {
        if self.bits > 8 || !(0.0..f32::INFINITY).contains(&self.initial_step) {
            let message = format!("{self:?} needs from 1 to 8 bits, and a positive step");
            scope.fail(Error::new(ErrorKind::Usage, message));
        }
        let shape = if self.per_channel { vec![channels] } else { Vec::new() };
        vec![scope.var("step", shape).initializer(Initializer::Constant(self.initial_step)).param()]
    }

    fn observe(&self, cx: &Cx, x: &Tensor, variables: &[Var]) {
        if self.initial_step == 0.0 {
            cx.write(&variables[0], &self.step_or_first(&cx.read(&variables[0]).detach(), x));
        }
    }

    fn quantize(&self, cx: &Cx, x: &Tensor, variables: &[Tensor]) -> Quantized {
        let [step] = variables else {
            let message =
                "`Lsq` learns its step, so it must be part of a layer, such as `Quantize`";
            return Quantized::floats(self.bits, &cx.fail(Error::new(ErrorKind::Usage, message)));
        };
        let (x, [low, high]) = (wide(x), self.limits());
        let learned = match self.for_weights {
            true if !cx.is_training() => self.step_or_first(step, &x),
            _ => step_or_largest(cx, step),
        };
        let learned = learned.abs().maximum(LEAST_STEP);
        let step = learned.detach();
        let levels = x.detach() / &step;
        let is_sign = self.bits == 1 && self.signed;
        let codes = if is_sign {
            levels.less(0.0).select(-1.0, 1.0)
        } else {
            levels.round().clamp(low, high)
        };

        // With the scale held, the step's gradient is no small difference of two large sums.
        let is_inside = levels.greater_equal(low) & levels.less_equal(high);
        let samples = if self.for_weights { 1 } else { x.dims().first().copied().unwrap_or(1) };
        let sharers = x.elements() / (samples * step.elements()).max(1);
        let slope =
            (&codes - is_inside.select(&levels, 0.0)) / (sharers.max(1) as f64 * high).sqrt();
        let surrogate = (is_inside.select(&x, 0.0) + learned * slope) * (1.0 / &step);

        let quantized = match self.bits {
            1 if is_sign => Quantized::signs(&levels, &surrogate),
            1 => Quantized::signs(&(codes - 0.5), &(surrogate * 2.0)).with_offset(1.0).scaled(0.5),
            bits => Quantized::rounded(bits, [low, high], &levels, &surrogate),
        };
        quantized.scaled(step)
    }

    fn is_per_output_channel(&self) -> bool {
        self.per_channel
    }

    fn constraint(&self) -> Option<Constraint> {
        None
    }
}
