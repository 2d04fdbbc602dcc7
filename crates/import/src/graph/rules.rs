use bitgrad_autograd::{Constraint, Regularizer};

/// How one weight is trained.
#[derive(Clone, Default)]
pub(crate) struct Rules {
    pub regularizer: Option<Regularizer>,
    pub constraint: Option<Constraint>,
}
