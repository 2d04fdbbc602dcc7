//! What a layer carries from one run of a streaming model to the next.

use std::ops::Range;
use std::sync::Arc;

use bitgrad_ir::{Shape, Type};

use crate::session::{Session, Source, Trace};
use crate::tensor::Content;
use crate::{Axis, Cx, DType, Error, ErrorKind, Tensor};

/// A value that a layer has taken up with [`Cx::state`], and must hand on with [`Cx::carry`].
#[derive(Debug)]
#[must_use = "hand on its new value with `Cx::carry`"]
pub struct State {
    value: Tensor,
    /// Its position among the stream's ports, if there is a stream.
    port: Option<usize>,
}

impl State {
    /// What the run before carried, or else the initial value.
    pub fn value(&self) -> &Tensor {
        &self.value
    }
}

/// The rows of earlier runs, from [`Cx::cache`]. This run's go to [`Cx::append`].
#[derive(Debug)]
#[must_use = "add this run's rows with `Cx::append`"]
pub struct Cache {
    past: Tensor,
    length: Tensor,
    axis: usize,
    port: usize,
}

impl Cache {
    /// The whole cache: the positions of earlier runs, and behind them zeros.
    pub fn past(&self) -> &Tensor {
        &self.past
    }

    /// How many positions earlier runs have filled, as an `i32` scalar.
    pub fn length(&self) -> &Tensor {
        &self.length
    }
}

/// One piece of state in a streaming capture.
#[derive(Clone)]
pub struct StatePort {
    /// Its layer's path and its own name. Two calls of a layer give two ports of one name.
    pub name: String,
    /// The input through which a run reads it.
    pub current: Tensor,
    /// The initial value; for a cache, the input that holds its length.
    pub companion: Tensor,
    /// The axis along which it grows, if it is a cache.
    pub cache_axis: Option<usize>,
    /// Its new value, or a cache's new rows. `None` if the layer never said.
    pub next: Option<Tensor>,
    /// The tags of the ops that were applied while the layer held it.
    pub ops: Range<usize>,
}

impl Cx {
    /// Whether the model is being exported for streaming, where a run sees one chunk of a sequence.
    pub fn is_streaming(&self) -> bool {
        self.session().is_streaming()
    }

    /// Takes up a value that is carried along a sequence, such as a recurrent layer's.
    ///
    /// A whole sequence starts from `initial`, and that is all there is to it in a step. In a model
    /// that is exported for streaming, the runner keeps what [`Cx::carry`] is given for its next run.
    /// `initial` must then follow neither the inputs nor their length, and the ops that look across
    /// frames must stand between the two calls.
    ///
    /// ```
    /// # use bitgrad_autograd::*;
    /// // The sum of all frames so far.
    /// let mut step = Step::eval(|cx, [x]| {
    ///     let total = cx.state("total", &Tensor::zeros([x.dim(0)]));
    ///     let sum = total.value() + x.sum(1);
    ///     cx.carry(total, &sum);
    ///     [sum]
    /// });
    /// let outcome = step.run(&Vars::new(Device::cpu(), 0), &[Tensor::ones([1, 5])])?;
    /// assert_eq!(outcome[0].to_vec::<f32>(), [5.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn state(&self, name: &str, initial: &Tensor) -> State {
        self.session().take_up(name, self.constant(initial))
    }

    /// Hands on a state's new value, which has the type and shape of its initial one.
    #[track_caller]
    pub fn carry(&self, state: State, next: &Tensor) {
        self.session().carry(state, self.constant(next));
    }

    /// Takes up a cache that only grows, such as attention's keys: `None` unless the model
    /// [is streaming](Cx::is_streaming).
    ///
    /// `shape` has the capacity along `axis`. The runner never copies it, and refuses a run for which
    /// it has no room. The ops that look across frames must stand before [`Cx::append`].
    #[track_caller]
    pub fn cache(
        &self,
        name: &str,
        dtype: DType,
        shape: impl AsRef<[usize]>,
        axis: impl Axis,
    ) -> Option<Cache> {
        let (session, shape) = (self.session(), shape.as_ref());
        if !session.is_streaming() {
            return None;
        }
        let checked = || Ok::<_, Error>((Type::new(dtype, shape)?, axis.resolve(shape.len())?));
        let (ty, axis) = checked().map_err(|error| self.fail(error.context("cache"))).ok()?;
        let (past, length) =
            (session.port(ty), session.port(Type { dtype: DType::I32, shape: Shape::SCALAR }));
        let port = session.open_port(name, &past, &length, Some(axis));
        Some(Cache { past, length, axis, port })
    }

    /// Adds this run's rows to a cache. They have its shape, apart from the axis that grows.
    #[track_caller]
    pub fn append(&self, cache: Cache, rows: &Tensor) {
        let Cache { past, axis, port, .. } = cache;
        let others = |ty: Type| (ty.dtype, ty.shape.with(axis, 0).ok());
        if others(past.ty) != others(rows.ty) {
            let message = format!("cannot append {} to {} along axis {axis}", rows.ty, past.ty);
            self.fail(Error::new(ErrorKind::Shape, message));
        }
        self.session().close_port(port, self.constant(rows));
    }

    /// Captures `body` as one run of a stream, and gives the state that it took up.
    pub(crate) fn streaming<T>(&self, body: impl FnOnce() -> T) -> (T, Vec<StatePort>) {
        self.session().state().ports = Some(Vec::new());
        let result = body();
        (result, self.session().state().ports.take().unwrap_or_default())
    }
}

impl Session {
    pub fn is_streaming(&self) -> bool {
        self.state().ports.is_some()
    }

    #[track_caller]
    pub fn take_up(self: &Arc<Self>, name: &str, initial: Tensor) -> State {
        if !self.is_streaming() {
            return State { value: initial, port: None };
        }
        let mut value = self.port(initial.ty);
        value.quantization = initial.quantization.clone();
        State { port: Some(self.open_port(name, &value, &initial, None)), value }
    }

    #[track_caller]
    pub fn carry(&self, State { value, port }: State, next: Tensor) {
        if next.ty != value.ty {
            let kind =
                if next.dtype() == value.dtype() { ErrorKind::Shape } else { ErrorKind::DType };
            self.fail(Error::new(
                kind,
                format!("cannot carry {} in a state of {}", next.ty, value.ty),
            ));
        }
        if let Some(port) = port {
            self.close_port(port, next);
        }
    }

    /// A new input of the capture, which a runner feeds as it does the batch.
    fn port(self: &Arc<Self>, ty: Type) -> Tensor {
        let input = |trace: &mut Trace| trace.input(ty, Source::Batch(trace.sources.len()));
        let symbol = self.state().trace.as_mut().map(input);
        Tensor::from_parts(ty, symbol.map_or(Content::Poisoned, Content::Symbol), self.device)
            .in_session(Some(self.clone()))
    }

    #[track_caller]
    fn open_port(
        &self,
        name: &str,
        current: &Tensor,
        companion: &Tensor,
        cache_axis: Option<usize>,
    ) -> usize {
        let name =
            self.origin().layer.map_or_else(|| name.into(), |layer| format!("{layer}/{name}"));
        let (current, companion, next_tag) = (current.clone(), companion.clone(), self.next_tag());
        let mut state = self.state();
        let ports = state.ports.get_or_insert_default();
        ports.push(StatePort {
            name,
            current,
            companion,
            cache_axis,
            next: None,
            ops: next_tag..next_tag,
        });
        ports.len() - 1
    }

    fn close_port(&self, port: usize, next: Tensor) {
        let next_tag = self.next_tag();
        if let Some(port) = self.state().ports.as_mut().and_then(|ports| ports.get_mut(port)) {
            (port.next, port.ops.end) = (Some(next), next_tag);
        }
    }

    fn next_tag(&self) -> usize {
        self.state().trace.as_ref().map_or(0, |trace| trace.origins.len())
    }
}
