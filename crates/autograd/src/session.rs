//! The state that the tensors of one pass through a step, or one call of `grad`, share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use bitgrad_ir::{Graph, Op, Origin, Type, Value};

use crate::audit::Mark;
use crate::cx::StatePort;
use crate::quantization::Quantization;
use crate::scan::{Body, escaped};
use crate::size_reads::SizeReads;
use crate::storage::Storage;
use crate::tape::Tape;
use crate::tensor::Content;
use crate::{Device, Error, ErrorKind, Result, Tensor, Var, Vars, ambient};

/// Sees each op of an eager pass: where it came from, its operands and its results.
pub type Observer = Arc<dyn Fn(&Origin, &Op, &[Tensor], &[Tensor]) + Send + Sync>;

/// Fills a small input before each run.
pub type Feed = Arc<dyn Fn(&Vars, &mut [u8]) + Send + Sync>;

/// Where an input of a captured graph comes from on each run.
#[derive(Clone)]
pub enum Source {
    /// This tensor of the batch.
    Batch(usize),
    /// A variable, as it was when the run began.
    Var(Var),
    /// Bytes that were fixed at the capture.
    Constant(Storage),
    /// A hyperparameter, the loss scale or the random key.
    Host(Feed),
}

/// The graph that a capture builds. A node's tag is its position in `origins`.
#[derive(Clone, Default)]
pub struct Trace {
    /// The ops.
    pub graph: Graph,
    /// One per input of the graph.
    pub sources: Vec<Source>,
    /// One per op, in the order in which they were applied.
    pub origins: Vec<Origin>,
    /// How the two factors of a product are quantized, by its tag, where both carry a record.
    pub factors: HashMap<usize, [Quantization; 2]>,
    /// The same for the products in scans, by the scan's tag and that in its body.
    pub body_factors: HashMap<(usize, u32), [Quantization; 2]>,
    /// Empty, unless the pass was [`Execution::Audited`].
    pub marks: Vec<Mark>,
    constants: HashMap<(Type, Identity), Value>,
}

/// Tensors of one type that share it have the same values.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Identity {
    /// Scalars are made afresh for each op, so equal ones are told by their bytes.
    Bytes(Vec<u8>),
    Address(usize),
    Symbol(Value),
}

impl Identity {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        Ok(match &tensor.content {
            Content::Stored(storage) if tensor.elements() == 1 => {
                Self::Bytes(storage.host()?.to_vec())
            }
            Content::Stored(storage) => Self::Address(Arc::as_ptr(storage).addr()),
            Content::Symbol(value) => Self::Symbol(*value),
            Content::PerStep(..) => return Err(escaped()),
            Content::Poisoned | Content::Discarded => return Err(stray_tensor()),
        })
    }
}

impl Trace {
    pub(crate) fn input(&mut self, ty: Type, source: Source) -> Value {
        self.sources.push(source);
        self.graph.input(ty)
    }

    /// The graph's name for a tensor, which becomes a constant if it holds data.
    pub(crate) fn value(&mut self, tensor: &Tensor) -> Result<Value> {
        let key = Identity::of(tensor)?;
        if let Identity::Symbol(value) = key {
            return Ok(value);
        }
        let storage = tensor.storage().ok_or_else(stray_tensor)?;
        if let Some(&known) = self.constants.get(&(tensor.ty, key.clone())) {
            return Ok(known);
        }
        let value = self.input(tensor.ty, Source::Constant(storage.clone()));
        self.constants.insert((tensor.ty, key), value);
        Ok(value)
    }
}

/// What becomes of the ops.
#[derive(Clone)]
pub enum Execution {
    /// They run at once.
    Eager,
    /// They run at once, and are shown to an observer.
    Observed(Observer),
    /// They are added to a graph.
    Captured,
    /// They are added to a graph, with marks for gradient checks.
    Audited,
}

pub(crate) struct Session {
    pub device: Device,
    /// Whether a step or `try_ops` will return its error. If not, one around it must, or errors panic.
    pub in_step: bool,
    pub observer: Option<Observer>,
    pub audited: bool,
    /// Set while a model is captured for export, if its sizes stand for others.
    pub size_reads: OnceLock<SizeReads>,
    state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    pub open: bool,
    pub error: Option<Error>,
    pub trace: Option<Trace>,
    /// That of the scan whose step is being traced.
    pub body: Option<Body>,
    pub tape: Tape,
    pub may_hide_nan: bool,
    /// The step's, for a loss, which has no `Cx` to ask.
    pub shard: Option<crate::ranks::Shard>,
    /// The sum of the weights of each weighted mean: what it counts for as a metric.
    pub mean_weights: Vec<Tensor>,
    /// Those that models have given their outputs, for a loss.
    pub masks: Vec<Tensor>,
    /// The state that layers have taken up, while a model is captured for streaming.
    pub ports: Option<Vec<StatePort>>,
    /// Whether a model is being captured for export.
    pub is_export: bool,
    frames: Vec<Origin>,
}

/// Closes its session when dropped. That frees the tape, whose tensors point back at the session,
/// and leaves tensors that outlive it without a history.
pub(crate) struct OpenSession(pub Arc<Session>);

impl Drop for OpenSession {
    fn drop(&mut self) {
        let state = std::mem::take(&mut *self.0.state());
        drop(state);
    }
}

impl Session {
    pub fn open(device: Device, execution: Execution, in_step: bool) -> OpenSession {
        let audited = matches!(execution, Execution::Audited);
        let (trace, observer) = match execution {
            Execution::Eager => (None, None),
            Execution::Observed(observer) => (None, Some(observer)),
            Execution::Captured | Execution::Audited => (Some(Trace::default()), None),
        };
        let state = Mutex::new(State { open: true, trace, ..State::default() });
        let size_reads = OnceLock::new();
        OpenSession(Arc::new(Self { device, in_step, observer, audited, size_reads, state }))
    }

    pub fn has_open_sizes(&self) -> bool {
        self.size_reads.get().is_some()
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The open session that these tensors belong to, if any does.
    pub fn of<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Option<Arc<Self>>> {
        let mut found: Option<&Arc<Self>> = None;
        for tensor in tensors {
            match tensor.live_session() {
                Some(session) if Arc::ptr_eq(found.get_or_insert(session), session) => {}
                None if matches!(tensor.content, Content::Stored(_)) => {}
                _ => return Err(stray_tensor()),
            }
        }
        Ok(found.cloned())
    }

    #[track_caller]
    pub fn origin(&self) -> Origin {
        Origin::here().within(&self.state().frames)
    }

    /// [`origin`](Self::origin), for a call that only the user makes: it keeps its line in a layer too.
    #[track_caller]
    pub fn own_origin(&self) -> Origin {
        let mut calls = self.state().frames.clone();
        calls.retain(|frame| frame.layer.is_none());
        Origin { location: Origin::here().within(&calls).location, ..self.origin() }
    }

    /// Runs `body` with its ops attributed to `frame`.
    pub fn within<T>(&self, frame: Origin, body: impl FnOnce() -> T) -> T {
        self.state().frames.push(frame);
        let result = body();
        self.state().frames.pop();
        result
    }

    /// Keeps the first error for the step to return.
    #[track_caller]
    pub fn fail(&self, error: Error) {
        let error = self.origin().blame(error);
        if !self.in_step {
            let Some(outer) = ambient::returning_errors() else { panic!("{error}") };
            outer.state().error.get_or_insert_with(|| error.clone());
        }
        self.state().error.get_or_insert(error);
    }
}

pub(crate) fn stray_tensor() -> Error {
    let message = "a tensor from another step, or another call of `grad`, was used here; \
                   return it from its step and pass it in, or list it among the inputs of `grad`";
    Error::new(ErrorKind::Usage, message)
}
