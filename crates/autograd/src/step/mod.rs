//! A function of a batch and the variables, run eagerly or compiled.

mod compiled;
mod confusion;
mod executable;
mod hidden_nan;
mod metrics;
mod non_finite;
mod outcome;
mod precision;
mod recorder;
mod run;
mod signature;
mod together;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bitgrad_ir::Graph;

pub use compiled::Compiled;
pub use confusion::ConfusionMatrix;
pub use executable::{Executable, Memory};
pub(crate) use hidden_nan::is_within;
pub use metrics::Metrics;
pub use outcome::Outcome;
pub use precision::{LossScale, Precision};
pub use run::Layout;
pub use signature::TensorSpec;

use crate::ranks::Shard;
use crate::{Cx, Result, Tensor, Vars};

/// The mode of a [`Step`] that trains, and may change its `Vars`.
#[derive(Clone, Copy, Debug)]
pub enum Train {}

/// The mode of a [`Step`] that evaluates or predicts, and changes nothing.
#[derive(Clone, Copy, Debug)]
pub enum Eval {}

type Body<'a> = dyn Fn(&Cx, &[Tensor]) -> Vec<Tensor> + Send + Sync + 'a;

#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub training: bool,
    pub eager: bool,
    pub precision: Precision,
    pub flip_ratio: bool,
    /// Set only while the step runs on several ranks, so that any other pass stays on its own.
    pub shard: Option<Shard>,
    /// Set once the closure has been seen to differentiate what `Cx::gradients` gave it.
    pub tapes_gradients: Arc<AtomicBool>,
    /// `None` for the precision's default.
    chosen_scale: Option<Option<LossScale>>,
    signature: Option<Vec<TensorSpec>>,
}

impl Settings {
    pub fn loss_scale(&self) -> Option<LossScale> {
        self.chosen_scale.unwrap_or((self.precision == Precision::F16).then(LossScale::dynamic))
    }
}

/// One step of training or evaluation. It is traced once for each shape of batch, and replayed.
///
/// Eager and compiled runs give the same bits. A step that fails changes nothing.
///
/// ```
/// # use bitgrad_autograd::*;
/// let mut vars = Vars::new(Device::best(), 0);
/// let w = vars.scope("model").var("w", []).param();
/// let mut step = Step::new(|cx, [x, y]| {
///     let loss = (x * cx.read(&w) - y).square().mean(..);
///     for (param, gradient) in cx.gradients(&loss, &[w.clone()]).iter() {
///         cx.write(param, &(cx.read(param) - gradient * 0.5));
///     }
///     [loss]
/// });
/// let outcome = step.run(&mut vars, &[Tensor::from([1.0]), Tensor::from([3.0])])?;
/// assert_eq!(outcome[0].item::<f32>(), 9.0);
/// assert_eq!(vars.get(&w)?.item::<f32>(), 3.0);
/// # Ok::<(), Error>(())
/// ```
///
/// A replay does not run the closure, so the closure cannot change what it captures:
///
/// ```compile_fail,E0594
/// # use bitgrad_autograd::*;
/// let mut rate = 0.1;
/// let step = Step::new(|cx, [x]| { rate *= 0.5; [x * rate] });
/// ```
///
/// Nor can anything else, while the step lives. Use [`Cx::scheduled`], or pass an input:
///
/// ```compile_fail,E0506
/// # use bitgrad_autograd::*;
/// let mut rate = 0.1;
/// let step = Step::new(|cx, [x]| [x * rate]);
/// rate = 0.05;
/// ```
pub struct Step<'a, Mode = Train> {
    body: Arc<Body<'a>>,
    inputs: Option<usize>,
    pub(crate) settings: Settings,
    /// In the place of the device's own.
    pub(crate) passes: Option<fn(&mut Graph)>,
    /// The most recently used last.
    traces: Vec<Arc<Compiled>>,
    trace_count: usize,
    /// Whether it has been found to be the same step on all ranks.
    compared: bool,
    memory: Memory,
    mode: PhantomData<Mode>,
}

impl<'a> Step<'a, Train> {
    /// A step in training mode, from a function of `I` tensors that returns `O`.
    pub fn new<const I: usize, const O: usize>(
        body: impl Fn(&Cx, &[Tensor; I]) -> [Tensor; O] + Send + Sync + 'a,
    ) -> Self {
        Self::with_arrays(true, body)
    }

    /// [`Step::new`], for numbers of inputs and outputs that are known only at run time.
    pub fn new_variadic(body: impl Fn(&Cx, &[Tensor]) -> Vec<Tensor> + Send + Sync + 'a) -> Self {
        Self::with_slices(true, body)
    }

    /// How the loss is scaled, or `None` for not at all. The default is [`LossScale::dynamic`] in
    /// `f16`, and `None` otherwise. It applies to [`Cx::gradients`], and not to [`grad`](crate::grad).
    #[must_use]
    pub fn loss_scale(self, scale: impl Into<Option<LossScale>>) -> Self {
        self.with(|settings| settings.chosen_scale = Some(scale.into()))
    }

    /// Reports the share of each quantized weight that the step flips, as `flip_ratio/PATH`.
    #[must_use]
    pub fn flip_ratio(self, report: bool) -> Self {
        self.with(|settings| settings.flip_ratio = report)
    }

    /// Runs it on a batch, and commits its writes.
    ///
    /// # Errors
    /// If the batch does not fit, an op or layer fails, or, without loss scaling, a loss, gradient
    /// or new value is not finite. `vars` is then as it was.
    #[track_caller]
    pub fn run(&mut self, vars: &mut Vars, batch: &[Tensor]) -> Result<Outcome> {
        self.run_and_commit(vars, batch)
    }
}

impl<'a> Step<'a, Eval> {
    /// A step in eval mode, from a function of `I` tensors that returns `O`.
    pub fn eval<const I: usize, const O: usize>(
        body: impl Fn(&Cx, &[Tensor; I]) -> [Tensor; O] + Send + Sync + 'a,
    ) -> Self {
        Self::with_arrays(false, body)
    }

    /// [`Step::eval`], for numbers of inputs and outputs that are known only at run time.
    pub fn eval_variadic(body: impl Fn(&Cx, &[Tensor]) -> Vec<Tensor> + Send + Sync + 'a) -> Self {
        Self::with_slices(false, body)
    }

    /// Runs it on a batch.
    ///
    /// # Errors
    /// If the batch does not fit, an op or layer fails, or a sign or an integer would hide a NaN.
    #[track_caller]
    pub fn run(&mut self, vars: &Vars, batch: &[Tensor]) -> Result<Outcome> {
        Ok(self.evaluate(vars, batch)?.1)
    }
}

impl<'a, Mode> Step<'a, Mode> {
    /// Runs the closure on every call, op by op, so that it can read values and be debugged.
    #[must_use]
    pub fn eager(mut self, eager: bool) -> Self {
        self.settings.eager = eager;
        self
    }

    /// The type that layers compute in. Variables, losses and gradients stay `f32`.
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        self.with(|settings| settings.precision = precision)
    }

    /// Refuses batches that do not fit these inputs.
    #[must_use]
    pub fn signature(mut self, inputs: impl IntoIterator<Item = TensorSpec>) -> Self {
        self.settings.signature = Some(inputs.into_iter().collect());
        self
    }

    /// How often it has been traced. It keeps the 16 most recently used traces.
    pub fn trace_count(&self) -> usize {
        self.trace_count
    }

    fn with_arrays<const I: usize, const O: usize>(
        training: bool,
        body: impl Fn(&Cx, &[Tensor; I]) -> [Tensor; O] + Send + Sync + 'a,
    ) -> Self {
        let body = move |cx: &Cx, batch: &[Tensor]| {
            body(cx, batch.try_into().expect("the count was checked")).into()
        };
        Self { inputs: Some(I), ..Self::with_slices(training, body) }
    }

    fn with_slices(
        training: bool,
        body: impl Fn(&Cx, &[Tensor]) -> Vec<Tensor> + Send + Sync + 'a,
    ) -> Self {
        Self {
            body: Arc::new(body),
            inputs: None,
            settings: Settings { training, ..Settings::default() },
            passes: None,
            traces: Vec::new(),
            trace_count: 0,
            compared: false,
            memory: Memory::default(),
            mode: PhantomData,
        }
    }

    /// Changes a setting that traces depend on.
    pub(crate) fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self.traces.clear();
        self.compared = false;
        self
    }
}

/// The clone shares the closure and the traces made so far.
impl<Mode> Clone for Step<'_, Mode> {
    fn clone(&self) -> Self {
        let (body, settings, traces) =
            (self.body.clone(), self.settings.clone(), self.traces.clone());
        Self { body, settings, traces, memory: Memory::default(), ..*self }
    }
}

impl<Mode> fmt::Debug for Step<'_, Mode> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step")
            .field("settings", &self.settings)
            .field("trace_count", &self.trace_count)
            .finish()
    }
}
