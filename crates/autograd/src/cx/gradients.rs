//! The gradients of a step's loss.

use std::collections::{HashMap, HashSet};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use bitgrad_ir::{Shape, Type};

use crate::accumulate::Accumulator;
use crate::grad::check_scalar;
use crate::mask::check_mask_is_applied;
use crate::norm::Norm;
use crate::rows::Rows;
use crate::{Cx, DType, Error, ErrorKind, Result, Role, Tensor, Var};

/// One gradient for each of a set of parameters: unscaled, and `f32` in every precision.
///
/// [`Cx::gradients`] makes them, and an optimizer clips and applies them.
#[derive(Clone, Debug, Default)]
#[must_use = "gradients change nothing until an optimizer applies them"]
pub struct Gradients(pub(crate) Vec<Gradient>);

/// That of one parameter. A table's is only the rows that were looked up, until all of it is asked for.
#[derive(Clone, Debug)]
pub struct Gradient {
    param: Var,
    pub(super) rows: Option<Rows>,
    whole: OnceLock<Tensor>,
}

impl Gradient {
    /// Whose it is.
    pub fn param(&self) -> &Var {
        &self.param
    }

    /// The shape of all of it.
    pub fn shape(&self) -> &[usize] {
        if self.rows.is_some() { self.param.shape() } else { self.whole().dims() }
    }

    /// Each of its elements that may be other than 0, once.
    pub fn values(&self) -> &Tensor {
        self.rows.as_ref().map_or_else(|| self.whole(), |rows| &rows.values)
    }

    /// With other [`values`](Self::values), in which 0 has stayed 0.
    #[must_use]
    pub fn with_values(&self, values: Tensor) -> Self {
        match &self.rows {
            Some(rows) => Self::of_rows(&self.param, Rows { values, ..rows.clone() }),
            None => Self::dense(&self.param, values),
        }
    }

    fn dense(param: &Var, whole: Tensor) -> Self {
        Self { param: param.clone(), rows: None, whole: whole.into() }
    }

    fn of_rows(param: &Var, rows: Rows) -> Self {
        Self { param: param.clone(), rows: Some(rows), whole: OnceLock::new() }
    }

    pub(super) fn whole(&self) -> &Tensor {
        self.whole.get_or_init(|| self.rows.as_ref().expect("it has one of the two").to_dense())
    }
}

impl Gradients {
    /// The gradient of one parameter.
    pub fn get(&self, param: &Var) -> Option<&Tensor> {
        self.0.iter().find(|gradient| gradient.param == *param).map(Gradient::whole)
    }

    /// Each parameter and its gradient.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Var, &Tensor)> {
        self.0.iter().map(|gradient| (&gradient.param, gradient.whole()))
    }

    /// Replaces each gradient.
    pub fn map(&self, mut change: impl FnMut(&Var, &Tensor) -> Tensor) -> Self {
        self.iter().map(|(param, gradient)| (param.clone(), change(param, gradient))).collect()
    }

    /// The Euclidean norm of all of them together.
    pub fn global_norm(&self) -> Tensor {
        Norm::of_all(self.0.iter().map(Gradient::values)).value()
    }
}

impl FromIterator<(Var, Tensor)> for Gradients {
    fn from_iter<I: IntoIterator<Item = (Var, Tensor)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(param, whole)| Gradient::dense(&param, whole)).collect())
    }
}

impl Cx {
    /// The gradients of `loss` plus [`penalties`](Self::penalties). If the step scales its loss,
    /// that is done and undone here. On several [`Ranks`](crate::Ranks), they are the gradients of
    /// the mean of all ranks' losses, weighted by their rows.
    ///
    /// They can be part of another loss, such as a penalty on their norm, which is then differentiated
    /// through them. To use them as constants there, [`detach`](Tensor::detach) them.
    ///
    /// A parameter with no path to the loss, penalties aside, fails the step.
    #[track_caller]
    pub fn gradients(&self, loss: &Tensor, params: &[Var]) -> Gradients {
        let loss = self.constant(loss);
        let failed =
            || params.iter().map(|param| (param.clone(), self.poisoned(param.0.ty))).collect();
        if !self.require_training("take gradients") {
            return failed();
        }
        if loss.lacks_history || self.staged().penalties.iter().any(|it| it.lacks_history) {
            self.pass.settings.tapes_gradients.store(true, Relaxed);
            self.fail(Error::new(ErrorKind::NoGradient, "the pass must begin again"));
            return failed();
        }
        let slots =
            match check_mask_is_applied(&loss).and_then(|()| self.slots_reaching(&loss, params)) {
                Ok(slots) => slots,
                Err(error) => {
                    self.fail(error);
                    return failed();
                }
            };
        let loss = loss.widened().reshape([]);
        let total =
            self.sum_of_penalties().map_or_else(|| loss.clone(), |penalties| &loss + penalties);
        let scale = self.pass.settings.loss_scale().map(|scale| {
            let ty = Type { dtype: DType::F32, shape: Shape::SCALAR };
            self.feed(ty, move |vars, bytes| {
                bytes.copy_from_slice(&scale.current(vars).to_le_bytes())
            })
        });
        let seed =
            scale.as_ref().map_or_else(|| total.full_like(1.0), |scale| scale.cast(total.dtype()));
        let seed = self.shard().into_iter().fold(seed, |seed, shard| seed * shard.share());
        let taped = self.pass.tapes_gradients;
        let mut tables: HashMap<usize, Option<Rows>> = HashMap::new();
        // Ranks add up whole gradients, and only the host can commit single rows.
        let session = self.session();
        if !(taped || session.audited || self.shard().is_some() || session.device.is_gpu()) {
            tables.extend(slots.iter().filter(|own| own.len() == 1).map(|own| (own[0], None)));
        }
        let takes = &mut |slot, shares: &mut Accumulator| {
            tables.get_mut(&slot).is_some_and(|rows| {
                *rows = shares.take_rows();
                rows.is_some()
            })
        };
        let mut shares =
            session.backward_unless(&total, seed, &slots.concat(), taped, takes).into_iter();

        let mut gradients = Vec::new();
        for (param, slots) in params.iter().zip(&slots) {
            let sum = shares.by_ref().take(slots.len()).flatten().reduce(|sum, share| sum + share);
            gradients.push(match tables.remove(&slots[0]).flatten() {
                Some(rows) => Gradient::of_rows(param, rows),
                None => Gradient::dense(param, sum.unwrap_or_else(|| self.poisoned(param.0.ty))),
            });
        }
        let mut sums: Vec<_> = gradients.iter().map(|gradient| gradient.values().clone()).collect();
        if let Some(shard) = self.shard() {
            sums = shard.sum_gradients(self.session(), &sums);
        }
        for (gradient, mut sum) in gradients.iter_mut().zip(sums) {
            sum.lacks_history = !taped;
            *gradient = gradient.with_values(scale.iter().fold(sum, |sum, scale| sum / scale));
        }
        let mut staged = self.staged();
        staged.scaled |= scale.is_some();
        staged.checks.push(("the loss".into(), total.detach()));
        let named = |gradient: &Gradient| {
            (format!("the gradient of `{}`", gradient.param.path()), gradient.values().clone())
        };
        staged.checks.extend(gradients.iter().map(named));
        Gradients(gradients)
    }

    /// Adds a single value to [`penalties`](Self::penalties), as an activity regularizer does.
    #[track_caller]
    pub fn add_penalty(&self, penalty: &Tensor) {
        let penalty = self.constant(penalty).fractional().reshape([]);
        self.staged().penalties.push(penalty);
    }

    /// The sum of the regularizers of the variables read so far, and of the added penalties.
    /// [`gradients`](Self::gradients) adds it by itself: use this only to report it.
    #[track_caller]
    pub fn penalties(&self) -> Tensor {
        self.sum_of_penalties().unwrap_or_else(|| self.constant(&0.0.into())).detach()
    }

    #[track_caller]
    fn sum_of_penalties(&self) -> Option<Tensor> {
        let mut terms = self.staged().penalties.clone();
        for touched in self.touched() {
            let Some(regularizer) = &touched.var.0.regularizer else { continue };
            let value = touched.watched.as_ref().unwrap_or(touched.present());
            let compute =
                || self.named(touched.var.path(), || regularizer.apply(value).reshape([]));
            let penalty = touched.penalty.clone().unwrap_or_else(compute);
            self.change(&touched.var, |touched| touched.penalty = Some(penalty.clone()));
            terms.push(penalty);
        }
        terms.into_iter().reduce(|sum, term| sum + term)
    }

    /// The places of each parameter on the tape, if the loss depends on them all.
    fn slots_reaching(&self, loss: &Tensor, params: &[Var]) -> Result<Vec<Vec<usize>>> {
        check_scalar(loss).map_err(|error| error.context("the loss"))?;
        if self.pass.rows == 0 {
            return Err(Error::new(ErrorKind::Shape, "the batch has no rows to train on"));
        }
        if params.is_empty() {
            let message = "there are no parameters to take gradients of; check the path given to `Vars::params`";
            return Err(Error::new(ErrorKind::Usage, message));
        }
        let slot = loss.live_slot();
        let reached = self.session().state().tape.reached_from(slot);
        let staged = self.staged();
        let mut seen = HashSet::new();
        let slots_of = |param: &Var| {
            self.pass.vars.get(param)?;
            if !seen.insert(param.position()) {
                return Err(Error::new(
                    ErrorKind::Usage,
                    format!("`{}` is among the parameters twice", param.path()),
                ));
            }
            let reason = match staged.variables.get(&param.position()) {
                Some(touched) if touched.slots.iter().any(|&slot| reached[slot]) => {
                    // An earlier value may still feed the penalties of an earlier forward pass.
                    return Ok(touched
                        .slots
                        .iter()
                        .copied()
                        .filter(|&slot| reached[slot])
                        .collect());
                }
                _ if param.role() != Role::Param => "it is not a trainable parameter",
                None => "the step never read it",
                Some(touched) if touched.slots.is_empty() => "it was read only inside `frozen`",
                Some(_) => "the loss does not use it, or only through ops without a gradient",
            };
            let message = format!(
                "`{}` has no gradient: {reason}; leave it out of the parameters, or connect it",
                param.path()
            );
            Err(Error::new(ErrorKind::NoGradient, message))
        };
        params.iter().map(slots_of).collect()
    }
}
