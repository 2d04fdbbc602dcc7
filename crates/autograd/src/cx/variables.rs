//! Reading variables, and staging writes to them.

use bitgrad_ir::{Shape, Type};

use super::Gradient;
use crate::rows::Rows;
use crate::session::Source;
use crate::tape::Slot;
use crate::{Cx, DType, Error, ErrorKind, Role, Tensor, Var};

/// What a pass has done with one variable.
#[derive(Clone)]
pub(super) struct Touched {
    pub var: Var,
    pub first: Tensor,
    pub written: Option<Tensor>,
    /// What has been taken off a few rows of the first value, if that is all that has been written.
    pub subtracted: Option<Rows>,
    /// The value that was last read for training, on the tape.
    pub watched: Option<Tensor>,
    /// Whether it has been written since.
    pub outdated: bool,
    /// Where each value that it has had stands on the tape.
    pub slots: Vec<Slot>,
    /// The regularizer's penalty on the value that was last read.
    pub penalty: Option<Tensor>,
    /// How far it has counted, if the host can know.
    pub ticks: Option<u64>,
    /// Whether the model has said that no optimizer need train it.
    pub left_untrained: bool,
}

impl Touched {
    pub fn present(&self) -> &Tensor {
        self.written.as_ref().unwrap_or(&self.first)
    }
}

impl Cx {
    /// A variable's value, after this step's earlier writes. Parameters are `f32` in every
    /// precision, and carry a gradient in training.
    #[track_caller]
    pub fn read(&self, var: &Var) -> Tensor {
        if let Some((source, arrangement)) = &var.0.source {
            return arrangement(self, &self.read(source));
        }
        let Some(touched) = self.touch(var) else { return self.poisoned(var.0.ty) };
        if !self.training || var.role() != Role::Param {
            return touched.present().clone();
        }
        if let Some(watched) = touched.watched.clone().filter(|_| !touched.outdated) {
            return watched;
        }
        let watched = self.session().watch(touched.present());
        self.change(var, |touched| {
            touched.slots.extend(watched.slot);
            (touched.watched, touched.outdated, touched.penalty) =
                (Some(watched.clone()), false, None);
        });
        watched
    }

    /// Gives a variable a new value, after applying its constraint. All of a step's writes commit
    /// together when it succeeds, and none if it fails or is skipped.
    #[track_caller]
    pub fn write(&self, var: &Var, value: &Tensor) {
        let Some(touched) = self.touch(var) else { return };
        if !self.require_training(&format!("write `{}`", var.path())) {
            return;
        }
        let (present, mut value) = (touched.present(), self.constant(value).detach());
        if value.dtype().is_float() && present.dtype().is_float() {
            value = value.cast(present.dtype());
        }
        value = constrained(var, value);
        if let Err(error) = var.check_fits(present.ty, value.ty) {
            self.fail(error);
            return;
        }
        if let Some(gate) = &self.gate {
            value = gate.select(value, present);
        }
        self.change(var, |touched| {
            (touched.written, touched.outdated, touched.ticks) = (Some(value), true, None);
        });
    }

    /// Takes `step` off its parameter. One of a few rows touches no others, unless the step goes on
    /// to use the whole new value.
    #[track_caller]
    pub(crate) fn subtract(&self, step: &Gradient) {
        let var = step.param();
        let Some(Touched { written, .. }) = self.touch(var) else { return };
        let is_by_rows = step.rows.is_some()
            && written.is_none()
            && var.0.constraint.as_ref().is_none_or(|constraint| constraint.is_clamp)
            && (self.training && self.gate.is_none() && !self.pass.settings.flip_ratio);
        match is_by_rows {
            true => self.change(var, |touched| touched.subtracted.clone_from(&step.rows)),
            false => self.write(var, &(self.read(var).detach() - step.whole())),
        }
    }

    /// Adds 1 to a counter.
    #[track_caller]
    pub fn tick(&self, counter: &Var) {
        let Some(Touched { ticks, .. }) = self.touch(counter) else { return };
        // Schedules read a counter as `u32`, so it needs no check for overflow.
        let count = self.read(counter);
        self.write(counter, &count.wrapping(bitgrad_ir::Binary::Add, &count.scalar_like(1.0)));
        self.change(counter, |touched| {
            touched.ticks = ticks.filter(|_| self.gate.is_none()).map(|ticks| ticks + 1)
        });
    }

    /// `schedule` at a counter's value, as an `f32` scalar. The host evaluates it before each run,
    /// so a compiled step follows it without being traced again.
    #[track_caller]
    pub fn scheduled(
        &self,
        counter: &Var,
        schedule: impl Fn(u64) -> f32 + Send + Sync + 'static,
    ) -> Tensor {
        let is_counter = counter.0.ty == Type { dtype: DType::I32, shape: Shape::SCALAR };
        let Some(ticks) =
            self.touch(counter).and_then(|touched| touched.ticks).filter(|_| is_counter)
        else {
            let message = format!(
                "a schedule needs `{}` to be a single i32 that this step has changed only by `tick`, outside `when`",
                counter.path()
            );
            return self.fail(Error::new(ErrorKind::Usage, message));
        };
        let counter = counter.clone();
        self.feed(Type { dtype: DType::F32, shape: Shape::SCALAR }, move |vars, bytes| {
            let stored = vars.get(&counter).and_then(Tensor::host_bytes);
            let count: u32 = stored.map_or(0, bytemuck::pod_read_unaligned);
            bytes.copy_from_slice(&schedule(u64::from(count) + ticks).to_le_bytes());
        })
    }

    /// `schedule` at the number of earlier training steps that have asked this of `counter`.
    #[track_caller]
    pub(crate) fn scheduled_by_step(
        &self,
        counter: &Var,
        schedule: impl Fn(u64) -> f32 + Send + Sync + 'static,
    ) -> Tensor {
        if self.touch(counter).is_some_and(|touched| touched.ticks == Some(0)) {
            self.tick(counter);
        }
        self.scheduled(counter, move |count| schedule(count.saturating_sub(1)))
    }

    pub(crate) fn leave_untrained(&self, vars: &[Var]) {
        for var in vars {
            self.change(var, |touched| touched.left_untrained |= touched.var == *var);
        }
    }

    /// The parameters that `loss` has a gradient for, but for those that are left untrained.
    pub(crate) fn params_to_train(&self, loss: &Tensor) -> Vec<Var> {
        let slot = loss.live_slot();
        let reached = self.session().state().tape.reached_from(slot);
        let is_due = |touched: &Touched| {
            !touched.left_untrained && touched.slots.iter().any(|&slot| reached[slot])
        };
        self.touched().into_iter().filter(is_due).map(|touched| touched.var).collect()
    }

    /// The pass's record of a variable; `None` if it is not this store's, which fails the step.
    #[track_caller]
    pub(super) fn touch(&self, var: &Var) -> Option<Touched> {
        let value = match self.pass.vars.get(var) {
            Ok(value) => value,
            Err(error) => {
                self.fail(error);
                return None;
            }
        };
        let fresh = || Touched {
            var: var.clone(),
            first: self.input(value, Source::Var(var.clone())),
            written: None,
            subtracted: None,
            watched: None,
            outdated: false,
            slots: Vec::new(),
            penalty: None,
            ticks: Some(0),
            left_untrained: false,
        };
        let mut touched =
            self.staged().variables.entry(var.position()).or_insert_with(fresh).clone();
        if let Some(step) = touched.subtracted.take() {
            let value = constrained(var, (&touched.first - step.to_dense()).detach());
            (touched.written, touched.outdated) = (Some(value), true);
            self.change(var, |known| known.clone_from(&touched));
        }
        Some(touched)
    }

    pub(super) fn change(&self, var: &Var, change: impl FnOnce(&mut Touched)) {
        self.staged().variables.get_mut(&var.position()).map(change);
    }

    pub(super) fn touched(&self) -> Vec<Touched> {
        self.staged().variables.values().cloned().collect()
    }
}

pub(super) fn constrained(var: &Var, value: Tensor) -> Tensor {
    var.0.constraint.iter().fold(value, |value, constraint| constraint.apply(&value))
}
