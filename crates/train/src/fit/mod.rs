//! The ready-made training loop.

mod bar;
mod epochs;
mod held_out;
mod job;
mod objective;

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use bitgrad_autograd::{
    Cx, Error, ErrorKind, Eval, LossScale, Metrics, Precision, Result, Step, Tensor, Var, Vars,
};
use bitgrad_data::Batches;
use bitgrad_data::internal::class_names;
use bitgrad_layers::metrics::Confusion;
use bitgrad_layers::{Layer, Network};

use crate::History;
use crate::callbacks::{Callback, Run};
use crate::optimizers::Optimizer;
use epochs::Epochs;
pub use epochs::evaluate;
pub(crate) use job::is_first_rank;
use objective::{Measure, Objective};

/// Trains a model for some epochs, with validation, callbacks and a progress bar.
///
/// It only runs a [`Step`] on each batch, so a loop of your own gives the same weights, bit for bit.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::Layer};
/// # use {bitgrad_data::Data, bitgrad_train::{Trainer, optimizers::Sgd}};
/// struct Scale(Var);
///
/// impl Layer for Scale {
///     fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
///         x * cx.read(&self.0)
///     }
/// }
///
/// let mut vars = Vars::new(Device::best(), 0);
/// let model = Scale(vars.scope("model").var("factor", []).param());
/// let params = vars.params("model");
/// let sgd = Sgd::new(&mut vars, &params, 0.1);
/// let data = Data::from_tensors([Tensor::from([1.0, 2.0]), Tensor::from([3.0, 6.0])])?.batches(2);
///
/// let history = Trainer::new(&model, |y, target| (y - target).square().mean(..), &sgd)
///     .validation(&data)
///     .fit(&mut vars, &data, 20)?;
/// assert!(history.last("val_loss").unwrap() < 1e-6);
/// # Ok::<(), Error>(())
/// ```
pub struct Trainer<'a> {
    steps: Steps<'a>,
    measures: Vec<Measure<'a>>,
    untrained: Vec<Var>,
    precision: Option<Precision>,
    loss_scale: Option<Option<LossScale>>,
    eager: Option<bool>,
    flip_ratio: Option<bool>,
    validation: Option<Batches>,
    /// Of the data that it last trained on.
    class_names: Option<Vec<String>>,
    callbacks: Vec<Box<dyn Callback + Send + 'a>>,
    progress_bar: bool,
}

enum Steps<'a> {
    Derived(Objective<'a>, Arc<dyn Optimizer + 'a>),
    Given(Box<(Step<'a>, Option<Step<'a, Eval>>)>),
}

impl<'a> Trainer<'a> {
    /// For batches of an input and a target. `loss` takes the model's output, then the target.
    ///
    /// The metric `loss` is that plus [`Cx::penalties`]. The optimizer's parameters are trained.
    /// Any other that the loss depends on is an error, unless its layer is
    /// [`Frozen`](bitgrad_layers::layers::Frozen) or it is declared [`untrained`](Self::untrained).
    pub fn new(
        model: impl Layer + 'a,
        loss: impl Fn(&Tensor, &Tensor) -> Tensor + Send + Sync + 'a,
        optimizer: impl Optimizer + 'a,
    ) -> Self {
        Self::with(Steps::Derived(Objective::of_layer(model, loss), Arc::new(optimizer)))
    }

    /// For batches of a network's inputs followed by `T` targets. `loss` takes the `O` outputs,
    /// without their final softmaxes, then the targets. It may report metrics with [`Cx::metric`].
    pub fn for_network<const O: usize, const T: usize>(
        network: &Network<'a>,
        loss: impl Fn(&Cx, &[Tensor; O], &[Tensor; T]) -> Tensor + Send + Sync + 'a,
        optimizer: impl Optimizer + 'a,
    ) -> Self {
        let objective = Objective::of_network(network.clone(), loss);
        Self::with(Steps::Derived(objective, Arc::new(optimizer)))
    }

    /// Runs your own steps, and reports what they give to [`Cx::metric`]. They keep their settings,
    /// except those made here. Only validation needs the second.
    pub fn from_steps(train: Step<'a>, test: impl Into<Option<Step<'a, Eval>>>) -> Self {
        Self::with(Steps::Given(Box::new((train, test.into()))))
    }

    /// Reports the mean of a function of the output and the target, such as accuracy.
    #[must_use]
    pub fn metric(
        mut self,
        name: &str,
        metric: impl Fn(&Tensor, &Tensor) -> Tensor + Send + Sync + 'a,
    ) -> Self {
        let report = move |cx: &Cx, name: &str, y: &Tensor, target: &Tensor| {
            cx.metric(name, &metric(y, target));
        };
        self.measures.push((name.into(), Arc::new(report)));
        self
    }

    /// Reports `NAME/accuracy`, `NAME/iou`, `NAME/precision` and `NAME/recall`, from the counts of a
    /// whole epoch. [`evaluate`](Self::evaluate) also gives the [matrix](Metrics::confusion_matrix).
    #[must_use]
    pub fn confusion(mut self, name: &str, confusion: Confusion) -> Self {
        let report = move |cx: &Cx, name: &str, y: &Tensor, target: &Tensor| {
            confusion.report(cx, name, y, target);
        };
        self.measures.push((name.into(), Arc::new(report)));
        self
    }

    /// Declares that these parameters are left out of the optimizer's on purpose. Unlike under
    /// [`Frozen`](bitgrad_layers::layers::Frozen), their layers stay in training mode.
    #[must_use]
    pub fn untrained(mut self, params: &[Var]) -> Self {
        self.untrained.extend_from_slice(params);
        self
    }

    /// Evaluates on these batches after each epoch. Their metrics' names start with `val_`.
    #[must_use]
    pub fn validation(self, batches: &Batches) -> Self {
        Self { validation: Some(batches.clone()), ..self }
    }

    /// Adds a callback. They are called in the order in which they were added.
    #[must_use]
    pub fn callback(mut self, callback: impl Callback + Send + 'a) -> Self {
        self.callbacks.push(Box::new(callback));
        self
    }

    /// See [`Step::precision`].
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision: Some(precision), ..self }
    }

    /// See [`Step::loss_scale`]. With one, the share of skipped steps is the metric `skipped`.
    #[must_use]
    pub fn loss_scale(self, scale: impl Into<Option<LossScale>>) -> Self {
        Self { loss_scale: Some(scale.into()), ..self }
    }

    /// See [`Step::eager`].
    #[must_use]
    pub fn eager(self, eager: bool) -> Self {
        Self { eager: Some(eager), ..self }
    }

    /// See [`Step::flip_ratio`].
    #[must_use]
    pub fn flip_ratio(self, report: bool) -> Self {
        Self { flip_ratio: Some(report), ..self }
    }

    /// Whether to show progress when standard error is a terminal. The default is to.
    #[must_use]
    pub fn progress_bar(self, show: bool) -> Self {
        Self { progress_bar: show, ..self }
    }

    /// Trains for `epochs` passes over `batches`, or until a callback stops it.
    ///
    /// `vars` counts the epochs that it has been through, so a second call goes on to new orders
    /// and augmentation, with a new history. To go on with a history, use [`resume`](Self::resume).
    ///
    /// # Errors
    /// If a batch cannot be fetched, a step or a callback fails, or steps are skipped
    /// without end. `vars` is then as the last good step left it. Also if the validation data
    /// has other classes, or was split off after augmenting.
    #[track_caller]
    pub fn fit(&mut self, vars: &mut Vars, batches: &Batches, epochs: usize) -> Result<History> {
        let mut history = History::default();
        self.resume(vars, batches, epochs, &mut history)?;
        Ok(history)
    }

    /// [`fit`](Self::fit), from where `history` stopped until it has `epochs` in all. With the
    /// variables that went with that history, the result is an unbroken run's, bit for bit.
    ///
    /// # Errors
    /// As for `fit`, after which `history` still goes with `vars`; or if it stopped inside an epoch
    /// that was cut into other batches.
    #[track_caller]
    pub fn resume(
        &mut self,
        vars: &mut Vars,
        batches: &Batches,
        epochs: usize,
        history: &mut History,
    ) -> Result<()> {
        let train = self.train_step()?;
        self.class_names = class_names(batches).map(Vec::from);
        let validation = match &self.validation {
            Some(batches) => Some((self.test_step()?, batches)),
            None => None,
        };
        let (callbacks, progress_bar) = (&mut self.callbacks[..], self.progress_bar);
        let run = Run::new(vars, history, epochs);
        Epochs { train, batches, validation, callbacks, progress_bar, run }.run()
    }

    /// The loss and metrics over `batches`, in eval mode.
    ///
    /// # Errors
    /// As for [`evaluate`], if there is no test step, or if the classes are not those that it
    /// last trained on.
    #[track_caller]
    pub fn evaluate(&self, vars: &Vars, batches: &Batches) -> Result<Metrics> {
        held_out::check_classes(self.class_names.as_deref(), batches, "evaluation")?;
        evaluate(&mut self.test_step()?, vars, batches)
    }

    fn with(steps: Steps<'a>) -> Self {
        Self {
            steps,
            measures: Vec::new(),
            untrained: Vec::new(),
            precision: None,
            loss_scale: None,
            eager: None,
            flip_ratio: None,
            validation: None,
            class_names: None,
            callbacks: Vec::new(),
            progress_bar: true,
        }
    }

    #[track_caller]
    fn train_step(&self) -> Result<Step<'a>> {
        let step = match &self.steps {
            Steps::Derived(objective, optimizer) => objective.train_step(
                &self.measures,
                optimizer.clone(),
                self.untrained.clone(),
                Location::caller(),
            ),
            Steps::Given(given) => self.own(&given.0)?,
        };
        let step = set(step, self.loss_scale, Step::loss_scale);
        Ok(self.configured(set(step, self.flip_ratio, Step::flip_ratio)))
    }

    #[track_caller]
    fn test_step(&self) -> Result<Step<'a, Eval>> {
        Ok(self.configured(match &self.steps {
            Steps::Derived(objective, _) => objective.test_step(&self.measures, Location::caller()),
            Steps::Given(given) => self.own(given.1.as_ref().ok_or_else(|| {
                let message = "evaluation needs a test step; give one to `Trainer::from_steps`";
                Error::new(ErrorKind::Usage, message)
            })?)?,
        }))
    }

    fn own<Mode>(&self, step: &Step<'a, Mode>) -> Result<Step<'a, Mode>> {
        let Some((name, _)) = self.measures.first() else { return Ok(step.clone()) };
        let message = format!(
            "steps of your own report `{name}` by calling `cx.metric` or `Confusion::report`"
        );
        Err(Error::new(ErrorKind::Usage, message))
    }

    fn configured<Mode>(&self, step: Step<'a, Mode>) -> Step<'a, Mode> {
        set(set(step, self.precision, Step::precision), self.eager, Step::eager)
    }
}

/// The step with a setting, if that was made.
fn set<S, T>(step: S, setting: Option<T>, apply: impl Fn(S, T) -> S) -> S {
    setting.into_iter().fold(step, apply)
}

impl fmt::Debug for Trainer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("metrics", &self.measures.iter().map(|(name, _)| name).collect::<Vec<_>>())
            .field("precision", &self.precision)
            .field("validation", &self.validation)
            .field("callbacks", &self.callbacks.len())
            .finish_non_exhaustive()
    }
}
