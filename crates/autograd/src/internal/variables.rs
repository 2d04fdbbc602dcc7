//! Variables, their gradients, and which of them are trained.

use crate::{Cx, Result, Scope, Tensor, Var, Vars};

/// The value that a parameter would start with, without making it.
pub fn first_value(var: &crate::VarBuilder<'_>) -> Result<Tensor> {
    var.first_value(crate::Role::Param)
}

/// The scope, in which parameters are made as state unless it is `trainable`.
pub fn with_trainable(mut scope: Scope<'_>, trainable: bool) -> Scope<'_> {
    scope.trainable = trainable;
    scope
}

/// What [`with_trainable`] has set.
pub fn is_trainable(scope: &Scope<'_>) -> bool {
    scope.trainable
}

/// Says of variables that the step has read that they are not trained on purpose.
pub fn leave_untrained(cx: &Cx, vars: &[Var]) {
    cx.leave_untrained(vars);
}

/// The parameters that `loss` has a gradient for, but for those that are left untrained.
pub fn params_to_train(cx: &Cx, loss: &Tensor) -> Vec<Var> {
    cx.params_to_train(loss)
}

/// Each gradient in the form that it has, which may be a few rows.
pub fn each_gradient(gradients: &crate::Gradients) -> &[crate::cx::Gradient] {
    &gradients.0
}

/// The inverse of [`each_gradient`].
pub fn gradients_of(each: impl IntoIterator<Item = crate::cx::Gradient>) -> crate::Gradients {
    crate::Gradients(each.into_iter().collect())
}

/// Takes `step` off its parameter, at a cost that follows the rows that it has.
#[track_caller]
pub fn subtract(cx: &Cx, step: &crate::cx::Gradient) {
    cx.subtract(step);
}

/// How many epochs `fit` has begun on these variables.
pub fn epochs_begun(vars: &Vars) -> usize {
    vars.epochs_begun
}

/// Changes what [`epochs_begun`] gives.
pub fn set_epochs_begun(vars: &mut Vars, epochs: usize) {
    vars.epochs_begun = epochs;
}

/// A snapshot in `f64`. Steps that are given it compute in `f64`.
pub fn widened(vars: &Vars) -> Vars {
    vars.widened()
}
