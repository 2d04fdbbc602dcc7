use bitgrad_autograd::{Error, ErrorKind, Result, Vars};

use super::monitor::Best;
use super::{Callback, Monitor, Run};
use crate::History;

/// Stops a run when a metric has stopped getting better.
#[derive(Clone, Debug)]
pub struct EarlyStopping {
    monitor: Monitor,
    patience: usize,
    restores: bool,
    best: Best,
    /// The variables after the best epoch.
    kept: Option<Vars>,
}

impl EarlyStopping {
    /// Stops after `patience` epochs in a row that are no better than the best. As in Keras, a
    /// patience of 0 acts as 1.
    pub fn new(monitor: Monitor, patience: usize) -> Self {
        Self {
            monitor,
            patience: patience.max(1),
            restores: false,
            best: Best::default(),
            kept: None,
        }
    }

    /// When this stops the run, or its last epoch ends, puts back the variables of the best epoch.
    ///
    /// They are kept in memory. Where a run must outlive its process, use
    /// [`ModelCheckpoint::best`](super::ModelCheckpoint::best).
    #[must_use]
    pub fn restore_best_weights(self, restores: bool) -> Self {
        Self { restores, ..self }
    }

    fn has_waited_enough(&self, history: &History) -> bool {
        let since = self.best.epoch().map_or(0, |best| best + 1);
        history.len().saturating_sub(since) >= self.patience
    }
}

impl Callback for EarlyStopping {
    fn on_start(&mut self, run: &mut Run<'_>) -> Result<()> {
        let (earlier, kept) = (std::mem::take(&mut self.best), self.kept.take());
        self.on_epoch_end(run)?;
        if self.best.found == earlier.found {
            self.kept = self.kept.take().or(kept);
        }
        if let Some(best) = self.best.epoch().filter(|_| self.restores && self.kept.is_none()) {
            let message = format!(
                "`restore_best_weights` needs the variables of epoch {}, from before this run was resumed; \
                 turn it off, and keep the best model with `ModelCheckpoint::best`",
                best + 1
            );
            return Err(Error::new(ErrorKind::Usage, message));
        }
        Ok(())
    }

    fn on_epoch_end(&mut self, run: &mut Run<'_>) -> Result<()> {
        self.best.update(&self.monitor, run.history())?;
        if self.restores && self.best.is_now(run.history()) {
            self.kept = Some(run.vars().clone());
        }
        if self.has_waited_enough(run.history()) {
            run.stop();
        }
        Ok(())
    }

    fn on_end(&mut self, run: &mut Run<'_>) -> Result<()> {
        let is_over = run.history().len() >= run.epochs() || self.has_waited_enough(run.history());
        if let Some(best) = self.kept.as_ref().filter(|_| is_over) {
            run.vars_mut().clone_from(best);
        }
        Ok(())
    }
}
