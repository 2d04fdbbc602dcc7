use std::sync::Arc;

use bitgrad_autograd::{Constraint, Initializer, Regularizer, Scope, Tensor, Var};

use crate::quantizers::{Attached, Quantizer};

/// What can be said about one variable of a layer.
#[derive(Clone, Debug)]
pub struct WeightSettings {
    /// How it gets its first value.
    pub initializer: Initializer,
    /// Takes the initializer's place.
    pub value: Option<Tensor>,
    /// A penalty on it.
    pub regularizer: Option<Regularizer>,
    /// `None` for the quantizer's.
    pub constraint: Option<Option<Constraint>>,
    /// What it goes through before it is used.
    pub quantizer: Option<Arc<dyn Quantizer>>,
}

impl WeightSettings {
    /// With nothing else.
    pub fn new(initializer: Initializer) -> Self {
        Self { initializer, value: None, regularizer: None, constraint: None, quantizer: None }
    }

    #[track_caller]
    pub(super) fn make(
        &self,
        scope: &mut Scope<'_>,
        name: &str,
        shape: &[usize],
        trainable: bool,
    ) -> Var {
        self.make_quantized(scope, name, shape, trainable, None)
    }

    #[track_caller]
    pub(super) fn make_quantized(
        &self,
        scope: &mut Scope<'_>,
        name: &str,
        shape: &[usize],
        trainable: bool,
        attached: Option<Attached>,
    ) -> Var {
        let constraint =
            self.constraint.clone().unwrap_or_else(|| self.quantizer.as_ref()?.constraint());
        let mut var =
            scope.var(name, shape).constraint(constraint).regularizer(self.regularizer.clone());
        var = match &self.value {
            Some(value) => var.value(value),
            None => var.initializer(self.initializer),
        };
        if let Some((quantizer, attached)) = self.quantizer.as_ref().zip(attached) {
            var =
                var.quantized(quantizer.bits(), move |cx, latent| attached.peek(cx, latent).codes);
        }
        if trainable { var.param() } else { var.state() }
    }
}

/// The builder methods for one [`WeightSettings`] field.
macro_rules! weight_options {
    ($($field:ident).+, $what:literal: $initializer:ident, $regularizer:ident, $constraint:ident) => {
        #[doc = concat!("How ", $what, " gets its first value.")]
        pub fn $initializer(mut self, initializer: bitgrad_autograd::Initializer) -> Self {
            self.$($field).+.initializer = initializer;
            self
        }

        #[doc = concat!("A penalty on ", $what, ", which joins the loss.")]
        pub fn $regularizer(mut self, regularizer: impl Into<Option<bitgrad_autograd::Regularizer>>) -> Self {
            self.$($field).+.regularizer = regularizer.into();
            self
        }

        #[doc = concat!("What is applied to ", $what, " after each update, or `None` for nothing.")]
        pub fn $constraint(mut self, constraint: impl Into<Option<bitgrad_autograd::Constraint>>) -> Self {
            self.$($field).+.constraint = Some(constraint.into());
            self
        }
    };
    ($($field:ident).+, $what:literal: $initializer:ident, $regularizer:ident, $constraint:ident, $value:ident) => {
        weight_options!($($field).+, $what: $initializer, $regularizer, $constraint);

        #[doc = concat!("Gives ", $what, " its first value, in the initializer's place.")]
        pub fn $value(mut self, value: &bitgrad_autograd::Tensor) -> Self {
            self.$($field).+.value = Some(value.clone());
            self
        }
    };
}
pub(super) use weight_options;
