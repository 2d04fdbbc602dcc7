//! Code that a [`Trainer`](crate::Trainer) calls as it goes.
//!
//! Those that come with bitgrad work out what they need from the [`History`], so a resumed run
//! stops and saves where an unbroken one would.

mod early_stopping;
mod model_checkpoint;
mod monitor;
#[cfg(feature = "tensorboard")]
mod tensorboard;

use bitgrad_autograd::{Outcome, Result, Vars};

use crate::History;
pub use early_stopping::EarlyStopping;
pub use model_checkpoint::ModelCheckpoint;
pub use monitor::Monitor;
#[cfg(feature = "tensorboard")]
pub use tensorboard::TensorBoard;

/// Watches, changes or stops a run. An error from any method ends the run with that error.
///
/// For a closure, see [`each_batch`] and [`each_epoch`].
#[allow(unused_variables)]
pub trait Callback {
    /// Before the first batch of a new or resumed run.
    fn on_start(&mut self, run: &mut Run<'_>) -> Result<()> {
        Ok(())
    }

    /// After each training step.
    fn on_batch_end(&mut self, run: &mut Run<'_>, outcome: &Outcome) -> Result<()> {
        Ok(())
    }

    /// After each epoch and its validation.
    fn on_epoch_end(&mut self, run: &mut Run<'_>) -> Result<()> {
        Ok(())
    }

    /// When the run has finished or been stopped, but not when it has failed.
    fn on_end(&mut self, run: &mut Run<'_>) -> Result<()> {
        Ok(())
    }
}

/// Lending a callback lets you look at it afterwards.
impl<C: Callback + ?Sized> Callback for &mut C {
    fn on_start(&mut self, run: &mut Run<'_>) -> Result<()> {
        (**self).on_start(run)
    }

    fn on_batch_end(&mut self, run: &mut Run<'_>, outcome: &Outcome) -> Result<()> {
        (**self).on_batch_end(run, outcome)
    }

    fn on_epoch_end(&mut self, run: &mut Run<'_>) -> Result<()> {
        (**self).on_epoch_end(run)
    }

    fn on_end(&mut self, run: &mut Run<'_>) -> Result<()> {
        (**self).on_end(run)
    }
}

/// A run in progress, as a [`Callback`] sees it.
#[derive(Debug)]
pub struct Run<'r> {
    pub(crate) vars: &'r mut Vars,
    pub(crate) history: &'r mut History,
    pub(crate) stopped: bool,
    epochs: usize,
}

impl<'r> Run<'r> {
    pub(crate) fn new(vars: &'r mut Vars, history: &'r mut History, epochs: usize) -> Self {
        Self { vars, history, stopped: false, epochs }
    }

    /// The variables.
    pub fn vars(&self) -> &Vars {
        self.vars
    }

    /// The variables, to change between steps.
    pub fn vars_mut(&mut self) -> &mut Vars {
        self.vars
    }

    /// The run so far, including the batch or epoch that has just ended.
    pub fn history(&self) -> &History {
        self.history
    }

    /// The number of epochs that were asked for.
    pub fn epochs(&self) -> usize {
        self.epochs
    }

    /// Ends the run once the other callbacks have had this turn. It can be resumed.
    pub fn stop(&mut self) {
        self.stopped = true;
    }
}

/// A callback that calls a closure after each training step.
pub fn each_batch(call: impl FnMut(&mut Run<'_>, &Outcome) -> Result<()>) -> impl Callback {
    struct EachBatch<F>(F);
    impl<F: FnMut(&mut Run<'_>, &Outcome) -> Result<()>> Callback for EachBatch<F> {
        fn on_batch_end(&mut self, run: &mut Run<'_>, outcome: &Outcome) -> Result<()> {
            self.0(run, outcome)
        }
    }
    EachBatch(call)
}

/// A callback that calls a closure after each epoch.
pub fn each_epoch(call: impl FnMut(&mut Run<'_>) -> Result<()>) -> impl Callback {
    struct EachEpoch<F>(F);
    impl<F: FnMut(&mut Run<'_>) -> Result<()>> Callback for EachEpoch<F> {
        fn on_epoch_end(&mut self, run: &mut Run<'_>) -> Result<()> {
            self.0(run)
        }
    }
    EachEpoch(call)
}
