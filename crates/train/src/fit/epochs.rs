//! Running steps over batches.

use bitgrad_autograd::internal::{agreed, set_epochs_begun};
use bitgrad_autograd::{Error, ErrorKind, Eval, Metrics, Result, Step, Vars};
use bitgrad_data::Batches;
use bitgrad_data::internal::{class_names, in_dataset};

use super::bar::Bar;
use super::held_out;
use super::job::Job;
use crate::callbacks::{Callback, Run};
use crate::fit::is_first_rank;

/// The means of what an eval step gives to [`Cx::metric`](bitgrad_autograd::Cx::metric), weighted
/// by batch size. With [distributed](Vars::distributed) variables all ranks call it, and share the work.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_data::Data, bitgrad_train::evaluate};
/// let mut step = Step::eval(|cx, [x]| {
///     cx.metric("mean", x);
///     []
/// });
/// let batches = Data::from_tensors([Tensor::from([1.0, 1.0, 4.0])])?.batches(2);
/// let metrics = evaluate(&mut step, &Vars::new(Device::best(), 0), &batches)?;
/// assert_eq!(metrics.get("mean"), Some(2.0));
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// If there are no batches, or one cannot be fetched or fails the step.
#[track_caller]
pub fn evaluate(step: &mut Step<'_, Eval>, vars: &Vars, batches: &Batches) -> Result<Metrics> {
    let job = Job::begin("starting to evaluate", vars, batches, &[])?;
    let own = evaluate_own(step, vars, &job.own(batches, vars));
    job.merged(job.conclude(own)?)
}

#[track_caller]
fn evaluate_own(step: &mut Step<'_, Eval>, vars: &Vars, batches: &Batches) -> Result<Metrics> {
    require_batches(batches, "evaluate")?;
    let (vars, mut metrics) = (&*agreed(vars)?, Metrics::default());
    for (index, batch) in batches.epoch(0).enumerate() {
        let place = |error: Error| error.context(format_args!("batch {}", index + 1));
        let outcome = step.run(vars, &batch.map_err(place)?);
        metrics
            .merge(outcome.map_err(|error| place(in_dataset(batches, 0, index, error)))?.metrics());
    }
    Ok(metrics)
}

fn require_batches(batches: &Batches, purpose: &str) -> Result<()> {
    if batches.is_empty() {
        let message = format!("there is not one batch to {purpose} on");
        return Err(Error::new(ErrorKind::Usage, message));
    }
    Ok(())
}

/// One call of `fit`.
pub struct Epochs<'r, 'a> {
    pub train: Step<'a>,
    pub batches: &'r Batches,
    pub validation: Option<(Step<'a, Eval>, &'r Batches)>,
    pub callbacks: &'r mut [Box<dyn Callback + Send + 'a>],
    pub progress_bar: bool,
    pub run: Run<'r>,
}

impl Epochs<'_, '_> {
    #[track_caller]
    pub fn run(mut self) -> Result<()> {
        let position = [self.run.epochs(), self.run.history.len(), self.run.history.batches_done()];
        let job = Job::begin("starting to fit", self.run.vars, self.batches, &position)?;
        job.conclude(self.epochs(&job))
    }

    #[track_caller]
    fn epochs(&mut self, job: &Job) -> Result<()> {
        self.run.vars.check()?;
        require_batches(self.batches, "train")?;
        if let Some((_, validation)) = self.validation {
            require_batches(validation, "validate")?;
            held_out::check_classes(class_names(self.batches), validation, "validation")?;
            held_out::check_not_augmented(validation)?;
        }
        self.run.history.check_resumes_on(self.batches)?;
        self.notify(job, |callback, run| callback.on_start(run))?;
        let mut scales = [None; 2];
        while !self.run.stopped && self.run.history.len() < self.run.epochs() {
            let epoch = self.run.history.len() + 1;
            self.epoch(job, &mut scales)
                .map_err(|error| error.context(format_args!("epoch {epoch}")))?;
        }
        self.notify(job, |callback, run| callback.on_end(run))
    }

    /// `scales` are the loss scales that the last two steps left.
    #[track_caller]
    fn epoch(&mut self, job: &Job, scales: &mut [Option<f32>; 2]) -> Result<()> {
        let (epoch, done) = (self.run.history.len(), self.run.history.batches_done());
        let show = self.progress_bar && is_first_rank(self.run.vars);
        let mut bar = Bar::new(show, epoch, self.run.epochs(), done..self.batches.len());
        let batches = job.own(self.batches, self.run.vars);
        let data_epoch = job.of_first_rank(
            "choosing an epoch's order",
            self.run.history.data_epoch(self.run.vars),
        )?;
        for (index, batch) in (done..).zip(batches.epoch(data_epoch).skip(done)) {
            let place = |error: Error| error.context(format_args!("batch {}", index + 1));
            let outcome = self.train.run(self.run.vars, &batch.map_err(place)?);
            let outcome =
                outcome.map_err(|error| place(in_dataset(&batches, data_epoch, index, error)))?;
            *scales = [scales[1], outcome.loss_scale()];
            set_epochs_begun(self.run.vars, data_epoch.saturating_add(1));
            bar.advance(self.run.history.add_batch(&outcome, self.batches, data_epoch));
            self.notify(job, |callback, run| callback.on_batch_end(run, &outcome))?;
            if self.run.stopped {
                return Ok(());
            }
        }
        // A short epoch may be spent on bringing the scale down, and the next one go well.
        let is_stuck = scales[0].is_some() && scales[0] == scales[1];
        let is_last_chance = epoch + 1 == self.run.epochs() && self.run.history.has_never_updated();
        if self.run.history.has_only_skipped() && (is_stuck || is_last_chance) {
            // Nothing was learned, so a resumed run takes the epoch again.
            self.run.history.unfinished = None;
            set_epochs_begun(self.run.vars, data_epoch);
            let message = "every step was skipped, because its gradients were not finite; \
                           use a lower fixed loss scale, or run in f32 to find the op at fault";
            return Err(Error::new(ErrorKind::NonFinite, message));
        }
        let validated = match &mut self.validation {
            Some((step, batches)) => evaluate(step, self.run.vars, batches),
            None => Ok(Metrics::default()),
        };
        let validated = validated.map_err(|error| error.context("validation"))?;
        bar.finish(self.run.history.end_epoch(&validated));
        self.notify(job, |callback, run| callback.on_epoch_end(run))
    }

    fn notify(
        &mut self,
        job: &Job,
        call: impl Fn(&mut dyn Callback, &mut Run<'_>) -> Result<()>,
    ) -> Result<()> {
        self.callbacks.iter_mut().try_for_each(|callback| call(&mut **callback, &mut self.run))?;
        self.run.stopped = job.is_stopped(self.run.stopped)?;
        Ok(())
    }
}
