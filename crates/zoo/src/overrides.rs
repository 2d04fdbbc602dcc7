//! The user's quantizers in the place of a network's own.

use std::sync::Arc;

use bitgrad_autograd::{Constraint, Cx, Scope, Tensor, Var};
use bitgrad_layers::quantizers::{Quantized, Quantizer, RSign, SteSign};

/// What the user has chosen.
#[derive(Debug, Default)]
pub(crate) struct Overrides {
    pub inputs: Choice,
    pub kernels: Choice,
}

#[derive(Debug, Default)]
pub(crate) enum Choice {
    #[default]
    Published,
    Float,
    Given(Arc<dyn Quantizer>),
}

/// What a network's authors have chosen.
#[derive(Clone)]
pub(crate) struct Published {
    pub input: Arc<dyn Quantizer>,
    pub kernel: Arc<dyn Quantizer>,
    /// The least value that `input` gives. The greatest is 1.
    pub least_input: f32,
    /// Whether `input` comes behind a learned threshold.
    pub has_thresholds: bool,
}

impl Default for Published {
    fn default() -> Self {
        let sign = Arc::new(SteSign::default());
        Self { input: sign.clone(), kernel: sign, least_input: -1.0, has_thresholds: false }
    }
}

impl Overrides {
    /// The quantizers of a layer's input and of its kernel.
    pub fn instead_of(&self, own: &Published) -> [Option<Arc<dyn Quantizer>>; 2] {
        let mut input = match &self.inputs {
            Choice::Published => own.input.clone(),
            Choice::Float => Arc::new(Clamp { least: own.least_input }),
            Choice::Given(quantizer) => quantizer.clone(),
        };
        if own.has_thresholds {
            input = Arc::new(RSign::new(Shared(input)));
        }
        let kernel = match &self.kernels {
            Choice::Published => Some(own.kernel.clone()),
            Choice::Float => None,
            Choice::Given(quantizer) => Some(quantizer.clone()),
        };
        [Some(input), kernel]
    }
}

/// A quantizer's range without its levels, as in the pretraining of Bi-Real Net.
#[derive(Debug)]
struct Clamp {
    least: f32,
}

impl Quantizer for Clamp {
    fn bits(&self) -> u32 {
        32
    }

    fn quantize(&self, _: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        Quantized::floats(32, &x.clamp(self.least, 1.0))
    }
}

/// Lets a quantizer that is chosen at run time be wrapped in another.
#[derive(Debug)]
struct Shared(Arc<dyn Quantizer>);

#[warn(clippy::missing_trait_methods, reason = "each must reach the inner quantizer")]
impl Quantizer for Shared {
    fn bits(&self) -> u32 {
        self.0.bits()
    }

    fn quantize(&self, cx: &Cx, x: &Tensor, variables: &[Tensor]) -> Quantized {
        self.0.quantize(cx, x, variables)
    }

    fn variables(&self, scope: Scope<'_>, channels: usize) -> Vec<Var> {
        self.0.variables(scope, channels)
    }

    fn observe(&self, cx: &Cx, x: &Tensor, variables: &[Var]) {
        self.0.observe(cx, x, variables);
    }

    fn is_per_output_channel(&self) -> bool {
        self.0.is_per_output_channel()
    }

    fn constraint(&self) -> Option<Constraint> {
        self.0.constraint()
    }
}
