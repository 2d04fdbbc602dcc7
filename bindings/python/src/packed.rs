//! A packed model, with a runner for each of the last few shapes.

use std::path::PathBuf;
use std::sync::Mutex;

use bitgrad::runtime::{Model, Port, Runner};
use bitgrad::{OnnxOps, Result, Summary, export_onnx};
use bitgrad_data::save::{FileFormat, write_atomically};
use pyo3::prelude::*;

use crate::arrays::{Lent, Owned, PortSpec, View, dtype_name};
use crate::calls::{exception, lock, on_threads, pool};

const MOST_RUNNERS: usize = 8;

/// Waking other threads takes longer than they would save on fewer multiply-accumulates.
const LEAST_PARALLEL_WORK: u64 = 4_000_000;

struct Ready {
    runner: Runner,
    shapes: Vec<Vec<usize>>,
    threads: Option<usize>,
    is_parallel: bool,
}

impl Ready {
    fn new(model: &Model, inputs: &[View], threads: Option<usize>) -> Result<Self> {
        let shapes: Vec<_> = inputs.iter().map(|input| input.shape.clone()).collect();
        let samples: Vec<_> =
            shapes.iter().map(|shape| shape.get(1..).unwrap_or_default()).collect();
        let batch = shapes.first().and_then(|shape| shape.first()).map_or(1, |&batch| batch);
        let (model, pool) = (model.with_input_shapes(&samples)?, pool(threads)?);
        let (runner, is_parallel) = pool.install(|| {
            let work = || {
                Ok::<_, bitgrad::Error>(Summary::of(&model)?.total().macs().values().sum::<u64>())
            };
            let is_parallel = pool.current_num_threads() > 1
                && work()?.saturating_mul(batch as u64) >= LEAST_PARALLEL_WORK;
            let threads = if is_parallel { pool.current_num_threads() } else { 1 };
            model.parallel_runner(batch, threads).map(|runner| (runner, is_parallel))
        })?;
        Ok(Self { runner, shapes, threads, is_parallel })
    }

    /// Takes the one that suits the inputs out of a list.
    fn take(list: &mut Vec<Self>, inputs: &[View], threads: Option<usize>) -> Option<Self> {
        let shapes = || inputs.iter().map(|input| &input.shape);
        let suits = |ready: &Self| ready.threads == threads && ready.shapes.iter().eq(shapes());
        list.iter().rposition(suits).map(|at| list.remove(at))
    }

    fn put_back(self, list: &mut Vec<Self>) {
        list.drain(..(list.len() + 1).saturating_sub(MOST_RUNNERS));
        list.push(self);
    }

    fn run(&mut self, inputs: &[View]) -> Result<Vec<Owned>> {
        let (runner, values) =
            (&mut self.runner, Vec::from_iter(inputs.iter().map(|it| it.values)));
        let batch = runner.batch_size();
        let mut run = || {
            let copy = |(port, values): (&Port, _)| {
                Owned::copy_of(values, [&[batch], port.shape()].concat())
            };
            Ok(runner.run_values(&values)?.iter().map(copy).collect())
        };
        if self.is_parallel { pool(self.threads)?.install(run) } else { run() }
    }
}

#[pyclass(frozen, module = "bitgrad._native")]
pub struct Packed {
    model: Model,
    /// The runners that no thread is using. In a stream, the last has the state.
    idle: Mutex<Vec<Ready>>,
}

impl Packed {
    pub fn new(model: Model) -> Self {
        Self { model, idle: Mutex::default() }
    }

    fn specs(&self, ports: &[Port]) -> Vec<PortSpec> {
        let is_open = |size: &usize| *size == 0 && self.model.open_axes().next().is_some();
        let spec = |port: &Port| {
            let sample = port.shape().iter().map(|&size| Some(size).filter(|size| !is_open(size)));
            let shape = [self.model.fixed_batch_size()].into_iter().chain(sample).collect();
            (port.name().into(), dtype_name(port.dtype()), shape)
        };
        ports.iter().map(spec).collect()
    }
}

#[pymethods]
impl Packed {
    fn inputs(&self) -> Vec<PortSpec> {
        self.specs(self.model.inputs())
    }

    fn outputs(&self) -> Vec<PortSpec> {
        self.specs(self.model.outputs())
    }

    fn metadata(&self) -> Vec<(&str, &str)> {
        self.model.metadata().collect()
    }

    fn has_state(&self) -> bool {
        self.model.has_state()
    }

    fn summary(&self, py: Python) -> PyResult<String> {
        on_threads(py, None, || Ok(Summary::of(&self.model)?.to_string()))
    }

    /// The same model with runners of its own.
    fn copy(&self) -> Self {
        Self::new(self.model.clone())
    }

    /// Runs one batch from the initial state. `first` is the number of its first sample, for errors.
    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<Bound<'py, PyAny>>,
        threads: Option<usize>,
        first: usize,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let lent = Lent::all(&inputs)?;
        let inputs = Lent::views(&lent)?;
        let outputs = py.detach(|| {
            let known = Ready::take(&mut lock(&self.idle), &inputs, threads);
            let mut ready = known.map_or_else(|| Ready::new(&self.model, &inputs, threads), Ok)?;
            ready.runner.reset();
            let outputs = ready.run(&inputs);
            ready.put_back(&mut lock(&self.idle));
            outputs
        });
        let numbered = |error: bitgrad::Error| match error.sample() {
            Some(sample) => exception(error.in_sample(first + sample)),
            None => exception(error),
        };
        Ok(Owned::into_arrays(outputs.map_err(numbered)?, py))
    }

    /// Runs one chunk of a stream, from where the last one ended or else from a saved state.
    fn advance<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<Bound<'py, PyAny>>,
        threads: Option<usize>,
        state: Option<&[u8]>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let lent = Lent::all(&inputs)?;
        let inputs = Lent::views(&lent)?;
        let outputs = py.detach(|| {
            let mut idle = lock(&self.idle);
            let current = idle.last().map(|last| (last.shapes.clone(), last.threads));
            let known = Ready::take(&mut idle, &inputs, threads);
            let mut ready = known.map_or_else(|| Ready::new(&self.model, &inputs, threads), Ok)?;
            let is_current = current.is_none_or(|it| it.0 == ready.shapes && it.1 == threads);
            match (state, idle.last_mut()) {
                (Some(state), _) => ready.runner.restore_state(state)?,
                (None, Some(last)) if !is_current => ready.runner.swap_state(&mut last.runner)?,
                (None, _) => {}
            }
            let outputs = ready.run(&inputs);
            ready.put_back(&mut idle);
            outputs
        });
        Ok(Owned::into_arrays(outputs.map_err(exception)?, py))
    }

    /// The state of a stream, unless it has not begun.
    fn save_state(&self, py: Python) -> Option<Vec<u8>> {
        py.detach(|| lock(&self.idle).last().map(|last| last.runner.save_state()))
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        let save = || write_atomically(&path, FileFormat::PackedModel, self.model.as_bytes());
        py.detach(save).map_err(exception)
    }

    fn save_onnx(&self, py: Python, path: PathBuf, standard: bool) -> PyResult<()> {
        let ops = if standard { OnnxOps::Standard } else { OnnxOps::Qonnx };
        on_threads(py, None, || export_onnx(&self.model, ops)?.save(&path))
    }
}
