//! What a step's body is given: its mode, and its only way to variables, metrics and output.

mod finish;
mod gradients;
mod ranks;
mod reports;
mod state;
mod variables;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bitgrad_cpu::Buffer;
use bitgrad_ir::{Origin, Type};

pub use finish::{Finished, Use};
pub use gradients::{Gradient, Gradients};
pub use reports::StatisticsObserver;
pub use state::{Cache, State, StatePort};

use crate::session::{Execution, OpenSession, Session, Source};
use crate::step::Settings;
use crate::tensor::Content;
use crate::{DType, Error, ErrorKind, Result, Tensor, Vars, ambient};

/// The context of one pass through a [`Step`](crate::Step).
///
/// Only a step can make one, so a model is never run without a mode. Nothing here tells whether
/// the step is eager or compiled.
pub struct Cx {
    pass: Arc<Pass>,
    training: bool,
    /// Writes take effect only where this scalar is true.
    gate: Option<Tensor>,
    pub(crate) statistics_observer: Option<StatisticsObserver>,
}

struct Pass {
    session: OpenSession,
    /// As they were when the pass began.
    vars: Vars,
    settings: Settings,
    /// Those of the batch, on all ranks together: the weight of its metrics.
    rows: usize,
    /// Whether [`Cx::gradients`] tapes its own ops.
    tapes_gradients: bool,
    staged: Mutex<Staged>,
}

#[derive(Default)]
struct Staged {
    /// By position in the store, which fixes the order of everything derived from them.
    variables: BTreeMap<usize, variables::Touched>,
    penalties: Vec<Tensor>,
    /// Metrics and inspections.
    reports: Vec<(Use, Tensor)>,
    /// What must be finite, and what to call it.
    checks: Vec<(String, Tensor)>,
    draws: u32,
    scaled: bool,
}

impl Cx {
    /// Whether layers should train: use batch statistics, update moving ones, and drop out.
    pub fn is_training(&self) -> bool {
        self.training
    }

    /// The type that layers compute in: the step's [`Precision`](crate::Precision).
    pub fn dtype(&self) -> DType {
        if self.pass.vars.wide { DType::F64 } else { self.pass.settings.precision.dtype() }
    }

    /// Runs a part of the model in eval mode, with no gradients for its parameters. Gradients
    /// still flow through it to its inputs.
    pub fn frozen<T>(&self, part: impl FnOnce(&Self) -> T) -> T {
        part(&Self { training: false, statistics_observer: None, ..self.alike() })
    }

    /// Runs `part`, whose writes take effect only if `condition`, a single `bool`, is true.
    #[track_caller]
    pub fn when<T>(&self, condition: &Tensor, part: impl FnOnce(&Self) -> T) -> T {
        let condition = self.constant(condition).reshape([]);
        let gate = &condition & self.gate.as_ref().unwrap_or(&condition);
        part(&Self { gate: Some(gate), ..self.alike() })
    }

    /// Runs a layer's ops under its name, which errors and summaries then show.
    #[track_caller]
    pub fn named<T>(&self, path: &str, layer: impl FnOnce() -> T) -> T {
        self.session().within(Origin { layer: Some(path.into()), ..Origin::here() }, layer)
    }

    /// Fails the step, whose `run` returns the first such error. The result stands in for the
    /// tensor that could not be computed, and every op on it is harmless.
    #[track_caller]
    pub fn fail(&self, error: Error) -> Tensor {
        self.session().fail(error);
        self.poisoned(Tensor::from(0.0).ty)
    }

    /// Hands the tensor's value to `look` after each run, eager or compiled: the way to print
    /// from inside a step.
    ///
    /// ```
    /// # use bitgrad_autograd::*;
    /// let mut step = Step::eval(|cx, [x]| {
    ///     cx.inspect(&x.sum(..), |sum| println!("the sum is {sum}"));
    ///     [x * 2.0]
    /// });
    /// step.run(&Vars::new(Device::best(), 0), &[Tensor::ones([3])])?;
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn inspect(&self, tensor: &Tensor, look: impl Fn(&Tensor) + Send + Sync + 'static) {
        self.report(Use::Inspect(Arc::new(look)), self.constant(tensor));
    }

    /// Runs a step's body.
    ///
    /// Taping a backward pass keeps all that it computes alive, so a step does without until its loss
    /// turns out to depend on gradients. That one pass is given up, and begins again.
    pub(crate) fn run(
        vars: &Vars,
        settings: &Settings,
        execution: Execution,
        batch: &[Tensor],
        body: &dyn Fn(&Self, &[Tensor]) -> Vec<Tensor>,
    ) -> Result<Finished> {
        let taped = settings.tapes_gradients.load(Relaxed);
        match Self::run_once(vars, settings, execution.clone(), taped, batch, body) {
            Err(_) if !taped && settings.tapes_gradients.load(Relaxed) => {
                Self::run_once(vars, settings, execution, true, batch, body)
            }
            result => result,
        }
    }

    fn run_once(
        vars: &Vars,
        settings: &Settings,
        execution: Execution,
        tapes_gradients: bool,
        batch: &[Tensor],
        body: &dyn Fn(&Self, &[Tensor]) -> Vec<Tensor>,
    ) -> Result<Finished> {
        let session = Session::open(vars.device(), execution, true);
        session.0.state().tape.depth =
            usize::from(settings.training) + usize::from(tapes_gradients);
        session.0.state().shard = settings.shard.clone();
        let _scope = ambient::enter(&session.0);
        let rows = settings.shard.as_ref().map_or_else(|| rows_of(batch), |shard| shard.total_rows);
        let pass = Pass {
            session,
            vars: vars.clone(),
            settings: settings.clone(),
            rows,
            tapes_gradients,
            staged: Mutex::default(),
        };
        let cx = Self {
            pass: Arc::new(pass),
            training: settings.training,
            gate: None,
            statistics_observer: None,
        };
        cx.session().state().tape.step_dtype = Some(cx.dtype());
        let inputs: Vec<Tensor> =
            batch.iter().enumerate().map(|(i, input)| cx.input(input, Source::Batch(i))).collect();
        let outputs = body(&cx, &inputs);
        cx.finish(outputs)
    }

    /// Ties a tensor to the step, so that ops on it alone are the step's too.
    #[track_caller]
    pub(crate) fn constant(&self, tensor: &Tensor) -> Tensor {
        match Session::of([&self.poisoned(tensor.ty), tensor]) {
            Ok(session) => tensor.clone().in_session(session),
            Err(error) => self.fail(error),
        }
    }

    /// A small input that the host fills before each run.
    pub(crate) fn feed(
        &self,
        ty: Type,
        fill: impl Fn(&Vars, &mut [u8]) + Send + Sync + 'static,
    ) -> Tensor {
        let mut buffer = Buffer::zeroed(ty.bytes()).expect("there is memory for a scalar");
        fill(&self.pass.vars, &mut buffer);
        self.input(&Tensor::from_buffer(ty, buffer), Source::Host(Arc::new(fill)))
    }

    pub(crate) fn next_stream(&self) -> u32 {
        let mut staged = self.staged();
        staged.draws += 1;
        staged.draws - 1
    }

    pub(crate) fn session(&self) -> &Arc<Session> {
        &self.pass.session.0
    }

    /// Another handle on this pass. Users get none, so that no context outlives its step.
    fn alike(&self) -> Self {
        Self {
            pass: self.pass.clone(),
            training: self.training,
            gate: self.gate.clone(),
            statistics_observer: self.statistics_observer.clone(),
        }
    }

    /// `value` in an eager pass, and a symbol for it in a capture.
    fn input(&self, value: &Tensor, source: Source) -> Tensor {
        let per_rank = matches!(source, Source::Batch(_));
        let symbol =
            self.session().state().trace.as_mut().map(|trace| trace.input(value.ty, source));
        let content = symbol.map_or_else(|| value.content.clone(), Content::Symbol);
        let mut input = Tensor::from_parts(value.ty, content, self.session().device);
        input.per_rank = per_rank;
        input.in_session(Some(self.session().clone()))
    }

    fn poisoned(&self, ty: Type) -> Tensor {
        Tensor::from_parts(ty, Content::Poisoned, self.session().device)
            .in_session(Some(self.session().clone()))
    }

    fn report(&self, purpose: Use, tensor: Tensor) {
        self.staged().reports.push((purpose, tensor));
    }

    #[track_caller]
    fn require_training(&self, what: &str) -> bool {
        if !self.training {
            let place = if self.pass.settings.training {
                "inside `frozen`"
            } else {
                "in an eval step; use `Step::new`"
            };
            self.fail(Error::new(ErrorKind::Usage, format!("cannot {what} {place}")));
        }
        self.training
    }

    fn staged(&self) -> MutexGuard<'_, Staged> {
        self.pass.staged.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) fn rows_of(batch: &[Tensor]) -> usize {
    batch.iter().find_map(|input| input.dims().first().copied()).unwrap_or(1)
}

impl fmt::Debug for Cx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cx")
            .field("training", &self.training)
            .field("dtype", &self.dtype())
            .finish()
    }
}
