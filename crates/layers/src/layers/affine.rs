//! The scale `gamma` and the shift `beta` with which a normalization layer ends.

use bitgrad_autograd::{Cx, Initializer, Scope, Tensor, Var};

use super::weight::WeightSettings;

#[derive(Clone, Debug)]
pub(super) struct Affine {
    pub gamma: Option<Var>,
    pub beta: Option<Var>,
}

impl Affine {
    /// `y * gamma + beta`, in the step's type.
    pub fn apply(&self, cx: &Cx, y: Tensor) -> Tensor {
        let y = self.gamma.iter().fold(y, |y, gamma| y * cx.read(gamma));
        self.beta.iter().fold(y, |y, beta| y + cx.read(beta)).cast(cx.dtype())
    }
}

#[derive(Debug)]
pub(super) struct AffineSettings {
    pub scale: bool,
    pub center: bool,
    pub gamma: WeightSettings,
    pub beta: WeightSettings,
}

impl Default for AffineSettings {
    fn default() -> Self {
        let [gamma, beta] = [Initializer::Ones, Initializer::Zeros].map(WeightSettings::new);
        Self { scale: true, center: true, gamma, beta }
    }
}

impl AffineSettings {
    #[track_caller]
    pub fn build(&self, scope: &mut Scope<'_>, shape: &[usize], trainable: bool) -> Affine {
        Affine {
            gamma: self.scale.then(|| self.gamma.make(scope, "gamma", shape, trainable)),
            beta: self.center.then(|| self.beta.make(scope, "beta", shape, trainable)),
        }
    }
}

/// The builder methods for a field `affine`: those for `gamma` alone, or for `beta` too.
macro_rules! affine_options {
    (gamma) => {
        /// Whether it has a `gamma`. The default is true.
        pub fn scale(mut self, scale: bool) -> Self {
            self.affine.scale = scale;
            self
        }

        super::weight::weight_options!(affine.gamma, "`gamma`": gamma_initializer, gamma_regularizer, gamma_constraint);
    };
    (gamma, beta) => {
        affine_options!(gamma);

        /// Whether it has a `beta`. The default is true.
        pub fn center(mut self, center: bool) -> Self {
            self.affine.center = center;
            self
        }

        super::weight::weight_options!(affine.beta, "`beta`": beta_initializer, beta_regularizer, beta_constraint);
    };
}
pub(super) use affine_options;
