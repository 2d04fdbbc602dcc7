//! Rules that turn gradients into new weights. The formulas and defaults are Keras's and Larq's.
//!
//! Every hyperparameter takes a [`Schedule`]. A setting that needs
//! memory of its own, such as momentum, takes the `Vars` in which to keep it.

mod accumulated;
mod adam;
mod averaged;
mod bop;
mod case;
mod clipped;
mod hyperparameter;
mod rms_prop;
mod sgd;
mod state;

use std::collections::HashMap;
use std::sync::Arc;

use bitgrad_autograd::internal::{Gradient, each_gradient, gradients_of};
use bitgrad_autograd::{Cx, Error, ErrorKind, Gradients, Result, Tensor, Var, Vars};

use crate::schedules::Schedule;
pub use accumulated::Accumulated;
pub use adam::{Adam, AdamW};
pub use averaged::Averaged;
pub use bop::Bop;
pub use case::CaseOptimizer;
use clipped::Clip;
pub use clipped::Clipped;
pub use rms_prop::RmsProp;
pub use sgd::Sgd;
pub use state::OptimizerState;
pub(crate) use state::SlotPath;

/// Updates a fixed set of parameters. Call [`update`](Self::update) inside a step.
///
/// To write your own, keep an [`OptimizerState`] and implement [`apply`](Self::apply):
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_train::optimizers::*};
/// struct Adagrad {
///     state: OptimizerState,
///     squares: Vec<Var>,
/// }
///
/// impl Optimizer for Adagrad {
///     fn state(&self) -> &OptimizerState {
///         &self.state
///     }
///
///     fn apply(&self, cx: &Cx, gradients: &Matched) {
///         for ((param, gradient), squares) in gradients.iter().zip(&self.squares) {
///             let sum = cx.read(squares) + gradient.square();
///             cx.write(param, &(cx.read(param) - gradient * 0.5 / (sum.sqrt() + 1e-7)));
///             cx.write(squares, &sum);
///         }
///     }
/// }
///
/// let mut vars = Vars::new(Device::best(), 0);
/// let w = vars.scope("model").var("w", []).initializer(Initializer::Ones).param();
/// let state = OptimizerState::new(&mut vars, "adagrad", &[w.clone()]);
/// let adagrad = Adagrad { squares: state.slots(&mut vars, "squares"), state };
/// let mut step = Step::new(|cx, []| {
///     adagrad.update(cx, &cx.gradients(&cx.read(&w).square(), adagrad.params()));
///     []
/// });
/// step.run(&mut vars, &[])?;
/// assert_eq!(vars.get(&w)?.item::<f32>(), 0.5);
/// # Ok::<(), Error>(())
/// ```
pub trait Optimizer: Send + Sync {
    /// Its parameters and its count of updates.
    fn state(&self) -> &OptimizerState;

    /// The rule: writes new values of the parameters and slots. [`update`](Self::update) calls it.
    fn apply(&self, cx: &Cx, gradients: &Matched);

    /// The parameters that it updates.
    fn params(&self) -> &[Var] {
        self.state().params()
    }

    /// Updates the parameters, applies their constraints, and counts the update.
    ///
    /// The step fails unless there is exactly one gradient for each of [`params`](Self::params),
    /// and none for anything else.
    #[track_caller]
    fn update(&self, cx: &Cx, gradients: &Gradients) {
        let state = self.state();
        cx.named(state.path(), || match Matched::new(state.params(), gradients) {
            Ok(matched) => {
                self.apply(cx, &matched);
                cx.tick(state.iterations());
            }
            Err(error) => drop(cx.fail(error)),
        });
    }

    /// First shrinks the gradients by one factor, to a joint Euclidean norm of at most `limit`.
    fn clip_global_norm(self, limit: impl Schedule) -> Clipped<Self>
    where
        Self: Sized,
    {
        Clipped::new(self, Clip::GlobalNorm, limit)
    }

    /// First shrinks each gradient to a Euclidean norm of at most `limit`.
    fn clip_norm(self, limit: impl Schedule) -> Clipped<Self>
    where
        Self: Sized,
    {
        Clipped::new(self, Clip::Norm, limit)
    }

    /// First clamps each element of the gradients to `[-limit, limit]`.
    fn clip_value(self, limit: impl Schedule) -> Clipped<Self>
    where
        Self: Sized,
    {
        Clipped::new(self, Clip::Value, limit)
    }

    /// Updates once in `steps` calls, with the mean of their gradients. Skipped steps do not count.
    ///
    /// `adam.clip_norm(1.0).accumulate(..)` clips the mean; the other order clips each part.
    #[track_caller]
    fn accumulate(self, vars: &mut Vars, steps: u32) -> Accumulated<Self>
    where
        Self: Sized,
    {
        Accumulated::new(self, vars, steps)
    }

    /// Also keeps an exponential moving average of the parameters, which
    /// [`averages`](Averaged::averages) gives. Each update multiplies the weight of the earlier ones
    /// by `decay`. As in Adam, the average is of the updates alone, with no pull towards its start.
    #[track_caller]
    fn averaged(self, vars: &mut Vars, decay: impl Schedule) -> Averaged<Self>
    where
        Self: Sized,
    {
        Averaged::new(self, vars, decay)
    }
}

macro_rules! optimizer_behind {
    ($($pointer:ty),+) => {$(
        impl<O: Optimizer + ?Sized> Optimizer for $pointer {
            fn state(&self) -> &OptimizerState {
                (**self).state()
            }

            fn apply(&self, cx: &Cx, gradients: &Matched) {
                (**self).apply(cx, gradients);
            }

            fn params(&self) -> &[Var] {
                (**self).params()
            }

            fn update(&self, cx: &Cx, gradients: &Gradients) {
                (**self).update(cx, gradients);
            }
        }
    )+};
}
optimizer_behind!(&O, Box<O>, Arc<O>);

/// One gradient for each of an optimizer's parameters, in their order, as are its slots.
///
/// Only [`Optimizer::update`] makes one, so its checks cannot be bypassed.
#[derive(Debug)]
pub struct Matched(Gradients);

impl Matched {
    /// Each parameter and its gradient.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Var, &Tensor)> {
        self.0.iter()
    }

    /// The same gradients, to hand to another optimizer's [`update`](Optimizer::update).
    pub fn as_gradients(&self) -> &Gradients {
        &self.0
    }

    fn new(params: &[Var], gradients: &Gradients) -> Result<Self> {
        let mut given: HashMap<&Var, Vec<&Gradient>> =
            params.iter().map(|param| (param, Vec::new())).collect();
        let each = each_gradient(gradients);
        for gradient in each {
            given.entry(gradient.param()).and_modify(|own| own.push(gradient));
        }
        if let Some(stranger) = each.iter().map(Gradient::param).find(|it| !given.contains_key(it))
        {
            let message = format!(
                "this optimizer was given a gradient for `{}`, which is not among its parameters; \
                 take gradients of `optimizer.params()`, or join optimizers with `CaseOptimizer`",
                stranger.path()
            );
            return Err(Error::new(ErrorKind::Usage, message));
        }
        let own = params.iter().map(|param| only_gradient(param, &given[param]).cloned());
        own.collect::<Result<Vec<_>>>().map(gradients_of).map(Self)
    }
}

fn only_gradient<'g>(param: &Var, given: &[&'g Gradient]) -> Result<&'g Gradient> {
    let (kind, problem) = match (given.first(), given.get(1)) {
        (Some(gradient), None) if gradient.shape() == param.shape() => return Ok(gradient),
        (Some(gradient), None) => {
            let (given, wanted) = (gradient.shape(), param.shape());
            (ErrorKind::Shape, format!("is {wanted:?}, but its gradient is {given:?}"))
        }
        (Some(_), Some(_)) => (ErrorKind::Usage, "was given two gradients; add them up".into()),
        (None, _) => (
            ErrorKind::NoGradient,
            "was given no gradient; take gradients of `optimizer.params()`".into(),
        ),
    };
    Err(Error::new(kind, format!("the parameter `{}` {problem}", param.path())))
}
