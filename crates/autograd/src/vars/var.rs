use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use bitgrad_ir::Type;

use super::Arrangement;
use crate::{Constraint, Cx, Error, ErrorKind, Regularizer, Result, Tensor};

/// What a variable is for, which decides who changes it and when.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// Trained by an optimizer.
    Param,
    /// Part of a model, but not trained: moving statistics, or fixed weights.
    State,
    /// An optimizer's memory.
    Slot,
    /// Bookkeeping. A [tick](Cx::tick) outside [`Cx::when`] counts even if the step is skipped.
    Counter,
}

/// Turns latent weights into the values whose changes count as flips.
pub(crate) type ToCodes = Arc<dyn Fn(&Cx, &Tensor) -> Tensor + Send + Sync>;

/// A handle to one variable of a [`Vars`](crate::Vars). Read it with [`Cx::read`].
#[derive(Clone)]
pub struct Var(pub(crate) Arc<Declaration>);

pub(crate) struct Declaration {
    pub position: usize,
    pub path: Arc<str>,
    pub ty: Type,
    pub role: Role,
    pub constraint: Option<Constraint>,
    pub regularizer: Option<Regularizer>,
    pub quantized: Option<(u32, ToCodes)>,
    /// The shared variable that it reads, if it is none of its own.
    pub source: Option<(Var, Arrangement)>,
}

impl Var {
    /// Its key in checkpoints and its name in errors, such as `net/block1/conv/kernel`.
    pub fn path(&self) -> &str {
        &self.0.path
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.0.ty.shape
    }

    /// What it is for.
    pub fn role(&self) -> Role {
        self.0.role
    }

    /// The bits that each element keeps once it is quantized; `None` for a float weight.
    pub fn bits(&self) -> Option<u32> {
        self.0.quantized.as_ref().map(|(bits, _)| *bits)
    }

    /// Whether it is quantized to one bit.
    pub fn is_binary(&self) -> bool {
        self.bits() == Some(1)
    }

    /// Whether its path is this one or lies below it: `net/conv1` is not under `net/conv`.
    pub fn is_under(&self, path: &str) -> bool {
        is_under(self.path(), path)
    }

    pub(crate) fn position(&self) -> usize {
        self.0.position
    }

    pub(crate) fn check_fits(&self, held: Type, given: Type) -> Result<()> {
        if held == given {
            return Ok(());
        }
        let kind = if held.shape == given.shape { ErrorKind::DType } else { ErrorKind::Shape };
        Err(Error::new(kind, format!("`{}` is {held}, but was given {given}", self.path())))
    }
}

/// [`Var::is_under`], for a path that may have no variable.
pub fn is_under(path: &str, scope: &str) -> bool {
    let scope = scope.trim_end_matches('/');
    let rest = path.strip_prefix(scope);
    scope.is_empty() || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl PartialEq for Var {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Var {}

impl Hash for Var {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.position().hash(state);
    }
}

impl fmt::Debug for Var {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path(), self.0.ty)
    }
}
