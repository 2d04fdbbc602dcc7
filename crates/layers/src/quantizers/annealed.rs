//! Quantizers that change as training goes on.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bitgrad_autograd::internal::scheduled_by_step;
use bitgrad_autograd::{Constraint, Cx, Error, ErrorKind, Scope, Tensor, Var};

use super::{Quantized, Quantizer};
use crate::floats::wide;
use crate::schedules::Schedule;

/// A schedule over the training steps that have used it, however many layers share it.
#[derive(Clone)]
struct Annealing {
    steps: Var,
    schedule: Arc<dyn Schedule>,
    range: RangeInclusive<f32>,
}

impl Annealing {
    #[track_caller]
    fn new(
        mut scope: Scope<'_>,
        name: &str,
        schedule: impl Schedule,
        range: RangeInclusive<f32>,
    ) -> Self {
        let first = schedule.at(0);
        if !range.contains(&first) {
            let message = format!("the {name} must be in {range:?}, but starts at {first}");
            scope.fail(Error::new(ErrorKind::Usage, message));
        }
        Self { steps: scope.counter("steps"), schedule: Arc::new(schedule), range }
    }

    /// A value out of range becomes NaN, which stops that step.
    fn now(&self, cx: &Cx) -> Tensor {
        let (schedule, range) = (self.schedule.clone(), self.range.clone());
        scheduled_by_step(cx, &self.steps, move |step| {
            Some(schedule.at(step)).filter(|value| range.contains(value)).unwrap_or(f32::NAN)
        })
    }
}

impl fmt::Debug for Annealing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at first", self.schedule.at(0))
    }
}

/// The sign, with IR-Net's slope: that of `max(1 / t, 1) * tanh(t * x)`. As the sharpness `t` grows,
/// it narrows from 1 everywhere to a peak at 0. It runs packed throughout.
///
/// Make one, and give each layer a clone. It counts the training steps that use it in `PATH/steps`,
/// so a checkpoint resumes the schedule.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::{layers::*, quantizers::*}};
/// let mut vars = Vars::new(Device::best(), 0);
/// let rising = |step: u64| 0.1 * 100f32.powf(step as f32 / 10_000.0);
/// let sign = AnnealedSign::new(vars.scope("annealing"), rising);
/// QuantDense::builder(vars.scope("net/dense"), 8, 4)
///     .input_quantizer(sign.clone())
///     .kernel_quantizer(sign)
///     .build();
/// ```
#[derive(Clone, Debug)]
pub struct AnnealedSign {
    sharpness: Annealing,
}

impl AnnealedSign {
    /// The paper's sharpness grows geometrically from 0.1 to 10.
    #[track_caller]
    pub fn new(scope: Scope<'_>, sharpness: impl Schedule) -> Self {
        let positive = f32::MIN_POSITIVE..=f32::MAX;
        Self { sharpness: Annealing::new(scope, "sharpness", sharpness, positive) }
    }
}

impl Quantizer for AnnealedSign {
    fn bits(&self) -> u32 {
        1
    }

    fn quantize(&self, cx: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        // Eval mode must not depend on the schedule, or it could not be exported.
        let sharpness = if cx.is_training() { self.sharpness.now(cx) } else { 1.0.into() };
        Quantized::signs(x, &((wide(x) * &sharpness).tanh() / sharpness.minimum(1.0)))
    }
}

/// Fades another quantizer in: training computes `(1 - share) * x + share * quantizer(x)`, in float.
/// Eval mode and export use that quantizer alone, so let the share reach 1 well before the end.
///
/// It counts steps as [`AnnealedSign`] does.
#[derive(Clone, Debug)]
pub struct Blended<Q> {
    quantizer: Q,
    share: Annealing,
}

impl<Q: Quantizer> Blended<Q> {
    /// `share` rises from 0 to 1.
    #[track_caller]
    pub fn new(scope: Scope<'_>, quantizer: Q, share: impl Schedule) -> Self {
        Self { quantizer, share: Annealing::new(scope, "share", share, 0.0..=1.0) }
    }
}

#[warn(clippy::missing_trait_methods, reason = "each must reach the inner quantizer")]
impl<Q: Quantizer> Quantizer for Blended<Q> {
    fn bits(&self) -> u32 {
        self.quantizer.bits()
    }

    fn quantize(&self, cx: &Cx, x: &Tensor, variables: &[Tensor]) -> Quantized {
        let quantized = self.quantizer.quantize(cx, x, variables);
        if !cx.is_training() {
            return quantized;
        }
        let share = self.share.now(cx);
        Quantized::floats(self.bits(), &((1.0 - &share) * wide(x) + share * quantized.values()))
    }

    fn variables(&self, scope: Scope<'_>, channels: usize) -> Vec<Var> {
        self.quantizer.variables(scope, channels)
    }

    fn observe(&self, cx: &Cx, x: &Tensor, variables: &[Var]) {
        self.quantizer.observe(cx, x, variables);
    }

    fn is_per_output_channel(&self) -> bool {
        self.quantizer.is_per_output_channel()
    }

    fn constraint(&self) -> Option<Constraint> {
        self.quantizer.constraint()
    }
}
