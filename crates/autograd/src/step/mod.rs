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
mod signature;
mod together;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bitgrad_ir::{Graph, Origin, Type};

pub use compiled::Compiled;
pub use confusion::ConfusionMatrix;
pub use executable::{Executable, Memory};
pub(crate) use hidden_nan::is_within;
pub use metrics::Metrics;
pub use outcome::Outcome;
pub use precision::{LossScale, Precision};
pub use signature::TensorSpec;

use crate::cx::{Finished, Use};
use crate::ranks::Shard;
use crate::session::Execution;
use crate::{Cx, Result, Role, Tensor, Vars, random};

/// How many compiled shapes a step keeps.
const MAX_TRACES: usize = 16;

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

/// The purpose and type of each result of a pass.
pub struct Layout {
    /// What becomes of each.
    pub uses: Vec<Use>,
    /// The type of each.
    pub types: Vec<Type>,
}

impl Layout {
    fn of(finished: &Finished) -> Arc<Self> {
        Arc::new(Self {
            uses: finished.uses.clone(),
            types: finished.results.iter().map(|result| result.ty).collect(),
        })
    }

    /// Whether the status among the results says that something is not finite.
    fn is_skipped(&self, memory: &Memory) -> Result<bool> {
        let status = self.uses.iter().position(|purpose| matches!(purpose, Use::Status));
        Ok(status.map(|position| memory.number(position)).transpose()?.is_some_and(f32::is_nan))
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

    #[track_caller]
    pub(crate) fn run_and_commit(&mut self, vars: &mut Vars, batch: &[Tensor]) -> Result<Outcome> {
        let replica = vars.replica.clone().filter(|_| self.settings.training);
        let (layout, mut outcome) = match &replica {
            Some(replica) => self.evaluate_together(replica, vars, batch)?,
            None => self.evaluate(vars, batch)?,
        };
        if !outcome.skipped() {
            self.commit_rows(&layout, vars)?;
        }
        for (purpose, result) in layout.uses.iter().zip(&mut self.memory.results) {
            match purpose {
                Use::Write(var) if !outcome.skipped() || var.role() == Role::Counter => {
                    vars.swap(var, result)
                }
                Use::Drew => random::advance(vars),
                Use::Scaled => {
                    outcome.loss_scale = self
                        .settings
                        .loss_scale()
                        .map(|scale| scale.update(vars, outcome.skipped()));
                }
                Use::Write(_)
                | Use::Positions
                | Use::WriteRows(_)
                | Use::Output
                | Use::Metric { .. }
                | Use::Ratio(_)
                | Use::Confusion { .. }
                | Use::Inspect(_)
                | Use::Status => {}
            }
        }
        if replica.is_some() {
            vars.mark_agreed();
        }
        Ok(outcome)
    }

    /// The only part of a commit that can fail, which it does before it writes.
    fn commit_rows(&self, layout: &Layout, vars: &mut Vars) -> Result<()> {
        let (results, mut writes) = (&self.memory.results, Vec::new());
        for (position, purpose) in layout.uses.iter().enumerate() {
            if let Use::WriteRows(var) = purpose {
                vars.prepare_for_rows(var)?;
                writes.push((var, results[position - 1].host()?, results[position].host()?));
            }
        }
        for (var, positions, rows) in writes {
            vars.write_rows(var, bytemuck::cast_slice(positions), rows);
        }
        Ok(())
    }

    /// Leaves the results in `memory`, and returns those that are the caller's.
    #[track_caller]
    fn evaluate(&mut self, vars: &Vars, batch: &[Tensor]) -> Result<(Arc<Layout>, Outcome)> {
        let origin = Origin::here();
        let layout = self.compute(vars, batch).map_err(|error| origin.blame(error))?;
        let outcome = Outcome::collect(&layout, &self.memory, vars.device())?;
        if outcome.skipped() && !layout.uses.iter().any(|purpose| matches!(purpose, Use::Scaled)) {
            return Err(origin.blame(non_finite::explain(self, vars, batch)));
        }
        Ok((layout, outcome))
    }

    fn compute(&mut self, vars: &Vars, batch: &[Tensor]) -> Result<Arc<Layout>> {
        if self.settings.eager {
            let finished = self.pass(vars, batch, Execution::Eager)?;
            let stored = finished.results.iter().filter_map(Tensor::storage);
            let placed = stored.zip(&finished.uses).map(|(bytes, purpose)| {
                bytes.moved_to(if purpose.is_for_host() {
                    vars.device().host()
                } else {
                    vars.device()
                })
            });
            self.memory.results = placed.collect::<Result<_>>()?;
            let layout = Layout::of(&finished);
            if finished.may_hide_nan {
                self.check_eager(vars, batch, layout.is_skipped(&self.memory)?)?;
            }
            return Ok(layout);
        }
        let compiled = self.compiled(vars, batch)?;
        compiled.replay(vars, batch, &mut self.memory)?;
        self.check_replay(&compiled, vars, batch)?;
        Ok(compiled.layout.clone())
    }

    /// What errors call a tensor of the batch.
    fn input_name(&self, position: usize) -> String {
        match self.settings.signature.as_ref().and_then(|specs| specs.get(position)?.name()) {
            Some(name) => format!("input `{name}`"),
            None => format!("input {position} of the batch"),
        }
    }

    /// The trace that fits this batch, made now if there is none.
    pub(crate) fn compiled(&mut self, vars: &Vars, batch: &[Tensor]) -> Result<Arc<Compiled>> {
        self.check(vars, batch)?;
        let shard = &self.settings.shard;
        let compiled = match self.traces.iter().position(|trace| trace.fits(vars, batch, shard)) {
            Some(position) => self.traces.remove(position),
            None => {
                let finished = self.pass(vars, batch, Execution::Captured)?;
                self.trace_count += 1;
                Arc::new(Compiled::new(finished, vars, batch, shard, self.passes)?)
            }
        };
        if self.traces.len() == MAX_TRACES {
            self.traces.remove(0);
        }
        self.traces.push(compiled.clone());
        Ok(compiled)
    }

    /// Runs the closure once, and commits nothing.
    pub(crate) fn pass(
        &self,
        vars: &Vars,
        batch: &[Tensor],
        execution: Execution,
    ) -> Result<Finished> {
        self.check(vars, batch)?;
        Cx::run(vars, &self.settings, execution, batch, &*self.body)
    }

    fn check(&self, vars: &Vars, batch: &[Tensor]) -> Result<()> {
        vars.check()?;
        self.settings.loss_scale().map_or(Ok(()), LossScale::check)?;
        self.inputs.map_or(Ok(()), |wanted| signature::check_count(wanted, batch))?;
        batch.iter().try_for_each(|input| input.stored().map(drop))?;
        self.settings.signature.as_ref().map_or(Ok(()), |specs| TensorSpec::check_all(specs, batch))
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
